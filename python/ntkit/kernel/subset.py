"""Works on some of a symmetric kernel's samples, or on all of them a few at a time."""

import dataclasses
from collections.abc import Iterator

import torch
from torch import Tensor

from ntkit.arrays import equal_pairs
from ntkit.jacobian.protocol import Held, Jacobian, Stacked
from ntkit.jacobian.sharded import Sharded
from ntkit.kernel.gram import Gram
from ntkit.kernel.parameter_gram import column_count, flat_jvp, flat_vjp
from ntkit.ranks import ALONE


def restricted(gram: Gram, samples: Tensor) -> Gram:
    """Return the kernel of some samples, whose indices ascend and are on the host. Their factors
    are in memory, on the ranks that had them."""
    if not isinstance(whole := gram.left, Sharded):
        return gram.between(_joined(whole.take(samples)))
    with whole.ranks.together():
        local = _joined(whole.local.take(samples - whole.extent[0]))
    counts = tuple(whole.ranks.gather(local.samples))
    return gram.between(dataclasses.replace(whole, output=local.output, local=local, counts=counts))


def bands(gram: Gram, source: Jacobian, rows: Tensor, width: int) -> Iterator[tuple[slice, Tensor]]:
    """Return K[rows, band] in float64, for one band of this rank's rows after another. Each band
    has about `width` rows. `rows` count in `source`, which has all or some of the kernel's samples.
    The ranks communicate in this call, and not between bands."""
    each = gram.rows_per_sample
    samples, places = samples_of(rows, each)
    chosen = _joined(source.take(samples))
    places, wide = places.to(gram.device), gram.at(torch.float64)

    def in_turn() -> Iterator[tuple[slice, Tensor]]:
        stop = 0
        for block in map(gram.left.grouped, gram.left.ranges):
            step = max(width // gram.rows_in(block), 1)
            for start in range(0, block.samples, step):
                own = block.select(slice(start, start + step))
                band = slice(stop, stop := stop + own.samples * gram.rows_in(own))
                yield band, wide.between(chosen, own).rows(places)

    return in_turn()


def samples_of(rows: Tensor, each: int) -> tuple[Tensor, Tensor]:
    """Return the samples that have these rows, ascending, and each row's number among theirs."""
    samples, places = (rows // each).unique(return_inverse=True)
    return samples, places * each + rows % each


def normal_product(gram: Gram, tangents: Tensor) -> Tensor:
    """Return JᵀJ T in T's dtype, summed over the ranks. A chunk is evaluated once for both."""
    whole, total = gram.left, tangents.new_zeros(column_count(gram), tangents.shape[1])
    with whole.ranks.together():
        for block in map(whole.grouped, whole.ranges):
            # As the only shard, a block has the columns of the parameters that it misses too.
            about = block.output, block.parameters, block.coverage
            own = gram.between(Sharded(*about, block, ALONE, (block.samples,), whole.sizes))
            total += flat_vjp(own, flat_jvp(own, tangents))
    return whole.ranks.sum(total)


def _joined(taken: Stacked) -> Jacobian:
    """Join neighbouring blocks that have one form. A few samples from each of many chunks would
    make tiles too small to be quick."""
    groups: list[list[Held]] = []
    before = None
    for block in taken.held:
        if (form := _form(block)) != before or not _same_constants(groups[-1][0], block):
            groups.append([])
        groups[-1].append(block)
        before = form
    blocks = [_concatenated(first, rest) if rest else first for first, *rest in groups]
    return Stacked.of(blocks, like=taken)


def _same_constants(*blocks: Held) -> bool:
    """The members of a stack may have been made at different values of the parameters."""
    ours, theirs = (
        [own for name in block.sizes for part in block.parts[name] for own in part.constants()]
        for block in blocks
    )
    return all(equal_pairs([(a, b) for a, b in zip(ours, theirs, strict=True) if a is not b]))


def _concatenated(first: Held, rest: list[Held]) -> Held:
    tensors = zip(*map(_tensors, (first, *rest)), strict=True)
    by_first = {id(alike[0]): alike for alike in tensors}
    return first.mapped(lambda tensor: torch.cat(by_first[id(tensor)]))


def _tensors(block: Held) -> list[Tensor]:
    """List the tensors that have a row for each sample, once for each place that holds them."""
    found = [block.output]

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    for name in block.sizes:
        for part in block.parts[name]:
            part.select(note)
    return found


def _form(block: Held) -> object:
    """Describe all of a block but its samples: its parts, their shapes and what they share."""
    numbers: dict[int, int] = {}
    shapes = [(numbers.setdefault(id(t), len(numbers)), t.shape[1:]) for t in _tensors(block)]
    parts = [
        (name, type(part), (outer := summand.factored()) and outer.transposed)
        for name in block.sizes
        for part in block.parts[name]
        for summand in part.summands()
    ]
    return parts, shapes
