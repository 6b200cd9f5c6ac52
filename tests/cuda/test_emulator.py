"""What only the emulator can show: races, bank conflicts and stores; and that it does show them."""

import math

import numpy as np
import pytest
import torch

import ntkit
from emulator import EmulatedGpu
from emulator.build import FAULTS
from ntkit import NTKError
from ntkit.backend.cuda.gpu import Method
from ntkit.backend.cuda.self_check import dtype_of, failure
from ntkit.jacobian.terms import Side, Term
from oracle import points
from products import random_terms

pytestmark = pytest.mark.slow

POLICIES = ["f32-split", "f32-fma", "f64-m16n8k4", "f64-m8n8k4", "f64-fma", "f32-fma64"]
VARIANTS = [(name, 90) for name in POLICIES] + [("f32-fma", 75), ("f64-fma", 75)]


def run(gpu, policy, n=70, widths=(3, 130), symmetric=True, outputs=1, fallbacks=(), sliced=False):
    dtype = dtype_of(policy)
    shapes = (n, 1, widths[0]), (n, outputs, widths[1])
    side = Side(*(points(*shape, seed=shape[2], dtype=dtype) for shape in shapes))
    out = torch.full((n, outputs, n, outputs), math.nan, dtype=dtype)
    product = [Term(side, side, 1.0)], out, symmetric
    method = Method(policy, fallbacks, multiprocessors=64 if sliced else 1)
    assert (gpu.plan(method, *product).slices > 0) == sliced
    gpu.assemble(method, *product)
    return out


@pytest.mark.parametrize(("policy", "card"), VARIANTS)
def test_the_order_of_warps_changes_no_bit(policy, card):
    forward, backward = (run(EmulatedGpu(card, reverse=r), policy, 140) for r in (False, True))
    assert torch.equal(forward, backward)


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("symmetric", [False, True])
def test_one_fused_launch_writes_each_entry_once(policy, symmetric):
    gpu = EmulatedGpu(index=1)
    assert run(gpu, policy, 200, (1, 1), symmetric).isfinite().all()
    assert gpu.machine.results_stored() == 200 * 200
    # One for the table, one to pack the panel that both sides share, and one for the product.
    assert [device for device, *_ in gpu.machine.launches()] == [1, 1, 1]


@pytest.mark.parametrize("symmetric", [False, True])
def test_combining_writes_each_entry_once(symmetric):
    gpu = EmulatedGpu()
    assert run(gpu, "f64-m16n8k4", 70, (1, 300), symmetric, sliced=True).isfinite().all()
    assert gpu.machine.results_stored() == 70 * 70


@pytest.mark.parametrize("sliced", [False, True])
def test_the_order_of_warps_changes_no_bit_of_three_passes(sliced):
    terms, outs = random_terms((70, 2), [(40, 1), (64, 400), (0, 16)]), torch.empty(2, 70, 2, 70, 2)
    terms[0].left.backprops[5] = 30
    for reverse, out in zip((False, True), outs, strict=True):
        gpu = EmulatedGpu(reverse=reverse, multiprocessors=64 if sliced else 1)
        gpu.assemble(Method("f32-split", ("f32-fma", "f32-fma64")), terms, out, True)
        assert gpu.machine.tensor_products() > 0 and gpu.machine.results_stored() == 3 * 140 * 140
    assert torch.equal(*outs)


@pytest.mark.parametrize(
    ("multiprocessors", "limit", "slices", "patches"),
    [(132, 2**26, True, 1), (1, 2**26, False, 1), (1, 0, False, 3)],
    ids=["in slices", "whole", "in patches"],
)
def test_outputs_share_one_feature_gram(multiprocessors, limit, slices, patches):
    """The work that wider features add is that of one output, however many there are."""

    def work(outputs, width):
        gpu = EmulatedGpu(multiprocessors=multiprocessors)
        terms = random_terms((256, outputs), [(width, 320 if slices else 2)], torch.float64)
        out = torch.empty(256, outputs, 256, outputs, dtype=torch.float64)
        method = Method("f64-m16n8k4", limit=limit)
        plan = gpu.plan(method, terms, out, True)
        assert outputs == 1 or (plan.slices > 0, plan.patches) == (slices, patches)
        gpu.assemble(method, terms, out, True)
        return gpu.machine.tensor_products()

    assert work(2, 64) - work(2, 32) == work(1, 64) - work(1, 32) == 3 * 128 * 128 * 32


@pytest.mark.parametrize("outputs", ["matrix", "full"])
def test_a_whole_call_shares_its_feature_grams(emulate, outputs):
    gpu, net = emulate(), ntkit.MLP([512, 16, 3], dtype=torch.float64)
    ntkit.ntk(net, points(128, 512, dtype=torch.float64), outputs=outputs, backend="cuda")
    # The first layer's features take one square of samples. Three narrow Grams take six of rows.
    assert gpu.machine.tensor_products() == 128 * 128 * (512 + 6 * 3 * 16)


def conflicts(gpu):
    """By place in the source. The epilogue's one scattered store of each sum is left out."""
    places = gpu.machine.banks()
    assert sum(requests for requests, _ in places.values()) > 500
    found = {place: extra for place, (_, extra) in places.items() if extra}
    assert sum(place.startswith("epilogue.h") for place in found) <= 1
    return {place.split(":")[0] for place in found} - {"epilogue.h"}


@pytest.mark.parametrize(("policy", "card"), VARIANTS)
def test_the_main_loop_has_no_bank_conflict(policy, card):
    gpu = EmulatedGpu(card, count_banks=True)
    run(gpu, policy, 64, (3, 40))
    assert conflicts(gpu) == set()


CAUGHT = {
    "no step barrier": ("f64-m16n8k4", "race with"),
    "no barrier before the epilogue": ("f32-split", "race with a (read|write)"),
    # The first warp to run ahead may find an offset that is not there yet, and write by it.
    "no barrier before the stores": ("f32-fma", "(race with a .*|out of bounds) at epilogue.h"),
    "no barrier in packing": ("f32-split", "race with a (read|write) at pack.h"),
    "a lax wait": ("f32-split", "race with a copy that has not landed"),
    "a row too many written": ("f64-fma", "global write out of bounds at epilogue.h"),
    "a column too many read": ("f32-fma", "global read out of bounds at factor_row.h"),
    "a step too many fetched": ("f64-m8n8k4", "global read out of bounds at pipeline.h"),
    "a misaligned fragment": ("f64-m16n8k4", "misaligned shared access at tensor64.h"),
    "a stage too many": ("f32-split", "shared access out of bounds"),
    "a warp leaves early": ("f64-fma", "deadlock: thread 0 has ended, and thread 32 waits at"),
    "a lane skips an mma": ("f64-m16n8k4", "deadlock: thread 0 waits at tensor64.h.*thread 5"),
    "no barrier between tiles": ("f32-split", "race with a (read|write)"),
    "no barrier after locating": ("f64-fma", "(race with a .*|out of bounds) at fused.h"),
    "no barrier in judging": ("f32-split", "race with a (read|write) at survey.h"),
    "a slice too many combined": ("f32-fma", "global read out of bounds at slices.h"),
}
# What it takes to reach a fault, beyond the plainest product.
REACHED_BY = {
    "no barrier between tiles": {"fallbacks": ("f32-fma",), "n": 300, "widths": (1, 1)},
    "no barrier after locating": {"outputs": 2, "widths": (40, 1)},
    "no barrier in judging": {"fallbacks": ("f32-fma",)},
    "a slice too many combined": {"sliced": True, "widths": (3, 500)},
}
# These break no rule of the machine, and only give wrong numbers.
WRONG = {
    "no low part": "f32-split",
    "a step lost between slices": "f64-m16n8k4",
    "a term lost from a slice": "f32-fma",
    "a patch's corner forgotten": "f64-fma",
    "a combination that overwrites": "f32-split",
    "a shared slice unread": "f64-m8n8k4",
    "a block that takes one tile": "f32-split",
    "a survey that passes everything": "f32-split",
    "a second pass that overwrites": "f32-split",
}


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("fault", CAUGHT)
def test_planted_faults_are_caught(fault, reverse):
    policy, message = CAUGHT[fault]
    with pytest.raises(NTKError, match=message):
        run(EmulatedGpu(planted=fault, reverse=reverse), policy, **REACHED_BY.get(fault, {}))


@pytest.mark.parametrize("fault", WRONG)
def test_the_self_check_reaches_every_path(fault):
    assert "differs from torch" in failure(EmulatedGpu(planted=fault, checked=True), WRONG[fault])


def test_a_planted_bank_conflict_is_seen():
    assert set(FAULTS) - set(CAUGHT) - set(WRONG) == {"rows 32 bytes apart"}
    gpu = EmulatedGpu(planted="rows 32 bytes apart", count_banks=True)
    run(gpu, "f32-split", widths=(3, 3))
    assert conflicts(gpu) == {"split32.h"}


def test_the_mutated_build_is_sound_with_no_fault_switched_on():
    assert torch.equal(
        run(EmulatedGpu(planted="none"), "f32-split"), run(EmulatedGpu(), "f32-split")
    )


def test_a_kernel_traps_in_code_that_is_too_old_for_it():
    with pytest.raises(NTKError, match="trap at fused"):
        run(EmulatedGpu(80), "f64-m16n8k4")


def test_halves_round_as_numpy_rounds_them():
    machine = EmulatedGpu().machine
    halves = np.arange(0, 0x7C00, 7, dtype=np.uint16)
    values = halves.view(np.float16).astype(np.float32)
    assert [machine.widen_half(bits) for bits in halves] == values.tolist()
    ties = (values + (halves + 1).view(np.float16)) / 2
    for numbers in (ties, -np.nextafter(ties, np.inf), np.nextafter(ties, 0)):
        expected = numbers.astype(np.float16).view(np.uint16).tolist()
        assert [machine.round_to_half(number) for number in numbers] == expected


@pytest.mark.parametrize("tile", [(128, 128), (128, 64), (64, 64)])
@pytest.mark.parametrize("n", [1, 1023, 1024, 1025, 2049, 46_400])
def test_tiles_cover_the_result_once_and_neighbours_share_factors(tile, n):
    for columns, symmetric in ((n, True), (n // 3 + 1, False)):
        tiles = np.array(EmulatedGpu().machine.tiles(n, columns, *tile, symmetric))
        idle, tiles = len(tiles), tiles[tiles[:, 2] > 0]
        visits = np.zeros((-(-n // tile[0]), -(-columns // tile[1])), int)
        np.add.at(visits, (tiles[:, 0] // tile[0], tiles[:, 1] // tile[1]), 1)
        down, across = np.indices(visits.shape)
        needed = across * tile[1] < (down + 1) * tile[0] if symmetric else down >= 0
        assert np.array_equal(visits, needed)
        assert (tiles[:, 0] + tiles[:, 2]).max() == n and (
            tiles[:, 1] + tiles[:, 3]
        ).max() == columns
        if n > 40_000:
            assert idle < 1.03 * len(tiles)
            together = tiles[len(tiles) // 2 :][:132]  # As many as an H100 runs at once.
            assert len(set(together[:, 0])) + len(set(together[:, 1])) < 45
