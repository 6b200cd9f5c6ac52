"""A tensor subclass that does its own arithmetic has an address that means nothing."""

import pytest
from torch import nn

import ntkit
import oracle
import zoo
from oracle import assert_close, points


@pytest.mark.parametrize(
    ("layer", "shape"),
    [(lambda: nn.Conv2d(4, 6, 3), (4, 14, 14)), (lambda: nn.Linear(64, 64), (100, 64))],
)
def test_as_the_input_of_a_layer_with_many_positions(backend, layer, shape):
    net = zoo.Net(lambda m, x: m.a(zoo.Wrapped(x)).sin().flatten(1).mean(1), a=layer())
    x = points(3, *shape)
    assert_close(ntkit.ntk(net, x, backend=backend), oracle.kernel(net, x))


def test_as_the_backprops_of_two_layers_of_one_shape():
    def net(wrap):
        def forward(m, x):
            return (m.a(x) * wrap(x)).cumsum(1) + (m.b(x) * wrap(x + 1)).cumsum(1)

        return zoo.Net(forward, **layers)

    layers, x = {"a": nn.Linear(3, 3), "b": nn.Linear(3, 3)}, points(5, 3)
    assert_close(ntkit.ntk(net(zoo.Wrapped), x), oracle.kernel(net(lambda x: x), x))
