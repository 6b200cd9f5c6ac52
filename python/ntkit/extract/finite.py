"""Proves, before any entry is written, that the kernel will be finite; or says why it will not."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from ntkit.arrays import dtype_name, nonfinite_rows
from ntkit.errors import NTKValueError
from ntkit.jacobian.parts import Part
from ntkit.jacobian.protocol import Held


def require_finite_kernel(
    jacobian: Held, named: Iterable[tuple[str, Tensor]], dtype: torch.dtype
) -> None:
    """`named` holds the model's parameters, and `dtype` is the precision of the sums.

    By Cauchy–Schwarz no entry or partial sum exceeds the largest diagonal entry's bound, in this
    kernel or in its cross with another that passes. So one pass over the factors is enough.
    """
    limit = torch.finfo(dtype).max / 2
    if _crude_bound(jacobian) < limit:
        return
    if fault := _nonfinite_factor(jacobian):
        for name, parameter in named:
            if jacobian.coverage[name] != "unused" and (own := nonfinite_rows(parameter.detach())):
                raise NTKValueError(f"ntk: parameter '{name}' has {own}.")
        raise NTKValueError(f"ntk: {fault}.{_remedy(jacobian.dtype)}")
    _require_small_rows(jacobian, limit, dtype)


def _layers_and_parts(jacobian: Held) -> list[tuple[str, Part]]:
    return [
        (parameter.layer, summand)
        for parameter in jacobian.parameters
        for part in jacobian.parts[parameter.name]
        for summand in part.summands()
    ]


def _crude_bound(jacobian: Held) -> float:
    """Bound the kernel by one norm of everything, which is quick to take. NaN if anything is."""
    parts = _layers_and_parts(jacobian)
    tensors = {id(t): t for _, part in parts for t in part.tensors() if t.is_floating_point()}
    root = len(parts) * (1 + _sum_of_squares([jacobian.output, *tensors.values()]))
    return root * root


def _sum_of_squares(tensors: list[Tensor]) -> float:
    tensors = [t if t.stride(0) else t[:1] for t in tensors]  # One row bounds its repeats.
    if tensors[0].is_cpu:  # On one thread: torch's OpenMP would hang in a forked child.
        return sum(float(np.einsum("i,i", *[t.numpy().ravel()] * 2)) for t in tensors)
    # One number crosses to the host, so the device is waited for once.
    return float(torch.stack([torch.linalg.vector_norm(t) for t in tensors]).square().sum())


def _nonfinite_factor(jacobian: Held) -> str | None:
    """Describe the first fault in the order of evaluation: forward, then backward."""
    precision = dtype_name(jacobian.dtype)
    parts = _layers_and_parts(jacobian)
    blame = "the model"
    for layer, part in parts:
        if outer := part.factored():
            if fault := nonfinite_rows(outer.features):
                return (
                    f"{blame} overflowed {precision} or left a function's domain: "
                    f"the input of '{layer}' has {fault}"
                )
            blame = f"layer '{layer}'"
    if fault := nonfinite_rows(jacobian.output):
        return f"{blame} overflowed {precision} or left a function's domain: the output has {fault}"
    for layer, part in reversed(parts):
        if fault := nonfinite_rows(part.backprops):
            return (
                f"the gradient at layer '{layer}' overflowed {precision} or is undefined: "
                f"it has {fault}"
            )
    return None


def _require_small_rows(jacobian: Held, limit: float, dtype: torch.dtype) -> None:
    def norms(tensor: Tensor) -> Tensor:  # Over the outputs too, which `trace` sums.
        return torch.linalg.vector_norm(tensor.cpu(), dim=(1, 2), dtype=torch.float64).clamp(min=1)

    total = torch.zeros(jacobian.samples, dtype=torch.float64, device="cpu")
    for parameter in jacobian.parameters:
        total += sum(part.norms(norms) for part in jacobian.parts[parameter.name]) ** 2
        if len(rows := (total >= limit).nonzero()):
            raise NTKValueError(
                f"ntk: the kernel overflows {dtype_name(dtype)} at layer '{parameter.layer}', in "
                f"row {int(rows[0])}.{_remedy(dtype)}"
            )


def _remedy(dtype: torch.dtype) -> str:
    wider = "Try dtype=torch.float64, or check" if dtype == torch.float32 else "Check"
    return f" {wider} the scale of x and of the weights."
