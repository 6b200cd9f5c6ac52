"""The second device does refuse and log what it claims to, so that the other tests can fail."""

import pytest
import torch

import ntkit


def test_it_refuses_what_cuda_refuses(device):
    there, here = torch.ones(3, device=device), torch.ones(3)
    for call in (
        lambda: there + here,
        lambda: torch.cat([there, here]),
        lambda: there.index_select(0, torch.tensor([0])),
        lambda: here[torch.tensor([0], device=device)],
        lambda: torch.randn(3, device=device, generator=torch.Generator()),
        there.numpy,
    ):
        with pytest.raises((RuntimeError, TypeError)):
            call()
    assert (there * torch.tensor(2.0))[torch.tensor([0])].tolist() == [2.0]


def test_it_logs_an_index_out_of_range(simulated, device):
    with pytest.raises(IndexError):
        torch.ones(3, device=device)[torch.tensor([3], device=device)]
    assert len(simulated.RANGE_FAULTS) == 1
    simulated.RANGE_FAULTS.clear()


def test_waits_are_counted_and_put_down_to_their_caller(device, waits):
    x = torch.ones(3, 1, device=device)
    assert waits(lambda: (x.sum().item(), x.cpu())) == []
    counted = waits(lambda: ntkit.arrays.require_finite(x, "test", "x"))
    assert [at.split(":")[:2] for at in counted] == [["ntkit.arrays", "nonfinite_rows"]]
