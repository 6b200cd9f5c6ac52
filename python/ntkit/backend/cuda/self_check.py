"""Each kernel's first use on a GPU: small, awkward cases, compared with torch on the host.

An emulator cannot see where it and the kernels misread the hardware alike. This can.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ntkit.backend.cuda.gpu import Gpu, Method
from ntkit.errors import NTKRuntimeError
from ntkit.jacobian.terms import Side, Term

COSINE_PASSES = {torch.float32: "f32-cosine", torch.float64: "f64-cosine"}
SPLIT = "f32-split"


class _Case(NamedTuple):
    samples: int
    outputs: int
    widths: tuple[tuple[int, int], ...]  # Of each term's features and backprops.
    multiprocessors: int  # Fixed, so that a case takes the same path on every card.


# All have partly filled tiles.
_CASES = (
    # One block for a tile, on and below the diagonal, with a Gram of more than one stretch.
    _Case(131, 1, ((3, 270), (41, 1)), 1),
    # Slices: of a Gram that outputs share, of one that they do not, and of two whole terms.
    _Case(9, 2, ((270, 700), (3, 2), (2, 3)), 8),
    # One block for a tile again, which reads the slices of a shared Gram.
    _Case(9, 2, ((130, 2),), 8),
)
# With no room to spare, the Gram that its outputs share is stored in three patches.
_PATCHED = _Case(131, 2, ((33, 2),), 1)
# Samples, outputs and multiprocessors for surveyed products: with several tiles for each block of
# a later pass, with shared Grams, and in slices.
_MIXED = ((131, 1, 1), (30, 2, 1), (30, 2, 16))
# In units of ε and of the sizes summed. Sound kernels stay below half of it; TF32, or a split
# that loses one of its products, is a hundred times beyond.
_ALLOWED = 12.0
_FAULTED = "it faulted"


def dtype_of(kernel: str) -> torch.dtype:
    return torch.float32 if kernel.startswith("f32") else torch.float64


def fallbacks_of(gpu: Gpu) -> tuple[str, ...]:
    """Return the policies for terms that do not suit the split. A card whose best float64 policy
    uses no tensor core has slow float64, and keeps that for the terms that cannot do without it."""
    best = next(name for name in gpu.policies if dtype_of(name) == torch.float64)
    return ("f32-fma", "f32-fma64") if best == "f64-fma" else ("f32-fma64",)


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
    draw = _numbers(dtype_of(policy))
    trials = [
        (Method(policy, multiprocessors=case.multiprocessors), _terms(case, draw), True)
        for case in _CASES
    ]
    trials.append((Method(policy, limit=0, multiprocessors=1), _terms(_PATCHED, draw), True))
    if policy == SPLIT:
        trials += [
            (
                Method(SPLIT, fallbacks_of(gpu), multiprocessors=count),
                _mixed(n, outputs, draw),
                False,
            )
            for n, outputs, count in _MIXED
        ]
    # Torch's maximum keeps a NaN, where Python's may drop it.
    return float(torch.stack([_error(gpu, *trial) for trial in trials]).max())


def _terms(case: _Case, draw: Callable[..., Tensor]) -> list[Term]:
    def factor(outputs: int, width: int) -> Tensor:
        return draw(case.samples, outputs, width) * draw(case.samples, outputs, 1).exp()

    sides = [Side(factor(1, f), factor(case.outputs, g)) for f, g in case.widths]
    return [Term(side, side, 1.0) for side in sides]


def _mixed(samples: int, outputs: int, draw: Callable[..., Tensor]) -> list[Term]:
    """Return a term for each pass, out of order: one that the split would lose altogether, one that
    suits it, and one with an outlying row."""
    width = 100 if outputs == 1 else 300  # Only the wider is worth cutting into slices.
    left, right, dense = (
        Side(draw(samples, 1, 40), draw(samples, outputs, width)) for _ in range(3)
    )
    for side, large in ((left, slice(20)), (right, slice(20, None))):
        side.features.mul_(2.0**-22)[..., large] *= 2.0**44
    outlying = Side(draw(samples, 1, 2), draw(samples, outputs, 2))
    outlying.backprops[0] = 30
    return [Term(left, right, 0.0), Term(dense, dense, 1.0), Term(outlying, outlying, 1.0)]


def _error(gpu: Gpu, method: Method, terms: list[Term], symmetric: bool) -> Tensor:
    """Return the largest error of an entry, over the size of what was summed to make it."""

    def placed(side: Side) -> Side:  # Copies, so that each side gets a panel of its own.
        return Side(*(factor.to(gpu.device, copy=True) for factor in side))

    def formula(prepare: Callable[[Tensor], Tensor]) -> Tensor:
        def gram(left: Tensor, right: Tensor) -> Tensor:
            return torch.tensordot(prepare(left.double()), prepare(right.double()), ([2], [2]))

        parts = [(gram(a[0], b[0]) + offset) * gram(a[1], b[1]) for a, b, offset in terms]
        return torch.stack(parts).sum(0)

    shape = 2 * terms[0].left.backprops.shape[:2]
    out = torch.full(shape, math.nan, dtype=dtype_of(method.policy), device=gpu.device)
    gpu.assemble(method, [Term(placed(a), placed(b), c) for a, b, c in terms], out, symmetric)
    return ((out.cpu() - formula(torch.clone)).abs() / formula(torch.abs)).max()


def _try_cosine_pass(gpu: Gpu, name: str) -> float:
    draw = _numbers(dtype_of(name))
    z, bias, s = draw(37, 59), draw(59), 30.0
    values = z.to(gpu.device, copy=True)
    slopes = gpu.cosine_pass(values, bias.to(gpu.device), s, cosine=True)
    u = (s * (z + bias)).double()
    return float(torch.stack([values.cpu() - u.cos(), slopes.cpu() / s + u.sin()]).abs().max())
