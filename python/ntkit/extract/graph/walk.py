"""Walks an autograd graph once, and accounts for every path to every parameter."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from ntkit.errors import NTKValueError
from ntkit.extract.graph.axes import Edge, Operation, find_steps, locate
from ntkit.extract.graph.sites import ELEMENTWISE, PRODUCTS, Site, read_site
from ntkit.extract.graph.views import Shared, View, follow, long_shape
from ntkit.torch_internals import can_read_graphs, gradient_hooks, kind_of, results_of, saved


@dataclass
class Graph:
    sites: list[Site] = field(default_factory=list)
    derived: list[Shared] = field(default_factory=list)  # Each after its operands.
    # Nodes with sites, whose operands are all shared or constant. The graph does not tell data from
    # other constants, so such a node may turn out to be a derived value itself.
    doubtful: set[Any] = field(default_factory=set)
    # Parameters, by id: all selected ones, in forward order; and those with a path but no site.
    reached: dict[int, Tensor] = field(default_factory=dict)
    uncovered: dict[int, Tensor] = field(default_factory=dict)
    left_out: list[Tensor] = field(default_factory=list)  # Other tensors that require grad.
    dtypes: set[torch.dtype] = field(default_factory=set)  # Of all that the parameters affect.
    # Where each sample lies in each value, if the graph's shape proves that. See `find_steps`.
    steps: dict[Edge, int] = field(default_factory=dict)
    above_sites: set[Any] = field(default_factory=set)  # Nodes that a pass to all sites must run.
    # A hook or a custom Function takes part in the backward pass, which may then not be linear.
    has_user_code: bool = False
    counts_lookups: bool = False  # A table's gradient is divided by how often each index occurs.

    def values_at_sites(self) -> int:
        """Count the numbers in the values of the nodes that have sites."""
        return sum({site.node: math.prod(site.shape) for site in self.sites}.values())


def read_graph(
    output: Tensor, samples: int, selected: Callable[[Tensor], bool], derived: Collection[Any] = ()
) -> Graph:
    """Find the sites and derived values between `output` and the `selected` parameters. `derived`
    holds doubtful nodes that have been found not to meet the data."""
    first, operations = _walk(output, samples, selected, derived)
    if first.has_user_code or first.counts_lookups or derived:
        return first
    graph, shared = first, set[Any]()
    while True:
        steps, more = find_steps(operations, (output.grad_fn, output.output_nr), samples)
        if steps and all(_has_rows_by_sample(site, steps, samples) for site in graph.sites):
            graph.steps = steps
            return graph
        if not more & graph.doubtful:
            return first
        shared |= more
        graph, operations = _walk(output, samples, selected, shared)


def _has_rows_by_sample(site: Site, steps: dict[Edge, int], samples: int) -> bool:
    place = locate(site.shape, steps.get((site.node, 0), 0), samples)
    return place is not None and place[0] not in site.axes


def _walk(
    output: Tensor, samples: int, selected: Callable[[Tensor], bool], derived: Collection[Any]
) -> tuple[Graph, list[Operation]]:
    graph = Graph()
    if output.grad_fn is None:
        if output.requires_grad and selected(output):
            graph.reached[id(output)] = graph.uncovered[id(output)] = output
        return graph, []

    views: dict[Edge, View] = {}
    readable = can_read_graphs()
    affected: dict[Any, Operation] = {}  # Nodes that depend on both a parameter and the data.
    leading: set[Any] = set()  # Those that have a site, or lead to one.
    for node, operands in operands_first(output.grad_fn):
        kind = kind_of(node.__class__)
        if kind == "CppFunction" and node.name() == "torch::autograd::Identity":
            kind = "Alias"  # Forward-mode autograd puts one around each of its operands.
        if kind == "AccumulateGrad":
            leaf = node.variable
            if selected(leaf):
                origin = Shared(tuple(leaf.shape), leaf.dtype, {id(leaf): leaf})
                views[node, 0] = View(origin, origin.shape)
                graph.has_user_code |= bool(gradient_hooks(leaf))
                if not readable:
                    graph.reached[id(leaf)] = graph.uncovered[id(leaf)] = leaf
            else:
                graph.left_out.append(leaf)
            continue
        if kind == "CheckpointFunctionBackward":
            raise NTKValueError(
                "ntk: reentrant checkpointing hides parameters from the autograd graph. "
                "Pass use_reentrant=False to checkpoint()."
            )
        shared = {i: views[edge] for i, edge in enumerate(operands) if edge in views}
        from_data = [(i, edge) for i, edge in enumerate(operands) if edge[0] in affected]
        if not (readable and (shared or from_data)):
            continue
        graph.has_user_code |= isinstance(node, BackwardCFunction)
        if kind in ("Embedding", "EmbeddingBag"):
            graph.counts_lookups |= saved(node, "scale_grad_by_freq")

        results = results_of(node)
        shape, dtype = tuple(results[0].shape), results[0].dtype
        if len(shared) == 1 and not from_data:
            ((operand, view),) = shared.items()
            if followed := follow(view, node, kind, operand, shape):
                views[node, 0] = followed
                continue
        if dtype.is_floating_point or dtype.is_complex:
            graph.dtypes.add(dtype)

        sites = {}
        if from_data or not (
            node in derived or _needs_no_data(kind, shape, shared, operands, samples)
        ):
            sites = {i: read_site(view, node, kind, i, shape) for i, view in shared.items()}
        if not from_data and not any(sites.values()):
            leaves = {key: t for view in shared.values() for key, t in view.origin.leaves.items()}
            given = [shared.get(i) for i in range(len(operands))]
            for i, result in enumerate(results):
                origin = Shared(tuple(result.shape), result.dtype, leaves, node, i, kind, given)
                graph.derived.append(origin)
                views[node, i] = View(origin, origin.shape)
            continue

        affected[node] = Operation(node, kind, shape, from_data)
        if not from_data:
            graph.doubtful.add(node)
        if any(edge[0] in leading for _, edge in from_data):
            graph.above_sites.add(node)
            leading.add(node)
        # A weight comes before its bias.
        for i in reversed(shared) if kind in PRODUCTS else shared:
            graph.reached |= shared[i].origin.leaves
            if site := sites[i]:
                graph.sites.append(site)
                leading.add(site.node)
            else:
                graph.uncovered |= shared[i].origin.leaves
    if last := views.get((output.grad_fn, output.output_nr)):
        graph.reached |= last.origin.leaves
        graph.uncovered |= last.origin.leaves
    return graph, list(affected.values())


def depends_on(tensor: Tensor, selected: Callable[[Tensor], bool]) -> bool:
    """Return whether any selected leaf lies behind the tensor."""
    return any(map(selected, leaves_behind(tensor)))


def leaves_behind(tensor: Tensor) -> list[Tensor]:
    """List the leaves that a backward pass from the tensor would reach."""
    if tensor.grad_fn is None:
        return [tensor] if tensor.requires_grad else []
    nodes = nodes_behind([tensor.grad_fn])
    return [node.variable for node in nodes if kind_of(node.__class__) == "AccumulateGrad"]


def nodes_behind(roots: Iterable[Any], stops: Collection[Any] = ()) -> list[Any]:
    """List the roots and all that they lead to, breadth first, without entering any of `stops`."""
    seen = {None, *stops}
    nodes = [root for root in dict.fromkeys(roots) if root not in seen]
    seen.update(nodes)
    for node in nodes:
        for operand, _ in node.next_functions:
            if operand not in seen:
                seen.add(operand)
                nodes.append(operand)
    return nodes


def _needs_no_data(
    kind: str, shape: tuple[int, ...], shared: dict[int, View], operands: list[Edge], samples: int
) -> bool:
    """Guess whether a node, such as `1 + gain`, holds no data. A wrong guess only costs time."""
    if kind not in ELEMENTWISE or any(n % max(samples, 1) == 0 for n in long_shape(shape) or (1,)):
        return False
    size = math.prod(shape)
    return len(shared) == len(operands) or any(math.prod(v.shape) == size for v in shared.values())


def operands_first(root: Any) -> Iterator[tuple[Any, list[Edge]]]:
    """Yield each node once, after its operands. It loops, as graphs outgrow Python's stack."""
    seen = {None}
    stack: list[tuple[Any, list[Edge] | None]] = [(root, None)]
    while stack:
        node, operands = stack.pop()
        if operands is not None:
            yield node, operands
        elif node not in seen:
            seen.add(node)
            operands = list(node.next_functions)
            stack.append((node, operands))
            stack.extend((operand, None) for operand, _ in reversed(operands))
