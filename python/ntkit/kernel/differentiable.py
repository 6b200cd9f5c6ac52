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
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ntkit.arrays import holds_tensors, on_host, real_entries
from ntkit.backend.pullback import add_pullback
from ntkit.backend.tiles import mirror_image
from ntkit.errors import NTKMemoryError, NTKRuntimeError, NTKTypeError, NTKValueError
from ntkit.extract.attached.factors import attached_parts, in_one_form
from ntkit.extract.attached.trace import Trace, Tracer, refusal
from ntkit.extract.attached.user_code import require_differentiable_code
from ntkit.extract.footprint import WHOLE_SHARE
from ntkit.extract.graph.backward import random_cotangent
from ntkit.extract.graph.reference import Reference
from ntkit.extract.meter import Meter, OverBudget
from ntkit.extract.selection import Found
from ntkit.jacobian.parts import summed
from ntkit.jacobian.protocol import Held
from ntkit.jacobian.terms import Terms
from ntkit.kernel.gram import Gram
from ntkit.kernel.request import Request
from ntkit.memory import chosen_budget, format_bytes, working_budget
from ntkit.progress import ProgressOption
from ntkit.torch_internals import is_batched, is_transformed, keeps_graph

_TRIAL_COLUMNS = 16  # Samples.
_TANGENT_BYTES = 2**25  # Of the rows of K̄ J that are held at once.
# How far two runs' Jacobians may differ. In float32, rounding can move a unit across a kink.
_SAME_JACOBIAN = {torch.float32: 2e-2, torch.float64: 1e-7}


def require_attachable(inputs: Mapping[str, object], out: object) -> None:
    """Refuse the arguments and modes under which a result could not carry its graph."""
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
    gram = request.detached().gram()
    if not (isinstance(gram.left, Held) and isinstance(gram.right, Held)):
        raise _over_budget(request)
    try:
        pullback = _Pullback(request, gram)
    except OverBudget:
        raise _over_budget(request) from None
    sources = list(pullback.tracer.sources.values())
    given = (tensor for batch in request.batches for tensor in batch.tensors)
    if any(forward_ad.unpack_dual(one).tangent is not None for one in (*given, *sources)):
        raise refusal("The kernel has no forward-mode derivative. Use a backward pass.")
    return _Kernel.apply(lambda: gram.dense(None, progress), pullback, *sources)  # type: ignore[no-untyped-call]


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
        self._symmetric, self._reduction = gram.left is gram.right, gram.reduction
        self._selection = request.extractor.selection
        forward = [gram.left] if self._symmetric else [gram.left, gram.right]
        counted = {id(parameter.tensor) for side in forward for parameter in side.parameters}
        self.tracer = Tracer(request.extractor, request.batches, counted)
        self._terms: list[Terms] = []  # One for each output if the reduction is `diagonal`.
        self._by_rows: set[str] = set()
        self._gram = gram
        if math.prod(gram.shape):
            require_differentiable_code(self.tracer)
            # A chain's graph holds nothing but linear layers and known activations.
            self.tracer.resumed(lambda: self._prepare(not request.extractor.is_chain))
        left, right = (_only(side, self._by_rows) for side in (gram.left, gram.right))
        self._gram = gram.between(left, None if self._symmetric else right)

    def _prepare(self, checked: bool) -> None:
        gram, traces = self._gram, self.tracer.traces
        forward = list(zip(traces, (gram.left, gram.right), strict=False))
        samples = sum(side.samples for _, side in forward)
        sides = []
        for trace, side in forward:
            meter = Meter(
                side.samples, side.dtype, side.device, WHOLE_SHARE * side.samples / samples
            )
            held = self._attached(trace, meter)
            sides.append(self._checked(trace, held, side) if checked else held)
            self._by_rows |= side.sizes.keys() - sides[-1].sizes.keys()
        self._by_rows &= gram.partners.keys()
        sides = [side.only(side.sizes.keys() - self._by_rows) for side in sides]
        if checked and not all(map(self._passes_trial, traces, sides)):
            self._by_rows = set(gram.partners)
            return
        reduction = "matrix" if gram.left.outputs == 1 else gram.reduction
        attached = Gram(sides[0], sides[-1], reduction, gram.dtype, gram.backend)
        terms = attached.terms(sides[0], sides[-1])
        apart = range(gram.left.outputs) if reduction == "diagonal" else ()
        self._terms = [terms.of_output(a) for a in apart] or [terms]

    def _leaves(self, trace: Trace) -> dict[str, list[Tensor]]:
        """List each parameter's leaves. Beside its stand-in, it may be one itself."""
        found: dict[str, list[Tensor]] = {}
        for leaf in trace.run.graph.reached.values():
            found.setdefault(self._selection.name(trace.sources[leaf]), []).append(leaf)
        return found

    def _attached(self, trace: Trace, meter: Meter) -> Held:
        parts, found = attached_parts(trace, self.tracer.leaves, meter), []
        for leaves in self._leaves(trace).values():
            if all(id(leaf) in parts for leaf in leaves):
                own = in_one_form([part for leaf in leaves for part in parts[id(leaf)]], meter)
                found.append(Found(trace.sources[leaves[0]], own))
        return self._selection.label(found, trace.run.output.detach())

    def _vjp(self, trace: Trace, cotangent: Tensor, names: Collection[str]) -> dict[str, Tensor]:
        """Return Jᵀv by autograd, with its graph, for those of `names` that it reaches."""
        named = [
            (name, t) for name, own in self._leaves(trace).items() if name in names for t in own
        ]
        leaves, output = [leaf for _, leaf in named], trace.run.output
        pulled = (
            torch.autograd.grad(output, leaves, cotangent, create_graph=True, allow_unused=True)
            if leaves
            else ()
        )
        found: dict[str, list[Tensor]] = {}
        for (name, _), gradient in zip(named, pulled, strict=True):
            if gradient is not None:
                found.setdefault(name, []).append(real_entries(gradient))
        return {name: summed(own) for name, own in found.items()}

    def _checked(self, trace: Trace, held: Held, forward: Any) -> Held:
        """Raise unless the trace has the Jacobian that K came from. Drop wrong factors."""
        reached, output = trace.run.graph.reached, trace.run.output
        reference = Reference.of(output, reached)
        if trace.run.graph.has_user_code or trace.is_hooked:
            if nonlinear := reference.tested_for_linearity(output, reached).nonlinear:
                name = self._selection.name(trace.sources[reached[min(nonlinear)]])
                raise refusal(
                    f"A hook or a custom Function makes the backward pass to '{name}' nonlinear, "
                    "as clipping does. Take it out."
                )
        ours = {
            name: summed([reference.expected[id(leaf)] for leaf in leaves])
            for name, leaves in self._leaves(trace).items()
        }
        theirs = forward.vjp(reference.v.reshape(-1, 1), self._gram.backend)
        names = sorted(ours.keys() | theirs.keys())
        errors = [(ours.get(name, 0) - theirs.get(name, 0)).norm() for name in names]
        sizes = [one.norm() for one in theirs.values()]
        error, size = on_host([torch.stack(errors), torch.stack(sizes)])
        if not error.norm() <= _SAME_JACOBIAN[output.dtype] * size.norm():
            raise refusal(
                f"Two runs of the model give different gradients for '{names[error.argmax()]}'. "
                "Either it keeps state, or it takes a second derivative of a fused LayerNorm, "
                "GroupNorm or weight_norm, whose own derivative torch gets wrong. Write such a layer "
                "in elementary operations."
            )
        keys = {i: name for i, name in enumerate(held.sizes)}
        found = {i: Found(ours[name], held.parts[name]) for i, name in keys.items()}
        with torch.no_grad():
            wrong = Reference(reference.v, {i: ours[n] for i, n in keys.items()}).disagrees(found)
        return held.only([name for i, name in keys.items() if i not in wrong])

    def _passes_trial(self, trace: Trace, held: Held) -> bool:
        """Differentiate uᵀ K v by autograd alone, which raises if the model does not allow it, and
        return whether the factors give the same."""
        u = random_cotangent(trace.run.output)
        few = slice(None, None, math.ceil(len(u) / _TRIAL_COLUMNS))
        v = torch.zeros_like(u)
        v[few] = u[few].flip(0)
        left, right = (self._vjp(trace, one, self._leaves(trace)) for one in (u, v))
        products = {name: left[name] @ right[name] for name in left.keys() & right.keys()}

        def pulled(names: Collection[str]) -> list[Tensor]:
            own = [product for name, product in products.items() if name in names]
            return self.tracer.pull(own, [torch.ones_like(product) for product in own])

        pulled(products.keys() - held.sizes.keys())
        expected, columns = pulled(held.sizes), held.select(few)
        del left, right, products
        terms = Gram(held, columns, "matrix", u.dtype, self._gram.backend).terms(held, columns)
        actual = self._through_terms([(terms, u[:, :, None, None] * v[few])], False)
        norms = [
            (one.norm(), (one - other).norm()) for one, other in zip(expected, actual, strict=True)
        ]
        sizes, errors = on_host([torch.stack(own) for own in zip(*norms, strict=True)])
        eps = torch.finfo(u.dtype).eps
        return bool(((errors <= eps**0.5 * sizes + 1e3 * eps * sizes.max()) | sizes.isnan()).all())

    def __call__(self, cotangent: Tensor) -> list[Tensor]:
        """Return the gradient by each of the tracer's sources."""
        return self.tracer.resumed(lambda: self._gradients(self._gram.by_samples(cotangent)))

    def _gradients(self, cotangent: Tensor) -> list[Tensor]:
        apart = self._reduction == "diagonal"
        pairs = zip(self._terms, cotangent.unbind(4) if apart else [cotangent], strict=False)
        totals = self._through_terms(list(pairs), self._symmetric)
        if self._by_rows:
            gram, traces, mirrored = self._gram, self.tracer.traces, mirror_image(cotangent)
            if self._symmetric:
                self._add_rows(traces[0], [cotangent, mirrored], gram.left, totals)
            else:
                self._add_rows(traces[0], [cotangent], gram.right, totals)
                self._add_rows(traces[1], [mirrored], gram.left, totals)
        return totals

    def _through_terms(
        self, pairs: Sequence[tuple[Terms, Tensor]], symmetric: bool
    ) -> list[Tensor]:
        totals: dict[Tensor, Tensor] = {}
        for terms, cotangent in pairs:
            add_pullback(terms, cotangent, symmetric, totals)
        return self.tracer.pull(list(totals), [g.to(factor.dtype) for factor, g in totals.items()])

    def _add_rows(
        self, trace: Trace, cotangents: Sequence[Tensor], other: Any, totals: list[Tensor]
    ) -> None:
        """Add the gradient of Σ <Jᵢ, Tᵢ> over this side's rows i, with T = K̄ J' held constant."""
        output = trace.run.output
        each = output.shape[1] * (sum(other.sizes.values()) + other.output.numel())
        step = max(int(min(_TANGENT_BYTES, chosen_budget() / 16)) // (8 * each), 1)
        for start in range(0, len(output), step):
            tile = summed([cotangent[start : start + step] for cotangent in cotangents])
            if self._reduction in ("trace", "diagonal"):
                diagonal = tile.reshape(len(tile), other.samples, -1)
                tile = diagonal.expand(-1, -1, other.outputs).diag_embed(0, 1, 3)
            rows = tile.flatten(2).flatten(0, 1)
            tangents = other.vjp(rows.T.contiguous(), self._gram.backend)
            for i in range(len(rows)):
                unit = output.new_zeros(output.shape)
                unit.view(-1)[start * output.shape[1] + i].fill_(1)
                row = self._vjp(trace, unit, tangents)
                along = [tangents[name][i].to(one.dtype) for name, one in row.items()]
                pulled = self.tracer.pull(list(row.values()), along)
                totals[:] = map(torch.add, totals, pulled)


def _only(jacobian: Any, names: Collection[str]) -> Held:
    """Return some parameters' columns, and let go of the others' factors."""
    kept: Held = jacobian.only(names)
    return dataclasses.replace(kept, parts={name: kept.parts[name] for name in kept.sizes})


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
        gradients = ctx.pullback(cotangent.detach())
        if not keeps_graph():
            del ctx.pullback
        if torch.is_grad_enabled():
            gradients = _Final.apply(gradients, cotangent, *sources)  # type: ignore[no-untyped-call]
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
