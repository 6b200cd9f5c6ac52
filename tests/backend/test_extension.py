"""The compiled module itself: its sincos, its guards, and how it stops."""

import math
import signal
import subprocess
import sys
import threading

import mpmath
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ntkit.backend import _native


def sincos(angles, cosine, isa):
    """The activation and its slope, from a chain whose weights are all 1."""
    x, one = angles[:, None].copy(), np.ones((1, 1), angles.dtype)
    values, slopes = np.empty_like(x), np.empty_like(x[:, None])
    layers = [(one, None, 1.0, cosine, values, slopes), (one, None, 1.0, False, x.copy(), None)]
    _native.sweep(x, layers, isa, 2)
    return values.ravel(), slopes.ravel()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_sincos_is_accurate_at_any_size(isa, dtype):
    generator = np.random.default_rng(0)
    spread = [
        scale * generator.uniform(-1, 1, 200) for scale in (1e-20, 1, 30, 3e3, 1.7e6, 1e9, 1e30)
    ]
    zeros = np.pi / 2 * generator.integers(1, 10**6, 400)  # Where the reduction cancels most.
    angles = np.concatenate([*spread, zeros, zeros + np.pi / 4, [0, 1.6e6]]).astype(dtype)
    with mpmath.workprec(200):
        sine, cosine = (
            np.array([float(f(float(a))) for a in angles]) for f in (mpmath.sin, mpmath.cos)
        )
    actual = (*sincos(angles, False, isa), *sincos(angles, True, isa))
    for got, expected in zip(actual, (sine, cosine, cosine, -sine), strict=True):
        units = np.abs(got - expected) / np.spacing(np.abs(expected).astype(dtype))
        assert units.max() <= (0.51 if dtype == np.float32 else 2)


def test_sincos_of_what_is_not_a_number(isa):
    values, slopes = sincos(np.array([math.nan, math.inf, -math.inf, 0]), True, isa)
    assert np.isnan([values[:3], slopes[:3]]).all()
    assert (values[3], slopes[3]) == (1, 0)


def valid_term_call():
    f, g = np.ones((3, 1, 2)), np.ones((3, 2, 4))
    return [f, f, 1.0, g, g, np.empty((3, 2, 3, 2)), True, "baseline", 2]


def run_terms(arguments):
    _native.assemble([tuple(arguments[:5])], *arguments[5:])


def valid_sweep_call():
    hidden = [np.ones((4, 2)), np.ones(4), 1.0, True, np.empty((3, 4)), np.empty((3, 2, 4))]
    last = [np.ones((2, 4)), np.ones(2), 1.0, True, np.empty((3, 2)), None]
    return [np.ones((3, 2)), *hidden, *last, "baseline", 2]


def run_sweep(arguments):
    _native.sweep(arguments[0], [tuple(arguments[1:7]), tuple(arguments[7:13])], *arguments[13:])


def spoilt(array):
    yield from (None, 0xDEADBEEF, "text", b"bytes", array.tolist(), array[0], array[None])
    yield from (array.astype(dtype) for dtype in ("f2", "i8", ">f8", "c8", object))
    yield np.frombuffer(bytearray(array.nbytes + 1), array.dtype, offset=1).reshape(array.shape)
    for axis in range(array.ndim):
        yield np.concatenate([array] * 3, axis)


@pytest.mark.parametrize(
    ("valid", "run"), [(valid_term_call, run_terms), (valid_sweep_call, run_sweep)]
)
def test_a_wrong_array_in_any_place_is_an_exception(valid, run):
    run(valid())
    for place, argument in enumerate(valid()):
        for wrong in spoilt(argument) if isinstance(argument, np.ndarray) else ():
            if wrong is None and argument.ndim == 1:  # A bias is optional.
                continue
            arguments = valid()
            arguments[place] = wrong
            with pytest.raises((TypeError, ValueError, BufferError)):
                run(arguments)


def test_other_wrong_arguments():
    for place, wrong in ((5, np.broadcast_to(0.0, (3, 2, 3, 2))), (7, "mmx"), (8, 2**40)):
        arguments = valid_term_call()
        arguments[place] = wrong
        with pytest.raises((TypeError, ValueError, BufferError)):
            run_terms(arguments)
    with pytest.raises(ValueError, match="square"):
        _native.assemble([], np.empty((3, 1, 4, 1)), True, "baseline", 1)
    with pytest.raises(ValueError, match="needs a layer"):
        _native.sweep(np.ones((1, 1)), [], "baseline", 1)


@pytest.mark.parametrize("threads", [-1, 0, 2**31 - 1])
def test_any_thread_count_works(threads):
    f, out = np.ones((4000, 1, 300), "f4"), np.empty((4000, 1, 4000, 1), "f4")
    _native.assemble([(f, f, 1.0, f[..., :1], f[..., :1])], out, True, next(usable()), threads)
    assert (out == 301).all()


def usable():
    return (name for name, runs in _native.isas().items() if runs)


@settings(max_examples=300)
@given(st.lists(st.integers(0, 2), min_size=16, max_size=16), st.booleans())
def test_any_small_shapes_are_summed_or_refused(sizes, symmetric):
    f, f2, g, g2 = (np.ones([sizes[i % 2], *sizes[4 + 2 * i : 6 + 2 * i]]) for i in range(4))
    out = np.full([sizes[0], sizes[2], sizes[1], sizes[3]], math.nan)
    try:
        _native.assemble([(f, f2, 1.0, g, g2)], out, symmetric, "baseline", 1)
    except ValueError:
        assert np.isnan(out).all()
    else:
        assert (out == (f.shape[2] + 1) * g.shape[2]).all()


def endless_call(isa, threads, progress=None):
    """Hours of work in a few tiles, on almost no memory."""
    f = np.broadcast_to(np.float32(1), (800, 1, 2**30))
    _native.assemble(
        [(f, f, 0.0, f, f)], np.empty((800, 1, 800, 1), "f4"), True, isa, threads, progress
    )


@pytest.mark.parametrize("threads", [1, 2])
def test_ctrl_c_stops_a_long_call(isa, threads):
    # The call would outlast any test run, so its ending at all is the proof.
    timer = threading.Timer(0.1, signal.raise_signal, [signal.SIGINT])
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            timer.start()
            endless_call(isa, threads)
    finally:
        signal.signal(signal.SIGINT, previous)


def test_an_exception_from_progress_stops_the_work():
    def impatient(done):
        assert 0 <= done <= 1
        raise TimeoutError

    with pytest.raises(TimeoutError):
        endless_call("baseline", 2, impatient)


FORK = """
import os, signal, sys, torch, ntkit
net, x = ntkit.MLP([2, 256, 256, 1]), ntkit.grid(20, 20)
torch.ones(10**6).sin()  # Starts the OpenMP workers.
if sys.argv[1] == "loaded":
    ntkit.ntk(net, x)
if os.fork() == 0:
    signal.alarm(60)
    os._exit(0 if ntkit.ntk(net, x.numpy()).min() > 0 else 1)
raise SystemExit(os.wait()[1] != 0)
"""

DAEMON = """
import threading, time, ntkit
kernel = ntkit.Kernel(ntkit.MLP([2, 256, 256, 1]), ntkit.grid(50, 50))
def forever():
    while True:
        kernel.dense()
threading.Thread(target=forever, daemon=True).start()
time.sleep(0.2)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
@pytest.mark.parametrize("extension", ["loaded", "not yet loaded"])
def test_threads_work_in_a_forked_child(extension):
    assert subprocess.run([sys.executable, "-c", FORK, extension]).returncode == 0


def test_python_can_exit_while_a_daemon_thread_computes():
    assert subprocess.run([sys.executable, "-c", DAEMON]).returncode == 0
