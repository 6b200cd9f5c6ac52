"""A model's input, with the axis that counts its samples."""

import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ntkit.arrays import FLOATS, dtype_name, nonfinite_rows, require_finite
from ntkit.errors import NTKValueError


@dataclass(frozen=True, eq=False)
class Batch:
    """The samples run along the first axis, except that (1, N, d) is taken for N of them, as SIREN
    has it. The model's output can still show that to be one sample: see `one_row_each`."""

    tensor: Tensor
    name: str  # For messages.
    axis: int

    @staticmethod
    def of(tensor: Tensor, name: str) -> "Batch":
        if tensor.ndim == 0:
            raise NTKValueError(f"ntk: {name} is a single number, and needs one row per sample.")
        return Batch(tensor, name, int(tensor.ndim > 2 and len(tensor) == 1))

    def __len__(self) -> int:
        return self.tensor.shape[self.axis]

    @property
    def device(self) -> torch.device:
        return self.tensor.device

    @property
    def requires_grad(self) -> bool:
        return self.tensor.requires_grad

    def describe(self) -> str:
        return f"shape {tuple(self.tensor.shape)}"

    def mapped(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        return dataclasses.replace(self, tensor=change(self.tensor))

    def slice(self, samples: slice) -> "Batch":
        return self.mapped(lambda tensor: tensor[:, samples] if self.axis else tensor[samples])

    def take(self, samples: Tensor) -> "Batch":
        return self.mapped(lambda tensor: tensor.index_select(self.axis, samples))

    def points(self) -> Tensor:
        """Return all of each sample's numbers as one row."""
        return self.tensor.detach().movedim(self.axis, 0).unsqueeze(-1).flatten(1)

    def require_finite(self) -> None:
        require_finite(self.tensor[0] if self.axis else self.tensor, "ntk", self.name)

    def cast(self, dtype: torch.dtype) -> "Batch":
        """Return a contiguous copy of a finite batch, which the factors may keep."""
        copy = self.tensor.detach().to(dtype, copy=True, memory_format=torch.contiguous_format)
        narrowed = (self.tensor.dtype, dtype) == (torch.float64, torch.float32)
        if narrowed and (fault := nonfinite_rows(copy.movedim(self.axis, 0))):
            raise NTKValueError(
                f"ntk: {self.name} is too large for {dtype_name(dtype)}, where it has {fault}. "
                "Use dtype=torch.float64."
            )
        return self.mapped(lambda _: copy)

    def casts(self, wide: bool) -> Iterator[tuple["Batch", torch.dtype]]:
        """Yield copies in each dtype that a model may want: as given, or widened, comes first."""
        given = self.tensor.dtype
        floats = FLOATS[::-1] if wide or given == torch.float64 else FLOATS
        for dtype in floats if given.is_floating_point else (given, *floats):
            yield self.cast(dtype), dtype

    def arguments(self, requires_grad: bool) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return the arguments of one call, on copies that the model may overwrite."""
        tensor = self.tensor.detach().clone()
        return (tensor.requires_grad_(requires_grad and tensor.is_floating_point()),), {}

    def one_row_each(self, output: Tensor) -> tuple["Batch", Tensor]:
        """Return the batch with its axis settled, and the output as (samples, outputs)."""
        shape = self.tensor.shape
        rows = output[0] if output.ndim == 3 and len(output) == 1 else output
        if rows.ndim < 2 and shape[0] == 1 and (rows.ndim == 0 or len(shape) < 3):
            rows = rows.unsqueeze(0)  # The model called squeeze() on one sample.
        if rows.ndim == 1:
            rows = rows.unsqueeze(1)
        if rows.ndim == 2 and rows.shape[1] > 0:
            for axis in range(self.axis + 1):
                if len(rows) == shape[axis]:
                    return dataclasses.replace(self, axis=axis), rows
        raise NTKValueError(
            f"ntk: the model must give one row per sample, shaped (N,), (N, O) or (1, N, O), but "
            f"for {self.name} of {self.describe()} it gave {tuple(output.shape)}."
        )
