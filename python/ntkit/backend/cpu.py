"""The `cpu` backend: the native kernels, and the only importer of the extension."""

import os
from collections.abc import Sequence

import torch
from torch import Tensor

from ntkit.backend.portable import Backend, Progress
from ntkit.errors import NTKValueError
from ntkit.factors.terms import Term
from ntkit.memory import allocate

try:
    from ntkit.backend import _native
except ImportError as error:
    LOAD_FAILURE: str | None = f"the compiled extension did not load ({error})"
else:
    LOAD_FAILURE = None

ISA_VARIABLE = "NTKIT_ISA"


def usable_isas() -> list[str]:
    """Fastest first."""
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

    def assemble(
        self, terms: Sequence[Term], out: Tensor, symmetric: bool, progress: Progress = None
    ) -> None:
        arrays = [
            (f.numpy(), f_right.numpy(), offset, g.numpy(), g_right.numpy())
            for (f, g), (f_right, g_right), offset in terms
        ]
        _native.assemble(arrays, out.numpy(), symmetric, self.isa, self._threads, progress)

    def multiply(self, left: Tensor, right: Tensor) -> Tensor:
        # Not torch's product, whose bits depend on the thread count and which Ctrl-C cannot stop.
        out = allocate((left.shape[0], right.shape[0]), left.dtype, left.device)
        a, b = left.numpy()[:, None], right.numpy()[:, None]
        only = (a[..., :0], b[..., :0], 1.0, a, b)  # (0 + 1) ∘ (A Bᵀ)
        _native.assemble([only], out.numpy()[:, None, :, None], False, self.isa, self._threads)
        return out

    def activate(
        self, z: Tensor, bias: Tensor | None, activation: str, s: float
    ) -> tuple[Tensor, Tensor]:
        if activation not in ("cos", "sin"):
            return super().activate(z, bias, activation, s)
        slopes = allocate(z.shape, z.dtype, z.device)
        offsets = None if bias is None else bias.contiguous().numpy()
        _native.wave(z.numpy(), slopes.numpy(), offsets, s, activation == "cos", self.isa, self._threads)
        return z, slopes
