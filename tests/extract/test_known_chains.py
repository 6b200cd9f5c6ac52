"""A chain is traced once, and any change to it between calls is noticed."""

import copy
import gc
import math
import random
import sys
import types
import weakref

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

import ntkit
import oracle
import zoo
from ntkit.compat.torch_func import empirical_ntk_jacobian_contraction
from ntkit.extract import extractor
from ntkit.extract.chain import recognise, snapshot
from ntkit.kernel import direct, function
from oracle import assert_close, points
from products import chunked

pytestmark = pytest.mark.usefixtures("functions_recognised", "no_collections")

GAIN = 1.5
settings = types.ModuleType("settings")
HERE = sys.modules[__name__]


def forbid(monkeypatch, module, name):
    monkeypatch.setattr(module, name, lambda *_, **__: pytest.fail(f"{name} was called"))


def by_its_graph(net):
    return lambda x: net(x.view(x.shape))


def siren():
    """Return a model that reads its frequency from every kind of place, and a closure's cell."""
    closed = 1.1

    def helper(z, default=1.2, *, keyword=0.9):
        return z * (closed * default * keyword * GAIN * settings.gain * math.sqrt(2))

    class Base(nn.Module):
        shared = 0.8

        @property
        def omega(self):
            return self.shared * self.own * self.listed[0] * self.table["s"] * self.a.weight.mark

    class Siren(Base):
        def __init__(self):
            super().__init__()
            self.a, self.b, self.c = nn.Linear(3, 4), nn.Linear(4, 4), nn.Linear(4, 2)
            self.own, self.listed, self.table, self.a.weight.mark = 1.3, [0.7], {"s": 1.4}, 1.0
            self.last = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), self.c)
            self.register_buffer("s", torch.tensor(2.0))

        def forward(self, x):
            h = torch.sin(helper(self.a(x)) if self.training else self.a(x))
            h = torch.cos(self.b(h) * self.omega)
            return self.last[2](self.last[1](self.s * self.last[0](h)))

    return Siren().double(), helper


def _new_shapes(net):
    net.a.weight.data, net.a.bias.data = points(6, 3), points(6, 1)[:, 0]
    net.b.weight.data = points(4, 6)


def _other_code(self, x):
    return self.c(self.a(x).sin())


def _hook_again(net):
    """The table of hooks is there already, but empty."""
    net.c.weight.register_hook(lambda g: g).remove()
    ntkit.ntk(net, points(2, 3))
    net.c.weight.register_hook(lambda g: 3 * g)


def _swap(net):
    other = nn.Parameter(net.a.weight.detach().clone())
    other.mark = 2.0
    torch.utils.swap_tensors(net.a.weight, other)


CHANGES = {
    "attribute": lambda net, f, patch: setattr(net, "own", 2.0),
    "class attribute": lambda net, f, patch: setattr(type(net).__base__, "shared", 2.0),
    "class attribute, hidden": lambda net, f, patch: setattr(type(net), "shared", 2.0),
    "class attribute, on the object": lambda net, f, patch: setattr(net, "shared", 2.0),
    "tensor's attribute": lambda net, f, patch: setattr(net.a.weight, "mark", 2.0),
    "list": lambda net, f, patch: net.listed.insert(0, 2.0),
    "dict": lambda net, f, patch: net.table.update(s=2.0),
    "global": lambda net, f, patch: patch.setattr(HERE, "GAIN", 2.0),
    "another module's global": lambda net, f, patch: patch.setattr(settings, "gain", 2.0),
    "closure": lambda net, f, patch: setattr(f.__closure__[0], "cell_contents", 2.0),
    "default": lambda net, f, patch: setattr(f, "__defaults__", (2.0,)),
    "keyword's default": lambda net, f, patch: f.__kwdefaults__.update(keyword=2.0),
    "torch's function": lambda net, f, patch: patch.setattr(
        nn.functional, "linear", lambda x, weight, bias: x @ weight.T
    ),
    "torch's class": lambda net, f, patch: patch.setattr(nn.Tanh, "forward", lambda _, z: z * z),
    "method": lambda net, f, patch: setattr(type(net), "forward", _other_code),
    "call": lambda net, f, patch: setattr(type(net), "__call__", _other_code),
    "class": lambda net, f, patch: setattr(net.last[1], "__class__", nn.Sigmoid),
    "mode": lambda net, f, patch: net.eval(),
    "child": lambda net, f, patch: net.last.__setitem__(1, nn.ReLU()),
    "parameter": lambda net, f, patch: setattr(net.b, "weight", nn.Parameter(points(4, 4))),
    "no bias": lambda net, f, patch: setattr(net.c, "bias", None),
    "values": lambda net, f, patch: net.b.weight.data.mul_(2),
    "data": lambda net, f, patch: setattr(net.b.weight, "data", points(4, 4)),
    "shapes": lambda net, f, patch: _new_shapes(net),
    "loaded": lambda net, f, patch: net.load_state_dict(siren()[0].state_dict()),
    "loaded by assignment": lambda net, f, patch: net.b.load_state_dict(
        siren()[0].b.state_dict(), assign=True
    ),
    "through NumPy": lambda net, f, patch: net.s.numpy().fill(0.5),
    "tied": lambda net, f, patch: setattr(net.last[0], "weight", net.b.weight),
    "parametrized": lambda net, f, patch: parametrize.register_parametrization(
        net.b, "weight", nn.Tanh()
    ),
    "swapped": lambda net, f, patch: _swap(net),
    "frozen": lambda net, f, patch: net.b.weight.requires_grad_(False),
    "buffer's value": lambda net, f, patch: net.s.fill_(0.5),
    "hook": lambda net, f, patch: net.b.register_forward_hook(lambda m, x, z: z * z),
    "pre-hook": lambda net, f, patch: net.b.register_forward_pre_hook(lambda m, x: x[0] * 2),
    "gradient hook": lambda net, f, patch: net.c.weight.register_hook(lambda g: 3 * g),
    "second gradient hook": lambda net, f, patch: _hook_again(net),
}


@pytest.fixture(autouse=True)
def _settings(monkeypatch):
    monkeypatch.setattr(settings, "gain", 0.6, raising=False)


@pytest.mark.parametrize("behind_a_function", [False, True])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_calls_is_noticed(change, behind_a_function, monkeypatch):
    (net, helper), x = siren(), points(5, 3)
    model = (lambda x: net(x)) if behind_a_function else net
    before = ntkit.ntk(model, x)
    with monkeypatch.context() as patch:
        forbid(patch, recognise, "trace_chain")
        forbid(patch, function, "Request")
        assert torch.equal(ntkit.ntk(model, x), before)
    CHANGES[change](net, helper, monkeypatch)
    after = ntkit.ntk(model, x)
    assert_close(after, ntkit.ntk(by_its_graph(net), x))
    assert not torch.allclose(after, before)
    if "gradient hook" not in change:
        assert_close(after, oracle.kernel(net, x))


def test_a_global_hook_is_noticed():
    net, x = ntkit.MLP([3, 4, 1], s=2, dtype=torch.float64), points(5, 3)
    before = ntkit.ntk(net, x)
    with nn.modules.module.register_module_forward_hook(lambda m, x, z: 2 * z):
        assert_close(ntkit.ntk(net, x), oracle.kernel(net, x))
    assert torch.equal(ntkit.ntk(net, x), before)


def test_state_that_cannot_be_watched_is_read_at_every_call():
    config, x = types.SimpleNamespace(s=2.0), points(5, 3)
    net = zoo.two_layers(lambda m, x: m.b(torch.sin(config.s * m.a(x))))
    for config.s in (2.0, 3.0):
        for model in (net, lambda x: net(x)):
            assert_close(ntkit.ntk(model, x), oracle.kernel(net, x))


def test_a_function_with_side_effects_only_sees_real_data():
    net, seen = ntkit.MLP([3, 4, 1]), []
    ntkit.ntk(lambda x: seen.append(x) or net(x), given := points(5, 3).float())
    assert {tuple(row) for x in seen for row in x.tolist()} == set(map(tuple, given.tolist()))
    assert all(len(x) for x in seen)


def _write_sum(to: torch.Tensor, h: torch.Tensor):
    to.copy_(h.detach().sum(0))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_script_that_leaves_a_batchs_sum_in_a_constant_is_no_chain():
    write, kept = torch.jit.script(_write_sum), torch.ones(3, dtype=torch.float64)
    net = zoo.Net(lambda m, x: write(kept, x) or m.a(x + kept), a=nn.Linear(3, 1))
    assert recognise.recognise_chain(net) is None
    assert kept.tolist() == [1, 1, 1]  # The placeholder's sum has not reached it.
    with pytest.raises(ntkit.NTKError, match="samples interact"):
        ntkit.ntk(net, points(5, 3))


def _width(h: torch.Tensor) -> float:
    return 1.0 + h.size(-1)


def _entries(h: torch.Tensor) -> float:
    return 2.0 if h.numel() > 0 else 1.0


def _axes(h: torch.Tensor) -> float:
    return 2.0 if h.dim() == 2 else 1.0


def _precision(h: torch.Tensor) -> float:
    return 2.0 if h.dtype == torch.float64 else 1.0


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("question", [_width, _entries, _axes, _precision])
@pytest.mark.parametrize("of_input", [False, True])
def test_a_script_learns_nothing_false_from_a_placeholder(question, of_input):
    gain, x = torch.jit.script(question), points(5, 3)
    net = zoo.two_layers(lambda m, x: m.b(torch.sin((h := m.a(x)) * gain(x if of_input else h))))
    for _ in range(3):
        assert_close(ntkit.ntk(net, x), oracle.kernel(net, x))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_script_that_ran_earlier_changes_no_route():
    script, seen = torch.jit.script(_width), []
    net = zoo.two_layers(lambda m, x: seen.append(x) or m.b(m.a(x).sin()))
    for _ in range(4):  # Torch changes a script's graph in its first few runs.
        script(points(2))
        assert recognise.recognise_chain(net) is not None


@pytest.mark.parametrize("refers_to_itself", [False, True])
def test_a_model_is_not_kept_alive(refers_to_itself):
    net = ntkit.MLP([3, 4, 1])
    net.owners = [net] * refers_to_itself
    ntkit.ntk(net, points(5, 3).float())
    ntkit.ntk(lambda x, net=net: net(x), points(5, 3).float())
    weight = weakref.ref(net.layers[0].weight)
    del net
    if refers_to_itself:
        gc.collect()
    assert weight() is None


def test_what_a_model_is_given_later_does_not_keep_it_alive():
    net, x = ntkit.MLP([3, 4, 1]), points(5, 3).float()

    def model(x):
        return net(x)

    ntkit.ntk(net, x), ntkit.ntk(model, x)
    net.trainer, alive = types.SimpleNamespace(model=net), weakref.ref(net)
    net = None
    gc.collect()
    assert alive() is None


def test_a_chain_outlasts_the_frequent_collections(monkeypatch):
    net, x = ntkit.MLP([3, 4, 1]), points(5, 3).float()
    gc.collect()
    before = ntkit.ntk(net, x)
    gc.collect(0)
    forbid(monkeypatch, recognise, "trace_chain")
    assert torch.equal(ntkit.ntk(net, x), before)


@pytest.mark.parametrize(
    ("owner", "name", "forward"),
    [
        (torch.Tensor, "wave", lambda m, x: m.b(m.a(x).wave())),
        (nn.Module, "wave", lambda m, x: m.b(m.wave(m.a(x)))),
        (nn.Tanh, "__call__", lambda m, x: m.b(m.act(m.a(x)))),
    ],
)
def test_a_patch_to_torchs_own_class_is_watched(owner, name, forward, monkeypatch):
    scale, x = [1.0], points(5, 3)
    monkeypatch.setattr(owner, name, lambda *z: torch.sin(scale[0] * z[-1]), raising=False)
    net = zoo.two_layers(forward)
    net.act = nn.Tanh()
    for scale[0] in (1.0, 3.0):
        assert_close(ntkit.ntk(net, x), oracle.kernel(net, x))
    monkeypatch.setattr(owner, name, lambda *z: z[-1].cos())
    assert_close(ntkit.ntk(net, x), oracle.kernel(net, x))


def test_a_counter_in_a_list_makes_no_chain():
    def forward(m, x):
        calls = m.calls
        calls += [None]
        return m.b(torch.sin(len(calls) * m.a(x)))

    net = zoo.two_layers(forward)
    net.calls = []
    assert recognise.recognise_chain(net) is None and net.calls == []


def test_a_functions_route_does_not_depend_on_its_past():
    net = ntkit.MLP([3, 4, 1])

    def model(x):
        return net(x)

    with net.register_forward_hook(lambda *_: print(end="")):
        assert recognise.known_chain(model) is None
    assert recognise.known_chain(model) is not None


def test_an_unknown_python_traces_every_time(monkeypatch):
    monkeypatch.setattr(snapshot, "_IS_KNOWN_PYTHON", False)
    net, x = ntkit.MLP([3, 4, 1], dtype=torch.float64), points(5, 3)
    assert recognise.known_chain(net) is None and recognise.recognise_chain(net) is not None
    for model in (net, lambda x: net(x)):
        assert_close(ntkit.ntk(model, x), oracle.kernel(net, x))


@pytest.mark.parametrize("name", {**zoo.CHAINS, **zoo.OTHERS})
def test_any_model_behind_a_function_matches_autograd(name):
    net, x = {**zoo.CHAINS, **zoo.OTHERS}[name](), points(5, 3)
    assert_close(ntkit.ntk(lambda x: net(x), x, outputs="full"), oracle.full_kernel(net, x))


@pytest.mark.parametrize("outputs", ["matrix", "trace", "full"])
@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("widths", [[3, 1], [3, 1, 2], [3, 40, 7, 1], [3, 40, 7, 3]])
def test_the_direct_way_gives_the_same_bits(widths, bias, outputs, backend, monkeypatch):
    net, x, other = ntkit.MLP(widths, bias=bias), points(40, 3).float(), points(35, 3).float()
    how = {"outputs": outputs, "backend": backend}
    every = list(net.parameters())
    expected = [ntkit.ntk(net, x, x2, params=every, **how) for x2 in (None, other)]
    forbid(monkeypatch, function, "Request")
    for x2, kernel in zip((None, other), expected, strict=True):
        assert torch.equal(ntkit.ntk(net, x, x2, **how), kernel)
        strided = torch.empty(kernel.shape[::-1]).permute(*range(kernel.ndim)[::-1])
        assert torch.equal(ntkit.ntk(net, x, x2, out=strided, **how), kernel)


def encoded(encode, width):
    net = zoo.Net(
        lambda m, x: m.b(m.a(encode(m, x)).tanh()), a=nn.Linear(width, 5), b=nn.Linear(5, 2)
    )
    net.register_buffer("bands", torch.tensor([1.0, 2.0], dtype=torch.float64))
    net.register_buffer("rows", points(3, 3))
    net.matrix = nn.Parameter(points(4, 3), requires_grad=False)
    return net


def _fourier(m, x):
    z = 2 * math.pi * x @ m.matrix.T
    return torch.cat([z.sin(), z.cos()], dim=-1)


def _nerf(m, x):
    parts = [x]
    for band in m.bands:
        parts.extend((torch.sin(band * x), torch.cos(x * band)))
    return torch.cat(parts, 1)


def _broadcast(m, x):
    z = x[..., None] * (math.pi * m.bands) * 2 ** torch.arange(2)
    return torch.stack((z.sin(), z.cos()), -1).flatten(1)


ENCODINGS = {
    "fourier": (_fourier, 8),
    "nerf": (_nerf, 15),
    "broadcast": (_broadcast, 12),
    "siren's copy": (lambda m, x: x.clone().detach().requires_grad_(True), 3),
    "normalised": (lambda m, x: (1 - x[:, :2]) / m.bands[None], 2),
    "columns": (lambda m, x: torch.stack([x[:, 0] * x[:, 1], x[:, 2] ** 2], 1), 2),
    "gaussians": (lambda m, x: torch.exp(-((x.unsqueeze(2) - m.bands) ** 2)).flatten(-2), 6),
}


@pytest.mark.parametrize("name", ENCODINGS)
def test_a_fixed_encoding_keeps_the_closed_form(name, monkeypatch):
    net, x = encoded(*ENCODINGS[name]), points(40, 3)
    forbid(monkeypatch, extractor, "capture")
    for _ in range(2):
        expected = oracle.kernel(net, x)
        assert_close(ntkit.ntk(net, x), expected)
        assert_close(ntkit.ntk(net, x[:3], x[3:4]), expected[:6, 6:8])
        assert_close(ntkit.ntk(net, x, dtype=torch.float32), expected, 1e-4)
        with ntkit.memory_budget(8000):
            assert_close(ntkit.Kernel(net, x).dense(), expected)
        net.bands *= 1.5
        net.matrix.data = net.matrix / 2
    assert ntkit.Kernel(net, x).coverage["matrix"] == "frozen"
    x[7, 1] = math.inf
    with pytest.raises(ntkit.NTKError, match="x has infinity in row 7"):
        ntkit.ntk(net, x)


@pytest.mark.parametrize("made_inside", [False, True])
def test_float32_constants_round_as_they_do_in_the_model(made_inside, monkeypatch):
    def encode(m, x):
        bands = 2 ** torch.linspace(0, 9, 3) if made_inside else m.plain
        return torch.cat([torch.sin(band * math.pi * x) for band in bands], -1)

    net, x = encoded(encode, 9), points(5, 3)
    net.plain = torch.tensor([1.0, 30.0, 512.0])  # `double()` leaves such an attribute alone.
    forbid(monkeypatch, extractor, "capture")
    assert_close(ntkit.ntk(net, x), oracle.kernel(net, x))
    assert_close(ntkit.Kernel(net, x).dense(), oracle.kernel(net, x))


def test_a_float32_encoding_can_be_widened():
    net = encoded(lambda m, x: x @ torch.arange(6.0).view(3, 2) @ m.rows[:2], 3).float()
    wide = copy.deepcopy(net).double()
    expected = oracle.kernel(
        lambda x: wide.b(wide.a(x @ torch.arange(6.0).view(3, 2).double() @ wide.rows[:2]).tanh()),
        points(5, 3),
        parameters=[*wide.a.parameters(), *wide.b.parameters()],
    )
    assert_close(ntkit.ntk(net, points(5, 3), dtype=torch.float64), expected)


def test_an_encoding_that_the_model_cannot_run_is_an_error():
    net = encoded(lambda m, x: x @ m.plain, 3)
    net.plain = points(3, 3).float()
    with pytest.raises(ntkit.NTKError, match="same dtype"):
        ntkit.ntk(net, points(5, 3))


@pytest.mark.parametrize(
    "bands",
    [
        lambda m: torch.arange(m.level),
        lambda m: torch.arange(0, end=m.level),
        lambda m: m.bands[m.mask],
        lambda m: m.bands[: m.level],
    ],
)
def test_bands_that_a_tensor_lets_in_one_by_one(bands):
    net, x = encoded(lambda m, x: sum(torch.cos(x * k) for k in bands(m)), 3), points(5, 3)
    net.level, net.mask = torch.tensor(1), torch.tensor([True, False])
    for _ in range(2):
        assert_close(ntkit.ntk(net, x), oracle.kernel(net, x))
        net.level += 1
        net.mask[1] = True


def test_a_function_of_one_sample_has_its_own_axes():
    def of_sample(p, x):
        features = torch.stack([x.sin(), x.cos()], 1).flatten(-2)  # A batch's are in another order.
        return torch.tanh(features @ p[0].T) @ p[1].T

    p, x = [points(5, 6).requires_grad_(), points(2, 5).requires_grad_()], points(4, 3)
    expected = oracle.full_kernel(lambda x: torch.stack([of_sample(p, row) for row in x]), x, x, p)
    assert_close(empirical_ntk_jacobian_contraction(of_sample, p, x, x), expected)


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError(), RuntimeError("CUBLAS_STATUS_ALLOC_FAILED")]
)
def test_the_direct_way_declines_when_memory_runs_out(error, monkeypatch):
    def fail(*_):
        raise error

    net, x = ntkit.MLP([3, 4, 1], dtype=torch.float64), points(5, 3)
    monkeypatch.setattr(direct, "allocate", fail)
    assert_close(ntkit.ntk(net, x), oracle.kernel(net, x))


def test_an_encoding_that_becomes_trainable_counts():
    net, x = encoded(_fourier, 8), points(5, 3)
    ntkit.ntk(net, x)
    net.matrix.requires_grad_()
    assert_close(ntkit.ntk(net, x), oracle.kernel(net, x))


def test_a_computed_frequency_follows_its_source():
    net = zoo.two_layers(lambda m, x: m.b(torch.sin(m.a(x) * (2 * m.s))), s=torch.tensor(1.0))
    for _ in range(2):
        assert_close(ntkit.ntk(net, points(5, 3)), oracle.kernel(net, points(5, 3)))
        net.s += 1


# With three samples of three features, each of these has the right shape.
@pytest.mark.parametrize(
    "encode",
    [
        lambda m, x: m.rows @ x,
        lambda m, x: x * m.rows,
        lambda m, x: x @ x,
        lambda m, x: x.T,
        lambda m, x: x - x[0],
        lambda m, x: x * x[:, 0],
        lambda m, x: x[[1, 2, 0]],
        lambda m, x: torch.cat([x[1:], x[:1]]),
        lambda m, x: torch.cat([x[..., 1:, :], x[..., :1, :]], -2),
        lambda m, x: torch.stack([x[:, 0], x[:, 1], x[:, 2]]),
        lambda m, x: torch.stack([x[:, 0], x[:, 1], x[:, 2]], -2),
        lambda m, x: x.unsqueeze(-3).flatten(0, 1),
        lambda m, x: torch.cat([x[:, :1], m.rows[:, :2]], 1),
    ],
)
def test_an_operation_across_samples_is_no_encoding(encode):
    assert recognise.recognise_chain(encoded(encode, 3)) is None


def test_an_input_that_the_encoding_does_not_suit_is_left_to_the_graph():
    net = encoded(_fourier, 8)
    x = points(10, 3).view(5, 2, 3)
    assert_close(ntkit.ntk(net, x), ntkit.ntk(by_its_graph(net), x))
    with pytest.raises(ntkit.NTKError):
        ntkit.ntk(net, points(5, 2))


def test_chunks_never_mix_two_states_of_an_encoding():
    scale, x = [1.0], points(40, 3)
    net = encoded(lambda m, x: _fourier(m, x * scale[0]), 8)
    nn.init.zeros_(net.b.weight)  # The output then shows no change.
    del net.matrix
    net.register_buffer("matrix", points(4, 3))
    (kernel, _), expected = chunked(net, x), oracle.kernel(net, x)
    scale[0] = 2.0
    assert_close(kernel.dense(), expected)
    net.matrix *= 2
    with pytest.raises(ntkit.NTKError, match="has changed"):
        kernel.dense()


@pytest.mark.parametrize("encode", [lambda m, x: x, lambda m, x: x * m.gain])
@pytest.mark.parametrize("behind_a_function", [False, True])
def test_chunks_of_a_chain_outlive_a_change_but_are_not_copied_after_it(behind_a_function, encode):
    net = zoo.two_layers(lambda m, x: m.b(torch.sin(m.s * m.a(encode(m, x)))), s=1.0, gain=2.0)
    nn.init.zeros_(net.b.weight)  # The output then shows no change.
    expected = oracle.kernel(net, points(40, 3))
    kernel, _ = chunked((lambda x: net(x)) if behind_a_function else net, points(40, 3))
    assert_close(copy.deepcopy(kernel).dense(), expected)
    net.s = 3.0
    assert_close(kernel.dense(), expected)
    with pytest.raises(ntkit.NTKError, match="the model has changed"):
        copy.deepcopy(kernel)


def _random_step(rng):
    """Every axis has three entries, so that no shape gives away which one is the samples'."""
    axis, constant = rng.randint(-3, 2), points(27, 1).view(3, 3, 3)[(0,) * rng.randint(0, 3)]
    index = tuple(
        rng.choice([slice(None), slice(None), ..., 1, None]) for _ in range(rng.randint(1, 3))
    )
    return rng.choice(
        [
            lambda z, x: z * constant,
            lambda z, x: (z + x).sin(),
            lambda z, x: z @ constant,
            lambda z, x: z[index],
            lambda z, x: z.unsqueeze(axis),
            lambda z, x: z.flatten(axis),
            lambda z, x: torch.stack([z, z * z, -z], axis),
            lambda z, x: torch.cat([z, 2 * z], dim=axis),
        ]
    )


def test_random_encodings_that_are_recognised_treat_each_sample_alone():
    rng, x, recognised = random.Random(0), points(3, 3), 0
    for _ in range(600):
        steps = [_random_step(rng) for _ in range(rng.randint(1, 3))]

        def encode(m, x, steps=steps):
            z = x
            for step in steps:
                z = step(z, x)
            return z.flatten(1)

        try:
            whole = encode(None, x)
        except (IndexError, RuntimeError):
            continue
        if recognise.recognise_chain(net := encoded(encode, whole.shape[1])) is not None:
            recognised += 1
            assert_close(torch.cat([encode(None, row) for row in x.split(1)]), whole)
            assert_close(ntkit.ntk(net, x), oracle.kernel(net, x))
    assert recognised > 50


def test_a_function_is_swept_whatever_form_its_input_has(monkeypatch):
    net, x = ntkit.MLP([3, 9, 2]), points(5, 3).float()
    model, expected = (lambda x: net(x)), ntkit.ntk(net, x)
    coverage = ntkit.Kernel(by_its_graph(net), x).coverage
    forbid(monkeypatch, extractor, "capture")
    for given in (x, x.numpy(), x.double(), x[None]):
        assert torch.equal(torch.as_tensor(ntkit.ntk(model, given)), expected)
    kernel = ntkit.Kernel(model, x)
    assert torch.equal(kernel.dense(), expected) and kernel.coverage == coverage
    assert_close(ntkit.ntk(model, x, dtype=torch.float64), oracle.kernel(net.double(), x.double()))


@pytest.mark.parametrize("shape", [(4, 2, 3), (1, 8, 3)])
def test_a_function_keeps_its_own_idea_of_a_sample(shape):
    net, x = ntkit.MLP([3, 9, 1], dtype=torch.float64), points(8, 3).view(shape)
    actual = ntkit.ntk(lambda x: net(x).squeeze(-1), x, outputs="full")
    assert actual.shape == (shape[0], shape[0], shape[1], shape[1])
