"""The native halves of a product with the kernel, against einsum in float64."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ntkit
import oracle
from ntkit.backend import _native
from oracle import assert_close, points

SIZES = st.sampled_from([0, 1, 2, 5, 6, 7, 16, 47, 97, 193, 257, 300])
DTYPES = st.sampled_from([np.float32, np.float64])
LAYOUTS = {
    "rows": np.ascontiguousarray,
    "columns": np.asfortranarray,
    "spaced": lambda a: np.repeat(a, 2, 1)[:, ::2],
    "reversed": lambda a: a[::-1, ::-1],
    "broadcast": lambda a: np.broadcast_to(a[:1], a.shape),
}


@given(
    samples=st.sampled_from([0, 1, 5, 191, 192, 385, 1000]),
    widths=st.lists(st.tuples(SIZES, SIZES), max_size=3),
    k=st.integers(0, 7),
    dtypes=st.tuples(DTYPES, DTYPES),
    layouts=st.tuples(*[st.sampled_from(list(LAYOUTS))] * 3),
    threads=st.integers(1, 5),
)
def test_any_shape_and_layout(isa, samples, widths, k, dtypes, layouts, threads):
    generator, (stored, summed) = np.random.default_rng(0), dtypes

    def draw(dtype, *shape, layout="rows"):
        return LAYOUTS[layout](generator.uniform(-1, 1, shape).astype(dtype))

    def check(actual, before, rule, operands):
        """Each entry, to a few ε of the sum of its terms' sizes."""
        wide = [[part.astype(summed).astype(float) for part in one] for one in operands]
        expected = before + sum(np.einsum(rule, *one, optimize=True) for one in wide)
        sizes = 1 + sum(np.einsum(rule, *map(np.abs, one), optimize=True) for one in wide)
        assert (np.abs(actual - expected) <= 8 * np.finfo(summed).eps * sizes).all()

    outers = [
        (
            draw(stored, samples, a, layout=layouts[0]),
            draw(stored, samples, b, layout=layouts[1]),
            draw(summed, k, a, b),
        )
        for a, b in widths
    ]
    vectors, before = draw(summed, samples, k, layout=layouts[2]), [m.copy() for *_, m in outers]
    _native.pull(outers, vectors, isa, threads)
    for (left, right, matrices), start in zip(outers, before, strict=True):
        check(matrices, start, "na,nb,nk->kab", [(left, right, vectors)])

    out = vectors if vectors.flags.writeable else vectors.copy()
    start = out.copy()
    _native.push(outers, out, isa, threads)
    check(out, start, "na,nb,kab->nk", outers)


@pytest.mark.parametrize("half", [_native.pull, _native.push])
@pytest.mark.parametrize(
    ("place", "wrong"),
    [
        (0, np.ones((4, 2))),
        (1, np.ones((6, 3))),
        (2, np.ones((2, 2, 3))),
        (2, np.ones((1, 3, 3))),
        (2, np.ones((1, 2, 4))),
        (2, np.ones((1, 2, 3), np.float32)),
        (2, np.ones((1, 2, 6))[..., ::2]),
    ],
)
def test_arrays_that_do_not_fit_are_refused(half, place, wrong):
    outer = [np.ones((5, 2)), np.ones((5, 3)), np.ones((1, 2, 3))]
    half([tuple(outer)], np.ones((5, 1)), "baseline", 1)
    outer[place] = wrong
    with pytest.raises(ValueError, match="do not fit"):
        half([tuple(outer)], np.ones((5, 1)), "baseline", 1)


@pytest.mark.parametrize("outputs", [1, 2])
def test_a_kernel_takes_them_and_repeats_its_bits(backend, outputs, monkeypatch, set_threads):
    set_threads(3)
    net, x = ntkit.MLP([2, 50, 30, outputs], dtype=torch.float64), points(900, 2)
    kernel, v = ntkit.Kernel(net, x, outputs="trace", backend=backend), points(900, 3, seed=1)
    taken, pull = [], _native.pull
    monkeypatch.setattr(_native, "pull", lambda o, *rest: (taken.append(len(o)), pull(o, *rest)))
    result = kernel @ v
    assert taken == ([6 * outputs] if backend == "cpu" else [])
    assert_close(result[:9], kernel.dense()[:9] @ v)
    assert_close(kernel.dense()[:9, :9], oracle.kernel(net, x[:9], outputs="trace"))
    assert all(torch.equal(kernel @ v, result) for _ in range(5))


def test_any_tensor_can_be_the_vector():
    kernel, v = ntkit.Kernel(ntkit.MLP([2, 8, 1]), points(20, 2).float()), torch.randn(20)
    expected = kernel.dense() @ v
    misaligned = torch.frombuffer(bytearray(b"\0" + v.numpy().tobytes()), dtype=v.dtype, offset=1)
    for form in (torch.complex(v, -v).conj().imag, misaligned, plain := v.clone()):
        assert_close(result := kernel @ form, expected, 1e-5)
    assert plain.resize_(99).shape == result.resize_(99).shape
    assert not (kernel @ torch._efficientzerotensor(20)).any()
    assert_close(torch.func.grad(lambda w: w @ (kernel @ v))(v), expected, 1e-5)


def test_the_threads_copies_stay_within_the_budget(monkeypatch):
    kernel, v = ntkit.Kernel(ntkit.MLP([2, 200, 200, 1]), points(50, 2).float()), torch.ones(50, 8)
    expected = kernel @ v
    monkeypatch.setattr(_native, "pull", pytest.fail)
    with ntkit.memory_budget(5e6):
        assert_close(kernel @ v, expected, 1e-5)
