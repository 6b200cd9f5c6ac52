"""Float64 models of three inputs whose parameters do more than enter linear layers.

Each comes with the parameters that should be `explicit`; all others should be `fused`.
"""

import copy
import itertools
import warnings

import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn import functional
from torch.nn.utils import parametrizations

from zoo import Net, Reverse, derivative, laplacian, two_layers

MODELS = {}


def model(name, make, *explicit):
    MODELS[name] = make, set(explicit)


def shaken(net):
    """Away from initialisation, where gains of one and norms that equal g hide mistakes."""
    with torch.no_grad():
        for parameter in net.parameters():
            parameter.add_(0.3 * torch.randn_like(parameter))
    return net


def mlp(wrap=lambda layer: layer, between=nn.Identity, width=12):
    layers = [wrap(nn.Linear(3, width)), between(), nn.Tanh(), wrap(nn.Linear(width, width))]
    return shaken(nn.Sequential(*layers, nn.Tanh(), nn.Linear(width, 2)).double()).eval()


def old_weight_norm(layer):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return nn.utils.weight_norm(layer)


def complex_parameter(*shape):
    return nn.Parameter(torch.randn(shape, dtype=torch.cdouble))


def batch_norm():
    layer = nn.BatchNorm1d(12)
    layer.running_mean.normal_()
    layer.running_var.uniform_(0.5, 2)
    return layer


model("layer norm", lambda: mlp(between=lambda: nn.LayerNorm(12)))
model("group norm", lambda: mlp(between=lambda: nn.GroupNorm(3, 12)))
model("batch norm in eval mode", lambda: mlp(between=batch_norm))
model("rms norm", lambda: mlp(between=lambda: nn.RMSNorm(12)))
model(
    "rms norm over two axes",
    lambda: shaken(
        Net(lambda m, x: m.n(m.a(x).view(-1, 2, 3)).sum(1), a=nn.Linear(3, 6), n=nn.RMSNorm((2, 3)))
    ),
)
model("prelu", lambda: mlp(between=lambda: nn.PReLU(12)))
model("weight norm", lambda: mlp(parametrizations.weight_norm))
model("old weight norm", lambda: mlp(old_weight_norm))
model("deep sdf", lambda: mlp(parametrizations.weight_norm, lambda: nn.LayerNorm(12)))
_ORIGINALS = [f"{i}.parametrizations.weight.original" for i in (0, 3)]
model("spectral norm", lambda: mlp(parametrizations.spectral_norm), *_ORIGINALS)
model(
    "weight norm by columns",
    lambda: mlp(lambda layer: parametrizations.weight_norm(layer, dim=1)),
    *(name + digit for name in _ORIGINALS for digit in "01"),
)
model(
    "weight norm, and v used bare",
    lambda: shaken(
        Net(
            lambda m, x: m.a(x).sin() * (x @ m.a.parametrizations.weight.original1.T),
            a=parametrizations.weight_norm(nn.Linear(3, 4)),
        )
    ),
    "a.parametrizations.weight.original1",
)
model(
    "laplacian with weight norm",
    lambda: Net(
        lambda m, x: laplacian(lambda y: m.net(y)[:, 0], x),
        net=mlp(old_weight_norm, width=40),
    ),
)
model(
    "laplacian with layer norm",
    lambda: Net(
        lambda m, x: laplacian(lambda y: m.net(y)[:, 0], x),
        net=mlp(between=lambda: nn.LayerNorm(12)),
    ),
    *("net.1.weight", "net.1.bias"),
)


def _two_residuals(m, x):
    x = x.clone().requires_grad_()
    u = m.net(x)
    slope = derivative(u[:, 0], x)
    return torch.stack([slope[:, 0] * u[:, 1], derivative(slope[:, 1], x)[:, 1] + u[:, 0]], 1)


model("two residuals", lambda: Net(_two_residuals, net=mlp(width=60)))


def _wire(m, x):
    z = m.a(x)
    h = torch.exp(1j * m.omega * z - z.abs().square())
    z = functional.linear(h, m.w, m.c)
    return (torch.exp(2j * z / 4 - (z / 4).abs().square()) @ m.v).real


model(
    "wire",
    lambda: Net(
        _wire,
        a=nn.Linear(3, 20),
        omega=(1,),
        w=complex_parameter(20, 20),
        c=complex_parameter(20),
        v=complex_parameter(20, 2),
    ),
    "omega",
)
model(
    "real weight in complex arithmetic",
    lambda: Net(lambda m, x: (torch.exp(1j * x) @ m.w.cdouble()).sin().imag, w=(3, 2)),
)
model(
    "complex view of a real weight",
    lambda: Net(lambda m, x: (x.cdouble() @ torch.view_as_complex(m.w)).abs(), w=(3, 2, 2)),
    "w",
)
model(
    "conjugated weight",
    lambda: Net(lambda m, x: (torch.exp(1j * x) @ m.w.conj()).real, w=complex_parameter(3, 2)),
    "w",
)


def _corners(x, cells):
    position = (x[:, :2] + 1) / 2 * cells
    low = position.floor()
    for corner in itertools.product((0, 1), repeat=2):
        at = low + low.new_tensor(corner)
        yield at.long(), (1 - (position - at).abs()).prod(1, keepdim=True)


def hashed(look, x, cells, size):
    return sum(w * look((at[:, 0] ^ at[:, 1] * 2654435761) % size) for at, w in _corners(x, cells))


def _hash_grid(m, x):
    levels = [hashed(table, x, 3 * 4**i, 300) for i, table in enumerate(m.tables)]
    return m.head(torch.cat(levels, 1).tanh())


def _tables(**options):
    return nn.ModuleList(nn.Embedding(300, 2, **options) for _ in range(2))


_TABLES = "tables.0.weight", "tables.1.weight"
for _name, _options in {"": {}, "sparse ": {"sparse": True}, "padded ": {"padding_idx": 1}}.items():
    model(
        f"{_name}hash grid",
        lambda options=_options: Net(_hash_grid, tables=_tables(**options), head=nn.Linear(4, 2)),
        *_TABLES,
    )
model(
    "stacked tables",
    lambda: Net(
        lambda m, x: sum(hashed(lambda i, t=t: t[i], x, 5, 400) for t in m.t).sin(), t=(2, 400, 2)
    ),
    "t",
)
model(
    "dense grid",
    lambda: Net(
        lambda m, x: sum(w * m.g[:, at[:, 0], at[:, 1]].T for at, w in _corners(x, 15)).sin(),
        g=(2, 16, 16),
    ),
    "g",
)
model(
    "transposed table",
    lambda: Net(lambda m, x: hashed(lambda i: m.t.T.index_select(0, i), x, 5, 200), t=(2, 200)),
    "t",
)
model(
    "table tied to the head",
    lambda: Net(lambda m, x: hashed(lambda i: m.t[i], x, 5, 90).sin() @ m.t[:2].T, t=(90, 2)),
    "t",
)
model(
    "grid sample",
    lambda: Net(
        lambda m, x: (
            functional.grid_sample(m.g, x[None, None, :, :2], align_corners=True)[0, :, 0].T
        ),
        g=(1, 2, 20, 20),
    ),
    "g",
)


def _convolved(layer, shape):
    size = layer(torch.zeros(1, *shape)).numel()
    return lambda: Net(
        lambda m, x: m.b(m.c(m.a(x).sin().view(len(x), *shape)).tanh().flatten(1)),
        a=nn.Linear(3, torch.Size(shape).numel()),
        c=copy.deepcopy(layer),
        b=nn.Linear(size, 2),
    )


_SQUARE = nn.Conv2d(2, 3, (3, 2), stride=(2, 1), padding=(1, 2), dilation=(1, 2))
model("conv1d", _convolved(nn.Conv1d(2, 3, 3, padding="same"), (2, 6)), "c.weight")
model("conv2d", _convolved(_SQUARE, (2, 5, 4)), "c.weight")
model("conv3d", _convolved(nn.Conv3d(1, 2, 2), (1, 3, 3, 2)), "c.weight")
model("grouped conv", _convolved(nn.Conv1d(4, 4, 2, groups=2), (4, 3)), "c.weight")
model("transposed conv", _convolved(nn.ConvTranspose1d(2, 3, 2), (2, 3)), "c.weight")
model("1 × 1 conv", lambda: Net(lambda m, x: m.c(x.T[None])[0].T.sin(), c=nn.Conv1d(3, 2, 1)))


def _recurrent(kind, **options):
    def forward(m, x):
        return m.b(m.r(torch.stack([x, x.sin()]))[0][-1])

    return lambda: Net(forward, r=kind(3, 24, **options), b=nn.Linear(24, 2)).eval()


model("lstm", _recurrent(nn.LSTM, num_layers=2))
model("gru", _recurrent(nn.GRU))
model("elman", _recurrent(nn.RNN))


def _frequency(forward, shape=()):
    return lambda: two_layers(lambda m, x: m.b(forward(m.a(x), m.s).sin()), s=shape)


model("log frequency", _frequency(lambda z, s: z * s.exp()), "s")
model("1 + gain", _frequency(lambda z, s: z * (1 + s), (5,)), "s")
model("period", _frequency(lambda z, s: z / s))
model("exponent", _frequency(lambda z, s: (z * z + 1) ** s, (5,)))
model("snake", _frequency(lambda z, s: z + (s * z).sin() ** 2 / s, (5,)))
model("mixture", _frequency(lambda z, s: torch.lerp(z, z.cos(), s), (1, 5)))
model("threshold", _frequency(lambda z, s: torch.where(z > 0, z, s) + torch.maximum(z, s), (5,)))
model("polynomial", _frequency(lambda z, s: s[0] * z + s[1] * z * z, (2,)), "s")
model("power of the input", lambda: two_layers(lambda m, x: m.b(m.a((x + 2) ** m.s).sin()), s=()))
model(
    "latent code",
    lambda: Net(
        lambda m, x: m.a(torch.cat([x, m.z.expand(len(x), -1)], 1)).sin(), a=nn.Linear(7, 2), z=(4,)
    ),
)
model(
    "repeated code",
    lambda: Net(
        lambda m, x: m.a(torch.cat([x, m.z.repeat(len(x), 1)], 1)).sin(), a=nn.Linear(7, 2), z=(4,)
    ),
    "z",
)
model(
    "radial basis",
    lambda: Net(lambda m, x: (x[:, None] - m.c).square().sum(2).neg().exp(), c=(4, 3)),
)
model("distances", lambda: Net(lambda m, x: torch.cdist(x, m.c), c=(4, 3)), "c")
model("bilinear", lambda: Net(lambda m, x: m.f(x, x.sin()), f=nn.Bilinear(3, 3, 2)), "f.weight")


def _weight(make, **parts):
    return lambda: Net(lambda m, x: m.b((x @ make(m)).sin()), b=nn.Linear(4, 2), **parts)


model(
    "scaled by a buffer",
    lambda: two_layers(
        lambda m, x: functional.linear(m.a(x).sin(), m.b.weight * m.k, m.b.bias / m.k),
        k=torch.tensor(0.3, dtype=torch.float64),
    ),
)
model("low rank", _weight(lambda m: m.w + 0.5 * m.u @ m.v, w=(3, 4), u=(3, 2), v=(2, 4)))
model("scaled columns", _weight(lambda m: m.w * m.s.exp(), w=(3, 4), s=(4,)), "s")
model("divided rows", _weight(lambda m: (m.w / m.s).T, w=(4, 3), s=(4, 1)))
model("scaled by a scalar", _weight(lambda m: m.s * m.w - m.v, w=(3, 4), v=(3, 4), s=()))
model("normalised by hand", _weight(lambda m: m.g * m.w / m.w.norm(dim=0), w=(3, 4), g=(4,)), "w")
model("squashed", _weight(lambda m: m.w.tanh(), w=(3, 4)), "w")
model("masked", _weight(lambda m: m.w * torch.ones_like(m.w).triu(), w=(3, 4)), "w")
model("sliced", _weight(lambda m: m.w[1:], w=(4, 4)), "w")
model("chunked", _weight(lambda m: m.w.chunk(2)[1] * m.w.chunk(2)[0], w=(6, 4)), "w")
model("flat", _weight(lambda m: m.w.view(3, 4), w=(12,)))
model("permuted rows", _weight(lambda m: m.w[[2, 0, 1]], w=(3, 4)), "w")
model("custom function", _weight(lambda m: Reverse.apply(m.w), w=(3, 4)), "w")
model("exponential", _weight(lambda m: torch.matrix_exp(m.w / 3)[:3], w=(4, 4)), "w")
model(
    "hypernetwork",
    _weight(lambda m: m.h(m.z).view(3, 4), h=nn.Linear(2, 12), z=(1, 2)),
    *("h.weight", "h.bias", "z"),
)
model(
    "two shapes of one weight",
    lambda: Net(lambda m, x: (x @ m.w).sin()[:, :2] @ m.w.view(2, 6), w=(3, 4)),
)
model(
    "ensemble",
    lambda: Net(lambda m, x: torch.bmm(x.expand(2, -1, -1), m.w).sin().sum(0), w=(2, 3, 2)),
    "w",
)
model(
    "weights from the sample",
    lambda: Net(lambda m, x: (m.h(x).view(-1, 2, 3) @ x[:, :, None])[:, :, 0], h=nn.Linear(3, 6)),
)
model(  # The second path weighs far too little to show in the kernel as a whole.
    "faint second path",
    lambda: two_layers(lambda m, x: m.b(m.a(x).sin()) + 1e-9 * m.a.weight.square().sum()),
    "a.weight",
)


def _routed(m, x):
    left, out = x[:, 0] < 0, x.new_zeros(len(x), 2)
    out[left] = m.b(m.a(x[left]).sin())
    out[~left] = m.c(x[~left])
    return out


def _sorted(m, x):
    order = x[:, 0].argsort()
    return m.b(m.a(x[order]).sin())[order.argsort()]


model("experts", lambda: two_layers(_routed, c=nn.Linear(3, 2)))
model("sorted", lambda: two_layers(_sorted))
model("reversed", lambda: two_layers(lambda m, x: m.b(m.a(x.flip(0)).sin().flip(0))))
model(
    "in pieces", lambda: two_layers(lambda m, x: torch.cat([m.b(m.a(p).sin()) for p in x.split(4)]))
)
model(
    "300 points a sample",
    lambda: two_layers(
        lambda m, x: m.b(m.a(x[:, None] * torch.linspace(0, 1, 300).to(x)[:, None]).sin()).mean(1)
    ),
)
model(
    "attention within a sample",
    lambda: Net(
        lambda m, x: m.t(m.a(x[:, :, None]).sin()).sum(1),
        a=nn.Linear(1, 4),
        t=nn.TransformerEncoderLayer(4, 2, 6, dropout=0.0, batch_first=True),
    ),
)


def _leaf_hook():
    net = two_layers(lambda m, x: m.b(m.a(x).sin()))
    net.b.weight.register_hook(lambda gradient: gradient * 0.99)
    return net


def _hook_on_a_copy(m, x):
    weight = m.b.weight.clone()
    weight.register_hook(lambda gradient: gradient / 10)
    return m.a(x) @ weight.T + m.b.bias


def _clipping_hook(m, x):
    h = m.a(x)
    h.register_hook(lambda gradient: gradient / gradient.norm())
    return m.b(h)


def _node_hook(m, x):
    h = m.a(x)
    h.grad_fn.register_hook(lambda gs, _: tuple(None if g is None else g / 10 for g in gs))
    return m.b(h)


model("hook on a parameter", _leaf_hook, "b.weight")
model("hook on a copy", lambda: two_layers(_hook_on_a_copy), "b.weight")
model("clipping hook", lambda: two_layers(_clipping_hook), "a.weight", "a.bias")
model("hook on a node", lambda: two_layers(_node_hook), "a.weight", "a.bias")


def _modulated(m, x):
    code = torch.relu(m.first(m.z))
    gain = torch.sigmoid(m.v @ torch.cat([code, m.z]))
    return m.b(torch.sin(m.a(x)) * gain * m.second(code[None]))


model(
    "modulated by a latent code",
    lambda: Net(
        _modulated,
        z=(20,),
        first=nn.Linear(20, 20),
        second=nn.Linear(20, 20),
        v=(20, 40),
        a=nn.Linear(3, 20),
        b=nn.Linear(20, 2),
    ),
)
model(
    "branch and trunk",
    lambda: Net(
        lambda m, x: m.trunk(x) @ m.branch(torch.linspace(0, 1, 6).view(2, 3).to(x)).T,
        trunk=mlp(),
        branch=mlp(width=30),
    ),
    *("branch.0.weight", "branch.0.bias"),
)


def _forward_mode(m, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(m.net(forward_ad.make_dual(x, torch.ones_like(x)))).tangent


model("forward mode", lambda: Net(_forward_mode, net=mlp()))


def _sampled(dimensions, **options):
    def forward(m, x):
        grid = 1.2 * x[:, :dimensions].view(1, *[1] * (dimensions - 1), -1, dimensions)
        return functional.grid_sample(m.g, torch.cat([grid, -grid]), **options).prod(0).flatten(1).T

    return lambda: Net(forward, g=(2, 2, *(9, 10, 11)[:dimensions]))


model("planes", _sampled(2, align_corners=False), "g")
model("volume with a border", _sampled(3, align_corners=True, padding_mode="border"), "g")
model("bicubic planes", _sampled(2, align_corners=False, mode="bicubic"), "g")


def _zero_head(forward):
    def make():
        net = two_layers(forward)
        nn.init.zeros_(net.b.weight)
        return net

    return make


model(
    "zero head, stacked", _zero_head(lambda m, x: m.b(m.a(torch.stack([x, x + 1])).sin()).mean(0))
)
model(
    "empty code",
    lambda: two_layers(lambda m, x: torch.cat([m.a(x), m.z.expand(len(x), 0)], 1), z=(0,)),
)
