"""Which policy a product gets, and whether it takes one launch or several."""

import math
import os
from collections.abc import Sequence
from functools import partial

from torch import Tensor

from ntkit.backend.cuda.blocks import assemble_on_device, stream_to_host
from ntkit.backend.cuda.gpu import Gpu
from ntkit.backend.cuda.self_check import COSINE_PASSES, dtype_of, failure
from ntkit.backend.portable import Backend, Layer, is_thin
from ntkit.errors import NTKRuntimeError, NTKValueError, warn_once
from ntkit.jacobian.terms import Term, select_block
from ntkit.memory import free_bytes, require_memory
from ntkit.progress import Progress

POLICY_VARIABLE = "NTKIT_CUDA_POLICY"

_SPLIT = "f32-split"
# The split's error is about the same at any width, and that of a plain float32 sum grows with it.
# From this width on, the first is within twice the second.
_SPLIT_WIDTH = 64

_PACKED_ROWS = 128  # Panels are padded to a multiple.
_SMALL_WORKSPACE = 2**26
_WORKSPACE_PER_FACTOR = 1.5  # With the factors and the sweep's temporaries, below three times them.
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
        if (policy := self._policy(terms, out)) is None:
            super().assemble(terms, out, symmetric, progress)
            return
        gpu, launch = self._gpu, partial(self._gpu.assemble, policy)
        side = self._block_rows(terms, out)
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

    def _policy(self, terms: Sequence[Term], out: Tensor) -> str | None:
        """The fastest that is accurate enough for these terms and has passed its self-check."""
        candidates = [name for name in self._gpu.policies if dtype_of(name) == out.dtype]
        if self._forced in candidates:
            candidates = [self._forced]
        elif _SPLIT in candidates and (is_thin(out) or not all(map(_is_wide, terms))):
            candidates.remove(_SPLIT)
        policy = next(filter(self._trusted, candidates), None)
        if policy is None and self._named:
            raise NTKRuntimeError(
                f"ntk: backend 'cuda' cannot run: {' and '.join(candidates)} failed the self-check "
                f"on {self._gpu.name}. Use backend='torch'."
            )
        return policy

    def _trusted(self, kernel: str) -> bool:
        if why := failure(self._gpu, kernel):
            warn_once(
                f"ntk: the {kernel} kernel failed its self-check on {self._gpu.name} ({why}), and "
                "a slower one takes its place. Please report what `ntkit doctor` prints."
            )
        return why is None

    def _block_rows(self, terms: Sequence[Term], out: Tensor) -> int | None:
        """The side of blocks whose packed factors are small enough; None if the whole's are."""
        gpu = self._gpu
        if (whole := gpu.workspace_bytes(terms, out)) <= _SMALL_WORKSPACE and gpu.holds(out):
            return None
        factors = {t.data_ptr(): t for term in terms for side in term[:2] for t in side}
        held = sum(t.numel() * t.element_size() for t in factors.values())
        free = free_bytes(gpu.device) or 0
        allowed = min(max(_WORKSPACE_PER_FACTOR * held, _SMALL_WORKSPACE), free / 2)
        if whole <= allowed and gpu.holds(out):
            return None

        nothing, one = slice(0), slice(1)
        least = gpu.workspace_bytes(select_block(terms, one, nothing), out[one, :, nothing])
        require_memory(2 * least, gpu.device, "ntk: packing the factors", "Free some GPU memory.")
        row_bytes = least / (math.ceil(out.shape[1] / _PACKED_ROWS) * _PACKED_ROWS)
        rows = allowed / 2 / max(row_bytes, 1)
        if not gpu.holds(out):  # Two slots of two blocks each, in a quarter of what is free.
            rows = min(rows, _HOST_BLOCK_ROWS, math.sqrt(free / 16 / out.element_size()))
        return max(int(rows) // _PACKED_ROWS, 1) * _PACKED_ROWS


def _is_wide(term: Term) -> bool:
    return max(factor.shape[2] for factor in term.left) >= _SPLIT_WIDTH
