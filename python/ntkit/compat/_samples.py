"""Runs a function on each sample alone: under vmap if it can, and otherwise in a loop."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ntkit.arrays import real_entries, real_size
from ntkit.errors import NTKValueError
from ntkit.extract.graph.backward import differentiate
from ntkit.memory import ran_out_of_memory, require_memory

# The ways in which Python code can learn a tensor's values, and so branch on them.
_READERS = {
    *(Tensor.__bool__, Tensor.__int__, Tensor.__float__, Tensor.__index__, Tensor.__contains__),
    *(Tensor.item, Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.is_nonzero),
    *(Tensor.equal, Tensor.allclose, torch.equal, torch.allclose, torch.is_nonzero),
}


class _NoBranches(TorchFunctionMode):
    """Stops a function that reads a tensor's values. `stopped` stays set if it catches that."""

    stopped = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _READERS:
            self.stopped = True
            raise NTKValueError("ntk: the function may branch on the data.")
        return func(*args, **(kwargs or {}))


def _attempt(work: Callable[[], Tensor]) -> Tensor | None:
    """Return None if a faster way to call a function fails. A real fault comes again later."""
    try:
        return work()
    except Exception as error:
        if ran_out_of_memory(error):
            raise
        return None


def without_branches(work: Callable[[], Tensor]) -> Tensor | None:
    """Return the result of `work`, or None if it fails or reads a tensor's values."""
    with _NoBranches() as watch:
        result = _attempt(work)
    return None if watch.stopped else result


def by_vmap(function: Callable[..., Tensor], rows: list[Tensor]) -> Tensor | None:
    """Return the function's outputs for each sample, or None if vmap cannot run it."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "There is a performance drop")
        return _attempt(lambda: torch.func.vmap(function)(*rows))


def by_loop(function: Callable[..., Tensor], rows: list[Tensor], leaves: list[Tensor]) -> Tensor:
    """Return the function's outputs, (samples, outputs), with their first derivatives by `leaves`.

    A graph with a branch for each sample would take quadratic time to read. So each sample is
    differentiated alone, and the result's graph is one product with the Jacobian for each leaf.
    """
    values = []
    jacobians: dict[int, Tensor] = {}
    for n, sample in enumerate(zip(*(tensor.unbind() for tensor in rows), strict=True)):
        y = function(*sample)
        values.append(y.detach())
        if not (leaves and y.requires_grad) or y.is_complex():
            continue
        shape = len(rows[0]), len(y)
        if not jacobians:
            size = 3 * shape[0] * shape[1] * sum(leaf.nbytes for leaf in leaves)
            remedy = "Use fewer samples, or ntkit.ntk on a module that takes the whole batch."
            require_memory(size, y.device, "ntk: the Jacobian of a loop over samples", remedy)
        for a, unit in enumerate(torch.eye(len(y), dtype=y.dtype, device=y.device)):
            for i, gradient in enumerate(differentiate(y, leaves, unit)):
                if gradient is not None:
                    entries = real_entries(gradient)
                    if i not in jacobians:
                        jacobians[i] = entries.new_zeros(*shape, real_size(leaves[i]))
                    jacobians[i][n, a] = entries
    output = torch.stack(values)
    for i, jacobian in jacobians.items():
        change = jacobian @ real_entries(leaves[i])
        output = output + (change - change.detach()).to(output.dtype)
    return output
