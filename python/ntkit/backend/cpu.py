"""The `cpu` backend calls the native kernels. No other module imports their extension."""

import functools
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ntkit.backend.portable import Backend, Layer, is_thin
from ntkit.errors import NTKValueError
from ntkit.jacobian.parts import Bilinear
from ntkit.jacobian.terms import Term
from ntkit.memory import ALWAYS_FITS, allocate, chosen_budget
from ntkit.progress import Progress
from ntkit.torch_internals import has_memory, is_transformed

try:
    from ntkit.backend import _native
except ImportError as error:
    LOAD_FAILURE: str | None = (
        f"the compiled extension did not load ({error}). To get it, install GCC or Clang (on "
        "Windows, inside WSL), and reinstall ntkit with NTKIT_REQUIRE_NATIVE=1 set and pip's "
        "--force-reinstall --no-deps --no-cache-dir"
    )
else:
    LOAD_FAILURE = None

ISA_VARIABLE = "NTKIT_ISA"
_THIN_ENTRIES = 2**22  # Keeps the float64 copy within 32 MB.
_LARGE_PRODUCT = 2**17  # Multiply-adds. Torch is as fast on a batch of smaller ones.
_DEEP = 48  # Columns of a left factor.
_WIDEST_VECTOR = 1024  # A wider explicit gradient is read faster in place, by torch, than packed.


@functools.cache
def usable_isas() -> list[str]:
    """List the instruction sets that can run here, the fastest first."""
    return [name for name, usable in _native.isas().items() if usable]


class CpuBackend(Backend):
    def __init__(self) -> None:
        usable = usable_isas()
        forced = os.environ.get(ISA_VARIABLE, "").strip().lower()
        if forced and forced not in usable:
            raise NTKValueError(
                f"ntk: {ISA_VARIABLE}={forced} cannot run here. This build and this processor "
                f"allow {', '.join(usable)}."
            )
        self.isa = forced or usable[0]
        self.label = f"cpu ({self.isa})"

    @property
    def _threads(self) -> int:
        return torch.get_num_threads()

    # The caller's tensors are not handed over: they may be lazy or misaligned, and one that NumPy
    # has seen can no longer be resized.
    def vjp(self, queue: Sequence[Bilinear], vectors: Tensor) -> None:
        native, rest = _share_out(queue, vectors, pulling=True)
        if native:
            own = vectors.new_empty(len(vectors), vectors.shape[2]).copy_(vectors[:, 0])
            _native.pull(native, own.numpy(), self.isa, self._threads)
        super().vjp(rest, vectors)

    def jvp(self, queue: Sequence[Bilinear], out: Tensor) -> None:
        native, rest = _share_out(queue, out, pulling=False)
        if native:
            own = out.new_zeros(len(out), out.shape[2])
            _native.push(native, own.numpy(), self.isa, self._threads)
            out[:, 0] += own
        super().jvp(rest, out)

    def assemble(
        self, terms: Sequence[Term], out: Tensor, symmetric: bool, progress: Progress = None
    ) -> None:
        widen = is_thin(out) and out.numel() <= _THIN_ENTRIES and out.dtype == torch.float32
        total = torch.empty_like(out, dtype=torch.float64) if widen else out
        arrays = []
        for (f, g), (f_right, g_right), offset in terms:
            ours = f.numpy(), g.numpy()
            theirs = ours if f is f_right and g is g_right else (f_right.numpy(), g_right.numpy())
            arrays.append((ours[0], theirs[0], offset, ours[1], theirs[1]))
        _native.assemble(arrays, total.numpy(), symmetric, self.isa, self._threads, progress)
        if widen:
            out.copy_(total)

    def reads_in_place(self, *tensors: Tensor) -> bool:
        return not is_transformed() and all(
            has_memory(t) and not (t.is_neg() or t.data_ptr() % t.itemsize) for t in tensors
        )

    def write_gradients(self, down: Tensor, along: Tensor, out: Tensor) -> None:
        is_small = along.ndim == 3 and along.shape[1:].numel() * down.shape[1] < _LARGE_PRODUCT
        if is_small or not (down.numel() and along.numel() and self.reads_in_place(down, along)):
            return super().write_gradients(down, along, out)
        # They may be the user's, and `numpy()` would forbid resizing them.
        factors = np.from_dlpack(down.detach().flatten(2)), np.from_dlpack(along.detach())
        matrices = out.unflatten(1, (down.shape[1], -1)).numpy()
        _native.gradients(*factors, along.ndim - down.ndim + 1, matrices, self.isa, self._threads)

    def matmul(self, left: Tensor, right: Tensor) -> Tensor:
        # Not torch's product, whose bits depend on the thread count and which Ctrl-C cannot stop.
        out = allocate((left.shape[0], right.shape[1]), left.dtype, left.device)
        a, b = left.numpy()[:, None], right.numpy().T[:, None]
        only = (a[..., :0], b[..., :0], 1.0, a, b)  # (0 + 1) ∘ (A Bᵀ)
        _native.assemble([only], out.numpy()[:, None, :, None], False, self.isa, self._threads)
        return out

    def propagate(self, layers: Sequence[Layer], x: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        if any(layer.activation not in ("cos", "sin", None) for layer in layers):
            return super().propagate(layers, x)
        samples, outputs, dtype, device = x.shape[0], layers[-1].fan_out, x.dtype, x.device
        values = [allocate((samples, layer.fan_out), dtype, device) for layer in layers]
        backprops = [allocate((samples, outputs, h.fan_out), dtype, device) for h in layers[:-1]]
        arrays = [
            (
                layer.weight.numpy(),
                None if layer.bias is None else layer.bias.contiguous().numpy(),
                layer.frequency,
                layer.activation == "cos",
                f.numpy(),
                None if g is None else g.numpy(),
            )
            for layer, f, g in zip(layers, values, (*backprops, None), strict=True)
        ]
        _native.sweep(x.numpy(), arrays, self.isa, self._threads)
        return values, backprops


def _share_out(
    queue: Sequence[Bilinear], vectors: Tensor, pulling: bool
) -> tuple[list[Any], Sequence[Bilinear]]:
    """Return the arrays of the products that are faster natively, and the rest of the queue."""
    # Inside torch.func's transforms, a tensor has no memory to hand over.
    if vectors.shape[1] != 1 or is_transformed():
        return [], queue
    taken, rest = [], []
    for one in queue:
        k, a, b = one.matrices.shape
        # A push reads the far factor again for each vector, which only a deep product hides.
        if (a > 1 or b <= _WIDEST_VECTOR) and (pulling or k <= 2 or a >= _DEEP):
            near = one.far.new_ones(()).expand(len(one.far), 1, 1) if one.near is None else one.near
            taken.append((near[:, 0].numpy(), one.far.numpy(), one.matrices.numpy()))
        else:
            rest.append(one)
    return (taken, rest) if not pulling or _copies_fit(taken) else ([], queue)


def _copies_fit(products: Sequence[Any]) -> bool:
    """Return whether a native vjp's buffers fit in memory. Each thread has its own matrices, padded
    to whole tiles, and scratch. These bound what csrc/cpu/products.cpp allocates."""
    each, factors = 0, 0
    for near, far, matrices in products:
        k, a, b = matrices.shape
        each += ((k * a + 24) * (b + 48) + 192 * (a + k)) * matrices.itemsize
        factors += near.nbytes + far.nbytes
    room = min(max(factors / 4, ALWAYS_FITS), chosen_budget() / 8)
    return torch.get_num_threads() * (each + 2**18) <= room
