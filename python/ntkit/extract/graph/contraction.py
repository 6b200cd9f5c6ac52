"""Reduces a large weight's gradients to their Gram as soon as the backward pass has made them.

A caller that wants only the kernel of one batch with itself needs no more. All such weights then
share one buffer, where each would have needed new memory, which costs more to map than to fill.
"""

import math
from collections import Counter
from collections.abc import Callable

import torch
from torch import Tensor

from ntkit.backend.portable import Backend
from ntkit.extract.graph.ownership import Layout
from ntkit.extract.graph.site_parts import write_products
from ntkit.extract.graph.sites import Site
from ntkit.extract.graph.walk import Graph
from ntkit.extract.meter import Meter
from ntkit.jacobian.pairing import own_terms
from ntkit.jacobian.parts import Contracted

# With more samples the Grams are most of the work, which assembly does with a report of progress.
_MOST_SAMPLES = 256
_LARGE = 2**16  # Entries of a weight.


def contractible(graph: Graph, output: Tensor, original: Callable[[Tensor], Tensor]) -> set[int]:
    """Number the sites that hold the whole gradient of a large weight, and need no check.
    `original` gives the user's tensor that a leaf stands for."""
    samples, outputs = output.shape
    # Two outputs' gradients come from different passes, and a GPU would be waited for at each site.
    if samples > _MOST_SAMPLES or outputs != 1 or not output.is_cpu:
        return set()
    uses = Counter(key for site in graph.sites for key in site.view.origin.leaves)
    leaves = Counter(id(original(leaf)) for leaf in graph.reached.values())

    def is_whole(site: Site) -> bool:
        if site.view.origin.node is not None or site.view.is_scaled:
            return False
        ((key, leaf),) = site.view.origin.leaves.items()
        return uses[key] == leaves[id(original(leaf))] == 1

    return {
        i
        for i, site in enumerate(graph.sites)
        if site.width * (site.fan_in or 0) >= _LARGE and not site.needs_check and is_whole(site)
    }


class Contractor:
    """Holds the buffer, and the `parts` that have been made, by the number of their site."""

    def __init__(self, meter: Meter, backend: Backend) -> None:
        self._meter, self._backend = meter, backend
        self._buffer: Tensor | None = None
        self.parts: dict[int, Contracted] = {}

    def summation(self, number: int, layout: Layout, site: Site, gradient: Tensor) -> Tensor:
        """Contract a site's gradients, which must have been reserved, and return their norms. If
        their Gram is near the end of its range, return the gradients, for the checks to judge."""
        meter, samples, size = self._meter, layout.samples, site.width * (site.fan_in or 0)
        if self._buffer is None or len(self._buffer) < samples * size:
            self._buffer = None  # It is freed before the next is made.
            self._buffer = meter.empty((samples * size,), meter.dtype)
        rows = self._buffer[: samples * size].view(samples, size)
        write_products(layout, meter, self._backend, site, gradient, rows)
        gram = rows.new_empty(samples, 1, samples, 1)
        self._backend.assemble(own_terms(rows.unsqueeze(1)), gram, True)
        squares = gram.view(samples, samples).diagonal()
        if not math.sqrt(torch.finfo(meter.dtype).tiny) < squares.max() < math.inf:
            self._buffer = None
            return rows
        self.parts[number] = Contracted(squares.sqrt().view(-1, 1, 1), gram, size)
        return self.parts[number].backprops[:, 0]
