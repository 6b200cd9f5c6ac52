"""The term kernel of each backend, on factors made by hand."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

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
