"""Kernels written to .npy files, and what a kill or a full disk leaves."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch

import ntkit
import oracle
import wild_zoo
from ntkit.kernel import disk
from oracle import assert_close, points
from products import jacobian_of

NET, X = ntkit.MLP([2, 9, 2], dtype=torch.float64), points(37, 2)


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(disk, "_LARGEST_TILE", 256)
    return tmp_path / "K.npy"


def names(path):
    return sorted(file.name for file in path.parent.iterdir())


def interrupted(path, model=NET, x=X, share=0.4):
    def stop(done):
        if done > share:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        ntkit.ntk(model, x, out=path, progress=stop)


@pytest.mark.parametrize("other", [None, points(11, 2, seed=1), points(0, 2)])
@pytest.mark.parametrize("outputs", ["matrix", "trace", "diagonal", "full"])
def test_a_standard_file(path, outputs, other):
    written = ntkit.ntk(NET, X, other, outputs=outputs, out=str(path))
    assert isinstance(written, np.memmap) and names(path) == ["K.npy"]
    assert np.array_equal(np.load(path), ntkit.ntk(NET, X, other, outputs=outputs))


@pytest.mark.parametrize("name", ["deep sdf", "hash grid"])
def test_from_a_kernel_whose_factors_are_recomputed(path, name):
    net, x = wild_zoo.MODELS[name][0](), points(40, 3)
    with ntkit.memory_budget(5e4):
        kernel = ntkit.Kernel(net, x)
    assert len(jacobian_of(kernel).ranges) > 1
    assert_close(np.array(kernel.dense(out=path)), oracle.kernel(net, x))


def test_an_interrupted_run_keeps_the_old_file_and_resumes(path, monkeypatch):
    expected = np.array(ntkit.ntk(NET, X, out=path))
    np.save(path, [1, 2, 3])
    interrupted(path)
    assert np.load(path).tolist() == [1, 2, 3]
    with pytest.raises(ValueError, match=r"pickle|magic"):
        np.load(f"{path}.partial")

    heard = []
    monkeypatch.setattr(disk, "_LARGEST_TILE", 10_000)  # The record's tiles count.
    assert np.array_equal(ntkit.ntk(NET, X, out=path, progress=heard.append), expected)
    assert heard[0] > 0.4 and names(path) == ["K.npy"]


def test_a_record_of_the_first_format(path):
    interrupted(path)
    record = json.loads(path.with_suffix(".npy.resume").read_text())
    assert record == {"version": 1, "fingerprint": record["fingerprint"], "side": 8, "done": 7}


def test_a_changed_model_or_input_is_noticed_and_nothing_is_lost(path):
    interrupted(path)
    moved, other = X.clone(), ntkit.MLP([2, 9, 2], s=30.001, dtype=torch.float64)
    moved[36, 1] += 1e-15
    for model, x, options in ((NET, moved, {}), (other, X, {}), (NET, X, {"dtype": torch.float32})):
        with pytest.raises(ntkit.NTKError, match=r"another model, input.*delete"):
            ntkit.ntk(model, x, out=path, **options)
    assert np.array_equal(ntkit.ntk(NET, X, out=path), ntkit.ntk(NET, X))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data, record: record.write_text("{"), "damaged"),
        (lambda data, record: record.write_text('{"version": 1, "done": 3}'), "damaged"),
        (lambda data, record: record.write_text('{"version": 2}'), "needs a later ntkit"),
        (lambda data, record: record.unlink(), "missing"),
        (lambda data, record: os.truncate(data, 1000), "cut short"),
    ],
)
def test_damage_is_noticed_and_the_advice_works(path, damage, message):
    interrupted(path)
    data = path.with_suffix(".npy.partial")
    damage(data, path.with_suffix(".npy.resume"))
    with pytest.raises(ntkit.NTKError, match=message):
        ntkit.ntk(NET, X, out=path)
    data.unlink()
    assert np.array_equal(ntkit.ntk(NET, X, out=path), ntkit.ntk(NET, X))


def test_a_full_disk(path, monkeypatch):
    real, room = os.pwrite, [20_000]

    def cramped(file, data, offset):
        if room[0] == 0:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        written = real(file, data[: room[0]], offset)
        room[0] -= written
        return written

    with monkeypatch.context() as patch:
        patch.setattr(os, "pwrite", cramped)
        with pytest.raises(ntkit.NTKError, match=r"No space left.*run the same again"):
            ntkit.ntk(NET, X, out=path)
    assert not path.exists()
    assert np.array_equal(ntkit.ntk(NET, X, out=path), ntkit.ntk(NET, X))

    monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(0, 0, 1000))
    with pytest.raises(ntkit.NTKError, match=r"needs 44 kB more, and its disk has 1\.0 kB"):
        ntkit.ntk(NET, X, out=path)
    assert names(path) == ["K.npy"]


def test_a_run_whose_file_was_replaced_leaves_the_old_kernel(path):
    np.save(path, [1, 2, 3])

    def meanwhile(done):
        if 0.5 < done < 0.6:
            os.unlink(f"{path}.partial")
            interrupted(path)

    with pytest.raises(ntkit.NTKError, match="deleted or replaced"):
        ntkit.ntk(NET, X, out=path, progress=meanwhile)
    assert np.load(path).tolist() == [1, 2, 3]
    path.chmod(0o600)
    assert np.array_equal(ntkit.ntk(NET, X, out=path), ntkit.ntk(NET, X))
    assert path.stat().st_mode & 0o777 == 0o600


def test_chunks_of_another_size_resume_with_the_same_bits(tmp_path):
    net, x = wild_zoo.mlp(width=100, between=torch.nn.SiLU), points(387, 3)
    with ntkit.memory_budget(7e5):
        expected = np.array(ntkit.ntk(net, x, out=tmp_path / "whole.npy"))
        interrupted(tmp_path / "K.npy", net, x)
    with ntkit.memory_budget(1.1e6):
        assert np.array_equal(ntkit.ntk(net, x, out=tmp_path / "K.npy"), expected)


def test_a_second_writer_is_turned_away(path):
    def meanwhile(done):
        if 0 < done < 0.1:
            with pytest.raises(ntkit.NTKError, match="another process"):
                ntkit.ntk(NET, X, out=path)

    assert np.array_equal(ntkit.ntk(NET, X, out=path, progress=meanwhile), ntkit.ntk(NET, X))


@pytest.mark.parametrize(
    ("name", "message"), [("K.txt", "must end in .npy"), ("no/K.npy", "no folder")]
)
def test_a_wrong_path(path, name, message):
    with pytest.raises(ntkit.NTKError, match=message):
        ntkit.ntk(lambda x: pytest.fail("the model ran"), X, out=path.parent / name)


_KILLED = """
import os, signal, sys
from ntkit import cli
real, calls = os.pwrite, iter(range(10**9))
os.pwrite = lambda *a: os.kill(os.getpid(), signal.SIGKILL) if next(calls) == 900 else real(*a)
cli.main(sys.argv[1:])
"""


def test_the_command_resumes_after_a_kill_with_the_same_bits(tmp_path, capsys):
    from ntkit import cli

    np.save(tmp_path / "x.npy", points(300, 3).numpy())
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
    killed = subprocess.run(
        [sys.executable, "-c", _KILLED, *command, tmp_path / "K.npy"], capture_output=True
    )
    assert killed.returncode == -signal.SIGKILL and not (tmp_path / "K.npy").exists()
    assert json.loads((tmp_path / "K.npy.resume").read_text())["done"] > 2
    for name in ("K.npy", "whole.npy"):
        assert cli.main([*command, str(tmp_path / name)]) == 0
        assert json.loads(capsys.readouterr().out)["n"] == 300
    assert (tmp_path / "K.npy").read_bytes() == (tmp_path / "whole.npy").read_bytes()
    assert_close(
        np.load(tmp_path / "K.npy"),
        ntkit.ntk(ntkit.MLP([3, 16, 1], dtype=torch.float64), points(300, 3)),
    )
