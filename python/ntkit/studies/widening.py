"""Runs a sweep in which one hidden layer grows, and reads each layer's factors from a kernel."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ntkit.errors import NTKValueError, require_count
from ntkit.kernel.operator import Kernel, state_of
from ntkit.progress import ProgressOption
from ntkit.studies.families import Families
from ntkit.studies.points import Population
from ntkit.studies.runs import Cache, Case, Row, axis, counts, sweep


@dataclass(frozen=True)
class Widening:
    families: Families
    population: Population
    sizes: list[tuple[int, int]]  # N, and the wide layer's width.
    ratios: list[float]
    wide_layer: int
    others: list[int]

    @staticmethod
    def of(
        families: Families,
        population: Population,
        samples: object,
        ratio: object,
        wide_layer: int,
        widths: Sequence[int],
    ) -> "Widening":
        caller = families.caller
        families.require("width")
        others, ratios = counts(caller, "widths", widths), axis(caller, "ratio", ratio)
        require_count(caller, "wide_layer", wide_layer, most=len(others) + 1)
        if samples is None:
            samples = population.fitting([25, 50, 100, 200, 400] if len(ratios) == 1 else [100])
        ns = population.sizes(caller, axis(caller, "samples", samples, whole=True))
        if len(ns) > 1 and len(ratios) > 1:
            raise NTKValueError(
                f"{caller}: sweep one thing: several samples at one ratio, or several ratios at "
                "one number of samples."
            )
        sizes = sorted({(n, max(round(min(r * n, 2**62)), 1)) for n in ns for r in ratios})
        return Widening(families, population, sizes, ratios, int(wide_layer), others)

    def settings(self) -> dict[str, Any]:
        return {
            "data": self.population.kind,
            "input_dim": self.population.dimension,
            "samples": sorted({n for n, _ in self.sizes}),
            "ratio": self.ratios,
            **self.families.settings(wide_layer=self.wide_layer, widths=self.others),
        }

    def hidden(self, width: int) -> list[int]:
        """List the hidden widths, with the wide layer at `width`."""
        return [*self.others[: self.wide_layer - 1], width, *self.others[self.wide_layer - 1 :]]

    def run(
        self,
        measure: Callable[[Case], list[Row]],
        seeds: list[int],
        device: torch.device,
        cache: Cache,
        progress: ProgressOption,
        complete: Callable[..., list[Row]] | None = None,
    ) -> list[Row]:
        """Measure every seed, size and activation. `complete` is as for `sweep`."""

        def prepare(seed: int, size: tuple[int, int], activation: str) -> Case:
            n, width = size
            x = self.population.draw(n, seed, width).to(device)
            network = self.families.build(activation, seed, x, self.hidden(width), width=width)
            return Case(network, x)

        def labelled(run: Case, seed: int, size: tuple[int, int], activation: str) -> list[Row]:
            place = {"activation": activation, "n": size[0], "width": size[1], "seed": seed}
            return [place | row for row in measure(run)]

        axes: dict[str, Any] = {
            "seed": seeds,
            "size": self.sizes,
            "activation": self.families.names,
        }
        return sweep(self.families.caller, axes, prepare, labelled, None, cache, progress, complete)

    def notes(self) -> list[str]:
        return ["An exponent needs two widths or more."] * (len(self.sizes) < 2)


class WeightFactors(NamedTuple):
    """Describes a weight that is used once, and so adds (F Fᵀ) ∘ (G Gᵀ) to the kernel."""

    name: str
    features: Tensor  # (samples, in)
    row_norms: Tensor  # ‖G_i‖², (samples,), summed over outputs.


def layers_of(kernel: Kernel) -> list[WeightFactors]:
    jacobian = state_of(kernel).gram.left
    ((_, block),) = jacobian.section(slice(0, jacobian.samples)).blocks()
    return [
        WeightFactors(parameter.layer, outer.features[:, 0], outer.backprops.square().sum((1, 2)))
        for parameter in block.parameters
        if len(parts := block.parts[parameter.name]) == 1 and (outer := parts[0].factored())
    ]


def least_singular_value(features: Tensor) -> tuple[float, float]:
    """Return the least singular value, or NaN if rounding hides it, and a lower bound on it."""
    values = torch.linalg.svdvals(features if len(features) > features.shape[1] else features.T)
    noise = torch.finfo(features.dtype).eps * max(features.shape) * float(values[0])
    least = float(values[-1])
    return least if least > 2 * noise else math.nan, max(least - noise, 0.0)
