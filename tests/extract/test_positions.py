"""A model is taken in chunks only on evidence that it treats every row of the batch alike."""

import numpy as np
import pytest
import torch
from torch import nn

import ntkit
import wild_zoo
import zoo
from ntkit.extract.extractor import Extractor
from ntkit.extract.positions import position_suspect
from oracle import assert_close, points
from products import jacobian_of

N, CUT = 300, 290  # No chunk reaches the cut.
MASK = (torch.arange(N) < CUT)[:, None]


def slope(u, x):
    return torch.autograd.grad(u.sum(), x, create_graph=True)[0][:, :1]


def reweighted(u, weights):
    weights[CUT:, 0] = 5
    return u * weights


def written(u, x):
    out = torch.empty(len(x), 1, dtype=u.dtype)
    out[:CUT], out[CUT:] = u[:CUT], 2 * u[CUT:]
    return out


def caught(u, x):
    try:
        return torch.cat([u[:CUT], 2 * u[CUT:]])
    except Exception:
        return u


def weigh(gradient):
    return torch.cat([gradient[:CUT], 10 * gradient[CUT:]])


class Weighed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, u: u.clone())
    backward = staticmethod(lambda ctx, gradient: weigh(gradient))


def hooked(u, x):
    u.register_hook(weigh)
    return u


def among_the_chosen(u, x):
    u = u.clone()
    u[(x[:, 0] != points(N, 2)[[0, -1], :1]).all(0).nonzero()[CUT:, 0]] *= 10
    return u


def numbered(u):
    return torch.where(torch.arange(len(u))[:, None] < CUT, u, u.sin())


ONE, TWO = torch.tensor(1.0), torch.tensor(2.0)
BY_POSITION = {
    "a hook": hooked,
    "a custom backward": lambda u, x: Weighed.apply(u),
    "among the chosen": among_the_chosen,
    "in vmap": lambda u, x: torch.vmap(lambda a, i: a * (i < CUT))(u, torch.arange(len(u))),
    "in jvp": lambda u, x: torch.func.jvp(numbered, (u,), (u,))[1],
    "tril": lambda u, x: u + u.tril(-CUT),
    "cumsum": lambda u, x: u * (torch.ones_like(u).cumsum(0) < CUT),
    "a tensor from the length": lambda u, x: u * (TWO if len(x) > CUT else ONE),
    "interior, then boundary": lambda u, x: torch.cat([slope(u, x)[:CUT], u[CUT:]]),
    "from the end": lambda u, x: torch.cat([u[:-CUT], slope(u, x)[-CUT:]]),
    "only the gradient": lambda u, x: torch.cat([u[:CUT], u[CUT:].detach()]),
    "split": lambda u, x: torch.cat([(i + 1) * part for i, part in enumerate(u.split(CUT))]),
    "a cut that is computed": lambda u, x: torch.cat([u[: (n := min(CUT, len(x)))], 2 * u[n:]]),
    "arange": lambda u, x: torch.where(torch.arange(len(x))[:, None] < CUT, u, 2 * u),
    "NumPy": lambda u, x: u * torch.from_numpy(1.0 + (np.arange(len(x)) >= CUT))[:, None],
    "a stored mask": lambda u, x: u * MASK[: len(x)],
    "new weights": lambda u, x: reweighted(u, torch.ones(len(x), 1)),
    "weights like u": lambda u, x: reweighted(u, torch.ones_like(u)),
    "written": written,
    "caught": caught,
    "a branch on the length": lambda u, x: u.sin() if len(x) > CUT else u,
    "a number from the length": lambda u, x: u * (2.0 if len(x) > CUT else 1.0),
    "a mean's weight": lambda u, x: u / len(x),
}
ALIKE = {
    "a residual": lambda u, x: slope(u, x) + u,
    "halves": lambda u, x: torch.cat([u, u.sin()])[: len(x)] + torch.cat([u, u.sin()])[len(x) :],
    "its own row": lambda u, x: torch.cat([u, u * u], 1)[
        torch.arange(len(x)), (x[:, 0] > 0).long()
    ],
    "NumPy forcing": lambda u, x: u * torch.from_numpy(np.sin(x.detach().numpy()[:, :1])),
    "routed": lambda u, x: u.index_put((x[:, 0] > 0,), u[x[:, 0] > 0].sin()),
    "vmap": lambda u, x: torch.func.vmap(lambda a, b: a * b.sum())(u, x),
}


def model_of(finish):
    net = nn.Sequential(nn.Linear(2, 8), nn.GELU(), nn.Linear(8, 1)).double()
    return lambda x: finish(net(x), x)


@pytest.mark.parametrize("budget", [2e4, 1.2e5])
@pytest.mark.parametrize("name", BY_POSITION)
def test_rows_that_are_told_apart_by_position_are_refused(name, budget):
    with ntkit.memory_budget(budget), pytest.raises(ntkit.NTKError, match="where it is in the"):
        ntkit.Kernel(model_of(BY_POSITION[name]), points(N, 2))


@pytest.mark.parametrize("name", ALIKE)
def test_rows_that_are_alike_are_taken_in_chunks(name):
    model, x, v = model_of(ALIKE[name]), points(N, 2), points(N)
    with ntkit.memory_budget(1.2e5):
        kernel = ntkit.Kernel(model, x)
    assert len(jacobian_of(kernel).ranges) > 1
    assert_close(kernel @ v, ntkit.Kernel(model, x) @ v)


@pytest.mark.slow
def test_minibatches_of_a_models_own_let_a_batch_of_any_length_be_checked():
    net, x = nn.Sequential(nn.Linear(2, 200), nn.GELU(), nn.Linear(200, 1)), points(6000, 2).float()
    with ntkit.memory_budget(4e6):  # Less than one layer's values for the whole batch.
        kernel = ntkit.Kernel(lambda x: torch.cat([net(part) for part in x.split(100)]), x)
    assert_close(kernel.diagonal(), ntkit.Kernel(net, x).diagonal(), 1e-5)


def suspect(model, x):
    extractor = Extractor(model, trace=False)
    batch = extractor.batch(x, "x")
    return extractor.sandboxed(lambda runner: position_suspect(runner, batch), batch)


@pytest.mark.parametrize("name", sorted({*zoo.CHAINS, *wild_zoo.MODELS} - {"in pieces"}))
def test_ordinary_models_pass_with_no_run_of_the_whole_batch(name):
    make = zoo.CHAINS[name] if name in zoo.CHAINS else wild_zoo.MODELS[name][0]
    assert suspect(make(), points(10_000, 3)) is None


def test_so_does_a_residual_by_torch_func():
    net = nn.Sequential(nn.Linear(2, 8), nn.GELU(), nn.Linear(8, 1)).double()

    def laplacian(x):
        return torch.func.vmap(lambda point: torch.func.hessian(net)(point)[0].trace())(x)

    assert suspect(laplacian, points(10_000, 2)) is None
