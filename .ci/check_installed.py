"""Checks that an installed ntkit is whole, and that its command runs on the native kernel. With
--pure, it must have been installed without one, and must run on the `torch` backend and say so."""

import json
import os
import subprocess
import sys
import sysconfig
import tempfile
from importlib.metadata import version
from pathlib import Path

import numpy as np

import ntkit


def run(folder: str, arguments: str, status: int = 0) -> tuple[str, str]:
    command = [Path(sysconfig.get_path("scripts"), "ntkit"), *arguments.split()]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout, done.stderr


def main(pure: bool) -> None:
    package = Path(ntkit.__file__).parent
    assert package.resolve().is_relative_to(Path(sys.prefix).resolve()), f"it came from {package}"
    assert (package / "py.typed").exists()
    assert version("ntkit") == ntkit.__version__
    with tempfile.TemporaryDirectory() as folder:
        printed, warned = run(folder, "spectrum --size 24 --json")
        report = json.loads(printed)
        assert all((Path(folder) / file).stat().st_size for file in report["files"].values())
        Path(folder, "x.csv").write_text("côte;höhe\n0,5;1\n0,25;0\n", "cp1252")
        run(folder, "kernel x.csv --columns côte,höhe -o K.npy")
        assert np.linalg.eigvalsh(np.load(Path(folder, "K.npy"))).min() > 0
        if pure:
            assert warned.count("NTKIT_REQUIRE_NATIVE") == 1, warned
            assert "NTKIT_REQUIRE_NATIVE" in run(folder, "doctor", status=1)[0]
    assert report["backend"].startswith("torch" if pure else "cpu ("), report["backend"]
    assert report["lambda_min"]["resolved"], report["lambda_min"]
    assert ntkit.backends()["cuda"].built or os.environ.get("NTKIT_CUDA") != "ON"
    print(
        f"ntkit {ntkit.__version__} on {report['backend']}, CUDA: {ntkit.backends()['cuda'].built}"
    )


if __name__ == "__main__":
    main(sys.argv[1:] == ["--pure"])
