"""Works on the parameters' side of a symmetric kernel K = J Jᵀ, where it adds up JᵀJ.

J has a column for each entry of each parameter in turn. With `outputs="trace"`, it has a row for
each sample, and the outputs' own Jacobians stand side by side.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from ntkit.full_precision import ordinary_torch
from ntkit.jacobian.protocol import Held
from ntkit.kernel.gram import Gram
from ntkit.kernel.own_block import OwnBlock, pays, triangles
from ntkit.memory import allocate, chosen_budget
from ntkit.progress import Progress

_CPU_ROWS, _ACCELERATOR_ROWS = 512, 8192  # Of J, written out at a time.
_CPU_PANEL, _ACCELERATOR_PANEL = 384, 2048  # Rows of JᵀJ in one matrix product.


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
    room = min(jacobian.ranks.gather(chosen_budget())) / 48 / (8 * size + 1)
    rows = min(_CPU_ROWS if on_cpu else _ACCELERATOR_ROWS, room)
    width = max(int(min(_CPU_PANEL if on_cpu else _ACCELERATOR_PANEL, room)), 1)
    chunks, depth, done = 0, 0, 0
    with jacobian.ranks.together(), ordinary_torch(gram.device):
        total = allocate((size, size), torch.float64, gram.device).zero_()
        own_blocks: dict[tuple[int, tuple[int, int]], OwnBlock] = {}
        for block in map(jacobian.grouped, jacobian.ranges):
            step = max(int(rows) // gram.rows_in(block), 1)
            for start in range(0, block.samples, step):
                chunk = block.select(slice(start, start + step))
                written, weights = _written_out(gram, chunk), dict(_weights(gram, chunk))
                for first, sides in weights.items():
                    if (key := (first, _shape(sides))) not in own_blocks:
                        own_blocks[key] = OwnBlock(key[1], gram.device)
                    own_blocks[key].add(sides, 3 * width)
                for panel, stop in _panels(size, width, weights):
                    total[panel, :stop] += written[:, panel].T @ written[:, :stop]
                chunks, depth, done = chunks + 1, max(depth, len(written)), done + len(written)
                if report is not None:
                    report(done / gram.shape[0])
        for (first, (down, along)), own_block in own_blocks.items():
            columns = slice(first, first + down * along)
            own_block.add_to(total[columns, columns])
    for panel, stop in _panels(size, width, {}):
        own = total[panel, :stop] = jacobian.ranks.sum(total[panel, :stop])
        corner = own[:, panel].tril()
        total[panel, panel] = corner + corner.tril(-1).T
        total[: panel.start, panel] = own[:, : panel.start].T
    roundings = max(jacobian.ranks.gather(depth + chunks)) + jacobian.ranks.size + 8
    return total, roundings * torch.finfo(torch.float64).eps / 2 * float(total.trace())


def _weights(gram: Gram, block: Held) -> Iterator[tuple[int, tuple[Tensor, Tensor]]]:
    """Yield the first column and the two factors of each weight that is worth an `OwnBlock`."""
    first, apart = 0, _side_by_side(gram)
    for output in range(apart):
        own = block.select(outputs=slice(output, output + 1)) if apart > 1 else block
        for name, size in gram.left.sizes.items():
            parts = own.parts[name] if name in own.sizes else ()
            if len(parts) == 1 and (outer := parts[0].factored()) and pays(outer.matrix):
                yield first, outer.sides
            first += size


def _shape(sides: tuple[Tensor, Tensor]) -> tuple[int, int]:
    return sides[0].shape[2], sides[1].shape[2]


def _panels(
    size: int, width: int, weights: dict[int, tuple[Tensor, Tensor]]
) -> Iterator[tuple[slice, int]]:
    """Cover the lower triangle, but for the weights' own blocks. Each panel comes as its rows and
    the number of its columns."""
    done = 0
    for first, last in [*((i, i + math.prod(_shape(s))) for i, s in weights.items()), (size, size)]:
        for start in range(done, first, width):
            yield slice(start, stop := min(start + width, first)), stop
        for start in range(first, last, width):
            yield slice(start, min(start + width, last)), first
        done = last


def _written_out(gram: Gram, block: Held) -> Tensor:
    """Return a block's rows of J in float64."""
    sizes = gram.left.sizes
    rows = block.output.new_zeros((*block.output.shape, sum(sizes.values())), dtype=torch.float64)
    for name, own in zip(sizes, rows.split([*sizes.values()], 2), strict=True):
        for part in block.parts[name] if name in block.sizes else ():
            part.add_to(own)
    return rows.view(block.samples * gram.rows_in(block), column_count(gram))


def parameter_gram_cost(gram: Gram) -> float:
    """Return the operations that `parameter_gram` takes on all ranks together."""
    each = float(column_count(gram) ** 2)
    if len(gram.left.ranges) == 1 and gram.left.ranks.size == 1:  # Else it is dear to look.
        for _, sides in _weights(gram, gram.left.block(gram.left.ranges[0])):
            packed = 2 * math.prod(triangles(_shape(sides))) / gram.rows_per_sample
            each -= math.prod(_shape(sides)) ** 2 - packed
    return gram.shape[1] * each
