"""Takes a cotangent through attached terms, and tries that way against autograd alone."""

import math
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor

from ntkit.arrays import on_host
from ntkit.backend.portable import Backend
from ntkit.backend.pullback import add_pullback
from ntkit.errors import NTKError
from ntkit.extract.attached.factors import attached_jacobian
from ntkit.extract.attached.trace import Trace, Tracer
from ntkit.extract.graph.backward import random_cotangent
from ntkit.jacobian.protocol import Held
from ntkit.jacobian.terms import Terms
from ntkit.kernel.gram import Gram

_COLUMNS = 16  # Samples on the right of the trial's kernel.
_FEW, _MANY = 37, 256  # A trial on few samples stands for one on many. Few widths are this prime.


def through_terms(
    tracer: Tracer, pairs: Sequence[tuple[Terms, Tensor]], symmetric: bool
) -> list[Tensor]:
    """Return the gradient by each of the tracer's sources, given terms with their cotangents."""
    totals: dict[Tensor, Tensor] = {}
    for terms, cotangent in pairs:
        add_pullback(terms, cotangent, symmetric, totals)
    for factor in totals:
        totals[factor] = totals[factor].to(factor.dtype).contiguous()
    return tracer.pull(list(totals), list(totals.values()))


def passes_trial(tracer: Tracer, side: int, attached: Held, backend: Backend) -> bool:
    """Differentiate uᵀ K v by autograd alone, which raises if the model does not allow it, and
    return whether a side's `attached` factors give the same."""
    trace = tracer.traces[side]
    # If the graph proves which sample each row belongs to, only its operations are in doubt.
    if attached.samples > _MANY and trace.run.graph.steps and not trace.run.graph.has_user_code:
        with suppress(NTKError):  # It may need the whole batch. A real fault comes again.
            few = Tracer(
                tracer.extractor, [tracer.batches[side].slice(slice(_FEW))], tracer.parameters
            )
            held = few.resumed(partial(attached_jacobian, few, few.traces[0]))
            is_alike = _operations(few.traces[0]) == _operations(trace)
            if is_alike and held.sizes == attached.sizes and passes_trial(few, 0, held, backend):
                return True
    return tracer.resumed(partial(_agrees, tracer, trace, attached, backend))


def _operations(trace: Trace) -> list[str]:
    return [node.name() for node in trace.affected]


def _agrees(tracer: Tracer, trace: Trace, attached: Held, backend: Backend) -> bool:
    u = random_cotangent(trace.run.output)
    few, v = slice(None, None, math.ceil(len(u) / _COLUMNS)), torch.zeros_like(u)
    v[few] = u[few].flip(0)
    left, right = (trace.vjp(one, trace.named) for one in (u, v))

    def by_autograd(names: Collection[str]) -> list[Tensor]:
        products = [left[name] @ right[name] for name in left if name in right and name in names]
        return tracer.pull(products, [torch.ones_like(product) for product in products])

    by_autograd(left.keys() - attached.sizes.keys())
    expected, columns = by_autograd(attached.sizes), attached.select(few)
    left.clear()
    right.clear()
    terms = Gram(attached, columns, "matrix", u.dtype, backend).terms(attached, columns)
    actual = through_terms(tracer, [(terms, u[:, :, None, None] * v[few])], False)
    differences = list(map(torch.sub, expected, actual))
    sizes, errors = on_host(
        [torch.stack([t.norm() for t in own]) for own in (expected, differences)]
    )
    # Where autograd itself gives NaN, so would any other way.
    eps, largest = torch.finfo(u.dtype).eps, sizes.nan_to_num(0, 0).max()
    return bool(((errors <= eps**0.5 * sizes + 1e3 * eps * largest) | ~sizes.isfinite()).all())
