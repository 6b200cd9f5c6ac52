"""Checks, before any entry is written, that the kernel lies within the range of its dtype."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ntkit.arrays import dtype_name, nonfinite_rows
from ntkit.errors import NTKValueError, warn
from ntkit.jacobian.parts import Part
from ntkit.jacobian.protocol import Held

# On a device, factors up to this size are copied side by side, so that one reduction checks all.
JOINED_BYTES = 2**26


def require_finite_kernel(
    jacobian: Held, named: Iterable[tuple[str, Tensor]], dtype: torch.dtype
) -> None:
    """Raise if the kernel will not be finite, and warn if it will underflow. `named` holds the
    model's parameters, and `dtype` is the precision of the sums.

    By Cauchy–Schwarz no entry or partial sum exceeds the largest diagonal entry's bound, in this
    kernel or in its cross with another that passes. So one pass over the factors is enough.
    """
    parts, info = [part for _, part in _layers_and_parts(jacobian)], torch.finfo(dtype)
    if not parts or jacobian.samples == 0:
        return
    squares, largest = _quick_sizes(jacobian.output, parts)
    if not _is_small(len(parts), squares, info):
        if fault := _nonfinite_factor(jacobian):
            for name, tensor in named:
                if jacobian.coverage[name] != "unused" and (own := nonfinite_rows(tensor.detach())):
                    raise NTKValueError(f"ntk: parameter '{name}' has {own}.")
            raise NTKValueError(f"ntk: {fault}.{_remedy(jacobian.dtype)}")
        _require_small_rows(jacobian, info.max / 2, dtype)
    if not _is_large(largest, squares, info):
        _warn_of_underflow(parts, jacobian.dtype, dtype)


def is_plainly_in_range(factors: list[Tensor], parts: int, witness: Tensor | None) -> bool:
    """Return whether `require_finite_kernel` would find nothing, in the fewest operations.

    `factors` are contiguous, (samples, outputs or 1, width), and make so many `parts`. The first
    diagonal entry is at least the square of the `witness`'s first row, or with none, at least 1.
    """
    first = factors[0]
    if first.is_cpu:
        with np.errstate(all="ignore"):
            squares = float(np.concatenate([_row_squares(t) for t in factors]).sum())
            largest = 1.0 if witness is None else _row_squares(witness[:1]).item()
    else:
        if sum(t.nbytes for t in factors) > JOINED_BYTES:
            joined = torch.stack([torch.linalg.vector_norm(t) for t in factors])
        else:
            joined = torch.cat(
                [t if t.shape[1] == 1 else t.view(len(t), 1, -1) for t in factors], 2
            )
        norm = torch.linalg.vector_norm(joined)
        if witness is None:
            total, least = norm.item(), 1.0
        else:
            total, least = torch.stack([norm, torch.linalg.vector_norm(witness[0])]).tolist()
        squares, largest = total * total, least * least
    info = torch.finfo(first.dtype)
    return _is_small(parts, squares, info) and _is_large(largest, squares, info)


def _is_small(parts: int, squares: float, info: torch.finfo) -> bool:
    root = parts * (1 + squares)
    return root * root < info.max / 2


def _is_large(largest: float, squares: float, info: torch.finfo) -> bool:
    return info.tiny / info.eps * (1 + squares) < largest < math.inf


def _row_squares(tensor: Tensor) -> Any:
    """NumPy stays on one thread. Torch's OpenMP would hang in a forked child."""
    rows = tensor.numpy().reshape(tensor.shape[0], 1, -1)
    return (rows @ rows.swapaxes(1, 2)).ravel()


def _layers_and_parts(jacobian: Held) -> list[tuple[str, Part]]:
    return [
        (parameter.layer, summand)
        for parameter in jacobian.parameters
        for part in jacobian.parts[parameter.name]
        for summand in part.summands()
    ]


def _quick_sizes(output: Tensor, parts: list[Part]) -> tuple[float, float]:
    """Return the sum of the squares of all factors, which is NaN if any of them is, and the most
    that one part adds to the first sample's diagonal entries."""
    tensors = {id(t): t for part in parts for t in part.tensors() if t.is_floating_point()}
    tensors[id(output)] = output
    # One row of a tensor that repeats it is enough, since the bound is for each row.
    wanted = [t if t.stride(0) else t[:1] for t in tensors.values()]
    if output.is_cpu:
        with np.errstate(all="ignore"):
            squares = list(map(_row_squares, wanted))
            total, firsts = float(np.concatenate(squares).sum()), [s.item(0) for s in squares]
    else:
        norms = [torch.linalg.vector_norm(t, dim=tuple(range(1, t.ndim))) for t in wanted]
        joined = torch.stack([torch.cat(norms).norm(), *(norm[0] for norm in norms)])
        total, *firsts = joined.square().tolist()  # The device is waited for once.
    first = dict(zip(tensors, firsts, strict=True))
    features = (first[id(outer.features)] if (outer := p.factored()) else 1 for p in parts)
    return total, max(first[id(p.backprops)] * f for p, f in zip(parts, features, strict=True))


def _warn_of_underflow(parts: list[Part], factor_dtype: torch.dtype, dtype: torch.dtype) -> None:
    """Warn if the largest entry is denormal, or if F Fᵀ or G Gᵀ is in a term that matters beside
    that entry. Sizes are logarithms here, which cannot underflow, and −∞ is a true zero."""

    def sizes(tensor: Tensor) -> Any:
        values = tensor.cpu().numpy()
        most = np.maximum(values.max((1, 2), initial=0), -values.min((1, 2), initial=0))
        with np.errstate(divide="ignore"):
            return np.log10(most, dtype=np.float64)

    g = np.stack([sizes(part.backprops) for part in parts])
    f = np.stack([sizes(o.features) if (o := p.factored()) else np.zeros(len(g.T)) for p in parts])
    if not (nonzero := np.isfinite(f + g)).any():
        return
    least = math.log10(max(math.sqrt(torch.finfo(dtype).tiny), torch.finfo(factor_dtype).tiny))
    largest = (f + g).max()
    if largest < least or (f.clip(least) + g.clip(least))[nonzero].max() > largest:
        narrow = torch.float32 if torch.float32 in (dtype, factor_dtype) else dtype
        warn(
            f"ntk: the kernel underflows {dtype_name(narrow)}, so entries lose digits or come out "
            f"as zero. The largest is about 1e{round(2 * largest)}.{_remedy(narrow)}"
        )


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
