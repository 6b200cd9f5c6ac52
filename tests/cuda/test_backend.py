"""The CUDA backend's decisions: policies, fallbacks, streaming, and what it tells the user."""

import json
import math
import warnings

import pytest
import torch

import ntkit
from ntkit import cli
from ntkit.backend.choice import choose_backend
from ntkit.backend.cuda import backend as cuda_backend
from ntkit.backend.cuda import gpu as gpu_module
from ntkit.backend.cuda import self_check
from ntkit.backend.cuda.gpu import Method
from ntkit.jacobian.terms import Side, Term
from oracle import assert_close, points
from products import assert_within_rounding

CUDA = torch.device("cuda")


def product(dtype, n=40, widths=(2, 64)):
    side = Side(*(points(n, 1, width, dtype=dtype) for width in widths))
    return [Term(side, side, 1.0)], torch.full((n, 1, n, 1), math.nan, dtype=dtype)


def policies_used(gpu, terms, out, name="auto"):
    used, assemble = [], gpu.assemble

    def recording(method, terms, to, symmetric):
        used.extend([method.policy, *method.fallbacks] if to is out else [])
        assemble(method, terms, to, symmetric)

    gpu.assemble = recording
    choose_backend(name, CUDA).assemble(terms, out, True)
    assert_within_rounding(out, terms)
    return used


@pytest.mark.parametrize(
    ("card", "code", "single", "double"),
    [
        (75, None, "f32-fma", "f64-fma"),
        (80, None, "f32-split f32-fma64", "f64-m8n8k4"),
        (86, None, "f32-split f32-fma f32-fma64", "f64-fma"),
        (89, None, "f32-split f32-fma f32-fma64", "f64-fma"),
        (90, None, "f32-split f32-fma64", "f64-m16n8k4"),
        (100, None, "f32-split f32-fma64", "f64-m16n8k4"),
        (120, None, "f32-split f32-fma f32-fma64", "f64-fma"),
        (90, 80, "f32-split f32-fma64", "f64-m8n8k4"),  # A build for older cards alone.
        (90, 75, "f32-fma", "f64-fma"),
    ],
)
def test_each_card_gets_its_policy(emulate, card, code, single, double):
    gpu = emulate(card, architecture=code)
    assert policies_used(gpu, *product(torch.float32)) == single.split()
    assert policies_used(gpu, *product(torch.float64)) == [double]


@pytest.mark.parametrize("shape", [{"n": 32}, {"widths": (63, 63)}])
def test_thin_or_narrow_products_are_not_split(emulate, shape):
    assert policies_used(emulate(), *product(torch.float32, **shape)) == ["f32-fma"]


def test_forcing_a_policy(emulate, monkeypatch):
    monkeypatch.setenv("NTKIT_CUDA_POLICY", "f64-m8n8k4")
    assert policies_used(emulate(), *product(torch.float64)) == ["f64-m8n8k4"]
    assert policies_used(emulate(), *product(torch.float32)) == ["f32-split", "f32-fma64"]
    monkeypatch.setenv("NTKIT_CUDA_POLICY", "f32-split")  # It then takes every term, unsurveyed.
    assert policies_used(emulate(), *product(torch.float32, widths=(2, 3))) == ["f32-split"]
    emulate(75)
    with pytest.raises(ntkit.NTKError, match=r"cannot run here.*allow f32-fma, f64-fma"):
        choose_backend("auto", CUDA)
    assert not ntkit.backends()["cuda"].usable


@pytest.mark.parametrize(
    ("instruction", "dtype", "bad", "next_best"),
    [
        ("m16n8k4", torch.float64, "f64-m16n8k4", "f64-m8n8k4"),
        ("m16n8k16", torch.float32, "f32-split", "f32-fma"),
    ],
)
def test_a_misread_layout_is_noticed_once(emulate, instruction, dtype, bad, next_best):
    gpu = emulate(scrambled=instruction, checked=True)
    before = torch.get_rng_state()
    with pytest.warns(UserWarning, match=f"{bad} kernel failed its self-check.*differs") as caught:
        assert policies_used(gpu, *product(dtype)) == [next_best]
    assert [warning.filename for warning in caught] == [__file__]
    assert torch.equal(torch.get_rng_state(), before)
    gpu.multiprocessors, launches = 1, len(gpu.machine.launches())
    assert policies_used(gpu, *product(dtype)) == [next_best]
    assert len(gpu.machine.launches()) == launches + 3  # The table, the panel and the product.


def test_with_no_sound_policy_auto_takes_torch_and_cuda_raises(emulate):
    gpu = emulate(planted="no barrier before the stores", checked=True)
    with pytest.warns(UserWarning, match="CUDA failed while launching") as caught:
        assert policies_used(gpu, *product(torch.float64)) == []
    assert len(caught) == 3
    with pytest.raises(ntkit.NTKError, match="backend 'cuda' cannot run: f64-m16n8k4 and"):
        policies_used(gpu, *product(torch.float64), name="cuda")
    assert not ntkit.backends()["cuda"].usable


def test_a_fault_inside_a_kernel_is_put_down_to_it(emulate, monkeypatch):
    def fault(*_, **__):
        raise RuntimeError("CUDA error: misaligned address\nFor debugging consider")

    gpu = emulate(checked=True)
    monkeypatch.setattr(gpu, "assemble", fault)
    assert not ntkit.backends()["cuda"].usable
    assert gpu.verdicts["f64-m16n8k4"] == "it faulted: CUDA error: misaligned address"
    assert gpu.verdicts["f32-fma"].startswith("not tried, because f64-m16n8k4")


def test_a_workspace_may_be_of_any_size(emulate):
    native = emulate()._native._native
    factor, out = (8, 8, (2**16, 1, 2**14), (0, 0, 0)), (8, 8, (2**16, 1, 2**16, 1), (0, 0, 0, 0))
    terms = [(factor, factor, 1.0, factor, factor)]
    method = ["f64-fma"], 132, 0
    size = native.plan(terms, out, True, method)[0]
    assert size > 2**34
    with pytest.raises(ValueError, match="too small"):
        native.assemble(terms, out, True, method, (16, size - 1), 0, 0)
    with pytest.raises(RuntimeError, match="out of bounds"):  # It was launched.
        native.assemble(terms, out, True, method, (16, size), 0, 0)


def test_an_unsound_cosine_pass_is_replaced(emulate, monkeypatch):
    gpu, net, x = emulate(checked=True), ntkit.MLP([2, 8, 1]), points(5, 2)
    real = gpu.cosine_pass
    monkeypatch.setattr(gpu, "cosine_pass", lambda *given, **more: -real(*given, **more))
    with pytest.warns(UserWarning, match="f32-cosine kernel failed"):
        assert_close(ntkit.ntk(net, x, backend="cuda"), ntkit.ntk(net, x), 1e-5)


@pytest.mark.parametrize("card", [80, 89, 90])
def test_sound_kernels_are_far_from_failing_the_self_check(emulate, monkeypatch, card):
    monkeypatch.setattr(self_check, "_ALLOWED", self_check._ALLOWED / 2)
    gpu = emulate(card, checked=True)
    policies = gpu.policies if card == 90 else ["f32-split"]  # No other differs between cards.
    assert {self_check.failure(gpu, policy) for policy in policies} == {None}


def test_a_card_that_the_build_has_no_code_for(emulate):
    with pytest.raises(gpu_module.Unusable, match=r"cannot run on cuda:0 .*no kernel image"):
        emulate(75, architecture=80)


@pytest.mark.usefixtures("emulate")
def test_with_no_cuda_build_auto_warns_once_and_says_how_to_get_one(monkeypatch):
    monkeypatch.setattr(gpu_module.importlib.util, "find_spec", lambda name: None)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [choose_backend("auto", CUDA).label for _ in range(2)] == ["torch"] * 2
    assert ["NTKIT_CUDA=ON pip install" in str(warning.message) for warning in caught] == [True]
    with pytest.raises(ntkit.NTKError, match="built without its CUDA kernels"):
        choose_backend("cuda", CUDA)
    assert not ntkit.backends()["cuda"].built


def test_the_next_block_is_queued_before_the_last_is_waited_for(emulate, monkeypatch):
    monkeypatch.setattr(cuda_backend, "_HOST_BLOCK_ROWS", 128)
    gpu, (terms, out) = emulate(), product(torch.float32, 200, (2, 3))
    choose_backend("cuda", CUDA).assemble(terms, gpu.on_host(out), True)
    assert " ".join(gpu.runtime.log) == "launch copy launch copy wait launch copy wait wait wait"
    assert_within_rounding(out, terms)


def test_an_interrupted_stream_leaves_no_copy_in_flight(emulate, monkeypatch):
    monkeypatch.setattr(cuda_backend, "_HOST_BLOCK_ROWS", 128)
    gpu, (terms, out) = emulate(), product(torch.float32, 200, (2, 3))

    def interrupt(done):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        choose_backend("cuda", CUDA).assemble(terms, gpu.on_host(out), True, interrupt)
    assert all(stream.query() for stream in gpu.runtime.all)


def test_a_kernel_larger_than_the_free_memory_streams_within_it(emulate, monkeypatch):
    gpu, (terms, out) = emulate(), product(torch.float64, 600, (2, 3))
    free, pinned, pin = out.numel() * 8 - 1, [], gpu.pinned
    monkeypatch.setattr(cuda_backend, "free_bytes", lambda device: free)
    monkeypatch.setattr(gpu, "pinned", lambda *size: pinned.append(size[0]) or pin(*size))
    choose_backend("cuda", CUDA).assemble(terms, gpu.on_host(out), True)
    assert_within_rounding(out, terms)
    assert 0 < 8 * sum(pinned) <= free / 4


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda terms, out: (terms, out[1:]), "samples differ"),
        (lambda terms, out: (terms, out[0]), "number of dimensions"),
        (lambda terms, out: (terms, out.float()), "no such policy"),
        (lambda t, out: ([t[0]._replace(right=Side(*t[0].left[::-1]))], out), "differ in width"),
    ],
)
def test_the_extension_refuses_sizes_that_disagree(emulate, change, message):
    with pytest.raises(ValueError, match=message):
        emulate().assemble(Method("f64-fma"), *change(*product(torch.float64)), False)


@pytest.mark.parametrize(
    ("method", "message"),
    [
        (Method("f32-fma", ("f32-split",)), "cannot share a product"),
        (Method("f32-split", ("f32-fma",) * 3), "cannot share a product"),
        (Method("f32-split", ("f64-fma",)), "no such policy"),
        (Method("f32-fma", limit=-1), "out of range"),
        (Method("f32-fma", multiprocessors=-1), "out of range"),
    ],
)
def test_the_extension_refuses_a_method_that_makes_no_sense(emulate, method, message):
    with pytest.raises(ValueError, match=message):
        emulate().assemble(method, *product(torch.float32), False)


def test_doctor_on_this_machine(capsys):
    assert cli.main(["doctor", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["backends"]["cpu"]["usable"]
    assert (report["cuda_build"] is not None) == report["backends"]["cuda"]["built"]
    assert len(report["gpus"]) == torch.cuda.device_count()


def test_doctor_shows_a_failed_self_check(emulate, monkeypatch, capsys):
    emulate(80, scrambled="m8n8k4", checked=True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert cli.main(["doctor"]) == 1
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "cuda:0 emulator, capability 8.0, running sm_80 code" in lines
    assert "f64-fma agrees with torch" in lines
    assert any(line.startswith("f64-m8n8k4 FAILED: it differs") for line in lines)
