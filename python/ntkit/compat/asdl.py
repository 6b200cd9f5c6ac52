"""Offers ASDL's NTK functions. Its methods differ in cost alone, so they take one route here."""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from ntkit.errors import NTKTypeError, NTKValueError, require_choice, require_count
from ntkit.kernel.function import ntk

__all__ = [
    "batch",
    "empirical_class_wise_direct_ntk",
    "empirical_class_wise_hadamard_ntk",
    "empirical_direct_ntk",
    "empirical_implicit_ntk",
]

Samples: TypeAlias = "Tensor | DataLoader[Any]"


def empirical_direct_ntk(model: nn.Module, x1: Tensor, x2: Tensor | None = None) -> Tensor:
    """Compute the empirical NTK between every pair of outputs.

    Args:
        model: A module that gives O outputs for each sample. Its trainable parameters count.
        x1: N samples.
        x2: M samples. None means x1.

    Returns:
        The kernel, (N, M, O, O).

    >>> import torch
    >>> from torch import nn
    >>> from ntkit.compat.asdl import empirical_direct_ntk
    >>> empirical_direct_ntk(nn.Linear(2, 3), torch.ones(5, 2), torch.ones(4, 2)).shape
    torch.Size([5, 4, 3, 3])
    """
    return ntk(model, x1, x2, outputs="full")


def empirical_class_wise_direct_ntk(
    model: nn.Module, x1: Tensor, x2: Tensor | None = None, precond: None = None
) -> Tensor:
    """Compute the empirical NTK of each output with itself.

    `empirical_class_wise_hadamard_ntk` is another name for this function.

    Args:
        model: A module that gives O outputs for each sample. Its trainable parameters count.
        x1: N samples.
        x2: M samples. None means x1.
        precond: It must be None, since ASDL's preconditioners are not offered.

    Returns:
        The kernel, (N, M, O).

    >>> import torch
    >>> from torch import nn
    >>> from ntkit.compat.asdl import empirical_class_wise_direct_ntk
    >>> empirical_class_wise_direct_ntk(nn.Linear(1, 2), torch.tensor([[2.0]])).tolist()
    [[[5.0, 5.0]]]
    """
    _require_none(precond)
    return ntk(model, x1, x2, outputs="diagonal")


def empirical_implicit_ntk(
    model: nn.Module, x1: Tensor, x2: Tensor | None = None, precond: None = None
) -> Tensor:
    """Compute the same kernel as `empirical_direct_ntk`.

    Args:
        model: A module that gives O outputs for each sample. Its trainable parameters count.
        x1: N samples.
        x2: M samples. None means x1.
        precond: It must be None, since ASDL's preconditioners are not offered.

    Returns:
        The kernel, (N, M, O, O).

    >>> import torch
    >>> from torch import nn
    >>> from ntkit.compat.asdl import empirical_implicit_ntk
    >>> empirical_implicit_ntk(nn.Linear(1, 2), torch.tensor([[2.0]])).tolist()
    [[[[5.0, 0.0], [0.0, 5.0]]]]
    """
    _require_none(precond)
    return empirical_direct_ntk(model, x1, x2)


def _require_none(precond: object) -> None:
    if precond is not None:
        raise NTKValueError("ntk: ASDL's preconditioners are not supported. Pass precond=None.")


empirical_class_wise_hadamard_ntk = empirical_class_wise_direct_ntk

_TILED = (empirical_direct_ntk, empirical_class_wise_direct_ntk, empirical_implicit_ntk)


def batch(
    kernel_fn: Callable[..., Tensor],
    model: nn.Module,
    x1: Samples,
    x2: "Samples | None" = None,
    batch_size: int = 1,
    store_on_device: bool = True,
    is_distributed: bool = False,
    gather_type: str = "master",
) -> Tensor:
    """Compute a kernel over tensors or data loaders, block by block.

    This module's functions work in tiles already, so they get all the samples in one call.

    Args:
        kernel_fn: `kernel_fn(model, x1, x2=None)` gives a block, with the samples' axes first.
        model: The module. The samples are moved to its device.
        x1: N samples: a tensor, or a `DataLoader`, which is read once. Of a batch that is a tuple
            or a list, such as (inputs, labels), the first item counts.
        x2: M samples. None means x1, and then only the upper blocks are computed.
        batch_size: The samples in each block of a tensor. It need not divide their number.
        store_on_device: If False, finished blocks wait on the host.
        is_distributed: It must be False. `ntkit.Kernel` shares work between processes.
        gather_type: `master`, `all` or `split`. As in ASDL, one process has no use for it.

    Returns:
        The kernel, (N, M, O, O) or (N, M, O) as `kernel_fn` has it, on the model's device.

    >>> import torch
    >>> from torch import nn
    >>> from torch.utils.data import DataLoader
    >>> from ntkit.compat.asdl import batch, empirical_direct_ntk
    >>> loader = DataLoader(torch.utils.data.TensorDataset(torch.ones(5, 2)), batch_size=2)
    >>> batch(empirical_direct_ntk, nn.Linear(2, 3), loader).shape
    torch.Size([5, 5, 3, 3])
    """
    require_count("batch", "batch_size", batch_size)
    require_choice("batch", "gather_type", gather_type, ("master", "all", "split"))
    if is_distributed:
        raise NTKValueError(
            "batch: is_distributed=True is not supported. Use ntkit.Kernel(model, x, group=...)."
        )
    if not callable(kernel_fn) or not isinstance(model, nn.Module):
        raise NTKTypeError("batch: expected a kernel function, and then a module.")
    if (parameter := next(model.parameters(), None)) is None:
        raise NTKValueError("batch: the model has no parameters.")
    device, tiled = parameter.device, kernel_fn in _TILED
    down = _batches(x1, "x1", batch_size, tiled)
    across = down if x2 is None else _batches(x2, "x2", batch_size, tiled)

    blocks: list[list[Tensor]] = [[] for _ in down]
    for i, one in enumerate(down):
        for j, other in enumerate(across):
            if x2 is None and j < i:
                block = blocks[j][i].transpose(0, 1)
                block = block.transpose(2, 3) if block.ndim == 4 else block
            else:
                inputs = [one] if x2 is None and i == j else [one, other]
                block = kernel_fn(model, *(x.to(device) for x in inputs))
            if block.shape[:2] != (len(one), len(other)) or block.ndim > 4:
                raise NTKValueError(
                    f"batch: for {len(one)} and {len(other)} samples, kernel_fn gave shape "
                    f"{tuple(block.shape)}, not (N, M), (N, M, O) or (N, M, O, O)."
                )
            if len(down) == len(across) == 1:
                return block.to(device)
            blocks[i].append(block if store_on_device else block.cpu())
    return torch.cat([torch.cat(row, 1) for row in blocks]).to(device)


def _batches(x: object, name: str, size: int, join: bool) -> list[Tensor]:
    """List the batches of a tensor or a loader. If `join`, those of one shape become one."""
    if isinstance(x, Tensor) and x.ndim > 0:
        return [x] if join else list(x.split(size))
    if not isinstance(x, DataLoader):
        raise NTKTypeError(
            f"batch: {name} must be a DataLoader or a tensor with one row per sample, not "
            f"{type(x).__name__}."
        )
    found = [item[0] if isinstance(item, tuple | list) else item for item in x]
    if not found or not all(isinstance(item, Tensor) and item.ndim > 0 for item in found):
        raise NTKTypeError(
            f"batch: {name} must yield at least one batch, and each must be a tensor or start "
            "with one."
        )
    return [torch.cat(found)] if join and len({t.shape[1:] for t in found}) == 1 else found
