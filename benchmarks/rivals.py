"""Builds the benchmark's network in three ways, and computes its kernel with torch.func."""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor, nn

import ntkit
from ntkit.bench.shapes import MAIN, Shape

WIDTHS = MAIN
S = 30.0
DEPTH = Shape(MAIN).depth
PARAMETERS = sum((fan_in + 1) * fan_out for fan_in, fan_out in pairwise(WIDTHS))


class Sine(nn.Module):
    def __init__(self, linear: nn.Module) -> None:
        super().__init__()
        self.linear = linear

    def forward(self, x: Tensor) -> Tensor:
        return torch.sin(S * self.linear(x))


def network(dtype: torch.dtype) -> ntkit.MLP:
    return ntkit.MLP(WIDTHS, activation="sin", s=S, dtype=dtype)


def points(n: int, dtype: torch.dtype) -> Tensor:
    return 2 * torch.rand(n, 2, dtype=dtype, generator=torch.Generator().manual_seed(0)) - 1


def models(net: ntkit.MLP) -> dict[str, Callable[[Tensor], Tensor]]:
    """Return the network in three forms that users bring. The function forces a graph capture."""
    *hidden, last = net.layers
    by_hand = nn.Sequential(*map(Sine, hidden), last)
    return {"MLP": net, "hand-written": by_hand, "function": lambda x: by_hand(x)}


def detached(net: nn.Module) -> dict[str, Tensor]:
    return {name: parameter.detach() for name, parameter in net.named_parameters()}


def jacobian_contraction(net: ntkit.MLP, x: Tensor) -> Tensor:
    """Return the kernel from torch.func's per-sample Jacobians, which are formed once."""

    def one_sample(values: dict[str, Tensor], point: Tensor) -> Tensor:
        return torch.func.functional_call(net, values, (point[None],))[0]

    jacobians = torch.func.vmap(torch.func.jacrev(one_sample), (None, 0))(detached(net), x)
    return sum(j.flatten(1) @ j.flatten(1).T for j in jacobians.values())
