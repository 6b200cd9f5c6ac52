"""Which policies a product gets, how much workspace, and whether it goes whole or in blocks."""

import math
import os
from collections.abc import Sequence
from functools import partial

from torch import Tensor

from ntkit.backend.cuda.blocks import assemble_on_device, stream_to_host
from ntkit.backend.cuda.gpu import SMALL_WORKSPACE, Gpu, Method, factors_of
from ntkit.backend.cuda.self_check import COSINE_PASSES, SPLIT, dtype_of, failure, fallbacks_of
from ntkit.backend.portable import Backend, Layer, is_thin
from ntkit.errors import NTKRuntimeError, NTKValueError, warn_once
from ntkit.jacobian.terms import Term, select_block
from ntkit.memory import free_bytes, require_memory
from ntkit.progress import Progress

POLICY_VARIABLE = "NTKIT_CUDA_POLICY"

# The split's error is about the same at any width, and that of a plain float32 sum grows with it.
# With no factor this wide, a product is not worth a survey of which terms the split may take.
_SPLIT_WIDTH = 64

_PACKED_ROWS = 128  # Panels are padded to a multiple.
_WORKSPACE_PER_FACTOR = 1.5  # With the factors and the sweep's temporaries, below three times them.
_PACKED_SHARE = 0.75  # Of the workspace, if the rest must hold the Grams that outputs share.
_HOST_BLOCK_ROWS = 4096  # Fills the largest card several times over, and pins at most 0.5 GB.


class CudaBackend(Backend):
    """If `named`, the user asked for it, and it never falls back on the `torch` backend."""

    def __init__(self, gpu: Gpu, named: bool) -> None:
        self._gpu, self._named = gpu, named
        self._forced = os.environ.get(POLICY_VARIABLE, "").strip().lower()
        if self._forced and self._forced not in gpu.policies:
            raise NTKValueError(
                f"ntk: {POLICY_VARIABLE}={self._forced} cannot run here. This build and this GPU "
                f"allow {', '.join(gpu.policies)}."
            )
        self.label = f"cuda (sm_{gpu.architecture})"

    def assemble(
        self, terms: Sequence[Term], out: Tensor, symmetric: bool, progress: Progress = None
    ) -> None:
        if out.numel() == 0:
            return
        if (method := self._method(terms, out)) is None:
            super().assemble(terms, out, symmetric, progress)
            return
        limit, side = self._budget(method, terms, out, symmetric)
        gpu, launch = self._gpu, partial(self._gpu.assemble, method._replace(limit=limit))
        if not gpu.holds(out):
            stream_to_host(gpu, launch, terms, out, symmetric, side or _HOST_BLOCK_ROWS, progress)
        elif side is None:
            launch(terms, out, symmetric)
        else:
            assemble_on_device(launch, terms, out, symmetric, side)

    def activate(self, layer: Layer, z: Tensor) -> tuple[Tensor, Tensor]:
        if layer.activation not in ("cos", "sin") or not self._trusted(COSINE_PASSES[z.dtype]):
            return super().activate(layer, z)
        return z, self._gpu.cosine_pass(z, layer.bias, layer.frequency, layer.activation == "cos")

    def _method(self, terms: Sequence[Term], out: Tensor) -> Method | None:
        """Return the fastest policy that suits these terms and has passed its self-check."""
        candidates = [name for name in self._gpu.policies if dtype_of(name) == out.dtype]
        if self._forced in candidates:
            candidates = [self._forced]
        elif SPLIT in candidates and (is_thin(out) or not any(map(_is_wide, terms))):
            candidates.remove(SPLIT)
        policy = next(filter(self._trusted, candidates), None)
        if policy is None and self._named:
            raise NTKRuntimeError(
                f"ntk: backend 'cuda' cannot run: {' and '.join(candidates)} failed the self-check "
                f"on {self._gpu.name}. Use backend='torch'."
            )
        if policy == SPLIT and self._forced != SPLIT:
            return Method(SPLIT, fallbacks_of(self._gpu))  # The split's self-check has tried them.
        return None if policy is None else Method(policy)

    def _trusted(self, kernel: str) -> bool:
        if why := failure(self._gpu, kernel):
            warn_once(
                f"ntk: the {kernel} kernel failed its self-check on {self._gpu.name} ({why}), and "
                "a slower one takes its place. Please report what `ntkit doctor` prints."
            )
        return why is None

    def _budget(
        self, method: Method, terms: Sequence[Term], out: Tensor, symmetric: bool
    ) -> tuple[int, int | None]:
        """Return the bytes that a workspace may take, and the side of blocks whose packed factors
        fit in them. The side is None if the whole product's do."""
        gpu, frugal = self._gpu, method._replace(limit=0)
        share = _PACKED_SHARE if out.shape[1] * out.shape[3] > 1 else 1
        whole = gpu.plan(frugal, terms, out, symmetric).workspace_bytes
        if whole <= share * SMALL_WORKSPACE and gpu.holds(out):
            return SMALL_WORKSPACE, None
        factors = {t.data_ptr(): t for t in factors_of(terms)}
        held = sum(t.numel() * t.element_size() for t in factors.values())
        free = free_bytes(gpu.device) or 0
        allowed = int(min(max(_WORKSPACE_PER_FACTOR * held, SMALL_WORKSPACE), free / 2))
        if whole <= share * allowed and gpu.holds(out):
            return allowed, None

        # The smallest block, taken off the diagonal so that each side has a panel.
        down, across = (max(_PACKED_ROWS // outputs, 1) for outputs in out.shape[1::2])
        rows, columns = slice(down), slice(-across, None)
        corner = select_block(terms, rows, columns), out[rows, :, columns]
        least = gpu.plan(frugal, *corner, False).workspace_bytes
        require_memory(least, gpu.device, "ntk: packing the factors", "Free some GPU memory.")
        padded = math.ceil(min(out.shape[1], out.shape[3]) / _PACKED_ROWS) * _PACKED_ROWS
        side = share * allowed / least * padded
        if not gpu.holds(out):  # Two slots of two blocks each, in a quarter of what is free.
            side = min(side, _HOST_BLOCK_ROWS, math.sqrt(free / 16 / out.element_size()))
        return allowed, max(int(side) // _PACKED_ROWS, 1) * _PACKED_ROWS


def _is_wide(term: Term) -> bool:
    return max(factor.shape[2] for factor in term.left) >= _SPLIT_WIDTH
