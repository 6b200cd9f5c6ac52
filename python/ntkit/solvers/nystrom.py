"""Diagonalises the part of a kernel that its landmarks span, in one pass over the rows.

With C = K[:, S] and W = L Lᵀ, that part is K̂ = Z Zᵀ for Z = C L⁻ᵀ. It has the eigenvalues of the
small matrix ZᵀZ, which adds up over bands of rows, so that neither C nor Z is ever held.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ntkit.progress import Progress
from ntkit.solvers.enclosure import EPS, Floats
from ntkit.solvers.floor import Rounding
from ntkit.solvers.landmarks import Landmarks, band_width
from ntkit.solvers.protocol import Operator
from ntkit.solvers.routes import Question
from ntkit.solvers.stages import Stages
from ntkit.solvers.tridiagonal import decompose

_CPU_PANEL, _ACCELERATOR_PANEL = 256, 2048  # Rows of ZᵀZ in one matrix product.
_SAMPLED = 4  # Rows for each landmark, from which an eigenvalue is guessed.
_TANGENTS = 8  # Eigenvectors that are taken through J at a time.


@dataclass(frozen=True)
class Nystrom:
    """Holds the eigenpairs of ZᵀZ, which are the same on every rank."""

    landmarks: Landmarks
    values: Floats  # Descending, and not negative.
    mixes: Tensor  # Column i, multiplied by Z, is K̂'s eigenvector times the root of its value.
    squares: Tensor  # The squared length of Zᵀ y along each, summed over the targets.
    rounding: Rounding  # It leaves out that of the factors.
    missing: float  # A bound on the trace of K − K̂.

    @staticmethod
    def of(question: Question, landmarks: Landmarks, allowed: float, stages: Stages) -> "Nystrom":
        """Make the pass. Rounding may move the eigenvalues by `allowed` where that saves time."""
        operator, count, trace = question.operator, len(landmarks), question.trace
        inverse = landmarks.solve(torch.eye(count, dtype=torch.float64, device=operator.device))
        weights = inverse.square_().sum(0)
        del inverse
        band = band_width(operator, count)
        eps = EPS * (math.sqrt(band) + math.sqrt(operator.size / band) + math.sqrt(count) + 8)
        head = _head(landmarks, 2 * eps * weights, allowed)
        gram, pulled = _pass(operator, landmarks, head, question.targets, stages.take(0.85))
        # Entry (i, j) of the sum is off by at most eps √(G_ii G_jj), with a sign of its own.
        in_sums = 2 * eps * (float(weights[head:] @ gram.diagonal()[head:]) + trace)
        _finish(landmarks, head, gram, pulled)
        spanned = float(gram.trace())
        with operator.ranks.together():
            found = decompose(gram, count, pulled, stages.take(1))
        values, mixes, squares = map(operator.ranks.from_first, found)

        # An entry of C is off by a few ε √(K_ii K_jj), and L⁻ᵀ magnifies that.
        in_columns = (math.sqrt(count) + 8) * EPS * math.sqrt(trace * (weights @ landmarks.sizes))
        rounding = Rounding(in_sums, in_columns)
        missing = max(trace - rounding.bounds(spanned)[0], 0.0)
        return Nystrom(landmarks, values.cpu().numpy().clip(0), mixes, squares, rounding, missing)

    @property
    def clear(self) -> int:
        """Count the values that stand clear of rounding, and so have eigenvectors."""
        return int((self.values > self.rounding.floor).sum())

    def energy(self) -> Tensor:
        """Return the targets' squared length along the eigenvector of each value that has one."""
        scales = np.zeros_like(self.values)
        scales[: self.clear] = 1 / self.values[: self.clear]
        return self.squares * torch.from_numpy(scales).to(self.squares.device)

    def vectors(self, count: int) -> Tensor:
        """Return this rank's rows of K̂'s first eigenvectors, or of all that are `clear`."""
        landmarks, operator, count = self.landmarks, self.landmarks.operator, min(count, self.clear)
        roots = torch.from_numpy(np.sqrt(self.values[:count])).to(operator.device)
        mixes = self.mixes[:, :count] / roots
        vectors = mixes.new_empty(operator.rows.stop - operator.rows.start, count)
        by_columns = operator.size * len(landmarks) * (operator.entry_cost() + 2 * count)
        by_products = count * operator.shared_product_cost() * operator.factor_dtype.itemsize / 16
        if by_products < by_columns:
            for some in (slice(first, first + _TANGENTS) for first in range(0, count, _TANGENTS)):
                tangents = landmarks.lift(mixes[:, some])
                vectors[:, some] = operator.jvp(tangents.to(operator.factor_dtype))
            return vectors
        weights = landmarks.solve(mixes, transposed=True)
        bands = landmarks.columns()
        with operator.ranks.together():
            for band, columns in bands:
                vectors[band] = columns.T @ weights
        return vectors


def guessed_value(landmarks: Landmarks, k: int) -> float:
    """Guess K̂'s k-th eigenvalue from a sample of the rows. It tends to be a little low."""
    operator = landmarks.operator
    count = min(max(_SAMPLED * len(landmarks), 1024), operator.size)
    drawn = operator.landmarks(max(count, operator.together), landmarks.draw_seed())
    total = landmarks.factor.new_zeros(len(landmarks), len(landmarks))
    for some in drawn.split(max(landmarks.most // operator.together, 1) * operator.together):
        part, places = operator.part(torch.cat([landmarks.rows, some]))
        taken = torch.zeros(part.size, dtype=torch.float64, device="cpu")
        taken[places[len(landmarks) :]] = 1
        taken = taken[part.rows].to(part.device)
        bands = part.bands(places[: len(landmarks)], band_width(part, len(landmarks)))
        with part.ranks.together():
            for band, columns in bands:
                _add_gram(total, landmarks.solve(columns.mul_(taken[band])))
    total = _mirrored(operator.ranks.sum(total))
    values = operator.ranks.from_first(decompose(total, 0, total[:, :0], None).values)
    return max(float(values[k - 1]), 0.0) * operator.size / len(drawn)


def _head(landmarks: Landmarks, weights: Tensor, allowed: float) -> int:
    """Count the leading landmarks whose columns of Z have to be formed.

    Solving with L in each band would take as long as the sum itself. Solving after the sum
    magnifies its rounding, which is harmless once the large, leading directions are taken out.
    `weights` turn the sum's diagonal into that rounding.
    """
    # Z's column j is about as long as L's, if the landmarks are typical rows. It adds to the sum's
    # diagonal in each later row.
    squares = landmarks.factor.square()
    each = squares.sum(0) * (weights @ squares) * landmarks.operator.size / len(landmarks)
    own = int((each.flip(0).cumsum(0) > allowed).sum())
    return max(landmarks.operator.ranks.gather(own))


def _pass(
    operator: Operator, landmarks: Landmarks, head: int, targets: Tensor, report: Progress
) -> tuple[Tensor, Tensor]:
    """Return YᵀY and Yᵀ targets. Y has Z's first `head` columns, and then what they leave of C."""
    count, factor = len(landmarks), landmarks.factor
    gram, pulled = factor.new_zeros(count, count), factor.new_zeros(count, targets.shape[1])
    corner, below = factor[:head, :head].contiguous(), factor[head:, :head]
    bands = landmarks.columns()
    with operator.ranks.together():
        for band, columns in bands:
            if head:
                columns[:head] = torch.linalg.solve_triangular(corner, columns[:head], upper=False)
                columns[head:].addmm_(below, columns[:head], alpha=-1)
            _add_gram(gram, columns)
            pulled.addmm_(columns, targets[band])
            if report is not None:
                report(band.stop / len(targets))
    return _mirrored(operator.ranks.sum(gram)), operator.ranks.sum(pulled)


def _finish(landmarks: Landmarks, head: int, gram: Tensor, pulled: Tensor) -> None:
    """Turn the sums over Y into those over Z, in place."""
    if head < len(landmarks):
        rest = landmarks.factor[head:, head:]
        for side in (gram[head:], gram.T[head:], pulled[head:]):
            side.copy_(torch.linalg.solve_triangular(rest, side, upper=False))
        _mirrored(gram)


def _panels(matrix: Tensor) -> list[slice]:
    width = _CPU_PANEL if matrix.is_cpu else _ACCELERATOR_PANEL
    return [slice(start, start + width) for start in range(0, len(matrix), width)]


def _add_gram(total: Tensor, rows: Tensor) -> None:
    """Add rows rowsᵀ to the lower triangle."""
    for panel in _panels(total):
        total[panel, : panel.stop].addmm_(rows[panel], rows[: panel.stop].T)


def _mirrored(matrix: Tensor) -> Tensor:
    """Copy the lower triangle to the upper, in place."""
    for panel in _panels(matrix):
        corner = matrix[panel, panel].tril()
        matrix[panel, panel] = corner + corner.tril(-1).T
        matrix[: panel.start, panel] = matrix[panel, : panel.start].T
    return matrix
