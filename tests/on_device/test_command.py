"""The commands on the device, through the CUDA kernels."""

import json

import numpy as np
import pytest
import torch
from PIL import Image

from ntkit import cli
from ntkit.backend.cuda.gpu import Gpu
from oracle import assert_close, points


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs beside a photograph, and gives the report and the kernels that were launched."""
    monkeypatch.chdir(tmp_path)
    Image.fromarray((127 * points(30, 40, 3) + 128).byte().numpy()).save("photo.jpg")
    launched = []

    def recording(name):
        real = getattr(Gpu, name)
        return lambda *given, **more: (launched.append(name), real(*given, **more))[1]

    for name in ("assemble", "cosine_pass"):
        monkeypatch.setattr(Gpu, name, recording(name))

    def run(*arguments):
        launched.clear()
        assert cli.main([*arguments, "--json"]) == 0, capsys.readouterr().err
        return json.loads(capsys.readouterr().out), set(launched)

    return run


@pytest.mark.parametrize(
    ("flags", "tolerance"),
    [
        (["--size", "8"], 1e-9),
        (["--size", "8", "--dtype", "float32", "--widths", "64,64"], 1e-4),
        (["--size", "17", "--top", "2", "--dtype", "float64", "--memory", "1M"], 1e-7),
    ],
)
def test_spectrum(command, flags, tolerance):
    common = ["spectrum", "photo.jpg", "--widths", "20,20", *flags]
    expected, launched = command(*common, "--device", "cpu", "--out", "host")
    assert expected["backend"].startswith("cpu") and not launched
    for choice in ([], ["--device", "cuda"]):
        report, launched = command(*common, *choice)
        assert report["backend"].startswith("cuda") and launched == {"assemble", "cosine_pass"}
        assert report["matrix_free"] == expected["matrix_free"] == ("--memory" in flags)
        assert report["trace"] == pytest.approx(expected["trace"], rel=tolerance)
        ours, theirs = report["lambda_min"], expected["lambda_min"]
        assert ours["resolved"] == theirs["resolved"]
        assert max(ours["lower"], theirs["lower"]) <= min(ours["upper"], theirs["upper"])
        assert_close(
            *(np.load(f"{at}/eigenvalues.npy") for at in ("ntkit-spectrum", "host")), tolerance
        )
        with Image.open("ntkit-spectrum/spectrum.png") as figure:
            assert np.asarray(figure).std() > 10


_MODEL = """
import torch
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.matrix, self.head = 3 * torch.randn(2, 16), torch.nn.Linear(16, 1)
    def forward(self, x):
        return self.head((x @ self.matrix).sin()).tanh()
"""


def test_spectrum_of_a_users_model(command, tmp_path):
    (tmp_path / "net.py").write_text(_MODEL)
    common = ["spectrum", "photo.jpg", "--size", "4", "--model", "net.py:Net", "--device"]
    (host, _), (report, launched) = (command(*common, name) for name in ("cpu", "cuda"))
    assert report["top"] == pytest.approx(host["top"]) and launched == {"assemble"}


def test_kernel(command):
    common = ["kernel", "photo.jpg", "--size", "5", "--widths", "9", "-o"]
    command(*common, "host.npy", "--device", "cpu")
    assert command(*common, "K.npy")[1] == {"assemble", "cosine_pass"}
    assert_close(np.load("K.npy"), np.load("host.npy"))


def test_study(command):
    flags = ["--samples", "4,6", "--input-dim", "3", "--widths", "5", "--seeds", "1"]
    assert "assemble" in command("study", "scaling", *flags, "--device", "cuda")[1]


def test_running_out_of_memory_is_one_line(command, monkeypatch, capsys):
    def fail(*_):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 9 GiB.")

    monkeypatch.setattr(Gpu, "assemble", fail)
    assert cli.main(["spectrum", "--size", "4"]) == 2
    assert capsys.readouterr().err.endswith(
        "ntkit spectrum: CUDA out of memory. Tried to allocate 9 GiB.\n"
    )
