"""Gives what the tiles of a kernel's file must yield in a product with random vectors.

This takes about one matrix-free product, however many tiles there are. Arrays here are float64 and
on the host, with an axis for the samples and one for their outputs, which `trace` sums away.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ntkit.jacobian.protocol import Held, Jacobian, even_ranges
from ntkit.kernel.gram import Gram
from ntkit.memory import working_budget

_PROBES = 2
# Entry [i, j] may be off by this share of √(K[i, i] K[j, j]), in the root mean square of a row.
# Another processor rounds the factors differently, and a deep network with a high s amplifies that.
_ROUNDING = {torch.float32: 2.0**-16, torch.float64: 2.0**-38}


class TileCheck:
    """Compares a Gram with finished tiles of `side` samples, or with another run's `sketch`."""

    def __init__(self, gram: Gram, side: int) -> None:
        self._gram, self._side = gram, side
        dtypes = gram.dtype, gram.left.dtype, gram.right.dtype
        self._rounding = max(_ROUNDING[dtype] for dtype in dtypes)
        self._norms = {own: self._row_norms(own) for own in dict.fromkeys([gram.left, gram.right])}

    def _row_norms(self, jacobian: Jacobian) -> Tensor:
        """Return the norms of J's rows. Small ones are raised, as terms may have cancelled."""
        own = dataclasses.replace(self._gram.between(jacobian), reduction="matrix")
        squares = own.at(torch.float64).diagonal().cpu().view(jacobian.output.shape).clamp(min=0)
        norms = (
            squares.sum(1, keepdim=True) if self._gram.reduction == "trace" else squares
        ).sqrt()
        least = torch.finfo(self._gram.dtype).tiny ** 0.5  # Smaller entries underflow.
        return norms + (norms.median() / 16 + least if norms.numel() else 0)

    def _bands(self) -> Iterator[tuple[float, float]]:
        """Yield a random sum of the norms in each band of samples, and how far that may be off."""
        for norms in self._norms.values():
            weighted = norms * _normal(*norms.shape)
            for band in even_ranges(len(norms), self._side):
                yield float(weighted[band].sum()), self._rounding * float(norms[band].norm()) * 4

    def sketch(self) -> list[float]:
        """Return a few numbers that depend on every sample, and to rounding on no processor."""
        return [total for total, _ in self._bands()]

    def fits_sketch(self, sketch: Sequence[float]) -> bool:
        bands = list(self._bands())
        return len(bands) == len(sketch) and all(
            abs(total - given) <= allowed
            for (total, allowed), given in zip(bands, sketch, strict=True)
        )

    @cached_property
    def _vectors(self) -> Tensor:
        """These are scaled so that every column counts alike, however small its entries."""
        norms = self._norms[self._gram.right]
        return _normal(*norms.shape, _PROBES) / norms.unsqueeze(2)

    def product(self, entries: Tensor, rows: slice, columns: slice) -> Tensor:
        """Multiply one tile, which is laid out as in the file, by its share of the vectors."""
        v, reduction = self._vectors[columns], self._gram.reduction
        if reduction == "matrix":
            entries = entries.view(rows.stop - rows.start, self._gram.left.outputs, *v.shape[:2])
        tile = {"matrix": "namb,mb", "full": "nmab,mb", "diagonal": "nma,ma", "trace": "nm,ma"}
        return torch.einsum(f"{tile[reduction]}k->nak", entries.double(), v)

    def agreement(self, products: Sequence[tuple[slice, int, Tensor]]) -> list[bool]:
        """Return whether each band agrees to rounding. A band is given by its samples, the number
        of column samples that are finished, and the sum of its tiles' products."""
        gaps = [found.clone() for _, _, found in products]
        order = sorted(range(len(products)), key=lambda i: products[i][1])
        for groups in self._output_groups():
            pulled: list[dict[str, Tensor]] = [{} for _ in groups]
            reached = 0
            for i in order:  # Each band's columns include those of the one before.
                rows, stop, _ = products[i]
                for columns in even_ranges(self._gram.right.samples, self._side):
                    if reached <= columns.start < stop:
                        self._add_vjp(columns, groups, pulled)
                reached = stop
                self._subtract_jvp(rows, groups, pulled, gaps[i])
        norms, each = self._norms[self._gram.left], self._vectors.shape[1]
        each = 1 if self._gram.reduction == "diagonal" else each
        return [
            bool((gap.abs().amax(2) <= self._rounding * (stop * each) ** 0.5 * norms[rows]).all())
            for (rows, stop, _), gap in zip(products, gaps, strict=True)
        ]

    def _output_groups(self) -> list[list[slice]]:
        """List the outputs that meet each other, in as many passes as the memory budget needs."""
        gram = self._gram
        if gram.reduction in ("matrix", "full"):
            return [[slice(None)]]
        each = 8 * _PROBES * max(sum(gram.right.sizes.values()), 1)
        apart = [slice(a, a + 1) for a in range(gram.left.outputs)]
        step = int(max(min(working_budget(gram.device) / 8 / each, len(apart)), 1))
        return [apart[start : start + step] for start in range(0, len(apart), step)]

    def _pieces(
        self, jacobian: Jacobian, samples: slice, groups: list[slice], array: Tensor
    ) -> Iterator[tuple[int, Held, Tensor]]:
        """Yield a group's number, its factors for some of the samples, and its rows of `array`."""
        for span, block in jacobian.section(samples).blocks():
            for i, outputs in enumerate(groups):
                own = array[span] if array.shape[1] == 1 else array[span, outputs]
                yield i, block.select(outputs=outputs), own

    def _add_vjp(
        self, columns: slice, groups: list[slice], pulled: list[dict[str, Tensor]]
    ) -> None:
        gram = self._gram
        for i, block, v in self._pieces(gram.right, columns, groups, self._vectors[columns]):
            for name, own in block.vjp(v.flatten(0, 1).to(gram.device), gram.backend).items():
                pulled[i][name] = pulled[i].get(name, 0) + own

    def _subtract_jvp(
        self, rows: slice, groups: list[slice], pulled: list[dict[str, Tensor]], out: Tensor
    ) -> None:
        gram = self._gram
        like = torch.empty(0, _PROBES, dtype=torch.float64, device=gram.device)
        for i, block, own in self._pieces(gram.left, rows, groups, out):
            tangents = {a: pulled[i][b] for a, b in gram.partners.items() if b in pulled[i]}
            own -= block.jvp(tangents, like, gram.backend).cpu().view(own.shape)


def _normal(*shape: int) -> Tensor:
    """Draw from NumPy's legacy generator, whose numbers are the same in every release."""
    return torch.from_numpy(np.random.RandomState(0).standard_normal(shape))
