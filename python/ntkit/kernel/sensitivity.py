"""How far rounding has moved the Jacobian. It depends on s and the weights, so it is measured."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from ntkit.backend.portable import Backend
from ntkit.errors import NTKError
from ntkit.factors.inputs import without_leading_one
from ntkit.factors.isolation import MODEL_LOCK
from ntkit.factors.jacobian import Factors
from ntkit.factors.source import Source
from ntkit.kernel.matrix_free import pull_through

# Rounding along a sum of 256 products comes to about three times what one unit in the last place
# of each weight does, and one sample of the effect is not its worst.
_NUDGED_SAFETY = 8
_WIDENED_SAFETY = 2  # This is the error itself, seen through a few probes.
_PROBES = 4

_Change = Callable[[Tensor, bool], Tensor]  # From a tensor's values, and whether it is trainable.


class Recipe:
    """What a kernel was made from, with copies of the values that it had then."""

    def __init__(self, source: Source, x: Tensor, backend: Backend) -> None:
        self.source, self._backend = source, backend
        self.x = x.detach().clone()
        self._values = [
            (tensor, tensor.detach().clone(), tensor.requires_grad)
            for tensor in source.tensors().values()
            if tensor.is_leaf and (tensor.is_floating_point() or tensor.is_complex())
        ]

    def jacobian_error(self, factors: Factors) -> float:
        """An estimate, from above, of ‖ΔJ‖. The model is evaluated again with every weight and
        input moved in its last place, and a float32 one also in float64, if it can be."""
        generator, dtype = torch.Generator("cpu").manual_seed(0), factors.dtype
        v = _signs((*factors.output.shape, _PROBES), generator, factors.device)
        first = pull_through(factors, v, self._backend.products)

        def distance(x: Tensor, dtype: torch.dtype, change: _Change) -> float:
            """Random signs probe the Frobenius norm."""
            with MODEL_LOCK, self._as_it_was(dtype, change):
                moved = self.source.at(dtype).factors(x, "x", self._backend)
                second = pull_through(moved, v, self._backend.products)
            squares = (
                (pulled - second.get(key, 0)).square().sum() for key, pulled in first.items()
            )
            return math.sqrt(sum(map(float, squares)) / _PROBES)

        def nudged(values: Tensor) -> Tensor:
            steps = _signs(values.shape, generator, values.device)
            if not values.is_complex():  # A whole number may be an index, which must not fall.
                steps = torch.where(values % 1 == 0, 1.5 + steps / 2, steps)
            return values * (1 + torch.finfo(dtype).eps * steps)

        def nudged_weights(values: Tensor, trainable: bool) -> Tensor:
            return nudged(values) if trainable else values

        def nudged_all(values: Tensor, _: bool) -> Tensor:
            return nudged(values)

        wide = dtype if not self.x.is_floating_point() else torch.promote_types(self.x.dtype, dtype)
        moved_x = _within_range(nudged(self.x.double()).to(wide), self.x.to(wide))
        error = None
        # The model may need its whole numbers, or the bounds that it keeps in buffers, as they are.
        for x in (moved_x, self.x):
            with _if_the_model_allows():
                error = _NUDGED_SAFETY * distance(x, dtype, nudged_all)
                break
        if error is None:
            error = _NUDGED_SAFETY * distance(self.x, dtype, nudged_weights)
        if dtype == torch.float32:
            with _if_the_model_allows():
                widened = distance(self.x, torch.float64, lambda values, _: values.clone())
                error = max(error, _WIDENED_SAFETY * widened)
        return error

    @contextmanager
    def _as_it_was(self, dtype: torch.dtype, change: _Change) -> Iterator[None]:
        before = [(tensor.data, tensor.requires_grad) for tensor, _, _ in self._values]
        try:
            for tensor, values, trainable in self._values:
                tensor.data = change(values, trainable).to(
                    dtype.to_complex() if values.is_complex() else dtype
                )
                _set_trainable(tensor, trainable)
            yield
        finally:
            for (tensor, _, _), (data, trainable) in zip(self._values, before, strict=True):
                tensor.data = data
                _set_trainable(tensor, trainable)


@contextmanager
def _if_the_model_allows() -> Iterator[None]:
    """A lack of memory is still raised, as passing over it would weaken the bound."""
    try:
        yield
    except NTKError as error:
        if isinstance(error, MemoryError):
            raise


def _within_range(moved: Tensor, x: Tensor) -> Tensor:
    """Keep each coordinate within the range that it has in x, outside which a feature grid has no
    cell; unless so many lie at its ends that too little would move."""
    rows = without_leading_one(x)
    inside = moved.clamp(rows.amin(0), rows.amax(0))
    return torch.where(2 * (inside != x).sum() >= (moved != x).sum(), inside, moved)


def _set_trainable(tensor: Tensor, trainable: bool) -> None:
    if tensor.requires_grad != trainable:
        tensor.requires_grad_(trainable)


def _signs(shape: tuple[int, ...], generator: torch.Generator, device: torch.device) -> Tensor:
    drawn = torch.randint(2, shape, generator=generator, dtype=torch.float64, device="cpu")
    return (2 * drawn - 1).to(device)
