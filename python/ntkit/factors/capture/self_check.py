"""Checks each parameter's factors against one backward pass of autograd."""

import math
from itertools import compress
from typing import NamedTuple

import torch
from torch import Tensor

from ntkit.arrays import on_host
from ntkit.factors.capture.backward import differentiate, flat_gradients, random_cotangent
from ntkit.factors.jacobian import Gradient, Use
from ntkit.factors.products import pull


class Reference(NamedTuple):
    v: Tensor  # Random, over all samples and outputs.
    expected: dict[int, Tensor]  # Jᵀv, by the parameter's id.

    @staticmethod
    def of(output: Tensor, leaves: dict[int, Tensor]) -> "Reference":
        v, tensors = random_cotangent(output), list(leaves.values())
        pulled = flat_gradients(tensors, differentiate(output, tensors, v))
        return Reference(v, dict(zip(leaves, pulled, strict=True)))

    def disagrees(self, gradients: dict[int, Gradient]) -> set[int]:
        """Each is judged by its own size: a whole layer can weigh 1e-7 of the kernel. Where
        autograd itself gives NaN, anything passes, and the NaN is reported later."""
        if not gradients:
            return set()
        dtype = next(iter(gradients.values())).uses[0].backprops.dtype
        pulled = pull(list(gradients.values()), self.v.unsqueeze(2).to(dtype))
        limits, wrong = torch.finfo(dtype), []
        for (key, gradient), actual in zip(gradients.items(), pulled, strict=True):
            allowed = math.sqrt(limits.eps) * sum(map(_size, gradient.uses))
            error = (actual[0] - self.expected[key]).norm()
            close = error <= allowed + math.sqrt(limits.tiny / limits.eps)
            wrong.append(~close & self.expected[key].isfinite().all())
        return set(compress(gradients, on_host(wrong)))


def _size(use: Use) -> Tensor:
    rows = use.backprops.norm(dim=2)
    if use.features is not None and use.is_outer:
        rows = rows * use.features.norm(dim=2)
    return rows.norm()
