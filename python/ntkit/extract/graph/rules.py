"""Turns the parts of a derived value into parts of its operands, by a rule for each operation.

A rule yields (operand, part) pairs, and none if it does not apply. The first three keep an outer
product. The last two take a small value's explicit gradients, (samples, outputs, *shape).
"""

import math
import warnings
from collections.abc import Iterator

import torch
from torch import Tensor

from ntkit.extract.graph.sites import PRODUCTS, alpha_of
from ntkit.extract.graph.views import Shared, View
from ntkit.extract.meter import Meter
from ntkit.jacobian.merging import worth_factoring
from ntkit.jacobian.parts import Dense, Outer, Part, along_rows
from ntkit.torch_internals import rounds, saved

_Carried = Iterator[tuple[View | None, Part]]


def through_sum(value: Shared, outer: Outer) -> _Carried:
    if all(view is None or view.shape == value.shape for view in value.operands):
        first, *rest = value.operands
        yield first, outer
        for second in filter(None, rest):
            alpha = saved(value.node, "alpha") * (-1 if value.kind == "Sub" else 1)
            yield second._replace(scale=second.scale * alpha), outer


def through_low_rank(value: Shared, outer: Outer) -> _Carried:
    """Take an outer product back through a matrix product, such as a low-rank weight A B."""
    (down, along), (left, right), node = outer.sides, value.operands, value.node
    a, b = saved(node, "self") if right else None, saved(node, "mat2") if left else None
    if all(other is None or other.layout == torch.strided for other in (a, b)):
        if b is not None:
            yield left, outer.with_sides(down, along @ b.detach().to(along).T)
        if a is not None:
            yield right, outer.with_sides(down @ a.detach().to(down), along)


def through_scaling(value: Shared, outer: Outer) -> _Carried:
    """Take an outer product back through a scaling by rows, by columns or by one number."""
    node, divides = value.node, value.kind == "Div"
    full = [view is not None and view.shape == value.shape for view in value.operands]
    if len(full) != 2 or sum(full) != 1 or (divides and not (full[0] and not rounds(node))):
        return
    (matrix_view, factor_view), names = value.operands, ["self", "other"]
    if full[1]:
        matrix_view, factor_view, names = factor_view, matrix_view, names[::-1]
    down, along = outer.sides
    factor = torch.atleast_2d(saved(node, names[1]).detach().to(down))
    if 1 not in factor.shape:
        return
    by_rows = factor.shape[1] == 1
    factor = 1 / factor.flatten() if divides else factor.flatten()
    scaled = (down * factor, along) if by_rows else (down, along * factor)
    yield matrix_view, outer.with_sides(*scaled)
    if factor_view:
        matrix = saved(node, names[0]).detach().to(down)
        sums = along_rows([outer], matrix) if by_rows else along * (down @ matrix)
        sums = sums.sum(2, keepdim=True) if len(factor) == 1 else sums
        yield factor_view, Dense(-sums * factor * factor if divides else sums)


def through_node(value: Shared, gradients: Tensor) -> Iterator[tuple[View, Part]]:
    """Take gradients back through one autograd node, by calling it under vmap."""
    live = [(i, view) for i, view in enumerate(value.operands) if view]

    def step(gradient: Tensor) -> list[Tensor]:
        results = value.node(gradient)
        results = [results] if isinstance(results, Tensor) else results
        return [results[i].sum_to_size(view.shape) for i, view in live]

    try:
        with torch.no_grad(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            stepped = torch.func.vmap(step)(gradients.flatten(0, 1).to(value.dtype))
    except (RuntimeError, AttributeError):  # It cannot be batched, or gives an operand nothing.
        return
    for (_, view), result in zip(live, stepped, strict=True):
        shape = *gradients.shape[:2], math.prod(view.shape)
        yield view, Dense(result.reshape(shape).to(gradients.dtype))


def through_product(value: Shared, gradients: Tensor, meter: Meter) -> Iterator[tuple[View, Part]]:
    """Take gradients back through a matrix product, as outer products where those cost less."""
    node, ((left, left_name), (right, right_name)) = value.node, PRODUCTS[value.kind]
    if gradients.ndim == 3:  # A vector is a column.
        gradients = gradients.unsqueeze(3)
    for operand, name, own in ((right, left_name, gradients), (left, right_name, gradients.mT)):
        if (view := value.operands[operand]) is None:
            continue
        other = saved(node, name).detach().to_dense().to(own) * alpha_of(node, value.kind)
        rows = other if operand == right else other.reshape(len(other), -1).T  # As a layer's input.
        if worth_factoring(len(rows), rows.shape[1], own.shape[3]):
            for i, row in enumerate(rows):
                features = row.clone().expand(len(own), 1, -1)
                yield view, Outer.of(features, own[:, :, i], operand == right)
        else:
            meter.reserve(own.shape[1] * rows.shape[1] * own.shape[3])
            whole = rows.T @ own
            yield view, Dense((whole if operand == right else whole.mT).flatten(2))
    if left == 1 and (bias := value.operands[0]):
        padded = (1,) * (len(value.shape) - len(bias.shape)) + bias.shape
        rows_shape = gradients.shape[:2]
        summed = gradients.view(*rows_shape, *value.shape).sum_to_size(*rows_shape, *padded)
        yield bias, Dense(summed.flatten(2) * saved(node, "beta"))
