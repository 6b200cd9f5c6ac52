"""Defines the built-in coordinate network."""

import math
import numbers
from collections.abc import Iterable
from itertools import pairwise

import torch
from torch import nn

from ntkit.arrays import as_dtype
from ntkit.errors import NTKTypeError, NTKValueError, require_choice
from ntkit.memory import require_memory
from ntkit.networks.activations import ACTIVATIONS
from ntkit.networks.initialisations import INITIALISATIONS, draw_layer


class MLP(nn.Module):
    """A fully connected network. Hidden layers give `activation(s * z)`, and the last is linear.

    Args:
        widths: The input dimension, each hidden width, and the number of outputs.
        activation: `cos`, `sin`, `relu`, `tanh`, `gaussian` (exp(-u²)) or `sinc` (sin(u)/u).
        s: The frequency. By default 30 for `cos` and `sin`, else 1.
        init: With n the fan-in, `siren` is uniform in ±1/n for the first layer and ±√(6/n)/s
            after it; `he`, `lecun` and `unit` are normal with variance 2/n, 1/n and 1.
        bias: Whether layers have biases, uniform in ±1/√n. The weights are the same either way.
        seed: One seed gives one network, to rounding, in either dtype, and leaves torch's random
            state alone. None draws from that state.
        dtype: float32 or float64.

    Attributes:
        layers: The `nn.Linear` layers, in order.

    >>> import torch
    >>> from ntkit import MLP
    >>> MLP([2, 16, 3], activation="sin")(torch.zeros(5, 2)).shape
    torch.Size([5, 3])
    """

    def __init__(
        self,
        widths: Iterable[int],
        activation: str = "cos",
        s: float | None = None,
        init: str = "siren",
        bias: bool = True,
        seed: int | None = 0,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        super().__init__()
        require_choice("MLP", "activation", activation, ACTIVATIONS)
        require_choice("MLP", "init", init, INITIALISATIONS)
        shapes = list(pairwise(_checked_widths(widths)))
        dtype = as_dtype(dtype, "MLP")
        generator = _generator(seed)
        self.activation = activation
        self.s = ACTIVATIONS[activation].default_s if s is None else _checked_s(s)

        sizes = [(fan_in + 1) * fan_out for fan_in, fan_out in shapes]
        require_memory(
            sum(sizes) * dtype.itemsize + max(sizes) * 8,
            torch.device("cpu"),
            f"MLP: a network of {sum(sizes):,} parameters",
            "Use narrower layers.",
        )
        self.layers = nn.ModuleList()
        for fan_in, fan_out in shapes:
            # On the meta device, nn.Linear draws no weights from the global generator.
            layer = nn.Linear(fan_in, fan_out, bias=bias, device="meta", dtype=dtype)
            drawn = draw_layer(init, fan_in, fan_out, self.s, not self.layers, generator)
            for name, values in zip(("weight", "bias")[: 1 + bool(bias)], drawn, strict=False):
                setattr(layer, name, nn.Parameter(values.to(dtype).contiguous()))
            self.layers.append(layer.to(torch.get_default_device()))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """Map points x, of shape (..., widths[0]), to outputs of shape (..., widths[-1])."""
        *hidden, last = self.layers
        for layer in hidden:
            x = ACTIVATIONS[self.activation].value(self.s * layer(x))
        return last(x)

    def extra_repr(self) -> str:
        return f"activation={self.activation!r}, s={self.s}"


def _checked_widths(widths: Iterable[int]) -> list[int]:
    listed = list(widths) if isinstance(widths, Iterable) else None
    if listed is None or not all(isinstance(width, numbers.Integral) for width in listed):
        raise NTKTypeError(f"MLP: widths must be integers, such as [2, 256, 1], not {widths!r}.")
    if len(listed) < 2 or min(listed) < 1:
        raise NTKValueError(
            f"MLP: widths must be positive and include the input's and the output's, not {listed}."
        )
    return [int(width) for width in listed]


def _checked_s(s: object) -> float:
    if not isinstance(s, numbers.Real):
        raise NTKTypeError(f"MLP: s must be a number, not {s!r}.")
    if not 0 < float(s) < math.inf:
        raise NTKValueError(f"MLP: s must be positive and finite, not {s}.")
    return float(s)


def _generator(seed: object) -> torch.Generator | None:
    if seed is None:
        return None
    if not isinstance(seed, numbers.Integral):
        raise NTKTypeError(f"MLP: seed must be an integer or None, not {seed!r}.")
    if not -(2**63) <= int(seed) < 2**64:
        raise NTKValueError(f"MLP: seed must fit in 64 bits, and {seed} does not.")
    return torch.Generator().manual_seed(int(seed))
