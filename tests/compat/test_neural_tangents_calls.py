"""Paired keywords, nests and `vmap_axes`, against row-by-row autograd."""

import functools

import numpy as np
import pytest
import torch
from torch import nn

import ntkit
import oracle
from ntkit.compat import neural_tangents as nt
from oracle import assert_close, points

PARAMS = {"w": points(3, 5).requires_grad_(), "v": points(5, 2, seed=1).requires_grad_()}
X1, X2 = points(4, 3, seed=2), points(3, 3, seed=3)


def f(params, x, gain=1.0):
    return (gain * x @ params["w"]).sin() @ params["v"]


def expected(one, x1, other, x2, params=PARAMS):
    """Return (N, M, O, O) between two functions of x."""
    return oracle.full_kernel(one, x1, x2, list(params.values()), other)


def with_gain(gain):
    return functools.partial(f, PARAMS, gain=gain)


@pytest.mark.parametrize("x2", [X1, X1.clone(), X2], ids=["same", "equal", "other"])
@pytest.mark.parametrize("per_sample", [False, True])
@pytest.mark.parametrize("declared", [False, True])
def test_a_pair_is_split_in_every_function(x2, per_sample, declared):
    gain = (points(4, 1), points(len(x2), 1, seed=5)) if per_sample else (1.0, 3.0)
    one, other = map(with_gain, gain)
    ntk, nngp = expected(one, X1, other, x2), torch.einsum("na,mb->nmab", one(X1), other(x2))
    vmap_axes = (0, 0, {"gain": 0} if per_sample else {}) if declared else None
    ntk_fn = nt.empirical_ntk_fn(f, (), vmap_axes=vmap_axes)
    for function in (ntk_fn, nt.batch(ntk_fn, 2), nt.batch(functools.partial(ntk_fn), 2)):
        assert_close(function(X1, x2, PARAMS, gain=gain), ntk)
    assert_close(nt.empirical_nngp_fn(f, ())(X1, x2, PARAMS, gain=gain), nngp)
    both = nt.empirical_kernel_fn(f, (), vmap_axes=vmap_axes)(X1, x2, None, PARAMS, gain=gain)
    assert_close(torch.stack(both), torch.stack([nngp, ntk]))
    v = points(len(x2), 2)
    product = nt.empirical_ntk_vp_fn(f, X1, x2, PARAMS, gain=gain)(v)
    assert_close(product, torch.einsum("nmab,mb->na", ntk, v))


def test_a_pair_without_x2():
    ntk_fn, first = nt.empirical_ntk_fn(f, ()), expected(with_gain(2.0), X1, None, None)
    with pytest.warns(UserWarning, match="only the first half of gain"):
        assert_close(ntk_fn(X1, None, PARAMS, gain=(2.0, 3.0)), first)
    for function in (ntk_fn, nt.batch(ntk_fn, 2)):
        for gain in ((2.0, None), (2.0, 2.0)):
            assert_close(function(X1, None, PARAMS, gain=gain), first)
    both = expected(with_gain(2.0), X1, with_gain(3.0), X1)
    assert_close(nt.batch(ntk_fn, 2)(X1, None, PARAMS, gain=(2.0, 3.0)), both)


@pytest.mark.parametrize("gains", [[1.0, 2.0], (1.0, 1.0, 1.0)])
def test_only_a_tuple_of_two_is_split(gains):
    ntk_fn = nt.empirical_ntk_fn(lambda p, x, gains: f(p, x, sum(gains)), ())
    assert_close(ntk_fn(X1, X2, PARAMS, gains=gains), expected(with_gain(3.0), X1, None, X2))


def test_the_keyword_rng():
    ntk_fn, one = nt.empirical_ntk_fn(lambda p, x, rng: f(p, x, rng), ()), with_gain(1)
    assert_close(ntk_fn(X1, X2, PARAMS, rng=(1, 2)), expected(one, X1, with_gain(2), X2))
    with pytest.warns(UserWarning, match="x2 equals x1"):
        assert_close(ntk_fn(X1, X1.clone(), PARAMS, rng=(1, 2)), expected(one, X1, None, None))
    with pytest.warns(UserWarning, match="both get this rng"):
        assert_close(ntk_fn(X1, X2, PARAMS, rng=1), expected(one, X1, None, X2))


def nest(x):
    return {"head": x[:, :1], "tail": [x[:, 1:], None], "shared": torch.tensor([2.0]).double()}


def nested_f(params, x):
    y = f(params, torch.cat([x["head"], x["tail"][0]], 1), x["shared"])
    return y, {"square": [y[:, :1] ** 2, None], "constant": x["head"]}


HEADS = [
    (lambda k: k[0], with_gain(2.0)),
    (lambda k: k[1]["square"][0], lambda x: with_gain(2.0)(x)[:, :1] ** 2),
    (lambda k: k[1]["constant"], lambda x: x[:, :1] + 0 * PARAMS["v"].sum()),
]


@pytest.mark.parametrize("x2", [None, X2])
@pytest.mark.parametrize("vmap_axes", [None, ({"shared": None, "tail": 0, "head": -2}, 0, {})])
def test_nested_inputs_and_outputs(x2, vmap_axes):
    second = (None, None) if x2 is None else nest(x2)
    both = nt.empirical_kernel_fn(nested_f, (), (), vmap_axes)(nest(X1), second, None, PARAMS)
    mean = nt.empirical_ntk_fn(nested_f, vmap_axes=vmap_axes)(nest(X1), second, PARAMS)
    assert type(both) is tuple and both[1]["square"][1] is None
    for pick, head in HEADS:
        full = expected(head, X1, None, x2)
        assert_close(pick(both).ntk, full)
        assert_close(pick(mean), full.diagonal(dim1=2, dim2=3).mean(2))
        outputs = head(X1), head(X1 if x2 is None else x2)
        assert_close(pick(both).nngp, torch.einsum("na,mb->nmab", *outputs))


def test_the_product_couples_nested_outputs():
    v, vp_fn = points(3, 4), nt.empirical_ntk_vp_fn(nested_f, nest(X1), nest(X2), PARAMS)
    product = vp_fn((v[:, :2], {"constant": v[:, 3:], "square": [v[:, 2:3], None]}))
    full = expected(lambda x: torch.cat([head(x) for _, head in HEADS], 1), X1, None, X2)
    actual = torch.cat([pick(product) for pick, _ in HEADS], 1)
    assert_close(actual, torch.einsum("nmab,mb->na", full, v))
    with pytest.raises(ntkit.NTKError, match=r"must hold just cotangents\[0\]"):
        vp_fn(v)


def test_a_chain_with_two_outputs_keeps_both():
    kernels = nt.empirical_ntk_fn(lambda p, x: (x @ p["w"], x @ p["w"] * 2))(X1, None, PARAMS)
    assert_close(torch.stack(kernels), torch.stack([X1 @ X1.T, 4 * X1 @ X1.T]))


def test_nests_of_arrays_in_blocks_and_rows_as_lists():
    kernel_fn = nt.empirical_kernel_fn(lambda p, x: {"y": f(p, x[0] + x[1])}, ())
    blocks = nt.batch(functools.partial(kernel_fn), 3)([X1.numpy()] * 2, None, None, PARAMS)
    assert isinstance(blocks["y"].ntk, np.ndarray)
    assert_close(blocks["y"].ntk, expected(with_gain(2.0), X1, None, None))
    rows = nt.empirical_ntk_fn(f, ())(X1.tolist(), None, PARAMS)
    assert_close(rows, expected(with_gain(1.0), X1, None, None))


def test_nests_and_keywords_in_chunks():
    params = {"w": points(3, 200).requires_grad_(), "v": points(200, 2).requires_grad_()}
    x, gain, sizes = points(100, 3), points(100, 1, seed=1), set()

    def heads(params, x, gain):
        sizes.add(len(gain))
        return list(f(params, x[0] - x[1], gain).split(1, dim=1))

    ntk_fn = nt.empirical_ntk_fn(heads, vmap_axes=(0, 0, {"gain": 0}))
    with ntkit.memory_budget(6e5):
        kernels = ntk_fn((2 * x, x), None, params, gain=gain)
    assert sizes - {1, 100}
    full = expected(lambda x: f(params, x, gain), x, None, None, params)
    assert_close(torch.stack(kernels, 2), full.diagonal(dim1=2, dim2=3))


@pytest.mark.parametrize("samples", [3, 4])
def test_samples_along_another_axis(samples):
    x, full = X1[:samples], expected(with_gain(1.0), X1[:samples], None, None)
    for trace_axes, diagonal_axes, want in [
        ((), (), full.permute(2, 3, 0, 1)),
        ((0,), (), full.diagonal(dim1=2, dim2=3).mean(2)),
        ((), (0,), full.diagonal(dim1=2, dim2=3).permute(2, 0, 1)),
        ((), (1,), full.diagonal(dim1=0, dim2=1)),
        ((-1,), (), full.diagonal(dim1=0, dim2=1).mean(2)),
    ]:
        ntk_fn = nt.empirical_ntk_fn(lambda p, x: f(p, x.T).T, trace_axes, diagonal_axes, 1)
        assert_close(ntk_fn(x.T, None, PARAMS), want)


def test_vmap_axes_takes_a_branch_for_each_sample():
    def branching(params, x):
        return f(params, x, 2.0 if x.sum() > 0 else -0.5)

    def whole(x):
        return torch.cat([branching(PARAMS, row) for row in x.split(1)])

    assert len(set((X1.sum(1) > 0).tolist())) == 2
    both = nt.empirical_kernel_fn(branching, (), vmap_axes=0)(X1, X2, None, PARAMS)
    assert_close(both.ntk, expected(whole, X1, None, X2))
    assert_close(both.nngp, torch.einsum("na,mb->nmab", whole(X1), whole(X2)))
    with pytest.raises(ntkit.NTKError, match="KeyError: 'u'"):
        nt.empirical_ntk_fn(lambda p, x: branching(p, x) @ p["u"], vmap_axes=0)(X1, None, PARAMS)


def test_a_recurrent_layer_with_time_first_and_two_lengths():
    torch.manual_seed(0)
    gru, x1, x2 = nn.GRU(3, 2).double(), points(5, 4, 3), points(6, 1, 3, seed=1)
    params = dict(gru.named_parameters())
    ntk_fn = nt.empirical_ntk_fn(
        lambda p, x: torch.func.functional_call(gru, p, (x,))[0][-1], (), vmap_axes=(1, 0, {})
    )
    assert_close(ntk_fn(x1, x2, params), expected(lambda x: gru(x)[0][-1], x1, None, x2, params))


def test_vmap_axes_does_not_hide_batch_norm():
    net = nn.Sequential(nn.Conv1d(1, 2, 1), nn.BatchNorm1d(2)).double()
    ntk_fn = nt.empirical_ntk_fn(lambda p, x: torch.func.functional_call(net, p, x), vmap_axes=0)
    with pytest.raises(ntkit.NTKError, match="samples interact"):
        ntk_fn(X1[:, None], None, dict(net.named_parameters()))


def test_vmap_axes_with_a_function_that_squeezes():
    ntk_fn = nt.empirical_ntk_fn(lambda p, x: f(p, x).squeeze(), (), vmap_axes=0)
    assert_close(ntk_fn(X1, None, PARAMS), expected(with_gain(1.0), X1, None, None))


def test_a_float_is_a_parameter():
    ntk_fn = nt.empirical_ntk_fn(lambda p, x: p[1] * x @ p[0], ())
    w = points(3)
    assert_close(ntk_fn(X1, None, (w, 2.0)), 4 * X1 @ X1.T + torch.outer(X1 @ w, X1 @ w))


@pytest.mark.parametrize(
    ("function", "x", "vmap_axes", "message"),
    [
        (f, X1, 2, "gives axis 2 to an array of shape"),
        (f, X1, (0, 0, {"mask": 0}), "names the keyword 'mask'"),
        (f, X1, ((0, 0), 0, {}), "does not fit the inputs"),
        (f, X1, (0, None, {}), "axis of every output"),
        (f, (X1, X2), 0, r"equally many samples, not \[3, 4\]"),
        (f, {"name": "x"}, None, "holds no tensor"),
        (lambda p, x: (f(p, x), f(p, x).sum()), X1, None, r"output\[1\] has shape \(\)"),
        (lambda p, x: (f(p, x), "note"), X1, None, r"output\[1\] is str"),
        (lambda p, x: f(p, x - x.mean(0)), X1, 0, "samples interact"),
    ],
)
def test_refusals(function, x, vmap_axes, message):
    with pytest.raises(ntkit.NTKError, match=message):
        nt.empirical_ntk_fn(function, vmap_axes=vmap_axes)(x, None, PARAMS)


def test_nothing_is_left_out_without_a_word():
    with pytest.raises(ntkit.NTKError, match=r"params\['more'\] is a Linear"):
        nt.empirical_ntk_fn(f)(X1, None, PARAMS | {"more": nn.Linear(1, 1)})
    diagonal = functools.partial(nt.empirical_ntk_fn(f, (), (0,)))
    with pytest.raises(ntkit.NTKError, match=r"kernels of shape \(N, M, ...\)"):
        nt.batch(diagonal, 1)(X1, None, PARAMS)
    with pytest.raises(ntkit.NTKError, match="one row per sample in every array"):
        nt.batch(diagonal, 2)(X1, None, PARAMS, gain=(X2, X2))


def test_linearize():
    start = {name: p.detach().clone() for name, p in PARAMS.items()}
    f_lin = nt.linearize(lambda p, x, gain: {"y": f(p, x, gain)}, start)
    steps = [points(*p.shape, seed=7) for p in start.values()]
    for p, step in zip(start.values(), steps, strict=True):
        p.add_(step).requires_grad_()  # As an optimiser would.
    jacobian = oracle.jacobian(with_gain(2.0), X1, list(PARAMS.values()))
    want = f(PARAMS, X1, 2.0) + jacobian @ torch.cat([step.flatten() for step in steps])
    assert_close(f_lin(dict(reversed(start.items())), X1, gain=2.0)["y"], want)
    assert_close(
        oracle.jacobian(lambda x: f_lin(start, x, 2.0)["y"], X1, [*start.values()]), jacobian
    )
    for vmap_axes in (None, 0):
        kernel = nt.empirical_ntk_fn(f_lin, (), vmap_axes=vmap_axes)(X1, X2, start, gain=2.0)["y"]
        assert_close(kernel, expected(with_gain(2.0), X1, None, X2))
    with pytest.raises(ntkit.NTKError, match=r"differs at p\['v'\]"):
        f_lin(start | {"v": start["v"][:1]}, X1, 2.0)


def test_linearize_an_lstm_in_float32():
    torch.manual_seed(0)
    lstm, x = nn.LSTM(3, 2), points(4, 2, 3)
    params = {name: p.detach() for name, p in lstm.named_parameters()}
    f_lin = nt.linearize(lambda p, x: torch.func.functional_call(lstm, p, x)[0][-1], params)
    actual = f_lin({name: p + 0.25 for name, p in params.items()}, x.float())
    lstm.double()
    jacobian = oracle.jacobian(lambda x: lstm(x)[0][-1], x, list(lstm.parameters()))
    assert_close(actual, lstm(x)[0][-1] + 0.25 * jacobian.sum(2), 1e-5)


def test_no_samples():
    both = nt.empirical_kernel_fn(f, vmap_axes=0)(X1[:0].float(), X2, None, PARAMS)
    assert both.ntk.shape == both.nngp.shape == (0, 3)
