"""Which parameters `cross` pairs. A warning that no test expects is an error."""

import copy
import pickle

import pytest
import torch
from torch import nn

import ntkit
import oracle
from oracle import assert_close, points
from products import jacobian_of
from tools import ROOT

X, Y = points(30, 2), points(3, 2, seed=1)


def mlp(*widths):
    return ntkit.MLP(widths or [2, 4, 4, 2], "tanh", dtype=torch.float64, seed=None)


def tensors(*shapes):
    return [nn.Parameter(torch.randn(shape, dtype=torch.float64)) for shape in shapes]


@pytest.fixture(params=["file", "pickle"])
def stored(request, tmp_path):
    def through_a_file(kernel):
        kernel.save(tmp_path / "kernel")
        return ntkit.load(tmp_path / "kernel")

    return through_a_file if request.param == "file" else lambda k: pickle.loads(pickle.dumps(k))


@pytest.mark.parametrize("budget", [4000, 1e9])
def test_a_stored_kernel_pairs_by_name(stored, route, budget):
    net = mlp()
    with ntkit.memory_budget(budget):
        kernel = ntkit.Kernel(net, X)
    live, expected = ntkit.Kernel(route(net), Y), oracle.kernel(net, X, Y)
    for twin in (stored(kernel), copy.deepcopy(kernel)):
        assert_close(twin.cross(live), expected)
        assert_close(live.cross(twin), expected.T)
        assert_close(twin.cross(stored(live)), expected)
        assert_close(sum(layer.cross(live) for layer in twin.by_layer().values()), expected)


def test_kernels_of_earlier_commits():
    folder = ROOT / "tests/reference/stored"
    net, x = ntkit.MLP([2, 3, 2], dtype=torch.float64), ntkit.grid(2, 2, dtype=torch.float64)
    first = pickle.loads((folder / "kernel_407a590.pickle").read_bytes())
    assert_close(first.cross(ntkit.Kernel(net, Y)), oracle.kernel(net, x, Y))
    data = (folder / "kernels_92ab391.pickle").read_bytes()
    for name, (kernel, entries, _) in pickle.loads(data).items():
        expected = torch.tensor(entries, dtype=torch.float64)
        tolerance = 1e-6 if name == "float32 factors" else 1e-12
        assert_close(kernel.cross(pickle.loads(data)[name][0]), expected, tolerance)


def test_a_name_with_two_shapes_is_refused(stored):
    with pytest.raises(ntkit.NTKError, match=r"'layers.0.weight' changed shape.*\(4, 2\) and \(5"):
        stored(ntkit.Kernel(mlp(), X)).cross(ntkit.Kernel(mlp(2, 5, 2), X))


def test_nameless_tensors_pair_by_a_shape_that_only_one_has(stored):
    a, b = tensors((2, 3), (3, 1))

    def model(x):
        return torch.sin(x @ a) @ b

    kernel, expected = stored(ntkit.Kernel(model, X)), oracle.kernel(model, X, Y, [a, b])
    for params in (None, [b, a], {"a": a, "b": b}):
        assert_close(kernel.cross(ntkit.Kernel(model, Y, params=params)), expected)


def test_nameless_tensors_of_one_shape_are_refused_unless_identity_tells(stored):
    a, b = tensors((2, 2), (2, 2))
    one, other = (lambda x: torch.sin(x @ a) @ b), (lambda x: torch.sin(x @ b) @ a)
    kernel, live = ntkit.Kernel(one, X), ntkit.Kernel(other, Y)
    with pytest.raises(ntkit.NTKError, match=r"no name of its own.*params="):
        stored(kernel).cross(live)
    assert_close(copy.deepcopy(kernel).cross(live), oracle.kernel(one, X, Y, [a, b], other))
    twin = stored(kernel)
    assert_close(twin.cross(twin), oracle.kernel(one, X, None, [a, b]))
    with pytest.raises(ntkit.NTKError, match="no name of its own"):
        stored(ntkit.Kernel(lambda x: x @ a, X, params=[a, b])).cross(
            ntkit.Kernel(lambda x: x @ b, X, params=[a, b])
        )


def test_a_nameless_tensor_is_not_taken_for_any_bias(stored):
    layer, (gain,) = nn.Linear(2, 1).double(), tensors((1,))
    with pytest.raises(ntkit.NTKError, match="no name of its own"):
        stored(ntkit.Kernel(lambda x: gain * x[:, :1], X)).cross(ntkit.Kernel(layer, X))


def test_heads_on_one_trunk_stay_apart_when_pickled_or_copied_together():
    trunk = mlp()
    one, other = (nn.Sequential(trunk, mlp(2, 1)) for _ in range(2))
    kernels = ntkit.Kernel(one, X), ntkit.Kernel(other, Y)
    expected = oracle.kernel(one, X, Y, list(trunk.parameters()), other)
    for left, right in (kernels, pickle.loads(pickle.dumps(kernels)), copy.deepcopy(kernels)):
        assert_close(left.cross(right), expected)
    left, model, right = copy.deepcopy((kernels[0], other, kernels[1]))
    for columns in (right, kernels[1], ntkit.Kernel(model, Y)):
        assert_close(left.cross(columns), expected)


def test_a_copy_of_a_function_in_chunks():
    net = mlp()
    chosen = [net.layers[1].weight]
    with ntkit.memory_budget(6000):
        kernel = ntkit.Kernel(lambda x: net(x), X, params=chosen)
    assert len(jacobian_of(kernel).ranges) > 1
    assert_close(copy.deepcopy(kernel).cross(kernel), oracle.kernel(net, X, None, chosen))


def test_nothing_in_common_gives_zeros_and_a_remedy(stored):
    net = mlp()
    kernel = ntkit.Kernel(net, Y)
    for left, right, remedy in [
        (kernel, copy.deepcopy(net), "same model object"),
        (copy.deepcopy(kernel), mlp(), "same model object"),
        (stored(kernel), nn.Sequential(net), "same names"),
    ]:
        with pytest.warns(UserWarning, match=f"share no parameter.*{remedy}"):
            assert torch.equal(left.cross(ntkit.Kernel(right, Y)), torch.zeros(6, 6).double())


def test_a_parameter_that_may_be_on_both_sides_is_not_dropped_silently(stored):
    trunk, head = mlp(), mlp(2, 1)
    net = nn.Sequential(trunk, head)
    kernel, shared = ntkit.Kernel(net, X), oracle.kernel(net, X, Y, list(trunk.parameters()))
    with pytest.warns(UserWarning, match="its own copy of '1.layers.0"):
        found = kernel.cross(ntkit.Kernel(nn.Sequential(trunk, copy.deepcopy(head)), Y))
    assert_close(found, shared)
    with pytest.warns(UserWarning, match="'1.layers.0.*'2.layers.0"):
        found = stored(kernel).cross(ntkit.Kernel(nn.Sequential(trunk, nn.Identity(), head), Y))
    assert_close(found, shared)
