"""Serves the peers that take a torch module: ASDL, and the two routes of torch.func's tutorial."""

import warnings
from collections.abc import Callable, Mapping
from functools import partial
from timeit import repeat
from typing import Any

import torch
from torch import Tensor, func, nn

from serve import serve

_TANGENT_NUMBERS = 2**25  # What a chunk of NTK-vector products may hold.


class Network(nn.Module):
    def __init__(self, problem: Mapping[str, Any]) -> None:
        super().__init__()
        self.s, self.activation = problem["s"], getattr(torch, problem["activation"])
        self.layers = nn.ModuleList(nn.Linear(*w.T.shape) for w, _ in problem["layers"])
        for layer, stored in zip(self.layers, problem["layers"], strict=True):
            layer.weight, layer.bias = (nn.Parameter(torch.from_numpy(part)) for part in stored)

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers[:-1]:
            x = self.activation(self.s * layer(x))
        return self.layers[-1](x)


def hadamard(net: Network, x1: Tensor, x2: Tensor | None, traced: bool, batch: int = 0) -> Tensor:
    import asdl

    if not traced:
        raise NotImplementedError("its Hadamard route gives only the outputs' own kernels")
    kernel = asdl.empirical_class_wise_hadamard_ntk
    if batch:
        kernel = partial(asdl.batch, kernel, batch_size=batch)
    each = kernel(net, x1, x2).detach()
    return each[..., 0] if each.shape[2] == 1 else each.sum(2)


def _functional(net: Network) -> tuple[Callable[..., Tensor], dict[str, Tensor]]:
    return partial(func.functional_call, net), {k: p.detach() for k, p in net.named_parameters()}


def jacobian_contraction(net: Network, x1: Tensor, x2: Tensor | None, traced: bool) -> Tensor:
    """Return the kernel by contracting Jacobians. If `x2` is None, only one is formed."""
    call, parameters = _functional(net)
    jacobians = partial(func.vmap(func.jacrev(call), (None, 0)), parameters)
    left = jacobians(x1)
    right = left if x2 is None else jacobians(x2)
    rule = "nap,map->nm" if traced else "nap,mbp->nmab"
    each = ((one.reshape(*one.shape[:2], -1) for one in (left[k], right[k])) for k in left)
    return sum(torch.einsum(rule, *pair) for pair in each)


def vector_products(net: Network, x1: Tensor, x2: Tensor | None, traced: bool) -> Tensor:
    """Return the kernel by columns, each a vjp at one point and then a jvp at all of `x1`."""
    call, parameters = _functional(net)
    basis = torch.eye(net.layers[-1].out_features, dtype=x1.dtype)

    def columns(point: Tensor) -> Tensor:
        _, pull = func.vjp(lambda p: call(p, point), parameters)
        return func.vmap(lambda v: func.jvp(lambda p: call(p, x1), (parameters,), pull(v))[1])(
            basis
        )

    held = sum(p.numel() + len(x1) * p.numel() * (p.ndim == 1) for p in parameters.values())
    chunk = max(_TANGENT_NUMBERS // (held * len(basis)), 1)
    full = func.vmap(columns, chunk_size=chunk)(x1 if x2 is None else x2).permute(2, 0, 3, 1)
    return full.diagonal(dim1=2, dim2=3).sum(2) if traced else full


def prepare(method: str, problem: Mapping[str, Any]) -> Callable[[], Tensor]:
    route = {
        "ASDL": hadamard,
        "torch.func, Jacobians": jacobian_contraction,
        "torch.func, products": vector_products,
    }[method]
    net = Network(problem)
    x1, x2 = (None if x is None else torch.from_numpy(x) for x in (problem["x1"], problem["x2"]))
    traced = problem["outputs"] == "trace" or net.layers[-1].out_features == 1
    route(net, x1[:2], None, traced)  # Its imports.
    if route is hadamard and x2 is None:
        # ASDL's `batch` computes one triangle of blocks, which can halve its time.
        n = min(len(x1), 4096)
        sizes = [size for size in (n // 4, n // 2) if size and n % size == len(x1) % size == 0]
        part = partial(hadamard, net, x1[:n], None, traced)
        tries, sizes = (1, sizes or [0]) if n == 4096 else (5, [0, *sizes])
        best = min(sizes, key=lambda size: min(repeat(partial(part, size), repeat=tries, number=1)))
        return partial(hadamard, net, x1, None, traced, best)
    return partial(route, net, x1, x2, traced)


if __name__ == "__main__":
    warnings.simplefilter("ignore", FutureWarning)  # ASDL's hooks.
    serve(prepare)
