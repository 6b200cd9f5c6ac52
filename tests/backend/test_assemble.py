"""The term kernel of each backend, on factors made by hand."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ntkit.backend import _native
from ntkit.backend.choice import choose_backend
from ntkit.jacobian.terms import Side, Term
from oracle import assert_close, points
from products import (
    NETWORKS,
    PRECISIONS,
    assert_float32_accuracy,
    assert_within_rounding,
    network_terms,
    odd_product,
)


def assemble(backend, terms, shape, dtype, symmetric):
    out = torch.full(shape, math.nan, dtype=dtype)
    choose_backend(backend, out.device).assemble(terms, out, symmetric)
    return out


@given(data=st.data())
def test_odd_shapes(backend, data):
    def pick(options):
        return data.draw(st.sampled_from(options))

    stored, summed = pick(PRECISIONS)
    terms, shape, symmetric = odd_product(pick, stored)
    assert_within_rounding(assemble(backend, terms, shape, summed, symmetric), terms)


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize(("stored", "summed"), PRECISIONS)
@pytest.mark.parametrize("rows", [(767, 1), (768, 1), (769, 1), (1537, 1), (171, 5), (3, 300)])
def test_beside_the_edge_of_a_tall_tile(backend, rows, stored, summed, symmetric):
    side = Side(points(rows[0], 1, 7, dtype=stored), points(*rows, 5, seed=1, dtype=stored))
    terms = [Term(side, side, 1.0)]
    assert_within_rounding(assemble(backend, terms, rows * 2, summed, symmetric), terms)


@pytest.mark.parametrize(("stored", "summed"), PRECISIONS)
@pytest.mark.parametrize(
    ("rows", "columns"), [((40, 1), None), ((64, 3), None), ((5, 2), (33, 1)), ((1, 1), (192, 1))]
)
def test_a_small_deep_result_has_the_same_bits_on_any_threads(isa, rows, columns, stored, summed):
    def side(shape, widths, seed):
        g = points(*shape, 2 * widths[1], seed=seed, dtype=stored)[..., ::2]
        return Side(points(shape[0], 1, widths[0], seed=seed, dtype=stored), g)

    terms, symmetric = [], columns is None
    for seed, widths in enumerate([(0, 9001), (300, 4500), (7, 0), (0, 1), (2, 3), (0, 8192)]):
        left = side(rows, widths, seed)
        terms.append(Term(left, left if symmetric else side(columns, widths, seed + 9), 0.5))
    arrays = [
        (f.numpy(), f2.numpy(), offset, g.numpy(), g2.numpy()) for (f, g), (f2, g2), offset in terms
    ]
    shape = *rows, *(columns or rows)
    one, many = torch.full(shape, math.nan, dtype=summed), torch.empty(shape[::-1], dtype=summed)
    _native.assemble(arrays, one.numpy(), symmetric, isa, 1)
    _native.assemble(arrays, many.numpy().T, symmetric, isa, 3)
    assert_within_rounding(one, terms)
    assert torch.equal(one, many.permute(3, 2, 1, 0))
    assert not symmetric or torch.equal(one, one.permute(2, 3, 0, 1))


@pytest.mark.parametrize("n", [8, 33, 203])
@pytest.mark.parametrize(("widths", "options"), NETWORKS)
def test_float32_errs_at_most_twice_as_much_as_plain_torch_and_tf32_does_not(
    backend, widths, options, n
):
    terms = network_terms(widths, options, n)
    exact = assert_float32_accuracy(
        lambda terms, shape: assemble(backend, terms, shape, torch.float32, True), terms
    )
    assert_close(assemble(backend, terms, exact.shape, torch.float64, True), exact, 1e-14)
