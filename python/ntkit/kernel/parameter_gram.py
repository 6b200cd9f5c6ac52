"""Works on the parameters' side of a symmetric kernel K = J Jᵀ, where it adds up JᵀJ.

J has a column for each entry of each parameter in turn. With `outputs="trace"`, it has a row for
each sample, and the outputs' own Jacobians stand side by side.
"""

import torch
from torch import Tensor

from ntkit.full_precision import ordinary_torch
from ntkit.jacobian.protocol import Held
from ntkit.kernel.gram import Gram
from ntkit.memory import allocate, chosen_budget
from ntkit.progress import Progress

_CPU_ROWS, _ACCELERATOR_ROWS = 1024, 8192  # Of J, written out at a time.
_CPU_PANEL, _ACCELERATOR_PANEL = 256, 2048  # Rows of JᵀJ in one matrix product.


def column_count(gram: Gram) -> int:
    """Count the columns of J."""
    return sum(gram.left.sizes.values()) * _side_by_side(gram)


def _side_by_side(gram: Gram) -> int:
    return gram.left.outputs // gram.rows_per_sample


def flat_vjp(gram: Gram, vectors: Tensor) -> Tensor:
    """Return Jᵀ V, (columns, k), summed over the ranks and in V's dtype."""
    pulled = gram.left.vjp(vectors, gram.backend, gram.reduction == "trace")
    shape = _side_by_side(gram), vectors.shape[1]
    each = [
        pulled[name].unflatten(0, shape) if name in pulled else vectors.new_zeros(*shape, size)
        for name, size in gram.left.sizes.items()
    ]
    return torch.cat([vectors.new_zeros(*shape, 0), *each], 2).mT.flatten(0, 1)


def flat_jvp(gram: Gram, tangents: Tensor) -> Tensor:
    """Return this rank's rows of J T, for T of shape (columns, k) and in its dtype."""
    sizes = gram.left.sizes
    rows = tangents.unflatten(0, (_side_by_side(gram), sum(sizes.values()))).mT.flatten(0, 1)
    named = dict(zip(sizes, rows.split([*sizes.values()], 1), strict=True))
    return gram.left.jvp(named, tangents, gram.backend, gram.reduction == "trace")


def parameter_gram(gram: Gram, report: Progress = None) -> tuple[Tensor, float]:
    """Return JᵀJ in float64, summed over the ranks, and a bound on the 2-norm of its rounding.

    An entry that has been through m roundings is off by at most m ε/2 times that of |J|ᵀ|J|, in
    any order of summation, and the norm of that matrix is at most the trace.
    """
    jacobian, size, on_cpu = gram.left, column_count(gram), gram.device.type == "cpu"
    room = min(jacobian.ranks.gather(chosen_budget())) / 16 / (8 * size + 1)
    rows = min(_CPU_ROWS if on_cpu else _ACCELERATOR_ROWS, room)
    step = max(int(rows) // gram.rows_per_sample, 1)
    width = max(int(min(_CPU_PANEL if on_cpu else _ACCELERATOR_PANEL, room)), 1)
    panels = [slice(start, start + width) for start in range(0, size, width)]
    chunks = 0
    with jacobian.ranks.together(), ordinary_torch(gram.device):
        total = allocate((size, size), torch.float64, gram.device).zero_()
        for span, block in jacobian.blocks():
            for start in range(0, block.samples, step):
                own = _written_out(gram, block.select(slice(start, start + step)))
                for panel in panels:
                    total[panel, : panel.stop] += own[:, panel].T @ own[:, : panel.stop]
                chunks += 1
                if report is not None:
                    report(min(span.start + start + step, span.stop) / jacobian.samples)
    for panel in panels:
        own = total[panel, : panel.stop] = jacobian.ranks.sum(total[panel, : panel.stop])
        corner = own[:, panel].tril()
        total[panel, panel] = corner + corner.tril(-1).T
        total[: panel.start, panel] = own[:, : panel.start].T
    depth = min(step, jacobian.extent[1]) * gram.rows_per_sample
    roundings = depth + max(jacobian.ranks.gather(chunks)) + jacobian.ranks.size + 4
    return total, roundings * torch.finfo(torch.float64).eps / 2 * float(total.trace())


def _written_out(gram: Gram, block: Held) -> Tensor:
    """Return a block's rows of J in float64."""
    sizes = gram.left.sizes
    rows = block.output.new_zeros((*block.output.shape, sum(sizes.values())), dtype=torch.float64)
    for name, own in zip(sizes, rows.split([*sizes.values()], 2), strict=True):
        for part in block.parts[name] if name in block.sizes else ():
            part.add_to(own)
    return rows.view(block.samples * gram.rows_per_sample, column_count(gram))


def parameter_gram_cost(gram: Gram) -> float:
    """Return the operations that `parameter_gram` takes on all ranks together."""
    return float(gram.shape[1] * column_count(gram) ** 2)
