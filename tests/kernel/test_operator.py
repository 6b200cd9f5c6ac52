import math
import operator

import numpy as np
import pytest
import torch
from scipy.sparse.linalg import eigsh
from torch import nn

import ntkit
import oracle
import zoo
from oracle import assert_close, points

MODELS = {**zoo.CHAINS, **zoo.OTHERS}


@pytest.mark.parametrize("outputs", ["matrix", "trace"])
@pytest.mark.parametrize("name", MODELS)
def test_every_method_matches_autograd(name, outputs):
    model, x, other = MODELS[name](), points(7, 3), points(4, 3, seed=1)
    kernel, expected = (
        ntkit.Kernel(model, x, outputs=outputs),
        oracle.kernel(model, x, outputs=outputs),
    )
    v = points(len(expected), 3)
    assert kernel.shape == expected.shape
    assert_close(kernel.dense(), expected)
    assert_close(kernel.diagonal(), expected.diagonal())
    assert_close(kernel.trace(), expected.trace())
    assert_close(kernel @ v, expected @ v)
    assert_close(kernel @ v[:, 0], expected @ v[:, 0])
    assert_close(v.T @ kernel, v.T @ expected)
    assert_close(kernel.rows([5, 0, -1, 5]), expected[[5, 0, -1, 5]])
    assert_close(sum(layer.dense() for layer in kernel.by_layer().values()), expected)
    assert_close(
        kernel.cross(ntkit.Kernel(model, other, outputs=outputs)),
        oracle.kernel(model, x, other, outputs=outputs),
    )


@pytest.mark.parametrize(
    "indices",
    [3, -2, [], slice(1, None, 3), range(2), np.array([[0, 1], [9, 2]]), torch.arange(10) % 3 == 0],
)
def test_rows_index_as_the_dense_kernel_does(backend, indices):
    kernel = ntkit.Kernel(zoo.CHAINS["sine"](), points(5, 3), backend=backend)
    assert_close(kernel.rows(indices), kernel.dense()[indices])


def test_layers_are_named_and_are_their_parameters_own_kernels():
    net, x = ntkit.MLP([2, 4, 3, 2], dtype=torch.float64), points(5, 2)
    layers = ntkit.Kernel(net, x).by_layer()
    assert list(layers) == ["layers.0", "layers.1", "layers.2"]
    assert layers["layers.1"].coverage == {"layers.1.weight": "fused", "layers.1.bias": "fused"}
    for kernel, layer in zip(layers.values(), net.layers, strict=True):
        assert_close(kernel.dense(), oracle.kernel(net, x, parameters=list(layer.parameters())))

    w, b = net.layers[0].parameters()
    assert list(ntkit.Kernel(lambda x: x @ w.T + b, x).by_layer()) == ["parameter 0 (4×2)"]
    named = {"W": net.layers[1].weight, "b": net.layers[1].bias}
    assert list(ntkit.Kernel(lambda x: net(x), x, params=named).by_layer()) == ["W"]


def test_coverage():
    net = zoo.two_layers(lambda m, x: m.b(m.a(x).sin()), spare=(2,))
    net.a.bias.requires_grad_(False)
    assert ntkit.Kernel(net, points(3, 3)).coverage == {
        "spare": "unused",
        "a.weight": "fused",
        "a.bias": "frozen",
        "b.weight": "fused",
        "b.bias": "fused",
    }


def test_is_a_snapshot():
    table = points(6, 3, seed=2)
    net = zoo.two_layers(lambda m, x: m.b(m.a(x).sin() + m.c(table)), c=nn.Linear(3, 5))
    for model in (net, zoo.CHAINS["sine"]()):
        x = points(6, 3)
        kernel = ntkit.Kernel(model, x)
        before = kernel.dense()
        with torch.no_grad():
            for tensor in (x, table, *model.parameters()):
                tensor.mul_(2)
        assert torch.equal(kernel.dense(), before)


def test_cross_between_a_network_and_its_residual():
    net, x, y = ntkit.MLP([2, 6, 6, 2], "sin", 2, dtype=torch.float64), points(5, 2), points(3, 2)

    def residual(x):
        return zoo.laplacian(net, x)

    actual = ntkit.Kernel(net, x).cross(ntkit.Kernel(residual, y))
    assert_close(actual, oracle.kernel(net, x, y, other=residual))


def test_residual_known_by_hand():
    a, w = (nn.Parameter(torch.ones(1, 1).double()) for _ in range(2))
    x = torch.tensor([[math.pi / 2]], dtype=torch.float64)
    u = ntkit.Kernel(lambda x: torch.sin(x @ w) @ a, x)
    r = ntkit.Kernel(lambda x: zoo.laplacian(lambda y: torch.sin(y @ w) @ a, x), x)
    values = [u.dense().item(), u.cross(r).item(), r.dense().item()]
    assert values == pytest.approx([1, -1, 5], rel=1e-14)


@pytest.mark.parametrize("name", zoo.CHAINS)
def test_cross_pairs_the_two_routes_and_the_two_precisions(name):
    net, x = zoo.CHAINS[name](), points(4, 3)
    swept, captured = ntkit.Kernel(net, x, dtype=torch.float32), ntkit.Kernel(lambda x: net(x), x)
    actual = swept.cross(captured)
    assert actual.dtype == torch.float64
    assert_close(actual, oracle.kernel(net, x), 1e-5)


def test_cross_of_unrelated_models_is_zero():
    one, other = (ntkit.Kernel(nn.Linear(2, n), points(3, 2)) for n in (1, 2))
    with pytest.warns(UserWarning, match="share no parameter"):
        assert torch.equal(one.cross(other), torch.zeros(3, 6))


def test_numpy_takes_a_kernel_for_its_matrix(monkeypatch):
    net, x = ntkit.MLP([2, 5, 2], dtype=torch.float64), points(4, 2)
    kernel, expected = ntkit.Kernel(net, x), oracle.kernel(net, x)
    assert_close(np.asarray(kernel), expected)
    assert np.array(kernel, np.float32).dtype == kernel.__array__(np.float32).dtype == np.float32
    with pytest.raises(ValueError, match="copy=False"):
        kernel.__array__(copy=False)
    with pytest.raises(MemoryError, match=r"1,000,000 × 1,000,000 float32 kernel needs 4\.0 TB"):
        np.asarray(ntkit.Kernel(nn.Linear(1, 1), torch.zeros(10**6, 1)))
    monkeypatch.setattr(ntkit.Kernel, "__array__", lambda *_, **__: pytest.fail("it was formed"))
    assert_close(np.eye(8) @ kernel, expected)


def test_arrays_in_arrays_out_and_scipy():
    kernel = ntkit.Kernel(ntkit.MLP([2, 16, 1], dtype=torch.float64), points(30, 2).numpy())
    dense, v = kernel.dense(), np.arange(30)
    for result in (dense, kernel.diagonal(), kernel.rows([1]), kernel @ v, v @ kernel):
        assert type(result) is np.ndarray
    assert type(kernel.trace()) is np.float64
    top = eigsh(kernel.to_scipy(), k=2, v0=np.ones(30), return_eigenvectors=False)
    assert_close(np.sort(top), np.linalg.eigvalsh(dense)[-2:])


def test_empty_kernel(route):
    kernel = ntkit.Kernel(route(ntkit.MLP([2, 3, 2])), points(0, 2))
    assert kernel.shape == kernel.dense().shape == kernel.rows([]).shape == (0, 0)
    assert (kernel @ torch.ones(0)).shape == kernel.diagonal().shape == (0,)
    assert kernel.trace() == 0


def test_a_million_rows_need_no_matrix():
    x = ntkit.grid(1024, 1024, dtype=torch.float64)
    kernel = ntkit.Kernel(nn.Linear(2, 1).double(), x)
    assert_close(kernel @ x[:, 0], x @ (x.T @ x[:, 0]) + x[:, 0].sum())
    assert_close(kernel.rows(-1), x @ x[-1] + 1)


def test_is_a_snapshot_of_activations_that_the_user_holds():
    net, x = zoo.CHAINS["sine"](), points(4, 3)
    features = net.a(x)
    kernel = ntkit.Kernel(lambda _: net.b(features), x)
    before = kernel.dense()
    features.mul_(2)
    assert torch.equal(kernel.dense(), before)


@pytest.mark.parametrize("operation", [operator.add, operator.sub, operator.mul, operator.truediv])
def test_arithmetic_names_what_to_use_instead(operation):
    kernel = ntkit.Kernel(ntkit.MLP([2, 4, 1]), points(3, 2))
    for other in (np.eye(3), torch.eye(3), 2, np.float32(2), kernel):
        for pair in ((kernel, other), (other, kernel)):
            with pytest.raises(ntkit.NTKError, match=r"kernel.dense\(\).*ridge"):
                operation(*pair)
