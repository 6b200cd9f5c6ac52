"""Holds a least-squares problem at the present parameters, and evaluates it at others."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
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
from ntkit.training.search import sum_of_squares
from ntkit.training.units import column_squares, rescaled, units_of

T = TypeVar("T")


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
        units = _change_units(self._blocks)
        state = state_of(stack([one.kernel for one in self._blocks if one.kernel is not None]))
        self.operator = kernel_operator(state)
        self.parameters = [params[name] for name in state.gram.left.sizes]
        self._units = [units[name] for name in state.gram.left.sizes]
        self._values = [parameter.detach().clone() for parameter in self.parameters]

        self.residual = torch.cat([self._first(one) for one in self._blocks])
        self.loss = sum_of_squares(self.residual)
        for one in (one for one in every if one.kernel is None):
            self.loss += sum_of_squares(self._first(one))
            warn(
                f"GaussNewton: {one.block.name} depends on none of its parameters, and only adds a "
                "constant to the loss. Check its function for detach() or no_grad()."
            )
        if self.loss == math.inf:
            raise NTKValueError("GaussNewton: the loss overflows float64. Lower the weights.")

    def _first(self, one: Linearisation) -> Tensor:
        column = self._undone(one.residuals)
        if fault := nonfinite_rows(column):
            raise NTKValueError(f"GaussNewton: the residuals of {one.block.name} have {fault}.")
        return column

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
        draw = partial(torch.randn, generator=torch.Generator("cpu").manual_seed(0), device="cpu")
        column = torch.cat(spacings)[:, None]
        return float(self.operator.jvp(column * draw(column.shape).to(column)).norm())


def _change_units(blocks: list[Linearisation]) -> dict[str, float]:
    """Put each block's weight and each parameter's unit into the kernels, and return the units.
    One kernel is replaced at a time, so that the factors are not all held twice."""
    squares: dict[str, float] = {}
    for one in blocks:
        assert one.kernel is not None
        for name, square in column_squares(one.kernel).items():
            squares[name] = squares.get(name, 0.0) + one.block.weight * square * one.block.weight
    if not math.isfinite(sum(squares.values())):
        raise NTKValueError("GaussNewton: the kernel overflows float64. Lower the weights.")
    units = dict(zip(squares, units_of([*squares.values()]), strict=True))
    for one in blocks:
        assert one.kernel is not None
        scales = {name: one.block.weight * unit for name, unit in units.items()}
        one.kernel = rescaled(one.kernel, scales)
    return units
