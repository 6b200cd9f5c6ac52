"""Draws initial weights, in float64 so that one seed gives one network in either dtype."""

import math

import torch

_VARIANCE_BY_FAN_IN = {"he": lambda n: 2 / n, "lecun": lambda n: 1 / n, "unit": lambda n: 1.0}
INITIALISATIONS = ("siren", *_VARIANCE_BY_FAN_IN)


def weight_variance(init: str, fan_in: int, s: float, first: bool) -> float:
    """Return the variance of the weights that `draw_layer` gives such a layer."""
    if init == "siren":
        return 1 / (3 * fan_in**2) if first else 2 / fan_in / s / s
    return _VARIANCE_BY_FAN_IN[init](fan_in)


def draw_layer(
    init: str, fan_in: int, fan_out: int, s: float, first: bool, generator: torch.Generator | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Draw one layer's weight and bias by the scheme `init`."""
    weight = torch.empty(fan_out, fan_in, dtype=torch.float64, device="cpu")
    if init == "siren":
        bound = 1 / fan_in if first else math.sqrt(6 / fan_in) / s
        weight.uniform_(-bound, bound, generator=generator)
    else:
        weight.normal_(0, math.sqrt(weight_variance(init, fan_in, s, first)), generator=generator)
    bound = 1 / math.sqrt(fan_in)
    return weight, weight.new_empty(fan_out).uniform_(-bound, bound, generator=generator)
