"""The user's model is only read: beside other threads, under Ctrl-C, and across a fork."""

import copy
import functools
import os
import random
import signal
import sys
import threading
import time
import types
from contextlib import contextmanager

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from torch.utils.checkpoint import checkpoint

import ntkit
import oracle
import wild_zoo
import zoo
from ntkit.extract.sandbox import Sandbox
from oracle import assert_close, points

F64 = torch.float64


def gelu(dtype=F64):
    return nn.Sequential(nn.Linear(2, 16), nn.GELU(), nn.Linear(16, 1)).to(dtype)


@contextmanager
def beside(step):
    """Repeats a step on another thread."""
    stop = threading.Event()

    def loop():
        while not stop.wait(0.0005):
            step()

    (thread := threading.Thread(target=loop)).start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


def test_a_trained_float32_model_keeps_its_gradients_and_its_memory(route):
    net, x = gelu(torch.float32), 3 * points(8, 2)
    expected = ntkit.min_eigenvalue(ntkit.Kernel(route(net), x, dtype=F64))
    net(x.float()).sum().backward()

    def state():
        return [(p.data_ptr(), p._version, id(p.grad), p.grad.tolist()) for p in net.parameters()]

    before = state()
    assert ntkit.min_eigenvalue(ntkit.Kernel(route(net), x, dtype=F64)) == expected
    assert state() == before and expected.resolved


def test_another_thread_never_sees_a_stand_in_and_keeps_its_work(route):
    parts = [nn.Linear(2, 16), nn.BatchNorm1d(16), nn.GELU(), nn.Dropout(), nn.Linear(16, 1)]
    net, x, draws = nn.Sequential(*parts).eval(), points(200, 2), []
    bias, counter = net[4].bias.detach().zero_(), net[1].num_batches_tracked
    own, seen = [id(p) for p in net.parameters()], set()

    def train():
        bias.add_(1), counter.add_(1)
        draws.append(float(torch.rand((), dtype=F64)))
        seen.add([id(p) for p in net.parameters()] == own and net[0].weight.dtype == torch.float32)

    with beside(train):
        while len(draws) < 100:
            ntkit.min_eigenvalue(ntkit.Kernel(route(net), x[:9], dtype=F64))
    assert bias.item() == counter.item() == len(draws) == len(set(draws)) and seen == {True}


def test_another_threads_changes_to_a_module_survive():
    net = gelu()
    net.steps, net.log, log = 0, [], []

    def train():
        net.steps += 1
        net.log.append(0), log.append(0)

    with beside(train):
        while len(log) < 100:
            ntkit.ntk(net, points(50, 2))
    assert net.steps == len(net.log) == len(log)


def test_the_models_own_draws_are_taken_back_beside_an_idle_thread(route):
    net = zoo.two_layers(lambda m, x: m.a(x + 0 * torch.rand(())))
    before = torch.get_rng_state()
    with beside(lambda: None):
        ntkit.ntk(route(net), points(5, 3))
    assert torch.equal(torch.get_rng_state(), before)


def test_building_a_network_leaves_other_threads_draws_alone():
    draws = []
    with beside(lambda: draws.append(float(torch.rand((), dtype=F64)))):
        while len(draws) < 50:
            ntkit.MLP([2, 256, 256, 1])
    assert len(draws) == len(set(draws))


def process_state():
    return (
        len(nn.modules.module._global_forward_pre_hooks | nn.modules.module._global_forward_hooks),
        torch._C._len_torch_function_stack(),
        torch._C._is_torch_function_enabled(),
        str(torch._C._dispatch_tls_local_exclude_set()),
        str(torch._C._dispatch_tls_local_include_set()),
    )


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs a timer signal")
@pytest.mark.parametrize("kind", ["chain", "module", "function"])
def test_ctrl_c_at_any_moment(kind, monkeypatch):
    def forward(m, x):
        m.last = m.a(x)
        return m.b(m.last.erf())

    net = (ntkit.MLP([3, 4, 1]) if kind == "chain" else zoo.two_layers(forward)).float()
    model, x, own = (
        (lambda x: net(x)) if kind == "function" else net,
        points(9, 3),
        [*net.parameters()],
    )
    ntkit.ntk(model, x, dtype=F64)
    # Python itself drops an interrupt that lands in a finaliser, and tells this hook.
    before, dropped = process_state(), []
    monkeypatch.setattr(sys, "unraisablehook", lambda report: dropped.append(report.exc_type))
    usual, moments = signal.signal(signal.SIGALRM, signal.default_int_handler), random.Random(0)
    try:
        for _ in range(300):
            dropped.clear()
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, moments.uniform(0.0005, 0.005))
                while signal.getitimer(signal.ITIMER_REAL)[0]:
                    ntkit.ntk(model, x, dtype=F64)
                time.sleep(0.2)  # The signal may be on its way.
                if KeyboardInterrupt in dropped:
                    raise KeyboardInterrupt
            assert all(p is q for p, q in zip(own, net.parameters(), strict=True))
            assert not hasattr(net, "last") and torch.is_grad_enabled()
            assert process_state() == before
    finally:
        signal.signal(signal.SIGALRM, usual)


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_a_fork_while_another_thread_is_inside_a_model():
    inside, leave, net, x = threading.Event(), threading.Event(), gelu(), points(9, 2)

    def slow(x):
        inside.set(), leave.wait()
        return net(x)

    (worker := threading.Thread(target=ntkit.ntk, args=(slow, x))).start()
    inside.wait()
    if not (child := os.fork()):
        signal.alarm(20), torch.set_num_threads(1), ntkit.ntk(net, x)
        os._exit(len(nn.modules.module._global_forward_pre_hooks))
    status = os.waitpid(child, 0)[1]
    leave.set(), worker.join()
    assert status == 0


class Problem:
    def __init__(self, net):
        self.net = net

    def residual(self, x):
        return self.net(x)


def _through_a_helper(net):
    def u(x):
        return net(x)

    return lambda x: u(x)


def _out_of_sight(net):
    holder = types.ModuleType("holder")
    holder.net = net
    return lambda x: holder.net(x)


FUNCTIONS = {
    "closure": lambda net: lambda x: net(x),
    "default": lambda net: lambda x, net=net: net(x),
    "forward": lambda net: net.forward,
    "forward in a closure": lambda net: lambda x: net.forward(x),
    "layers": lambda net: lambda x: net[2](net[1](net[0](x))),
    "partial": lambda net: functools.partial(lambda m, x: m(x), net),
    "method": lambda net: Problem(net).residual,
    "helper": _through_a_helper,
    "out of sight": _out_of_sight,
    "checkpointed": lambda net: lambda x: checkpoint(net, x, use_reentrant=False),
}


@pytest.mark.parametrize("way", FUNCTIONS)
def test_a_function_has_its_modules_names_layers_and_float64(way):
    net, x = gelu(torch.float32), points(5, 2)
    net[0].bias.requires_grad_(False)
    kernel = ntkit.Kernel(FUNCTIONS[way](net), x, dtype=F64)
    assert kernel.coverage == ntkit.Kernel(net, x).coverage
    assert list(kernel.by_layer()) == ["0", "2"]
    assert_close(kernel.dense(), oracle.kernel(copy.deepcopy(net).double(), x))


def test_a_float32_residual_with_constants_of_its_own_in_float64():
    net, mix, x = ntkit.MLP([2, 9, 1], "sin", 3), torch.randn(2, 2), points(6, 2)
    gain = nn.Parameter(torch.tensor(0.3))

    def residual(x, net=net, mix=mix, gain=gain):
        return gain * zoo.laplacian(lambda y: net(y @ mix), x)

    kernel = ntkit.Kernel(residual, x, dtype=F64)
    wide, wide_gain = copy.deepcopy(net).double(), nn.Parameter(gain.detach().double())
    twin = functools.partial(residual, net=wide, mix=mix.double(), gain=wide_gain)
    expected = oracle.kernel(twin, x, parameters=[*wide.parameters(), wide_gain])
    assert_close(kernel.dense(), expected)
    estimate = ntkit.min_eigenvalue(kernel)
    assert (
        estimate.resolved and estimate.lower < torch.linalg.eigvalsh(expected)[0] < estimate.upper
    )


def test_several_modules_are_named_by_their_variables():
    branch, trunk = gelu(), gelu()
    layers = ntkit.Kernel(lambda x: branch(x) * trunk(x), points(3, 2)).by_layer()
    assert list(layers) == ["branch.0", "branch.2", "trunk.0", "trunk.2"]


def test_a_parameter_that_also_goes_into_a_custom_function():
    w, x = nn.Parameter(points(3, 3)), points(5, 3)

    def model(x):
        return (x @ w).sin() @ zoo.Reverse.apply(w)

    assert_close(ntkit.ntk(model, x), oracle.kernel(model, x, parameters=[w]))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_scripted_module_in_float64_and_its_buffers(route):
    net, x = wild_zoo.mlp(between=wild_zoo.batch_norm).float(), points(6, 3)
    scripted, expected = torch.jit.script(net), oracle.kernel(copy.deepcopy(net).double(), x)
    before = copy.deepcopy(scripted.state_dict())
    assert_close(ntkit.ntk(route(scripted), x, dtype=F64), expected)
    with pytest.raises(ntkit.NTKError, match="samples interact"):
        ntkit.ntk(route(scripted.train()), x)
    after = scripted.state_dict()
    assert all(torch.equal(after[key], value) for key, value in before.items())
    assert after["0.weight"].dtype == torch.float32


def test_a_hook_gets_the_module_that_it_was_put_on():
    net, seen = gelu(), []
    names = {module: name for name, module in net.named_modules()}
    net[2].register_forward_hook(lambda module, *_: seen.append(names[module]))
    assert_close(ntkit.ntk(net, points(4, 2)), oracle.kernel(net, points(4, 2)))
    assert set(seen) == {"2"}


def test_what_a_function_keeps_for_later_is_the_users_own():
    w, kept = nn.Parameter(points(2, 1)), {}

    def model(x):
        if not kept:
            kept.update(w=w.to(x.device), layer=nn.Linear(2, 1, dtype=F64))
            nn.init.constant_(kept["layer"].weight, 7.0)
        return x @ kept["w"] + kept["layer"](x)

    ntkit.ntk(model, points(4, 2))
    assert kept["w"] is w and kept["layer"].weight.tolist() == [[7, 7]]


def test_a_lazy_module_in_a_function_is_refused_and_left_lazy():
    layer = nn.LazyLinear(1)
    with pytest.raises(ntkit.NTKError, match="'weight' is not initialised"):
        ntkit.ntk(lambda x: layer(x), points(3, 2))
    assert layer.has_uninitialized_params()


class KnowsItsParts(nn.Module):
    """Each variant would compute something else if it ran as a copy of itself."""

    def __init__(self, variant):
        super().__init__()
        self.a, self.b, self.variant = nn.Linear(2, 4), nn.Linear(4, 1), variant
        self.gains, self.w, self.act = {self.a: 3.0, self.a.weight: 2.0}, 1.0, lambda u: self.w * u
        if variant == "hook":
            self.a.register_forward_hook(lambda module, x, h: setattr(self, "h", h))

    def forward(self, x):
        h = self.a(x)
        if self.variant == "closure":
            self.w = 3.0
            h = self.act(h)
            self.w = 1.0
        gain = self.gains.get(self.a if self.variant == "by layer" else self.a.weight, 1.0)
        return self.b(torch.sin(gain * (self.h if self.variant == "hook" else h)))


@pytest.mark.parametrize("variant", ["hook", "closure", "by layer", "by parameter"])
def test_a_module_that_knows_its_parts_by_identity(variant):
    net, x = KnowsItsParts(variant), points(5, 2).float()
    with torch.no_grad():
        net(x)
    widened, own = ntkit.ntk(net, x, dtype=torch.float64), ntkit.ntk(net, x)
    expected = oracle.kernel(net.double(), x.double())
    assert_close(widened, expected)
    assert_close(own, expected, 1e-5)


@pytest.mark.parametrize("wrap", [parametrizations.weight_norm, parametrizations.orthogonal])
def test_cached_parametrisations_are_left_to_the_user(wrap):
    net, x = gelu(), points(5, 2)
    wrap(net[0])
    kernel, expected = oracle.kernel(net, x), torch.autograd.grad(net(x).sum(), net.parameters())
    with parametrize.cached():
        for _ in range(2):
            assert_close(ntkit.ntk(net, x), kernel)
        actual = torch.autograd.grad(net(x).sum(), net.parameters())
    assert all(map(torch.equal, actual, expected))


def test_a_call_that_waited_for_another_threads_leaves_no_cached_weight(monkeypatch):
    net, x, waiting = gelu(), points(5, 2), threading.Event()
    parametrizations.orthogonal(net[0])
    other, run = threading.Thread(target=lambda: ntkit.ntk(model, x)), Sandbox.run

    def announced(*arguments):
        if threading.current_thread() is other:
            waiting.set()
        return run(*arguments)

    def model(x):
        y = net(x)
        if other.ident is None:  # It starts while this run's weight is in the cache.
            other.start()
            assert waiting.wait(60)
        return y

    monkeypatch.setattr(Sandbox, "run", announced)
    with parametrize.cached():
        ntkit.ntk(model, x)
        other.join()
        net(x).sum().backward()
    assert net[0].parametrizations.weight.original.grad is not None
