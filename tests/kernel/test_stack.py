"""`ntkit.stack`, against the rows of J from autograd."""

import copy
import functools
import json
import pickle
import zipfile

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import ntkit
import wild_zoo
from ntkit.backend.cpu import CpuBackend
from ntkit.kernel import disk
from oracle import assert_close, points
from products import jacobian_of
from stacks import WEIGHTS, Problem, joint_jacobian


def check(kernel, expected, tolerance=1e-12):
    size = len(expected)
    v, rows = points(size, 3, seed=9), [size - 1, 0, size // 2, size // 3, 0]
    dense = kernel.dense()
    assert kernel.shape == expected.shape and torch.equal(dense, dense.T)
    assert_close(dense, expected, tolerance)
    assert_close(kernel @ v, expected @ v, tolerance)
    assert_close(kernel.jvp(kernel.vjp(v)), expected @ v, tolerance)
    assert_close(kernel.rows(rows), expected[rows], tolerance)
    assert_close(kernel.diagonal(), expected.diagonal(), tolerance)


@functools.cache
def problem_with_kernel(counts=(5, 7, 3, 2)):
    problem = Problem(counts)
    rows = problem.jacobian()
    return problem, rows @ rows.T


def test_unequal_points_outputs_and_parameters(backend):
    problem, expected = problem_with_kernel()
    check(ntkit.stack(problem.kernels(backend=backend), WEIGHTS), expected)


@pytest.mark.parametrize("chunked", [(), (0, 1)])
def test_every_method(chunked, tmp_path):
    problem, expected = problem_with_kernel((30, 15, 3, 2))
    kernels = problem.kernels(chunked)
    assert [len(jacobian_of(k).ranges) > 1 for k in kernels] == [i in chunked for i in range(4)]
    kernel, v = ntkit.stack(kernels, WEIGHTS), points(len(expected))
    check(kernel, expected)
    assert_close(kernel.trace(), expected.trace())
    assert_close(v @ kernel, v @ expected)
    assert_close(np.asarray(kernel), expected)
    assert_close(kernel.to_scipy() @ v.numpy(), expected @ v)
    assert_close(np.array(kernel.dense(tmp_path / "K.npy")), expected)
    out = torch.zeros(len(expected), 2 * len(expected), dtype=torch.float64)
    assert_close(kernel.dense(out[:, ::2].T), expected)
    assert not out[:, 1::2].any()
    assert_close(kernel.cross(kernel), expected)
    assert_close(kernel.cross(kernels[2]), expected[:, 105:108])
    assert_close(kernels[0].cross(kernel), expected[:60] / 3)
    layers = kernel.by_layer()
    assert len(layers) == 6
    assert_close(sum(layer.dense() for layer in layers.values()), expected)
    check(copy.deepcopy(kernel), expected)
    assert_close(copy.deepcopy(kernel).cross(kernels[2]), expected[:, 105:108])

    kernel.save(tmp_path / "K.ntk")
    with zipfile.ZipFile(tmp_path / "K.ntk") as archive:
        assert json.loads(archive.read("ntkit-kernel.json")) == {"version": 1}
    with ntkit.memory_budget(2e4):
        in_file = ntkit.load(tmp_path / "K.ntk")
    for loaded in (ntkit.load(tmp_path / "K.ntk"), in_file):
        check(loaded, expected)
        assert_close(loaded.cross(kernel), expected)
        check(ntkit.stack([loaded], [2]), 4 * expected)


def test_pickles_hold_factors_or_models_member_by_member():
    net, xs = ntkit.MLP([2, 8, 8, 2], dtype=torch.float64), [points(40, 2), points(3, 2, seed=1)]
    functions = [net, lambda x: net(x).square().sum(1)]
    rows = joint_jacobian(functions, xs, list(net.parameters()), [2, 3])
    with ntkit.memory_budget(1.5e4):
        chunked, local = (ntkit.Kernel(function, xs[0]) for function in functions)
    held = ntkit.Kernel(functions[1], xs[1])
    kernel = ntkit.stack([chunked, held], [2, 3])
    once, partner = pickle.loads(pickle.dumps([kernel, held]))
    assert len(jacobian_of(once).ranges) > 2
    check(pickle.loads(pickle.dumps(once)), rows @ rows.T)
    for other in (held, partner):
        assert_close(once.cross(other), rows @ rows[80:].T / 3)
    layers = pickle.loads(pickle.dumps(kernel.by_layer()))
    assert_close(sum(layer.dense() for layer in layers.values()), rows @ rows.T)
    assert held.__getstate__()["version"] == 3
    with pytest.raises(ntkit.NTKError, match="Make the kernel again"):
        ntkit.min_eigenvalue(pickle.loads(pickle.dumps(ntkit.stack([held]))))
    with pytest.raises(ntkit.NTKError, match=r"Use kernel\.save"):
        pickle.dumps(ntkit.stack([held, local]))


@settings(max_examples=15)
@given(st.data())
def test_any_nesting_of_any_members(data):
    kernels, rows = _members()

    def draw(depth):
        if depth == 0 or (depth == 1 and data.draw(st.booleans())):
            i = data.draw(st.integers(0, 3))
            return kernels[i], rows[i]
        drawn = [draw(depth - 1) for _ in range(data.draw(st.integers(1, 3)))]
        weights = [data.draw(st.sampled_from([1, 0, -2, 0.3, 17.0])) for _ in drawn]
        # The residual links the two networks, which are otherwise taken for copies.
        drawn, weights = [*drawn, (kernels[1], rows[1])], [*weights, 0.1]
        joined = torch.cat([w * own for w, (_, own) in zip(weights, drawn, strict=True)])
        return ntkit.stack([kernel for kernel, _ in drawn], weights), joined

    kernel, joined = draw(2)
    check(kernel, joined @ joined.T)


@functools.cache
def _members():
    problem = Problem()
    return problem.kernels(), problem.jacobian([1] * 4).split([10, 21, 3, 2])


@pytest.mark.parametrize(
    "name", ["deep sdf", "hash grid", "wire", "table tied to the head", "experts", "spectral norm"]
)
def test_every_form_of_factors(name):
    net, xs = wild_zoo.MODELS[name][0](), [points(4, 3), points(5, 3, seed=1)]
    functions = [net, lambda x: (net(x) * net(x / 2)).sum(1)]
    rows = joint_jacobian(functions, xs, [p for p in net.parameters() if p.requires_grad], [3, 0.1])
    check(ntkit.stack(map(ntkit.Kernel, functions, xs), [3, 0.1]), rows @ rows.T, 1e-11)


def test_normalised_weights_at_two_values():
    """Their blocks have one form, and must not be joined into one with the first's directions."""
    net, x = wild_zoo.MODELS["weight norm"][0](), points(6, 3)
    kernels, rows = [], []
    for _ in range(2):
        kernels.append(ntkit.Kernel(wild_zoo.shaken(net), x))
        rows.append(joint_jacobian([net], [x], list(net.parameters()), [1]))
    kernel, expected = ntkit.stack(kernels), torch.cat(rows) @ torch.cat(rows).T
    check(kernel, expected)
    assert torch.equal(ntkit.select(kernel, 20), ntkit.select(expected, 20))


def test_one_triangle_goes_straight_into_the_result(monkeypatch):
    problem, _ = problem_with_kernel()
    kernels, calls, assemble = problem.kernels(), [], CpuBackend.assemble

    def noted(self, terms, out, symmetric, progress=None):
        calls.append((len(terms), tuple(out.shape), symmetric, out.untyped_storage().data_ptr()))
        assemble(self, terms, out, symmetric, progress)

    monkeypatch.setattr(CpuBackend, "assemble", noted)
    kernels[0].dense()
    alone = calls.pop()[0]
    result = ntkit.stack(kernels[:3], WEIGHTS[:3]).dense()
    sides = [(5, 2), (7, 3), (3, 1)]
    expected = [((*sides[i], *sides[j]), i == j) for i in range(3) for j in range(i + 1)]
    assert [call[1:3] for call in calls] == expected
    assert {call[3] for call in calls} == {result.untyped_storage().data_ptr()}
    assert calls[0][0] == alone  # A weighted bias still shares its weight's term.


def test_a_short_first_member_does_not_shrink_the_tiles_of_a_file(tmp_path, monkeypatch):
    net, tiles = ntkit.MLP([2, 4, 1]), []
    kernel = ntkit.stack([ntkit.Kernel(net, points(n, 2, seed=n)) for n in (2, 100)])
    monkeypatch.setattr(disk, "checksum", lambda entries, tile: tiles.append(tile) or 0)
    kernel.dense(tmp_path / "K.npy")
    assert len(tiles) == 1


@pytest.mark.parametrize("outputs", ["matrix", "trace"])
def test_equal_outputs_keep_their_samples(outputs):
    net, x = ntkit.MLP([2, 8, 3], dtype=torch.float64), points(9, 2)
    kernel = ntkit.stack([ntkit.Kernel(net, own, outputs=outputs) for own in x.split(5)], [1, 3])
    rows = joint_jacobian([net] * 2, x.split(5), list(net.parameters()), [1, 3])
    rows = rows.view(9, -1) if outputs == "trace" else rows
    y = points(9, 3)
    assert_close(kernel.dense(), rows @ rows.T)
    found = ntkit.solve(kernel, y, ridge=1.0).solution.view(len(rows), -1)
    assert_close(kernel @ found + found, y.view_as(found), 1e-10)
    if outputs == "trace":
        with pytest.raises(ntkit.NTKError, match=r"kernels\[0\] sums over 3 outputs"):
            ntkit.stack([kernel, ntkit.Kernel(net, x)])


def test_precisions_kinds_and_empty_members(tmp_path):
    net, x = ntkit.MLP([2, 8, 2]), points(6, 2, dtype=torch.float32)
    narrow, wide = ntkit.Kernel(net, x[:4].numpy()), ntkit.Kernel(net, x[4:], dtype=torch.float64)
    empty = ntkit.Kernel(lambda x: net(x)[:, 0], x[:0])
    assert type(ntkit.stack([narrow, narrow]).dense()) is np.ndarray
    assert ntkit.stack([empty, empty]).dense().shape == (0, 0)
    kernel = ntkit.stack([empty, narrow, empty, wide], torch.tensor([5, 3, 0, 1]))
    twin = copy.deepcopy(net).double()
    rows = joint_jacobian([twin] * 2, x.double().split(4), list(twin.parameters()), [3, 1])
    kernel.save(tmp_path / "K.ntk")
    for own in (kernel, ntkit.load(tmp_path / "K.ntk")):
        assert own.dtype == torch.float64
        check(own, rows @ rows.T, 1e-5)
        assert_close(own.dense()[8:, 8:], rows[8:] @ rows[8:].T)


def test_names_are_those_of_the_kernel_that_knows_most():
    problem, _ = problem_with_kernel()
    kernels = problem.kernels()
    assert ntkit.stack(kernels).coverage == kernels[1].coverage
    assert ntkit.stack([kernels[3], kernels[3]]).coverage == kernels[3].coverage
    assert set(ntkit.stack([kernels[3], kernels[0]]).coverage.values()) == {"fused"}


def test_copies_of_a_model_are_kept_apart_with_a_warning(tmp_path):
    net, x = ntkit.MLP([2, 4, 1], dtype=torch.float64), points(3, 2)
    one, other = (ntkit.Kernel(own, x) for own in (net, copy.deepcopy(net)))
    with pytest.warns(UserWarning, match=r"kernels\[0\] and kernels\[1\].*share no parameter"):
        kernel = ntkit.stack([one, other])
    check(kernel, torch.block_diag(one.dense(), one.dense()))
    assert list(kernel.coverage) == [*one.coverage, *(f"1:{name}" for name in one.coverage)]
    assert_close(other.jvp(kernel.vjp(x.T.flatten())), other @ x[:, 1])

    one.save(tmp_path / "K.ntk")
    loaded = ntkit.load(tmp_path / "K.ntk")
    check(ntkit.stack([loaded, other]), one.dense().repeat(2, 2))
    for order in ([loaded, one, other], [one, other, loaded]):
        with pytest.raises(ntkit.NTKError, match="could be either of two parameters"):
            ntkit.stack(order)


def test_kernels_that_were_pickled_together_keep_two_networks_apart():
    net, x = ntkit.MLP([2, 4, 1], dtype=torch.float64), points(3, 2)
    twin = copy.deepcopy(net)
    functions = [net, twin, lambda x: net(x) * twin(2 * x)]
    rows = joint_jacobian(functions, [x] * 3, [*net.parameters(), *twin.parameters()], [1] * 3)
    kernels = pickle.loads(pickle.dumps([ntkit.Kernel(own, x) for own in functions]))
    check(kernel := ntkit.stack(kernels), rows @ rows.T)
    assert_close(kernel.cross(kernels[1]), rows @ rows[3:6].T)


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
def test_under_the_callers_modes(mode):
    problem, expected = problem_with_kernel()
    kernels = problem.kernels()
    with mode():
        check(kernel := ntkit.stack(kernels, WEIGHTS), expected)
        least = ntkit.min_eigenvalue(kernel)
    check(kernel, expected)
    assert least == ntkit.min_eigenvalue(kernel)


def test_disjoint_and_nameless_parameters():
    a, b, c = (nn.Parameter(points(2, seed=i)) for i in range(3))
    functions = [lambda x: (x @ a).sin(), lambda x: (x @ b).sin() * (x @ c), lambda x: x @ c]
    xs = [points(3, 2, seed=i) for i in range(3)]
    rows = joint_jacobian(functions, xs, [a, b, c], [1, 1, 1])
    kernel = ntkit.stack(map(ntkit.Kernel, functions, xs))
    check(kernel, rows @ rows.T)
    assert len(kernel.coverage) == 3


def test_a_stack_of_live_and_stored_members_pairs_with_both(tmp_path):
    net, x = ntkit.MLP([2, 4, 1], dtype=torch.float64), points(3, 2)
    whole, some = ntkit.Kernel(net, x), ntkit.Kernel(net, x, params=net.layers[0].parameters())
    whole.save(tmp_path / "K.ntk")
    loaded = ntkit.load(tmp_path / "K.ntk")
    for other in (whole, loaded):
        found = ntkit.stack([some, loaded]).cross(other)
        assert_close(found, torch.cat([some.dense(), whole.dense()]))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda k: ntkit.stack(k), "a list of Kernels, not Kernel"),
        (lambda k: ntkit.stack({"edge": k}), "a list of Kernels, not dict"),
        (lambda k: ntkit.stack([]), "at least one"),
        (lambda k: ntkit.stack([k, k.dense()]), r"kernels\[1\] is Tensor"),
        (lambda k: ntkit.stack([k, k], [1]), "1 weight for 2 kernels"),
        (lambda k: ntkit.stack([k], 2.0), "one number for each kernel"),
        (lambda k: ntkit.stack([k], torch.tensor(2.0)), "one number for each kernel"),
        (lambda k: ntkit.stack([k], [torch.ones(3)]), "must be one number"),
        (lambda k: ntkit.stack([k], [None]), r"weights\[0\] must be"),
        (lambda k: ntkit.stack([k], [1j]), "complex"),
        (lambda k: ntkit.stack([k, k], [1, float("nan")]), r"weights\[1\] is nan"),
        (lambda k: ntkit.stack([k], [1e20]), "overflow float32"),
        (lambda k: ntkit.stack([k], [1e300]), "overflow float32"),
        (lambda k: ntkit.stack([ntkit.stack([k], [1e10])], [1e10]), "overflow float32"),
        (lambda k: ntkit.stack([k], [1e-30]), "too small for float32"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ntkit.NTKError, match=message):
        call(ntkit.Kernel(nn.Linear(2, 1), torch.ones(3, 2)))
