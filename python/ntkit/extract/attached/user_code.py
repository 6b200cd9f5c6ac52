"""Checks by finite differences that autograd can differentiate a user's own backward code.

Nothing in the graph shows that a backward has detached a tensor, has left torch, or uses a value
that its forward computed without a graph. Its results then change in ways that autograd does not
see. So each custom Function's backward is called on a fixed cotangent, in runs of the model on
slightly moved tensors, and then on a slightly scaled cotangent. Where the model takes
derivatives through one in forward mode or torch.func, its output is checked in the same way.
"""

from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import get_gradient_edge

from ntkit.arrays import real_entries
from ntkit.errors import NTKError
from ntkit.extract.attached.trace import Tracer, failure, refusal
from ntkit.extract.graph.backward import random_cotangent
from ntkit.extract.graph.walk import nodes_behind, operands_first
from ntkit.torch_internals import gradient_hooks, results_of, with_memory

# The relative steps that are tried in turn, and the share of a derivative that may be unexplained.
_STEPS = {torch.float64: (1e-6, 1e-8, 1e-4), torch.float32: (3e-4, 2e-5, 3e-3)}
_TOLERANCE = {torch.float64: 1e-5, torch.float32: 1e-2}

_Results = list[tuple[str, Tensor]]  # What a message calls each piece of code, and its flat result.


def require_differentiable_code(tracer: Tracer) -> None:
    """Raise, naming it, if any backward code between the outputs and the parameters fails."""
    one = tracer.traces[0].run.output.new_ones((), requires_grad=True)
    if not (results := _results(tracer, one)):
        return
    for name, result in results:
        if result.grad_fn and any(
            node.name() == "torch::autograd::Error" for node, _ in operands_first(result.grad_fn)
        ):
            raise refusal(f"{name} is once_differentiable, and a second derivative is needed.")

    # A value from the user's own graph does not follow when the leaves behind it move.
    fixed = {leaf for trace in tracer.traces for leaf in trace.borrowed}
    moves = {
        source: _direction(source) for source in tracer.sources.values() if source not in fixed
    }
    leaves = {leaf: moves[source] for leaf, source in tracer.sources.items() if source in moves}
    leaves |= {tracer.leaves.of(leaf): move for leaf, move in leaves.items() if leaf in moves}

    def moved(step: float) -> _Results:
        values = {source: source.detach() + step * move for source, move in moves.items()}
        given = {id(source): (value, True) for source, value in values.items()}
        batches = [
            batch.mapped(lambda t: values[t].requires_grad_() if t in values else t)
            for batch in tracer.batches
        ]
        extractor = tracer.extractor.with_values(given, one.dtype)
        return _results(Tracer(extractor, batches, tracer.parameters), one.detach())

    _require_slopes(tracer, results, {one: one}, lambda step: _results(tracer, one.detach() + step))
    if leaves:
        _require_slopes(tracer, results, leaves, moved)


def _direction(source: Tensor) -> Tensor:
    """Return a move on the scale of each entry, or of the whole tensor for one that is zero."""
    sizes = source.detach().abs()
    sizes = sizes + sizes.mean()
    return sizes.masked_fill(sizes == 0, 1) * random_cotangent(sizes)


def _results(tracer: Tracer, scale: Tensor) -> _Results:
    return tracer.resumed(lambda: list(_each_result(tracer, scale)))


def _each_result(tracer: Tracer, scale: Tensor) -> Iterator[tuple[str, Tensor]]:
    for trace in tracer.traces:
        for node in trace.user_code:
            name = f"The backward of {node.name().removesuffix('Backward')}"
            backward = node.apply if isinstance(node, BackwardCFunction) else node
            given = _called(name, backward, results_of(node), tracer, scale)
            yield from _flat(name, given, tracer, scale, _served(node, given, tracer))
        for name, leaves in trace.named.items():
            for hook in gradient_hooks(leaves[0]):
                label = f"The gradient hook of '{name}'"
                given = _called(label, hook, leaves[:1], tracer, scale)
                yield from _flat(label, given, tracer, scale, ())
        if trace.is_hooked:  # A hook on any other value runs only in a whole pass.
            pulled = trace.vjp(scale * random_cotangent(trace.run.output), trace.named)
            known = {get_gradient_edge(leaf).node for leaf in tracer.sources}
            yield from _flat("A gradient hook", list(pulled.values()), tracer, scale, known)
        if trace.transformed:
            names = " or ".join(trace.transformed)
            yield f"The model's own derivative through {names}", real_entries(trace.run.output)


def _served(node: Any, gradients: list[Any], tracer: Tracer) -> set[Any]:
    """Return a Function's node, and those of the operands to which its backward gives gradients."""
    operands = [operand for operand, _ in node.next_functions]
    if isinstance(node, BackwardCFunction):  # It also returns something for what is no tensor.
        gradients = list(compress(gradients, node.needs_input_grad))
        operands = [operand for operand in operands if operand is not None]
    served = {one for one, g in zip(operands, gradients, strict=False) if g is not None}
    stand_ins = (tracer.leaves.swap(one.variable) for one in served if hasattr(one, "variable"))
    return {node, *served, *(get_gradient_edge(leaf).node for leaf in stand_ins)}


def _flat(
    name: str, given: list[Any], tracer: Tracer, scale: Tensor, known: Collection[Any]
) -> _Results:
    """Return the tensors that backward code has given. Raise if they depend on a tensor of the
    user's other than through the `known` nodes, as its gradient would have only some shares."""
    results = [real_entries(with_memory(one)) for one in given if isinstance(one, Tensor)]
    roots = [get_gradient_edge(one).node for one in results if one.requires_grad]
    for node in nodes_behind(roots, known) if scale.requires_grad else ():
        leaf = scale if node.next_functions else getattr(node, "variable", scale)
        if leaf is not scale and (leaf in tracer.sources or not tracer.leaves.is_own(leaf)):
            raise refusal(
                f"{name} uses a tensor that requires grad, and gives it no gradient. Make that an "
                "argument of a Function whose backward returns its gradient, or detach it."
            )
    return [(name, result) for result in results]


def _called(
    name: str, backward: Callable[..., Any], values: Iterable[Any], tracer: Tracer, scale: Tensor
) -> list[Any]:
    """Call backward code with a cotangent for each of `values`, and return what it gives."""
    likes = [torch.empty(one.shape, dtype=one.dtype, device=one.device) for one in values]
    cotangents = [(scale * random_cotangent(like).to(scale)).to(like) for like in likes]
    try:
        with tracer.leaves:  # It may have saved the user's own tensor, which has not moved.
            results = backward(*cotangents)
    except Exception as error:
        raise failure(error, f"{name} fails on tensors that require grad") from error
    return list(results) if isinstance(results, tuple | list) else [results]


def _require_slopes(
    tracer: Tracer, results: _Results, moves: dict[Tensor, Tensor], at: Callable[[float], _Results]
) -> None:
    """Raise unless each result changes as autograd says when the leaves move. `at` gives the
    results after a step along the moves."""
    dtype, unproven = tracer.traces[0].run.output.dtype, list(range(len(results)))
    for step in _STEPS[dtype]:
        try:
            after, before = at(step), at(-step)
        except NTKError:  # The step has left the model's domain.
            continue
        shapes = [[(name, one.shape) for name, one in own] for own in (before, results, after)]
        if shapes[0] == shapes[1] == shapes[2]:  # Otherwise a sample has taken another branch.
            unproven = [
                i
                for i in unproven
                if not _agrees(tracer, before[i][1], results[i][1], after[i][1], moves, step)
            ]
        if not unproven:
            return
    raise refusal(
        f"{results[unproven[0]][0]} cannot be differentiated: its result changes in ways that "
        "autograd does not see. It must use torch operations on the gradient and on saved inputs "
        "or outputs alone, with no detach(), no NumPy and no value computed without a graph."
    )


def _agrees(
    tracer: Tracer,
    before: Tensor,
    now: Tensor,
    after: Tensor,
    moves: dict[Tensor, Tensor],
    step: float,
) -> bool:
    change, bend = (after - before).detach(), (after - 2 * now + before).detach()
    # An entry that has jumped, or that only rounding has moved, bends as much as it changes.
    smooth = bend.abs() <= change.abs() / 4
    change, dtype = change.where(smooth, 0), tracer.traces[0].run.output.dtype
    if 2 * smooth.sum() < len(smooth):
        return False
    allowed = _TOLERANCE[dtype] * change.norm()
    for weights in random_cotangent(now.expand(3, -1)) * smooth:
        pulled = tracer.resumed(lambda w=weights: tracer.pull([now], [w], list(moves)))  # type: ignore[misc]
        slope = sum((g * move).sum().real for g, move in zip(pulled, moves.values(), strict=True))
        if not (2 * step * slope - weights @ change).abs() <= allowed:
            return False
    return True
