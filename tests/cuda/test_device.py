"""The CUDA backend's results: on the emulator, and by the same tests on a GPU if there is one."""

import copy
import math
import mmap
import random

import numpy as np
import pytest
import torch

import ntkit
import oracle
from emulator import EmulatedGpu
from ntkit.backend.choice import choose_backend
from ntkit.backend.cuda import backend as cuda_backend
from ntkit.backend.cuda.gpu import Method
from ntkit.backend.cuda.self_check import COSINE_PASSES, dtype_of, failure
from ntkit.jacobian.terms import Side, Term, select_block
from oracle import assert_close, points
from products import (
    NETWORKS,
    SAMPLES,
    UNEVEN,
    apart_term,
    assert_float32_accuracy,
    assert_within_rounding,
    formula,
    map_factors,
    network_terms,
    odd_product,
    random_terms,
    terms_of,
    uneven_term,
)

pytestmark = pytest.mark.slow

POLICIES = ["f32-split", "f32-fma", "f64-m16n8k4", "f64-m8n8k4", "f64-fma", "f32-fma64"]
FALLBACKS = ("f32-fma", "f32-fma64")
# Each policy on every generation that runs it differently. sm_75 copies through registers.
VARIANTS = [(name, 90) for name in POLICIES] + [("f32-split", 80), ("f32-fma", 75), ("f64-fma", 75)]


def usable(gpu, policy):
    if policy not in gpu.policies:
        pytest.skip(f"{gpu.name} cannot run {policy}")
    return policy


def run(gpu, policy, terms, shape, symmetric, multiprocessors=1, expect=None, **options):
    """By default one block sums each tile. `expect` is a test of the plan, so that a test cannot
    miss the path that it is meant for."""
    out = torch.full(shape, math.nan, dtype=dtype_of(policy), device=gpu.device)
    method = Method(usable(gpu, policy), multiprocessors=multiprocessors, **options)
    plan = gpu.plan(method, terms, out, symmetric)
    assert multiprocessors > 1 or plan.slices == 0
    assert expect is None or expect(plan), plan
    gpu.assemble(method, terms, out, symmetric)
    return out


def is_sliced(plan):
    return plan.slices > 1


def assert_right(out, terms, symmetric):
    assert_within_rounding(out, terms)
    assert not symmetric or torch.equal(out, out.permute(2, 3, 0, 1))


def by_backend(gpu, symmetric):
    def assemble(terms, shape):
        out = torch.empty(shape, device=gpu.device)
        choose_backend("cuda", gpu.device).assemble(terms, out, symmetric)
        return out

    return assemble


def one_term(gpu, rows, widths, dtype):
    shapes = (rows[0], 1, widths[0]), (*rows, widths[1])
    side = Side(*(points(*s, seed=i, dtype=dtype).to(gpu.device) for i, s in enumerate(shapes)))
    return [Term(side, side, 1.0)]


def on_host(gpu, tensor):
    return gpu.on_host(tensor) if isinstance(gpu, EmulatedGpu) else tensor


def test_auto_takes_the_kernels_and_each_passes_its_self_check(open_gpu):
    gpu = open_gpu(checked=True)
    assert choose_backend("auto", torch.device("cuda")).label.startswith("cuda (sm_")
    assert {failure(gpu, name) for name in (*gpu.policies, *COSINE_PASSES.values())} == {None}
    assert ntkit.backends()["cuda"].chosen


@pytest.mark.parametrize(("policy", "card"), VARIANTS)
def test_odd_shapes(open_gpu, policy, card):
    for turn, samples in enumerate(SAMPLES):
        gpu, pick = open_gpu(card, reverse=turn % 2 == 1), random.Random(f"{card} {turn}").choice
        stored = pick([torch.float32, dtype_of(policy)])
        terms, shape, symmetric = odd_product(pick, stored, samples, gpu.device)
        assert_right(run(gpu, policy, terms, shape, symmetric), terms, symmetric)


@pytest.mark.parametrize(
    ("policy", "fallbacks", "card"),
    [(policy, (), card) for policy, card in VARIANTS if card != 80]
    + [("f32-split", FALLBACKS[1:], 90), ("f32-split", FALLBACKS, 89)],
)
def test_odd_shapes_in_slices(open_gpu, policy, fallbacks, card):
    pick = random.Random(f"{policy} {fallbacks} {card}").choice
    for turn, samples in enumerate([1, 15, 17, 65]):
        gpu, stored = open_gpu(card, reverse=turn % 2 == 1), pick([torch.float32, dtype_of(policy)])
        method = Method(usable(gpu, policy), fallbacks, multiprocessors=pick([24, 48]))
        while True:  # Products that are empty or narrow are not cut.
            terms, shape, symmetric = odd_product(pick, stored, samples, gpu.device)
            out = torch.full(shape, math.nan, dtype=dtype_of(policy), device=gpu.device)
            if is_sliced(gpu.plan(method, terms, out, symmetric)):
                break
        gpu.assemble(method, terms, out, symmetric)
        assert_right(out, terms, symmetric)


@pytest.mark.parametrize("policy", POLICIES)
def test_slices_give_the_same_bits_on_every_run(open_gpu, policy):
    gpu, shape = open_gpu(), (70, 2, 70, 2)
    terms = random_terms((70, 2), [(3, 2), (2, 5), (200, 300)], dtype_of(policy), gpu.device)
    first, *others = (
        run(open_gpu(reverse=turn == 1), policy, terms, shape, True, 32, is_sliced)
        for turn in range(2 if isinstance(gpu, EmulatedGpu) else 20)
    )
    assert_right(first, terms, True)
    assert all(torch.equal(first, other) for other in others)


@pytest.mark.parametrize(
    ("policy", "fallbacks"), [*((name, ()) for name in POLICIES), ("f32-split", FALLBACKS)]
)
@pytest.mark.parametrize("symmetric", [True, False])
def test_shared_grams_that_outgrow_the_workspace_go_in_patches(gpu, policy, fallbacks, symmetric):
    terms = random_terms((140, 2), [(70, 2), (2, 3), (33, 1)], dtype_of(policy), gpu.device)
    if fallbacks:  # The survey then leaves two passes a term with a shared Gram.
        terms += random_terms((140, 2), [(64, 64)], device=gpu.device)
    shape = (140, 2, 140, 2)
    if not symmetric:  # The columns have one output, and fewer samples.
        terms = [t._replace(right=Side(*(f[:130, :1] for f in t.right))) for t in terms]
        shape = (140, 2, 130, 1)
    options = {"fallbacks": fallbacks, "limit": 0, "expect": lambda plan: plan.patches >= 3}
    assert_right(run(gpu, policy, terms, shape, symmetric, **options), terms, symmetric)


@pytest.mark.parametrize("policy", POLICIES)
def test_wide_shared_features_are_sliced_even_if_the_result_is_not(gpu, policy):
    terms = random_terms((40, 5), [(300, 2), (70, 1)], dtype_of(policy), gpu.device)
    out = run(gpu, policy, terms, (40, 5, 40, 5), True, 3, lambda plan: plan.slices == 0)
    assert_right(out, terms, True)


@pytest.mark.parametrize("fallbacks", [FALLBACKS, FALLBACKS[1:]])
@pytest.mark.parametrize("symmetric", [True, False])
def test_a_second_pass_adds_to_many_tiles_of_a_strided_result(gpu, fallbacks, symmetric):
    """There are more tiles than blocks in that pass, so each block takes several."""
    terms = random_terms((150, 2), [(0, 1), (2, 128), (1, 2)], device=gpu.device)
    terms = terms if symmetric else select_block(terms, slice(None), slice(140))
    out = torch.full((150, 150 if symmetric else 140, 2, 2), math.nan, device=gpu.device)
    out = out.permute(0, 2, 1, 3)
    gpu.assemble(
        Method(usable(gpu, "f32-split"), fallbacks, multiprocessors=1), terms, out, symmetric
    )
    assert_right(out, terms, symmetric)


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("symmetric", [False, True])
def test_more_than_one_band_of_tiles(gpu, policy, symmetric):
    terms = one_term(gpu, (367, 3), (2, 3), dtype_of(policy))
    terms = terms if symmetric else select_block(terms, slice(None), slice(50))
    shape = (367, 3, 367 if symmetric else 50, 3)
    assert_within_rounding(run(gpu, policy, terms, shape, symmetric), terms)


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("multiprocessors", [1, 8])
def test_more_terms_than_one_upload_takes_and_none(gpu, policy, multiprocessors):
    sides = [one_term(gpu, (5, 1), (1 + i % 4, 2), dtype_of(policy))[0].left for i in range(7)]
    sides = [Side(f[..., :1] * (i + 1), g) for i, (f, g) in enumerate(sides)]
    terms = [Term(left, right, 0.0) for left in sides for right in sides]  # As of a tied weight.
    out = run(gpu, policy, terms, (5, 1, 5, 1), True, multiprocessors=multiprocessors)
    assert_close(out, formula(terms, torch.float64), 1e-6)
    assert not run(gpu, policy, [], (5, 1, 3, 2), False, multiprocessors=multiprocessors).any()


@pytest.mark.parametrize(
    ("card", "n", "multiprocessors"),
    [(card, n, 1) for card in (80, 90, 75) for n in (8, 33, 113)] + [(90, 70, 12), (75, 33, 12)],
)
@pytest.mark.parametrize(("widths", "options"), NETWORKS)
def test_float32_errs_at_most_twice_as_much_as_plain_torch(
    open_gpu, monkeypatch, card, widths, options, n, multiprocessors
):
    gpu = open_gpu(card)
    monkeypatch.setattr(gpu, "multiprocessors", multiprocessors)
    assert_float32_accuracy(by_backend(gpu, True), network_terms(widths, options, n, gpu.device))


@pytest.mark.parametrize("backprops", ["one column", "alike"])
@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("kind", UNEVEN)
@pytest.mark.parametrize("card", [90, 86])
def test_uneven_factors_keep_the_float32_rule(open_gpu, card, kind, symmetric, backprops):
    gpu = open_gpu(card)
    usable(gpu, "f32-split")
    terms = [uneven_term(kind, symmetric, backprops, device=gpu.device)]
    if (kind, backprops) == ("binary", "alike"):  # Plain torch is exact, and so is TF32.
        exact = formula(terms, torch.float32)
        assert torch.equal(by_backend(gpu, symmetric)(terms, exact.shape), exact)
    else:
        assert_float32_accuracy(by_backend(gpu, symmetric), terms)


@pytest.mark.parametrize("card", [90, 86])
@pytest.mark.parametrize("ratio", [1e3, 1e6, 1e12])
def test_rows_whose_large_entries_never_meet_keep_the_float32_rule(open_gpu, card, ratio):
    gpu = open_gpu(card)
    assert_float32_accuracy(by_backend(gpu, False), [apart_term(ratio, device=gpu.device)])


@pytest.mark.parametrize("multiprocessors", [1, 16])
def test_a_network_with_a_scalar_and_a_sparse_layer_keeps_the_float32_rule(
    gpu, monkeypatch, multiprocessors
):
    monkeypatch.setattr(gpu, "multiprocessors", multiprocessors)
    terms = network_terms(*NETWORKS[0], 70, gpu.device)
    terms.insert(1, *random_terms((70, 1), [(0, 1)], device=gpu.device))
    terms.insert(3, uneven_term("few-hot", True, "one column", device=gpu.device))
    assert_float32_accuracy(by_backend(gpu, True), terms)


@pytest.mark.parametrize(("features", "backprops"), [(1e-18, 1e15), (1e17, 1e-17), (1e-40, 1.0)])
def test_the_split_keeps_rows_of_any_size(gpu, features, backprops):
    f, g = one_term(gpu, (40, 1), (70, 70), torch.float32)[0].left
    sizes = torch.logspace(-2, 0, 40, device=gpu.device)[:, None, None]
    side = Side(f * sizes * features, g * sizes.flip(0) * backprops)
    side.backprops[7] = 0
    terms = [Term(side, side, 1.0 if features < 1e-30 else 0.0)]
    assert_within_rounding(run(gpu, "f32-split", terms, (40, 1, 40, 1), True), terms)


@pytest.mark.parametrize("policy", POLICIES[1:3])
@pytest.mark.parametrize("multiprocessors", [1, 16])
def test_offsets_beyond_32_bits(gpu, policy, multiprocessors):
    """Rows lie so far apart that the last is past 2^31 entries. Only their pages are touched."""
    dtype, n, pitch = dtype_of(policy), 66, 2**25
    terms = one_term(gpu, (n, 1), (3, 500), dtype)
    if isinstance(gpu, EmulatedGpu):
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | 0x4000  # MAP_NORESERVE
        memory = torch.frombuffer(mmap.mmap(-1, n * pitch * dtype.itemsize, flags), dtype=dtype)
    elif torch.cuda.mem_get_info()[0] > 2 * n * pitch * dtype.itemsize:
        memory = torch.empty(n * pitch, dtype=dtype, device=gpu.device)
    else:
        pytest.skip("needs more GPU memory")
    rows = memory.view(n, 1, pitch)
    side = Side(rows[..., 100:103].copy_(terms[0].left.features), terms[0].left.backprops)
    out = rows[..., :n, None].fill_(math.nan)
    method = Method(usable(gpu, policy), multiprocessors=multiprocessors)
    assert (gpu.plan(method, terms, out, True).slices > 0) == (multiprocessors > 1)
    gpu.assemble(method, [Term(side, side, 1.0)], out, True)
    assert_within_rounding(out, terms)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_more_than_2_to_the_31_entries(gpu, dtype):
    n = 200 if isinstance(gpu, EmulatedGpu) else 46_400
    if n > 200 and torch.cuda.mem_get_info()[0] < 1.2 * n * n * dtype.itemsize:
        pytest.skip("needs more GPU memory")
    net = ntkit.MLP([2, 64, 1], dtype=dtype).to(gpu.device)
    kernel = ntkit.Kernel(net, points(n, 2).to(gpu.device), backend="cuda")
    out = kernel.dense(torch.full((n, n), math.nan, dtype=dtype, device=gpu.device))
    assert out.sum(1).isfinite().all()
    for rows in (slice(0, 9), slice(n // 2, n // 2 + 9), slice(n - 130, n)):
        terms = select_block(terms_of(kernel), rows, slice(None))
        assert_within_rounding(out[rows, None, :, None], terms)
        assert torch.equal(out[rows], out[:, rows].T)


@pytest.mark.parametrize("dtype", COSINE_PASSES)
@pytest.mark.parametrize("cosine", [True, False])
@pytest.mark.parametrize("shape", [(0, 3), (1, 1), (700, 3), (5, 256), (3, 1025)])
def test_the_cosine_pass(gpu, dtype, cosine, shape):
    for bias in (None, points(2 * shape[1], seed=1, dtype=dtype).to(gpu.device)[::2]):
        z = 1e4 * points(*shape, dtype=dtype).to(gpu.device)
        u = (30 * (z if bias is None else z + bias)).double()
        slopes = gpu.cosine_pass(z, bias, 30.0, cosine)
        assert_close(z, u.cos() if cosine else u.sin(), 3 * torch.finfo(dtype).eps)
        assert_close(slopes, 30 * (-u.sin() if cosine else u.cos()), 3 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("outputs", ["matrix", "trace", "diagonal", "full"])
@pytest.mark.parametrize("activation", ["cos", "sin", "tanh"])
def test_whole_calls_match_autograd(gpu, route, activation, outputs):
    net = ntkit.MLP([2, 19, 7, 3], activation=activation, dtype=torch.float64)
    x1, x2, there = points(11, 2), points(6, 2, seed=1), route(copy.deepcopy(net).to(gpu.device))
    for inputs in ((x1,), (x1, x2)):
        placed = (x.to(gpu.device) for x in inputs)
        actual = ntkit.ntk(there, *placed, outputs=outputs, backend="cuda")
        assert actual.device == gpu.device
        assert_close(actual.cpu(), oracle.kernel(net, *inputs, outputs=outputs))


def test_the_operator_and_arrays(gpu):
    net, x = ntkit.MLP([2, 9, 2], dtype=torch.float64), points(7, 2)
    expected = oracle.kernel(net, x)
    kernel = ntkit.Kernel(net.to(gpu.device), x.numpy(), backend="cuda")
    assert isinstance(kernel.dense(), np.ndarray)
    assert_close(kernel.dense(), expected)
    assert_close(kernel.rows([5, 0]), expected[[5, 0]])
    assert_close(kernel.diagonal(), expected.diagonal())
    assert_close(kernel @ np.ones(14), expected.sum(1))
    assert_close(ntkit.eigenvalues(kernel), torch.linalg.eigvalsh(expected))


def test_float64_sums_of_float32_factors(gpu):
    net, x = ntkit.MLP([2, 40, 40, 1]).to(gpu.device), points(50, 2).to(gpu.device)
    kernel = ntkit.Kernel(net, x, dtype=torch.float64, factor_dtype=torch.float32, backend="cuda")
    assert_within_rounding(kernel.dense()[:, None, :, None], terms_of(kernel))


def test_the_tf32_switch_changes_no_bit(gpu, route):
    net, x = route(ntkit.MLP([2, 64, 64, 1]).to(gpu.device)), points(64, 2).to(gpu.device)
    expected = ntkit.ntk(net, x, backend="cuda")
    torch.set_float32_matmul_precision("medium")
    try:
        assert torch.equal(ntkit.ntk(net, x, backend="cuda"), expected)
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_side_stream(gpu, dtype):
    """The factors are right only after slow work on that stream, and wrong again after it."""
    terms = one_term(gpu, (150, 1), (5, 70), dtype)
    copies = map_factors(torch.zeros_like, terms)
    out = torch.zeros(150, 1, 150, 1, dtype=dtype, device=gpu.device)
    backend, side = choose_backend("cuda", gpu.device), gpu.runtime.Stream(gpu.index)
    backend.assemble(copies, out, True)
    before = len(gpu.machine.launches()) if isinstance(gpu, EmulatedGpu) else None
    side.wait_stream(gpu.runtime.current_stream(gpu.index))
    with gpu.runtime.stream(side):
        if not isinstance(gpu, EmulatedGpu):
            torch.cuda._sleep(500_000_000)
        for to, source in zip(copies[0].left, terms[0].left, strict=True):
            to.copy_(source)
        backend.assemble(copies, out, True)
        if isinstance(gpu, EmulatedGpu):
            streams = {stream for _, stream, _ in gpu.machine.launches()[before:]}
            assert streams == {side.cuda_stream}
        else:
            assert not side.query(), "the call waited for the device"
        copies[0].left.backprops.zero_()
    side.synchronize()
    assert_within_rounding(out, terms)


@pytest.mark.parametrize("outputs", ["matrix", "full", "diagonal"])
@pytest.mark.parametrize("symmetric", [True, False])
def test_streaming_to_the_host(gpu, monkeypatch, outputs, symmetric):
    monkeypatch.setattr(cuda_backend, "_HOST_BLOCK_ROWS", 128)
    net = ntkit.MLP([2, 9, 2], dtype=torch.float64)
    inputs = [points(150, 2), *([] if symmetric else [points(70, 2, seed=1)])]
    expected, heard = ntkit.ntk(net, *inputs, outputs=outputs), []
    out = on_host(gpu, torch.full_like(expected, math.nan))
    placed = [net.to(gpu.device), *(x.to(gpu.device) for x in inputs)]
    given = out.numpy() if outputs == "full" else out
    options = {"outputs": outputs, "backend": "cuda", "progress": heard.append}
    assert ntkit.ntk(*placed, out=given, **options) is given
    assert_close(out, expected)
    assert len(heard) > 3 and heard == sorted(heard)
    assert not (symmetric and outputs == "matrix") or torch.equal(out, out.T)


@pytest.mark.parametrize("symmetric", [True, False])
def test_packed_factors_that_would_be_too_large_go_in_blocks(gpu, monkeypatch, symmetric):
    terms = one_term(gpu, (150, 2), (2, 3), torch.float64)
    out = torch.full((150, 2, 150, 2), math.nan, dtype=torch.float64, device=gpu.device)
    whole = gpu.plan(Method("f64-fma"), terms, out, symmetric).workspace_bytes
    sizes, assemble = [], gpu.assemble

    def recording(method, *product):
        sizes.append(gpu.plan(method, *product).workspace_bytes)
        assemble(method, *product)

    backend = choose_backend("cuda", gpu.device)
    backend.assemble(terms, out.clone(), symmetric)  # Gets the self-check over with.
    monkeypatch.setattr(cuda_backend, "SMALL_WORKSPACE", whole - 1)
    monkeypatch.setattr(gpu, "assemble", recording)
    backend.assemble(terms, out, symmetric)
    assert_within_rounding(out, terms)
    assert len(sizes) == (6 if symmetric else 9) and max(sizes) < whole
