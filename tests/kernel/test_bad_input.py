"""Each fault gets an NTKError, of the fitting builtin kind, that names its cause."""

import math
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from torch import nn

import ntkit
import zoo
from oracle import assert_close, points

X = points(20, 2, dtype=torch.float32)


@contextmanager
def refused(kind, message):
    with pytest.raises(ntkit.NTKError, match=message) as caught:
        yield
    assert isinstance(caught.value, kind)
    assert "\n" not in str(caught.value)


@pytest.fixture
def net():
    return ntkit.MLP([2, 8, 8, 1])


def test_nonfinite_input_names_the_row(net, route):
    x = X.clone()
    x[[17, 18, 19], 1] = math.nan
    with refused(ValueError, r"^ntk: x has NaN in row 17 \(and 2 more rows\)\.$"):
        ntkit.ntk(route(net), x)
    with refused(ValueError, "x has NaN in row 17"):
        ntkit.Kernel(route(net), x[None])
    x[3] = -math.inf
    with refused(ValueError, "x2 has infinity in row 3"):
        ntkit.ntk(route(net), X, x.numpy())


def test_input_that_only_float64_can_hold(net):
    with refused(ValueError, "too large for float32, where it has infinity in row 0"):
        ntkit.ntk(net, X.double() * 1e300)


@pytest.mark.parametrize("name", ["layers.1.weight", "layers.2.bias"])
def test_nonfinite_parameter_is_named(net, name):
    net.get_parameter(name).data[0] = math.nan
    with refused(ValueError, f"parameter '{name}' has NaN in row 0"):
        ntkit.ntk(net, X)


def test_overflow_names_the_layer_and_leaves_out_alone():
    net = ntkit.MLP([2, 8, 8, 8, 1], "relu")
    for layer in net.layers[:2]:
        layer.weight.data *= 1e25
    out = torch.zeros(20, 20)
    with refused(ValueError, "layer 'layers.1' overflowed float32.*row 0.*float64"):
        ntkit.ntk(net, X, out=out)
    with refused(ValueError, "layer 'layers.1' overflowed float32"):
        ntkit.ntk(lambda x: net(x), X, out=out)
    assert not out.any()
    assert ntkit.ntk(net, X, dtype=torch.float64).isfinite().all()


def test_finite_factors_whose_product_overflows(net):
    net.layers[2].weight.data *= 1e22
    with refused(ValueError, "kernel overflows float32 at layer 'layers.0'"):
        ntkit.ntk(net, X)
    assert ntkit.ntk(net, X, dtype=torch.float64, factor_dtype=torch.float32).isfinite().all()


def test_large_but_finite_kernel_is_not_refused():
    x = torch.full((3, 1), 1e18)
    assert_close(ntkit.ntk(nn.Linear(1, 1), x), torch.full((3, 3), 1e36).double(), 1e-6)


def test_undefined_gradient():
    net = zoo.two_layers(lambda m, x: m.b((0 * m.a(x)).abs().sqrt()))
    with refused(ValueError, "gradient at layer 'a' overflowed float64 or is undefined"):
        ntkit.ntk(net, points(4, 3))


def test_wrong_feature_count(net):
    with refused(ValueError, "x2 has 3 features, and the model takes 2 features"):
        ntkit.ntk(net, X, points(4, 3))
    with refused(ValueError, r"takes 2 features was given 3, and x has shape \(4, 3\)"):
        ntkit.ntk(lambda x: net(x), points(4, 3))
    with refused(ValueError, r"x has shape \(2,\)"):
        ntkit.ntk(net, X[0])


def test_mixed_devices(net):
    net.layers[1].to("meta")
    with refused(ValueError, "x is on cpu and 'layers.1.weight' is on meta"):
        ntkit.ntk(net, X)
    with refused(ValueError, "meta"):
        ntkit.ntk(lambda x: net(x), X)
    with refused(ValueError, "x2 is on the meta device"):
        ntkit.ntk(nn.Linear(2, 1), X, X.to("meta"))


def test_no_trainable_parameter(net, route):
    with refused(ValueError, "no trainable parameter.*detach"):
        ntkit.ntk(lambda x: net(x).detach(), X)
    with refused(ValueError, "no trainable parameter"):
        ntkit.ntk(nn.Tanh(), X)
    with refused(ValueError, "none of the tensors in params"):
        ntkit.ntk(route(net), X, params=nn.Linear(1, 1).parameters())
    with refused(ValueError, "no trainable parameter"):
        ntkit.ntk(route(net.requires_grad_(False)), X)


@pytest.mark.parametrize(
    ("out", "kind", "message"),
    [
        (torch.zeros(20, 21), ValueError, r"shape \(20, 21\), and the kernel has \(20, 20\)"),
        (np.zeros((20, 20)), TypeError, "out is float64, and the kernel is float32"),
        (np.zeros((20, 20), ">f4"), TypeError, "out is >f4"),
        (torch.zeros(20, 20, device="meta"), ValueError, "out is on meta"),
        (torch.zeros(20, 20, requires_grad=True), ValueError, "requires grad"),
        (torch.zeros(20).expand(20, 20), ValueError, "share memory"),
        (torch.zeros(39).as_strided((20, 20), (1, 1)), ValueError, "share memory"),
        (torch.zeros(20, 20).to_sparse(), ValueError, "not a plain dense tensor"),
        (np.broadcast_to(np.float32(0), (20, 20)), ValueError, "read-only"),
        (np.zeros((20, 20), "f4")[::-1], ValueError, "reversed"),
        ([[0.0] * 20] * 20, TypeError, "not list"),
    ],
)
def test_wrong_out(net, out, kind, message):
    with refused(kind, message):
        ntkit.ntk(net, X, out=out)


def test_too_large_is_refused_before_the_model_runs(net):
    x = ntkit.grid(1024, 1024)
    message = (
        r"a 1,048,576 × 1,048,576 float32 kernel needs 4\.4 TB and .* are free\. Use ntkit.Kernel"
    )
    with refused(MemoryError, message):
        ntkit.ntk(net, x)
    with refused(MemoryError, message):
        ntkit.ntk(lambda x: pytest.fail("the model ran"), x)
    kernel = ntkit.Kernel(nn.Linear(2, 1), x)
    with refused(MemoryError, message):
        kernel.dense()
    assert int(ntkit.eigenvalues(kernel).count_nonzero()) == 3  # From the parameters' side.
    with refused(MemoryError, "eigenvalues: .* needs 8.8 TB"):
        ntkit.eigenvalues(ntkit.Kernel(ntkit.MLP([2, 1024, 1024, 1]), x))
    with refused(MemoryError, "even two samples at a time needs"), ntkit.memory_budget(1e6):
        ntkit.Kernel(ntkit.MLP([2, 500_000, 1]), x)


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"outputs": "mean"}, ValueError, "outputs must be one of 'matrix', 'trace'"),
        ({"backend": "gpu"}, ValueError, "backend must be one of"),
        ({"dtype": torch.float16}, TypeError, "dtype must be float32 or float64, not float16"),
        ({"factor_dtype": "wide"}, TypeError, "factor_dtype must be"),
        ({"progress": "yes"}, TypeError, "progress must be"),
        ({"params": ["layers.0.weight"]}, TypeError, r"params\[0\] is str"),
        ({"params": {"w": torch.ones(1)}}, ValueError, r"params\['w'\] is not trainable"),
        ({"params": 3}, TypeError, "params must be"),
        ({"x1": "x.npy"}, TypeError, "must be a tensor or an array of numbers, not str"),
        ({"x1": None}, TypeError, "not NoneType"),
        ({"x1": [[1, 2], [3]]}, TypeError, "not an array of numbers"),
        ({"x1": torch.tensor(1.0)}, ValueError, "single number"),
        ({"x1": X * 1j}, TypeError, "complex"),
        ({"x1": X.to_sparse()}, TypeError, "dense"),
        ({"x1": np.ma.masked_less(X.numpy(), 0)}, ValueError, "masked"),
        ({"model": None}, TypeError, "module or a function, not NoneType"),
        ({"model": nn.Linear}, TypeError, "the class Linear itself"),
        ({"model": nn.LazyLinear(1)}, ValueError, "'weight' is not initialised"),
    ],
)
def test_wrong_arguments(net, options, kind, message):
    with refused(kind, message):
        ntkit.ntk(**{"model": net, "x1": X, **options})


@pytest.mark.parametrize(
    ("finish", "kind", "message"),
    [
        (lambda y: {"rgb": y}, TypeError, r"lambda x: model\(x\)\['rgb'\]"),
        (lambda y: None, TypeError, "returned NoneType"),
        (lambda y: y.sum(), ValueError, r"one row per sample.*gave \(\)"),
        (lambda y: y[1:], ValueError, r"gave \(19, 1\)"),
        (lambda y: y * 1j, TypeError, "complex"),
        (lambda y: y.missing, ValueError, "AttributeError"),
        (lambda y: y.exp().add_(1), ValueError, "cannot differentiate.*inplace"),
    ],
)
def test_wrong_output(net, finish, kind, message):
    with refused(kind, message):
        ntkit.ntk(lambda x: finish(net(x)), X)


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda k: k @ torch.ones(19), ValueError, r"must be \(20,\) or \(20, k\)"),
        (lambda k: k @ torch.full((20,), math.nan), ValueError, "v has NaN in row 0"),
        (lambda k: k @ torch.full((20,), 3e38), ValueError, "product overflows float32"),
        (lambda k: k.rows([0, 20]), ValueError, "row 20 is out of range for 20 rows"),
        (lambda k: k.rows(np.array([2**64 - 1], "u8")), ValueError, "out of range"),
        (lambda k: torch.ones(20, 2) @ k, ValueError, r"shape \(20, 2\), and must be \(k, 20\)"),
        (lambda k: k.rows([0.5]), TypeError, "integers"),
        (lambda k: k.rows([True]), ValueError, "mask"),
        (lambda k: k.cross(X), TypeError, "another Kernel"),
        (
            lambda k: k.cross(ntkit.Kernel(nn.Linear(2, 1), X, outputs="trace")),
            ValueError,
            "outputs",
        ),
        (lambda k: ntkit.Kernel(nn.Linear(2, 1), X, outputs="full"), ValueError, "outputs must be"),
    ],
)
def test_wrong_use_of_a_kernel(net, call, kind, message):
    with refused(kind, message):
        call(ntkit.Kernel(net, X))


@pytest.mark.parametrize(
    "fault",
    [
        torch.OutOfMemoryError("CUDA out of memory"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED"),
        MemoryError(),
        None,
    ],
)
@pytest.mark.parametrize("where", ["forward", "backward"])
def test_running_out_of_memory_is_called_that(where, fault):
    def fail(*_):
        if fault is None:
            torch.empty(2**50)
        raise fault

    def model(x):
        y = layer(x).sin()
        fail() if where == "forward" else y.register_hook(fail)
        return y.cos()

    layer = torch.nn.Linear(2, 1)
    with pytest.raises(MemoryError, match=r"ran out of memory.*memory_budget") as caught:
        ntkit.ntk(model, torch.ones(3, 2))
    assert isinstance(caught.value, ntkit.NTKError)
