"""Multiplies by a Jacobian (jvp) and by its transpose (vjp), in plain torch.

For an outer product, Jᵀv is Gᵀ diag(v) F, and J t is the row sums of (F Tᵀ) ∘ G. Samples are taken
in blocks that stay in the cache for all vectors, so each factor is read from memory once, and
nothing as large as a factor is made. Only the near factor is touched outside a matrix product.
"""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ntkit.jacobian.parts import Bilinear

# Numbers in a block of the widest factor.
_CPU_BLOCK = 2**19
_ACCELERATOR_BLOCK = 2**24
_FEWEST_SAMPLES = 64
_COLUMNS = 256  # Of a matrix product: vectors are taken together until it has so many.


class _Scratch:
    """Lends one temporary to every block. New memory for each would cost a third of the time."""

    def __init__(self, like: Tensor) -> None:
        self._memory = like.new_empty(0)

    def __call__(self, *shape: int) -> Tensor:
        if (size := math.prod(shape)) > len(self._memory):
            self._memory = self._memory.new_empty(size)
        return self._memory[:size].view(shape)


def vjp(queue: Sequence[Bilinear], vectors: Tensor) -> None:
    scratch = _Scratch(vectors)
    for (near, far, total), v in _in_blocks(queue, vectors):
        if near is None:
            total[:, 0].addmm_(v.flatten(0, 1).T, far.reshape(len(v) * v.shape[1], total.shape[2]))
            continue
        for group in _groups(total):
            weights = v[:, :, group].mT
            weigh = torch.mul if near.shape[1] == 1 else torch.bmm
            weighted = weigh(weights, near, out=scratch(*weights.shape[:2], near.shape[2]))
            total[group].flatten(0, 1).addmm_(weighted.flatten(1).T, far)


def jvp(queue: Sequence[Bilinear], out: Tensor) -> None:
    scratch = _Scratch(out)
    for (near, far, matrices), own in _in_blocks(queue, out):
        if near is None:
            own += far.unflatten(1, (own.shape[1], matrices.shape[2])) @ matrices[:, 0].T
            continue
        for group in _groups(matrices):
            pushed = scratch(len(far), *matrices[group].shape[:2])
            torch.mm(far, matrices[group].flatten(0, 1).T, out=pushed.flatten(1))
            single = near.shape[1] == 1
            own[:, :, group] += (
                pushed.mul_(near).sum(2).unsqueeze(1) if single else near @ pushed.mT
            )


def _in_blocks(queue: Sequence[Bilinear], vectors: Tensor) -> Iterator[tuple[Bilinear, Tensor]]:
    """Yield each product for one block of samples after another, in the vectors' dtype."""
    samples, outputs, _ = vectors.shape
    widths = (max(outputs * one.matrices.shape[1], one.far.shape[1]) for one in queue)
    room = _CPU_BLOCK if vectors.is_cpu else _ACCELERATOR_BLOCK
    width = max(_COLUMNS, *widths, 0)
    size = max(room // width, min(_FEWEST_SAMPLES, 4 * room // width), 1)
    for block in (slice(start, start + size) for start in range(0, samples, size)):
        for near, far, matrices in queue:
            near = None if near is None else near[block].to(vectors.dtype)
            yield Bilinear(near, far[block].to(vectors.dtype), matrices), vectors[block]


def _groups(matrices: Tensor) -> Iterator[slice]:
    size = max(_COLUMNS // max(matrices.shape[1], 1), 1)
    return (slice(start, start + size) for start in range(0, len(matrices), size))
