"""The gradient of a kernel on the device, against the same on the host."""

import pytest
import torch

import ntkit
import wild_zoo
import zoo
from gradient_oracle import assert_same_gradients, gradients
from ntkit.networks.factories import convert
from oracle import points

ZOO = {**zoo.CHAINS, **zoo.OTHERS, **{name: pair[0] for name, pair in wild_zoo.MODELS.items()}}
NAMES = ["sine", "laplacian", "ntk parameterisation", "straight through", "checkpointed", "conv2d"]
NAMES += ["deep sdf", "rms norm", "dense grid", "squashed", "grouped conv", "experts", "gru"]
NAMES += ["batch norm in eval mode", "scaled by a buffer", "attention within a sample"]


@pytest.mark.parametrize("name", NAMES)
def test_gradients(name, device):
    net, turn, found = ZOO[name](), NAMES.index(name), []
    outputs = ("matrix", "trace", "diagonal")[turn % 3]
    for place in (torch.device("cpu"), device):
        model = convert(net, torch.float64, place)
        inputs = [points(n, 3, seed=n).to(place).requires_grad_() for n in (5, 3)[: 1 + turn % 2]]
        kernel = ntkit.ntk(model, *inputs, outputs=outputs, differentiable=True)
        found.append(gradients(kernel, [*inputs, *model.parameters()]))
        assert {tensor.device for tensor in (kernel, *found[-1])} == {place}
    assert_same_gradients(found[1], found[0])
