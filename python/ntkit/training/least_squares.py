"""Holds a least-squares problem at the present parameters, and evaluates it at others."""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import compress
from typing import TypeVar

import torch
from torch import Tensor

from ntkit.arrays import nonfinite_rows, real_entries, real_size
from ntkit.errors import NTKError, NTKValueError, warn
from ntkit.kernel.operator import state_of
from ntkit.kernel.stacking import stack
from ntkit.solvers.operators import kernel_operator
from ntkit.training.blocks import Block, Linearisation
from ntkit.training.residuals import is_outside_domain
from ntkit.training.search import LEAST_DAMPING, sum_of_squares
from ntkit.training.units import column_squares, rescaled, sized_units

T = TypeVar("T")

_PROBES = 4  # Random products that estimate the length of each column of J.


class LeastSquares:
    """Joins the blocks' weighted residuals, and their Jacobians.

    A change of the parameters is a float64 column, in the order and the units of `operator`'s.
    The parameters are moved only while a function is being called, since factors that exceed the
    memory budget are computed again from them.
    """

    def __init__(
        self, blocks: Sequence[Block], params: Mapping[str, Tensor], independent: bool
    ) -> None:
        every = [Linearisation.of(block, params, independent) for block in blocks]
        self._blocks = [one for one in every if one.kernel is not None]
        if not self._blocks:
            raise NTKValueError(
                "GaussNewton: the residuals depend on none of its parameters. Check for detach() "
                "or no_grad() in the functions, and that these are the model's own parameters."
            )
        self.residual = torch.cat([_first_residuals(one) for one in self._blocks])
        self.loss = varying = sum_of_squares(self.residual)
        for one in (one for one in every if one.kernel is None):
            self.loss += sum_of_squares(_first_residuals(one))
            warn(
                f"GaussNewton: {one.block.name} depends on none of its parameters, and only adds a "
                "constant to the loss. Check its function for detach() or no_grad()."
            )
        if self.loss == math.inf:
            raise NTKValueError("GaussNewton: the loss overflows float64. Lower the weights.")

        units = _change_units(self._blocks, params, varying)
        state = state_of(stack([one.kernel for one in self._blocks if one.kernel is not None]))
        self.operator, self._names = kernel_operator(state), list(state.gram.left.sizes)
        self.parameters = [params[name] for name in self._names]
        self._units = [units[name] for name in self._names]
        self._values = [parameter.detach().clone() for parameter in self.parameters]

    def residual_after(self, change: Tensor) -> Tensor:
        """Return the weighted residuals that a change would give, or NaN where there are none."""

        def evaluate() -> Tensor:
            self.move(change)
            try:
                if torch.stack([p.detach().isfinite().all() for p in self.parameters]).all():
                    return torch.cat([one.residuals() for one in self._blocks])
            except NTKError as error:
                if not is_outside_domain(error):
                    raise
            return torch.full_like(self.residual, math.nan)

        return self._undone(evaluate)

    def _undone(self, work: Callable[[], T]) -> T:
        try:
            try:
                return work()
            finally:
                self.restore()
        except BaseException:  # Ctrl-C may have cut the first time short.
            self.restore()
            raise

    @torch.no_grad()
    def move(self, change: Tensor) -> None:
        """Set the parameters to their first values plus the change."""
        pieces = change.flatten().split(list(map(real_size, self.parameters)))
        moves = (unit * piece for unit, piece in zip(self._units, pieces, strict=True))
        for parameter, value, piece in zip(self.parameters, self._values, moves, strict=True):
            own = torch.complex(piece[::2], piece[1::2]) if value.is_complex() else piece
            parameter.copy_(value.to(own.dtype) + own.view(value.shape))

    @torch.no_grad()
    def restore(self) -> None:
        """Put the parameters back."""
        for parameter, value in zip(self.parameters, self._values, strict=True):
            parameter.copy_(value)

    def rounding(self) -> float:
        """Estimate how far rounding the parameters to their dtypes moves the residuals."""
        spacings = [
            real_entries(value).double() * (torch.finfo(value.dtype).eps / unit)
            for value, unit in zip(self._values, self._units, strict=True)
        ]
        column = torch.cat(spacings)[:, None]
        return float(self.operator.jvp(column * _drawn(len(column), 1).to(column)).norm())

    def held_back(self, share: float) -> str | None:
        """Name a parameter with an entry that no damping is small enough to move, although it
        matters to the residuals, and moving it alone would remove that share of the loss."""
        residual, loss = self.residual, sum_of_squares(self.residual)
        probes = _drawn(len(residual), _PROBES).to(residual)
        pulled = self.operator.vjp(torch.cat([residual, probes], 1)).square()
        squares, counts = pulled[:, 1:].mean(1), list(map(real_size, self.parameters))
        pairs = list(zip(self._values, self._units, strict=True))
        sizes = torch.cat([real_entries(value).double().abs() / unit for value, unit in pairs])
        ones = torch.cat([sizes.new_full([real_size(value)], 1 / unit) for value, unit in pairs])
        moved = squares @ sizes.square() + loss
        found = squares < LEAST_DAMPING * squares.sum()
        found &= squares * sizes.maximum(ones).square() > share**2 * moved
        found &= pulled[:, 0] > share * loss * squares
        flags = torch.stack([own.any() for own in found.split(counts)]).tolist()
        return next(compress(self._names, flags), None)


def _drawn(rows: int, columns: int) -> Tensor:
    generator = torch.Generator("cpu").manual_seed(0)
    return torch.randn(rows, columns, generator=generator, device="cpu")


def _first_residuals(one: Linearisation) -> Tensor:
    if fault := nonfinite_rows(column := one.residuals()):
        raise NTKValueError(f"GaussNewton: the residuals of {one.block.name} have {fault}.")
    return column


def _change_units(
    blocks: list[Linearisation], params: Mapping[str, Tensor], loss: float
) -> dict[str, float]:
    """Put each block's weight and each parameter's unit into the kernels, and return the units.
    One kernel is replaced at a time, so that the factors are not all held twice."""
    squares: dict[str, float] = {}
    for one in blocks:
        assert one.kernel is not None
        for name, square in column_squares(one.kernel).items():
            squares[name] = squares.get(name, 0.0) + one.block.weight * square * one.block.weight
    if not math.isfinite(sum(squares.values())):
        raise NTKValueError("GaussNewton: the kernel overflows float64. Lower the weights.")
    shares, entries = [*squares.values()], (real_entries(params[name].detach()) for name in squares)
    sizes = torch.stack([own.double().norm() / math.sqrt(len(own) or 1) for own in entries])
    each = sized_units(shares, sizes.nan_to_num(posinf=0).tolist(), loss)
    units = dict(zip(squares, each, strict=True))
    for one in blocks:
        assert one.kernel is not None
        scales = {name: one.block.weight * unit for name, unit in units.items()}
        one.kernel = rescaled(one.kernel, scales)
    return units
