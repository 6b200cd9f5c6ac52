"""The Gram of two Jacobians, which is the kernel. Every computation with one starts here."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from ntkit.backend.portable import Backend
from ntkit.backend.sparse import add_sparse, add_sparse_diagonal
from ntkit.backend.tiles import mirroring, tiles_between
from ntkit.errors import NTKValueError
from ntkit.jacobian.pairing import pair_terms, partners_of
from ntkit.jacobian.protocol import Held, Jacobian
from ntkit.jacobian.terms import Terms, select_block
from ntkit.kernel.destination import destination
from ntkit.memory import chosen_budget
from ntkit.progress import Progress, ProgressOption, reporting, share_of

REDUCTIONS = ("matrix", "trace", "diagonal", "full")
_CPU_BLOCK, _ACCELERATOR_BLOCK = 2**17, 2**20  # Numbers in a temporary.
_MOST_PRODUCT_BYTES = 2**30


def dense_shape(reduction: str, left: tuple[int, int], right: tuple[int, int]) -> tuple[int, ...]:
    """Return the shape of a dense kernel whose sides are each (samples, outputs)."""
    (n, a), (m, b) = left, right
    if a != b and reduction in ("trace", "diagonal"):
        raise NTKValueError(
            f"ntk: outputs='{reduction}' pairs outputs one to one, and the sides have {a} and {b}."
        )
    shapes = {
        "matrix": (n * a, m * b),
        "trace": (n, m),
        "diagonal": (n, m, a),
        "full": (n, m, a, b),
    }
    return shapes[reduction]


@dataclass(frozen=True, eq=False)
class Gram:
    """J J'ᵀ, with the outputs arranged by `reduction`, which users know as `outputs=`, and summed
    in `dtype`. It is exactly symmetric if the two Jacobians are one object.

    Under a process group the rows are this rank's, and the columns are those of all ranks. Only
    `dense` and `block` take the reductions `diagonal` and `full`.
    """

    left: Jacobian
    right: Jacobian
    reduction: str
    dtype: torch.dtype
    backend: Backend

    @property
    def device(self) -> torch.device:
        return self.left.device

    @property
    def shape(self) -> tuple[int, ...]:
        rows = self.left.samples, self.left.outputs
        return dense_shape(self.reduction, rows, (self.right.extent[1], self.right.outputs))

    @property
    def rows_per_sample(self) -> int:
        return self.left.outputs if self.reduction == "matrix" else 1

    def rows_in(self, block: Held) -> int:
        """Count the rows that each sample of a `grouped` block has."""
        return block.outputs if self.reduction == "matrix" else 1

    @cached_property
    def partners(self) -> dict[str, str]:
        """The right side's name for each parameter of the left that the two share."""
        if self.left is self.right:
            return {name: name for name in self.left.sizes}
        return partners_of(self.left, self.right)

    def between(self, left: Jacobian, right: Jacobian | None = None) -> "Gram":
        """Return the like Gram of other Jacobians. With only one, it is symmetric."""
        return Gram(left, right or left, self.reduction, self.dtype, self.backend)

    def at(self, dtype: torch.dtype) -> "Gram":
        return dataclasses.replace(self, dtype=dtype)

    def block(self, rows: slice, columns: slice) -> "Gram":
        """Return the Gram between two ranges of samples, with its factors in memory."""
        symmetric = self.left is self.right and rows == columns
        return self.between(
            self.left.section(rows), None if symmetric else self.right.section(columns)
        )

    def dense(self, out: object = None, progress: ProgressOption = None) -> Tensor:
        """Compute every entry, in new memory or in a user's `out`."""
        left, right = self.left, self.right
        if right.ranks.size > 1:
            right = right.take(torch.arange(right.extent[1], device="cpu"))
        with left.ranks.together():
            result = destination(out, self.shape, self.dtype, self.device)
            with reporting(progress) as report:
                self._fill(self.by_samples(result), right, report)
        return result

    def by_samples(self, result: Tensor) -> Tensor:
        """View a dense result as (samples, outputs, samples', outputs'). A `diagonal` one has its
        outputs last."""
        if self.reduction == "matrix":
            columns = self.right.extent[1], self.right.outputs
            return result.unflatten(1, columns).unflatten(0, self.left.output.shape)
        if self.reduction == "full":
            return result.permute(0, 2, 1, 3)
        return result[:, None, :, None]

    def _fill(self, out: Tensor, right: Jacobian, report: Progress) -> None:
        tiles = tiles_between(self.left.ranges, right.ranges, self.left is right)
        held: dict[int, Held] = {}
        for done, (tile, block) in enumerate(mirroring(tiles, out)):
            if tile.rows.start not in held:
                held.clear()  # No more than two blocks of factors exist at once.
                held[tile.rows.start] = self.left.grouped(tile.rows)
            one = held[tile.rows.start]
            other = one if tile.symmetric else right.grouped(tile.columns)
            terms = self.terms(one, other)
            if one.outputs != self.left.outputs:
                block = block[:, 0].unflatten(0, one.output.shape)
            if other.outputs != right.outputs:
                block = block[..., 0].unflatten(2, other.output.shape)
            heard = share_of(report, done, len(tiles))
            if self.reduction == "diagonal":
                for a in range(one.outputs):
                    own = share_of(heard, a, one.outputs)
                    self._write(terms.of_output(a), block[..., a], tile.symmetric, own)
            else:
                self._write(terms, block, tile.symmetric, heard)
            del one, other, terms

    def terms(self, left: Held, right: Held) -> Terms:
        """Pair a block of each side."""
        terms = pair_terms(left, right, self.partners, self.dtype)
        return terms.traced(left.outputs) if self.reduction == "trace" else terms

    def _write(self, terms: Terms, out: Tensor, symmetric: bool, report: Progress = None) -> None:
        self.backend.assemble(terms.fused, out, symmetric, report)
        add_sparse(terms.sparse, out)

    def rows(self, rows: Tensor) -> Tensor:
        """Compute the rows with these numbers, at the cost of those rows alone."""
        result = destination(None, (len(rows), self.shape[1]), self.dtype, self.device)
        samples = rows // self.rows_per_sample
        lefts = []  # Where the rows of each block go, their samples' factors, and their outputs.
        for span in self.left.ranges:
            if len(places := ((samples >= span.start) & (samples < span.stop)).nonzero()[:, 0]):
                left = self.left.grouped(span)
                own, each = rows[places] - span.start * self.rows_per_sample, self.rows_in(left)
                lefts.append((places, left := left.select(own // each), own % each))
        for span in self.right.ranges if lefts else ():
            right = self.right.grouped(span)
            columns = result.unflatten(1, (self.right.samples, -1))[:, span].flatten(1)
            columns = columns.unflatten(1, (right.samples, self.rows_in(right))).unsqueeze(1)
            for places, left, outputs in lefts:
                every = torch.arange(len(places), device=self.device)
                block = columns if len(lefts) == 1 else columns[places]
                self._write(self.terms(left, right).of_rows(every, outputs), block, False)
                if len(lefts) > 1:
                    columns[places] = block
        return result

    def diagonal(self) -> Tensor:
        """Compute the diagonal, in time linear in the number of samples."""
        shape = self.left.samples, self.rows_per_sample
        total = torch.zeros(shape, dtype=self.dtype, device=self.device)
        with self.left.ranks.together():
            for span, one, other in self.diagonal_blocks():
                self.add_diagonal(one, other, total[span].view(one.samples, self.rows_in(one)))
        return total.flatten()

    def diagonal_blocks(self) -> Iterator[tuple[slice, Held, Held]]:
        """Yield ranges that cover the samples, with the factors that each side has for them."""
        for own in self.left.ranges:
            one = self.left.grouped(own) if self.left is self.right else self.left.block(own)
            for theirs in self.right.ranges:
                start, stop = max(own.start, theirs.start), min(own.stop, theirs.stop)
                if start < stop and self.left is self.right:
                    yield own, one, one
                elif start < stop:
                    spans = (slice(start - at.start, stop - at.start) for at in (own, theirs))
                    ours, other = one.select(next(spans)), self.right.block(theirs)
                    yield slice(start, stop), ours, other.select(next(spans))

    def add_diagonal(self, left: Held, right: Held, out: Tensor) -> None:
        """Add the diagonal of two blocks' Gram to `out`, (samples, outputs)."""
        terms = self.terms(left, right)
        add_sparse_diagonal(terms.sparse, out)
        room = _CPU_BLOCK if out.is_cpu else _ACCELERATOR_BLOCK
        for term in terms.on_diagonal():
            step = max(room // max(*(t.shape[1] * t.shape[2] for t in term.left), 1), 1)
            for rows in (slice(start, start + step) for start in range(0, len(out), step)):
                ((ours, theirs, offset),) = select_block([term], rows, rows)
                f, g = ((a.to(out.dtype) * b).sum(2) for a, b in zip(ours, theirs, strict=True))
                out[rows] += (f + offset) * g

    def matmul(self, columns: Tensor) -> Tensor:
        """Return K V for V of shape (columns, k), in V's dtype, without forming an entry of K. Each
        column passes through a few vectors as long as the parameters, so they go in groups."""
        if columns.shape[1] < 2:
            return self._times(columns)
        each = 3 * sum(self.right.sizes.values()) * (self.right.outputs // self.rows_per_sample)
        room = min(chosen_budget() / 4, _MOST_PRODUCT_BYTES) // (each * columns.element_size() + 1)
        width = max(int(min(self.right.ranks.gather(room))), 1)
        if width >= columns.shape[1]:
            return self._times(columns)
        return torch.cat([self._times(group) for group in columns.split(width, 1)], 1)

    def _times(self, columns: Tensor) -> Tensor:
        traced = self.reduction == "trace"
        pulled = self.right.vjp(columns, self.backend, traced)
        tangents = {ours: pulled[name] for ours, name in self.partners.items() if name in pulled}
        return self.left.jvp(tangents, columns, self.backend, traced)
