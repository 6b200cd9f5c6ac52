"""Lays out and fills the rows of gradients that are written out."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from ntkit.memory import chosen_budget

_PAGE, _LINE = 4096, 64  # Bytes.
_MANY = 256  # With fewer rows, spacing them costs more in writing than it saves in the kernel.
_SCRATCH = 2**21  # Bytes of products that wait in the cache to be copied.


@contextmanager
def spaced_rows(
    rows: int, size: int, like: Tensor, empty: Callable[[tuple[int, int]], Tensor]
) -> Iterator[Tensor]:
    """Allocate rows of gradients by `empty`, to be written inside the block. Rows that lay a whole
    number of pages apart would compete for the same few lines of a CPU's cache, so those are a line
    further apart."""
    if not like.is_cpu or rows < _MANY or size * like.element_size() % _PAGE:
        yield empty((rows, size))
        return
    spaced = empty((rows, size + _LINE // like.element_size()))
    yield spaced[:, :size]
    spaced[:, size:] = 0  # Doing this first would leave one thread to map all the pages.


def multiply_into(out: Tensor, left: Tensor, right: Tensor) -> None:
    """Write a batched matrix product to the rows of `out`, which may be spaced apart. Torch would
    fill those by one small product after another, and share each of them among its threads."""
    out = out.view(len(left), left.shape[1], right.shape[2])
    if out.is_contiguous():
        torch.bmm(left, right, out=out)
        return
    step = max(int(min(_SCRATCH, chosen_budget() / 32)) // out[0].nbytes, 1)
    scratch = out.new_empty(out[:step].shape)
    for to, one, other in zip(*(t.split(step) for t in (out, left, right)), strict=True):
        to.copy_(torch.bmm(one, other, out=scratch[: len(to)]))
