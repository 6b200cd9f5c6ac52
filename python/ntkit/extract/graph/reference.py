"""Checks each parameter's factors against one backward pass of autograd."""

import math
from itertools import compress
from typing import NamedTuple

import torch
from torch import Tensor

from ntkit.arrays import on_host
from ntkit.backend.portable import Backend
from ntkit.extract.graph.backward import differentiate, flat_gradients, random_cotangent
from ntkit.extract.selection import Found
from ntkit.jacobian.parts import Bilinear, summed


class Reference(NamedTuple):
    v: Tensor  # Random, over all samples and outputs.
    expected: dict[int, Tensor]  # Jᵀv, by the leaf's id.
    nonlinear: frozenset[int] = frozenset()  # Leaves whose gradient is not linear in v.

    @staticmethod
    def of(output: Tensor, leaves: dict[int, Tensor]) -> "Reference":
        v, tensors = random_cotangent(output), list(leaves.values())
        pulled = flat_gradients(tensors, differentiate(output, tensors, v))
        return Reference(v, dict(zip(leaves, pulled, strict=True)))

    def tested_for_linearity(self, output: Tensor, leaves: dict[int, Tensor]) -> "Reference":
        """Find the leaves for which only a backward pass for each row gives the rows' gradients.

        A hook that clips can leave one sum over the rows alone and still change single rows. It
        cannot also leave alone that sum's huge and tiny multiples, of the other sign.
        """
        tensors, unequal = list(leaves.values()), []
        for scale in (-(2.0**30), -(2.0**-30)):
            pulled = flat_gradients(tensors, differentiate(output, tensors, self.v * scale))
            for key, gradient in zip(leaves, pulled, strict=True):
                expected, eps = self.expected[key], torch.finfo(gradient.dtype).eps
                close = (gradient / scale - expected).norm() <= math.sqrt(eps) * expected.norm()
                unequal.append(~close & expected.isfinite().all())
        return self._replace(nonlinear=frozenset(compress([*leaves] * 2, on_host(unequal))))

    def disagrees(self, found: dict[int, Found]) -> set[int]:
        """Return the leaves whose parts give another Jᵀv.

        Each is judged by its own size, as a whole layer can weigh 1e-7 of the kernel. Where
        autograd itself gives NaN, anything passes, and the NaN is reported later.
        """
        if not found:
            return set()
        dtype = next(iter(found.values())).parts[0].backprops.dtype
        v, limits, wrong = self.v.unsqueeze(2).to(dtype), torch.finfo(dtype), []
        queue: list[Bilinear] = []
        pending = {key: [part.vjp(v, queue) for part in one.parts] for key, one in found.items()}
        Backend().vjp(queue, v)
        for key, results in pending.items():
            parts = (inner for part in found[key].parts for inner in part.summands())
            size = sum(part.norms(lambda factor: factor.norm(dim=2)).norm() for part in parts)
            error = (summed([result() for result in results])[0] - self.expected[key]).norm()
            close = error <= math.sqrt(limits.eps) * size + math.sqrt(limits.tiny / limits.eps)
            wrong.append(~close & self.expected[key].isfinite().all())
        return set(compress(found, on_host(wrong))) | (self.nonlinear & found.keys())
