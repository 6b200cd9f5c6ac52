"""One walk over an autograd graph, which accounts for every path to every parameter."""

import functools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ntkit.errors import NTKValueError
from ntkit.factors.capture.sites import PRODUCTS, Site, read_site
from ntkit.factors.capture.views import RESHAPES, View, follow

# Operations that cannot move a gradient from one row to another while every operand and result
# has one row per sample. An operation that is missing here costs a numerical check, nothing more.
_ROW_WISE = RESHAPES | {
    *("Addmm", "Mm", "Cat", "Slice", "Where"),
    *("Add", "Sub", "Rsub", "Mul", "Div", "Neg", "Pow", "Reciprocal", "Sqrt", "Rsqrt", "Abs"),
    *("Sin", "Cos", "Sinc", "Exp", "Expm1", "Log", "Log1P", "Erf", "Tanh", "Sigmoid", "Softplus"),
    *("Relu", "LeakyRelu", "Elu", "Gelu", "Silu", "Mish", "Hardtanh", "Clamp", "ClampMin"),
}


@dataclass
class Graph:
    sites: list[Site] = field(default_factory=list)
    # Selected parameters that are reached in a way that has no site, each with the cause.
    uncovered: list[tuple[Tensor, str]] = field(default_factory=list)
    reached: list[Tensor] = field(default_factory=list)  # All selected ones, in forward order.
    left_out: list[Tensor] = field(default_factory=list)  # Other tensors that require grad.
    dtypes: set[torch.dtype] = field(default_factory=set)  # Of all that the parameters affect.
    # The graph's shape alone proves that row n of every site belongs to sample n.
    row_wise: bool = True


def read_graph(output: Tensor, samples: int, selected: Callable[[Tensor], bool]) -> Graph:
    graph = Graph()
    if output.grad_fn is None:
        if output.requires_grad and selected(output):
            graph.uncovered.append((output, "is itself the output"))
        return graph

    views: dict[Any, View] = {}
    affected = set()  # Nodes that depend on a parameter, other than its views.
    for node, operands in _operands_first(output.grad_fn):
        kind = _kind(node.__class__)
        if kind == "AccumulateGrad":
            leaf = node.variable
            if selected(leaf):
                views[node] = View(leaf, tuple(leaf.shape))
                graph.row_wise &= not leaf._backward_hooks
            else:
                graph.left_out.append(leaf)
            continue
        if kind == "CheckpointFunctionBackward":
            raise NTKValueError(
                "ntk: reentrant checkpointing hides parameters from the autograd graph. "
                "Pass use_reentrant=False to checkpoint()."
            )
        live = [i for i, operand in enumerate(operands) if operand in views or operand in affected]
        if not live:
            continue

        metadata = node._input_metadata[0]
        shape = tuple(metadata.shape)
        first = views.get(operands[live[0]])
        if first and len(live) == 1 and (view := follow(first, node, kind, live[0], shape)):
            views[node] = view
            continue

        affected.add(node)
        if metadata.dtype.is_floating_point or metadata.dtype.is_complex:
            graph.dtypes.add(metadata.dtype)
        flat_output = node is output.grad_fn and kind in RESHAPES and shape == (samples,)
        graph.row_wise &= kind in _ROW_WISE and (
            flat_output or shape[:-1] in ((samples,), (1, samples))
        )
        for i in reversed(live):  # A weight comes before its bias.
            on_right = kind in PRODUCTS and i == PRODUCTS[kind][1][0]
            if (view := views.get(operands[i])) is None:
                graph.row_wise &= not on_right
                continue
            graph.reached.append(view.leaf)
            if metadata.dtype.is_complex or view.leaf.is_complex():
                graph.uncovered.append((view.leaf, "takes part in complex arithmetic"))
            elif site := read_site(view, node, kind, i, shape):
                graph.sites.append(site)
                graph.row_wise &= site.axis in (None, len(shape) - 1)
            else:
                compiled = "CompiledFunction" in kind or "torch::jit" in node.name()
                user = "compiled code (pass the plain module)" if compiled else node.name()
                graph.uncovered.append((view.leaf, f"is used by {user}"))
    if view := views.get(output.grad_fn):
        graph.uncovered.append((view.leaf, "is itself the output"))
    return graph


@functools.lru_cache(maxsize=1024)
def _kind(node_type: type) -> str:
    """ "Mul" for torch's MulBackward0. A user's own Function keeps its whole name, so that one
    called Mul is never taken for torch's."""
    if issubclass(node_type, torch.autograd.function.BackwardCFunction):
        return node_type.__name__
    return re.sub(r"Backward\d+$", "", node_type.__name__)


def _operands_first(root: Any) -> Iterator[tuple[Any, list[Any]]]:
    """Each node once, after its operands. A loop, because graphs outgrow Python's stack."""
    seen = {None}
    stack: list[tuple[Any, list[Any] | None]] = [(root, None)]
    while stack:
        node, operands = stack.pop()
        if operands is not None:
            yield node, operands
        elif node not in seen:
            seen.add(node)
            operands = [operand for operand, _ in node.next_functions]
            stack.append((node, operands))
            stack.extend((operand, None) for operand in reversed(operands))
