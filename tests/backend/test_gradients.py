"""Each sample's gradient over positions, from every backend, against einsum in float64."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import zoo
from ntkit.backend import _native
from ntkit.backend.choice import choose_backend
from oracle import assert_close, points

SIZES = st.sampled_from([1, 2, 7, 8, 17, 48, 97, 401])
LAYOUTS = {
    "rows": np.ascontiguousarray,
    "columns": lambda a: np.ascontiguousarray(a.swapaxes(1, -1)).swapaxes(1, -1),
    "samples last": np.asfortranarray,
    "spaced": lambda a: np.repeat(a, 2, -1)[..., ::2],
    "reversed": np.flip,
    "broadcast": lambda a: np.broadcast_to(a[..., :1], a.shape),
}


@given(
    samples=st.integers(0, 3),
    rows=SIZES,
    entries=st.tuples(SIZES) | st.sampled_from([(1, 1), (3, 2), (11, 3, 3)]),
    positions=st.sampled_from([(1,), (63,), (264,), (265,), (600,), (1, 1), (5, 4), (7, 7, 6)]),
    dtype=st.sampled_from([np.float32, np.float64]),
    layouts=st.tuples(*[st.sampled_from(list(LAYOUTS))] * 2),
    threads=st.integers(2, 5),
)
def test_any_shape_and_layout(isa, samples, rows, entries, positions, dtype, layouts, threads):
    generator, columns, depth = np.random.default_rng(0), math.prod(entries), math.prod(positions)
    shapes = (samples, rows, depth), (samples, *entries, *positions)
    down, along = (
        LAYOUTS[layout](generator.uniform(-1, 1, shape).astype(dtype))
        for shape, layout in zip(shapes, layouts, strict=True)
    )
    spaced = np.full((2, samples, rows + 1, columns), np.nan, dtype)
    for out, count in zip(spaced, (1, threads), strict=True):
        _native.gradients(down, along, len(entries), out[:, :rows], isa, count)
    assert np.array_equal(*spaced, equal_nan=True) and np.isnan(spaced[:, :, rows]).all()
    wide = down.astype(float), along.reshape(samples, columns, depth).astype(float).swapaxes(1, 2)
    errors = np.abs(spaced[0, :, :rows] - wide[0] @ wide[1])
    assert (errors <= 16 * np.finfo(dtype).eps * (np.abs(wide[0]) @ np.abs(wide[1]))).all()


@pytest.mark.parametrize(
    ("down", "along", "axes", "out"),
    [
        ((3, 3, 5), (2, 4, 5), 1, np.empty((2, 3, 4))),
        ((2, 3, 5), (1, 4, 5), 1, np.empty((2, 3, 4))),
        ((2, 2, 5), (2, 4, 5), 1, np.empty((2, 3, 4))),
        ((2, 3, 5), (2, 4, 4), 1, np.empty((2, 3, 4))),
        ((2, 3, 0), (2, 4, 0), 1, np.empty((2, 3, 4))),
        ((2, 3, 5), (2, 2, 2, 5), 1, np.empty((2, 3, 4))),
        ((2, 3, 5), (2, 4, 5), 0, np.empty((2, 3, 4))),
        ((2, 3, 5), (2, 4, 5), 2, np.empty((2, 3, 4))),
        ((2, 3, 5), (2, 4, 5), 1, np.empty((2, 3, 4), np.float32)),
        ((2, 3, 5), (2, 4, 5), 1, np.empty((2, 3, 5))[..., :4]),
        ((2, 3, 5), (2, 4, 5), 1, np.empty((2, 3, 4))[..., ::-1]),
    ],
)
def test_arrays_that_do_not_fit_are_refused(down, along, axes, out):
    with pytest.raises(ValueError, match=r"do not fit|too few axes"):
        _native.gradients(np.ones(down), np.ones(along), axes, out, "baseline", 1)


def misaligned(tensor):
    memory = bytearray(b"\0" + tensor.numpy().tobytes())
    return torch.frombuffer(memory, dtype=tensor.dtype, offset=1).view(tensor.shape)


def lazily_negated(tensor):
    return torch.complex(tensor, -tensor).conj().imag


@pytest.mark.parametrize("form", [torch.clone, misaligned, lazily_negated, zoo.Wrapped])
def test_a_users_tensor_is_read_in_any_form(backend, form):
    down, along, out = points(2, 9, 6, 5), points(2, 4, 3, 6, 5, seed=1), points(2, 108)
    choose_backend(backend, out.device).write_gradients(form(down.clone()), form(along), out)
    assert_close(out, torch.einsum("naij,nbcij->nabc", down, along).flatten(1))


def test_autograds_zero_has_no_memory_to_read(backend):
    down, out = points(2, 9, 6, 5), points(2, 36)
    zero = torch._efficientzerotensor((2, 4, 6, 5), dtype=down.dtype)
    np.ones(zero.shape)  # NumPy answers a null address with memory that it has just freed.
    choose_backend(backend, out.device).write_gradients(down, zero, out)
    assert not out.any()


def test_a_users_tensor_can_still_be_resized(backend):
    down, along, out = points(2, 9, 6, 5).clone(), points(2, 4, 6, 5).clone(), points(2, 36)
    choose_backend(backend, out.device).write_gradients(down, along, out)
    assert [len(tensor.resize_(9999)) for tensor in (down, along)] == [9999, 9999]
