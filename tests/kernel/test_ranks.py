"""Two gloo ranks on this machine's loopback, started by torchrun."""

import json

import numpy as np
import pytest
import torch

from ntkit import cli, ranks
from oracle import points
from tools import ROOT, torchrun


@pytest.mark.slow
def test_uneven_shards_match_one_process_and_errors_reach_every_rank():
    done = torchrun(ROOT / "tests/kernel/on_two_ranks.py")
    assert done.returncode == 0, done.stderr[-6000:]
    assert done.stdout.count("is done") == 2


@pytest.mark.slow
def test_the_command_shares_out_its_tiles(tmp_path):
    np.save(tmp_path / "x.npy", points(300, 2).numpy())
    command = [
        "kernel",
        str(tmp_path / "x.npy"),
        "--widths",
        "16",
        "--memory",
        "1M",
        "--json",
        "-o",
    ]
    done = torchrun("-m", "--", "ntkit", *command, tmp_path / "two.npy")
    assert done.returncode == 0, done.stderr[-6000:]
    assert json.loads(done.stdout.splitlines()[-1])["ranks"] == 2
    assert cli.main([*command, str(tmp_path / "one.npy")]) == 0
    assert (tmp_path / "two.npy").read_bytes() == (tmp_path / "one.npy").read_bytes()

    (tmp_path / "two.npy.partial").write_text("Only the first rank looks at this.")
    done = torchrun("-m", "--", "ntkit", *command, tmp_path / "two.npy")
    assert done.returncode != 0 and "missing or damaged" in done.stderr


@pytest.mark.parametrize(
    ("config", "device"),
    [("cpu:gloo,cuda:gloo", "cpu"), ("cuda:nccl,cpu:gloo", "cpu"), ("cuda:nccl", "cuda:3")],
)
def test_tensors_are_exchanged_where_the_group_has_a_backend(config, device, monkeypatch):
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)
    assert ranks._exchange_device(config) == torch.device(device)
