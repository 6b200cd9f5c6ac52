"""Runs a model on private leaves, and finds which of the user's tensors each one stands for."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.nn.attention import SDPBackend, sdpa_kernel

from ntkit.arrays import real_entries
from ntkit.errors import NTKError, NTKValueError
from ntkit.extract.attached.leaves import Leaves, Seen, is_custom
from ntkit.extract.attached.plain_forms import UNSOUND_NODES
from ntkit.extract.batch import Batch
from ntkit.extract.extractor import Extractor
from ntkit.extract.graph.forward import ModelFailure, Run, Runner, backward_failure
from ntkit.extract.graph.walk import leaves_behind, operands_first
from ntkit.extract.stand_ins import is_stand_in
from ntkit.jacobian.parts import summed
from ntkit.memory import ran_out_of_memory
from ntkit.torch_internals import gradient_hooks, is_transformed

T = TypeVar("T")


def refusal(cause: str) -> NTKValueError:
    return NTKValueError(f"ntk: differentiable=True cannot give the whole gradient. {cause}")


def failure(error: Exception, what: str) -> NTKError:
    """Word an error from a backward pass that builds a graph, or from one through that graph."""
    if ran_out_of_memory(error):
        return backward_failure(error)
    return refusal(f"{what} ({' '.join(str(error).split())}).")


class Trace(NamedTuple):
    """Holds one run of the model, with its graph."""

    run: Run
    sources: dict[Tensor, Tensor]  # The user's tensor behind each leaf that the output depends on.
    named: dict[str, list[Tensor]]  # Each parameter's leaves: its stand-in, and maybe itself.
    affected: dict[Any, None]  # The nodes that lead to a parameter, each after its operands.
    user_code: list[Any]  # The custom Functions whose backward is to be differentiated.
    borrowed: set[Tensor]  # Leaves that are reached through the user's own graph.
    is_hooked: bool  # The model may have put a hook on a gradient.
    transformed: list[str]  # The custom Functions of a model that uses forward mode or torch.func.

    def vjp(self, cotangent: Tensor, names: Collection[str]) -> dict[str, Tensor]:
        """Return Jᵀv by autograd, flat and with its graph, for those of `names` that it reaches."""
        wanted = [(name, leaf) for name, own in self.named.items() if name in names for leaf in own]
        if not wanted:
            return {}
        leaves = [leaf for _, leaf in wanted]
        pulled = torch.autograd.grad(
            self.run.output, leaves, cotangent, create_graph=True, allow_unused=True
        )
        found: dict[str, list[Tensor]] = {}
        for (name, _), gradient in zip(wanted, pulled, strict=True):
            if gradient is not None:
                found.setdefault(name, []).append(real_entries(gradient))
        return {name: summed(own) for name, own in found.items()}


class Tracer:
    """Traces a model on each of `batches`, and differentiates within the graphs that it made.
    `parameters` has the id of each that the kernel counts."""

    def __init__(
        self, extractor: Extractor, batches: Sequence[Batch], parameters: Collection[int]
    ) -> None:
        self.extractor, self.batches, self.parameters = extractor, batches, parameters
        self.is_last_pull = False  # If set, the next `pull` frees the graph as it goes.
        twin = extractor.with_stand_ins(partial(Leaves, parameters=parameters))
        self.traces = twin.sandboxed(self._trace_all, batches[0])
        self.sources = {leaf: to for trace in self.traces for leaf, to in trace.sources.items()}

    def _trace_all(self, runner: Runner) -> list[Trace]:
        assert isinstance(runner.sandbox.stand_ins, Leaves)
        self.leaves = runner.sandbox.stand_ins
        with sdpa_kernel(SDPBackend.MATH):  # The fused kernels have no second derivative.
            return [self._trace(runner, batch) for batch in self.batches]

    def resumed(self, work: Callable[[], T]) -> T:
        """Call `work`, which runs backward passes. A checkpoint may call the model in them."""
        try:
            with sdpa_kernel(SDPBackend.MATH):
                return self.extractor.resumed(self.leaves, work, self.batches[0].device)
        except NTKError:
            raise
        except (RuntimeError, MemoryError) as error:
            raise failure(error, "Autograd cannot differentiate the model twice") from error

    def pull(
        self, values: Sequence[Tensor], cotangents: Sequence[Tensor], leaves: Sequence[Tensor] = ()
    ) -> list[Tensor]:
        """Return the vjp of values that hold first derivatives, by default for all `sources`."""
        leaves, keep = leaves or list(self.sources), not self.is_last_pull
        live = [(v, c) for v, c in zip(values, cotangents, strict=True) if v.requires_grad]
        if not live:
            return [torch.zeros_like(leaf) for leaf in leaves]
        self.leaves.hooks_are_on = False
        try:
            outputs, given = zip(*live, strict=True)
            pulled = torch.autograd.grad(outputs, leaves, given, keep, allow_unused=True)
        finally:
            self.leaves.hooks_are_on = True
        pairs = zip(leaves, pulled, strict=True)
        return [torch.zeros_like(leaf) if one is None else one.to_dense() for leaf, one in pairs]

    def _trace(self, runner: Runner, batch: Batch) -> Trace:
        try:
            (run, settled, _), x = runner.first(batch), runner.given
        except ModelFailure:  # It may write to its input, which must then be no leaf.
            x = runner.first(batch.mapped(Tensor.detach))[1].copied(True)
            run = _run_again(runner, x.mapped(Tensor.clone), copy=False)
        else:
            assert x is not None
            if [t.dtype for t in x.tensors] != [t.dtype for t in settled.tensors]:
                # The last call was in a wider dtype, and failed.
                run, x = _run_again(runner, settled, copy=True), runner.given
        assert x is not None
        inputs = zip(x.tensors, batch.labelled, strict=True)
        live = {leaf: labelled for leaf, labelled in inputs if labelled[1].requires_grad}
        return self._read(run, live)

    def _read(self, run: Run, inputs: dict[Tensor, tuple[str, Tensor]]) -> Trace:
        """Walk the graph. `inputs` has the name and the source of each input that requires grad."""
        leaves, seen, self.leaves.seen = self.leaves, self.leaves.seen, Seen()
        transformed = sorted(seen.functions) if seen.transforms else []
        trace, copies = Trace(run, {}, {}, {}, [], set(), leaves.hooked, transformed), []
        roots = [get_gradient_edge(run.output).node] if run.output.requires_grad else []
        steps = dict(step for root in roots for step in operands_first(root))
        # A derivative through a Function need not lead to its node, nor to all of its operands.
        others = [*seen.nodes, *(get_gradient_edge(t).node for t in seen.operands if transformed)]
        aside = dict(step for root in others for step in operands_first(root))
        for node, operands in (steps | aside).items():
            if (leaf := getattr(node, "variable", None)) is not None and not operands:
                if leaf in inputs:
                    trace.sources[leaf] = inputs[leaf][1]
                elif leaves.is_own(leaf):
                    copies.append(leaf)
                else:
                    trace.sources[leaf] = leaves.original(leaf)
                if node in steps and run.selected(leaf):
                    name = self.extractor.selection.name(leaves.original(leaf))
                    trace.named.setdefault(name, []).append(leaf)
                    trace.affected[node] = None
                continue
            _require_sound(node.name())
            below = [operand for operand, _ in operands if operand is not None]
            if node in steps and any(operand in trace.affected for operand in below):
                trace.affected[node] = None
            if is_custom(node) and (node in trace.affected or seen.differentiates):
                trace.user_code.append(node)
            if leaves.is_older(node):
                trace.borrowed.update(one.variable for one in below if hasattr(one, "variable"))
            elif any(leaves.is_older(one) and one not in trace.affected for one in below):
                raise refusal(
                    f"{node.name()} is handed a computed tensor from outside the model, where "
                    "ntkit cannot see it. Hand it a clone() of that, made inside the model."
                )
        for leaf, source in trace.sources.items():
            if leaf not in inputs:
                _require_reachable(leaf, source, steps)
        for leaf, (name, _) in inputs.items():
            if leaf not in trace.sources or _is_among(leaf, copies):
                raise refusal(
                    f"{name} requires grad, but the model detaches it or does not use its values. "
                    f"Replace detach() by clone() in the model, or pass {name}.detach()."
                )
        for value in seen.detached:
            if _is_among(value, copies) and any(
                leaf in inputs or not leaves.is_own(leaf) for leaf in leaves_behind(value)
            ):
                raise refusal(
                    f"The model detaches a value of shape {tuple(value.shape)} that requires grad, "
                    "and goes on with a new leaf in its place, as SIREN does with its input. "
                    "Replace detach() by clone() in the model."
                )
        return trace


def _run_again(runner: Runner, x: Batch, copy: bool) -> Run:
    runner.sandbox.rewind()
    output = runner.output(x, copy=copy)
    return runner.read(output, x.one_row_each(output)[1])


def _is_among(value: Tensor, copies: Sequence[Tensor]) -> bool:
    """Return whether any of `copies` has the value's entries, in whatever shape and dtype."""
    return not is_transformed(value) and any(
        one.numel() == value.numel() > 0
        and one.layout == value.layout == torch.strided
        and one.is_complex() == value.is_complex()
        and torch.equal(one.detach().flatten(), value.detach().flatten().to(one))
        for one in copies
    )


def _require_reachable(leaf: Tensor, source: Tensor, nodes: Collection[Any]) -> None:
    """Raise unless a source would get its whole gradient, once. `nodes` are those of the run."""
    if leaf is source and gradient_hooks(leaf):
        raise refusal(
            "A tensor with a gradient hook is used where no copy can go, so the hook would run "
            "twice. Remove the hook, or use a clone() of the tensor, made inside the model."
        )
    if any(map(is_stand_in, leaves_behind(source))):
        raise refusal(
            "The model uses a value that it has cached in an earlier run, on ntkit's copies of its "
            "tensors. Empty the cache, and fill it by calling the model yourself."
        )
    if source.grad_fn in nodes:
        raise refusal(
            f"A computed tensor of shape {tuple(source.shape)} is used both by the model and in a "
            "value that was computed from the parameters beforehand. Compute that in the model."
        )


def _require_sound(node: str) -> None:
    if node == "torch::autograd::Error":
        raise refusal("The model itself differentiates a Function that is once_differentiable.")
    if any(unsound in node for unsound in UNSOUND_NODES):
        raise refusal(
            f"Torch's higher derivatives of {node} are partial. ntkit replaces the usual "
            "normalisations, but not one in TorchScript or one that is called by another name."
        )
