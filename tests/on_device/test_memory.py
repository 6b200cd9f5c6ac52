"""A dense eigendecomposition that the device cannot do is done on the host."""

import pytest
import torch

import ntkit
from ntkit.solvers import eigh
from oracle import assert_close, points

N = 30
MATRIX = 8 * N * N


@pytest.fixture
def solved_on(monkeypatch):
    """The kinds of device that torch's solvers were given a whole kernel on."""
    places = set()

    def recording(real):
        def solver(matrix):
            places.update([matrix.device.type] * (matrix.shape[-1] == N))
            if solver.fault and not matrix.is_cpu:
                raise solver.fault
            return real(matrix)

        solver.fault = None
        return solver

    for name in ("eigh", "eigvalsh"):
        monkeypatch.setattr(torch.linalg, name, recording(getattr(torch.linalg, name)))
    return places


def results(device):
    net = ntkit.MLP([2, 16, 16, 1], dtype=torch.float64).to(device)
    x, y = points(N, 2).to(device), points(N).to(device)
    kernel = ntkit.Kernel(net, x)
    found = [
        ntkit.eigenvalues(kernel),
        ntkit.eigenvalues(kernel.dense()),
        ntkit.top_eigenpairs(kernel, 2).vectors,
        ntkit.spectral_density(kernel).counts,
        ntkit.predict(net, x, y, x / 2, ridge=0.1).test,
    ]
    assert {result.device for result in found} == {device}
    return [result.cpu() for result in found]


@pytest.mark.parametrize("obstacle", [None, "memory", "rows", "out of memory", "cuSOLVER"])
def test_the_host_takes_over(obstacle, device, solved_on, monkeypatch):
    expected = results(torch.device("cpu"))
    solved_on.clear()
    if obstacle == "memory":
        monkeypatch.setattr(eigh, "ALWAYS_FITS", 0)
        monkeypatch.setattr(eigh, "working_budget", lambda device: 6 * MATRIX)
    elif obstacle == "rows":
        monkeypatch.setattr(eigh, "_MOST_DEVICE_ROWS", N - 1)
    elif obstacle:
        fault = torch.linalg.LinAlgError if obstacle == "cuSOLVER" else torch.OutOfMemoryError
        torch.linalg.eigh.fault = torch.linalg.eigvalsh.fault = fault(obstacle)
    for actual, wanted in zip(results(device), expected, strict=True):
        assert_close(actual, wanted, 1e-9)
    tried_there = obstacle not in ("memory", "rows")
    assert solved_on == {*[device.type] * tried_there, *["cpu"] * bool(obstacle)}


def test_sizes_on_a_small_card(simulated, device, monkeypatch):
    monkeypatch.setattr(simulated.MODULE, "free", 8e9)
    cpu, double = torch.device("cpu"), torch.float64
    assert [eigh.solver_device(n, double, device, 1) for n in (9_000, 11_000)] == [device, cpu]
    eigh.require_solver_memory("predict", 9_000, 4, double, device)
    with pytest.raises(ntkit.NTKError, match=r"on card:0 needs 14 GB and 8.0 GB are free"):
        eigh.require_solver_memory("predict", 30_000, 4, double, device)
    monkeypatch.setattr(simulated.MODULE, "free", 1e15)
    with pytest.raises(ntkit.NTKError, match=r"kernel needs 32 TB"):  # Of the host's memory.
        eigh.require_solver_memory("predict", 10**6, 4, double, device)
