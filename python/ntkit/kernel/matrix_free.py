"""What can be had from a kernel's terms in time and memory linear in the number of samples."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ntkit.factors.terms import Side, Term


def add_diagonal(terms: Sequence[Term], out: Tensor) -> None:
    """Add the diagonal to `out`, (samples, outputs)."""
    for left, right, offset in terms:
        (f, g), (f_right, g_right) = _cast(left, out.dtype), _cast(right, out.dtype)
        out += ((f * f_right).sum(2) + offset) * (g * g_right).sum(2)


def add_product(terms: Sequence[Term], vectors: Tensor, out: Tensor) -> None:
    """Add K v to `out` for each v in `vectors`; both are (vectors, samples, outputs).

    For each term, M = F'ᵀ diag(v) G' is a gradient, and the product is the row sums of (F M) ∘ G.
    """
    for left, right, offset in terms:
        (f, g), (f_right, g_right) = _cast(left, out.dtype), _cast(right, out.dtype)
        for vector, total in zip(vectors, out, strict=True):
            weighted = g_right * vector.unsqueeze(2)
            if f_right.shape[1] < weighted.shape[1]:
                weighted = weighted.sum(1, keepdim=True)
            weighted = weighted.flatten(0, 1)
            gradient = f_right.flatten(0, 1).T @ weighted
            pushed = torch.addmm(offset * weighted.sum(0), f.flatten(0, 1), gradient)
            total += (pushed.unflatten(0, f.shape[:2]) * g).sum(2)


def _cast(side: Side, dtype: torch.dtype) -> Side:
    return Side(side.features.to(dtype), side.backprops.to(dtype))
