"""ntkit runs with no compiled extension, and with none of what only POSIX has."""

import builtins
import errno
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch

import ntkit
import oracle
from ntkit import memory
from ntkit.kernel import disk
from tools import run

NET, X = ntkit.MLP([2, 9, 2], dtype=torch.float64), oracle.points(37, 2)
POSIX = ("pread", "preadv", "pwrite", "pwritev", "sysconf", "fork", "register_at_fork", "getuid")

# The libraries load first, as each has its own code for Windows.
_WITHOUT = f"""
import os, sys, warnings
import filelock, matplotlib.pyplot, psutil, scipy.linalg, torch, torch._dynamo
psutil.virtual_memory()
for name in {POSIX}:
    vars(os).pop(name, None)
for name in ("fcntl", "resource", "pwd", "ntkit.backend._native", "ntkit.backend._cuda"):
    sys.modules[name] = None
from ntkit.cli import main
sys.stderr = sys.stdout
assert main("kernel x.npy --widths 9 --memory 20k -o K.npy".split()) == 0
assert main("spectrum --size 5 --widths 9".split()) == 0
assert main("study drift --size 4 --widths 9 --steps 2 --seeds 1".split()) == 0
print("DOCTOR")
assert main(["doctor"]) == 1
"""


@pytest.mark.slow
def test_the_commands_run_and_say_how_to_get_the_kernels(tmp_path):
    np.save(tmp_path / "x.npy", X.numpy())
    work, doctor = "\n".join(run(sys.executable, "-c", _WITHOUT, cwd=tmp_path)).split("DOCTOR")
    assert work.count("NTKIT_REQUIRE_NATIVE") == doctor.count("NTKIT_REQUIRE_NATIVE") == 1
    expected = oracle.kernel(ntkit.MLP([2, 9, 1], dtype=torch.float64), X)
    oracle.assert_close(np.load(tmp_path / "K.npy"), expected)


def test_free_memory_needs_no_proc(monkeypatch):
    def guarded(path, *arguments, real=builtins.open, **options):
        if str(path).startswith(("/proc", "/sys")):
            raise FileNotFoundError(path)
        return real(path, *arguments, **options)

    monkeypatch.setattr(builtins, "open", guarded)
    monkeypatch.delattr(os, "sysconf", raising=False)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=123))
    assert memory.free_bytes(torch.device("cpu")) == 123


def test_a_small_call_does_not_ask_what_is_free(monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: pytest.fail("it asked"))
    oracle.assert_close(ntkit.ntk(NET, X), oracle.kernel(NET, X))


@pytest.fixture
def like_windows(tmp_path, monkeypatch):  # pytest needs os.getuid to make the folder.
    """Files have no count of blocks, and one that is open can be neither renamed nor deleted."""

    def unless_open(real):
        def change(path, *arguments, **options):
            if str(path) in (file.path for file in psutil.Process().open_files()):
                raise PermissionError(errno.EACCES, "The file is in use")
            return real(path, *arguments, **options)

        return change

    for name in ("replace", "unlink"):
        monkeypatch.setattr(Path, name, unless_open(getattr(Path, name)))
    for name in POSIX:
        monkeypatch.delattr(os, name, raising=False)

    def fstat(file, real=os.fstat):
        status = real(file)
        return SimpleNamespace(st_size=status.st_size, st_ino=status.st_ino, st_dev=status.st_dev)

    partial_os = SimpleNamespace(**vars(os) | {"fstat": fstat})
    monkeypatch.setattr("ntkit.kernel.partial_file.os", partial_os)
    monkeypatch.setattr(disk, "_LARGEST_TILE", 256)


def test_a_file_is_locked_resumed_and_finished(like_windows, tmp_path):
    path, heard = tmp_path / "K.npy", []

    def stop(done):
        if done > 0.4:
            with pytest.raises(ntkit.NTKError, match="another process"):
                ntkit.ntk(NET, X, out=path)
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        ntkit.ntk(NET, X, out=path, progress=stop)
    found = np.array(ntkit.ntk(NET, X, out=path, progress=heard.append))
    oracle.assert_close(found, oracle.kernel(NET, X))
    assert heard[0] > 0.4 and os.listdir(tmp_path) == ["K.npy"]


def test_the_lock_of_an_earlier_release_excludes_a_writer(tmp_path):
    fcntl = pytest.importorskip("fcntl")
    with (tmp_path / "K.npy.partial").open("wb") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        with pytest.raises(ntkit.NTKError, match="another process"):
            ntkit.ntk(NET, X, out=tmp_path / "K.npy")


_HOLDS = """
import sys, ntkit, torch
def wait(done):
    if done > 0.4:
        print(flush=True), sys.stdin.read()
with ntkit.memory_budget(1.5e5):
    net, x = ntkit.MLP([2, 8, 1], dtype=torch.float64), ntkit.grid(14, 14, dtype=torch.float64)
    ntkit.ntk(net, x, out=sys.argv[1], progress=wait)
"""


def test_a_live_process_holds_the_lock_and_a_killed_one_does_not(tmp_path):
    net, x = ntkit.MLP([2, 8, 1], dtype=torch.float64), ntkit.grid(14, 14, dtype=torch.float64)
    path, heard = tmp_path / "K.npy", []
    command, pipe = [sys.executable, "-c", _HOLDS, path], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe) as first:
        try:
            assert first.stdout.readline()
            with pytest.raises(ntkit.NTKError, match="another process"):
                ntkit.ntk(net, x, out=path)
        finally:
            first.kill()
    with ntkit.memory_budget(1.5e5):
        found = np.array(ntkit.ntk(net, x, out=path, progress=heard.append))
    oracle.assert_close(found, oracle.kernel(net, x))
    assert heard[0] > 0.4 and os.listdir(tmp_path) == ["K.npy"]


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
@pytest.mark.parametrize(("required", "status"), [("", 0), ("1", 1)])
def test_ci_fails_if_it_cannot_lint_the_workflows(required, status, tmp_path):
    (tmp_path / ".ci").mkdir()
    script = shutil.copy(Path(__file__).parents[1] / ".ci/lint-workflows", tmp_path / ".ci")
    (tmp_path / "dirname").symlink_to(shutil.which("dirname"))
    environment = {"PATH": str(tmp_path), "NTKIT_REQUIRE_TOOLS": required}
    done = subprocess.run([shutil.which("bash"), script], env=environment, capture_output=True)
    assert done.returncode == status and b"NOT CHECKED" in done.stderr
