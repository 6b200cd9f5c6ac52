"""Small float64 models with the traits that real coordinate networks have."""

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint


class Net(nn.Module):
    """`forward(self, x)` over named parts. A tuple stands for a parameter of that shape."""

    def __init__(self, forward, **parts):
        super().__init__()
        self.run = forward
        for name, part in parts.items():
            setattr(self, name, nn.Parameter(torch.randn(part)) if type(part) is tuple else part)
        self.double()

    def forward(self, x):
        return self.run(self, x)


def two_layers(forward, **parts):
    """With `a`, from 3 inputs to 5, and `b`, from 5 to 2."""
    return Net(forward, a=nn.Linear(3, 5), b=nn.Linear(5, 2), **parts)


def derivative(u, x):
    return torch.autograd.grad(u.sum(), x, create_graph=True)[0]


def laplacian(net, x):
    x = x.clone().requires_grad_()
    slope = derivative(net(x), x)
    return sum(derivative(slope[:, i], x)[:, i] for i in range(x.shape[1]))


def navier_stokes(net, x):
    """The residuals of steady flow in a plane, whose fields are (u, v, p)."""
    x = x.clone().requires_grad_()
    fields = net(x)
    u, v, p = (derivative(field, x) for field in fields.T)
    momentum = [
        (fields[:, :2] * slope).sum(1)
        + p[:, i]
        - (derivative(slope[:, 0], x)[:, 0] + derivative(slope[:, 1], x)[:, 1]) / 40
        for i, slope in enumerate((u, v))
    ]
    return torch.stack([*momentum, u[:, 0] + v[:, 1]], 1)


class Wrapped(torch.Tensor):
    """Has no memory of its own, like a quantised tensor. Its views and multiples are wrapped."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        where = {"strides": inner.stride(), "storage_offset": inner.storage_offset()}
        made = cls._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype, **where)
        made.inner = inner
        return made

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        result = func(*(a.inner if isinstance(a, cls) else a for a in args), **kwargs or {})
        return cls(result) if func.is_view or func is torch.ops.aten.mul.Tensor else result


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, gradient):
        return -3 * gradient


class StraightThroughSine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return torch.sin(x)

    @staticmethod
    def backward(ctx, gradient):
        return gradient


def _library_siren(m, x):
    x = x[None]
    for layer in (m.a, m.b):
        z = x.matmul(layer.weight.permute(-1, -2))
        z += layer.bias.unsqueeze(-2)
        x = torch.sin(3 * z)
    return z


def _notebook_siren(m, x):
    x = x.clone().detach().requires_grad_(True)
    return m.b(torch.sin(m.a(x))), x


def _nerf(m, x):
    code = torch.cat([f(2.0**k * x) for k in range(2) for f in (torch.sin, torch.cos)], -1)
    h = functional.relu(m.first(code), inplace=True)
    h = functional.relu(m.skip(torch.cat([code, h], -1)), inplace=True)
    return torch.cat([m.colour(h).sigmoid(), m.density(h)], -1)


def _fourier(m, x):
    return m.head(torch.cat([torch.cos(x @ m.matrix), torch.sin(x @ m.matrix)], 1))


def _finer(m, x):
    z = m.a(x)
    with torch.no_grad():
        scale = z.abs() + 1
    return m.b(torch.sin(scale * z))


def _ignores_result(m, x):
    z = m.a(x)
    z.mul_(2)
    z.relu_()
    return m.b(z)


def _swallows(m, x):
    z = m.a(x)
    try:
        z = z * z.shape[1]
    except Exception:
        z = z * 7
    return m.b(z.sin())


def _binary_connect(m, x):
    full = m.b.weight.data
    m.b.weight.data = full.sign()
    y = m.b(m.a(x).sin())
    m.b.weight.data = full
    return y


def _cancelling_outputs(m, x):
    h = m.a(torch.cat([x, -x])).tanh()
    return m.b(h[: len(x)] + 2 * h[len(x) :])[:, [0, 0]]


def _hooked():
    net = two_layers(lambda m, x: m.b(m.a(x).sin()))
    net.a.register_forward_hook(lambda _, __, z: z * z)
    return net


def _bias_only():
    net = two_layers(lambda m, x: m.b(m.a(x).sin()))
    net.a.weight.requires_grad_(False)
    net.b.bias.requires_grad_(False)
    return net


# Plain chains, which take the closed-form sweep when passed as modules.
CHAINS = {
    "sine": lambda: two_layers(lambda m, x: m.b(torch.sin(3 * m.a(x)))),
    "cosine, s on the right": lambda: two_layers(lambda m, x: m.b((m.a(x) * -2.5).cos())),
    "sequential": lambda: nn.Sequential(
        nn.Linear(3, 5), nn.ReLU(True), nn.Dropout(0), nn.Linear(5, 4), nn.Tanh(), nn.Linear(4, 1)
    ).double(),
    "own parameters": lambda: Net(
        lambda m, x: m.c + torch.sin(x @ m.v.T + m.b) @ m.w, v=(5, 3), b=(5,), w=(5, 2), c=(2,)
    ),
    "in place": lambda: two_layers(_ignores_result),
    "partly frozen": _bias_only,
    "tensor s, flat output": lambda: Net(
        lambda m, x: m.b(torch.sin(m.s * m.a(x))).squeeze(-1),
        a=nn.Linear(3, 5),
        b=nn.Linear(5, 1),
        s=torch.tensor(2.5),
    ),
    "one layer": lambda: nn.Linear(3, 2).double(),
    "tuple": lambda: two_layers(lambda m, x: (m.b(m.a(x).sin()), x)),
}

OTHERS = {
    "library siren": lambda: two_layers(_library_siren),
    "notebook siren": lambda: two_layers(_notebook_siren),
    "nerf": lambda: Net(
        _nerf,
        first=nn.Linear(12, 6),
        skip=nn.Linear(18, 6),
        colour=nn.Linear(6, 3),
        density=nn.Linear(6, 1),
        spare=nn.Linear(2, 2),
    ),
    "fourier features": lambda: Net(_fourier, matrix=(3, 4), head=nn.Linear(8, 2)),
    "finer": lambda: two_layers(_finer),
    "filter net": lambda: two_layers(lambda m, x: m.b(m.a(x).sin() * m.c(x)), c=nn.Linear(3, 5)),
    "layer twice": lambda: two_layers(
        lambda m, x: m.b(m.c(m.c(m.a(x)).sin()).sin()), c=nn.Linear(5, 5)
    ),
    "tied transposed": lambda: Net(lambda m, x: (x @ m.w.T).tanh() @ m.w, w=(5, 3)),
    "square tied transposed": lambda: Net(lambda m, x: (x @ m.w.t()).tanh() @ m.w, w=(3, 3)),
    "weight on the left": lambda: Net(
        lambda m, x: (m.v @ torch.addmm(m.c, m.w, x.T).sin()).T, w=(5, 3), c=(5, 1), v=(2, 5)
    ),
    "vector weight": lambda: Net(lambda m, x: m.a(x).sin() @ m.v, a=nn.Linear(3, 5), v=(5,)),
    "weight and bias at once": lambda: Net(lambda m, x: (x * m.v + m.v).sin() @ m.v, v=(3,)),
    "einsum": lambda: Net(lambda m, x: torch.einsum("ni,oi->no", x, m.w).sin(), w=(2, 3)),
    "ntk parameterisation": lambda: two_layers(
        lambda m, x: functional.linear(
            functional.linear(x, m.a.weight / 3**0.5, 0.1 * m.a.bias).tanh(), -m.b.weight * 0.4
        )
    ),
    "scaled addmm": lambda: Net(
        lambda m, x: torch.addmm(m.c, x, m.w, beta=0.5, alpha=-2).sin(), w=(3, 2), c=(2,)
    ),
    "gains": lambda: two_layers(
        lambda m, x: m.b(torch.sin(m.s * m.a(x) - m.c) * m.g), s=(), c=(1,), g=(5,)
    ),
    "skip": lambda: two_layers(lambda m, x: m.b(m.a(x).sin()) + x[:, :2]),
    "softmax": lambda: two_layers(lambda m, x: m.b(m.a(x).softmax(1)).softmax(1)),
    "one column": lambda: two_layers(lambda m, x: m.b(m.a(x).sin())[:, 1]),
    "frozen layer norm": lambda: two_layers(
        lambda m, x: m.b(m.n(m.a(x))), n=nn.LayerNorm(5).requires_grad_(False)
    ),
    "points folded in": lambda: two_layers(
        lambda m, x: m.b(m.a(torch.stack([x, x * x, x.sin()], 1)).sin()).sum(1)
    ),
    "batches joined": lambda: two_layers(
        lambda m, x: m.b(m.a(torch.cat([x, -2 * x])).sin()).unflatten(0, (2, -1)).prod(0)
    ),
    "laplacian": lambda: two_layers(lambda m, x: laplacian(lambda y: m.b(m.a(y).sin()), x)),
    "checkpointed": lambda: two_layers(
        lambda m, x: checkpoint(lambda h: m.b(h.sin()), m.a(x), use_reentrant=False)
    ),
    "gradient reversal": lambda: two_layers(lambda m, x: m.b(Reverse.apply(m.a(x)).sin())),
    "straight through": lambda: two_layers(lambda m, x: m.b(StraightThroughSine.apply(m.a(x)))),
    "no activation": lambda: two_layers(lambda m, x: m.b(m.a(x))),
    "last activation": lambda: two_layers(lambda m, x: m.b(m.a(x).sin()).tanh()),
    "scaled output": lambda: two_layers(lambda m, x: 2 * m.b(m.a(x).sin())),
    "scaled twice": lambda: two_layers(lambda m, x: m.b((2 * m.a(x) * 3).sin())),
    "bias with alpha": lambda: Net(lambda m, x: torch.add(x @ m.w, m.c, alpha=3), w=(3, 2), c=(2,)),
    "detached weight": lambda: two_layers(lambda m, x: m.a(x).sin() @ m.b.weight.T.detach()),
    "swallowed exception": lambda: two_layers(_swallows),
    "changes its input": lambda: two_layers(lambda m, x: m.b(m.a(x.mul_(2)).sin())),
    "forward hook": _hooked,
    "weights swapped for the call": lambda: two_layers(_binary_connect),
    "cancelling outputs": lambda: two_layers(_cancelling_outputs),
    "zero gradient": lambda: two_layers(lambda m, x: m.b(m.a(x).sgn())),
    "laplacian of a kink": lambda: two_layers(
        lambda m, x: laplacian(lambda y: m.b(m.a(y).abs()).sin(), x)
    ),
}
