"""Each kernel's first use on a GPU: a small, awkward case, compared with plain torch on the host.

An emulator cannot see where it and the kernels misread the hardware alike. This can.
"""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ntkit.backend.cuda.gpu import Gpu
from ntkit.errors import NTKRuntimeError
from ntkit.jacobian.terms import Side, Term

COSINE_PASSES = {torch.float32: "f32-cosine", torch.float64: "f64-cosine"}

# Partly filled tiles on and below the diagonal, and a Gram of more than one stretch.
_SAMPLES, _WIDTHS = 131, ((3, 270), (41, 1))
# In units of ε and of the sizes summed. Sound kernels stay below half of it; TF32, or a split
# that loses one of its products, is a hundred times beyond.
_ALLOWED = 12.0
_FAULTED = "it faulted"


def dtype_of(kernel: str) -> torch.dtype:
    return torch.float32 if kernel.startswith("f32") else torch.float64


def failure(gpu: Gpu, kernel: str) -> str | None:
    """Why a policy or a cosine pass cannot be trusted on this GPU, or None. It is tried once."""
    if kernel not in gpu.verdicts:
        gpu.verdicts[kernel] = _verdict(gpu, kernel)
    return gpu.verdicts[kernel]


def _verdict(gpu: Gpu, kernel: str) -> str | None:
    if culprit := next(
        (k for k, why in gpu.verdicts.items() if why and why.startswith(_FAULTED)), None
    ):
        return f"not tried, because {culprit} has left the device unusable"
    trial = _try_cosine_pass if kernel in COSINE_PASSES.values() else _try_policy
    try:
        error = trial(gpu, kernel) / torch.finfo(dtype_of(kernel)).eps
    except NTKRuntimeError as refusal:
        return f"CUDA failed while {refusal.__cause__}"
    except torch.OutOfMemoryError:
        raise  # No verdict on the kernel.
    except RuntimeError as fault:  # One inside a kernel shows only when its result is fetched.
        return f"{_FAULTED}: {str(fault).splitlines()[0]}"
    return None if error <= _ALLOWED else f"it differs from torch by {error:.3g} ε"


def _numbers(dtype: torch.dtype) -> Callable[..., Tensor]:
    """Leaves the global random state alone."""
    generator = torch.Generator("cpu").manual_seed(0)
    return partial(torch.randn, dtype=dtype, device="cpu", generator=generator)


def _try_policy(gpu: Gpu, policy: str) -> float:
    dtype = dtype_of(policy)
    draw = _numbers(dtype)
    sides = [
        Side(*(draw(_SAMPLES, 1, width) * draw(_SAMPLES, 1, 1).exp() for width in widths))
        for widths in _WIDTHS
    ]
    placed = [Side(*(factor.to(gpu.device) for factor in side)) for side in sides]
    out = torch.full((_SAMPLES, 1, _SAMPLES, 1), math.nan, dtype=dtype, device=gpu.device)
    # Copies on the right, so that it gets a panel of its own.
    terms = [Term(side, Side(*(factor.clone() for factor in side)), 1.0) for side in placed]
    gpu.assemble(policy, terms, out, symmetric=True)

    def formula(prepare: Callable[[Tensor], Tensor]) -> Tensor:
        pairs = ([prepare(factor[:, 0].double()) for factor in side] for side in sides)
        return torch.stack([(f @ f.T + 1) * (g @ g.T) for f, g in pairs]).sum(0)

    error = (out.cpu()[:, 0, :, 0] - formula(torch.clone)).abs()
    return float((error / formula(torch.abs)).max())


def _try_cosine_pass(gpu: Gpu, name: str) -> float:
    draw = _numbers(dtype_of(name))
    z, bias, s = draw(37, 59), draw(59), 30.0
    values = z.to(gpu.device, copy=True)
    slopes = gpu.cosine_pass(values, bias.to(gpu.device), s, cosine=True)
    u = (s * (z + bias)).double()
    return float(torch.stack([values.cpu() - u.cos(), slopes.cpu() / s + u.sin()]).abs().max())
