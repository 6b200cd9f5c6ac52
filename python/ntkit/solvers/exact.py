"""Finds every eigenvalue with its bounds, from the smaller of K = J Jᵀ and JᵀJ."""

import dataclasses

import torch
from torch import Tensor

from ntkit.errors import NTKValueError
from ntkit.progress import Progress
from ntkit.solvers.enclosure import EPS, Enclosure, lowered, raised
from ntkit.solvers.floor import Rounding
from ntkit.solvers.parameter_side import ParameterSide
from ntkit.solvers.protocol import Operator
from ntkit.solvers.routes import Answer, Question, completed
from ntkit.solvers.stages import Stages
from ntkit.solvers.tridiagonal import VALUES_COST, Decomposition, decompose, matrices_needed

_WHILE_ADDING = 1.6  # Matrices of JᵀJ's size that adding it up takes.
_TANGENTS = 16  # Eigenvectors that are taken through J at a time.


def exact_plan(question: Question) -> tuple[float, float, bool]:
    """Return the operations and the bytes of the best exact route, and whether that is the
    parameters' side. Of two that fit, it is the quicker."""
    operator, columns = question.operator, question.targets.shape[1]
    rows, budget, plans = operator.size, operator.shared_budget(), []
    for size in {rows, question.rank}:
        side = size < rows
        held = matrices_needed(size, min(question.vectors, size), columns)
        held = max(held, _WHILE_ADDING if side else 3 * (operator.ranks.size > 1))
        forming = operator.parameter_gram_cost() if side else rows**2 * operator.entry_cost() / 2
        plans.append((forming + VALUES_COST * size**3, 8 * held * size**2, side))
    return min(plans, key=lambda plan: (max(plan[1], budget), plan))


def exact(question: Question, side: bool, stages: Stages) -> Answer:
    return (_from_parameters if side else _from_rows)(question, stages)


def _from_rows(question: Question, stages: Stages) -> Answer:
    operator = question.operator
    matrix = operator.whole(operator.dense(stages.take(0.25) or False))
    norm = float(torch.linalg.matrix_norm(matrix))
    targets = operator.whole(question.targets)
    found = _shared(operator, matrix, question.vectors, targets, stages.take(1))
    values = found.values.cpu().numpy()
    largest, trace = max(values[0], -values[-1]), abs(question.trace)
    rounding = Rounding.of(len(values), float(largest), trace, EPS, question.in_factors)
    # A float32 matrix is taken as a kernel whose entries have been rounded.
    entries = 0.0 if operator.is_kernel else torch.finfo(operator.dtype).eps * (8 * norm + trace)
    rounding = dataclasses.replace(rounding, in_sums=rounding.in_sums + entries)
    if not operator.is_kernel and values[-1] < -rounding.in_sums:
        raise NTKValueError(
            f"spectrum: the matrix has the eigenvalue {values[-1]:.3g}, which rounding cannot "
            "explain, so it is no kernel. Use ntkit.eigenvalues, or if it was computed in float32, "
            "pass it in that dtype."
        )
    enclosure = _enclosure(question, found.values, rounding, entries / (trace or 1))
    quotient = float(found.values @ found.squares)
    vectors = found.vectors[operator.rows]
    return Answer("dense", enclosure, rounding, vectors, found.squares, quotient)


def _from_parameters(question: Question, stages: Stages) -> Answer:
    operator, size = question.operator, question.rank
    adding = operator.parameter_gram_cost()
    side = ParameterSide.of(operator, stages.take(0.95 * adding / (adding + VALUES_COST * size**3)))
    pulled = side.matrix[:, :0]
    if question.targets.shape[1]:
        pulled = operator.vjp(question.targets)
    found = _shared(operator, side.matrix, min(question.vectors, size), pulled, stages.take(0.9))
    rounding = side.rounding(float(found.values[0]), question.in_factors)

    # J v / √λ is an eigenvector of K only where λ stands clear of the sums' rounding.
    clear = found.values > 2 * rounding.in_sums
    energy = torch.where(clear, found.squares / found.values, 0)
    count = min(int(clear.sum()), question.vectors)
    tangents = found.vectors[:, :count] * found.values[:count].rsqrt()
    vectors = question.diagonal.new_empty(len(question.diagonal), count)
    for first in range(0, count, _TANGENTS):
        vectors[:, first : first + _TANGENTS] = operator.jvp(tangents[:, first : first + _TANGENTS])
    enclosure, quotient = _enclosure(question, found.values, rounding), float(pulled.square().sum())
    return Answer("parameters", enclosure, rounding, completed(question, vectors), energy, quotient)


def _shared(
    operator: Operator, matrix: Tensor, vectors: int, columns: Tensor, report: Progress
) -> Decomposition:
    """Diagonalise a matrix that every rank has, with one result for all."""
    with operator.ranks.together():
        found = decompose(matrix, vectors, columns, report)
    return Decomposition(*map(operator.ranks.from_first, found))


def _enclosure(
    question: Question, computed: Tensor, rounding: Rounding, eps: float = EPS
) -> Enclosure:
    values = computed[: question.rank].cpu().numpy().clip(0)
    bounds = lowered(values, rounding), raised(values, rounding)
    trace = question.trace_bounds(eps)
    return Enclosure(values, *bounds, 0.0, question.rank, trace)
