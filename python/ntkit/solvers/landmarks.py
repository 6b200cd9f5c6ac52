"""Chooses the rows whose columns say most about a kernel, by pivoted Cholesky in stages.

Landmarks S leave the remainder E = K − K[:, S] W⁻¹ K[S, :], where W = K[S, S]. A stage draws
candidates where E's diagonal is large, as randomly pivoted Cholesky does, and pivots greedily among
them. Only W's Cholesky factor L is kept.

With K = J Jᵀ, the columns of Q = J[S]ᵀ L⁻ᵀ are orthonormal, and E = J (I − Q Qᵀ) Jᵀ. So E is
reached through products with J, and no column of K is computed twice.
"""

import math
from collections.abc import Iterator
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ntkit.errors import NTKValueError
from ntkit.solvers.enclosure import EPS
from ntkit.solvers.protocol import Operator

_OVERSAMPLING = 2.5  # Candidates for each landmark that a stage adds.
_FEWEST_CANDIDATES, _MOST_CANDIDATES = 256, 4096
_PROBES = 2
_OUTLIERS = 0.3  # The weight of drawing by the residuals, beside drawing by their roots.
_USUAL_DECAY, _FASTEST_DECAY = 3.0, 9.0
_NOISE = 16  # A pivot counts if it is so many times the shift.
_CPU_BAND, _ACCELERATOR_BAND = 2048, 32_768
_SQUARES = 5  # Matrices of W's size that are held at once, when its eigenvectors are found.


def most_landmarks(operator: Operator) -> int:
    """Count the landmarks that the memory budget has room for."""
    # The factors of the landmarks and of as many candidates are held, with copies being paired.
    each = operator.entry_cost() * operator.factor_dtype.itemsize * (operator.together + 1) * 1.5
    square, room = 8 * _SQUARES, min(0.7 * operator.shared_budget(), 2.0**60)
    return int(min((np.sqrt(each**2 + 4 * square * room) - each) / (2 * square), operator.size))


def band_width(operator: Operator, rows: int) -> int:
    """Count the columns of a band of so many rows that is quick, and small beside the budget."""
    most = _CPU_BAND if operator.device.type == "cpu" else _ACCELERATOR_BAND
    return max(int(min(most, operator.shared_budget() / 16 / (8 * rows + 1))), 1)


class Landmarks:
    """Holds the landmarks so far. `rows` and `factor` are the same on every rank."""

    def __init__(self, operator: Operator, diagonal: Tensor, most: int, seed: int) -> None:
        """`most` is the largest number that there will be."""
        self.operator, self.most, self._diagonal = operator, most, diagonal
        self._generator = torch.Generator("cpu").manual_seed(seed)
        self._most_candidates = min(_MOST_CANDIDATES, max(most_landmarks(operator), 1))
        self.rows = torch.zeros(0, dtype=torch.int64, device="cpu")  # In the order of choice.
        self.factor = diagonal.new_zeros(0, 0)
        self.sizes = diagonal.new_zeros(0)  # W's diagonal.
        self._missed: dict[int, float] = {}  # The estimates of E's trace, by the landmarks' number.
        self._part = operator, self.rows  # A submatrix that holds them, and their rows in it.
        self.exhausted = False  # What is left of every row is lost in rounding.
        # W's diagonal is raised by this share, so that rounding cannot make L Lᵀ less than W.
        self.shift = 4 * EPS * max(most, 256)
        if not operator.is_kernel:
            self.shift = max(self.shift, 8 * torch.finfo(operator.dtype).eps)

    def __len__(self) -> int:
        return len(self.rows)

    def grow(self, count: int, pool: int = 0) -> None:
        """Add landmarks until there are `count`, or none is left. Each stage draws at least `pool`
        candidates, if memory allows."""
        while len(self) < min(count, self.most) and not self.exhausted:
            wanted = min(count, self.most) - len(self)
            drawn = max(int(_OVERSAMPLING * wanted), _FEWEST_CANDIDATES, pool)
            drawn = min(drawn, self._most_candidates)
            if drawn < self.operator.size - len(self):
                wanted = min(wanted, max(int(drawn / _OVERSAMPLING + 0.5), 1))
            self._add(self._candidates(drawn), wanted)

    def solve(self, columns: Tensor, transposed: bool = False) -> Tensor:
        """Multiply by L⁻¹, or by L⁻ᵀ."""
        factor = self.factor.T if transposed else self.factor
        return torch.linalg.solve_triangular(factor, columns, upper=transposed)

    def coordinates(self, tangents: Tensor) -> Tensor:
        """Return Qᵀ T."""
        part, places = self._part
        return self.solve(part.whole(part.jvp(tangents))[places.to(part.device)])

    def lift(self, coordinates: Tensor) -> Tensor:
        """Return Q C."""
        part, places = self._part
        weights = coordinates.new_zeros(part.size, coordinates.shape[1])
        weights[places.to(part.device)] = self.solve(coordinates, transposed=True)
        return part.vjp(weights[part.rows])

    def outside(self, tangents: Tensor) -> Tensor:
        """Return (I − Q Qᵀ) T."""
        return tangents - self.lift(self.coordinates(tangents))

    def columns(self) -> Iterator[tuple[slice, Tensor]]:
        """Return K[S, band], for one band of this rank's rows after another."""
        operator, width = self.operator, band_width(self.operator, len(self))
        if not operator.parameters:
            return operator.bands(self.rows, width)
        return operator.bands_of(*self._part, width)

    def missing(self) -> float:
        """Estimate E's trace."""
        if len(self) not in self._missed:
            self._missed[len(self)] = float(self.operator.ranks.sum(self._residuals.sum()))
        return self._missed[len(self)]

    def decay(self) -> float:
        """Estimate the power of the landmarks' number with which E's trace is falling."""
        now, count = self.missing(), len(self)
        before = max((known for known in self._missed if known <= count / 1.1), default=0)
        if not (before and now and self._missed[before]):
            return _USUAL_DECAY
        power = math.log(self._missed[before] / now) / math.log(count / before)
        return min(max(power, 0.5), _FASTEST_DECAY)

    def draw_seed(self) -> int:
        """Return a seed for numbers that are independent of the landmarks."""
        return int(torch.randint(2**31, (), generator=self._generator, device="cpu"))

    @cached_property
    def _residuals(self) -> Tensor:
        """Return this rank's entries of E's diagonal: from the columns if they are cheap, and
        otherwise estimated, as the mean square of J (I − Q Qᵀ) g over a few random g."""
        operator, count = self.operator, len(self)
        if not count:
            return self._checked(self._diagonal)
        by_columns = operator.size * count * (operator.entry_cost() + count)
        if operator.parameters and by_columns > _PROBES * operator.shared_product_cost() / 2:
            shape = operator.parameters, _PROBES
            probes = torch.randn(
                shape, generator=self._generator, dtype=torch.float32, device="cpu"
            )
            outside = self.outside(probes.to(operator.device).double())
            return operator.jvp(outside.to(operator.factor_dtype)).double().square_().mean(1)
        residuals, bands = self._diagonal.clone(), self.columns()
        with operator.ranks.together():
            for band, columns in bands:
                residuals[band] -= self.solve(columns).square_().sum(0)
        return self._checked(residuals)

    def _checked(self, residuals: Tensor) -> Tensor:
        """Return the residuals without what rounding has made negative. Raise if a user's matrix
        has more than that."""
        if self.operator.is_kernel or residuals.min() >= -(self.shift**0.5) * self._diagonal.max():
            return residuals.clamp(min=0)
        raise NTKValueError("select: the matrix has a negative eigenvalue, so it is no kernel.")

    def _candidates(self, count: int) -> Tensor:
        """Draw new rows without replacement. Drawing by the residuals finds the few rows that are
        far from all landmarks. Their roots cover the rest more evenly."""
        operator = self.operator
        delays = torch.empty(operator.size, dtype=torch.float64, device="cpu")
        delays.exponential_(generator=self._generator)[self.rows] = torch.inf
        # A large row's rounding must not crowd out a small row that still has something to add.
        useful = self._residuals * (self._residuals > self.shift * self._diagonal)
        both = torch.stack([useful.sqrt(), useful])
        both /= operator.ranks.sum(both.sum(1, keepdim=True)).clamp(min=1e-300)
        keys = (both[0] + _OUTLIERS * both[1]).cpu() / delays[operator.rows].clamp(min=1e-30)
        best = keys.topk(min(count, len(keys)))
        told = operator.ranks.gather((best.values, best.indices + operator.rows.start))
        keys, rows = (torch.cat(each) for each in zip(*told, strict=True))
        return rows[keys.topk(min(count, int((keys > 0).sum()))).indices].sort().values

    def _add(self, candidates: Tensor, wanted: int) -> None:
        """Pivot on the candidates' block of E, and keep up to `wanted` of them."""
        known, ranks = len(self), self.operator.ranks
        if not len(candidates):
            self.exhausted = True
            return
        part, places = self.operator.part(torch.cat([self.rows, candidates]))
        crossed, block = self._entries(part, places, known)
        sizes = block.diagonal().clone()
        crossed = self.solve(crossed) if known else crossed
        block.addmm_(crossed.T, crossed, alpha=-1).diagonal().add_(sizes, alpha=self.shift)
        chosen, corner = _pivots(block.cpu(), (_NOISE * self.shift * sizes).cpu(), wanted)
        if ranks.size > 1:  # Rounding may differ between devices.
            chosen = ranks.gather(chosen)[0]
            own = corner.new_zeros(len(chosen), len(chosen)) if ranks.rank else corner
            corner = ranks.from_first(own) if len(chosen) else own
        del block
        if not len(chosen):
            self.exhausted = True
            return
        self._part = part.part(torch.cat([places[:known], places[known:][chosen]]))
        del part
        self.rows, chosen = torch.cat([self.rows, candidates[chosen]]), chosen.to(sizes.device)
        factor = sizes.new_zeros(len(self), len(self))
        factor[:known, :known], factor[known:, :known] = self.factor, crossed[:, chosen].T
        factor[known:, known:] = corner.to(sizes.device)
        self.factor, self.sizes = factor, torch.cat([self.sizes, sizes[chosen]])
        del self._residuals

    def _entries(self, part: Operator, places: Tensor, known: int) -> tuple[Tensor, Tensor]:
        """Return K[landmarks, candidates] and K[candidates, candidates], on every rank. `places`
        has their rows in `part`, the `known` landmarks first."""
        count = len(places) - known
        order = torch.full((part.size,), -1, device="cpu")
        order[places] = torch.arange(len(places), device="cpu")
        entries = self._diagonal.new_zeros(known + count, count)
        bands = part.bands(places[known:], band_width(part, 2 * count))
        with part.ranks.together():
            for band, columns in bands:
                own = order[part.rows][band]
                wanted = (own >= 0).nonzero()[:, 0]
                entries[own[wanted].to(part.device)] = columns.T[wanted.to(part.device)]
        entries = part.ranks.sum(entries)
        return entries[:known], entries[known:]


def _pivots(block: Tensor, noise: Tensor, wanted: int) -> tuple[Tensor, Tensor]:
    """Return the greedy pivots of a matrix on the host, which is destroyed, and their Cholesky
    factor. It stops before a pivot that is within its row's `noise`."""
    from scipy.linalg.lapack import dpstrf

    if not (alive := block.diagonal() > noise).any():
        return torch.zeros(0, dtype=torch.int64, device="cpu"), block[:0, :0]
    block.diagonal().mul_(alive)
    least = float(noise[alive].max())
    factor, order, rank, _ = dpstrf(block.numpy().T, tol=least, lower=True, overwrite_a=True)
    count = min(rank, wanted)
    corner = torch.from_numpy(factor[:count, :count]).tril()
    return torch.from_numpy(order[:count]).long() - 1, corner
