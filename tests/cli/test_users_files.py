"""Data and networks reach every command through the same readers."""

import json
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file, save_model
from scipy.io import wavfile

import ntkit
import oracle
from ntkit.io.models import load_weights

MODEL = """
import torch
print("loading")

class Net(torch.nn.Module):
    def __init__(self, input_dim=2, width=7):
        super().__init__()
        self.first, self.last = torch.nn.Linear(input_dim, width), torch.nn.Linear(width, 2)
        self.drop = torch.nn.Dropout()

    def forward(self, x):
        print("running")
        return self.last(self.drop(self.first(x).sin()))

def broken():
    return 1 / 0

def narrow():
    return Net(input_dim=5)
"""
POINTS = oracle.points(12, 3)


@pytest.fixture(autouse=True)
def files(command):
    Path("net.py").write_text(MODEL)
    lines = (f"p{i};{';'.join(map(repr, row))}\n" for i, row in enumerate(POINTS.tolist()))
    Path("$t^$.csv").write_text("=cmd();x;y;$z_$\n" + "".join(lines).replace(".", ","), "utf-16")


@pytest.mark.parametrize("kind", ["table", "untargeted", "sound"])
def test_spectrum_of_points(command, kind):
    wavfile.write("a.wav", 8000, POINTS[:, :2].numpy())
    flags, x, said = {
        "table": (["$t^$.csv", "--target", "$z_$"], POINTS[:, :2], "columns 'x', 'y'; target"),
        "untargeted": (["$t^$.csv"], POINTS, "left out: column '=cmd()'"),
        "sound": (["a.wav"], ntkit.grid(12, dtype=torch.float64), "mean of 2 channels"),
    }[kind]
    status, _, err = command("spectrum", *flags, "--widths", "9")
    kernel = oracle.kernel(ntkit.MLP([x.shape[1], 9, 1], dtype=torch.float64), x)
    assert status == 0 and said in err
    oracle.assert_close(np.load("ntkit-spectrum/eigenvalues.npy"), torch.linalg.eigvalsh(kernel))


def test_a_study_of_a_table(command):
    flags = ["$t^$.csv", "--target", "4", "--widths", "9", "--s", "2", "--seeds", "1", "--json"]
    report = json.loads(command("study", "frequency", *flags, "--no-rescale")[1])
    direct = ntkit.studies.frequency(POINTS[:, :2], POINTS[:, 2], widths=[9], s=2, seeds=1)
    assert report["recommended"]["cos"] == pytest.approx(direct.summary["recommended"]["cos"])


@pytest.mark.slow
@pytest.mark.parametrize(
    "wrap", [dict, lambda s: {"model": {f"module.{k}": v for k, v in s.items()}}]
)
def test_a_users_network_with_its_weights(command, capsys, wrap):
    net = runpy.run_path("net.py")["Net"](3).double().eval()
    torch.nn.init.normal_(net.first.weight)  # Not representable in float32.
    torch.save(wrap(net.state_dict()), "w.pt")
    expected = oracle.kernel(net, POINTS)
    capsys.readouterr()
    flags = ["$t^$.csv", "--model", "net.py:Net", "--weights", "w.pt", "--json"]
    assert json.loads(command("kernel", *flags, "-o", "K.npy")[1])["n"] == 12
    oracle.assert_close(np.load("K.npy"), expected)
    assert json.loads(command("spectrum", *flags)[1])["trace"] == pytest.approx(
        float(expected.trace())
    )
    report = json.loads(command("study", "memorization", *flags, "--steps", "1", "--seeds", "1")[1])
    assert report["parameters"] == 44


SAVERS = {
    "w.pt": torch.save,
    "w.safetensors": save_file,
    "w.npz": lambda state, name: np.savez_compressed(name, **state),
}


@pytest.mark.parametrize("name", SAVERS)
def test_weights_for_the_built_in_network(command, name):
    net = ntkit.MLP([3, 9, 1], seed=5)
    SAVERS[name](net.state_dict(), name)
    arguments = "kernel", "$t^$.csv", "--widths", "9", "--weights", name, "-o", "K.npy"
    command(*arguments)
    oracle.assert_close(np.load("K.npy"), oracle.kernel(net.double(), POINTS))
    Path(name).write_bytes(Path(name).read_bytes()[:-30])
    status, _, err = command(*arguments)
    assert status == 2 and name in err.splitlines()[-1]


def test_a_tied_weight_has_one_name_in_safetensors():
    saved, loaded = (torch.nn.Sequential(*[torch.nn.Linear(2, 2)] * 2) for _ in range(2))
    save_model(saved, "w.safetensors")
    assert torch.equal(load_weights(loaded, Path("w.safetensors"))[1].weight, saved[1].weight)


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model net.py", "file.py:factory"),
        ("--model none.py:Net", "no Python file"),
        ("--model net.py:make", "no function or class named 'make'"),
        ("--model net.py:broken", "'net.py', line 16: ZeroDivisionError"),
        ("--model net.py:narrow", "fails on float64 points of shape"),
        ("--model net.py:Net --widths 3", "--widths is for the built-in network"),
        ("--model net.py:Net --s 3", "def make(s)"),
        ("--model net.py:Net --weights other.pt", "Missing key"),
        ("--model net.py:Net --weights trap.pt", "holds more than tensors"),
        ("--model net.py:Net --weights net.py", "net.py"),
        ("--weights none.pt", "No such file"),
    ],
)
def test_a_bad_network_is_one_line(command, flags, message):
    torch.save({"w": torch.ones(1)}, "other.pt")
    torch.save(Trap(), "trap.pt")
    status, out, err = command("spectrum", "--size", "3", *flags.split())
    assert (status, out) == (2, "") and message in err.splitlines()[-1]
    assert not Path("ran").exists()


@pytest.mark.parametrize("name", ["kernel", "spectrum", "study drift"])
def test_the_help_names_every_format(command, name):
    said = command(*name.split(), "--help")[1]
    assert all(suffix in said for suffix in (".csv.gz", ".npy", ".npz", ".safetensors"))


def test_big_endian_weights():
    np.savez("w.npz", weight=np.array([[0.1, 2]], ">f8"))
    model = load_weights(torch.nn.Linear(2, 1, bias=False), Path("w.npz"))
    assert model.weight.tolist() == [[0.1, 2]]
