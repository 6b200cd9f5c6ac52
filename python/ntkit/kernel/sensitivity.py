"""Measures how far rounding has moved the Jacobian, which depends on s and on the weights."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from ntkit.backend.portable import Backend
from ntkit.errors import NTKError, NTKValueError
from ntkit.extract.batch import Batch
from ntkit.extract.extractor import Extractor
from ntkit.jacobian.joint import Joint, Member
from ntkit.jacobian.protocol import Jacobian
from ntkit.jacobian.sharded import Sharded, local_of
from ntkit.kernel.distance import frobenius_distance, random_signs
from ntkit.kernel.gram import Gram
from ntkit.memory import chosen_budget, return_freed_memory

# Rounding along a sum of 256 products comes to about three times what one unit in the last place
# of each weight does, and one sample of the effect is not its worst.
_NUDGED_SAFETY = 8
_WIDENED_SAFETY = 2  # This is the error itself, of which a part may be seen through probes.


class Recipe:
    """Keeps what a kernel was made from, with copies of the values that it had then."""

    def __init__(self, extractor: Extractor, batch: Batch) -> None:
        self.extractor, self.batch = extractor, batch.mapped(Tensor.detach)
        self._values = {
            id(tensor): (tensor.detach().clone(), tensor.requires_grad)
            for _, tensor in extractor.tensors()
            if tensor.is_leaf and (tensor.is_floating_point() or tensor.is_complex())
        }

    @property
    def treats_rows_alike(self) -> bool:
        """Whether the model is a plain chain, in which a row's place in the batch cannot matter."""
        return self.extractor.is_chain

    def widened(self, gram: Gram) -> Jacobian:
        """Return the Gram's Jacobian in float64, or as it is if the model cannot run so."""
        if gram.left.dtype == torch.float32:
            with _if_the_model_allows():
                wide = self.extractor.with_values(self._values, torch.float64)
                return wide.jacobian(self.batch, gram.backend).only(gram.left.sizes)
        return gram.left

    def jacobian_error(self, gram: Gram) -> float:
        """Estimate ‖ΔJ‖ from above. The model is evaluated again with every weight and input moved
        in its last place, and a float32 one also in float64, if it can be."""
        if not isinstance(sharded := gram.left, Sharded):
            return self._own_error(gram.left, gram.backend)
        with sharded.ranks.together():
            own = self._own_error(sharded.local, gram.backend) if sharded.samples else 0.0
        return math.hypot(*sharded.ranks.gather(own))

    def _own_error(self, jacobian: Jacobian, backend: Backend) -> float:
        generator, dtype = torch.Generator("cpu").manual_seed(0), jacobian.dtype

        def distance(batch: Batch, dtype: torch.dtype, moves: Callable[[bool], bool]) -> float:
            """`moves` is told if a tensor is trainable, and says whether to nudge it."""
            values = {
                key: (nudged(own) if moves(trainable) else own, trainable)
                for key, (own, trainable) in self._values.items()
            }
            moved = self.extractor.with_values(values, dtype).jacobian(batch, backend)
            return frobenius_distance(jacobian, moved, backend)

        def nudged(values: Tensor) -> Tensor:
            """The result is in the factors' dtype, or the values' own if that is wider."""
            steps = random_signs(values.shape, generator, values.device)
            if not values.is_complex():  # A whole number may be an index, which must not fall.
                steps = torch.where(values == values.trunc(), (3 + steps) // 2, steps)
            moved = values * steps.double().mul_(torch.finfo(dtype).eps).add_(1)
            return moved.to(torch.promote_types(values.dtype, dtype))

        def within_range(x: Tensor) -> Tensor:
            """Keep each coordinate within the range that it has, outside which a feature grid has
            no cell; unless so many lie at its ends that too little would move."""
            if len(self.batch.tensors) > 1 and not x.is_floating_point():
                return x  # Integers beside other inputs are indices or masks.
            moved = nudged(x)
            x, axis = x.to(moved.dtype), min(self.batch.axis, x.ndim - 1)
            inside = moved.clamp(x.amin(axis, keepdim=True), x.amax(axis, keepdim=True))
            return torch.where(2 * (inside != x).sum() >= (moved != x).sum(), inside, moved)

        error = None
        # The model may need its whole numbers, or the bounds that it keeps in buffers, as they are.
        moved = self.batch.mapped(within_range)
        own = iter(self.batch.tensors)
        fractions = moved.mapped(lambda x: x.where((given := next(own)).double() % 1 != 0, given))
        for batch in (moved, fractions, self.batch):
            with _if_the_model_allows():
                error = _NUDGED_SAFETY * distance(batch, dtype, lambda trainable: True)
                break
        if error is None:
            error = _NUDGED_SAFETY * distance(self.batch, dtype, lambda trainable: trainable)
        if dtype == torch.float32:
            with _if_the_model_allows():
                widened = distance(self.batch, torch.float64, lambda trainable: False)
                error = max(error, _WIDENED_SAFETY * widened)
        if chosen_budget() < math.inf:  # The dense matrix comes next, and needs the room.
            return_freed_memory()
        return error


@dataclass(frozen=True)
class Recipes:
    """Keeps the recipe of each member of a stack. A member that was stored has none."""

    each: tuple[Recipe | None, ...]

    def members(self, gram: Gram) -> list[tuple[Member, Recipe | None]]:
        """List this rank's members of the stack with their recipes."""
        joint = local_of(gram.left)
        assert isinstance(joint, Joint)
        return list(zip(joint.members, self.each, strict=True))

    def combined(self, gram: Gram, measure: Callable[[Gram, Recipe | None], float]) -> float:
        """Return the Frobenius norm of ΔJ over all ranks, given that of one member."""
        with gram.left.ranks.together():
            errors = [
                abs(member.weight) * measure(gram.between(member.jacobian), recipe)
                + member.weight_rounding()
                for member, recipe in self.members(gram)
                if member.weight and member.jacobian.samples and member.names
            ]
        return math.hypot(*gram.left.ranks.gather(math.hypot(*errors)))


def factor_error(gram: Gram, recipe: Recipe | Recipes | None) -> float:
    """Estimate ‖ΔJ‖ from above, or raise if there is no model to measure it on."""
    if recipe is None:
        raise NTKValueError(
            "ntk: the error of this kernel's factors is measured on its model, which a stored "
            "or deep-copied Kernel does not have. Make the kernel again."
        )
    if isinstance(recipe, Recipes):
        return recipe.combined(gram, factor_error)
    return recipe.jacobian_error(gram)


@contextmanager
def _if_the_model_allows() -> Iterator[None]:
    """A lack of memory is still raised, as passing over it would weaken the bound."""
    try:
        yield
    except NTKError as error:
        if isinstance(error, MemoryError):
            raise
