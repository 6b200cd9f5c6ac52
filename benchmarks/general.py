"""Times the general route on convolutions, transformers, a KAN, large models and narrow PINNs."""

import importlib.util
import sys
import warnings
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor, nn
from torch.func import functional_call, jacfwd, jacrev, jvp, vmap

import architectures as models
import ntkit
import rivals
from harness import in_a_new_process, judged, require_agreement
from ntkit.arrays import dtype_name
from ntkit.bench.meters import median_seconds, with_peak
from ntkit.bench.report import Row

Values = dict[str, Tensor]
OfOneSample = Callable[[Values, Tensor], Tensor]
Calls = dict[str, Callable[[], Tensor]]

# Each has a model, a sample's shape, the number of samples, and the target.
AGAINST_THE_TUTORIAL = {
    "the tutorial's CNN, N = 20": (models.tutorial_cnn, (3, 32, 32), 20, 1.5),
    "small ResNet, N = 48": (models.small_resnet, (3, 16, 16), 48, 1),
    "small ResNet, N = 600": (models.small_resnet, (3, 16, 16), 600, 1.8),
    "encoder, 48 tokens, N = 100": (models.Encoder, (48, 16), 100, 1),
    "encoder, 12 tokens, N = 1500": (models.Encoder, (12, 16), 1500, 1.8),
    "KAN, N = 4096": (models.kan, (2,), 4096, 1.8),
}
PINNS = {
    "Poisson": (models.poisson, (2, 50, 50, 50, 50, 1)),
    "Navier-Stokes": (models.navier_stokes, (2, 50, 50, 50, 50, 3)),
}


def contraction(function: OfOneSample, values: Values, x: Tensor) -> Tensor:
    """Contract per-sample Jacobians as PyTorch's tutorial does, but form them once, not twice."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "There is a performance drop")  # In attention.
        jacobians = vmap(jacrev(function), (None, 0))(values, x).values()
    return sum(rows @ rows.T for rows in (j.flatten(0, 1).flatten(1) for j in jacobians))


def output_at(net: nn.Module, values: Values, sample: Tensor) -> Tensor:
    return functional_call(net, values, sample[None])[0]


def by_backward_passes(net: nn.Module, x: Tensor) -> Tensor:
    """Return the kernel from one forward and one backward pass for each sample."""
    parameters = list(net.parameters())
    sizes = [parameter.numel() for parameter in parameters]
    jacobian = parameters[0].new_empty(len(x), sum(sizes))
    for row, sample in zip(jacobian, x, strict=True):
        gradients = torch.autograd.grad(net(sample[None]), parameters, materialize_grads=True)
        torch.cat([gradient.flatten() for gradient in gradients], out=row)
    # One long float32 sum would be too coarse to check ntkit by.
    return sum(block @ block.T for block in jacobian.split(2**18, 1))


def checked_seconds(calls: Calls, what: str, rounds: int) -> dict[str, float]:
    ours = calls["ntkit"]()
    for name in calls.keys() - {"ntkit"}:
        require_agreement(ours, calls[name](), f"{what} ({name})")
    del ours
    return median_seconds(calls, rounds)


def tutorial_calls(name: str, dtype: torch.dtype, samples: int | None = None) -> Calls:
    make, shape, n, _ = AGAINST_THE_TUTORIAL[name]
    torch.manual_seed(0)
    net, x = make().to(dtype), 2 * torch.rand(samples or n, *shape, dtype=dtype) - 1
    rival = partial(contraction, partial(output_at, net), rivals.detached(net), x)
    return {"ntkit": partial(ntkit.ntk, net, x), "tutorial": rival}


def networks(dtype: torch.dtype) -> Iterator[Row]:
    for name, (*_, target) in AGAINST_THE_TUTORIAL.items():
        seconds = checked_seconds(tutorial_calls(name, dtype), name, rounds=5)
        ratio = {name: seconds["tutorial"] / seconds["ntkit"]}
        yield from judged("Against the tutorial", dtype, target, ratio, seconds)


def large_calls(name: str, samples: int = 8) -> Calls:
    torch.manual_seed(0)
    net, x = models.large_model(name, samples)
    return {"ntkit": partial(ntkit.ntk, net, x), "rival": partial(by_backward_passes, net, x)}


def _peak_here(name: str, method: str) -> int:
    return with_peak(large_calls(name)[method], torch.device("cpu"))[1]


def large_models(dtype: torch.dtype) -> Iterator[Row]:
    measure = "N = 8: against a backward pass a sample"
    for name in models.LARGE:
        if dtype != torch.float32 or importlib.util.find_spec("transformers") is None:
            reason = "needs transformers" if dtype == torch.float32 else "float32 only"
            yield Row(measure, dtype_name(dtype), name, status=f"skipped: {reason}")
            continue
        seconds = checked_seconds(large_calls(name), name, rounds=3)
        yield from judged(measure, dtype, 1, {name: seconds["rival"] / seconds["ntkit"]}, seconds)
        if sys.platform == "linux":
            peaks = {method: in_a_new_process(_peak_here, name, method) for method in seconds}
            ratio = {name: peaks["ntkit"] / peaks["rival"]}
            yield from judged("N = 8: peak memory over that rival's", dtype, 1, ratio, peaks, True)


def residual_routes(equation: models.Equation, net: nn.Module) -> dict[str, OfOneSample]:
    """Return one point's residuals by each of torch.func's ways to the second derivatives."""

    def nested(outer: Callable[..., Callable[..., Tensor]], values: Values, at: Tensor) -> Tensor:
        def slopes(point: Tensor) -> tuple[Tensor, tuple[Tensor, Tensor]]:
            first, u = jacrev(lambda p: (output_at(net, values, p),) * 2, has_aux=True)(point)
            return first[:2], (u, first)

        seconds, (u, first) = outer(slopes, has_aux=True)(at)
        return equation(u, first, seconds.diagonal(dim1=1, dim2=2).sum(1))

    def forward_twice(values: Values, at: Tensor) -> Tensor:
        def along(axis: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            field = partial(output_at, net, values)
            (u, first), (_, second) = jvp(lambda p: jvp(field, (p,), (axis,)), (at,), (axis,))
            return u, first, second

        (u, *by_x), (_, *by_y) = map(along, torch.eye(2, dtype=at.dtype))
        return equation(u, torch.stack([by_x[0], by_y[0]], 1), by_x[1] + by_y[1])

    return {
        "forward over reverse": partial(nested, jacfwd),
        "reverse twice": partial(nested, jacrev),
        "forward twice": forward_twice,
    }


def pinn_calls(name: str, dtype: torch.dtype, samples: int = 900) -> Calls:
    equation, widths = PINNS[name]
    torch.manual_seed(0)
    net, x = models.tanh_network(*widths).to(dtype), rivals.points(samples, dtype)
    calls = {
        route: partial(contraction, function, rivals.detached(net), x)
        for route, function in residual_routes(equation, net).items()
    }
    return {"ntkit": partial(ntkit.ntk, lambda x: models.residual(equation, net, x), x), **calls}


def trace_calls(dtype: torch.dtype) -> Calls:
    equation, widths = PINNS["Navier-Stokes"]
    torch.manual_seed(0)
    net, x = models.tanh_network(*widths).to(dtype), rivals.points(900, dtype)
    optimiser = torch.optim.Adam(net.parameters(), lr=0)  # The weights stay as they are.

    def residual(x: Tensor) -> Tensor:
        return models.residual(equation, net, x)

    def step() -> Tensor:
        optimiser.zero_grad()
        (loss := residual(x.clone()).square().mean()).backward()
        optimiser.step()
        return loss.detach()

    return {"ntkit": lambda: ntkit.Kernel(residual, x).trace(), "step": step}


def narrow_pinns(dtype: torch.dtype) -> Iterator[Row]:
    for name in PINNS:
        seconds = checked_seconds(pinn_calls(name, dtype), name, rounds=7)
        best = min(time for route, time in seconds.items() if route != "ntkit")
        ratio = {name: best / seconds["ntkit"]}
        yield from judged("N = 900: K_rr against the best torch.func", dtype, 3, ratio, seconds)

    calls, expected = trace_calls(dtype), pinn_calls("Navier-Stokes", dtype)["reverse twice"]()
    require_agreement(torch.as_tensor(calls["ntkit"](), dtype=dtype), expected.trace(), "the trace")
    seconds = median_seconds(calls, rounds=7, repeats=3)
    steps = {"Navier-Stokes": seconds["ntkit"] / seconds["step"]}
    yield from judged("N = 900: K_rr's trace, in training steps", dtype, 5, steps, seconds, True)


PARTS = (networks, large_models, narrow_pinns)
