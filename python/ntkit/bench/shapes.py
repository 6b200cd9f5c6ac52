"""Defines the problems that are timed, and the least work for each. It does not import torch."""

from dataclasses import dataclass
from itertools import pairwise


@dataclass(frozen=True)
class Shape:
    widths: tuple[int, ...]
    n: int = 4096
    m: int | None = None  # Of a second set of points.
    outputs: str = "matrix"
    activation: str = "sin"

    @property
    def depth(self) -> int:
        """Count the numbers in one sample's factors."""
        return sum(self.widths[:-1]) + self.widths[-1] * sum(self.widths[1:])

    @property
    def operations(self) -> int:
        """Count the useful operations. The kernel has one feature Gram for all outputs, and one
        triangle if symmetric. The factors take a pass forward, and one back for each output."""
        outputs, samples = self.widths[-1], self.n + (self.m or 0)
        grams = outputs * self.rows_per_sample
        each = sum(self.widths[:-1]) + grams * sum(self.widths[1:-1]) + outputs
        weights = [fan_in * fan_out for fan_in, fan_out in pairwise(self.widths)]
        factors = 2 * samples * (sum(weights) + outputs * sum(weights[1:-1]))
        return each * (self.n**2 if self.m is None else 2 * self.n * self.m) + factors

    @property
    def rows_per_sample(self) -> int:
        return self.widths[-1] if self.outputs == "matrix" else 1

    @property
    def entries(self) -> int:
        return self.n * (self.m or self.n) * self.rows_per_sample**2

    @property
    def numbers(self) -> int:
        """Count the numbers that must be written to memory: the kernel and the factors."""
        return self.entries + (self.n + (self.m or 0)) * self.depth


MAIN = (2, 256, 256, 256, 1)
SHAPES = {
    **{f"main-{n}": Shape(MAIN, n) for n in (256, 1024, 4096, 16384)},
    "deep": Shape((2, *[64] * 8, 1)),
    "wide": Shape((400, 16384, 400, 1)),
    "trace": Shape((*MAIN[:-1], 3), outputs="trace"),
    "matrix": Shape((*MAIN[:-1], 3)),
    "nerf": Shape((63, *[256] * 8, 4), outputs="trace", activation="relu"),
    "block": Shape(MAIN, 512, 16384),
}
