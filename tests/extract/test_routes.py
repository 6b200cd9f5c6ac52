"""Both routes to factors, against row-by-row autograd."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import ntkit
import oracle
import zoo
from ntkit.extract import extractor
from ntkit.extract.graph import capture as capture_route
from oracle import assert_close, points
from products import terms_of

MODELS = {**zoo.CHAINS, **zoo.OTHERS}


def forbid(monkeypatch, module, name):
    monkeypatch.setattr(module, name, lambda *_: pytest.fail(f"{name} was called"))


# 3 and 5 are also the models' widths, where an axis could be mistaken for the samples'.
@pytest.mark.parametrize("n", [1, 2, 3, 5, 70])
@pytest.mark.parametrize("name", MODELS)
def test_models_match_autograd(name, n, route):
    model, x = MODELS[name](), points(n, 3)
    assert_close(ntkit.ntk(route(model), x, outputs="full"), oracle.full_kernel(model, x))


@pytest.mark.parametrize("name", MODELS)
def test_they_are_all_fused(name):
    assert "explicit" not in ntkit.Kernel(MODELS[name](), points(7, 3)).coverage.values()


@pytest.mark.parametrize("name", MODELS)
def test_the_numerical_check_agrees_wherever_the_graph_is_taken_as_proof(name, monkeypatch):
    model, x = MODELS[name](), points(5, 3)
    expected = ntkit.ntk(lambda x: model(x), x)
    layouts = capture_route.find_layouts

    def always_checked(run):
        run.graph.steps = {}
        return layouts(run)

    monkeypatch.setattr(capture_route, "find_layouts", always_checked)
    assert torch.equal(ntkit.ntk(lambda x: model(x), x), expected)


@pytest.mark.parametrize("name", [*zoo.CHAINS, "cos", "sin", "relu", "tanh", "gaussian", "sinc"])
def test_chains_are_swept(name, monkeypatch):
    forbid(monkeypatch, extractor, "capture")
    model = zoo.CHAINS[name]() if name in zoo.CHAINS else ntkit.MLP([3, 4, 1], name)
    assert ntkit.ntk(model, points(2, 3)).abs().sum() > 0


@pytest.mark.parametrize("name", ["sine", "library siren", "nerf"])
def test_a_bias_costs_no_term_of_its_own(name):
    model = MODELS[name]()
    kernel = ntkit.Kernel(lambda x: model(x), points(4, 3))
    assert {term.offset for term in terms_of(kernel)} == {1}


class Doubled(ntkit.MLP):
    def forward(self, x):
        return super().forward(2 * x)


CHANGES = {
    "subclass": lambda net: setattr(net, "__class__", Doubled),
    "forward": lambda net: setattr(net, "forward", lambda x: net.layers[0](x).sin()),
    "hook": lambda net: net.layers[1].register_forward_hook(lambda m, x, z: z + x[0]),
    "pre-hook": lambda net: net.register_forward_pre_hook(lambda m, x: x[0] * 3),
    "backward hook": lambda net: net.layers[1].register_full_backward_hook(
        lambda m, g, _: (2 * g[0],)
    ),
    "tied weight": lambda net: setattr(net.layers[2], "weight", net.layers[1].weight),
    "shared layer": lambda net: net.layers.insert(1, net.layers[1]),
    "new s": lambda net: setattr(net, "s", 0.5),
    "learnable s": lambda net: setattr(net, "s", nn.Parameter(torch.tensor(2.0).double())),
    "new activation": lambda net: setattr(net, "activation", "tanh"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_modified_mlp_is_taken_as_it_is(change):
    net, x = ntkit.MLP([2, 4, 4, 4, 1], s=2, dtype=torch.float64), points(6, 2)
    before = ntkit.ntk(net, x)
    CHANGES[change](net)
    after = ntkit.ntk(net, x)
    assert_close(after, oracle.kernel(net, x))
    assert not torch.equal(after, before)


def test_hooks_only_ever_see_real_data():
    net, seen = ntkit.MLP([2, 4, 1]), []
    net.layers[0].register_forward_hook(lambda m, x, z: seen.append((type(z), z.shape)))
    ntkit.ntk(net, points(6, 2))
    assert set(seen) == {(torch.Tensor, (6, 4))}


def test_a_very_deep_graph():
    w = nn.Parameter(torch.ones(1, 1))

    def deep(x):
        y = x @ w
        for _ in range(3000):
            y = y + 1
        return y

    assert ntkit.ntk(deep, torch.tensor([[1.0], [2.0]])).tolist() == [[1, 2], [2, 4]]


def test_params_selects_a_subset(route):
    net, x = zoo.CHAINS["sine"](), points(5, 3)
    chosen = [net.a.bias, net.b.weight]
    expected = oracle.kernel(net, x, parameters=chosen)
    for params in (chosen, iter(chosen), {"p": chosen[0], "q": chosen[1]}, chosen * 2):
        assert_close(ntkit.ntk(route(net), x, x.clone(), params=params), expected)


def test_a_plain_trainable_tensor_is_left_out_with_a_warning():
    layer, x, w = nn.Linear(3, 2).double(), points(5, 3), points(2, 2).requires_grad_()

    def model(x):
        return layer(x) @ w

    own = list(layer.parameters())
    with pytest.warns(UserWarning, match=r"shapes \(2, 2\).*params=") as caught:
        assert_close(ntkit.ntk(model, x), oracle.kernel(model, x, parameters=own))
    assert caught[0].filename == __file__
    assert_close(
        ntkit.ntk(model, x, params=[*own, w]), oracle.kernel(model, x, parameters=[*own, w])
    )


def test_a_function_may_close_over_data_with_a_row_per_sample():
    net, x, weights = zoo.CHAINS["sine"](), points(9, 3), points(9, 1)
    expected = oracle.kernel(lambda x: net(x) * weights, x, parameters=list(net.parameters()))
    assert_close(ntkit.ntk(lambda x: net(x) * weights, x), expected)


def test_integer_inputs_can_be_indices():
    net = nn.Sequential(nn.Embedding(9, 3).requires_grad_(False), nn.Linear(3, 2)).double()
    x = torch.tensor([8, 0, 3, 3])
    assert_close(ntkit.ntk(net, x), oracle.kernel(net, x))


def test_two_rows_swapped_among_thousands_are_noticed():
    order = torch.arange(5000)
    order[[3, 4099]] = order[[4099, 3]]  # Equal in their first two base-64 digits.
    net, x = zoo.two_layers(lambda m, x: m.a(x[order])[order]), points(5000, 3)
    assert_close(ntkit.Kernel(net, x).rows([15, 20]), ntkit.Kernel(net.a, x).rows([15, 20]))


def test_reentrant_checkpointing_is_refused():
    net = zoo.two_layers(lambda m, x: checkpoint(m.b, m.a(x), use_reentrant=True))
    with pytest.raises(ntkit.NTKError, match="use_reentrant=False"):
        ntkit.ntk(net, points(4, 3))
    assert net.b.weight.grad is None


@pytest.mark.parametrize(
    ("x", "prepare"),
    [
        (1.7e9 + 10 * points(5, 3), lambda x: (x - 1.7e9) / 10),
        (
            torch.arange(15, dtype=torch.uint8).view(5, 3),
            lambda x: x if x.is_floating_point() else x / 255,
        ),
        (torch.tensor([0, 2, 1]), lambda x: nn.functional.one_hot(x, 3)),
        (points(5, 3) > 0, lambda x: ~x),
    ],
)
def test_a_model_that_takes_x_as_it_is_gets_it_so(x, prepare, route):
    net = zoo.two_layers(lambda m, x: m.a(prepare(x).float())).float()
    features = prepare(x).double()
    assert_close(ntkit.ntk(route(net), x, outputs="trace"), 5 * (features @ features.T + 1), 1e-6)
