"""Trains by `ntkit.GaussNewton` with its default settings: a picture, and three PINNs.

Each run stops as soon as it is accurate enough, and measuring its error is not timed.
"""

import copy
import math
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.func import functional_call, grad, jacfwd, jacrev, vmap
from torch.nn.utils import parameters_to_vector, vector_to_parameters

import architectures as models
import ntkit
from ntkit.bench.report import Row
from ntkit.io.signals import Choices, read_signal
from ntkit.solvers.stages import Stages
from ntkit.training.search import Solve, search
from ntkit.training.units import units_of

DOUBLE, SEEDS = torch.float64, range(5)
PHOTOGRAPH = Path(ntkit.__file__).parent / "io/data/camera.png"


class Problem(NamedTuple):
    net: nn.Module
    blocks: list[tuple[Callable[..., Tensor], object]]
    weights: list[float] | None
    error: Callable[[], float]


class Run(NamedTuple):
    steps: int
    seconds: float
    error: float


def trained(problem: Problem, goal: float, most_steps: float, most_seconds: float) -> Run:
    optimiser, run = ntkit.GaussNewton(problem.net.parameters()), Run(0, 0.0, math.inf)
    while run.error > goal and run.steps < most_steps and run.seconds < most_seconds:
        start = perf_counter()
        optimiser.step(problem.blocks, problem.weights)
        run = Run(run.steps + 1, run.seconds + perf_counter() - start, problem.error())
    return run


def reached(name: str, runs: list[Run], goal: float, measure: str, most: float) -> Row:
    """Judge the median steps or seconds. A run that fell short counts as never ending."""
    figure = statistics.median(getattr(r, measure) if r.error <= goal else math.inf for r in runs)
    _, seconds, error = map(statistics.median, zip(*runs, strict=True))
    about = {"target": most, "at_most": True, "details": {"raw": [r._asdict() for r in runs]}}
    name = f"{name}: {measure} to an error of {goal:g}"
    return Row(name, "float64", "GaussNewton", seconds, error=error, figure=figure, **about)


def relative(actual: Tensor, expected: Tensor) -> float:
    return float((actual.detach() - expected).norm() / expected.norm())


def tanh_network(seed: int, *widths: int) -> nn.Module:
    torch.manual_seed(seed)
    return models.tanh_network(*widths).to(DOUBLE)


def unit_grid(side: int) -> Tensor:
    return (ntkit.grid(side, side, dtype=DOUBLE) + 1) / 2


def rim(side: int) -> Tensor:
    """Return 4 × `side` points, evenly spread round the unit square."""
    points = unit_grid(side + 1)
    return points[((points == 0) | (points == 1)).any(1)]


def laplacian(net: nn.Module, x: Tensor) -> Tensor:
    def slope(value: Tensor) -> Tensor:
        return torch.autograd.grad(value.sum(), x, create_graph=True)[0]

    slopes = slope(net(x.requires_grad_()))
    return sum(slope(slopes[:, i])[:, i : i + 1] for i in range(x.shape[1]))


def poisson_problem(
    net: nn.Module, exact: Callable[[Tensor], Tensor], factor: float, *points: Tensor
) -> Problem:
    """Pose −Δu = factor × exact, with u = exact on the boundary, as a sum of two mean squares."""
    inside, edge, test = points
    blocks = [
        (lambda x, f: laplacian(net, x) + f, ntkit.Inputs(inside, factor * exact(inside))),
        (lambda x, u: net(x) - u, ntkit.Inputs(edge, exact(edge))),
    ]
    weights = [len(inside) ** -0.5, len(edge) ** -0.5]
    return Problem(net, blocks, weights, lambda: relative(net(test), exact(test)))


def first_order(net: nn.Module, x: Tensor, y: Tensor, rate: float | None, seconds: float) -> float:
    """Return the least error that Adam meets in so long, or L-BFGS if there is no `rate`."""
    losses, start = [], perf_counter()
    exactly = {"tolerance_grad": 0, "tolerance_change": 0, "line_search_fn": "strong_wolfe"}
    if rate is None:
        optimiser = torch.optim.LBFGS(net.parameters(), max_iter=5, max_eval=25, **exactly)
    else:
        optimiser = torch.optim.Adam(net.parameters(), rate, fused=True)

    def closure() -> Tensor:
        optimiser.zero_grad()
        (loss := (net(x) - y).square().sum()).backward()
        losses.append(loss.item())
        return loss

    while (share := (perf_counter() - start) / seconds) < 1:
        if rate is not None:
            optimiser.param_groups[0]["lr"] = rate * min(2 * (1 - share), 1)
        optimiser.step(closure)
    return math.sqrt(min(losses)) / float(y.norm())


def picture(dtype: torch.dtype) -> Iterator[Row]:
    if dtype != DOUBLE:
        return
    signal = read_signal(PHOTOGRAPH, Choices(side=48))
    x, y = torch.tensor(signal.x), torch.tensor(signal.y)
    runs, ratios, rates = [], [], [1e-4, 3e-4, 1e-3, 3e-3]
    for seed in SEEDS:
        new = partial(ntkit.MLP, [2, 256, 256, 256, 1], "sin", seed=seed, dtype=DOUBLE)
        net = new()
        blocks = [(lambda x, y, net=net: net(x) - y, ntkit.Inputs(x, y))]
        problem = Problem(net, blocks, None, lambda net=net: relative(net(x), y))
        runs.append(run := trained(problem, 1e-7, 12, math.inf))
        errors = {rate: first_order(new(), x, y, rate, run.seconds) for rate in (*rates, None)}
        rates = [min(rates, key=errors.get)]  # Adam is tuned on the first seed.
        ratios.append({"ratio": min(errors.values()) / run.error, "errors": [*errors.items()]})
    yield reached("48 × 48 picture", runs, 1e-7, "steps", 6)
    ratio = statistics.median(one["ratio"] for one in ratios)
    name = "48 × 48 picture: Adam's or L-BFGS's error in that time, over ours"
    yield Row(name, "float64", "GaussNewton", figure=ratio, target=1000, details={"raw": ratios})


def square_problem(seed: int) -> Problem:
    def exact(x: Tensor) -> Tensor:
        return torch.sin(math.pi * x).prod(1, keepdim=True)

    points = unit_grid(32)
    points = points[((points > 0) & (points < 1)).all(1)], rim(30), unit_grid(100)
    return poisson_problem(tanh_network(seed, 2, 64, 1), exact, 2 * math.pi**2, *points)


def poisson(dtype: torch.dtype) -> Iterator[Row]:
    if dtype == DOUBLE:
        runs = [trained(square_problem(seed), 2.4e-7, math.inf, 60) for seed in SEEDS]
        yield reached("Poisson in 2-D", runs, 2.4e-7, "seconds", 60)


def flow_problem(seed: int) -> Problem:
    """Pose Kovasznay's flow at Re = 40 on [−0.5, 1] × [−0.5, 1.5], with the velocity given on the
    boundary. The error is the larger of the velocity's and the pressure's, less its mean."""
    net, decay = tanh_network(seed, 2, 24, 24, 3), 20 - math.sqrt(400 + 4 * math.pi**2)

    def exact(x: Tensor) -> Tensor:
        size, angle = torch.exp(decay * x[:, 0]), 2 * math.pi * x[:, 1]
        across = decay / (2 * math.pi) * size * angle.sin()
        return torch.stack([1 - size * angle.cos(), across, (1 - size**2) / 2], 1)

    def error() -> float:
        ours, true = net(test), exact(test)
        pressures = (p - p.mean() for p in (ours[:, 2], true[:, 2]))
        return max(relative(ours[:, :2], true[:, :2]), relative(*pressures))

    drawn = torch.quasirandom.SobolEngine(2, scramble=True, seed=seed).draw(512, dtype=DOUBLE)
    inside, edge, test = (
        x * torch.tensor([1.5, 2.0]) - 0.5 for x in (drawn, rim(32), unit_grid(100))
    )
    blocks = [
        (partial(models.residual, models.navier_stokes, net), inside),
        (lambda x, true: (net(x) - true)[:, :2], ntkit.Inputs(edge, exact(edge))),
    ]
    return Problem(net, blocks, [len(inside) ** -0.5, len(edge) ** -0.5], error)


def kovasznay(dtype: torch.dtype) -> Iterator[Row]:
    if dtype == DOUBLE:
        run = trained(flow_problem(0), 1e-5, math.inf, 600)
        yield reached("Kovasznay flow, tanh 2-24-24-3, 512 + 128", [run], 1e-5, "seconds", 600)


class WrittenOut:
    """Stands in for ntkit's kernel, with a Jacobian that is written out."""

    is_direct = True

    def __init__(self, jacobian: Tensor) -> None:
        self.jacobian, self.kernel = jacobian, jacobian @ jacobian.T
        self.trace, self.diagonal = float(self.kernel.trace()), self.kernel.diagonal().clone()

    def jvp(self, tangents: Tensor) -> Tensor:
        return self.jacobian @ tangents

    def solver(self, ridge: float, stages: Stages) -> Solve | None:
        self.kernel.diagonal().copy_(self.diagonal + ridge)
        lower, failed = torch.linalg.cholesky_ex(self.kernel)

        def solve(residual: Tensor) -> Tensor:
            half = torch.linalg.solve_triangular(lower, residual, upper=False)
            return -(torch.linalg.solve_triangular(lower.T, half, upper=True).T @ self.jacobian).T

        return None if failed else solve


def func_jacobian(problem: Problem, outer: Callable, samples: slice = slice(None)) -> Tensor:
    """Return a Poisson problem's weighted Jacobian. `outer` takes the second derivatives."""
    values = {name: parameter.detach() for name, parameter in problem.net.named_parameters()}

    def field(values: dict[str, Tensor], at: Tensor) -> Tensor:
        return functional_call(problem.net, values, at)[0]

    def curvature(values: dict[str, Tensor], at: Tensor) -> Tensor:
        return outer(grad(partial(field, values)))(at).trace()

    points = [x.args[0][samples] for _, x in problem.blocks]
    jacobian = points[0].new_empty(sum(map(len, points)), sum(v.numel() for v in values.values()))
    blocks = jacobian.split(list(map(len, points)))
    for one, x, weight, rows in zip(
        (curvature, field), points, problem.weights, blocks, strict=True
    ):
        for chunk, own in zip(x.split(250), rows.split(250), strict=True):
            gradients = vmap(grad(one), (None, 0))(values, chunk).values()
            torch.mul(torch.cat([g.flatten(1) for g in gradients], 1), weight, out=own)
    return jacobian


def func_step(problem: Problem, outer: Callable, damping: float) -> None:
    """Take the step that `GaussNewton` would, by the same search, from torch.func's Jacobian."""
    parameters = list(problem.net.parameters())
    start, sizes = parameters_to_vector(parameters).detach(), [p.numel() for p in parameters]
    jacobian = func_jacobian(problem, outer)
    squares = [float(own.norm(dim=1).norm()) ** 2 for own in jacobian.split(sizes, 1)]
    units = start.new_tensor(units_of(squares)).repeat_interleave(torch.tensor(sizes))

    def evaluate(change: Tensor) -> Tensor:
        vector_to_parameters(start + units * change[:, 0], parameters)
        each = zip(problem.blocks, problem.weights, strict=True)
        return torch.cat([w * f(*(a.clone() for a in x.args)).detach() for (f, x), w in each])

    linear, residual = WrittenOut(jacobian.mul_(units)), evaluate(0 * start[:, None])
    change = search(linear, evaluate, residual, damping, Stages(None)).change
    vector_to_parameters(start + units * change[:, 0], parameters)


def cube_problem(inside: int = 3000, edge: int = 500) -> Problem:
    def exact(x: Tensor) -> Tensor:
        return torch.cos(math.pi * x).sum(1, keepdim=True)

    net = tanh_network(0, 5, 64, 64, 48, 48, 1)
    points = torch.rand(inside + edge + 2000, 5, dtype=DOUBLE).split([inside, edge, 2000])
    rows = torch.arange(edge)
    points[1][rows, rows % 5] = (rows // 5 % 2).to(DOUBLE)
    return poisson_problem(net, exact, math.pi**2, *points)


def timed(call: Callable[[], object]) -> float:
    start = perf_counter()
    call()
    return perf_counter() - start


def poisson_step(dtype: torch.dtype, rounds: int = 3) -> Iterator[Row]:
    """Time the second step, since the first has to find its damping."""
    if dtype != DOUBLE:
        return
    problem = cube_problem()
    net, optimiser = problem.net, ntkit.GaussNewton(problem.net.parameters())
    optimiser.step(problem.blocks, problem.weights)
    saved, damping = copy.deepcopy((net.state_dict(), optimiser.state_dict())), optimiser.damping
    start = parameters_to_vector(net.parameters()).detach()
    trials = {way: partial(func_jacobian, problem, way, slice(250)) for way in (jacfwd, jacrev)}
    outer = min(trials, key=lambda way: min(timed(trials[way]) for _ in range(2)))
    calls = {
        "ntkit": partial(optimiser.step, problem.blocks, problem.weights),
        "torch.func": partial(func_step, problem, outer, damping),
    }
    times, moves = {name: [] for name in calls}, {}
    for name in [*calls] * rounds:
        net.load_state_dict(saved[0])
        optimiser.load_state_dict(saved[1])
        times[name].append(timed(calls[name]))
        moves[name] = parameters_to_vector(net.parameters()).detach() - start
    # The two kernels are rounded differently, and the solve magnifies that by 1 / damping.
    if not (error := relative(*moves.values())) < 1000 * torch.finfo(DOUBLE).eps / damping:
        raise ValueError(f"the step differs from its rival's by {error:.1e}")
    ours, theirs = map(statistics.median, times.values())
    name = "Poisson in 5-D, N = 3500: one step, against torch.func"
    about = {"figure": theirs / ours, "target": 1.8, "details": {"raw": times}}
    yield Row(name, "float64", "GaussNewton", ours, error=error, **about)


PARTS = (picture, poisson, kovasznay, poisson_step)
