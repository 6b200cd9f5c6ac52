"""Attaches a dense kernel to autograd.

The kernel's value comes from the fused backend as usual. The model also runs once on private
leaves, and that graph is kept. Where a parameter has factors in it, the backward pass takes K̄ to
those in tiles, and autograd goes on from there. For any other parameter it differentiates the
Jacobian's rows one by one, which is the definition. Factors are trusted only if their values, and
their derivatives, agree with autograd's along random directions.
"""

import dataclasses
import math
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ntkit.arrays import holds_tensors
from ntkit.backend.tiles import mirror_image
from ntkit.errors import NTKMemoryError, NTKRuntimeError, NTKTypeError, NTKValueError
from ntkit.extract.attached.checks import confirmed
from ntkit.extract.attached.factors import attached_jacobian
from ntkit.extract.attached.trace import Trace, Tracer, refusal
from ntkit.extract.attached.user_code import require_differentiable_code
from ntkit.extract.meter import OverBudget
from ntkit.jacobian.parts import summed
from ntkit.jacobian.protocol import Held, Jacobian
from ntkit.jacobian.terms import Terms
from ntkit.kernel.gradient_trial import passes_trial, through_terms
from ntkit.kernel.gram import Gram
from ntkit.kernel.request import Request
from ntkit.memory import chosen_budget, format_bytes, return_freed_memory, working_budget
from ntkit.progress import ProgressOption
from ntkit.torch_internals import is_batched, is_transformed, keeps_graph, require_essentials

_TANGENT_BYTES = 2**25  # Of the rows of K̄ J that are held at once.
_LARGE_BYTES = 2**26  # From this size of K, giving memory back is quick beside the rest.


def require_attachable(inputs: Mapping[str, object], out: object) -> None:
    """Refuse the arguments and modes under which a result could not carry its graph."""
    require_essentials(attached=True)
    name, x = next(iter(inputs.items()))
    if out is not None:
        raise NTKValueError(
            "ntk: differentiable=True takes no out=, since neither a given array nor a file can "
            "carry a graph. Leave one of the two out."
        )
    if not holds_tensors(x):
        raise NTKTypeError(
            f"ntk: differentiable=True needs {name} as a tensor, since the result would otherwise "
            f"be a NumPy array, which carries no graph. Pass torch.as_tensor({name})."
        )
    if not torch.is_grad_enabled() or torch.is_inference_mode_enabled():
        raise NTKValueError(
            "ntk: differentiable=True was called under no_grad or inference mode, where no result "
            "carries a graph. For code that runs both ways, pass "
            "differentiable=torch.is_grad_enabled()."
        )
    if is_transformed():
        raise refusal("It was called inside a torch.func transform. Use torch.autograd.grad.")


def differentiable_kernel(request: Request, progress: ProgressOption) -> Tensor:
    """Return the kernel, attached to every tensor that requires grad and that the model uses."""
    try:
        gram = request.detached().gram()
        if not (isinstance(gram.left, Held) and isinstance(gram.right, Held)):
            raise _over_budget(request)
        pullback = _Pullback(request, gram)
    except OverBudget:
        raise _over_budget(request) from None
    except NTKValueError as error:
        if error.__cause__ is None or not _saved_tensors_are_hooked():
            raise
        raise NTKValueError(
            f"{error} If the call is inside a checkpoint, take it out: it runs backward passes of "
            "its own, which a checkpoint cannot recompute."
        ) from error.__cause__
    sources = list(pullback.tracer.sources.values())
    given = (tensor for batch in request.batches for tensor in batch.tensors)
    if any(forward_ad.unpack_dual(one).tangent is not None for one in (*given, *sources)):
        raise refusal("The kernel has no forward-mode derivative. Use a backward pass.")
    return _Kernel.apply(lambda: gram.dense(None, progress), pullback, *sources)


def _saved_tensors_are_hooked() -> bool:
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks(""):
            return False
    except RuntimeError:
        return True


def _over_budget(request: Request) -> NTKMemoryError:
    samples = sum(map(len, request.batches))
    return NTKMemoryError(
        f"ntk: differentiable=True keeps the model's graph for all {samples:,} samples, and that "
        f"exceeds the memory budget of {format_bytes(working_budget(request.device))}. Raise the "
        "budget, or differentiate one block ntk(model, x[rows], x[columns]) at a time."
    )


class _Pullback:
    """Holds what the backward pass needs. Making one raises if that pass would be partial."""

    def __init__(self, request: Request, gram: Gram) -> None:
        self._gram, self._symmetric = gram, gram.left is gram.right
        counted = {id(p.tensor) for side in (gram.left, gram.right) for p in side.parameters}
        self.tracer = Tracer(request.extractor, request.batches, counted)
        self._terms: list[Terms] = []  # One for each output if the reduction is `diagonal`.
        self.by_rows: set[str] = set()  # The parameters that have no factors.
        if math.prod(gram.shape):
            require_differentiable_code(self.tracer)
            self._find_terms()
        left, right = (_only(side, self.by_rows) for side in (gram.left, gram.right))
        self._gram = gram.between(left, None if self._symmetric else right)

    def _find_terms(self) -> None:
        gram, tracer, sides = self._gram, self.tracer, []
        for i, (trace, forward) in enumerate(
            zip(tracer.traces, (gram.left, gram.right), strict=False)
        ):
            side = tracer.resumed(partial(attached_jacobian, tracer, trace))
            if not tracer.extractor.is_chain:  # That is nothing but layers and known activations.
                side = tracer.resumed(partial(confirmed, trace, side, forward, gram.backend))
                side = side if passes_trial(tracer, i, side, gram.backend) else side.only(())
            sides.append(side)
        self.by_rows = {name for name in gram.partners if any(name not in s.sizes for s in sides)}
        sides = [side.only(side.sizes.keys() - self.by_rows) for side in sides]
        reduction = "matrix" if gram.left.outputs == 1 else gram.reduction
        attached = Gram(sides[0], sides[-1], reduction, gram.dtype, gram.backend)
        terms = tracer.resumed(lambda: attached.terms(sides[0], sides[-1]))
        apart = range(gram.left.outputs) if reduction == "diagonal" else ()
        self._terms = [terms.of_output(a) for a in apart] or [terms]

    def __call__(self, cotangent: Tensor, last: bool) -> list[Tensor]:
        """Return the gradient by each of the tracer's sources. The `last` call frees the graph."""
        is_private = not any(trace.borrowed for trace in self.tracer.traces)
        self.tracer.is_last_pull = last and is_private and not self.by_rows
        return self.tracer.resumed(lambda: self._gradients(self._gram.by_samples(cotangent)))

    def _gradients(self, cotangent: Tensor) -> list[Tensor]:
        apart = self._gram.reduction == "diagonal"
        pairs = zip(self._terms, cotangent.unbind(4) if apart else [cotangent], strict=False)
        totals = through_terms(self.tracer, list(pairs), self._symmetric)
        if self.by_rows:
            gram, traces, mirrored = self._gram, self.tracer.traces, mirror_image(cotangent)
            if self._symmetric:
                self._add_rows(traces[0], [cotangent, mirrored], gram.left, totals)
            else:
                self._add_rows(traces[0], [cotangent], gram.right, totals)
                self._add_rows(traces[1], [mirrored], gram.left, totals)
        return totals

    def _add_rows(
        self, trace: Trace, cotangents: Sequence[Tensor], other: Jacobian, totals: list[Tensor]
    ) -> None:
        """Add the gradient of Σ <Jᵢ, Tᵢ> over this side's rows i, with T = K̄ J' held constant."""
        output = trace.run.output
        each = output.shape[1] * (sum(other.sizes.values()) + other.output.numel())
        step = max(int(min(_TANGENT_BYTES, chosen_budget() / 16)) // (8 * each), 1)
        for start in range(0, len(output), step):
            tile = summed([cotangent[start : start + step] for cotangent in cotangents])
            if self._gram.reduction in ("trace", "diagonal"):
                diagonal = tile.reshape(len(tile), other.samples, -1)
                tile = diagonal.expand(-1, -1, other.outputs).diag_embed(0, 1, 3)
            rows = tile.flatten(2).flatten(0, 1)
            tangents = other.vjp(rows.T.contiguous(), self._gram.backend)
            for i in range(len(rows)):
                unit = output.new_zeros(output.shape)
                unit.view(-1)[start * output.shape[1] + i].fill_(1)
                row = trace.vjp(unit, tangents)
                along = [tangents[name][i].to(one.dtype) for name, one in row.items()]
                pulled = self.tracer.pull(list(row.values()), along)
                totals[:] = map(torch.add, totals, pulled)


def _only(jacobian: Any, names: Collection[str]) -> Held:
    """Return some parameters' columns in memory of their own, and let go of the others'."""
    kept: Held = jacobian.only(names)
    parts = {name: tuple(p.with_own_features() for p in kept.parts[name]) for name in kept.sizes}
    return dataclasses.replace(kept, parts=parts)


class _Kernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, compute: Any, pullback: _Pullback, *sources: Tensor) -> Tensor:
        ctx.pullback = pullback
        ctx.save_for_backward(*sources)
        return compute()

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        sources = ctx.saved_tensors  # This raises if any has been written to since.
        if is_transformed() or is_batched(cotangent):
            raise refusal("Its backward pass cannot be batched. Pass one cotangent at a time.")
        if cotangent.is_cpu and cotangent.numel() * cotangent.element_size() >= _LARGE_BYTES:
            return_freed_memory()  # The call's checks have left gaps, and the peak comes now.
        gradients = ctx.pullback(cotangent.detach(), not keeps_graph())
        if not keeps_graph():
            del ctx.pullback
        if torch.is_grad_enabled():
            gradients = _Final.apply(gradients, cotangent, *sources)
        return None, None, *gradients


class _Final(torch.autograd.Function):
    """Marks gradients that cannot be differentiated. Unlike `once_differentiable`, it takes the
    real sources, so `torch.autograd.grad` cannot pass it by and give a partial result."""

    @staticmethod
    def forward(ctx: Any, gradients: list[Tensor], *sources: Tensor) -> tuple[Tensor, ...]:
        return tuple(gradient.detach() for gradient in gradients)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> None:
        raise NTKRuntimeError(
            "ntk: differentiable=True gives the kernel's first derivative, and no second. Use "
            "finite differences of the gradient."
        )
