"""Computes an `MLP`'s kernel in plain torch: as one would first write it, and at its fastest."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ntkit.memory import allocate
from ntkit.networks.activations import ACTIVATIONS
from ntkit.networks.mlp import MLP

Layers = list[tuple[Tensor, Tensor]]  # F, (samples, in), and G, (samples, outputs, out).


def formula(net: MLP, x1: Tensor, x2: Tensor | None = None, outputs: str = "matrix") -> Tensor:
    """Return the kernel as a matrix, from autograd's factors, sharing no code with `ntk`."""

    def factors(x: Tensor) -> Layers:
        features, zs = [], []
        for layer in net.layers:
            features.append(x.detach())
            zs.append(layer(x))
            if layer is not net.layers[-1]:
                x = ACTIVATIONS[net.activation].value(net.s * zs[-1])
        each = [torch.autograd.grad(y.sum(), zs, retain_graph=True) for y in zs[-1].T]
        stacked = (
            g[0][:, None] if len(g) == 1 else torch.stack(g, 1) for g in zip(*each, strict=True)
        )
        return list(zip(features, stacked, strict=True))

    def term(f: Tensor, g: Tensor, f2: Tensor, g2: Tensor) -> Tensor:
        if outputs == "trace" or g.shape[1] == 1:
            return (f @ f2.T + 1) * (g.flatten(1) @ g2.flatten(1).T)
        backprops = (g.flatten(0, 1) @ g2.flatten(0, 1).T).view(*g.shape[:2], *g2.shape[:2])
        return ((f @ f2.T + 1)[:, None, :, None] * backprops).flatten(2).flatten(0, 1)

    left = factors(x1)
    pairs = zip(left, left if x2 is None else factors(x2), strict=True)
    total = sum(term(*one, *other) for one, other in pairs)
    assert isinstance(total, Tensor)
    return total


@torch.no_grad()
def blocked(net: MLP, x1: Tensor, x2: Tensor | None, outputs: str, tile: int) -> Tensor:
    """Return the kernel from closed-form factors, in tiles, of one triangle if `x2` is None."""
    left = _factors(net, x1, outputs)
    right = left if x2 is None else _factors(net, x2, outputs)
    n, m, each = len(left[0][0]), len(right[0][0]), left[0][1].shape[1]
    result = allocate((n, each, m, each), x1.dtype, x1.device)
    step = min(max(tile // each, 1), max(n, m))
    buffers = x1.new_empty(3, (step * each) ** 2)
    # The last layer's G is the identity, so its Gram is known.
    last = left[-1][1][0] @ left[-1][1][0].T
    for rows, columns in _tiles(n, m, step, x2 is None):
        a, b = rows.stop - rows.start, columns.stop - columns.start
        weights = buffers[0, : a * b].view(a, b)
        gram, total = (buffer[: a * b * each**2].view(a, each, b, each) for buffer in buffers[1:])
        for (f, g), (f2, g2) in zip(left[::-1], right[::-1], strict=True):
            torch.mm(f[rows], f2[columns].T, out=weights).add_(1)
            if g is left[-1][1]:
                torch.mul(weights[:, None, :, None], last[:, None], out=total)
                continue
            torch.mm(
                g[rows].flatten(0, 1), g2[columns].flatten(0, 1).T, out=gram.view(a * each, -1)
            )
            if each == 1:
                total.addcmul_(weights[:, None, :, None], gram)
            else:  # A broadcast along the short last axis would not be vectorised.
                spread = weights.repeat_interleave(each, 1)[:, None]
                total.flatten(2).addcmul_(spread, gram.flatten(2))
        result[rows, :, columns] = total
        if x2 is None and rows != columns:
            result[columns, :, rows].flatten(2).flatten(0, 1).copy_(total.view(a * each, -1).T)
    return result.view(n * each, m * each)


def _tiles(n: int, m: int, step: int, symmetric: bool) -> Iterator[tuple[slice, slice]]:
    for i in range(0, n, step):
        for j in range(0, i + 1 if symmetric else m, step):
            yield slice(i, min(i + step, n)), slice(j, min(j + step, m))


def _factors(net: MLP, x: Tensor, outputs: str) -> Layers:
    activation, features, slopes = ACTIVATIONS[net.activation], [x], []
    *hidden, last = weights = [layer.get_parameter("weight") for layer in net.layers]
    for weight, layer in zip(hidden, net.layers, strict=False):
        z = torch.addmm(
            layer.get_parameter("bias"), features[-1], weight.T, beta=net.s, alpha=net.s
        )
        features.append(activation.value(z))
        slopes.append(activation.slope(z, features[-1])[:, None])
    backprops = [torch.eye(len(last), dtype=x.dtype, device=x.device).expand(len(x), -1, -1)]
    for weight in weights[:0:-1]:
        scaled = net.s * weight
        pulled = (
            scaled * slopes.pop() if weight is last else (backprops[-1] @ scaled).mul_(slopes.pop())
        )
        backprops.append(pulled)
    joined = (g.flatten(1)[:, None] if outputs == "trace" else g for g in backprops[::-1])
    return list(zip(features, joined, strict=True))
