"""The one way from a model to its Jacobian."""

import copy
import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ntkit.arrays import as_dtype, working_dtype
from ntkit.backend.portable import Backend
from ntkit.errors import NTKError, NTKTypeError, NTKValueError, warn
from ntkit.extract.batch import Batch
from ntkit.extract.chain import backpropagate as chain
from ntkit.extract.chain.recognise import is_still, known_chain, recognise_chain
from ntkit.extract.chunking import Evaluate, in_chunks, too_large
from ntkit.extract.finite import require_finite_kernel
from ntkit.extract.footprint import WHOLE_SHARE, TooLarge, trial_for
from ntkit.extract.graph.capture import capture, capture_output
from ntkit.extract.graph.forward import ModelFailure, NeedsCopy, Runner, wrong_precision
from ntkit.extract.graph.walk import depends_on
from ntkit.extract.meter import OverBudget
from ntkit.extract.randomness import Draws
from ntkit.extract.sandbox import BORROWERS, Sandbox, require_initialised, shielded
from ntkit.extract.selection import Found, Params, Selection
from ntkit.extract.stand_ins import NeedsConversion, StandIns, Values
from ntkit.full_precision import ordinary_torch
from ntkit.jacobian.protocol import Held, Jacobian
from ntkit.memory import working_budget
from ntkit.torch_internals import require_essentials

T = TypeVar("T")


class Extractor:
    """Evaluates a model and extracts its factored Jacobian.

    `dtype` is the precision of the sums, and `factor_dtype` the one that the model is evaluated at.
    They and `outputs` are None for as long as only running the model can tell.
    """

    def __init__(
        self,
        model: Callable[..., Any],
        params: Params = None,
        dtype: torch.dtype | None = None,
        factor_dtype: torch.dtype | None = None,
        trace: bool = True,
        independent: bool = True,
    ) -> None:
        """Unless `trace`, the model is not called to see whether it is a plain chain. Unless
        `independent`, samples may interact, and so a batch is never split."""
        if not callable(model) or isinstance(model, type):
            what = f"the class {model.__name__} itself" if callable(model) else type(model).__name__
            raise NTKTypeError(f"ntk: model must be a module or a function, not {what}.")
        require_essentials()
        self.model, self.selection = model, Selection(model, params)
        self.independent = independent
        require_initialised(own := self.selection.own)
        self._chain = None
        if own and trace:
            assert isinstance(model, nn.Module)
            self._chain = recognise_chain(model)
        elif trace and not isinstance(model, nn.Module):
            self._chain = known_chain(model)

        self.dtype = working_dtype(own.values()) if dtype is None else as_dtype(dtype, "ntk")
        self.factor_dtype = self.dtype
        if factor_dtype is not None:
            self.factor_dtype = as_dtype(factor_dtype, "ntk", "factor_dtype")
        self._convert = any(p.dtype.to_real() != self.factor_dtype for p in own.values())
        self._values: Values = {}
        modules = model.modules() if isinstance(model, nn.Module) and not self._chain else ()
        self._as_copy = any(isinstance(module, BORROWERS) for module in modules)
        self.in_groups = False  # Whether the caller handles `ManyOutputs`, by `of_outputs`.
        self.own_gram = False  # Whether the caller only pairs a whole Jacobian with itself.
        self._group: slice | None = None
        self._stand_ins: Callable[..., StandIns] = StandIns
        self._draws = False  # Whether the model has been seen to draw from torch's generators.

    @property
    def is_chain(self) -> bool:
        return self._chain is not None

    @property
    def outputs(self) -> int | None:
        return None if self._chain is None else self._chain.layers[-1].fan_out

    def is_outdated(self) -> bool:
        """Return whether it evaluates a chain that the model no longer is."""
        return self._chain is not None and not is_still(self.model, self._chain)

    def tensors(self) -> list[tuple[str, Tensor]]:
        """List the model's dense parameters and buffers, as far as they are known."""
        named = self.selection.parameters() + self.selection.buffers()
        return [(name, tensor) for name, tensor in named if tensor.layout == torch.strided]

    def with_values(self, values: Values, dtype: torch.dtype) -> "Extractor":
        """Return an extractor for the same model with other values, evaluated in `dtype`."""
        twin = copy.copy(self)
        twin._values, twin.factor_dtype = values, dtype
        twin._convert |= any(
            own.dtype.to_real() != dtype for own, train in values.values() if train
        )
        return twin

    def with_stand_ins(self, make: Callable[..., StandIns]) -> "Extractor":
        """Return an extractor whose sandboxes use another kind of stand-ins."""
        twin = copy.copy(self)
        twin._stand_ins = make
        return twin

    def of_outputs(self, group: slice) -> "Extractor":
        """Return an extractor for a range of the model's outputs."""
        twin = copy.copy(self)
        twin._group, twin.in_groups = group, False
        return twin

    def batch(self, x: object, name: str) -> Batch:
        """Check x. Arrays are moved to the model's device, and tensors must be there already."""
        own = self.selection.own
        first = next(iter(own.values()), None)
        batch = Batch.of(x, name, None if first is None or first.is_meta else first.device)
        for parameter_name, parameter in own.items():
            if parameter.device != batch.device:
                raise NTKValueError(
                    f"ntk: {name} is on {batch.device} and '{parameter_name}' is on "
                    f"{parameter.device}. Move them to one device."
                )
        if batch.call is not None:  # A chain was recognised from a call with one tensor.
            self._chain = None
            for label, tensor in () if self.selection.is_attached else batch.labelled:
                if depends_on(tensor, lambda leaf: self.selection.includes(leaf, True)):
                    warn(
                        f"ntk: {label} is taken as data, so the parameters behind it are left out "
                        "of the kernel. To count them, pass indices and look it up inside the "
                        "model. To say that it is data, pass its detach()."
                    )
        if self._chain is not None and not own and not chain.suits_function(self._chain, batch):
            self._chain = None
        if self._chain is None:
            return batch
        if self._chain.encoding is None:
            return chain.as_rows(self._chain.layers, batch)
        with ordinary_torch(batch.device):
            if self._chain.encoding.numbers_held(batch.tensors[0]) is None:
                self._chain = None
        return batch

    def jacobian(
        self, batch: Batch, backend: Backend, lasting: bool = False, chunk: int | None = None
    ) -> Jacobian:
        """Evaluate the model: whole if the memory budget allows, and otherwise in chunks.

        Factors that are `lasting` share no memory with activations that the user may hold, and
        change later. A `chunk` size asks for chunks of at most that many samples.
        """
        evaluate, jacobian, per_sample = partial(self._evaluate, backend), None, 1
        try:
            if chunk is None:
                if (size := self._measured_per_sample(batch, evaluate)) and size * len(batch) > (
                    WHOLE_SHARE * working_budget(batch.device)
                ):
                    raise OverBudget(size * 2 // 3)  # Part of it is freed before the next chunk.
                contracts = self.own_gram and self.dtype == self.factor_dtype
                jacobian = evaluate(batch, WHOLE_SHARE, False, lasting, contracts)
        except OverBudget as over:
            per_sample = over.per_sample  # Leaving this block frees what was computed so far.
        if jacobian is None and not self.independent:
            needed = per_sample * len(batch) / WHOLE_SHARE
            raise too_large(needed, "samples that interact, and so cannot be split,", batch.device)
        # An encoding's constants may change later, which only the graph route's checks would see.
        sandboxed = self.sandboxed if self._chain is None or self._chain.encoding else None
        found = jacobian or in_chunks(evaluate, batch, per_sample, chunk, self.selection, sandboxed)
        if not found.parameters:
            raise self.selection.nothing_to_train()
        return found

    def jacobian_of(self, output: Tensor, backend: Backend) -> Held:
        """Read the Jacobian of an output, (samples, outputs), that still has its graph."""
        try:
            with ordinary_torch(output.device):
                read = partial(capture_output, output, self.selection, backend)
                jacobian = self._checked(*shielded(read))
        except OverBudget as over:
            raise too_large(over.per_sample * len(output), "these samples", output.device) from None
        if not jacobian.parameters:
            raise self.selection.nothing_to_train()
        return jacobian

    def _measured_per_sample(self, batch: Batch, evaluate: Evaluate) -> int:
        """Return the most bytes that a sample takes in an evaluation of a few, or 0 if unknown."""
        if self._chain is not None or not len(batch):
            return 0
        sizes, nbytes = (t.numel() for _, t in self.tensors()), sum(t.nbytes for t in batch.tensors)
        if (footprint := trial_for(len(batch), nbytes, sizes, batch.device)) is None:
            return 0
        few = footprint.samples

        def measure() -> None:
            with footprint:
                evaluate(batch.slice(slice(few)), math.inf, True)

        with suppress(NTKError, TooLarge):  # It may need the whole batch. A real fault comes again.
            shielded(measure)
        return footprint.peak // few

    def _evaluate(
        self,
        backend: Backend,
        batch: Batch,
        share: float,
        probed: bool,
        lasting: bool = False,
        contracts: bool = False,
    ) -> Held:
        if self._chain is not None:
            dtype = self.factor_dtype or self._chain.dtype
            assert dtype is not None
            with ordinary_torch(batch.device):
                how = dtype, share, self.selection, self._values, backend
                return self._checked(*chain.backpropagate(self._chain, batch, *how))
        what = batch, self.selection, share, probed, self.independent, self.in_groups, backend
        found, output = self.sandboxed(lambda runner: capture(runner, *what, contracts), batch)
        if lasting:
            with ordinary_torch(batch.device):
                found = [
                    f._replace(parts=tuple(p.with_own_features() for p in f.parts)) for f in found
                ]
        return self._checked(found, output)

    def sandboxed(self, work: Callable[[Runner], T], batch: Batch) -> T:
        """Call `work` with a runner of the model, on stand-ins of the right precision."""
        try:
            return self._in_sandbox(work, batch, self.factor_dtype, self._convert)
        except NeedsConversion:
            self._convert = True
        except NeedsCopy:
            self._as_copy = True
        except ModelFailure as failure:
            if self._convert and self.factor_dtype and self._runs_unconverted(batch):
                cause = "it fixes the dtype of some tensor"
                raise wrong_precision(self.factor_dtype, cause) from failure.__cause__
            raise failure.error from failure.__cause__
        return self.sandboxed(work, batch)

    def resumed(self, stand_ins: StandIns, work: Callable[[], T], device: torch.device) -> T:
        """Call `work` in a sandbox with an earlier one's stand-ins, for its backward passes."""
        sandbox = Sandbox(self.model, self.selection, stand_ins, Draws(device, False), False)
        return sandbox.run(work, device)

    def _runs_unconverted(self, batch: Batch) -> bool:
        try:
            self._in_sandbox(lambda runner: runner.first(batch), batch, None, False)
        except (ModelFailure, NeedsConversion, NeedsCopy, NTKError):
            return False
        return True

    def _in_sandbox(
        self, work: Callable[[Runner], T], batch: Batch, dtype: torch.dtype | None, convert: bool
    ) -> T:
        stand_ins = self._stand_ins(self.selection, dtype, convert, self._values)
        draws = Draws(batch.device, self._draws)
        sandbox = Sandbox(self.model, self.selection, stand_ins, draws, self._as_copy)
        runner = Runner(sandbox, self.selection, dtype, self._group)
        is_module = isinstance(self.model, nn.Module)
        runner.needs_stand_ins = is_module and not self._as_copy and (convert or bool(self._values))
        result = sandbox.run(partial(work, runner), batch.device)
        self._draws = sandbox.draws.were_seen
        return result

    def _checked(self, found: list[Found], output: Tensor) -> Held:
        jacobian = self.selection.label(found, output)
        if found:
            self.dtype = self.dtype or output.dtype
            require_finite_kernel(jacobian, self.selection.parameters(), self.dtype)
        return jacobian
