"""Every public function gives on the device what it gives on the host. A new one needs a case."""

import copy
import inspect
from unittest import mock

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from torch.utils import _pytree as trees

import ntkit
from ntkit import compat, studies
from ntkit.compat import neural_tangents as nt
from ntkit.studies import published
from oracle import points


class Setting:
    """A network, some points and targets, on one device."""

    def __init__(self, device, folder):
        self.device, self.folder = device, folder
        self.net = ntkit.MLP([2, 12, 12, 2], "sin", s=8.0, dtype=torch.float64).to(device)
        self.x, self.other, self.y = (
            points(n, 2, seed=seed).to(device) for seed, n in enumerate((10, 4, 10))
        )
        self.params = {name: p.detach() for name, p in self.net.named_parameters()}

    @property
    def kernel(self):
        return ntkit.Kernel(self.net, self.x)

    @property
    def large(self):
        """Past the size at which solvers diagonalise."""
        return ntkit.Kernel(self.net, points(300, 2).to(self.device), outputs="trace")

    def apply(self, params, x):
        return torch.func.functional_call(self.net, params, (x,))

    def within(self, budget, call):
        with ntkit.memory_budget(budget):
            return call()

    def study(self, study, *data, **options):
        return study(*data, widths=[6], seeds=1, device=self.device, cache={}, **options).runs


def _ntk(s):
    modes = ("matrix", "trace", "diagonal", "full")
    return [
        *(ntkit.ntk(s.net, s.x, x2, outputs=mode) for mode in modes for x2 in (None, s.other)),
        ntkit.ntk(s.net, s.x.cpu().numpy(), backend="torch"),
        ntkit.ntk(s.net, s.x, out=np.empty((20, 20))),
        np.array(ntkit.ntk(s.net, s.x, out=s.folder / f"{s.device.type}.npy")),
    ]


def _top(s):
    pairs = [ntkit.top_eigenpairs(s.kernel, 2), ntkit.top_eigenpairs(s.kernel.dense(), 2)]
    pairs.append(_from_landmarks(s, lambda kernel: ntkit.top_eigenpairs(kernel, 2).values))
    return *pairs, s.within(7e5, lambda: ntkit.top_eigenpairs(s.large, 2).values)


def _gauss_newton(s):
    """With K, with JᵀJ, with neither, and in float32."""
    results, many = [], points(150, 2).to(s.device)
    for widths, x, budget, dtype in (
        ([12], s.x, 1e9, torch.float64),
        ([3], many, 1e9, torch.float64),
        ([40], many, 2e5, torch.float64),
        ([3], s.x, 1e9, torch.float32),
    ):
        net = ntkit.MLP([2, *widths, 2], "sin", s=3.0, dtype=dtype).to(s.device)
        optimiser = ntkit.GaussNewton(net.parameters(), damping=0.1)
        fit = (lambda x, y, net=net: net(x) - y), ntkit.Inputs(x, x.cos())
        blocks = [fit, (lambda x, net=net: net(x)[:, 0], s.other)]
        with ntkit.memory_budget(budget):
            results += [optimiser.step(blocks, [1, 0.5]) for _ in range(2)]
    return results


def _stack(s):
    """With unequal points and outputs."""
    kernel = ntkit.stack([s.kernel, ntkit.Kernel(lambda x: s.net(x).prod(1), s.other)], [1, 3])
    return kernel.dense(), kernel.diagonal(), kernel @ np.ones(24)


def _spectrum(s):
    """Each route, with all that a `Spectrum` has."""
    narrow = ntkit.MLP([2, 4, 1], "sin", s=8.0, dtype=torch.float64).to(s.device)
    few, y = ntkit.Kernel(narrow, points(300, 2).to(s.device)), points(300).to(s.device)
    spectra = [
        ntkit.spectrum(s.kernel, targets=s.y, vectors=2),
        ntkit.spectrum(s.large.dense(), 3, targets=y.cpu().numpy(), vectors=1),
        ntkit.spectrum(few, 4, targets=y, vectors=2),
        s.within(7e5, lambda: ntkit.spectrum(s.large, 8, targets=y, vectors=2)),
    ]
    assert [one.route for one in spectra] == ["dense", "dense", "parameters", "landmarks"]
    assert spectra[-1].risk and spectra[-1].plot(Figure().subplots(1, 2)).lines
    return [
        [one.values, one.lower, one.upper, one.vectors, one.energy, one.remainder]
        + [each.value for each in (one.effective_rank(), one.logdet(1.0), one.alignment())]
        for one in spectra
    ]


def _from_landmarks(s, solver):
    """The kernel is too small to take them otherwise."""
    with mock.patch.multiple("ntkit.solvers.head_start", _QUICK=0, affordable=lambda *_: 80):
        return s.within(7e5, lambda: solver(s.large))


def _solve(s):
    options, y = {"ridge": 1.0, "tolerance": 1e-11}, points(300).to(s.device)
    return [
        ntkit.solve(s.kernel, s.y.flatten()).solution,
        ntkit.solve(s.kernel.dense(), s.y.flatten().cpu().numpy()).solution,
        s.within(7e5, lambda: ntkit.solve(s.large, y, **options).solution),
    ]


def _smallest(s):
    repeated = ntkit.Kernel(s.net, torch.cat([s.x, s.x[:1]]))
    single = ntkit.Kernel(s.net, s.other, dtype=torch.float32)
    twice = torch.arange(21, device=s.device) % 20
    given = (s.kernel, s.kernel.dense(), repeated, s.kernel.dense()[twice][:, twice])
    return [ntkit.min_eigenvalue(k).value for k in given], ntkit.min_eigenvalue(single).resolved


def _descent(s):
    train, test = (nt.empirical_ntk_fn(s.apply)(x, s.x, s.params) for x in (s.x, s.other))
    return nt.predict.gradient_descent_mse(train, s.y)(np.array([1.0, np.inf]), 0.0, 0.0, test)


def _saved(s):
    s.kernel.save(path := s.folder / f"{s.device.type}.ntk")
    on_host, loaded = ntkit.load(path), ntkit.load(path, device=s.device)
    return on_host.dense().numpy(), loaded.dense(), loaded.cross(ntkit.Kernel(s.net, s.other))


def _resumed(s):
    def stop(done):
        if done > 0.4:
            raise KeyboardInterrupt

    path = s.folder / f"resumed on {s.device.type}.npy"
    with pytest.raises(KeyboardInterrupt), ntkit.memory_budget(8000):
        ntkit.ntk(copy.deepcopy(s.net).cpu(), s.x.cpu(), out=path, progress=stop)
    return np.array(s.kernel.dense(path))


def _posterior(s):
    kernel_fn = nt.empirical_kernel_fn(s.apply)
    train, *test = (
        kernel_fn(*pair, None, s.params) for pair in ((s.x, None), (s.other, s.x), (s.other, None))
    )
    return nt.predict.gp_inference(train, s.y, diag_reg=1e-3)(("nngp", "ntk", "ntkgp"), *test)


def _nested(s):
    def f(params, x, gain):
        y = s.apply(params, x["a"] + x["b"])
        return {"all": y * gain, "first": y[:, 0]}

    kernel_fn = nt.empirical_kernel_fn(f, (), vmap_axes=(0, 0, {"gain": 0}))
    return kernel_fn({"a": s.x, "b": s.y}, None, None, s.params, gain=s.y)


def _scalar(s):
    return s.net, s.net(s.x)[:, 0]


def _paper(s):
    """One point of each kind, shrunk from the paper's sizes."""

    def points_of(part):
        point = next(published.points_of(part))
        return [point._replace(n=6, layers=(9, 7, 8, 5)[: len(point.layers)])]

    with mock.patch("ntkit.studies._paper.points_of", points_of):
        return studies.paper(seeds=1, device=s.device, cache={}).runs


def _tutorial(function):
    return lambda s: function(s.apply, s.params, s.x, s.other)


_WIDENING = {"samples": [4, 6], "input_dim": 3}
CASES = {
    ntkit.ntk: _ntk,
    ntkit.Inputs: lambda s: ntkit.ntk(
        lambda x, gain: s.net(x) * gain, ntkit.Inputs(s.x, gain=s.y.cpu().numpy())
    ),
    ntkit.MLP: lambda s: s.net(s.x).detach(),
    ntkit.grid: lambda s: ntkit.ntk(s.net, ntkit.grid(2, 2).to(s.device)),
    ntkit.memory_budget: lambda s: s.within(8000, lambda: s.kernel.dense()),
    ntkit.infinite_width_ntk: lambda s: [
        ntkit.infinite_width_ntk(s.x, s.other, depth=2, activation=name) for name in ("cos", "relu")
    ],
    ntkit.expected_ntk: lambda s: [
        ntkit.expected_ntk(s.x, x2, widths=[2, 9, 9, 1], activation=name, s=3.0)
        for name in ("cos", "sin", "relu")
        for x2 in (None, s.other)
    ],
    ntkit.eigenvalues: lambda s: [ntkit.eigenvalues(k) for k in (s.kernel, s.kernel.dense())],
    ntkit.top_eigenpairs: _top,
    ntkit.spectrum: _spectrum,
    ntkit.select: lambda s: [
        ntkit.select(s.kernel, 20),
        ntkit.select(s.kernel.dense(), 5),
        s.within(7e5, lambda: ntkit.select(s.large, 9)),
    ],
    ntkit.solve: _solve,
    ntkit.min_eigenvalue: _smallest,
    ntkit.condition_number: lambda s: ntkit.condition_number(s.kernel).value,
    ntkit.spectral_density: lambda s: [
        ntkit.spectral_density(s.kernel),
        s.within(7e5, lambda: ntkit.spectral_density(s.large, bins=3, probes=2, steps=5)),
        _from_landmarks(
            s, lambda kernel: ntkit.spectral_density(kernel, bins=9, probes=2, steps=5)
        ),
    ],
    ntkit.predict: lambda s: [
        ntkit.predict(s.net, s.x, s.y, s.other),
        ntkit.predict(s.net, s.x, s.y.cpu().numpy(), s.other, steps=[1, 9], learning_rate=0.01),
    ],
    ntkit.GaussNewton: _gauss_newton,
    ntkit.Kernel: lambda s: copy.deepcopy(s.kernel).dense(),
    ntkit.Kernel.dense: lambda s: [
        s.kernel.dense(),
        s.kernel.dense(np.empty((20, 20))),
        _resumed(s),
    ],
    ntkit.Kernel.__array__: lambda s: np.asarray(s.kernel),
    ntkit.Kernel.save: _saved,
    ntkit.load: _saved,
    ntkit.Kernel.cross: lambda s: s.kernel.cross(ntkit.Kernel(s.net, s.other)),
    ntkit.stack: _stack,
    ntkit.Kernel.vjp: lambda s: [s.kernel.vjp(v) for v in (s.y, np.ones((20, 2)))],
    ntkit.Kernel.jvp: lambda s: [
        s.kernel.jvp(tangents) for tangents in (s.params, s.kernel.vjp(np.ones((20, 2))))
    ],
    ntkit.Kernel.diagonal: lambda s: s.kernel.diagonal(),
    ntkit.Kernel.trace: lambda s: s.kernel.trace(),
    ntkit.Kernel.rows: lambda s: [s.kernel.rows(at) for at in (3, [5, -1], s.y.flatten() > 0)],
    ntkit.Kernel.by_layer: lambda s: [k.dense() for k in s.kernel.by_layer().values()],
    ntkit.Kernel.to_scipy: lambda s: s.kernel.to_scipy() @ np.ones(20),
    ntkit.Kernel.__matmul__: lambda s: [s.kernel @ s.y.flatten(), s.kernel @ np.ones((20, 2))],
    ntkit.Kernel.__rmatmul__: lambda s: [s.y.view(1, 20) @ s.kernel, np.ones(20) @ s.kernel],
    studies.paper: _paper,
    studies.scaling: lambda s: s.study(studies.scaling, **_WIDENING),
    studies.assumptions: lambda s: s.study(studies.assumptions, **_WIDENING),
    studies.memorization: lambda s: [
        (row["lambda_min"], row["trained_loss"], row["residual"] < 1e-4)
        for row in s.study(studies.memorization, samples=[5], steps=3)
    ],
    studies.frequency: lambda s: s.study(
        studies.frequency, s.x, s.y, s=[4, 8], train=True, steps=2
    ),
    studies.drift: lambda s: s.study(studies.drift, s.other, s.y[:4], steps=2, checkpoints=1),
    **{
        getattr(compat.asdl, name): lambda s, name=name: getattr(compat.asdl, name)(s.net, s.x)
        for name in compat.asdl.__all__
        if name != "batch"
    },
    compat.asdl.batch: lambda s: compat.asdl.batch(
        lambda *inputs: compat.asdl.empirical_direct_ntk(*inputs), s.net, s.x, None, 4, False
    ),
    **{
        function: _tutorial(function)
        for function in (getattr(compat.torch_func, name) for name in compat.torch_func.__all__)
    },
    compat.torchntk.autograd_ntk: lambda s: compat.torchntk.autograd_ntk(*_scalar(s)),
    compat.torchntk.autograd_components_ntk: lambda s: compat.torchntk.autograd_components_ntk(
        *_scalar(s)
    ),
    nt.empirical_ntk_fn: lambda s: nt.empirical_ntk_fn(s.apply, (), (0,))(s.x, None, s.params),
    nt.empirical_nngp_fn: lambda s: nt.empirical_nngp_fn(s.apply)(s.x, s.other, s.params),
    nt.empirical_kernel_fn: lambda s: (
        nt.empirical_kernel_fn(s.apply)(s.x, None, None, s.params),
        _nested(s),
    ),
    nt.empirical_ntk_vp_fn: lambda s: nt.empirical_ntk_vp_fn(s.apply, s.other, s.x, s.params)(s.y),
    nt.batch: lambda s: nt.batch(lambda a, b: ntkit.ntk(s.net, a, b, outputs="trace"), 5)(s.x),
    nt.linearize: lambda s: nt.linearize(s.apply, s.params)(
        {name: 1.1 * p for name, p in s.params.items()}, s.x
    ),
    nt.predict.gradient_descent_mse: _descent,
    nt.predict.gp_inference: _posterior,
    nt.predict.Gaussian: lambda s: nt.predict.Gaussian(s.y, s.y @ s.y.T),
    nt.predict.max_learning_rate: lambda s: nt.predict.max_learning_rate(
        nt.empirical_ntk_fn(s.apply, ())(s.x, None, s.params)
    ),
}
# They take no tensor, or are only ever results.
EXEMPT = {
    ntkit.Spectrum,
    ntkit.Estimate,
    ntkit.NTKError,
    ntkit.backends,
    studies.Study,
    nt.NtkImplementation,
}


def public(module):
    for value in (getattr(module, name) for name in module.__all__):
        yield from public(value) if inspect.ismodule(value) else [value]


def test_every_public_name_has_a_case():
    methods = [f for name, f in vars(ntkit.Kernel).items() if callable(f) and name[0] != "_"]
    assert {*public(ntkit), *public(compat), *public(studies), *methods} - EXEMPT <= set(CASES)


@pytest.mark.parametrize("function", CASES, ids=lambda function: function.__qualname__)
def test_the_device_agrees_with_the_host(function, device, tmp_path):
    expected, actual = (
        trees.tree_leaves(CASES[function](Setting(place, tmp_path)))
        for place in (torch.device("cpu"), device)
    )
    for ours, theirs in zip(actual, expected, strict=True):
        assert type(ours) is type(theirs)
        if isinstance(ours, torch.Tensor):
            assert ours.device == device
            ours, theirs = ours.cpu().numpy(), theirs.numpy()
        if isinstance(ours, float | np.ndarray):
            floor = 1e-10 * max(np.nan_to_num(np.abs(theirs), posinf=0).max(), 1)
            np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=floor)
        else:
            assert ours == theirs
