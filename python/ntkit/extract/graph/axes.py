"""Proves from a graph's shape alone where each sample lies in each of its values.

A value has a *step* if entry i of it, counted in row-major order, can only affect the output of
sample `i // step % samples`. The output has one, and each known operation gives its operands'
steps from its result's. An operation that is missing here costs numerical checks, nothing more.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from ntkit.extract.graph.sites import BATCH_NORMS, ELEMENTWISE, LAYER_NORMS, PRODUCTS
from ntkit.extract.graph.views import RESHAPES, TRANSPOSES, axis_order
from ntkit.torch_internals import results_of, saved, saved_index

Edge: TypeAlias = tuple[Any, int]  # A node, and one of its outputs.
Shape: TypeAlias = tuple[int, ...]

_ACTIVATIONS = ("Tanh", "Sigmoid", "Softplus", "LeakyRelu", "Elu", "Gelu", "Hardtanh", "Threshold")
POINTWISE = ELEMENTWISE | {
    *("Neg", "Reciprocal", "Sqrt", "Rsqrt", "Abs", "ClampMin", "ClampMax", "MaskedFill", "Expand"),
    *("Sin", "Cos", "Sinc", "Sinh", "Cosh", "Atan", "Exp", "Expm1", "Log", "Log1P", "Erf"),
    *("Relu", "Silu", "Mish", "Hardswish", "Hardsigmoid", *_ACTIVATIONS),
    *(f"{kind}Backward" for kind in _ACTIVATIONS),  # A PDE residual holds these.
}
# These work along the axis `dim`, which some of them remove and some add.
_ALONG = {"Softmax", "LogSoftmax", "SafeSoftmax", "Cumsum", "Gather", "IndexSelect"}
_CUTS = {"Cat", "Slice", "SliceBackward", "Split", "SplitWithSizes", "UnsafeSplit"}
_REMOVE = {"Select", "Unbind", "Sum", "Mean", "Prod", "Amax", "Var", "Std", "LinalgVectorNorm"}
_ADD = {"Stack", "SelectBackward"}
# These treat each index of the first axis of their first operand by itself.
_BY_IMAGE = {
    *("Convolution", "NativeGroupNorm", "NllLoss", "MaxPool2DWithIndices", "MaxPool3DWithIndices"),
    *("AvgPool2D", "AvgPool3D", "AdaptiveAvgPool2D", "AdaptiveAvgPool3D", "AdaptiveMaxPool2D"),
    *("UpsampleNearest2D", "UpsampleBilinear2D", "ReflectionPad2D", "ReplicationPad2D"),
}
_ATTENTION = ("ScaledDotProductFlashAttentionForCpu", "ScaledDotProductEfficientAttention")


class Operation(NamedTuple):
    """Describes a node whose value depends on both a parameter and the data."""

    node: Any
    kind: str
    shape: Shape  # Of its first result.
    operands: list[tuple[int, Edge]]  # Those that do so too, each with its position.


def find_steps(
    operations: Sequence[Operation], output: Edge, samples: int
) -> tuple[dict[Edge, int], set[Any]]:
    """Return the step of each value that the output depends on, or nothing if there is no proof.
    Each of the `operations` comes after its operands.

    Values that all samples meet, such as an embedding of positions, have no step. If those are
    all that stands in the way, the nodes behind them are returned as well.
    """
    shapes = {operation.node: operation.shape for operation in operations}

    def shape_of(edge: Edge) -> Shape:
        return tuple(results_of(edge[0])[edge[1]].shape) if edge[1] else shapes[edge[0]]

    if samples < 2 or output[0] not in shapes:
        return {}, set()
    steps = {output: math.prod(shape_of(output)) // samples}
    used: dict[Any, list[Edge]] = {output[0]: [output]}
    shared: set[Any] = set()
    for operation in reversed(operations):
        if operation.node in shared:
            shared.update(edge[0] for _, edge in operation.operands)
            continue
        for result in used[operation.node]:
            if result[1] and operation.kind not in (*_CUTS, "Unbind"):
                return {}, set()
            for position, edge in operation.operands:
                shapes_met = shape_of(edge), shape_of(result)
                step = _operand_step(operation, position, *shapes_met, steps[result], samples)
                if not step and (operation.kind in POINTWISE or operation.kind in PRODUCTS):
                    shared.add(edge[0])
                    continue
                if edge not in steps:
                    used.setdefault(edge[0], []).append(edge)
                if not step or steps.setdefault(edge, step) != step:
                    return {}, set()
    return ({}, shared) if shared else (steps, shared)


def locate(shape: Shape, step: int, samples: int) -> tuple[int, int] | None:
    """Return the axis that holds the samples, and the neighbouring indices that each has there.
    Return None if they spread over several axes."""
    below = 1
    for axis in reversed(range(len(shape) if step and all(shape) else 0)):
        if step < below * shape[axis]:
            inner, rest = divmod(step, below)
            return None if rest or shape[axis] % (inner * samples) else (axis, inner)
        below *= shape[axis]
    return None


def _operand_step(
    operation: Operation, position: int, operand: Shape, result: Shape, step: int, samples: int
) -> int | None:
    if operation.kind in RESHAPES or (operand == result and operation.kind in POINTWISE):
        return step
    if (place := locate(result, step, samples)) is None:
        return None
    try:
        axis = _operand_axis(operation, position, len(operand), len(result), place[0])
    except AttributeError:  # This overload, or this torch, does not say which axes it works along.
        return None
    if axis is None or not 0 <= axis < len(operand) or operand[axis] != result[place[0]]:
        return None
    return place[1] * math.prod(operand[axis + 1 :])


def _operand_axis(
    operation: Operation, position: int, rank: int, result_rank: int, axis: int
) -> int | None:
    """Return the operand's axis whose index i alone gives index i of the result's `axis`, provided
    that the two are equally long."""
    node, kind = operation[:2]
    if kind in POINTWISE or (kind in PRODUCTS and position < PRODUCTS[kind][0][0]):
        return axis + rank - result_rank
    if kind in PRODUCTS:
        summed = rank - 1 if position == PRODUCTS[kind][0][0] else max(rank - 2, 0)
        return None if axis == summed else axis
    if kind in TRANSPOSES:
        return axis_order(node, kind, rank)[axis]
    if kind in _CUTS:  # A piece that is as long as the whole is the whole.
        return axis
    if kind == "Diagonal":  # It takes two axes away, and puts their diagonal last.
        taken = {saved_index(node, name) % rank for name in ("dim1", "dim2")}
        return [*(i for i in range(rank) if i not in taken), None][axis]
    if kind in _ALONG or kind in _REMOVE or kind in _ADD:
        named = saved_index(node, "dim")
        along = {
            i % max(rank, result_rank) for i in ([named] if type(named) is int else named or ())
        }
        if rank > result_rank:
            kept = [i for i in range(rank) if i not in along]
            return kept[axis] if len(kept) == result_rank else None
        if axis in along or not along:
            return None
        return axis - (kind in _ADD and axis > min(along))
    if kind in LAYER_NORMS:
        apart = position == 0 and axis < rank - len(saved(node, "normalized_shape"))
    elif kind in BATCH_NORMS:
        apart = position == axis == 0 and not saved(node, "training")
    elif kind == "ConstantPadNd":
        apart = axis < rank - len(saved(node, "pad")) // 2
    else:
        apart = axis == 0 and position < (3 if kind in _ATTENTION else kind in _BY_IMAGE)
    return axis if apart else None
