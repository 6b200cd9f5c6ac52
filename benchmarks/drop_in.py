"""Times models that are not plain chains, a PDE residual, and PyTorch's NTK tutorial's call."""

import copy
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor, nn
from torch.func import functional_call, grad, hessian, jacrev, jvp, vmap
from torch.nn.utils import parametrizations

import ntkit
import rivals
from harness import judged, require_agreement
from ntkit.bench.meters import median_seconds
from ntkit.bench.report import Row
from ntkit.compat.torch_func import empirical_ntk_jacobian_contraction

Values = dict[str, Tensor]


class LearntFrequency(nn.Module):
    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.linear = linear
        self.log_s = nn.Parameter(torch.tensor(rivals.S, dtype=linear.weight.dtype).log())

    def forward(self, x: Tensor) -> Tensor:
        return torch.sin(self.log_s.exp() * self.linear(x))


def contraction(function: Callable[[Values, Tensor], Tensor], values: Values, x: Tensor) -> Tensor:
    """Return a scalar function's kernel from its per-sample gradients, which are formed once."""
    gradients = vmap(grad(function), (None, 0))(values, x)
    return sum(j.reshape(len(x), -1) @ j.reshape(len(x), -1).T for j in gradients.values())


def output_at(net: nn.Module, values: Values, point: Tensor) -> Tensor:
    return functional_call(net, values, point[None])[0, 0]


def traits(dtype: torch.dtype) -> Iterator[Row]:
    plain = rivals.models(rivals.network(dtype))["hand-written"]
    scalar, normalised, weight_norm = (copy.deepcopy(plain) for _ in range(3))
    scalar[1] = LearntFrequency(scalar[1].linear)
    normalised.insert(2, nn.LayerNorm(256, dtype=dtype))
    for layer in [module for module in weight_norm.modules() if isinstance(module, nn.Linear)]:
        parametrizations.weight_norm(layer)
    models = {"learnable scalar": scalar, "LayerNorm": normalised, "weight_norm": weight_norm}

    x = rivals.points(4096, dtype)
    for name, net in models.items():
        expected = contraction(partial(output_at, net), rivals.detached(net), x[:64])
        require_agreement(ntkit.ntk(net, x)[:64, :64], expected, name)
    calls = {name: partial(ntkit.ntk, net, x) for name, net in {**models, "plain": plain}.items()}
    seconds = median_seconds(calls, rounds=9)
    ratios = {name: seconds[name] / seconds["plain"] for name in models}
    yield from judged("N = 4096: time over the plain network's", dtype, 3, ratios, seconds, True)


def pinn(dtype: torch.dtype) -> Iterator[Row]:
    net, x = ntkit.MLP([2, 128, 128, 128, 1], "sin", dtype=dtype), rivals.points(1024, dtype)
    u = partial(output_at, net)

    def laplacian(x: Tensor) -> Tensor:
        x = x.requires_grad_()
        (slopes,) = torch.autograd.grad(net(x).sum(), x, create_graph=True)
        seconds = (torch.autograd.grad(slope.sum(), x, create_graph=True)[0] for slope in slopes.T)
        return sum(second[:, axis] for axis, second in enumerate(seconds))

    def forward_twice(values: Values, point: Tensor) -> Tensor:
        def along(axis: Tensor) -> Tensor:
            return jvp(lambda p: jvp(partial(u, values), (p,), (axis,))[1], (point,), (axis,))[1]

        return sum(map(along, torch.eye(2, dtype=dtype)))

    routes = {
        "forward over reverse": lambda values, point: hessian(u, 1)(values, point).trace(),
        "reverse twice": lambda values, point: jacrev(grad(u, 1), 1)(values, point).trace(),
        "forward twice": forward_twice,
    }
    calls = {
        name: partial(contraction, route, rivals.detached(net), x) for name, route in routes.items()
    }
    calls["ntkit"] = partial(ntkit.ntk, laplacian, x)
    for name in routes:
        require_agreement(calls["ntkit"](), calls[name](), "K_rr")
    seconds = median_seconds(calls, rounds=5)
    ratios = {"K_rr": min(seconds[name] for name in routes) / seconds["ntkit"]}
    yield from judged("N = 1024: against the best torch.func", dtype, 5, ratios, seconds)


def tutorial(dtype: torch.dtype) -> Iterator[Row]:
    net, x = rivals.models(rivals.network(dtype))["hand-written"], rivals.points(1024, dtype)

    def single(values: Values, point: Tensor) -> Tensor:
        return functional_call(net, values, (point.unsqueeze(0),)).squeeze(0)

    def as_taught(
        function: Callable[..., Tensor], values: Values, x1: Tensor, x2: Tensor
    ) -> Tensor:
        """Form each side's Jacobian, and contract them with one einsum for each parameter."""
        left, right = (
            vmap(jacrev(function), (None, 0))(values, side).values() for side in (x1, x2)
        )
        pairs = zip(left, right, strict=True)
        return sum(torch.einsum("nap,mbp->nmab", a.flatten(2), b.flatten(2)) for a, b in pairs)

    ratios, raw = {}, {}
    for name, other in {"x2 = x1": x, "another x2": -x}.items():
        arguments = single, rivals.detached(net), x, other
        ours, rival = (
            partial(f, *arguments) for f in (empirical_ntk_jacobian_contraction, as_taught)
        )
        require_agreement(ours(), rival(), "the tutorial's call")
        seconds = median_seconds({"rival": rival, "ours": ours}, rounds=3, repeats={"ours": 9})
        ratios[name] = seconds["rival"] / seconds["ours"]
        raw |= {f"{name}: {key}": value for key, value in seconds.items()}
    yield from judged("N = 1024: against the tutorial's call", dtype, 100, ratios, raw)


PARTS = (traits, pinn, tutorial)
