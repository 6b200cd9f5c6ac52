"""What a call on a known chain asks of the device. On a GPU, that is most of its time."""

import pytest
import torch
from torch import nn

import ntkit
import oracle
from ntkit.extract import finite
from ntkit.torch_internals import DispatchMode
from oracle import assert_close, points


class Launches(DispatchMode):
    """Lists the operations that do more than make a view or reserve memory."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if not func.is_view and not func.__name__.startswith(("empty", "record_stream")):
            self.names.append(func.__name__)
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("outputs", [1, 3])
def test_a_call_waits_once(outputs, bias, device, waits):
    net = ntkit.MLP([2, 8, 9, 7, outputs], "sin", s=3, bias=bias, dtype=torch.float64)
    expected, x = oracle.kernel(net, points(6, 2)), points(6, 2).to(device)
    assert_close(ntkit.ntk(net.to(device), x).cpu(), expected)
    assert len(waits(lambda: ntkit.ntk(net, x))) == 1


def test_a_call_has_few_operations_and_does_not_ask_what_is_free(device, monkeypatch):
    net, x = ntkit.MLP([2, 8, 8, 8, 1], "sin").to(device), points(6, 2).float().to(device)
    ntkit.ntk(net, x)
    monkeypatch.setattr(ntkit.memory, "free_bytes", lambda _: pytest.fail("it asked"))
    with Launches() as launches:
        ntkit.ntk(net, x)
    # Six products, the last bias, three slopes, and three for the check.
    assert len(launches.names) == 13, launches.names


@pytest.mark.parametrize("joined", [0, finite.JOINED_BYTES])
@pytest.mark.parametrize("bias", [True, False])
def test_faults_are_still_found(bias, joined, device, monkeypatch):
    monkeypatch.setattr(finite, "JOINED_BYTES", joined)
    net = nn.Sequential(nn.Linear(2, 4, bias), nn.Tanh(), nn.Linear(4, 2, bias)).to(device)
    x = points(6, 2).float().to(device)
    ntkit.ntk(net, x)
    spoilt = x.clone()
    spoilt[4, 1] = torch.inf
    with pytest.raises(ntkit.NTKError, match="infinity in row 4"):
        ntkit.ntk(net, spoilt)
    if not bias:
        with pytest.warns(UserWarning, match="underflows"):
            ntkit.ntk(net, x * 1e-25)
    net[2].weight.data *= 1e25
    with pytest.raises(ntkit.NTKError, match="overflows"):
        ntkit.ntk(net, x)
