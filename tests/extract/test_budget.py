"""Peak memory, measured in a process of its own."""

import json
import sys

import pytest
import torch
from torch import nn

import ntkit
import oracle
import wild_zoo
import zoo
from oracle import assert_close, points
from tools import run

_SCRIPT = """
import json, torch, ntkit
from torch import nn
from ntkit.bench.meters import with_peak

def peak(model, x, budget, call=ntkit.Kernel, **options):
    with ntkit.memory_budget(budget):
        call(model, x[:4], **options)  # This loads the libraries' code.
        return with_peak(lambda: call(model, x, **options), x.device)[1]

conv = nn.Sequential(nn.Conv2d(1, 16, 3), nn.ReLU(), nn.Conv2d(16, 1, 3), nn.AdaptiveAvgPool2d(1))
head, waves = nn.Linear(20000, 1), torch.randn(2, 20000)
small, bins = nn.Linear(2, 1), torch.randn(20000)
labels = nn.Sequential(nn.Linear(16, 8), nn.GELU(), nn.Linear(8, 1200)).double()
x, traced = torch.randn(32, 16).double(), {"call": ntkit.ntk, "outputs": "trace"}
def refused(model, x):
    try:
        ntkit.Kernel(model, x)
    except MemoryError:
        return
    raise AssertionError("it was not refused")

many = ntkit.Kernel(ntkit.MLP([2, 256, 256, 1]), torch.rand(2000, 2))
print(json.dumps({
    "many columns": peak(many, torch.rand(2000, 300), 50e6, lambda k, v: len(v) > 4 and k @ v),
    "a few large images": peak(conv, torch.rand(9, 1, 256, 256), 50e6, refused),
    "convolution": peak(conv, torch.rand(300, 1, 32, 32), 50e6),
    "constant features": peak(lambda x: head((x @ waves).sin()), torch.rand(600, 2), 50e6),
    "wide temporaries": peak(lambda x: (small(x) * bins).sin().sum(1), torch.rand(600, 2), 50e6),
    "identity head": peak(labels, x, 1e12, **traced),
    "chain": peak(ntkit.MLP([16, 8, 1200]).double(), x, 1e12, **traced),
    "softmax head": peak(lambda x: labels(x).softmax(1), x, 1e12, **traced),
}, separators=(",", ":")).replace(" ", "_"))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's peak memory")
def test_peaks():
    """The first five have a budget of 50 MB. The others' backprops would come to 370 MB."""
    peaks = json.loads(run(sys.executable, "-c", _SCRIPT)[0])
    assert len(peaks) == 8
    assert {name: peak for name, peak in peaks.items() if peak > 1.25 * 50e6} == {}


@pytest.mark.parametrize("name", [*zoo.CHAINS, *wild_zoo.MODELS])
def test_measuring_a_model_changes_nothing(name):
    model = (zoo.CHAINS[name] if name in zoo.CHAINS else wild_zoo.MODELS[name][0])()
    with ntkit.memory_budget(1e9):
        measured = ntkit.ntk(model, points(12, 3))
    assert torch.equal(measured, ntkit.ntk(model, points(12, 3)))


@pytest.mark.parametrize("outputs", ["trace", "diagonal", "full"])
@pytest.mark.parametrize("head", [nn.Identity(), nn.Softmax(1)])
def test_many_outputs(head, outputs, backend):
    net = nn.Sequential(nn.Linear(2, 3), nn.GELU(), nn.Linear(3, 40), head).double()
    x, other, shares = points(5, 2), points(3, 2, seed=1), []
    with ntkit.memory_budget(2e5):  # It is small enough to make groups of outputs.
        own = ntkit.ntk(net, x, outputs=outputs, backend=backend, progress=shares.append)
        cross = ntkit.ntk(net, x, other, outputs=outputs, backend=backend)
    assert_close(own, oracle.kernel(net, x, outputs=outputs))
    assert_close(cross, oracle.kernel(net, x, other, outputs=outputs))
    assert torch.equal(own, own.transpose(0, 1).mT if outputs == "full" else own.transpose(0, 1))
    assert shares == sorted(shares) and shares[-1] == 1
