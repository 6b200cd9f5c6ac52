"""How products of full size are spread over a card, and what workspace they take. Nothing runs."""

from itertools import pairwise

import pytest
import torch

from emulator import EmulatedGpu
from ntkit.backend.cuda import backend as cuda_backend
from ntkit.backend.cuda.backend import CudaBackend
from ntkit.backend.cuda.gpu import SMALL_WORKSPACE, Method
from ntkit.bench.shapes import MAIN
from ntkit.jacobian.terms import Side, Term
from products import random_terms

WIDE, DEEP, COLOUR = (400, 16384, 400, 1), (2, *[64] * 24, 1), (*MAIN[:-1], 3)
DTYPES = [torch.float32, torch.float64]


def plans(monkeypatch, widths, n, dtype, free=80 * 2**30, **card):
    """Return the backend's plans for an MLP's kernel, one a launch, and the factors' bytes. The
    factors are allocated and never touched, and every entry of the result is at one address."""
    gpu, found, outputs = EmulatedGpu(**card), [], widths[-1]
    sides = [
        Side(torch.empty(n, 1, f, dtype=dtype), torch.empty(n, outputs, g, dtype=dtype))
        for f, g in pairwise(widths)
    ]
    out = torch.empty((), dtype=dtype).expand(n, outputs, n, outputs)
    monkeypatch.setattr(cuda_backend, "free_bytes", lambda device: free)
    monkeypatch.setattr(gpu, "assemble", lambda *product: found.append(gpu.plan(*product)))
    monkeypatch.setattr(torch.Tensor, "__setitem__", lambda *_: None)  # A block's mirror image.
    CudaBackend(gpu, named=True).assemble([Term(side, side, 1.0) for side in sides], out, True)
    return found, sum(factor.nbytes for side in sides for factor in side)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("widths", "n"), [(MAIN, 1024), (WIDE, 256), (DEEP, 1024), (COLOUR, 256)])
def test_few_tiles_still_fill_an_h100(monkeypatch, widths, n, dtype):
    (plan,), _ = plans(monkeypatch, widths, n, dtype)
    assert plan.slices > 1 and plan.blocks >= 100


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("n", [2048, 4096, 32768])
def test_many_tiles_are_not_sliced(monkeypatch, n, dtype):
    (plan,), _ = plans(monkeypatch, MAIN, n, dtype)
    assert plan.slices == 0 and plan.blocks >= 132


def test_the_cut_follows_the_card(monkeypatch):
    for count in (16, 40, 132):
        (plan,), _ = plans(monkeypatch, WIDE, 256, torch.float32, multiprocessors=count)
        assert 0.75 * count <= plan.blocks <= 6 * count


@pytest.mark.parametrize("free", [80 * 2**30, 160 * 2**20])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("widths", "n"),
    [(WIDE, 256), (DEEP, 1024), ((2, 70, 70, 70, 1), 60_000), ((63, 256, 256, 40), 700)]
    + [(widths, n) for widths in (MAIN, COLOUR) for n in (256, 1024, 4096, 16384)],
)
def test_the_workspace_stays_within_its_bound(monkeypatch, widths, n, dtype, free):
    found, factors = plans(monkeypatch, widths, n, dtype, free)
    bound = max(SMALL_WORKSPACE, min(1.5 * factors, free / 2))
    assert max(plan.workspace_bytes for plan in found) <= bound


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_large_kernel_of_several_outputs_is_packed_once_and_its_patches_fill_the_card(
    monkeypatch, dtype
):
    (plan,), _ = plans(monkeypatch, COLOUR, 16384, dtype)
    assert plan.patches > 1 and plan.blocks >= 4 * 132


@pytest.mark.parametrize("policy", ["f32-split", "f64-m16n8k4"])
@pytest.mark.parametrize("symmetric", [True, False])
def test_the_plan_counts_the_blocks_that_multiply(policy, symmetric):
    gpu, dtype = EmulatedGpu(), torch.float32 if policy == "f32-split" else torch.float64
    product = random_terms((150, 1), [(200, 300)], dtype), torch.empty(150, 1, 150, 1, dtype=dtype)
    plan = gpu.plan(Method(policy), *product, symmetric)
    gpu.assemble(Method(policy), *product, symmetric)
    assert plan.slices > 1 and gpu.machine.tensor_blocks() == plan.blocks
