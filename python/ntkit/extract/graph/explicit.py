"""Exact gradients for parameters that have no site, by autograd alone.

There are three ways, each slower and more general than the last. The first two are kept only if
they pass the check against `Reference`. The last is the definition of the Jacobian.
"""

import warnings
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ntkit.arrays import nearly_equal, on_host, real_entries, real_size
from ntkit.extract.graph.backward import differentiate, flat_gradients
from ntkit.extract.graph.reference import Reference
from ntkit.extract.meter import Meter, OverBudget
from ntkit.extract.selection import Found
from ntkit.jacobian.merging import SPARSE_COST
from ntkit.jacobian.parts import Dense, Part, Sparse

# A backward pass over this few samples costs little more than one over a single sample.
_SMALL_BATCH = 32

Rerun = Callable[[slice], Tensor]  # The model's output on a range of the samples.


def explicit_gradients(
    output: Tensor, leaves: dict[int, Tensor], rerun: Rerun | None, meter: Meter, linear: bool
) -> dict[int, Found]:
    """Return each leaf's gradients. The backward pass may be known to be `linear`."""
    samples, outputs = output.shape
    found: dict[int, Found] = {}
    reference = Reference.of(output, leaves)
    if not linear:
        reference = reference.tested_for_linearity(output, leaves)

    def by(way: Callable[[list[Tensor]], list[Part]], keys: list[int]) -> dict[int, Found]:
        parts = zip(keys, way([leaves[key] for key in keys]), strict=True)
        return {key: Found(leaves[key], (part,), explicit=True) for key, part in parts}

    def attempt(keys: Iterable[int], way: Callable[[list[Tensor]], list[Part]]) -> None:
        if not (keys := [key for key in keys if key not in {*found, *reference.nonlinear}]):
            return
        try:
            gradients = by(way, keys)
        except OverBudget:
            raise
        except Exception:  # The model does not allow this way. A real fault comes again below.
            return
        wrong = reference.disagrees(gradients)
        found.update({key: gradient for key, gradient in gradients.items() if key not in wrong})

    in_batches = rerun is not None and samples > 2 * _SMALL_BATCH
    most_columns = outputs * (_SMALL_BATCH if in_batches else samples // 2)
    small = [key for key, leaf in leaves.items() if real_size(leaf) <= most_columns]
    attempt(small, lambda some: _by_columns(output, some, meter))
    if rerun is not None and in_batches:
        attempt(leaves, lambda some: _by_rows(_batches(output, rerun), output, some, meter))
    if rest := [key for key in leaves if key not in found]:
        found |= by(lambda some: _by_rows([output], output, some, meter), rest)
    return found


def _by_columns(output: Tensor, leaves: list[Tensor], meter: Meter) -> list[Part]:
    """Jᵀu is linear in u, so differentiating one of its entries by u gives a column of J."""
    meter.reserve(output.shape[1] * sum(map(real_size, leaves)))
    u = torch.ones_like(output, requires_grad=True)
    gradients: list[Part] = []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for pulled in torch.autograd.grad(output, leaves, u, create_graph=True):
            entries = real_entries(pulled).unbind()
            columns = [torch.autograd.grad(entry, u, retain_graph=True)[0] for entry in entries]
            gradients.append(Dense(torch.stack(columns, 2).to(meter.dtype)))
    return gradients


def _batches(output: Tensor, rerun: Rerun) -> Iterator[Tensor]:
    for start in range(0, len(output), _SMALL_BATCH):
        rows = slice(start, start + _SMALL_BATCH)
        batch = rerun(rows)
        if not nearly_equal(batch.detach(), output[rows].detach(), output.detach()):
            raise ValueError("the model depends on where a sample is in the batch")
        yield batch


def _by_rows(
    batches: Iterable[Tensor], output: Tensor, leaves: list[Tensor], meter: Meter
) -> list[Part]:
    stores = [_Rows(output, real_size(leaf), meter) for leaf in leaves]
    for batch in batches:
        for entry in range(batch.numel()):
            cotangent = batch.new_zeros(batch.shape)
            cotangent.view(-1)[entry].fill_(1)
            pulled = (
                differentiate(batch, leaves, cotangent)
                if batch.requires_grad
                else [None] * len(leaves)
            )
            rows = dict(zip(stores, flat_gradients(leaves, pulled), strict=True))
            sparse = [store for store in stores if store.is_sparse]
            counts = on_host([rows[store].count_nonzero() for store in sparse])
            for store, count in zip(sparse, counts, strict=True):
                store.make_room(int(count))
            for store, row in rows.items():
                store.append(row.to(meter.dtype))
    return [store.part() for store in stores]


class _Rows:
    """Collects one parameter's rows of J, and keeps them sparse for as long as they are."""

    def __init__(self, output: Tensor, size: int, meter: Meter) -> None:
        self._shape, self._size, self._meter = output.shape, size, meter
        self._device = output.device
        self._sparse: list[tuple[Tensor, Tensor]] = []
        self._dense: Tensor | None = None
        self._count = 0

    @property
    def is_sparse(self) -> bool:
        return self._dense is None

    def make_room(self, nonzeros: int) -> None:
        if max(nonzeros, 1) * SPARSE_COST > self._size:
            self._make_dense()

    def append(self, row: Tensor) -> None:
        if self._dense is None:
            positions = row.nonzero()[:, 0]
            self._sparse.append((positions, row[positions]))
        else:
            self._dense[self._count] = row
        self._count += 1

    def part(self) -> Part:
        if self._dense is None and any(len(positions) for positions, _ in self._sparse):
            positions, values = (
                pad_sequence(list(rows), batch_first=True).unflatten(0, self._shape)
                for rows in zip(*self._sparse, strict=True)
            )
            return Sparse(values, positions, self._size)
        dense = self._make_dense() if self._dense is None else self._dense
        return Dense(dense.unflatten(0, self._shape))

    def _make_dense(self) -> Tensor:
        self._meter.reserve(self._shape[1] * self._size)
        shape = self._shape.numel(), self._size
        self._dense = torch.zeros(shape, dtype=self._meter.dtype, device=self._device)
        for i, (positions, values) in enumerate(self._sparse):
            self._dense[i, positions] = values
        return self._dense
