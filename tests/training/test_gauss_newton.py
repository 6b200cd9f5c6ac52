import copy
import io
import itertools
import math
import pickle
import warnings
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import least_squares
from torch import nn
from torch.nn.utils import parameters_to_vector

import ntkit
import oracle
from ntkit import GaussNewton, Inputs, studies
from ntkit.kernel.operator import state_of
from ntkit.solvers.cholesky import Cholesky
from ntkit.training import damped, search, units
from ntkit.training.least_squares import LeastSquares
from oracle import assert_close, points

DOUBLE = torch.float64
X = points(20, 2)
Y = (3 * X).sin().prod(1, keepdim=True)


def network(*widths, dtype=DOUBLE, seed=0):
    return ntkit.MLP(widths or (2, 16, 1), "sin", s=4.0, dtype=dtype, seed=seed)


def fit(net, x=X, y=Y):
    return [(lambda x, y: net(x) - y, Inputs(x, y))]


def flat(net):
    return parameters_to_vector(net.parameters()).detach()


def scalar(value, dtype=DOUBLE):
    return torch.tensor(value, dtype=dtype, requires_grad=True)


def losses(optimiser, blocks, steps, *weights, **options):
    return [float(optimiser.step(blocks, *weights, **options)) for _ in range(steps)]


def slope(u, x):
    return torch.autograd.grad(u.sum(), x, create_graph=True)[0]


@pytest.fixture
def systems(monkeypatch):
    """Lists the order of each matrix that is formed, or None for a matrix-free system."""
    made, direct, free = [], damped.Direct, damped.MatrixFree
    monkeypatch.setattr(damped, "Direct", lambda op, m: made.append(len(m)) or direct(op, m))
    monkeypatch.setattr(damped, "MatrixFree", lambda op: made.append(None) or free(op))
    return made


@settings(max_examples=15)
@given(st.integers(1, 12), st.integers(1, 9), st.integers(1, 3), st.floats(-6, 0))
def test_a_linear_problem_takes_the_damped_least_squares_step(n, features, outputs, exponent):
    layer = nn.Linear(features, outputs, dtype=DOUBLE)
    x, y, edge = points(n, features), points(n, outputs, seed=1), points(2, features, seed=2)
    functions = (lambda x: layer(x) - y), (lambda x: layer(x).sum(1) - 1)
    blocks, weights = list(zip(functions, (x, edge), strict=True)), (0.5, 3)
    pairs = list(zip(blocks, weights, strict=True))
    J = torch.cat([w * oracle.jacobian(*b, [*layer.parameters()]).flatten(0, 1) for b, w in pairs])
    r = torch.cat([w * f(at).detach().flatten() for (f, at), w in pairs])
    columns, start = J.split([features * outputs, outputs], 1), flat(layer)
    shares = [own.square().sum() / J.square().sum() for own in columns]
    metric = torch.cat(
        [(s + 1e-8).sqrt().expand(c.shape[1]) for s, c in zip(shares, columns, strict=True)]
    )
    ridge = 10**exponent * (J.square() / metric).sum()

    loss = GaussNewton(layer.parameters(), damping=10**exponent).step(blocks, weights)
    expected = -torch.linalg.solve(J.T @ J + ridge * metric.diag(), J.T @ r)
    assert_close(loss, r @ r)
    assert_close(flat(layer) - start, expected, 1e-8)


@pytest.mark.parametrize(("width", "order"), [(16, 20), (3, 13)])
def test_it_forms_the_smaller_matrix_once_however_many_dampings_it_tries(
    width, order, systems, monkeypatch
):
    shifts, factorise = [], Cholesky.factorise

    def counted(self, shift, report):
        shifts.append(shift)
        return factorise(self, shift, report)

    monkeypatch.setattr(Cholesky, "factorise", counted)
    net = ntkit.MLP([2, width, 1], "tanh", dtype=DOUBLE)
    GaussNewton(net.parameters()).step(fit(net, y=10 * Y))
    assert systems == [order] and len(set(shifts)) > 1


@pytest.mark.parametrize("order", [101, None])
def test_it_finds_scipys_minimum_where_the_residuals_stay_large(order, systems, monkeypatch):
    if order is None:
        monkeypatch.setattr(damped, "_ROOM", math.inf)
    t, basis = points(120, 1), 30 * points(1, 100, seed=1)
    y = (1.5 * t).exp() + points(120, 1, seed=2)
    rate, mix = scalar(0.0), torch.zeros(100, 1, dtype=DOUBLE, requires_grad=True)

    def model(rate, mix, t):
        return (rate * t).exp() + (t * basis).cos() @ mix

    def joined(values):
        rate, mix = torch.tensor(values[0]), torch.tensor(values[1:, None])
        return torch.cat([model(rate, mix, t) - y, 2 * mix]).flatten().numpy()

    blocks = [
        (lambda t, y: model(rate, mix, t) - y, Inputs(t, y)),
        (lambda i: mix[i], torch.arange(100)),
    ]
    last = losses(GaussNewton([rate, mix]), blocks, 7, [1, 2])[-1]
    best = least_squares(joined, np.zeros(101), ftol=1e-14, xtol=1e-14)
    assert last == pytest.approx(2 * best.cost, rel=1e-8)
    assert rate.item() == pytest.approx(best.x[0], rel=1e-3)
    assert set(systems) == {order}


def test_chunks_and_no_matrix_give_the_same_step(systems, monkeypatch):
    monkeypatch.setattr(search, "_MOST_CORRECTIONS", 0)
    whole, chunked, x = network(2, 24, 24, 1), network(2, 24, 24, 1), points(300, 2)
    y, start = (3 * x).sin().prod(1, keepdim=True), flat(whole)
    GaussNewton(whole.parameters(), damping=1e-2).step(fit(whole, x, y), [3])
    with ntkit.memory_budget(4e5):
        assert len(state_of(ntkit.Kernel(*fit(chunked, x, y)[0])).gram.left.ranges) > 1
        GaussNewton(chunked.parameters(), damping=1e-2).step(fit(chunked, x, y), [3])
    assert systems == [300, None]
    assert_close(flat(chunked) - start, flat(whole) - start, 1e-2)


class Mixed(nn.Module):
    """Has every form of part."""

    def __init__(self):
        super().__init__()
        self.first, self.shared, self.table = (
            nn.Linear(2, 40),
            nn.Linear(40, 40),
            nn.Embedding(2, 40),
        )
        self.normed = nn.utils.parametrizations.weight_norm(nn.Linear(40, 40))
        self.conv = nn.Conv1d(4, 2, 9)

    def forward(self, x):
        h = (self.first(x) + self.table((x[:, 0] > 0).long())).tanh()
        h = self.normed(self.shared(self.shared(h).tanh()).tanh())
        return self.conv(h.view(-1, 4, 10)).flatten(1)


@pytest.mark.parametrize("model", [lambda: Mixed().double(), network])
def test_units_scale_the_columns_of_any_jacobian(model):
    net, x = model(), X[:4]
    named, kernel = dict(net.named_parameters()), ntkit.Kernel(net, x)
    J = oracle.jacobian(net, x, [*named.values()]).flatten(0, 1)
    columns = dict(zip(named, J.split([p.numel() for p in named.values()], 1), strict=True))
    squares = {name: float(own.square().sum()) for name, own in columns.items()}
    assert units.column_squares(kernel) == pytest.approx(squares, rel=1e-12)
    scales = {name: 0.7 + i for i, name in enumerate(named)}
    J = torch.cat([scales[name] * own for name, own in columns.items()], 1)
    assert_close((scaled := units.rescaled(kernel, scales)).dense(), J @ J.T)

    def terms(gram):
        return len(gram.terms(gram.left, gram.left).fused)

    if model is network:  # A weight and its bias still share a term.
        assert terms(state_of(scaled).gram) == terms(state_of(kernel).gram)


def test_a_sensitive_layer_does_not_freeze_the_others():
    """One damping for all in their own units leaves two thirds of these labels."""
    net = ntkit.MLP([8, 16, 16, 1], dtype=DOUBLE)
    x, y = torch.randn(216, 8).double(), torch.randn(216, 1).double()
    optimiser = GaussNewton(net.parameters())
    assert any(optimiser.step(fit(net, x, y)) < 1e-12 for _ in range(50))


def decay(size, time, offset, scale=1e-9):
    t = ntkit.grid(20, dtype=DOUBLE) + 1
    data = Inputs(scale * t, 3e6 * (-t).exp() + 5)
    return [(lambda t, y: size() * (-t / time()).exp() + offset() - y, data)]


@pytest.mark.parametrize("scale", [1e-15, 1e-9, 1e12])
def test_parameters_may_be_in_physical_units(scale):
    size, time, offset = scalar(1e6), scalar(2 * scale), scalar(0.0)
    blocks = decay(lambda: size, lambda: time, lambda: offset, scale)
    losses(GaussNewton([size, time, offset]), blocks, 25)
    assert [size.item(), time.item() / scale, offset.item()] == pytest.approx([3e6, 1, 5])


def test_a_modulus_in_pascals_may_join_a_network():
    net, modulus, t = network(1, 6, 1), scalar(1e11), ntkit.grid(30, dtype=DOUBLE)
    blocks = [(lambda t: modulus / 1e11 * slope(net(t), t) - 1, t), *fit(net, t, t / 2)]
    losses(GaussNewton([modulus, *net.parameters()]), blocks, 15)
    assert modulus.item() == pytest.approx(2e11, rel=1e-4)


def test_it_warns_if_one_tensors_entries_differ_too_much_in_scale():
    both = scalar([1e6, 2e-9])
    with pytest.warns(UserWarning, match=r"no minimum.*entries of params\[0\]"):
        losses(GaussNewton([both]), decay(lambda: both[0], lambda: both[1], lambda: 5), 10)


def test_a_gradient_that_is_only_rounding_moves_nothing():
    net = nn.Sequential(nn.Linear(2, 12), nn.BatchNorm1d(12), nn.Tanh(), nn.Linear(12, 1)).double()
    bias = net[0].bias.detach().clone()
    losses(GaussNewton(net.parameters()), fit(net, X[:8], Y[:8]), 4, independent=False)
    assert_close(net[0].bias.detach(), bias, 1e-3)


@pytest.mark.parametrize("seed", range(3))
def test_the_loss_never_rises_and_reaches_rounding(seed):
    net = network(seed=seed)
    found = losses(GaussNewton(net.parameters()), fit(net), 14)
    assert found == sorted(found, reverse=True) and found[-1] < 1e-26
    assert all(parameter.grad is None for parameter in net.parameters())


def test_the_scale_of_the_residuals_does_not_matter():
    nets = [network() for _ in range(3)]
    for net, weight in zip(nets, (1, 2.0**-100, 2.0**100), strict=True):
        losses(GaussNewton(net.parameters()), fit(net), 2, [weight])
    assert torch.equal(flat(nets[0]), flat(nets[1])) and torch.equal(flat(nets[0]), flat(nets[2]))


def test_corrections_follow_a_curved_valley_in_fewer_steps(monkeypatch):
    def steps_taken():
        a, b = scalar(-1.2), scalar(1.0)
        blocks = [(lambda x: x * torch.stack([100 * (b - a**2), 1 - a]), torch.ones(1, 1))]
        optimiser = GaussNewton([a, b])
        return next(n for n in range(300) if optimiser.step(blocks) < 1e-20)

    corrected = steps_taken()
    monkeypatch.setattr(search, "_MOST_CORRECTIONS", 0)
    assert 3 * corrected < steps_taken()


@pytest.mark.parametrize("mode", [nullcontext, torch.no_grad, torch.inference_mode])
def test_it_finds_an_equations_unknown_coefficient(mode):
    """The function differentiates by an x that it has not marked."""
    net, rate, t = network(1, 10, 1), scalar(0.0), ntkit.grid(16, dtype=DOUBLE)
    equation = (lambda t: slope(net(t), t) - rate * net(t)), t
    optimiser = GaussNewton([{"params": net.parameters()}, {"params": rate, "label": "physics"}])
    with mode():
        losses(optimiser, [equation, *fit(net, t[::5], (-0.7 * t[::5]).exp())], 10)
    assert rate.item() == pytest.approx(-0.7, abs=1e-4) and not t.requires_grad


def test_only_its_own_trainable_parameters_move():
    net, spare = network(2, 16, 16, 1), nn.Parameter(torch.ones(3, dtype=DOUBLE))
    first, frozen, last = net.layers
    frozen.requires_grad_(False)
    optimiser = GaussNewton([spare, *frozen.parameters(), *last.parameters()])

    def moved():
        before = copy.deepcopy(net)
        optimiser.step(fit(net))
        pairs = zip(net.layers, before.layers, strict=True)
        return [not torch.equal(flat(now), flat(then)) for now, then in pairs]

    assert moved() == [False, False, True]
    optimiser.add_param_group({"params": first.parameters()})
    assert moved() == [True, False, True] and spare.tolist() == [1, 1, 1]


def test_blocks_may_share_no_parameter_be_empty_or_have_no_weight():
    one, other = network(), network(seed=1)
    blocks = [*fit(one), *fit(other, X[:5], -Y[:5]), *fit(one, X[:0], Y[:0]), *fit(one, X, Y / 0)]
    optimiser = GaussNewton([*one.parameters(), *other.parameters()])
    assert losses(optimiser, blocks, 14, torch.tensor([1, 2, 3, 0]))[-1] < 1e-20
    assert_close(other(X[:5]).detach(), -Y[:5], 1e-9)
    assert optimiser.step(blocks, [0] * 4) == 0


@pytest.mark.parametrize("closes", [False, True])
def test_a_block_that_no_parameter_affects_adds_a_constant(closes):
    net, rate = network(), scalar(1.0)
    constant = ((lambda x: net(x) - Y), X) if closes else fit(net)[0]
    with pytest.warns(UserWarning, match=r"blocks\[0\] depends on none"):
        loss = GaussNewton([rate]).step([constant, (lambda x: (rate - 2) * x, X)], [3, 1])
    assert_close(loss, 9 * (net(X).detach() - Y).square().sum() + X.square().sum())
    assert rate.item() == pytest.approx(2)


def test_complex_and_transposed_parameters():
    z = torch.zeros(2, dtype=torch.complex128, requires_grad=True)
    w = torch.zeros(3, 2, dtype=DOUBLE).T.requires_grad_()
    true_z, true_w = torch.tensor([1 + 2j, -3j], dtype=z.dtype), points(2, 3)
    blocks = [
        (lambda x: torch.view_as_real(x * (z - true_z)), X),
        (lambda x: x @ (w - true_w), X),
    ]
    GaussNewton([z, w]).step(blocks)
    assert torch.allclose(z, true_z) and torch.allclose(w, true_w)


@pytest.mark.parametrize("form", ["closure", "numpy", "float32", "dict", "siren", "flat"])
def test_every_form_of_input_gives_the_same_step(form):
    x, y = X.float().double(), Y.float().double()
    net, twin = network(), network()
    block = {
        "closure": (lambda x: net(x) - y, x),
        "numpy": fit(net, x.numpy(), y.numpy())[0],
        "float32": fit(net, x.float(), y.float())[0],
        "dict": (lambda batch: net(batch["x"]) - batch["y"], {"x": x, "y": y}),
        "siren": fit(net, x[None], y[None])[0],
        "flat": (lambda x, y: net(x)[:, 0] - y, Inputs(x, y[:, 0])),
    }[form]
    GaussNewton(net.parameters(), damping=1e-3).step([block])
    GaussNewton(twin.parameters(), damping=1e-3).step(fit(twin, x, y))
    assert_close(flat(net), flat(twin), 1e-10)


def test_a_module_is_a_residual_function():
    net = network()
    assert losses(GaussNewton(net.parameters()), [(net, X)], 6)[-1] < 1e-20


def test_a_closure_over_targets_that_must_be_split_is_shown_inputs():
    net, x = network(2, 24, 24, 1), points(300, 2)
    y = x[:, :1].clone()
    with ntkit.memory_budget(4e5), pytest.raises(ValueError, match=r"blocks\[0\].*Inputs\(x, y\)"):
        GaussNewton(net.parameters()).step([(lambda x: net(x) - y, x)])
    with pytest.raises(ValueError, match="takes 2 features") as caught:
        GaussNewton(net.parameters()).step([(lambda x: net(x) - y, y)])
    assert "Inputs" not in str(caught.value)


def test_rows_may_interact_and_buffers_are_left_alone():
    net = nn.Sequential(nn.Linear(2, 12), nn.BatchNorm1d(12), nn.Tanh(), nn.Linear(12, 1)).double()
    optimiser, blocks = GaussNewton(net.parameters()), fit(net, X[:8], Y[:8])
    with pytest.raises(ValueError, match=r"samples interact.*independent=False to step"):
        optimiser.step(blocks)
    assert losses(optimiser, blocks, 10, independent=False)[-1] < 1e-20
    assert net[1].num_batches_tracked == 0 and not net[1].running_mean.any()


class Restless(nn.Module):
    """Changes itself in every way that a call can, and its output shows that."""

    def __init__(self):
        super().__init__()
        self.net, self.calls, self.seen = network(), 0, []
        self.table = nn.Embedding(1, 2, max_norm=0.01, dtype=DOUBLE).requires_grad_(False)
        self.register_buffer("replaced", torch.zeros((), dtype=DOUBLE))
        self.register_buffer("overwritten", torch.zeros((), dtype=DOUBLE))

    def forward(self, x):
        self.calls, self.replaced = self.calls + 1, self.replaced + 1
        self.seen.append(self.overwritten.add_(1))
        shift = self.table(torch.zeros(len(x), dtype=torch.int64))
        return self.net(x + shift) * self.calls * self.replaced * self.overwritten


def test_every_call_starts_from_the_models_own_state_and_leaves_it():
    net = Restless()
    blocks, table = [*fit(net, X[:9], Y[:9]), *fit(net, X[9:], Y[9:])], net.table.weight.clone()
    found = losses(GaussNewton(net.parameters()), blocks, 12, independent=False)
    assert found == sorted(found, reverse=True) and found[-1] < 1e-20
    assert not (net.calls or net.seen or net.replaced or net.overwritten)
    assert torch.equal(net.table.weight, table)
    assert_close(net(X).detach(), Y, 1e-9)


@pytest.mark.filterwarnings("ignore:Using backward")
def test_a_function_that_calls_backward_writes_no_grad():
    net = network()

    def residual(x):
        net(x.requires_grad_()).sum().backward(create_graph=True)
        return x.grad - 1

    assert losses(GaussNewton(net.parameters()), [(residual, X[:4])], 10)[-1] < 1e-20
    assert all(parameter.grad is None for parameter in net.parameters())


class Times(torch.autograd.Function):
    @staticmethod
    def forward(ctx, w, x):
        ctx.save_for_backward(x)
        return w * x

    @staticmethod
    def backward(ctx, gradient):
        return (gradient * ctx.saved_tensors[0]).sum(), None


@pytest.mark.parametrize("use", [torch.mul, Times.apply, lambda w, x: torch.stack([w]) * x])
def test_a_value_computed_outside_the_function_is_refused(use):
    logarithm = scalar(0.0)
    rate, optimiser = logarithm.exp(), GaussNewton([logarithm])
    with pytest.raises(ValueError, match=r"blocks\[0\].*computed from params\[0\] outside"):
        optimiser.step([(lambda x: use(rate, x) - 2 * x, X)])
    assert logarithm.item() == 0


def test_views_custom_functions_and_detached_values_are_not_refused():
    pair, w = scalar([0.0, 0.0]), scalar(0.0)
    view, data = pair[1], w + 2
    blocks = [(lambda x: Times.apply(w, x) - data.detach() * x, X), (lambda x: (view - 3) * x, X)]
    GaussNewton([pair, w]).step(blocks)
    assert [*pair.tolist(), w.item()] == pytest.approx([0, 3, 2])


def test_an_x_that_shares_a_parameters_memory_does_not_move_with_it():
    w, at = scalar([1.0, 2.0]), torch.arange(2)
    blocks = [(lambda i, start: w[i] - 2 * start, Inputs(at, w.detach()))]
    GaussNewton([w]).step(blocks)
    assert w.tolist() == pytest.approx([2, 4])


@pytest.mark.parametrize("residual", [lambda w, x: (w - 1) * x, lambda w, x: 0 * w + x])
def test_a_zero_residual_or_a_zero_jacobian_changes_nothing(residual):
    w = scalar(1.0)
    optimiser = GaussNewton([w])
    loss = optimiser.step([(lambda x: residual(w, x), X)])
    assert loss == residual(1, X).square().sum() and w.item() == 1 and not optimiser.state


def test_one_point_with_two_targets_gets_their_mean():
    net, x = network(), X[:6].repeat(2, 1)
    losses(GaussNewton(net.parameters()), fit(net, x, torch.cat([Y[:6] + 1, Y[:6] - 1])), 12)
    assert_close(net(X[:6]).detach(), Y[:6], 1e-6)


@pytest.mark.parametrize("root", [torch.sqrt, torch.linalg.cholesky])
def test_a_trial_outside_the_domain_is_retried(root):
    w = scalar([[100.0]])
    losses(GaussNewton([w]), [(lambda x: x * root(w).log(), X)], 10)
    assert w.item() == pytest.approx(1)


@pytest.mark.filterwarnings("ignore:.*float32")
def test_no_parameter_overflows_even_if_that_lowers_the_loss():
    w = scalar(1.0, torch.float32)
    GaussNewton([w]).step([(lambda x: x * ((1e-36 * w).tanh() - 1e4), X.float())])
    assert 1e30 < w.item() < math.inf


@pytest.mark.parametrize("dtype", [torch.float32, DOUBLE])
def test_a_state_dict_resumes_exactly(dtype):
    net, blocks = network(2, 4, 1, dtype=dtype), lambda net: fit(net, X.to(dtype), Y.to(dtype))
    optimiser, file = GaussNewton(net.parameters()), io.BytesIO()
    losses(optimiser, blocks(net), 2)
    kept, weights = optimiser.state_dict(), copy.deepcopy(net.state_dict())
    pickled = pickle.dumps((net, optimiser))
    expected = losses(optimiser, blocks(net), 2)
    torch.save(kept, file)  # Later steps must not have changed it.

    def resumed(state):
        twin = network(2, 4, 1, dtype=dtype, seed=5)
        twin.load_state_dict(weights)
        (again := GaussNewton(twin.parameters())).load_state_dict(state)
        return twin, again

    stored = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    for twin, again in (resumed(stored), pickle.loads(pickled)):
        assert losses(again, blocks(twin), 2) == expected and torch.equal(flat(twin), flat(net))
        assert again.state_dict() == optimiser.state_dict()
    twin, afresh = resumed(stored | {"state": {}})
    assert losses(afresh, blocks(twin), 2) != expected


@pytest.mark.parametrize("stop", [KeyboardInterrupt, RuntimeError])
@pytest.mark.parametrize("where", ["function", "progress", "move", "restore"])
def test_a_step_that_is_stopped_anywhere_leaves_no_trace(where, stop, monkeypatch):
    net, countdown = network(2, 4, 1), [math.inf]

    def tick(here):
        countdown[0] -= here == where
        if countdown[0] < 0 and here == where and (where == "function" or countdown[0] == -1):
            raise stop

    def half_done(name, method):
        def call(self, *arguments):
            try:
                tick(name)
            except stop:
                self.parameters[0].data += 1
                raise
            method(self, *arguments)

        return call

    for name in ("move", "restore"):
        monkeypatch.setattr(LeastSquares, name, half_done(name, getattr(LeastSquares, name)))
    blocks = [(lambda x, y: tick("function") or net(x) - y, Inputs(X, Y))]
    optimiser = GaussNewton(net.parameters(), damping=0.01)
    optimiser.step(blocks)
    start, state = flat(net), copy.deepcopy(optimiser.state_dict())
    for calls in itertools.count():
        countdown[0] = calls
        try:
            optimiser.step(blocks, progress=lambda done: tick("progress"))
        except (stop, ntkit.NTKError):
            assert torch.equal(flat(net), start) and optimiser.state_dict() == state
        else:
            break
    assert calls > 1 and countdown[0] >= 0 and not torch.equal(flat(net), start)


@pytest.mark.parametrize("where", ["x", "y", "parameter", "gradient"])
def test_a_nan_is_named_and_changes_nothing(where):
    net, x, y = network(), X.clone(), Y.clone()
    poisoned = {"x": x, "y": y, "parameter": net.layers[0].weight.data, "gradient": X.clone()}
    poisoned[where][3] = math.nan

    def residual(x):
        return (0 * net(x)).sqrt() if where == "gradient" else net(x) - y

    optimiser, start = GaussNewton(net.parameters()), flat(net)
    with pytest.raises(ValueError, match=r"GaussNewton: .*blocks\[0\].*(NaN|finite)"):
        optimiser.step([(residual, x)])
    assert torch.equal(flat(net).nan_to_num(), start.nan_to_num()) and not optimiser.state


def test_it_warns_when_float32_is_the_limit_and_not_before():
    net = network(dtype=torch.float32)
    optimiser, blocks = GaussNewton(net.parameters()), fit(net, X.float(), Y.float())
    with pytest.warns(UserWarning, match="float32's rounding") as caught:
        while not caught:
            loss = optimiser.step(blocks)
            assert optimiser.state[net.layers[0].weight]["step"] < 20
    assert loss < 1e-9 and caught[0].filename == __file__


def test_it_warns_when_float32_slows_a_pinn_to_a_crawl():
    net, t = nn.Sequential(nn.Linear(1, 12), nn.Tanh(), nn.Linear(12, 1)), ntkit.grid(80)
    blocks = [(lambda t: slope(slope(net(t), t), t) + (3 * t).sin(), t), (net, t[[0, -1]])]
    optimiser = GaussNewton(net.parameters())
    with pytest.raises(UserWarning, match="float32's rounding"):
        losses(optimiser, blocks, 60)
    assert blocks[0][0](t.requires_grad_()).abs().max() < 1e-4


def test_a_true_minimum_in_float32_gives_no_warning():
    layer = nn.Linear(2, 1)
    losses(GaussNewton(layer.parameters()), fit(layer, X.float(), Y.float()), 5)
    expected = torch.linalg.lstsq(nn.functional.pad(X, (0, 1), value=1), Y).solution
    assert_close(flat(layer), expected[:, 0], 1e-5)


def test_a_float32_coefficient_may_join_a_float64_network():
    net, shift = network(), scalar(0.0, torch.float32)
    blocks = [(lambda x, y: net(x) + shift - y, Inputs(X, Y))]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*float32's rounding")
        assert losses(GaussNewton([*net.parameters(), shift]), blocks, 12)[-1] < 1e-12
    assert shift.dtype == torch.float32 and shift != 0


def test_gradients_that_mislead_give_a_warning_and_no_change():
    w = scalar(1.0)
    optimiser = GaussNewton([w])
    with pytest.warns(UserWarning, match="no step lowers the loss"):
        optimiser.step([(lambda x: x * (2 * w.detach() - w), X)])
    assert w.item() == 1 and not optimiser.state


def test_likely_mistakes_give_warnings():
    net = network()
    with pytest.warns(UserWarning, match="broadcast"):
        GaussNewton(net.parameters()).step([(lambda x: net(x) - Y[:, 0], X)])
    with pytest.warns(UserWarning, match="taken as data"):
        GaussNewton(net.parameters()).step([(net, X + net(X))])


def test_parameters_may_share_a_storage_but_no_entry():
    whole = torch.zeros(2, 2, dtype=DOUBLE)
    a, b, row = map(nn.Parameter, (whole[:, 0], whole[:, 1], whole[1]))
    GaussNewton([a, b]).step([(lambda x: torch.stack([x @ (a - 1), x @ (b - 2)], 1), X)])
    assert_close(whole, torch.tensor([[1, 2], [1, 2]], dtype=DOUBLE), 1e-9)
    with pytest.raises(ValueError, match=r"params\[0\] and params\[1\] share memory"):
        GaussNewton([b, row]).step([(lambda x: x @ (b + row), X)])


def test_a_state_that_is_not_its_own_is_refused():
    net = network()
    optimiser = GaussNewton(net.parameters())
    for state in (torch.optim.Adam(net.parameters()).state_dict(), net.state_dict()):
        with pytest.raises(ValueError, match="not the state_dict of a GaussNewton"):
            optimiser.load_state_dict(state)
    for damping in (0, math.nan):  # Neither could ever grow.
        optimiser.param_groups[0]["damping"] = damping
        with pytest.raises(ValueError, match="damping must be finite and positive"):
            optimiser.step(fit(net))


def test_progress_rises_to_one():
    net, heard = network(), []
    GaussNewton(net.parameters()).step(fit(net), progress=heard.append)
    assert heard == sorted(heard) and len(set(heard)) > 3 and heard[-1] == 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda net, step: step(), "list of .residual_function, x."),
        (lambda net, step: step(lambda: 0), "not a closure"),
        (lambda net, step: step([]), "is empty"),
        (lambda net, step: step((net, X)), r"blocks\[0\] must be a pair"),
        (lambda net, step: step([(net, X), (net, X, Y)]), r"blocks\[1\] must be a pair"),
        (lambda net, step: step([(net, X)], [1, 2]), "2 weights for 1 block"),
        (lambda net, step: step([(net, X)], 2.0), "must be a list"),
        (lambda net, step: step([(net, X)], [math.nan]), "one finite number"),
        (lambda net, step: step([(net, X)], [1e-170]), "too small for float64"),
        (lambda net, step: step([(net, X)], [Y]), "weight each point"),
        (lambda net, step: step([(lambda x: net(x) + 1e200, X)]), "overflows"),
        (lambda net, step: step([(lambda x: net(x).square().mean(), X)]), "one row per sample"),
        (lambda net, step: step([(lambda x: net(x).float(), X)]), r"convert it.* names\)\.$"),
        (lambda net, step: step([(network(), X)]), "depend on none of its parameters"),
        (lambda net, step: step([(net, X)], progress="yes"), "progress must be"),
        (lambda net, step: net.requires_grad_(False) and step([(net, X)]), "requires_grad"),
        (lambda net, step: net.half() and step([(net, X)]), r"params\[0\] is float16"),
        (lambda net, step: GaussNewton(net.parameters(), damping=0), "positive"),
        (lambda net, step: GaussNewton(net.parameters(), damping=2), "at most 1"),
        (lambda net, step: GaussNewton([{"params": net.parameters(), "lr": 1}]), "its own lr"),
    ],
)
def test_bad_input_is_explained(call, message):
    net = network()
    with pytest.raises(ntkit.NTKError, match=f"^GaussNewton: .*{message}"):
        call(net, GaussNewton(net.parameters()).step)


def test_the_memorization_study_trains_both_ways_from_one_start():
    options = {"samples": [12], "widths": [16], "activations": "sin", "seeds": 1, "cache": {}}
    (start,) = studies.memorization(steps=0, newton_steps=0, **options).runs
    assert start["newton_loss"] == start["trained_loss"]
    (short,) = studies.memorization(steps=5, newton_steps=1, **options).runs
    study = studies.memorization(steps=5, **options)  # Only Gauss-Newton is run again.
    assert study.runs == studies.memorization(steps=5, **options | {"cache": None}).runs
    assert study.runs[0]["newton_residual"] < 1e-10 < short["newton_residual"]
    assert study.summary["memorised"]["sin"] == {"constructed": 12, "trained": None, "newton": 12}
