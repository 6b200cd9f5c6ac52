"""The CUDA backend on the host: its own Python, planner, launches and kernels, on CPU tensors."""

import ctypes
import math
from contextlib import contextmanager

import torch

from emulator.build import load
from emulator.streams import Streams
from ntkit.backend.cuda.gpu import Gpu
from ntkit.backend.cuda.self_check import COSINE_PASSES

# By compute capability: the code that the default build gives it, and a block's shared memory in
# KiB ("Technical Specifications per Compute Capability", CUDA C++ Programming Guide).
CARDS = {
    75: (75, 64),
    80: (80, 163),
    86: (80, 99),
    89: (89, 99),
    90: (90, 227),
    100: (100, 227),
    120: (120, 99),
}


class EmulatedGpu(Gpu):
    """One at a time: making another resets the machine. Unless `checked`, it skips self-checks."""

    def __init__(
        self,
        capability=90,
        *,
        index=0,
        architecture=None,
        reverse=False,
        scrambled="",
        planted="",
        count_banks=False,
        checked=False,
        multiprocessors=132,
    ):
        native, self.machine = load("mutated" if planted else "sound")
        code, shared = CARDS[capability]
        self.machine.configure(
            capability,
            architecture or code,
            shared * 1024,
            reverse,
            scrambled,
            planted,
            count_banks,
            multiprocessors,
        )
        self._streams, self._host = Streams(), {}
        super().__init__(_Fenced(native, self.machine, self._streams), index)
        self.device = torch.device("cpu")
        if not checked:
            self.verdicts = dict.fromkeys([*self.policies, *COSINE_PASSES.values()])

    @property
    def runtime(self):
        return self._streams

    def on_host(self, tensor):
        """Count this tensor's memory as the host's, which kernels must not touch."""
        self._host[tensor.untyped_storage().data_ptr()] = tensor  # Kept, or the address is reused.
        return tensor

    def holds(self, tensor):
        return tensor.untyped_storage().data_ptr() not in self._host

    def keep_for_stream(self, tensors):
        assert all(map(self.holds, tensors))

    def pinned(self, length, dtype):
        return self.on_host(torch.full((length,), math.nan, dtype=dtype))


class _Fenced:
    """The extension, allowed to touch only the memory that each call names."""

    def __init__(self, native, machine, streams):
        self._native, self._machine, self._streams = native, machine, streams

    def __getattr__(self, name):
        return getattr(self._native, name)

    def assemble(self, terms, out, symmetric, method, workspace, *queue):
        scratch = workspace[0], 1, workspace[1:], (1,)
        _poison(scratch)
        factors = [view for term in terms for view in (*term[:2], *term[3:])]
        with self._allowing(factors, [out, scratch], *queue):
            self._native.assemble(terms, out, symmetric, method, workspace, *queue)

    def cosine_pass(self, z, bias, s, cosine, slopes, *queue):
        _poison(slopes)
        with self._allowing([bias] if bias else [], [z, slopes], *queue):
            self._native.cosine_pass(z, bias, s, cosine, slopes, *queue)

    @contextmanager
    def _allowing(self, read, written, device, stream):
        self._streams.note_launch(device, stream)
        spans = [(*_span(v), True) for v in written] + [(*_span(v), False) for v in read]
        self._machine.allow(spans)
        yield
        self._machine.allow([])


def _span(view):
    address, size, shape, strides = view
    last = sum((length - 1) * step for length, step in zip(shape, strides, strict=True))
    return address, address + (last + 1) * size * all(shape)


def _poison(view):
    begin, end = _span(view)
    ctypes.memset(begin, 0xFF, end - begin)
