"""Builds the benchmark's network in several ways, and computes its kernel with torch.func."""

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


def by_its_graph(model: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """Return the same function, which ntkit cannot take for a chain, as it looks at x's shape."""
    return lambda x: model(x.view(x.shape))


def models(net: ntkit.MLP) -> dict[str, Callable[[Tensor], Tensor]]:
    """Return the network in three forms that users bring, and in one that forces a capture."""
    *hidden, last = net.layers
    by_hand = nn.Sequential(*map(Sine, hidden), last)
    forms = {"MLP": net, "hand-written": by_hand, "function": lambda x: by_hand(x)}
    return forms | {"by its graph": by_its_graph(by_hand)}


class FourierFeatures(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        generator = torch.Generator().manual_seed(0)
        self.register_buffer("matrix", 10 * torch.randn(2, 128, generator=generator))

    def forward(self, x: Tensor) -> Tensor:
        z = 2 * torch.pi * x @ self.matrix
        return torch.cat([z.sin(), z.cos()], -1)


class Positional(nn.Module):
    """NeRF's encoding, with ten octaves."""

    def forward(self, x: Tensor) -> Tensor:
        waves = [wave(2.0**k * x) for k in range(10) for wave in (torch.sin, torch.cos)]
        return torch.cat([x, *waves], -1)


def encoded(dtype: torch.dtype) -> dict[str, nn.Module]:
    """Return ReLU networks of the same hidden widths, each behind a fixed encoding."""
    encodings = {"Fourier features": (FourierFeatures(), 256), "NeRF": (Positional(), 42)}
    return {
        name: nn.Sequential(encoding, ntkit.MLP([width, *WIDTHS[1:]], "relu", init="he")).to(dtype)
        for name, (encoding, width) in encodings.items()
    }


def detached(net: nn.Module) -> dict[str, Tensor]:
    return {name: parameter.detach() for name, parameter in net.named_parameters()}


def jacobian_contraction(net: ntkit.MLP, x: Tensor) -> Tensor:
    """Return the kernel from torch.func's per-sample Jacobians, which are formed once."""

    def one_sample(values: dict[str, Tensor], point: Tensor) -> Tensor:
        return torch.func.functional_call(net, values, (point[None],))[0]

    jacobians = torch.func.vmap(torch.func.jacrev(one_sample), (None, 0))(detached(net), x)
    return sum(j.flatten(1) @ j.flatten(1).T for j in jacobians.values())
