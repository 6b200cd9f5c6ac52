"""The term lists that every backend's kernel is tried on, and the rules that it is held to."""

import math

import torch

import ntkit
from ntkit.jacobian.terms import Side, Term
from ntkit.kernel.operator import state_of
from oracle import points

# On and beside the edges of register tiles, cache tiles and runs of columns.
SAMPLES = [0, 1, 2, 5, 6, 7, 8, 9, 15, 16, 17, 47, 48, 49, 63, 64, 65, 95, 96, 97]
SAMPLES += [127, 128, 129, 191, 192, 193]
WIDTHS = [0, 1, 2, 3, 4, 5, 59, 255, 256, 257, 513]
PRECISIONS = [(torch.float32,) * 2, (torch.float64,) * 2, (torch.float32, torch.float64)]
LAYOUTS = {
    "contiguous": lambda t: t,
    "transposed": lambda t: t.permute(2, 1, 0).contiguous().permute(2, 1, 0),
    "spaced": lambda t: t.repeat_interleave(2, 2)[:, :, ::2],
    "padded": lambda t: torch.nn.functional.pad(t, (1, 2), value=math.nan)[:, :, 1:-2],
}

NETWORKS = [
    ([2, 256, 256, 256, 1], {"activation": "sin"}),
    ([2, 256, 256, 1], {"init": "unit"}),
    ([5, 59, 113, 3], {"activation": "relu", "init": "he"}),
    ([40, 5000, 40, 1], {"init": "he"}),
]


def _few_hot(count):
    def draw(n, width):
        places = torch.rand(n, width).argsort(1)[:, :count]
        return torch.zeros(n, width).scatter_(1, places, torch.randn(n, count))

    return draw


def _with_large_column(size, place):
    def draw(n, width):
        factor = torch.randn(n, width)
        factor[:, place] *= size
        return factor

    return draw


# Factors on which a plain float32 sum is nearly exact, or its error is that of a few entries. Each
# takes a number of rows and a width, and draws from torch's global generator.
UNEVEN = {
    "one-hot": _few_hot(1),
    "few-hot": _few_hot(8),
    "binary": lambda n, width: (torch.rand(n, width) < 0.5).float(),
    "sparse relu": lambda n, width: (torch.randn(n, width) - 2).relu(),
    "cauchy": lambda n, width: torch.empty(n, width).cauchy_(),
    "log-normal": lambda n, width: (2 * torch.randn(n, width)).exp(),
    "large first column": _with_large_column(1000, 0),
    "large last column": _with_large_column(30, -1),
}


def uneven_term(kind, symmetric, backprops, n=70, width=256, device="cpu"):
    """Features of that kind, with one column of ordinary backprops or many of the same kind."""

    def side():
        g = UNEVEN[kind](n, width) if backprops == "alike" else torch.randn(n, 1)
        return Side(UNEVEN[kind](n, width)[:, None].to(device), g[:, None].to(device))

    left = side()
    return Term(left, left if symmetric else side(), 1.0)


def apart_term(ratio, n=70, width=256, device="cpu"):
    """Each side's features are larger by `ratio` in the half where the other's are small."""
    left, right = (Side(torch.randn(n, 1, width), torch.randn(n, 1, 64)) for _ in range(2))
    left.features[..., : width // 2] *= ratio
    right.features[..., width // 2 :] *= ratio
    return map_factors(lambda factor: factor.to(device), [Term(left, right, 0.0)])[0]


def random_terms(rows, widths, dtype=torch.float32, device="cpu"):
    """Symmetric terms for (samples, outputs), whose outputs share their features. `widths` has a
    pair for each term."""
    terms = []
    for f, g in widths:
        shapes = (rows[0], 1, f), (*rows, g)
        side = Side(*(torch.randn(shape, dtype=dtype).to(device) for shape in shapes))
        terms.append(Term(side, side, 1.0))
    return terms


def odd_product(pick, stored, samples=None, device="cpu"):
    """Terms, their result's shape, and whether it is symmetric. `pick` chooses from a list."""

    def side(samples, outputs, widths):
        shapes = (samples, pick([1, outputs]), widths[0]), (samples, outputs, widths[1])
        factors = (points(*shape, seed=pick(range(999)), dtype=stored) for shape in shapes)
        return Side(*(LAYOUTS[pick(list(LAYOUTS))](factor.to(device)) for factor in factors))

    symmetric = pick([False, True])
    rows = pick(SAMPLES) if samples is None else samples, pick([1, 2, 3])
    columns = rows if symmetric else (pick(SAMPLES), pick([1, 2, 3]))
    terms = []
    for _ in range(pick([1, 2, 3])):
        widths = pick(WIDTHS), pick(WIDTHS)
        left = side(*rows, widths)
        terms.append(Term(left, left if symmetric else side(*columns, widths), pick([0.0, 1.0])))
    return terms, (*rows, *columns), symmetric


def network_terms(widths, options, n, device="cpu"):
    kernel = ntkit.Kernel(ntkit.MLP(widths, **options), points(n, widths[0]))
    return map_factors(lambda factor: factor.to(device), terms_of(kernel))


def jacobian_of(kernel):
    return state_of(kernel).gram.left


def terms_of(kernel):
    return state_of(kernel).gram.terms(jacobian_of(kernel), jacobian_of(kernel)).fused


def map_factors(change, terms):
    def side(factors):
        return Side(*map(change, factors))

    changed = [(side(term.left), term) for term in terms]
    return [Term(new, new if t.right is t.left else side(t.right), t.offset) for new, t in changed]


def formula(terms, dtype, multiply=torch.mm):
    def gram(left, right):
        flat = multiply(left.flatten(0, 1).to(dtype), right.flatten(0, 1).to(dtype).T)
        return flat.view(*left.shape[:2], *right.shape[:2])

    return sum((gram(a[0], b[0]) + offset) * gram(a[1], b[1]) for a, b, offset in terms)


def in_short_sums(left, right):
    """A library's float64 product can err by 15 ε on long sums: too much for an oracle."""
    return sum(map(torch.mm, left.split(32, 1), right.split(32, 0)))


def assert_within_rounding(actual, terms):
    """Every entry, against the size of what was summed to make it. Rounding errors grow as the
    root of a sum's length."""
    sizes = map_factors(torch.abs, terms)
    length = max(sum(factor.shape[2] for factor in term.left) for term in terms)
    allowed = (2 + math.sqrt(length)) * torch.finfo(actual.dtype).eps
    error = (
        actual.to(terms[0].left[0].device) - formula(terms, torch.float64, in_short_sums)
    ).abs()
    assert (error <= allowed * formula(sizes, torch.float64)).all()


def to_tf32(tensor):
    bits = tensor.contiguous().view(torch.int32)
    return ((bits + 0x1000) & ~0x1FFF).view(torch.float32)


def assert_float32_accuracy(assemble, terms):
    """At most twice the error of plain torch, in norm and at worst; which TF32 must not meet.

    The yardstick is the CPU's product on any device; benchmarks/gpu.py compares with cuBLAS.
    """
    placed, terms = terms, map_factors(torch.Tensor.cpu, terms)
    exact = formula(terms, torch.float64)
    plain = formula(terms, torch.float32) - exact

    def passes(result):
        sizes = (torch.norm, lambda error: error.abs().max())
        return [bool(size(result - exact) <= 2 * size(plain)) for size in sizes]

    assert passes(assemble(placed, exact.shape).cpu()) == [True, True]
    assert passes(formula(map_factors(to_tf32, terms), torch.float32)) == [False, False]
    return exact


def chunked(model, x, **options):
    """Under the largest budget that makes three chunks or more."""
    budget = 2.0**21
    while True:
        with ntkit.memory_budget(budget):
            kernel = ntkit.Kernel(model, x, **options)
        if len(jacobian_of(kernel).ranges) > 2:
            return kernel, budget
        budget /= 2
