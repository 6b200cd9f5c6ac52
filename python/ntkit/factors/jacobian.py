"""The factored Jacobian: what is kept of a model once it has been evaluated."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor


class Use(NamedTuple):
    """One use of a parameter, whose gradient for sample n and output a is the outer product of
    `backprops[n, a]` and `features[n, 0]`.

    The parameter is seen as a matrix: axes of length one are dropped, and a vector is a column.
    """

    features: Tensor | None  # (samples, 1, in). None stands for ones, as for a bias.
    backprops: Tensor  # (samples, outputs, out)
    transposed: bool = False  # The features run down the matrix's rows, not along them.

    def with_own_features(self) -> "Use":
        return self if self.features is None else self._replace(features=self.features.clone())


class ParameterFactors(NamedTuple):
    parameter: Tensor  # For its identity alone; its values may have changed since.
    shape: torch.Size
    name: str
    layer: str
    uses: tuple[Use, ...]  # Their gradients add.


@dataclass(frozen=True)
class Factors:
    samples: int
    outputs: int
    dtype: torch.dtype
    device: torch.device
    parameters: tuple[ParameterFactors, ...]  # In the order of the forward pass.
    coverage: dict[str, str]
