"""Evaluates a block's residuals as its kernel does, on stand-ins. The model is only read."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ntkit.errors import NTKError, NTKValueError
from ntkit.extract.batch import Batch
from ntkit.extract.extractor import Extractor
from ntkit.extract.graph.forward import ModelFailure, Runner
from ntkit.extract.graph.walk import leaves_behind, nodes_behind
from ntkit.torch_internals import trees


class Residuals:
    """Gives a function's residuals at whatever values its parameters have now."""

    def __init__(self, extractor: Extractor, chunks: Sequence[Batch]) -> None:
        """x comes in several `chunks` if the whole would exceed the memory budget."""
        self._extractor, self._chunks = extractor, chunks
        # A copy of each chunk that the function takes, and whether that has to require grad. x
        # itself may share memory with a parameter, and would then move with it.
        self._forms: dict[Batch, tuple[Batch, bool]] = {}

    def __call__(self) -> Tensor:
        """Return them as a float64 column, in the kernel's order."""
        sandboxed = self._extractor.sandboxed
        return torch.cat([sandboxed(partial(self._column, x), x) for x in self._chunks])

    def _column(self, x: Batch, runner: Runner) -> Tensor:
        try:
            output = (
                _output(runner, *self._forms[x]) if x in self._forms else self._first(x, runner)
            )
        except ModelFailure as failure:
            raise failure.error from failure.__cause__
        return output.detach().reshape(-1, 1).double()

    def _first(self, x: Batch, runner: Runner) -> Tensor:
        """Find a form of x that the function takes, in the order in which the kernel tries them."""
        failures = []
        try:
            for cast, _ in x.casts(runner.dtype == torch.float64):
                for requires_grad in (False, True):
                    try:
                        output = _output(runner, cast, requires_grad)
                    except ModelFailure as failure:
                        failures.append(failure)
                        continue
                    if self._originals_behind(output):
                        self._require_nothing_stale(partial(_output, runner, cast, requires_grad))
                    self._forms[x] = cast, requires_grad
                    return output
            raise max(failures, key=lambda failure: failure.steps)
        finally:
            failures.clear()  # Their tracebacks hold graphs, and this frame.

    def _originals_behind(self, tensor: Tensor) -> list[Tensor]:
        """List the parameters that a tensor depends on, other than through their stand-ins."""
        includes = self._extractor.selection.includes
        return [leaf for leaf in leaves_behind(tensor) if includes(leaf, True)]

    def _require_nothing_stale(self, call: Callable[[TorchFunctionMode], Tensor]) -> None:
        """Refuse a value that has a gradient by the parameters, and yet does not move with them.
        It was made before the call, so two calls meet the same tensor. A view does move."""
        first, second = _Operands(), _Operands()
        first.note(call(first))
        second.note(output := call(second))
        nodes = set(nodes_behind([output.grad_fn]))
        for tensor in (one for key, one in first.met.items() if key in second.met):
            for parameter in self._originals_behind(tensor) if tensor.grad_fn in nodes else ():
                if not _is_view(tensor, parameter):
                    name = self._extractor.selection.name(parameter)
                    raise NTKValueError(
                        f"the function uses a tensor of shape {tuple(tensor.shape)} that was "
                        f"computed from {name} outside it, and so cannot follow a step. Compute "
                        "it inside the function, or use its detach() if it is data."
                    )


def is_outside_domain(error: NTKError) -> bool:
    """Return whether the function failed as a factorisation does where a number would be NaN."""
    return isinstance(error.__cause__, torch.linalg.LinAlgError)  # type: ignore[attr-defined]


def _output(
    runner: Runner, x: Batch, requires_grad: bool, mode: TorchFunctionMode | None = None
) -> Tensor:
    runner.sandbox.rewind()
    return runner.output(x.copied(requires_grad), mode, copy=False)


def _is_view(tensor: Tensor, of: Tensor) -> bool:
    if not tensor.layout == of.layout == torch.strided:
        return False
    return tensor.untyped_storage().data_ptr() == of.untyped_storage().data_ptr()


class _Operands(TorchFunctionMode):
    """Keeps every tensor with a graph that a torch function is given."""

    def __init__(self) -> None:
        super().__init__()
        self.met: dict[int, Tensor] = {}

    def note(self, value: object) -> None:
        for leaf in trees.tree_leaves(value):
            if isinstance(leaf, Tensor) and not leaf.is_leaf:
                self.met[id(leaf)] = leaf

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.note((args, kwargs))
        return func(*args, **(kwargs or {}))
