"""ntkit tries a model on inputs of its own. None of those runs may give the device an index that
is out of range: the `device` fixture checks that after each test."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import ntkit
import oracle
import zoo
from ntkit.index_guard import indices_in_range
from ntkit.networks.factories import convert
from oracle import assert_close, points


def _assign(t, i):
    t[:, i] = 1.0
    return t


# Each takes a 4 × 5 table, and two indices into an axis of length 5.
LOOKUPS = {
    "index": lambda t, i: t[:, i],
    "after a mask": lambda t, i: t.expand(2, 4, 5)[t[:2, :4] > -9, i[:1] + i[1:]],
    "assignment": _assign,
    "index_select": lambda t, i: t.index_select(-1, i),
    "index_add": lambda t, i: t.index_add(1, i, t[:, :2]),
    "index_copy_": lambda t, i: t.index_copy_(1, i, t[:, :2].clone()),
    "index_fill": lambda t, i: t.index_fill(1, i, 2.0),
    "gather": lambda t, i: t.gather(1, i.expand(4, 2)),
    "scatter": lambda t, i: t.scatter(1, i.expand(4, 2), 2.0),
    "scatter_add": lambda t, i: t.scatter_add(1, i.expand(4, 2), t),
    "scatter_reduce": lambda t, i: t.scatter_reduce(1, i.expand(4, 2), t, "amax"),
    "take": lambda t, i: t[0].take(i),
    "put": lambda t, i: t[0].put(i, t[1, :2]),
    "embedding": lambda t, i: functional.embedding(i, t.T),
    "renormed": lambda t, i: functional.embedding(i, t.T.contiguous(), max_norm=0.1),
    "embedding_bag": lambda t, i: functional.embedding_bag(i[None], t.T.contiguous()),
    "cross_entropy": lambda t, i: functional.cross_entropy(t[:2], i, reduction="none"),
    "margin": lambda t, i: functional.multi_margin_loss(t[:2], i),
    "unpool": lambda t, i: torch._C._nn.max_unpool2d(t[None, :1, :2], i[None, None], (1, 5)),
}


@pytest.mark.parametrize("index", [4, 5, -1, -5, -6, -100, 2**40])
@pytest.mark.parametrize("name", LOOKUPS)
def test_a_lookup_gives_what_the_cpu_gives_or_raises_as_it_does(name, index, device):
    table, indices = points(4, 5), torch.tensor([0, index])
    there = table.to(device), indices.to(device)
    try:
        expected = LOOKUPS[name](table.clone(), indices)
    except (IndexError, RuntimeError):
        with pytest.raises(IndexError, match="length 5"), indices_in_range(device):
            LOOKUPS[name](*there)
    else:
        with indices_in_range(device):
            assert_close(LOOKUPS[name](*there).cpu(), expected)


def test_one_hot_and_a_backward_pass_inside_the_model(device):
    table, bad = points(5, 2).to(device).requires_grad_(), torch.tensor([7], device=device)
    for look in (
        lambda: functional.one_hot(bad, 5) @ table.long(),
        lambda: torch.autograd.grad(functional.embedding(bad, table).sum(), table),
        lambda: torch.autograd.grad(table[bad].sum(), table),
        lambda: table[:0][bad],
    ):
        with pytest.raises((IndexError, RuntimeError)), indices_in_range(device):
            look()


def _bags(t, offsets):
    return functional.embedding_bag(t.new_ones(3).long(), t, offsets)


def _entropy(inputs, targets):
    return functional.binary_cross_entropy(inputs, targets, reduction="none")


# CUDA checks these by an assertion. Each takes the table and some values: first good, then bad.
ASSERTED = {
    "offsets": (_bags, [0, 1, 3], [[0, 1, 4], [0, 2, 1], [0, -1, 2]]),
    "masked_scatter": (
        lambda t, mask: t.masked_scatter(mask, t[:2]),
        [True, True, False, False, False],
        [[True, True, True, False, False]],
    ),
    "inputs": (lambda t, p: _entropy(p, t[0, :2].abs().float()), [0.0, 1.0], [[0.5, -0.1]]),
    "targets": (
        lambda t, p: _entropy(t[0, :2].abs().float(), p),
        [0.0, 1.0],
        [[0.5, 1.001], [0.5, torch.nan]],
    ),
}


@pytest.mark.parametrize("name", ASSERTED)
def test_other_values_that_cuda_asserts_on_never_reach_it(name, device):
    (use, good, bad), table, survived = ASSERTED[name], points(4, 5), []
    with indices_in_range(device):
        actual = use(table.to(device), torch.tensor(good, device=device))
    assert_close(actual.cpu(), use(table, torch.tensor(good)), 1e-6)
    for values in bad:
        with pytest.raises(RuntimeError), indices_in_range(device):
            survived.append(use(table.to(device), torch.tensor(values, device=device)).cpu())
    assert len(survived) == len(bad)


def test_a_negative_index_never_reaches_the_renormalisation(device):
    table = torch.ones(5, 2, device=device)
    with pytest.raises(IndexError), indices_in_range(device):
        functional.embedding(torch.tensor([-1], device=device), table, max_norm=0.1)
    assert table[1:].eq(1).all()


def _never_fails(function):
    """What raises inside the model on the second device is an assertion on a GPU."""

    def watched(*arguments):
        try:
            return function(*arguments)
        except RuntimeError as error:
            if "between 0 and 1" in str(error) or "offsets" in str(error):
                pytest.fail(f"the device was given a bad value: {error}")
            raise

    return watched


def test_the_error_is_measured_on_a_loss_with_labels_of_zero_and_one(device):
    net, x, labels = nn.Linear(8, 1).double(), points(6, 8), (torch.arange(6) % 2).double()

    def loss(x, y):
        return _entropy(net(x)[:, 0].sigmoid(), y)

    expected = ntkit.min_eigenvalue(ntkit.Kernel(loss, ntkit.Inputs(x, labels)))
    net.to(device)
    inputs = ntkit.Inputs(x.to(device), labels.to(device))
    estimate = ntkit.min_eigenvalue(ntkit.Kernel(_never_fails(loss), inputs))
    assert estimate.resolved and estimate.lower <= expected.value <= estimate.upper


def test_the_first_try_on_a_few_rows_with_fixed_offsets(device):
    bag, offsets = nn.EmbeddingBag(9, 1).to(device), torch.arange(600, device=device)
    with ntkit.memory_budget(1e8):
        kernel = ntkit.Kernel(_never_fails(lambda x: bag(x, offsets)), offsets % 9)
    assert kernel.diagonal().eq(1).all()


def test_a_function_mode_sees_the_same_calls_as_on_the_cpu(device):
    class Listener(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            heard[-1].append(func)
            return func(*args, **(kwargs or {}))

    heard = []
    for x in (points(3), points(3).to(device)):
        heard.append([])
        with indices_in_range(x.device), Listener():
            torch.func.vmap(lambda _, same: same, (0, None))(x, x)  # It expands, from native code.
    assert heard[0] == heard[1]


def test_a_residual_by_torch_func_goes_in_chunks(device):
    net, x = nn.Sequential(nn.Linear(2, 24), nn.Tanh(), nn.Linear(24, 1)).double(), points(150, 2)
    residual = torch.func.vmap(torch.func.jacrev(net))
    expected = ntkit.Kernel(lambda x: residual(x), x).diagonal()
    net.to(device)
    with ntkit.memory_budget(3e5):
        assert_close(ntkit.Kernel(lambda x: residual(x), x.to(device)).diagonal().cpu(), expected)


def _feature_grid(m, x):
    at = (x - m.low) / (1 - m.low) * 8
    cell = at.floor().long().clamp(max=7)
    share = (at - cell)[..., None]
    codes = m.table(cell) * (1 - share) + m.table(cell + 1) * share
    return m.head((codes[:, 0] * codes[:, 1].exp()).sin())


@pytest.mark.parametrize("side", [2, 4])
@pytest.mark.parametrize("low", [-1.0, 0.1, 0.3])
def test_the_error_is_measured_on_a_grid_with_points_on_its_edge(low, side, device):
    parts = {"table": nn.Embedding(9, 8), "head": nn.Linear(8, 1)}
    net = zoo.Net(_feature_grid, **parts)
    net.register_buffer("low", torch.full((2,), low, dtype=torch.float64))
    x = low + (1 - low) * (ntkit.grid(side, side, dtype=torch.float64) + 1) / 2
    expected = float(torch.linalg.eigvalsh(oracle.kernel(net, x))[0])
    for place in ("cpu", device):
        estimate = ntkit.min_eigenvalue(ntkit.Kernel(net.to(place), x.to(place)))
        assert estimate.resolved and estimate.lower <= expected <= estimate.upper


def _shuffled(inner, n):
    order = torch.randperm(n)
    return zoo.Net(lambda m, x: m.f(x[m.order])[m.back], f=inner, order=order, back=order.argsort())


def test_the_first_try_on_a_few_rows_with_a_fixed_permutation(device):
    net, x = _shuffled(nn.Linear(3, 1), 600), points(600, 3)
    with ntkit.memory_budget(1e7):
        kernel = ntkit.Kernel(convert(net, torch.float64, device), x.to(device))
    assert_close(kernel.diagonal().cpu(), x.square().sum(1) + 1)


def test_explicit_gradients_with_a_fixed_permutation(device):
    grouped = nn.Sequential(nn.Unflatten(1, (2, 20)), nn.Conv1d(2, 4, 20, groups=2), nn.Flatten())
    net, x = _shuffled(nn.Sequential(grouped, nn.Linear(4, 1)), 70), points(70, 40)
    expected = oracle.kernel(net, x)
    assert_close(ntkit.ntk(convert(net, torch.float64, device), x.to(device)).cpu(), expected)


def test_chunks_and_the_probe_are_refused_with_the_cause(device):
    net = convert(_shuffled(nn.Linear(3, 50), 40), torch.float64, device)
    with ntkit.memory_budget(5e5), pytest.raises(ntkit.NTKError, match=r"out of range.*in chunks"):
        ntkit.Kernel(net, points(40, 3).to(device))

    def cell(x):  # In range for the whole batch, whose largest entry is about 1.
        return (4 / x.abs().max()).long()

    net = zoo.Net(lambda m, x: m.table(cell(x).expand(len(x))), table=nn.Embedding(5, 1))
    with pytest.raises(ntkit.NTKError, match="out of range"):
        ntkit.ntk(net.to(device), ntkit.grid(40).to(device))


def test_the_users_own_bad_index_is_an_error_and_the_device_lives_on(device):
    table = nn.Embedding(3, 1).to(device)
    with pytest.raises(ntkit.NTKError, match="out of range for an axis of length 3"):
        ntkit.ntk(table, torch.tensor([0, 3], device=device))
    assert ntkit.ntk(table, torch.tensor([0, 2], device=device)).tolist() == [[1, 0], [0, 1]]
