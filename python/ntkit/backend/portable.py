"""The `torch` backend computes in plain torch on any device. The other backends subclass it."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ntkit.backend import products
from ntkit.backend.tiles import mirroring, tiles_of
from ntkit.full_precision import ordinary_torch
from ntkit.jacobian.parts import Bilinear
from ntkit.jacobian.rows import multiply_into
from ntkit.jacobian.terms import Term, select_block
from ntkit.networks.activations import ACTIVATIONS
from ntkit.progress import Progress

# Rows of a tile: enough for a fast matrix product, and on a CPU few enough to stay in cache.
_CPU_TILE = 512
_ACCELERATOR_TILE = 4096
_THIN = 32  # Samples on the shorter side.


class Layer(NamedTuple):
    """Describes one layer, `activation(s * (x Wᵀ + bias))`, of a chain. The last is linear."""

    weight: Tensor
    flipped: bool  # The tensor holds Wᵀ.
    fan_in: int
    fan_out: int
    bias: Tensor | None = None
    s: float | None = None
    activation: str | None = None

    @property
    def frequency(self) -> float:
        return 1.0 if self.s is None else self.s


class Backend:
    """Does the arithmetic on factors. It knows nothing of the model that they came from."""

    label = "torch"

    def vjp(self, queue: Sequence[Bilinear], vectors: Tensor) -> None:
        """Add each product with `vectors`, (samples, outputs, k), to its matrices."""
        products.vjp(queue, vectors)

    def jvp(self, queue: Sequence[Bilinear], out: Tensor) -> None:
        """Add each product with its matrices to `out`, (samples, outputs, k)."""
        products.jvp(queue, out)

    def assemble(
        self, terms: Sequence[Term], out: Tensor, symmetric: bool, progress: Progress = None
    ) -> None:
        """Write the terms' sum to `out`, (samples, outputs, samples', outputs'), in its dtype.

        If `symmetric`, one triangle is computed and mirrored. `progress` gets the fraction done.
        `out` is on the factors' device or on the host.
        """
        device = terms[0].left.backprops.device if terms else out.device
        side = _CPU_TILE if device.type == "cpu" else _ACCELERATOR_TILE
        tiles = tiles_of(out.shape, side, symmetric)
        for done, (tile, block) in enumerate(mirroring(tiles, out), start=1):
            with ordinary_torch(device):
                total = torch.zeros(block.shape, dtype=out.dtype, device=device)
                _add_terms(select_block(terms, tile.rows, tile.columns), total)
            if tile.symmetric:
                square = total.flatten(2).flatten(0, 1)
                total = (square.tril() + square.tril(-1).T).view_as(total)
            block.copy_(total)
            if progress is not None:
                progress(done / len(tiles))

    def reads_in_place(self, *tensors: Tensor) -> bool:
        """Return whether `write_gradients` takes any view of these without copying it."""
        return False

    def write_gradients(self, down: Tensor, along: Tensor, out: Tensor) -> None:
        """Write each sample's sum of outer products over its positions to `out`, (samples, a × b).

        `down` is (samples, a, *positions). `along` is (samples, *entries, *positions), with b
        entries in all. Both have `out`'s dtype.
        """
        along = along.flatten(2 - down.ndim).flatten(1, -2)
        multiply_into(out, down.flatten(2), along.mT)

    def propagate(self, layers: Sequence[Layer], x: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """Return each layer's values, (samples, units), and each hidden layer's backprops,
        (samples, outputs, units). Weights are (units, in), detached, and of x's dtype."""
        values, slopes = [], []
        for layer in layers:
            x = self.matmul(x, layer.weight.t())
            if layer.activation is not None:
                x, slope = self.activate(layer, x)
                slopes.append(slope)
            elif layer.bias is not None:
                x += layer.bias
            values.append(x)

        # With one output the backprops stay matrices on the way, as even a view costs time.
        backprops: list[Tensor] = []
        outputs = layers[-1].fan_out
        for layer in layers[:0:-1]:
            slope = slopes.pop() if outputs == 1 else slopes.pop().unsqueeze(1)
            if not backprops:  # The last layer's own backprops are the identity.
                pulled = (slope * layer.weight).contiguous()
            elif outputs == 1:
                pulled = self.matmul(pulled, layer.weight).mul_(slope)
            else:
                rows = self.matmul(pulled.flatten(0, 1), layer.weight)
                pulled = rows.view(len(x), outputs, layer.fan_in).mul_(slope)
            backprops.append(pulled.unsqueeze(1) if outputs == 1 else pulled)
        return values, backprops[::-1]

    def activate(self, layer: Layer, z: Tensor) -> tuple[Tensor, Tensor]:
        """Return a hidden layer's values and slopes. z lacks its bias, and is overwritten."""
        assert layer.activation is not None
        if layer.bias is not None:
            z += layer.bias
        activation, argument = ACTIVATIONS[layer.activation], z.mul_(layer.frequency)
        values = activation.value(argument)
        return values, activation.slope(argument, values).mul_(layer.frequency)

    def matmul(self, left: Tensor, right: Tensor) -> Tensor:
        """Return the product of two matrices in new, contiguous memory."""
        return torch.mm(left, right)


def is_thin(out: Tensor) -> bool:
    """Return whether one side of `out` has few samples. BLAS libraries compute such a result by dot
    products, which err less than float32 tiles."""
    return min(out.shape[0], out.shape[2]) <= _THIN


def _add_terms(terms: Sequence[Term], total: Tensor) -> None:
    def gram(left: Tensor, right: Tensor) -> Tensor:
        flat = left.flatten(0, 1).to(total.dtype) @ right.flatten(0, 1).to(total.dtype).T
        return flat.view(*left.shape[:2], *right.shape[:2])

    for left, right, offset in terms:
        weights = gram(left.features, right.features).add_(offset)
        total.addcmul_(weights, gram(left.backprops, right.backprops))
