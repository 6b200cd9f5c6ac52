"""Kernels written to .npy files, and what a kill or a full disk leaves."""

import errno
import hashlib
import json
import os
import platform
import shutil
import signal
import subprocess
import sys
import warnings

import numpy as np
import pytest
import torch

import ntkit
import oracle
import wild_zoo
from ntkit.extract.chain import recognise
from ntkit.kernel import disk, resuming
from oracle import assert_close, points
from products import jacobian_of
from tools import ROOT

NET, X = ntkit.MLP([2, 9, 2], dtype=torch.float64), points(37, 2)


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(disk, "_LARGEST_TILE", 256)
    return tmp_path / "K.npy"


def names(path):
    return sorted(file.name for file in path.parent.iterdir())


def interrupted(path, model=NET, x=X, share=0.4, **options):
    def stop(done):
        if done > share:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        ntkit.ntk(model, x, out=path, progress=stop, **options)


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


def edit_record(path, **fields):
    record = path.with_suffix(".npy.resume")
    record.write_text(json.dumps(json.loads(record.read_text()) | fields))


def unfinished(path):
    return [path.with_suffix(f".npy.{end}").read_bytes() for end in ("partial", "resume")]


def test_a_record_of_the_second_format(path):
    interrupted(path)
    record = json.loads(unfinished(path)[1])
    assert list(record)[4:] == ["layout", "origin", "sketch", "checksums"]
    assert (record["version"], record["side"], record["done"]) == (2, 8, 7)
    assert len(record["sketch"]) == len(record["checksums"]) == 5


@pytest.fixture
def old(path):
    """The unfinished file of commit 92ab391 lies at `path`. This gives its model and its input."""
    for end in ("partial", "resume"):
        shutil.copy(ROOT / f"tests/reference/stored/K.npy.{end}", path.parent)
    return ntkit.MLP([2, 3, 2], dtype=torch.float64), ntkit.grid(5, 4, dtype=torch.float64)


def test_a_record_of_the_first_format(path, old, backend):
    heard = []
    found = np.array(ntkit.ntk(*old, out=path, backend=backend, progress=heard.append))
    assert heard[0] == 7 / 15 and np.array_equal(found, found.T)
    assert_close(found, oracle.kernel(*old))


@pytest.mark.parametrize("fault", ["model", "input", "done", "entry"])
def test_tiles_of_the_first_format_must_agree(path, old, fault):
    net, x = old
    net.layers[0].bias.data[0] += 1e-10 * (fault == "model")
    x[13, 0] += 1e-10 * (fault == "input")
    edit_record(path, fingerprint="of another processor", done=8 if fault == "done" else 7)
    if fault == "entry":
        np.memmap(f"{path}.partial", "f8", "r+", 128, (40, 40))[2, 20] *= 1 + 1e-15
    before = unfinished(path)
    with pytest.raises(ntkit.NTKError, match=r"another model.*or is damaged"):
        ntkit.ntk(net, x, out=path)
    assert unfinished(path) == before


@pytest.mark.parametrize("other", [None, points(21, 2, seed=1)])
@pytest.mark.parametrize("outputs", ["matrix", "trace", "diagonal", "full"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_another_backend_and_budget_go_on_from_the_finished_tiles(path, dtype, outputs, other):
    options, heard = {"x2": other, "outputs": outputs, "dtype": dtype}, []
    interrupted(path, **options)
    with ntkit.memory_budget(4000):
        found = ntkit.ntk(NET, X, out=path, backend="torch", progress=heard.append, **options)
    expected = oracle.kernel(NET, X, other, outputs=outputs)
    assert_close(np.array(found), expected, 1e-12 if dtype == torch.float64 else 1e-5)
    assert heard[0] > 0.4
    assert other is not None or np.array_equal(found, found.transpose(resuming.MIRRORS[outputs]))


@pytest.mark.parametrize("name", ["deep sdf", "hash grid", "experts"])
def test_another_release_and_thread_count_go_on(path, name, monkeypatch, set_threads):
    net, x, heard = wild_zoo.MODELS[name][0](), points(30, 3), []
    interrupted(path, net, x)
    monkeypatch.setattr(resuming, "__version__", "99")
    set_threads(1)
    found = ntkit.ntk(net, x, out=path, progress=heard.append)
    assert_close(np.array(found), oracle.kernel(net, x))
    assert heard[0] > 0.4


@pytest.mark.usefixtures("functions_recognised")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_file_from_before_functions_were_swept_goes_on(path, dtype, monkeypatch):
    def origin_of_7ab75a5(gram, mark):
        software = "0.1.0", torch.__version__, np.__version__, gram.backend.label
        machine = platform.node(), torch.backends.cpu.get_cpu_capability(), torch.get_num_threads()
        options = sorted(
            one for one in os.environ.items() if one[0].startswith(resuming._LIBRARIES)
        )
        factors = [(own.device, own.ranges[0], own.cost()) for own in (gram.left, gram.right)]
        return hashlib.sha256(
            repr((mark, software, machine, options, factors)).encode()
        ).hexdigest()

    net, heard = ntkit.MLP([2, 9, 9, 2], dtype=torch.float64), []
    with monkeypatch.context() as patch:
        patch.setattr(recognise, "FUNCTIONS", ())
        patch.setattr(resuming, "_origin", origin_of_7ab75a5)
        interrupted(path, lambda x: net(x), dtype=dtype)
    found = ntkit.ntk(lambda x: net(x), X, out=path, dtype=dtype, progress=heard.append)
    assert_close(np.array(found), oracle.kernel(net, X), 1e-12 if dtype == torch.float64 else 1e-4)
    assert heard[0] > 0.4


def test_a_change_is_noticed_on_another_backend_too(path):
    interrupted(path, outputs="diagonal")
    before, moved, swapped = unfinished(path), X.clone(), lambda x: NET(x).flip(1)
    moved[36, 1] += 1e-9  # No finished tile has this sample.
    for model, x, x2 in ((NET, moved, None), (swapped, X, None), (NET, X, X.clone())):
        with pytest.raises(ntkit.NTKError, match="another model, input"):
            ntkit.ntk(model, x, x2, out=path, outputs="diagonal", backend="torch")
    assert unfinished(path) == before


def test_a_change_that_keeps_the_diagonal_is_noticed(path):
    layer = torch.nn.Linear(2, 1).double()
    interrupted(path, layer)
    with pytest.raises(ntkit.NTKError, match="more than rounding"):
        ntkit.ntk(layer, torch.cat([-X[:1], X[1:]]), out=path, backend="torch")


@pytest.mark.parametrize("how", ["auto", "torch"])
@pytest.mark.parametrize("fault", [9999, 8, 5, "zeros", "bit", "mirror bit", "nan"])
def test_what_a_record_claims_wrongly_is_computed_again(path, fault, how):
    interrupted(path)
    data = np.memmap(f"{path}.partial", "f8", "r+", 128, (74, 74))
    if isinstance(fault, int):
        edit_record(path, done=fault)
    elif fault in ("zeros", "nan"):
        data[:20] = 0 if fault == "zeros" else np.nan
    else:
        data.view("i8")[(20, 20) if fault == "bit" else (3, 40)] ^= 1
    with pytest.warns(UserWarning, match="computed again"):
        interrupted(path, share=0.45, backend=how)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The repair itself may have been interrupted.
        found = np.array(ntkit.ntk(NET, X, out=path, backend=how))
    assert_close(found, oracle.kernel(NET, X))
    assert np.array_equal(found, found.T)
    assert how == "torch" or np.array_equal(found, ntkit.ntk(NET, X))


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
        (lambda data, record: record.write_text('{"version": 3}'), "needs a later ntkit"),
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
    real, room = os.write, [20_000]

    def cramped(file, data):
        if room[0] == 0:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        written = real(file, data[: room[0]])
        room[0] -= written
        return written

    with monkeypatch.context() as patch:
        patch.setattr(os, "write", cramped)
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


@pytest.mark.slow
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
real, calls = os.write, iter(range(10**9))
os.write = lambda *a: os.kill(os.getpid(), signal.SIGKILL) if next(calls) == 900 else real(*a)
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
