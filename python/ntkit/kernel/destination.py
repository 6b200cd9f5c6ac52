"""Where a dense kernel goes: new memory, sized first, or the user's `out`, checked first."""

import math

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor

from ntkit.arrays import dtype_name
from ntkit.errors import NTKTypeError, NTKValueError
from ntkit.memory import allocate, require_memory

_CANNOT_WRITE = "ntk: out cannot be written: {}."


def require_room(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> None:
    on_host = "" if device.type == "cpu" else ", or an array on the host"
    require_memory(
        math.prod(shape) * dtype.itemsize,
        device,
        f"ntk: a {' × '.join(f'{length:,}' for length in shape)} {dtype_name(dtype)} kernel",
        f"Use ntkit.Kernel, which never forms it, for products, rows, ntkit.spectrum and "
        f"ntkit.solve. Or pass out='K.npy'{on_host}.",
    )


def host_array(shape: tuple[int, ...], dtype: torch.dtype, wanted: DTypeLike | None) -> np.ndarray:
    """Return an empty array, if the host has room for it and for a copy in the `wanted` dtype."""
    host = torch.device("cpu")
    require_room(shape, dtype, host)
    if wanted is not None and (other := np.dtype(wanted)) != dtype_name(dtype):
        size = math.prod(shape) * (dtype.itemsize + other.itemsize)
        what = f"ntk: a {dtype_name(dtype)} kernel with its {other} copy"
        require_memory(size, host, what, "Leave dtype= out.")
    return allocate(shape, dtype, host).numpy()


def destination(
    out: object, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Tensor:
    """Return the tensor to write to, which shares its memory with `out` if that is given. `out`
    may be on the host instead of `device`."""
    if out is None:
        require_room(shape, dtype, device)
        return allocate(shape, dtype, device)
    if not isinstance(out, Tensor | np.ndarray):
        raise NTKTypeError(
            f"ntk: out must be a tensor, a NumPy array or a path, not {type(out).__name__}."
        )
    if tuple(out.shape) != shape:
        raise NTKValueError(f"ntk: out has shape {tuple(out.shape)}, and the kernel has {shape}.")
    if dtype_name(out.dtype) != dtype_name(dtype):
        raise NTKTypeError(
            f"ntk: out is {dtype_name(out.dtype)}, and the kernel is {dtype_name(dtype)}. "
            "Change out, or pass dtype=."
        )
    tensor = _writable_tensor(out) if isinstance(out, Tensor) else _writable_array(out)
    if tensor.device != device and not tensor.is_cpu:
        raise NTKValueError(f"ntk: out is on {tensor.device}, and the model is on {device}.")
    if _may_overlap(tensor):
        raise NTKValueError(_CANNOT_WRITE.format("its entries share memory with each other"))
    return tensor


def _writable_tensor(out: Tensor) -> Tensor:
    if out.requires_grad:
        raise NTKValueError(_CANNOT_WRITE.format("it requires grad"))
    if out.layout != torch.strided or out.is_neg():
        raise NTKValueError(_CANNOT_WRITE.format("it is not a plain dense tensor"))
    if out.is_inference() and not torch.is_inference_mode_enabled():
        raise NTKValueError(_CANNOT_WRITE.format("it was made in inference mode"))
    # Native writes bypass torch, which must still learn that saved values are stale.
    torch.autograd.graph.increment_version(out)
    return out


def _writable_array(out: np.ndarray) -> Tensor:
    if not out.flags.writeable:
        raise NTKValueError(_CANNOT_WRITE.format("it is read-only"))
    if not out.flags.aligned or any(step < 0 or step % out.itemsize for step in out.strides):
        raise NTKValueError(_CANNOT_WRITE.format("it is reversed or not aligned"))
    return torch.from_numpy(out)


def _may_overlap(tensor: Tensor) -> bool:
    span = 1
    for step, length in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if length > 1 and step < span:
            return tensor.numel() > 0
        span += step * (length - 1)
    return False
