"""Random programs over a few shared parameters. Every value is (samples, WIDTH)."""

import random

import pytest
import torch
from torch import nn
from torch.nn import functional

import gradient_oracle
import ntkit
import oracle
from ntkit.extract.graph.reference import Reference
from oracle import assert_close, points

WIDTH = 6

# Each takes the parameters, and gives a matrix or a vector.
MATRICES = [
    lambda p: p.w,
    lambda p: p.v,
    lambda p: p.w.T,
    lambda p: -0.5 * p.v.t(),
    lambda p: p.w + p.v.T,
    lambda p: p.w @ p.v / 2,
    lambda p: p.w * p.b,
    lambda p: p.v / (p.g[:, None].square() + 1),
    lambda p: p.w.tanh(),
    lambda p: p.flat.view(WIDTH, WIDTH),
    lambda p: p.flat.view(WIDTH, WIDTH).T,
    lambda p: p.table[:WIDTH],
    lambda p: torch.outer(p.b, p.g),
    lambda p: torch._weight_norm(p.v, p.g[:, None]),
    lambda p: torch._weight_norm(p.v, p.g[:, None]).T * p.s,
    lambda p: p.w.detach(),
]
VECTORS = [
    lambda p: p.b,
    lambda p: p.g,
    lambda p: p.s,
    lambda p: 1 + p.g,
    lambda p: p.s.exp(),
    lambda p: p.w[2],
    lambda p: p.v.diagonal(),
    lambda p: p.w @ p.b,
    lambda p: p.b[None],
]


def in_place(h, other, w, b):
    z = h @ w
    z += b
    z.mul_(0.7)
    z[:, :2] = other[:, 2:4] * 3
    return z.relu_()


def routed(h, other, w, b):
    chosen = other[:, 0] > other[:, 1]
    return h.index_put((chosen,), (h[chosen] @ w).sin())


def in_order(h, other, w, b):
    order = other[:, 0].argsort()
    return (h[order] @ w + b)[order.argsort()]


def shuffled(h, other, w, b):
    order = torch.randperm(len(h), generator=torch.Generator().manual_seed(1))
    return (h[order] * b @ w)[order.argsort()]


def slope(h, other, w, b):
    h = h if h.requires_grad else h.clone().requires_grad_()
    h = h + 0
    return torch.autograd.grad((h @ w + b).sin().sum(), h, create_graph=True)[0]


STEPS = [
    lambda h, other, w, b: h @ w + b,
    lambda h, other, w, b: functional.linear(h, w, b.expand(1, WIDTH)[0]).sin(),
    lambda h, other, w, b: (w @ h.T).T.tanh(),
    lambda h, other, w, b: torch.einsum("ni,oi->no", h, w) * other,
    lambda h, other, w, b: (w @ h[:, :, None])[:, :, 0],
    lambda h, other, w, b: torch.func.vmap(lambda row: w @ row + b.flatten())(h),
    lambda h, other, w, b: (h * b).cos() + other,
    lambda h, other, w, b: h / (2 + b * b) - b,
    lambda h, other, w, b: functional.layer_norm(h + other, (WIDTH,), b.expand(1, WIDTH)[0]),
    lambda h, other, w, b: (torch.stack([h, other, h * other], 1) @ w).sin().sum(1),
    lambda h, other, w, b: (torch.stack([h, other]) @ w + b).tanh().prod(0),
    lambda h, other, w, b: (torch.cat([h, other]) @ w).sin().view(2, -1, WIDTH).mean(0),
    lambda h, other, w, b: (h.repeat_interleave(2, 0) @ w).view(-1, 2, WIDTH)[:, 1],
    lambda h, other, w, b: (h.flip(0) @ w).flip(0).flip(1),
    lambda h, other, w, b: torch.cat([part @ w for part in h.split(3)]),
    lambda h, other, w, b: (h.view(-1, 2) @ w[:2, :2]).view(-1, WIDTH) if h.is_contiguous() else h,
    lambda h, other, w, b: h * w[(other[:, 0].detach().abs() * 9).long() % WIDTH],
    lambda h, other, w, b: h.detach() @ w + other,
    *(in_place, routed, in_order, shuffled, slope),
]


class Program(nn.Module):
    def __init__(self, seed):
        super().__init__()
        square = (WIDTH, WIDTH)
        shapes = {"w": square, "v": square, "flat": (WIDTH**2,), "table": (200, WIDTH)}
        for name, shape in {**shapes, "b": (WIDTH,), "g": (WIDTH,), "s": ()}.items():
            setattr(self, name, nn.Parameter(torch.randn(shape, dtype=torch.float64) / 2))
        draw = random.Random(seed)
        self.outputs = draw.choice([1, 1, 2])
        self.steps = [
            (*(draw.choice(kind) for kind in (STEPS, MATRICES, VECTORS)), draw.randrange(i + 2))
            for i in range(draw.randint(1, 5))
        ]

    def forward(self, x):
        values = [self.table[(x[:, 0].abs() * 199).long()], x]
        for step, matrix, vector, earlier in self.steps:
            values.append(step(values[-1], values[earlier], matrix(self), vector(self)))
        return (values[-1] + self.s * x)[:, : self.outputs]


def hooked(h, other, w, b):
    w, z = w * 1, h * b
    for value in (w, z):
        if value.requires_grad:
            value.register_hook(lambda gradient: gradient.clamp(-0.2, 0.3))
    return (z @ w).sin() + other


def through_a_view(h, other, w, b):
    z = h @ w
    z.view(len(z), 2, -1)[:, 1].mul_(3).add_(b.flatten()[0])
    z.T[0].sin_()
    return z


def by_position(draw, samples):
    """A last step that treats the rows after some cut differently, or does not."""
    cut = draw.randrange(1, samples)
    return draw.choice(
        [
            lambda y: torch.cat([y[:cut], 2 * y[cut:]]),
            lambda y: torch.cat([y[:-cut].detach(), y[-cut:]]),
            lambda y: torch.where(torch.arange(len(y))[:, None] < cut, y, y.sin()),
            lambda y: y.sin() if len(y) > cut else y,
            *[None] * 4,
        ]
    )


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(60))
def test_under_any_budget_a_random_graph_is_exact_or_refused(seed):
    torch.manual_seed(seed)
    draw, model, x = random.Random(seed), Program(seed), points(23, WIDTH, seed=seed)
    extra = draw.choice([hooked, through_a_view]), draw.choice(MATRICES), draw.choice(VECTORS), 0
    model.steps.append(extra)
    last = by_position(draw, len(x))
    function = model if last is None else lambda x: last(model(x))
    v, expected = points(len(x) * model.outputs), oracle.of_output(function(x), model.parameters())
    assert_close(ntkit.ntk(function, x), expected, 1e-11)
    try:
        with ntkit.memory_budget(10 ** draw.uniform(4.3, 5.3)):
            product = ntkit.Kernel(function, x) @ v
    except ntkit.NTKError as error:
        assert isinstance(error, MemoryError) or "where it is in the batch" in str(error)
    else:
        assert_close(product, expected @ v, 1e-10)


@pytest.mark.parametrize("seed", range(250))
def test_a_random_graph_is_exact(seed, monkeypatch):
    def strict(self, gradients):  # The self-check would mend a wrong rule, and so hide it.
        assert not disagrees(self, gradients)
        return set()

    disagrees = Reference.disagrees
    monkeypatch.setattr(Reference, "disagrees", strict)
    torch.manual_seed(seed)
    model = Program(seed)
    x = points(random.Random(seed).choice([1, 2, WIDTH, 2 * WIDTH, 7, 13, 70]), WIDTH, seed=seed)
    kernel = ntkit.Kernel(model, x)
    jacobian = oracle.jacobian(model, x, list(model.parameters())).flatten(0, 1)
    blocks = jacobian.split([parameter.numel() for parameter in model.parameters()], 1)
    parts = {name: j @ j.T for (name, _), j in zip(model.named_parameters(), blocks, strict=True)}
    assert_close(kernel.dense(), sum(parts.values()), 1e-11)
    assert all(not parts[name].any() for name, how in kernel.coverage.items() if how == "unused")


@pytest.mark.parametrize("seed", range(30))
def test_a_random_graph_has_the_exact_gradient(seed, monkeypatch):
    torch.manual_seed(seed)
    model, draw = Program(seed), random.Random(seed)
    inputs = [points(draw.choice([1, 2, WIDTH]), WIDTH, seed=i) for i in range(1 + seed % 2)]
    tensors = [*(x.requires_grad_() for x in inputs), *model.parameters()]
    outputs = draw.choice(["matrix", "trace", "diagonal", "full"])
    kernel = ntkit.ntk(model, *inputs, outputs=outputs, differentiable=True)
    assert not kernel.grad_fn.pullback.by_rows  # That would mend wrong factors, and so hide them.
    # The second derivative of torch's own is partial.
    monkeypatch.setattr(torch, "_weight_norm", lambda v, g: g * v / v.norm(dim=1, keepdim=True))
    expected = gradient_oracle.kernel(model, *inputs, outputs=outputs)
    both = (gradient_oracle.gradients(one, tensors) for one in (kernel, expected))
    gradient_oracle.assert_same_gradients(*both, 1e-9)
