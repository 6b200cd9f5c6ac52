"""The proofs that spare a model its numerical checks, and the models that must not get them."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import ntkit
import oracle
import wild_zoo
import zoo
from ntkit.extract.graph import capture, ownership
from oracle import assert_close, points


@pytest.fixture
def checks(monkeypatch):
    """The names of the numerical checks that have been made."""
    made = set()

    def watch(owner, name, label):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a: (made.add(label), original(*a))[1])

    watch(capture, "Probe", "independence")
    watch(ownership, "pull_back", "ownership")
    watch(capture.Reference, "of", "reference")
    return made


def _resnet(m, x):
    h = m.norm(m.first((x.view(-1, 2, 4, 3) - 0.1) / 2)).relu_()
    branch = m.second(m.groups(h))
    branch += h
    return m.head(functional.adaptive_avg_pool2d(functional.max_pool2d(branch, 2), 1).flatten(1))


def resnet():
    layers = {"first": nn.Conv2d(2, 12, 3, padding=1), "second": nn.Conv2d(12, 12, 3, padding=1)}
    norms = {"norm": nn.BatchNorm2d(12), "groups": nn.GroupNorm(3, 12)}
    return wild_zoo.shaken(zoo.Net(_resnet, head=nn.Linear(12, 2), **layers, **norms)).eval()


def _encoder(m, x):
    h = m.words(x) + m.places(torch.arange(x.shape[1])[None])
    return m.head(m.layer(torch.cat([m.start.expand(len(x), -1, -1), h], 1))[:, 0])


def encoder():
    layer = nn.TransformerEncoderLayer(4, 2, 6, batch_first=True)
    tables = {"words": nn.Embedding(500, 4), "places": nn.Embedding(9, 4)}
    return zoo.Net(_encoder, layer=layer, start=(1, 1, 4), head=nn.Linear(4, 1), **tables).eval()


def words(n):
    return (250 * points(n, 4) + 250).long()


@pytest.mark.parametrize("n", [2, 4, 12])  # Other axes have these lengths too.
@pytest.mark.parametrize(("make", "inputs"), [(resnet, lambda n: points(n, 24)), (encoder, words)])
def test_usual_models_are_proven(make, inputs, n, checks):
    net, x = make(), inputs(n)
    assert_close(ntkit.ntk(net, x), oracle.kernel(net, x))
    assert "independence" not in checks and "ownership" not in checks
    assert not checks or make is encoder


def test_a_residual_needs_no_pass_to_find_its_samples(checks):
    net, x = wild_zoo.mlp(), points(7, 3)
    expected = oracle.kernel(
        residual := lambda x: zoo.laplacian(net, x), x, parameters=[*net.parameters()]
    )
    assert_close(ntkit.ntk(residual, x), expected)
    assert checks == {"independence"}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_nor_does_the_trace_of_a_hessian(checks):
    net, x = wild_zoo.mlp(), points(3, 3)

    def residual(x):
        return torch.vmap(torch.func.hessian(net))(x).diagonal(dim1=-2, dim2=-1).sum(-1)

    expected = oracle.kernel(residual, x, parameters=[*net.parameters()])
    assert_close(ntkit.ntk(residual, x), expected)
    assert checks == {"independence"}


@pytest.mark.parametrize(
    ("dropped", "made"), [(lambda h: h[:, 0], set()), (lambda h: h.mean(0), {"independence"})]
)
def test_a_dropped_view_keeps_the_proof_and_a_dropped_result_does_not(dropped, made, checks):
    net, x = zoo.two_layers(lambda m, x: (dropped(h := m.a(x).erf()), m.b(h))[1]), points(6, 3)
    assert_close(ntkit.ntk(net, x), oracle.kernel(net, x))
    assert checks == made


def _hidden(h):
    return h - 1e-10 * h.detach().mean(0)


def _hidden_in_place(h):
    return h.sub_(1e-10 * h.detach().mean(0))


def _through_an_alias(h):
    base = torch.zeros(h.shape, dtype=h.dtype)
    base.view(h.shape).add_(h.detach())
    return h + 1e-10 * base.mean(0)


def _without_grad(h):
    with torch.no_grad():
        mean = h.mean(0)
    return h + 1e-10 * mean


def _write_mean(to: torch.Tensor, h: torch.Tensor):
    to.copy_(h.detach().mean(0))


def _written_by_a_script(h, mean):
    torch.jit.script(_write_mean)(mean, h)
    return h + 1e-10 * mean


def _running_mean(h):
    mean, variance = h.new_zeros(8), h.new_ones(8)
    twice = h[:, :, None].expand(-1, -1, 2)
    torch.batch_norm(twice, None, None, mean, variance, True, 1e-10, 1e-5, False)
    return h - mean


_KEPT = torch.zeros(8, dtype=torch.float64)

# Each is too faint to show in a run on one sample, and is shaped to get past the rules.
FAINT = {
    "detached": _hidden,
    "data": lambda h: h + 1e-10 * h.data.sum(0),
    "number": lambda h: h + 1e-10 * h.sum().item(),
    "numpy": lambda h: h + 1e-10 * torch.from_numpy(h.detach().numpy().sum(0)),
    "no grad": _without_grad,
    "alias": _through_an_alias,
    "script": lambda h: torch.jit.script(_hidden)(h),
    "script in place": lambda h: (torch.jit.script(_hidden_in_place)(own := h * 1), own)[1],
    "script into a new tensor": lambda h: _written_by_a_script(h, h.new_zeros(8)),
    "script into an old tensor": lambda h: _written_by_a_script(h, _KEPT),
    "side effect": _running_mean,
    "transposed": lambda h: h + 1e-10 * h.T,
    "column as a row": lambda h: h + 1e-10 * h[:, 0],
    "first row": lambda h: h + 1e-10 * h[0],
    "reordered": lambda h: h + 1e-10 * h[[*range(len(h))][::-1]],
    "from the left": lambda h: h + 1e-10 * (torch.ones(len(h), len(h)).to(h) @ h),
    "reflected": lambda h: h + 1e-10 * h.__rmatmul__(torch.ones(len(h), len(h)).to(h)),
    "as a weight": lambda h: h + 1e-10 * functional.linear(torch.ones_like(h), h),
    "normalised": lambda h: h + 1e-10 * functional.layer_norm(h, h.shape),
    "pooled": lambda h: h + 1e-10 * functional.avg_pool2d(h[None], 3, 1, 1)[0],
    "shifted": lambda h: h + 1e-10 * functional.pad(h, (0, 0, 1, -1)),
    "attended": lambda h: h + 1e-10 * functional.scaled_dot_product_attention(h, h, h),
    "statistics": lambda h: h + 1e-10 * functional.batch_norm(h, None, None, training=True),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("place", ["input", "hidden"])
@pytest.mark.parametrize("name", FAINT)
def test_a_faint_interaction_is_not_proven_away(name, place):
    mix = FAINT[name]
    forward = (lambda m, x: m.a(mix(x))) if place == "input" else (lambda m, x: mix(m.a(x)))
    with pytest.raises(ntkit.NTKError, match="samples interact"):
        ntkit.ntk(zoo.Net(forward, a=nn.Linear(8, 8)), points(8, 8))


@pytest.mark.parametrize(
    "noise",
    [
        lambda draws: draws.random(),
        lambda draws: int(draws.integers(2, 10**6)),
        lambda draws: torch.tensor(draws.random()),
        lambda draws: torch.from_numpy(draws.random(5)),
        lambda draws: torch.rand(
            5, generator=torch.Generator().manual_seed(int(draws.integers(1e9)))
        ),
    ],
)
def test_noise_from_a_private_generator_behind_a_zero_gain(noise):
    draws, gain = np.random.default_rng(0), nn.Parameter(torch.zeros(5))
    net = zoo.two_layers(lambda m, x: m.b(m.a(x) * (m.g * noise(draws) + 1)), g=gain)
    with pytest.raises(ntkit.NTKError, match="forward pass is random"):
        ntkit.ntk(net, points(6, 3))


def _largest(x: torch.Tensor) -> float:
    return float(x.max())


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("row", range(5))
def test_a_range_that_a_script_reads_is_noticed_in_any_row(row):
    largest, x = torch.jit.script(_largest), points(5, 3)
    x[row, 0] = 2
    with pytest.raises(ntkit.NTKError, match="samples interact"):
        ntkit.ntk(zoo.two_layers(lambda m, x: m.b(m.a(x / largest(x)))), x)


@pytest.mark.parametrize("source", ["numpy", "randn", "dropout"])
def test_faint_noise_that_leaves_no_trace_in_a_generator(source):
    draws, array = np.random.default_rng(0), np.zeros(5)
    shared = torch.from_numpy(array)

    def forward(m, x):
        h, array[:] = m.a(x), draws.random(5)
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(int(draws.integers(1e9)))
            if source == "dropout":
                return h + 1e-10 * functional.dropout(h)
            return h + 1e-10 * (shared if source == "numpy" else torch.randn(5))

    with pytest.raises(ntkit.NTKError, match="forward pass is random"):
        ntkit.ntk(zoo.Net(forward, a=nn.Linear(3, 5)), points(12, 3))


@pytest.mark.parametrize("on_node", [False, True])
@pytest.mark.parametrize("layer", [functional.conv1d, lambda x, w: x.flatten(1) @ w.flatten(1).T])
def test_a_hook_from_before_the_call_counts(layer, on_node):
    weight, x = nn.Parameter(points(3, 2, 2)), points(4, 2, 2, seed=1)
    doubled = 2 * weight
    if on_node:
        doubled.grad_fn.register_prehook(lambda gradients: (3 * gradients[0],))
    else:
        doubled.register_hook(lambda gradient: 3 * gradient)

    def model(x):
        return layer(x, doubled).sin().flatten(1)

    assert_close(ntkit.ntk(model, x, params=[weight]), oracle.kernel(model, x, parameters=[weight]))


def test_a_graph_that_is_built_again_is_that_of_the_first_call():
    def forward(m, x):
        m.calls += 1
        h = m.a(x.view(-1, 4, 3)).sin().mean(1) @ (m.u @ m.v)
        return m.b(h * (1.0 if m.calls < 3 else 2.0))

    net, x = zoo.two_layers(forward, u=(5, 2), v=(2, 5), calls=0), points(6, 12)
    assert_close(ntkit.ntk(net, x), oracle.kernel(net, x))


def test_a_model_that_is_edited_between_calls_is_noticed(checks):
    net, x = resnet(), points(6, 24)
    ntkit.ntk(net, x)
    net.second = nn.Sequential(nn.Tanh(), nn.Conv2d(12, 12, 1)).double()
    wild_zoo.shaken(net)
    assert_close(ntkit.ntk(net, x), oracle.kernel(net, x))
    assert not checks
    net.norm.train()
    with pytest.raises(ntkit.NTKError, match="samples interact in 'norm'"):
        ntkit.ntk(net, x)
    net.norm.eval()
    net.second.append(nn.Dropout())
    with pytest.raises(ntkit.NTKError, match="forward pass is random"):
        ntkit.ntk(net, x)


def test_a_model_that_branches_differently_on_new_data_is_noticed():
    def forward(m, x):
        h = m.a(x).sin()
        return m.b(h - h.mean(0) if x.min() > 1 else h.tanh() if x.max() < -1 else h)

    net, x = zoo.two_layers(forward), points(9, 3)
    for own in (x, x - 3):
        assert_close(ntkit.ntk(net, own), oracle.kernel(net, own))
    with pytest.raises(ntkit.NTKError, match="samples interact"):
        ntkit.ntk(net, x + 3)


def test_a_model_that_cannot_take_one_sample_is_tested_instead(checks):
    net, x = zoo.two_layers(lambda m, x: m.b(m.a(x).sin().squeeze()[:, :])), points(6, 3)
    assert_close(ntkit.ntk(net, x), oracle.kernel(net, x))
    assert checks == {"independence"}


def test_a_rule_is_still_checked_after_the_graph_has_been_used_up(checks):
    def forward(m, x):
        return m.b(m.a(x.view(-1, 4, 3)).sin().mean(1) @ (m.u @ m.v))

    net, x = zoo.two_layers(forward, u=(5, 2), v=(2, 5)), points(6, 12)
    assert_close(ntkit.ntk(net, x), oracle.kernel(net, x))
    assert checks == {"reference"}


# Each takes a cube and two of its axes, which may be the samples'.
ON_AXES = [
    lambda h, i, j: h.transpose(i, j),
    lambda h, i, j: h.transpose(i, j).sin().transpose(i, j),
    lambda h, i, j: h.softmax(i),
    lambda h, i, j: h.cumsum(i),
    lambda h, i, j: h * h.sum(i, keepdim=True),
    lambda h, i, j: h * h.mean(i).unsqueeze(j),
    lambda h, i, j: h * h.var((i, j) if i != j else i, keepdim=True),
    lambda h, i, j: h + h.select(i, 1).unsqueeze(j),
    lambda h, i, j: torch.stack(h.unbind(i), j),
    lambda h, i, j: torch.cat(h.split(2, i)[::-1], i),
    lambda h, i, j: h.flatten(0, 1).softmax(i % 2).view(h.shape),
    lambda h, i, j: h.flatten(1, 2).softmax(i % 2).view(h.shape),
    lambda h, i, j: h * h.diagonal(0, i, j if (i - j) % 3 else i - 1).unsqueeze(j),
    lambda h, i, j: h @ h.transpose(i, j),
    lambda h, i, j: functional.layer_norm(h, h.shape[i:]),
    lambda h, i, j: functional.pad(h, [0, 0] * (2 - i) + [1, -1]),
    lambda h, i, j: torch.autograd.grad(h.select(i, 0).tanh().sum(), h, create_graph=True)[0] + h,
]


def _on_axes(seed):
    draw = random.Random(seed)
    steps = [(draw.choice(ON_AXES), *draw.choices(range(-1, 3), [0, 1, 2, 2], k=2)) for _ in "ab"]

    def forward(m, x):
        h = m.a(x.view(4, 4, 4))
        for step, i, j in steps:
            h = m.b(step(h, i, j)).tanh()
        return h.mean((1, 2))

    torch.manual_seed(seed)
    return zoo.Net(forward, a=nn.Linear(4, 4), b=nn.Linear(4, 4))


def test_every_axis_may_be_mistaken_for_the_samples(checks):
    proven = 0
    for seed in range(200):
        net, x = _on_axes(seed), points(4, 16, seed=seed)
        checks.clear()
        assert_close(ntkit.ntk(net, x, independent=False), oracle.kernel(net, x), 1e-10)
        proven += "ownership" not in checks
    assert 60 < proven < 160
