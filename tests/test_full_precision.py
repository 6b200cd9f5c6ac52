"""Torch's TF32 and bfloat16 switches are off while ntkit multiplies, and then as they were."""

import pytest
import torch

import ntkit
from ntkit.full_precision import full_products, plain_operations
from oracle import points

BACKENDS = torch.backends
HAS_SWITCHES = hasattr(BACKENDS, "fp32_precision")
WAYS = {
    "high": lambda: torch.set_float32_matmul_precision("high"),
    "medium": lambda: torch.set_float32_matmul_precision("medium"),
    "allow_tf32": lambda: setattr(BACKENDS.cuda.matmul, "allow_tf32", True),
}
if HAS_SWITCHES:
    WAYS["everywhere"] = lambda: setattr(BACKENDS, "fp32_precision", "tf32")
    WAYS["cuBLAS alone"] = lambda: setattr(BACKENDS.cuda.matmul, "fp32_precision", "tf32")


def switches():
    def read(get):
        try:
            return get()
        except (RuntimeError, AttributeError):  # Torch refuses to sum up a mixed state.
            return None

    return [
        read(torch.get_float32_matmul_precision),
        read(lambda: BACKENDS.cuda.matmul.allow_tf32),
        read(lambda: BACKENDS.mkldnn.matmul.fp32_precision) in (None, "none", "ieee"),
    ]


FULL = ["highest", False, True]


@pytest.fixture(params=WAYS)
def lowered(request):
    WAYS[request.param]()
    assert switches() != FULL
    yield switches()
    torch.set_float32_matmul_precision("highest")
    for owner in (BACKENDS, BACKENDS.cuda.matmul, BACKENDS.mkldnn.matmul) if HAS_SWITCHES else ():
        owner.fp32_precision = "none"


class Watching(torch.overrides.TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ in ("matmul", "linear", "addmm", "mm"):
            self.seen.append(switches())
        return function(*args, **(kwargs or {}))


def test_every_product_is_at_full_precision(lowered, route):
    net, x = route(ntkit.MLP([2, 8, 1])), points(5, 2)
    with Watching() as watching:
        kernel = ntkit.Kernel(net, x, backend="torch")
        kernel.dense(), kernel @ torch.ones(5)
    assert len(watching.seen) > 6 and all(state == FULL for state in watching.seen)
    assert switches() == lowered


def test_overlapping_calls_and_errors_leave_the_switches_as_they_were(lowered):
    with full_products():
        with pytest.raises(ntkit.NTKError):
            ntkit.ntk(ntkit.MLP([2, 8, 1]), torch.full((3, 2), torch.nan))
        assert switches() == FULL
    assert switches() == lowered


@pytest.mark.skipif(not HAS_SWITCHES, reason="needs torch 2.9")
@pytest.mark.parametrize("lowered", ["everywhere"], indirect=True)
def test_an_inherited_setting_stays_inherited(lowered):
    with full_products():
        pass
    BACKENDS.fp32_precision = "ieee"
    assert BACKENDS.cuda.matmul.fp32_precision == "ieee"


@pytest.mark.parametrize("tf32", [True, False])
def test_cudnn_is_left_out_whether_or_not_it_rounds(tf32):
    with BACKENDS.cudnn.flags(enabled=True, allow_tf32=tf32):
        with plain_operations(torch.device("cuda")):
            assert not BACKENDS.cudnn.enabled
        assert BACKENDS.cudnn.enabled and BACKENDS.cudnn.allow_tf32 == tf32
    with plain_operations(torch.device("cpu")):
        assert BACKENDS.mkldnn.enabled
