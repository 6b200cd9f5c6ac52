"""Writes the kernel as plain lists of terms, which are all that a backend assembles."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from torch import Tensor

_WIDE = 64  # Narrower backprops cost too little to be worth reducing.


class Side(NamedTuple):
    features: Tensor  # (samples, outputs or 1, width). With 1, the outputs share a row.
    backprops: Tensor  # (samples, outputs, width)


class Term(NamedTuple):
    """Stands for (F F'ᵀ + offset) ∘ (G G'ᵀ), where `left` is (F, G) and `right` is (F', G')."""

    left: Side
    right: Side
    offset: float

    def mapped(self, change: Callable[[Tensor], Tensor]) -> "Term":
        return Term(Side(*map(change, self.left)), Side(*map(change, self.right)), self.offset)


class Terms(NamedTuple):
    """Holds the terms whose sum is a kernel."""

    fused: list[Term]
    # Each of these is a product of sparse rows, whose positions stand in place of the features.
    sparse: list[Term]

    def of_output(self, output: int) -> "Terms":
        """Return the terms of one output's own kernel."""
        return Terms(*([_of_output(term, output) for term in terms] for terms in self))

    def traced(self, outputs: int) -> "Terms":
        """Return the terms of the sum of the outputs' own kernels."""

        def joined(side: Side) -> Side:
            return Side(side.features, side.backprops.flatten(1).unsqueeze(1))

        fused = []
        for term in self.fused:
            if term.left.features.shape[1] == term.right.features.shape[1] == 1:
                fused.append(_narrowed(Term(joined(term.left), joined(term.right), term.offset)))
            else:
                fused += (_of_output(term, output) for output in range(outputs))
        return Terms(fused, [_of_output(term, a) for term in self.sparse for a in range(outputs)])

    def on_diagonal(self) -> list[Term]:
        """Return fewer fused terms with the same diagonal, where a term equals its mirror image."""
        terms: list[Term] = []
        unpaired: dict[tuple[float, ...], int] = {}
        for term in self.fused:
            left, right = (tuple(map(id, side)) for side in (term.left, term.right))
            if (i := unpaired.pop((*right, *left, term.offset), None)) is None:
                unpaired[(*left, *right, term.offset)] = len(terms)
                terms.append(term)
            else:
                doubled = term.left._replace(features=2 * term.left.features)
                terms[i] = Term(doubled, term.right, 2 * term.offset)
        return terms

    def of_rows(self, samples: Tensor, outputs: Tensor) -> "Terms":
        """Return the terms of the given rows, each of which becomes a sample with one output."""

        def select(term: Term) -> Term:
            left = Side(*(t[samples, outputs % t.shape[1]].unsqueeze(1) for t in term.left))
            return term._replace(left=left)

        return Terms(*(list(map(select, terms)) for terms in self))


def _narrowed(term: Term) -> Term:
    """Reduce backprops that all samples share, such as a last layer's identity, to one column."""
    (f, g), (other_f, other_g), offset = term
    if g.shape[2] < _WIDE or any(t.stride(0) or not len(t) for t in (g, other_g)):
        return term
    product = g[0, 0] @ other_g[0, 0].to(g.dtype)
    ours, theirs = product.expand(len(g), 1, 1), other_g.new_ones(()).expand(len(other_g), 1, 1)
    return Term(Side(f, ours), Side(other_f, theirs), offset)


def _of_output(term: Term, output: int) -> Term:
    return term.mapped(lambda t: t if t.shape[1] == 1 else t[:, output : output + 1])


def select_block(terms: Iterable[Term], rows: slice, columns: slice) -> list[Term]:
    """Return the terms between two ranges of samples."""
    return [
        Term(Side(*(t[rows] for t in left)), Side(*(t[columns] for t in right)), offset)
        for left, right, offset in terms
    ]
