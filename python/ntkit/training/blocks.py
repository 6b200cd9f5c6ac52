"""Checks a least-squares problem's blocks, and evaluates each one's kernel and residuals."""

import math
import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ntkit.arrays import Array, Input, as_tensor, working_dtype
from ntkit.errors import NTKError, NTKTypeError, NTKValueError, plural, warn
from ntkit.extract.batch import Batch
from ntkit.extract.extractor import Extractor
from ntkit.extract.graph.walk import depends_on
from ntkit.kernel.operator import Kernel, state_of
from ntkit.kernel.sensitivity import Recipe
from ntkit.torch_internals import trees
from ntkit.training.residuals import Residuals

Function: TypeAlias = Callable[..., Any]
Blocks: TypeAlias = Iterable[tuple[Function, Input]]
Weights: TypeAlias = Sequence[float] | Array | None

_FEW = 3  # Rows on which a function that failed is tried again.


class Block(NamedTuple):
    """Holds one of the user's blocks."""

    name: str  # For messages.
    function: Function
    x: Input
    weight: float


def checked_blocks(blocks: object, weights: object) -> list[Block]:
    """Check the arguments of a step. Blocks whose weight is zero are left out."""
    example = "as in step([(lambda x, y: net(x) - y, ntkit.Inputs(x, y))])"
    if not isinstance(blocks, Iterable) or isinstance(blocks, Mapping | Tensor):
        given = "a closure" if callable(blocks) else type(blocks).__name__
        raise NTKTypeError(
            f"GaussNewton: step takes a list of (residual_function, x), {example}, not {given}. It "
            "needs the residuals themselves, and no loss or backward()."
        )
    if not (pairs := list(blocks)):
        raise NTKValueError(f"GaussNewton: blocks is empty. Pass one at least, {example}.")
    for i, pair in enumerate(pairs):
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and callable(pair[0])):
            raise NTKTypeError(
                f"GaussNewton: blocks[{i}] must be a pair (residual_function, x), {example}."
            )
    numbers = [1.0] * len(pairs) if weights is None else _checked_weights(weights, len(pairs))
    every = (Block(f"blocks[{i}]", f, x, numbers[i]) for i, (f, x) in enumerate(pairs))
    return [block for block in every if block.weight]


def _checked_weights(weights: Any, count: int) -> list[float]:
    is_list = isinstance(weights, Iterable) and getattr(weights, "ndim", 1) > 0
    if not is_list or isinstance(weights, Mapping | set | str):
        raise NTKTypeError(
            f"GaussNewton: weights must be a list with one number for each block, not {weights!r}."
        )
    given = [as_tensor(one, "GaussNewton", f"weights[{i}]") for i, one in enumerate(weights)]
    if len(given) != count:
        raise NTKValueError(
            f"GaussNewton: it got {plural(len(given), 'weight')} for {plural(count, 'block')}."
        )
    for i, weight in enumerate(given):
        if weight.numel() != 1 or not math.isfinite(weight.detach()):
            raise NTKValueError(
                f"GaussNewton: weights[{i}] must be one finite number. To weight each point, "
                "multiply inside the residual function."
            )
        if 0 < abs(float(weight.detach())) < math.sqrt(sys.float_info.min):
            raise NTKValueError(
                f"GaussNewton: weights[{i}] has a square too small for float64. Rescale them."
            )
    return [float(weight.detach()) for weight in given]


@dataclass
class Linearisation:
    """Holds a block's kernel at the present parameters, and evaluates its residuals at any."""

    block: Block
    kernel: Kernel | None  # None if the residuals depend on none of the parameters.
    unweighted: Residuals

    @staticmethod
    def of(block: Block, params: Mapping[str, Tensor], independent: bool) -> "Linearisation":
        dtype, ids = working_dtype(params.values()), set(map(id, params.values()))
        if isinstance(block.x, Tensor) and depends_on(block.x, lambda leaf: id(leaf) in ids):
            warn(
                f"GaussNewton: the x of {block.name} is taken as data, so the parameters behind it "
                "are not trained through it. Compute it inside the function, or pass its detach()."
            )
        how: dict[str, Any] = {"params": params, "dtype": torch.float64, "factor_dtype": dtype}
        try:
            kernel = Kernel(block.function, block.x, independent=independent, **how)
        except NTKError as error:
            extractor = Extractor(block.function, trace=False, **how)
            batch = _constant_batch(block, extractor, error)
            return Linearisation(block, None, Residuals(extractor, [batch]))
        gram, recipe = (state := state_of(kernel)).gram, state.recipe
        assert isinstance(recipe, Recipe)
        if gram.left.samples == gram.left.outputs > 8:
            warn(
                f"GaussNewton: {block.name} has {gram.left.outputs:,} residuals for each of as "
                "many samples. If a shape (N, 1) was broadcast against (N,), give both one shape."
            )
        spans, batch = gram.left.ranges, recipe.batch
        chunks = [batch] if len(spans) == 1 else list(map(batch.slice, spans))
        return Linearisation(block, kernel, Residuals(recipe.extractor, chunks))

    def residuals(self) -> Tensor:
        """Return the residuals times their weight, as a float64 column in the kernel's order."""
        try:
            return self.block.weight * self.unweighted()
        except NTKError as error:
            raise _in_name_of(self.block, error) from error.__cause__


class _WholeBatchWatch(TorchFunctionMode):
    """Notices if a call on a few rows fails at a tensor that has a row for every sample."""

    def __init__(self, samples: int) -> None:
        super().__init__()
        self._samples, self.has_met_one = samples, False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return func(*args, **(kwargs or {}))
        except Exception:
            for leaf in trees.tree_leaves((args, kwargs)):
                self.has_met_one |= self._samples in getattr(leaf, "shape", ())[:2]
            raise


def _constant_batch(block: Block, extractor: Extractor, error: NTKError) -> Batch:
    """Return the x of a block that has no kernel because no parameter affects it. If that is not
    the reason, raise `error` in this block's name."""

    def is_constant(x: Batch) -> bool:
        return extractor.sandboxed(lambda runner: not runner.first(x)[0].graph.reached, x)

    model_failed, hint = error.__cause__ is not None, ""
    with suppress(NTKError):  # `error` has said it already.
        batch = Batch.of(block.x, "x")
        few, may_be_constant = batch.slice(slice(_FEW)), True  # The whole may not fit.
        with suppress(NTKError), _WholeBatchWatch(len(batch)) as watch:
            may_be_constant = is_constant(few)
        if model_failed:
            hint = _CLOSURE * (watch.has_met_one and len(batch) > _FEW)
        elif may_be_constant and not isinstance(error, MemoryError) and is_constant(batch):
            return batch
    raise _in_name_of(block, error, hint) from error.__cause__


def _in_name_of(block: Block, error: NTKError, hint: str = "") -> NTKError:
    said = str(error).removeprefix("ntk: ").replace("to ntk or Kernel", "to step")
    said = re.sub(r"Either (convert .*), or pass factor_dtype=.*", r"To train it, \1.", said)
    return type(error)(f"GaussNewton: in {block.name}, {said}{hint}")


_CLOSURE = (
    " If the function closes over a tensor with one row a sample, such as targets y, it cannot run "
    "on a part of x. Pass that tensor too: (lambda x, y: net(x) - y, ntkit.Inputs(x, y))."
)
