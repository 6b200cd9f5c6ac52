"""Lists the points that two papers plot, and the settings that they state for them.

The first is Saratchandran, Chng and Lucey, arXiv 2402.04783v1. Its points are read from the
coordinates in its vector figures, to about four digits. The second is Nguyen, Mondelli and
Montúfar, arXiv 2012.11654v5, Figure 1, right. Every fourth of its points is read from the picture,
to about ±20. Both papers use He weights, no biases and one output.
"""

from collections.abc import Iterator
from typing import NamedTuple

PARTS = ("8N", "15N", "lipschitz", "relu", "data")
STATED_S = 5.0  # For the first paper's Figures 1 and 2.
OTHER_S = 3.0  # No paper states this. A first trial found that it comes nearer to Figure 1.
LIPSCHITZ_S = 30.0
# The first paper does not name the data of Figures 1 and 2. These are other plain readings of it.
OTHER_DATA = ("sphere", "cube", "positive cube", "unit-variance cube", "unit sphere")

# λ_min by the wide layer's width over N, and by activation, at N = 500, 750, 1000 and so on.
_SMALLEST: dict[int, dict[str, tuple[float, ...]]] = {
    8: {"cos": (36412, 40648, 51793, 60255, 73311), "relu": (1483, 1832, 2519, 2944, 3507)},
    15: {"cos": (67176, 74839, 87193, 100630), "relu": (3135, 3791, 4680, 5610)},
}
# The Lipschitz constant by activation and input dimension, at n₃ = 64, 128, 256 and so on.
_LIPSCHITZ: dict[tuple[str, int], tuple[float, ...]] = {
    ("cos", 200): (107800, 135700, 187100, 245800, 346000, 474600),
    ("cos", 400): (106700, 131400, 184400, 240100, 334600, 461900),
    ("relu", 200): (3.998, 5.269, 7.272, 9.910, 13.01, 18.43),
    ("relu", 400): (3.643, 5.548, 6.027, 9.825, 11.81, 17.84),
}
# The second paper's λ_min by (n₀, n₂), at N = 400, 800, 1200 and so on: means of 50 trials.
_RELU = {
    (400, 400): (1380, 2160, 3020, 3680, 4540),
    (800, 400): (1820, 2680, 3560, 4460, 5180),
    (800, 800): (1960, 2850, 3760, 4630, 5580),
}


class Point(NamedTuple):
    """Holds one published value, and a network and data with which to try to reproduce it."""

    part: str
    activation: str
    s: float
    data: str
    n: int
    layers: tuple[int, ...]  # The input dimension and the hidden widths.
    width: int  # Of the layer that the figure widens.
    published: float

    @property
    def quantity(self) -> str:
        return "lipschitz" if self.part == "lipschitz" else "lambda_min"

    @property
    def series(self) -> str:
        """Name the curve that this point lies on, uniquely within its part."""
        name = "ReLU" if self.activation == "relu" else f"cos, s = {self.s:g}"
        more = {
            "lipschitz": f", n₀ = {self.layers[0]}",
            "relu": f", n₀ = {self.layers[0]}, n₂ = {self.layers[-1]}",
            "data": f", {self.data}",
        }
        return name + more.get(self.part, "")


def points_of(part: str) -> Iterator[Point]:
    """Yield one part's points, a curve at a time."""
    stated = [("cos", STATED_S), ("relu", 1.0)]
    if part == "lipschitz":
        for (name, inputs), values in _LIPSCHITZ.items():
            for k, value in enumerate(values):
                s, width = LIPSCHITZ_S if name == "cos" else 1.0, 64 * 2**k
                yield Point(part, name, s, "gaussian", 1000, (inputs, 64, 64, width), width, value)
    elif part == "relu":
        for (inputs, last), values in _RELU.items():
            for n, value in zip(range(400, 2001, 400), values, strict=True):
                yield Point(part, "relu", 1.0, "gaussian", n, (inputs, 8 * n, last), 8 * n, value)
    elif part == "data":
        for name, s in stated:
            for data in ("gaussian", *OTHER_DATA):
                yield from (p for p in _curve(part, 8, name, s, data) if p.n in (500, 1000))
    else:
        for name, s in (stated[0], ("cos", OTHER_S), stated[1]):
            yield from _curve(part, int(part.removesuffix("N")), name, s, "gaussian")


def _curve(part: str, ratio: int, name: str, s: float, data: str) -> Iterator[Point]:
    for k, value in enumerate(_SMALLEST[ratio][name]):
        n = 500 + 250 * k
        yield Point(part, name, s, data, n, (400, ratio * n, 400), ratio * n, value)
