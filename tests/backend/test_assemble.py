"""The term kernel of each backend, on factors made by hand."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import ntkit
from ntkit.backend.choice import choose_backend
from ntkit.factors.terms import Side, Term, pair_terms
from oracle import assert_close, points

# On and beside the edges of register tiles, cache tiles and runs of columns.
SAMPLES = [0, 1, 2, 5, 6, 7, 8, 9, 15, 16, 17, 47, 48, 49, 95, 96, 97, 191, 192, 193]
WIDTHS = [0, 1, 2, 3, 4, 5, 59, 255, 256, 257, 513]
PRECISIONS = [(torch.float32,) * 2, (torch.float64,) * 2, (torch.float32, torch.float64)]
LAYOUTS = {
    "contiguous": lambda t: t,
    "transposed": lambda t: t.permute(2, 1, 0).contiguous().permute(2, 1, 0),
    "spaced": lambda t: t.repeat_interleave(2, 2)[:, :, ::2],
    "padded": lambda t: torch.nn.functional.pad(t, (1, 2), value=math.nan)[:, :, 1:-2],
}


def assemble(backend, terms, shape, dtype, symmetric):
    out = torch.full(shape, math.nan, dtype=dtype)
    choose_backend(backend, out.device).assemble(terms, out, symmetric)
    return out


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
    sizes = [Term(*(Side(f.abs(), g.abs()) for f, g in term[:2]), term.offset) for term in terms]
    length = max(sum(factor.shape[2] for factor in term.left) for term in terms)
    allowed = (2 + math.sqrt(length)) * torch.finfo(actual.dtype).eps
    error = (actual - formula(terms, torch.float64, in_short_sums)).abs()
    assert (error <= allowed * formula(sizes, torch.float64)).all()


@given(data=st.data())
def test_odd_shapes(backend, data):
    def pick(options):
        return data.draw(st.sampled_from(options))

    def side(samples, outputs, widths):
        shapes = (samples, pick([1, outputs]), widths[0]), (samples, outputs, widths[1])
        factors = (points(*shape, seed=pick(range(999)), dtype=stored) for shape in shapes)
        return Side(*(LAYOUTS[pick(list(LAYOUTS))](factor) for factor in factors))

    (stored, summed), symmetric = pick(PRECISIONS), data.draw(st.booleans())
    rows = pick(SAMPLES), pick([1, 2, 3])
    columns = rows if symmetric else (pick(SAMPLES), pick([1, 2, 3]))
    terms = []
    for _ in range(pick([1, 2, 3])):
        widths = pick(WIDTHS), pick(WIDTHS)
        left = side(*rows, widths)
        terms.append(Term(left, left if symmetric else side(*columns, widths), pick([0.0, 1.0])))
    assert_within_rounding(assemble(backend, terms, (*rows, *columns), summed, symmetric), terms)


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize(("stored", "summed"), PRECISIONS)
@pytest.mark.parametrize("rows", [(767, 1), (768, 1), (769, 1), (1537, 1), (171, 5), (3, 300)])
def test_beside_the_edge_of_a_tall_tile(backend, rows, stored, summed, symmetric):
    side = Side(points(rows[0], 1, 7, dtype=stored), points(*rows, 5, seed=1, dtype=stored))
    terms = [Term(side, side, 1.0)]
    assert_within_rounding(assemble(backend, terms, rows * 2, summed, symmetric), terms)


def to_tf32(tensor):
    bits = tensor.contiguous().view(torch.int32)
    return ((bits + 0x1000) & ~0x1FFF).view(torch.float32)


@pytest.mark.parametrize("n", [8, 33, 203])
@pytest.mark.parametrize(
    ("widths", "options"),
    [
        ([2, 256, 256, 256, 1], {"activation": "sin"}),
        ([2, 256, 256, 1], {"init": "unit"}),
        ([5, 59, 113, 3], {"activation": "relu", "init": "he"}),
        ([40, 5000, 40, 1], {"init": "he"}),
    ],
)
def test_float32_errs_at_most_twice_as_much_as_plain_torch_and_tf32_does_not(
    backend, widths, options, n
):
    factors = ntkit.Kernel(ntkit.MLP(widths, **options), points(n, widths[0]))._factors
    terms = pair_terms(factors, factors)
    exact = formula(terms, torch.float64)
    plain = formula(terms, torch.float32) - exact

    def passes(terms):
        error = assemble(backend, terms, exact.shape, torch.float32, True) - exact
        return [
            bool(size(error) <= 2 * size(plain)) for size in (torch.norm, lambda e: e.abs().max())
        ]

    assert passes(terms) == [True, True]
    rounded = [Term(*(Side(*map(to_tf32, side)) for side in t[:2]), t.offset) for t in terms]
    assert passes(rounded) == [False, False]
    assert_close(assemble(backend, terms, exact.shape, torch.float64, True), exact, 1e-14)
