"""Defines the six forms that a parameter's columns of the Jacobian can take.

Entry [n, a] of a part is the gradient of output a of sample n, with the parameter flattened. The
real and imaginary parts of a complex parameter are neighbouring entries. A parameter that the model
uses several times has several parts, which add up.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, NoReturn, TypeAlias

import torch
from torch import Tensor

from ntkit.arrays import real_entries

Reserve: TypeAlias = Callable[[int], None]  # It is told the numbers for each sample of a new array.
Choose: TypeAlias = Callable[[Tensor], Tensor]  # It is applied to each tensor with a row a sample.


class Bilinear(NamedTuple):
    """Describes a product that a part queues for the backend, which does them all in one pass.

    A vjp adds nearᵀ diag(v) far to `matrices`, and a jvp gives the row sums of (near M) ∘ far.
    """

    near: Tensor | None  # (samples, outputs, a). None stands for a column of ones.
    far: Tensor  # (samples, b); or (samples, outputs × b) if there is no `near`.
    matrices: Tensor  # (k, a, b)


class Cost(NamedTuple):
    """Counts the multiply-adds that one row of the Jacobian takes."""

    product: int  # In a vjp or a jvp, for each vector.
    entry: int  # For each entry of the kernel.


@dataclass(eq=False, slots=True)
class Part(ABC):
    """Holds one summand of a parameter's columns of the Jacobian."""

    backprops: Tensor  # (samples, outputs, width)

    @property
    @abstractmethod
    def size(self) -> int:
        """Count the real entries in the parameter."""

    @abstractmethod
    def cost(self) -> Cost: ...

    @abstractmethod
    def select(self, choose: Choose) -> "Part":
        """Apply `choose` to each per-sample tensor, to pick samples or outputs, or a device."""

    @abstractmethod
    def add_to(self, total: Tensor) -> None:
        """Write the gradients out, adding them to `total`, (samples, outputs, size)."""

    @abstractmethod
    def vjp(self, vectors: Tensor, queue: list[Bilinear]) -> Callable[[], Tensor]:
        """Start Jᵀv for `vectors`, (samples, outputs, k). Once the backend has worked through the
        queue, the function that is returned gives the result, (k, size)."""

    @abstractmethod
    def jvp(self, tangents: Tensor, out: Tensor, queue: list[Bilinear]) -> None:
        """Add J t to `out`, (samples, outputs, k), or queue that. `tangents` is (k, size)."""

    def expand(self, dtype: torch.dtype | None = None) -> Tensor:
        """Return the gradients, (samples, outputs, size). They may share the part's memory."""
        total = self.backprops.new_zeros((*self.backprops.shape[:2], self.size), dtype=dtype)
        self.add_to(total)
        return total

    def summands(self) -> Sequence["Part"]:
        """Return the parts that hold this one's factors: itself, unless it wraps others."""
        return (self,)

    def factored(self) -> "Outer | None":
        """Return the part as an outer product, if that is how it is held."""
        return None

    def norms(self, norm: Choose) -> Tensor:
        """Bound the gradients' norms, given a function that takes a factor's."""
        return norm(self.backprops)

    def tensors(self) -> list[Tensor]:
        """Return its own tensors that have a row for each sample, the backprops last."""
        return [self.backprops]

    def with_own_features(self) -> "Part":
        """Copy the features, which may be activations that the user holds and changes later."""
        return self

    def with_backprops(self, change: Choose) -> "Part":
        """Apply a linear `change` to the gradients, through the backprops alone."""
        return replace(self, backprops=change(self.backprops))

    def constants(self) -> list[Tensor]:
        """Return the tensors that all its samples share."""
        return []

    def settled(self) -> "Part":
        """Return the part in a form that suits any number of samples, and can be stored."""
        return self

    # The rest take the part of a value back through the operation that made that value.

    def scaled(self, scale: float | Tensor) -> "Part":
        return self.select(lambda tensor: tensor * scale if tensor is self.backprops else tensor)

    def flipped(self, rows: int, columns: int, reserve: Reserve) -> "Part":
        """Return the part of a matrix, given this one of its transpose, (rows, columns)."""
        reserve(self.backprops.shape[1] * self.size)
        return Dense(self.expand().unflatten(2, (rows, columns)).mT.flatten(2))

    def picked(self, positions: Tensor, size: int) -> "Part | None":
        """Return the part of a table of `size`, given this one of its entries at `positions`.
        Return None if the form does not allow that."""
        return None

    def real(self, keep_imaginary: bool) -> list["Part"]:
        """Return real parts: of a complex parameter if `keep_imaginary`, else of a real one."""
        return [self]


@dataclass(eq=False, slots=True)
class Dense(Part):
    """The gradients are written out, as a bias's are: `backprops[n, a]` is the gradient."""

    @property
    def size(self) -> int:
        return self.backprops.shape[2]

    def cost(self) -> Cost:
        return Cost(self.size, self.size // 2)  # A layer's own bias is free, and most are that.

    def select(self, choose: Choose) -> "Dense":
        return Dense(choose(self.backprops))

    def add_to(self, total: Tensor) -> None:
        total += self.backprops

    def expand(self, dtype: torch.dtype | None = None) -> Tensor:
        return self.backprops.to(dtype or self.backprops.dtype)

    def vjp(self, vectors: Tensor, queue: list[Bilinear]) -> Callable[[], Tensor]:
        total = vectors.new_zeros(vectors.shape[2], self.size)
        queue.append(Bilinear(None, self.backprops.flatten(1), total.unsqueeze(1)))
        return lambda: total

    def jvp(self, tangents: Tensor, out: Tensor, queue: list[Bilinear]) -> None:
        queue.append(Bilinear(None, self.backprops.flatten(1), tangents.contiguous().unsqueeze(1)))

    def real(self, keep_imaginary: bool) -> list[Part]:
        values = self.backprops
        if values.is_complex():
            values = (real_entries(values, 2) if keep_imaginary else values.real).contiguous()
        return [Dense(values)]


@dataclass(eq=False, slots=True)
class Outer(Part):
    """The gradient is the outer product of `backprops[n, a]` and `features[n, 0]`, as a weight's
    is. That matrix holds the parameter's entries in order, and a vector is a column."""

    features: Tensor  # (samples, 1, in)
    transposed: bool = False  # The features run down the matrix's rows, not along them.

    @staticmethod
    def of(features: Tensor, backprops: Tensor, transposed: bool) -> "Outer":
        """Make an outer product, turned into a column if it is a vector."""
        if 1 in (features.shape[2], backprops.shape[2]):
            transposed = features.shape[2] > 1
        return Outer(backprops, features, transposed)

    @property
    def sides(self) -> tuple[Tensor, Tensor]:
        """Return the factor that indexes the matrix's rows, and then that of its columns."""
        f, g = self.features, self.backprops
        return (f, g) if self.transposed else (g, f)

    @property
    def matrix(self) -> tuple[int, int]:
        down, along = self.sides
        return down.shape[2], along.shape[2]

    @property
    def size(self) -> int:
        return self.features.shape[2] * self.backprops.shape[2]

    def with_sides(self, down: Tensor, along: Tensor) -> "Outer":
        return Outer.of(down, along, True) if self.transposed else Outer.of(along, down, False)

    def cost(self) -> Cost:
        return Cost(self.size, sum(self.matrix))

    def select(self, choose: Choose) -> "Outer":
        return Outer(choose(self.backprops), choose(self.features), self.transposed)

    def add_to(self, total: Tensor) -> None:
        down, along = (side.to(total.dtype) for side in self.sides)
        total.unflatten(2, self.matrix).addcmul_(down.unsqueeze(3), along.unsqueeze(2))

    def expand(self, dtype: torch.dtype | None = None) -> Tensor:
        down, along = (side.to(dtype or self.backprops.dtype) for side in self.sides)
        return (down.unsqueeze(3) * along.unsqueeze(2)).flatten(2)

    def _near_and_far(self) -> tuple[Tensor, Tensor, bool]:
        """Return the factors as `Bilinear` takes them, and whether `near` indexes the rows. It
        meets the vectors outside a matrix product, so it should be the narrower."""
        f, g = self.features, self.backprops
        if g.shape[1] == 1 and f.shape[2] < g.shape[2]:
            return f, g[:, 0], self.transposed
        return g, f[:, 0], not self.transposed

    def vjp(self, vectors: Tensor, queue: list[Bilinear]) -> Callable[[], Tensor]:
        near, far, upright = self._near_and_far()
        total = vectors.new_zeros(vectors.shape[2], near.shape[2], far.shape[1])
        queue.append(Bilinear(near, far, total))
        return lambda: (total if upright else total.mT).flatten(1)

    def jvp(self, tangents: Tensor, out: Tensor, queue: list[Bilinear]) -> None:
        near, far, upright = self._near_and_far()
        matrices = tangents.unflatten(1, self.matrix)
        queue.append(Bilinear(near, far, (matrices if upright else matrices.mT).contiguous()))

    def tensors(self) -> list[Tensor]:
        return [self.features, self.backprops]

    def factored(self) -> "Outer":
        return self

    def norms(self, norm: Choose) -> Tensor:
        return norm(self.backprops) * norm(self.features)

    def with_own_features(self) -> "Outer":
        return Outer(self.backprops, self.features.clone(), self.transposed)

    def scaled(self, scale: float | Tensor) -> "Outer":
        # The backprops stay the bias's own, so that the two go on sharing a term.
        return Outer(self.backprops, self.features * scale, self.transposed)

    def flipped(self, rows: int, columns: int, reserve: Reserve) -> Part:
        if self.matrix != (rows, columns):
            return Part.flipped(self, rows, columns, reserve)
        return Outer(self.backprops, self.features, not self.transposed)

    def real(self, keep_imaginary: bool) -> list[Part]:
        if not self.backprops.is_complex():
            return [self]
        down, along = self.sides
        return [
            self.with_sides(
                a.contiguous(), real_entries(b, 2) if keep_imaginary else b.real.contiguous()
            )
            for a, b in ((down.real, along), (down.imag, 1j * along))
        ]


@dataclass(eq=False, slots=True)
class Positional(Part):
    """The gradient is a sum of outer products, one for each position in a sequence or an image.

    An entry of the kernel is then a sum over pairs of positions. For a few samples and a wide layer
    that costs less than writing the gradients out. A kernel that lasts gets the part `settled`.
    """

    features: Tensor  # (samples, 1, positions × in). The backprops are positions × out wide.
    positions: int
    transposed: bool  # As for `Outer`.

    @staticmethod
    def of(features: Tensor, backprops: Tensor, transposed: bool) -> "Positional":
        """Copy features, (samples, positions, in), and backprops, (samples, outputs, positions,
        out). The backprops take the gradient's magnitude, or its NaN, as a `Dense` part's have."""
        largest = torch.maximum(features.amax((1, 2)), -features.amin((1, 2)))
        scale = largest.log2().floor().exp2().view(-1, 1, 1)
        f, g = features.new_empty(features.shape), backprops.new_empty(backprops.shape)
        torch.div(features, scale.masked_fill(scale == 0, 1), out=f)
        torch.mul(backprops, scale.unsqueeze(1), out=g)
        return Positional(g.flatten(2), f.flatten(1).unsqueeze(1), features.shape[1], transposed)

    def by_position(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Return the features and the backprops, each (samples, outputs or 1, positions, width)."""
        f, g = (
            t.to(dtype).unflatten(2, (self.positions, t.shape[2] // self.positions))
            for t in self.tensors()
        )
        return f, g

    @property
    def widths(self) -> tuple[int, int]:
        return self.features.shape[2] // self.positions, self.backprops.shape[2] // self.positions

    @property
    def size(self) -> int:
        return self.widths[0] * self.widths[1]

    def cost(self) -> Cost:
        return Cost(self.positions * self.size, self.positions**2 * sum(self.widths))

    def select(self, choose: Choose) -> "Positional":
        g, f = choose(self.backprops), choose(self.features)
        return Positional(g, f, self.positions, self.transposed)

    def expand(self, dtype: torch.dtype | None = None) -> Tensor:
        f, g = self.by_position(dtype or self.backprops.dtype)
        return (f.mT @ g if self.transposed else g.mT @ f).flatten(2)

    def add_to(self, total: Tensor) -> None:
        total += self.expand(total.dtype)

    def vjp(self, vectors: Tensor, queue: list[Bilinear]) -> Callable[[], Tensor]:
        f, g = self.by_position(vectors.dtype)
        f, g = f.flatten(0, 2), torch.einsum("nak,naso->knso", vectors, g).flatten(1, 2)
        total = (f.T @ g if self.transposed else g.mT @ f).flatten(1)
        return lambda: total

    def jvp(self, tangents: Tensor, out: Tensor, queue: list[Bilinear]) -> None:
        f, g = self.by_position(out.dtype)
        matrices = tangents.unflatten(1, self.widths if self.transposed else self.widths[::-1])
        moved = f.flatten(0, 2) @ (matrices if self.transposed else matrices.mT)
        out += torch.einsum("knso,naso->nak", moved.unflatten(1, (len(f), self.positions)), g)

    def tensors(self) -> list[Tensor]:
        return [self.features, self.backprops]

    def norms(self, norm: Choose) -> Tensor:
        return norm(self.backprops) * norm(self.features)

    def settled(self) -> Part:
        return Dense(self.expand())

    def with_own_features(self) -> Part:
        return self.settled()


@dataclass(eq=False, slots=True)
class Sparse(Part):
    """The gradient is zero but for `backprops[n, a]` at `positions`, as a lookup table's is."""

    positions: Tensor  # (samples, outputs or 1, width). One that is repeated counts each time.
    length: int

    @property
    def size(self) -> int:
        return self.length

    def cost(self) -> Cost:
        return Cost(self.backprops.shape[2], self.backprops.shape[2] // 2)

    def select(self, choose: Choose) -> "Sparse":
        return Sparse(choose(self.backprops), choose(self.positions), self.length)

    def add_to(self, total: Tensor) -> None:
        values = self.backprops.to(total.dtype)
        total.scatter_add_(2, self.positions.expand_as(values), values)

    def vjp(self, vectors: Tensor, queue: list[Bilinear]) -> Callable[[], Tensor]:
        total = vectors.new_zeros(vectors.shape[2], self.length)
        positions = self.positions.expand_as(self.backprops).flatten()
        for own, weights in zip(total, vectors.unbind(2), strict=True):
            own.index_add_(0, positions, (self.backprops.to(own) * weights.unsqueeze(2)).flatten())
        return lambda: total

    def jvp(self, tangents: Tensor, out: Tensor, queue: list[Bilinear]) -> None:
        for own, total in zip(tangents, out.unbind(2), strict=True):
            total += (self.backprops.to(own) * own[self.positions]).sum(2)

    def tensors(self) -> list[Tensor]:
        return [self.positions, self.backprops]

    def flipped(self, rows: int, columns: int, reserve: Reserve) -> "Sparse":
        moved = self.positions % columns * rows + self.positions // columns
        return Sparse(self.backprops, moved, self.length)

    def picked(self, positions: Tensor, size: int) -> "Sparse":
        moved = positions[self.positions]  # Those that pass no gradient back are -1.
        return Sparse(self.backprops * (moved >= 0), moved.clamp(min=0), size)


@dataclass(eq=False, slots=True)
class Projected(Part):
    """Each row of a sum of outer products loses its component along the parameter's own row, as
    under weight normalisation.

    That component's length is `backprops * scales`. The backprops are also the gain's gradient, and
    keeping them apart lets the two parameters share a term.
    """

    outers: tuple[Outer, ...]
    directions: Tensor  # (rows, columns), each row of unit length.
    scales: Tensor  # (rows,)

    @property
    def size(self) -> int:
        return self.directions.numel()

    def cost(self) -> Cost:
        return total_cost(self.outers)

    def select(self, choose: Choose) -> "Projected":
        outers = tuple(outer.select(choose) for outer in self.outers)
        amounts = choose(self.backprops)
        fixed = (tensor.to(amounts.device) for tensor in (self.directions, self.scales))
        return Projected(amounts, outers, *fixed)

    def _project(self, gradients: Tensor) -> Tensor:
        directions = unit_rows(self.directions.to(gradients.dtype))
        rows = gradients.unflatten(-1, directions.shape)
        along = torch.einsum("...ij,ij->...i", rows, directions)
        return rows.addcmul(along.unsqueeze(-1), directions, value=-1).flatten(-2)

    def add_to(self, total: Tensor) -> None:
        total += self._project(add_up(self.outers, total.dtype))

    def vjp(self, vectors: Tensor, queue: list[Bilinear]) -> Callable[[], Tensor]:
        pending = [outer.vjp(vectors, queue) for outer in self.outers]
        return lambda: self._project(summed([result() for result in pending]))

    def jvp(self, tangents: Tensor, out: Tensor, queue: list[Bilinear]) -> None:
        projected = self._project(tangents)
        for outer in self.outers:
            outer.jvp(projected, out, queue)

    def summands(self) -> Sequence[Part]:
        return self.outers

    def norms(self, norm: Choose) -> Tensor:
        return summed([outer.norms(norm) for outer in self.outers])

    def with_backprops(self, change: Choose) -> "Projected":
        outers = tuple(replace(outer, backprops=change(outer.backprops)) for outer in self.outers)
        return replace(self, backprops=change(self.backprops), outers=outers)

    def constants(self) -> list[Tensor]:
        return [self.directions, self.scales]

    def with_own_features(self) -> "Projected":
        outers = tuple(outer.with_own_features() for outer in self.outers)
        return Projected(self.backprops, outers, self.directions, self.scales)


@dataclass(eq=False, slots=True)
class Contracted(Part):
    """Only the gradients' Gram is left, and their norms, which stand as the `backprops`.

    It is a parameter's only part, and is made only for a caller that pairs the whole Jacobian with
    itself and does nothing else.
    """

    gram: Tensor  # (samples, 1, samples, 1)
    length: int

    @property
    def size(self) -> int:
        return self.length

    def _refuse(self, *arguments: Any, **options: Any) -> NoReturn:
        raise AssertionError("These gradients have been reduced to their Gram.")

    cost = select = add_to = vjp = jvp = with_backprops = _refuse


def summed(tensors: Sequence[Tensor]) -> Tensor:
    """Add tensors up. A single one is returned as it is."""
    return sum(tensors[1:], tensors[0])


def add_up(parts: Sequence[Part], dtype: torch.dtype | None = None) -> Tensor:
    """Write out the sum of parts of any forms, (samples, outputs, size)."""
    if len(parts) == 1:
        return parts[0].expand(dtype)
    first = parts[0].backprops
    total = first.new_zeros((*first.shape[:2], parts[0].size), dtype=dtype)
    for part in parts:
        part.add_to(total)
    return total


def total_cost(parts: Sequence[Part]) -> Cost:
    costs = [part.cost() for part in parts]
    return Cost(sum(cost.product for cost in costs), sum(cost.entry for cost in costs))


def unit_rows(matrix: Tensor) -> Tensor:
    return matrix / torch.linalg.vector_norm(matrix, dim=1, keepdim=True)


def along_rows(outers: Sequence[Outer], matrix: Tensor) -> Tensor:
    """Dot each row of the outer products' sum with that row of `matrix`, in its dtype."""
    sides = ([side.to(matrix.dtype) for side in outer.sides] for outer in outers)
    return summed([down * (along @ matrix.T) for down, along in sides])
