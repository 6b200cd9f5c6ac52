"""Running the compilers and other programs that some tests need."""

import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def lacking(what):
    """Skip the test, or in CI fail it."""
    stop = pytest.fail if os.environ.get("NTKIT_REQUIRE_TOOLS") else pytest.skip
    stop(f"needs {what}")


def need(*programs):
    if missing := [program for program in programs if not shutil.which(program)]:
        lacking(", ".join(missing))


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.splitlines()


def place():
    """Who asked for the torch operation that is under way, as `module:function:line`. Frames that
    only pass an operation on do not count."""
    frame = sys._getframe(2)
    while True:
        module, function = frame.f_globals.get("__name__", ""), frame.f_code.co_name
        passing = module.partition(".")[0] in ("torch", "second_device", "warnings")
        if not (passing or function in ("__torch_function__", "__torch_dispatch__")):
            return f"{module}:{function}:{frame.f_lineno}"
        frame = frame.f_back


def torchrun(*arguments):
    """Two gloo ranks on this machine's loopback."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launcher += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    loopback = "lo" if sys.platform == "linux" else "lo0"
    path = os.pathsep.join(filter(None, (str(ROOT / "tests"), os.environ.get("PYTHONPATH"))))
    environment = {**os.environ, "PYTHONPATH": path, "GLOO_SOCKET_IFNAME": loopback}
    return subprocess.run(
        [*launcher, *arguments], capture_output=True, text=True, env=environment, timeout=600
    )
