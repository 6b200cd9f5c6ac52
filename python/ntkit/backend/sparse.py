"""Assembles the terms of lookup tables, which are products of sparse rows, on the host."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ntkit.arrays import on_host
from ntkit.jacobian.terms import Side, Term

_BLOCK_ENTRIES = 2**21


def add_sparse(terms: Sequence[Term], out: Tensor) -> None:
    """Add their sum to `out`, (samples, outputs, samples', outputs').

    Each entry is summed in the order of the positions, so a symmetric sum is exactly symmetric.
    """
    if not terms or out.numel() == 0:
        return
    left, right = _sparse_rows(terms, out.dtype)
    right, outputs = right.T.tocsr(), out.shape[1]
    step = max(_BLOCK_ENTRIES // out[0].numel(), 1)
    for start in range(0, len(out), step):
        block = (left[start * outputs : (start + step) * outputs] @ right).toarray()
        out[start : start + step] += torch.from_numpy(block).view(-1, *out.shape[1:]).to(out.device)


def add_sparse_diagonal(terms: Sequence[Term], out: Tensor) -> None:
    """Add the diagonal of their sum to `out`, (samples, outputs)."""
    if terms and out.numel() > 0:
        left, right = _sparse_rows(terms, out.dtype)
        sums = np.asarray(left.multiply(right).sum(1)).reshape(out.shape)
        out += torch.from_numpy(sums).to(out.device)


def _sparse_rows(terms: Sequence[Term], dtype: torch.dtype) -> tuple[Any, Any]:
    """Return both sides as SciPy arrays, with the terms' positions one after another."""
    from scipy import sparse

    sides = [side for term in terms for side in (term.left, term.right)]
    sides = list(map(Side, *(on_host(tensors) for tensors in zip(*sides, strict=True))))
    lefts, rights = sides[::2], sides[1::2]

    def matrix(side: Side, width: int) -> Any:
        values = side.backprops.to(dtype, copy=True).flatten(0, 1)
        positions = side.features.expand(side.backprops.shape).flatten().clone()
        starts = np.arange(len(values) + 1) * values.shape[1]
        rows = sparse.csr_array(
            (values.flatten().numpy(), positions.numpy(), starts), (len(values), width)
        )
        rows.sum_duplicates()
        rows.eliminate_zeros()
        return rows

    widths = [1 + int(max(a[0].max(), b[0].max())) for a, b in zip(lefts, rights, strict=True)]
    left, right = (sparse.hstack(list(map(matrix, own, widths)), "csr") for own in (lefts, rights))
    left.sort_indices()
    return left, right
