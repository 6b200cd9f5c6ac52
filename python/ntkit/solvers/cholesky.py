"""Computes the Cholesky factor of K − σI for one σ after another, in K's own memory.

The factor takes the lower triangle, and K survives in the upper. The libraries' routines would
either copy the matrix or run on one kind of device, and Ctrl-C cannot stop them.
"""

from functools import partial

import torch
from torch import Tensor

from ntkit.memory import chosen_budget
from ntkit.progress import Progress

_CPU_PANEL = 256
_ACCELERATOR_PANEL = 1024


class Cholesky:
    """Holds a symmetric matrix, and the Cholesky factor of its latest shift."""

    def __init__(self, matrix: Tensor) -> None:
        """Take over the matrix, whose lower triangle will be overwritten."""
        self._matrix = matrix
        width = _CPU_PANEL if matrix.is_cpu else _ACCELERATOR_PANEL
        # A step holds about six copies of a panel, which must stay a small share of the budget.
        width = max(int(min(width, chosen_budget() / (400 * len(matrix) + 1))), 1)
        self._panels = [slice(start, start + width) for start in range(0, len(matrix), width)]
        # The factor's diagonal blocks. K's own are left as they are.
        self._corners: list[Tensor] = []

    def factorise(self, shift: float, report: Progress = None) -> bool:
        """Factorise K − shift I. Return False, with no factor, unless it is positive definite."""
        a, self._corners = self._matrix, []
        for panel in self._panels:
            before = slice(panel.start)
            # The panel's column, transposed, is read from the upper triangle.
            wide = torch.addmm(
                a[panel, panel.start :], a[panel, before], a[panel.start :, before].T, alpha=-1
            )
            corner = wide[:, : len(wide)]
            corner.diagonal().sub_(shift)
            factor, failed = torch.linalg.cholesky_ex(corner)
            if failed:
                return False
            self._corners.append(factor)
            rest = torch.linalg.solve_triangular(factor, wide[:, len(wide) :], upper=False)
            a[panel.stop :, panel] = rest.T
            if report is not None:
                done = min(panel.stop / len(a), 1)
                report(done**2 * (3 - 2 * done))  # The panels in the middle take longest.
        return True

    def solve(self, columns: Tensor) -> Tensor:
        """Solve (K − shift I) x = columns, for the shift that was last factorised."""
        # As rows, with which the matrix is read at nearly the speed of memory.
        a, x = self._matrix, columns.T.clone(memory_format=torch.contiguous_format)
        solve = partial(torch.linalg.solve_triangular, left=False)
        steps = list(zip(self._panels, self._corners, strict=True))
        for panel, corner in steps:
            known = x[:, panel] - x[:, : panel.start] @ a[panel, : panel.start].T
            x[:, panel] = solve(corner.T, known, upper=True)
        for panel, corner in reversed(steps):
            x[:, panel] = solve(corner, x[:, panel], upper=False)
            x[:, : panel.start] -= x[:, panel] @ a[panel, : panel.start]
        return x.T.contiguous()
