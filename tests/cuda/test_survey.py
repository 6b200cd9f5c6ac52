"""Which terms the device leaves on the tensor cores, as the emulator's count of products shows."""

import pytest
import torch

import ntkit
from ntkit.backend.choice import choose_backend
from ntkit.backend.cuda.gpu import Method
from ntkit.jacobian.terms import select_block
from oracle import points
from products import (
    NETWORKS,
    UNEVEN,
    apart_term,
    assert_float32_accuracy,
    formula,
    map_factors,
    network_terms,
    random_terms,
    uneven_term,
)

DENSE = [
    *NETWORKS[:2],
    ([2, 256, 256, 256, 1], {"activation": "relu", "init": "he"}),
    ([2, 256, 256, 1], {"activation": "relu"}),
    ([2, 128, 128, 1], {"activation": "tanh", "init": "he"}),
]


def on_tensor_cores(gpu):
    """The columns that the split has multiplied, for a result of one tile."""
    return gpu.machine.tensor_products() // (3 * 128 * 128)


def columns(terms):
    return sum(max(-(-factor.shape[2] // 32), 1) * 32 for term in terms for factor in term.left)


def assemble(terms, shape=None):
    shape = shape or (len(terms[0].left[0]), 1, len(terms[0].right[0]), 1)
    out, symmetric = torch.empty(shape), all(term.left is term.right for term in terms)
    choose_backend("cuda", out.device).assemble(terms, out, symmetric)
    return out


@pytest.mark.slow
@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize(("widths", "options"), DENSE)
def test_dense_networks_stay_on_the_tensor_cores(emulate, widths, options, symmetric):
    gpu, terms = emulate(), network_terms(widths, options, 128 if symmetric else 256)
    terms = terms if symmetric else select_block(terms, slice(128), slice(128, None))
    assert_float32_accuracy(assemble, terms)
    assert on_tensor_cores(gpu) == columns(terms)
    assert gpu.machine.results_stored() == 128 * 128  # The second pass has done nothing.


@pytest.mark.parametrize("multiprocessors", [1, 132])
def test_a_narrow_term_leaves_the_others_on_the_tensor_cores(emulate, multiprocessors):
    gpu, dense = emulate(multiprocessors=multiprocessors), network_terms(*NETWORKS[1], 100)
    assert_float32_accuracy(assemble, [dense[0], *random_terms((100, 1), [(0, 1)]), *dense[1:]])
    assert on_tensor_cores(gpu) == columns(dense)


def test_a_learnable_scalar_leaves_a_model_on_the_tensor_cores(emulate):
    net, scale = ntkit.MLP([2, 256, 1]), torch.nn.Parameter(torch.tensor(2.0))
    gpu = emulate()
    ntkit.ntk(lambda x: scale * net(x), points(100, 2, dtype=torch.float32), backend="cuda")
    assert on_tensor_cores(gpu) == 2 * (32 + 256)


@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("kind", UNEVEN)
def test_uneven_terms_leave_them(emulate, kind, symmetric):
    gpu = emulate(multiprocessors=1)
    assemble([uneven_term(kind, symmetric, "one column")])
    assert on_tensor_cores(gpu) == 0


@pytest.mark.parametrize(
    "make",
    [
        lambda: uneven_term("one-hot", True, "one column"),
        lambda: uneven_term("sparse relu", False, "alike"),
        lambda: uneven_term("large last column", True, "alike"),
        lambda: apart_term(1e12),
    ],
    ids=["one-hot", "sparse relu", "large last column", "apart"],
)
def test_the_split_alone_would_break_the_rule_on_them(emulate, monkeypatch, make):
    emulate()
    monkeypatch.setenv("NTKIT_CUDA_POLICY", "f32-split")
    terms = [make()]
    exact = formula(terms, torch.float64)
    assert (assemble(terms) - exact).norm() > 2 * (formula(terms, torch.float32) - exact).norm()


def test_a_card_with_slow_float64_keeps_it_for_heavy_tails(emulate, monkeypatch):
    def alone(policy, term):
        with monkeypatch.context() as patch:
            patch.setenv("NTKIT_CUDA_POLICY", policy)
            return assemble([term])

    emulate(89, multiprocessors=1)
    sparse, heavy = uneven_term("few-hot", True, "alike", 128), uneven_term("cauchy", True, "alike")
    sparse.left.features.div_(sparse.left.features.norm(dim=2, keepdim=True))
    for term, taken, other in ((sparse, "f32-fma", "f32-fma64"), (heavy, "f32-fma64", "f32-fma")):
        assert torch.equal(assemble([term]), alone(taken, term))
        assert not torch.equal(assemble([term]), alone(other, term))


def test_one_outlying_row_is_enough_to_leave_them(emulate):
    gpu, terms = emulate(), random_terms((100, 1), [(128, 128)])
    terms[0].left.backprops[77] *= 100
    assemble(terms)
    assert on_tensor_cores(gpu) == 0


@pytest.mark.parametrize("size", [1e-15, 1e15])
def test_the_verdict_does_not_depend_on_the_factors_scale(emulate, size):
    gpu, terms = emulate(), [random_terms((100, 1), [(128, 128)])[0]._replace(offset=0.0)]
    assemble(map_factors(lambda factor: factor * size, terms))
    assert on_tensor_cores(gpu) == columns(terms)


def test_more_terms_than_one_block_arranges(emulate):
    gpu, terms = emulate(), random_terms((40, 1), [(1, 1)] * 64 + [(128, 128)] + [(2, 1)] * 64)
    out = torch.empty(40, 1, 40, 1)
    gpu.assemble(Method("f32-split", ("f32-fma",), multiprocessors=1), terms, out, True)
    assert on_tensor_cores(gpu) == 256
    assert_float32_accuracy(lambda *_: out, terms)
