"""Against kernels that neural-tangents computed: see tests/reference/README.md."""

from pathlib import Path

import numpy as np
import pytest
import torch

import ntkit
from oracle import arrange, assert_close

FOLDER = Path(__file__).parents[1] / "reference"


def load(name):
    data = np.load(FOLDER / f"{name}.npz")
    weights = [data[f"W{i}"] for i in range(sum(key[0] == "W" for key in data))]
    widths = [weights[0].shape[1], *map(len, weights)]
    net = ntkit.MLP(
        widths, str(data["activation"]), float(data["s"]), bias="b0" in data, dtype=torch.float64
    )
    with torch.no_grad():
        for i, layer in enumerate(net.layers):
            layer.weight.copy_(torch.from_numpy(weights[i]))
            if layer.bias is not None:
                layer.bias.copy_(torch.from_numpy(data[f"b{i}"]))
    return net, widths[-1], data


@pytest.mark.parametrize("name", ["cos_scalar", "siren_rgb", "relu_deep", "gaussian_1d"])
def test_cross_kernels(name, backend, route):
    net, count, data = load(name)
    assert_close(net(torch.from_numpy(data["x1"])), data["f1"], 1e-11)
    expected = {
        "full": data["ntk_full"],
        "diagonal": data["ntk_diagonal"],
        "trace": data["ntk_trace"] * count,
        "matrix": arrange(torch.from_numpy(data["ntk_full"]), "matrix"),
    }
    for outputs, values in expected.items():
        actual = ntkit.ntk(route(net), data["x1"], data["x2"], outputs=outputs, backend=backend)
        assert_close(actual, values, 1e-11)


@pytest.mark.parametrize("rows", ["train", "test"])
def test_train_and_test_kernels(rows, backend, route):
    net, count, data = load("dynamics")
    x = [data["x_train"]] if rows == "train" else [data["x_test"], data["x_train"]]
    for outputs, scale in (("full", 1), ("trace", count)):
        actual = ntkit.ntk(route(net), *x, outputs=outputs, backend=backend)
        assert_close(actual, scale * data[f"ntk_{outputs}_{rows}_train"], 1e-11)
