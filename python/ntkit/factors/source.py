"""The one way in: a model and the options that say how to evaluate it."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ntkit.arrays import as_dtype, as_tensor, working_dtype
from ntkit.errors import NTKError, NTKTypeError, NTKValueError
from ntkit.factors import sweep
from ntkit.factors.capture.route import Found, capture, capture_output
from ntkit.factors.chain import recognise_chain
from ntkit.factors.chunks import Evaluate, in_chunks, too_large
from ntkit.factors.finite import require_finite_kernel
from ntkit.factors.inputs import copy_input, part_of, require_finite_input, without_leading_one
from ntkit.factors.isolation import MODEL_LOCK, ordinary_torch
from ntkit.factors.jacobian import Factors
from ntkit.factors.meter import Meter, OverBudget
from ntkit.factors.parameters import Params, Selection
from ntkit.full_precision import plain_operations
from ntkit.memory import chosen_budget, working_budget

_WHOLE_SHARE = 0.75  # Of the memory budget, which also has to hold temporaries.
# A first try on a few samples is worth its time only if a usual model's factors would be large.
_FEW, _USUAL_BYTES = 128, 2**15


class Source:
    """Attributes are None where only evaluating the model can tell."""

    def __init__(
        self,
        model: Callable[..., Any],
        params: Params,
        dtype: torch.dtype | None,
        factor_dtype: torch.dtype | None,
        trace: bool = True,
    ) -> None:
        """Unless `trace`, the model is not called to see whether it is a plain chain."""
        if not callable(model) or isinstance(model, type):
            raise NTKTypeError(
                f"ntk: model must be a module or a function, not {_describe(model)}."
            )
        self._model = model
        self._chain = None
        with MODEL_LOCK:  # Another thread may have swapped the model's tensors.
            self._selection = Selection(model, params)
            own = self._selection.own
            if lazy := [name for name, tensor in own.items() if nn.parameter.is_lazy(tensor)]:
                raise NTKValueError(f"ntk: '{lazy[0]}' is not initialised. Call the model first.")
            if own and trace:
                assert isinstance(model, nn.Module)
                with ordinary_torch(next(iter(own.values())).device):
                    self._chain = recognise_chain(model, set(map(id, own.values())))

        # The precision of the sums, and the one that the model is evaluated at.
        self.dtype = working_dtype(own.values()) if dtype is None else as_dtype(dtype, "ntk")
        self._factor_dtype = self.dtype
        if factor_dtype is not None:
            self._factor_dtype = as_dtype(factor_dtype, "ntk", "factor_dtype")
        self._convert = any(p.dtype.to_real() != self._factor_dtype for p in own.values())
        self.outputs = None if self._chain is None else self._chain[-1].fan_out

    @property
    def is_module(self) -> bool:
        return isinstance(self._model, nn.Module)

    def tensors(self) -> dict[str, Tensor]:
        """The dense ones that are known: the module's, those in `params`, and those met so far."""
        buffers = self._model.named_buffers() if isinstance(self._model, nn.Module) else ()
        named = (*self._selection.named(), *buffers)
        return {name: tensor for name, tensor in named if tensor.layout == torch.strided}

    def at(self, dtype: torch.dtype) -> "Source":
        """The same, evaluated at another precision."""
        twin = copy.copy(self)
        if dtype != self._factor_dtype:
            twin._factor_dtype, twin._convert = dtype, self.is_module
        return twin

    def place(self, x: object, name: str) -> Tensor:
        """x as a tensor on the model's device. Arrays are moved there; tensors must be there."""
        tensor = as_tensor(x, "ntk", name)
        if tensor.ndim == 0:
            raise NTKValueError(f"ntk: {name} is a single number, and needs one row per sample.")
        own = self._selection.own
        if own and not isinstance(x, Tensor) and not (first := next(iter(own.values()))).is_meta:
            tensor = tensor.to(first.device)
        for parameter_name, parameter in own.items():
            if parameter.device != tensor.device:
                raise NTKValueError(
                    f"ntk: {name} is on {tensor.device} and '{parameter_name}' is on "
                    f"{parameter.device}. Move them to one device."
                )
        if self._chain is not None:
            return sweep.as_rows(self._chain, tensor, name)
        return tensor

    def factors(
        self, x: Tensor, name: str, arithmetic: sweep.Arithmetic, lasting: bool = False
    ) -> Factors:
        """Evaluate the model on an x that `place` returned: whole if the memory budget allows, else
        in chunks. Factors that are `lasting` share no memory with activations that the user may
        hold, and change later."""
        evaluate = partial(self._evaluate, name=name, arithmetic=arithmetic)
        try:
            self._try_a_few(x, evaluate)
            factors = evaluate(x, _WHOLE_SHARE, False, lasting=lasting)
        except OverBudget as over:
            per_sample = over.per_sample  # Leaving this block frees what was computed so far.
        else:
            per_sample = 0
        if per_sample:
            factors = in_chunks(
                evaluate, x, name, per_sample, self._selection, self._chain is not None
            )
        if not factors.parameters:
            raise self._selection.nothing_to_train()
        return factors

    def _try_a_few(self, x: Tensor, evaluate: Evaluate) -> None:
        """Only running a model shows what it needs, and a whole batch may be too much."""
        samples = len(without_leading_one(x))
        small = samples * _USUAL_BYTES <= min(chosen_budget(), 2**30)
        if self._chain is not None or samples < 4 * _FEW or small:
            return
        try:
            evaluate(part_of(x, slice(_FEW)), 0.0, True)
        except OverBudget as over:
            if over.per_sample * samples > _WHOLE_SHARE * working_budget(x.device):
                raise
        except NTKError:
            pass  # It may need the whole batch. A real fault comes again.

    def _evaluate(
        self,
        x: Tensor,
        share: float,
        probed: bool,
        name: str,
        arithmetic: sweep.Arithmetic,
        lasting: bool = False,
    ) -> Factors:
        selection, dtype = self._selection, self._factor_dtype
        with MODEL_LOCK, ordinary_torch(x.device):
            if self._chain is None:
                with plain_operations(x.device):
                    found, output = capture(
                        self._model, x, name, selection, dtype, self._convert, share, probed
                    )
                if lasting:
                    found = [(p, gradient.with_own_features()) for p, gradient in found]
            else:
                assert dtype is not None
                Meter(len(x), dtype, x.device, share).reserve(sweep.numbers_per_sample(self._chain))
                require_finite_input(x, name)
                x = copy_input(x, dtype, name)
                found, output = sweep.sweep(self._chain, x, selection, arithmetic)
            return self._label(found, output)

    def of_output(self, output: Tensor) -> Factors:
        """The factors of an output, (samples, outputs), that still has its graph."""
        try:
            with MODEL_LOCK, ordinary_torch(output.device), plain_operations(output.device):
                factors = self._label(*capture_output(output, self._selection))
        except OverBudget as over:
            raise too_large(over.per_sample * len(output), "these samples", output.device) from None
        if not factors.parameters:
            raise self._selection.nothing_to_train()
        return factors

    def _label(self, found: Found, output: Tensor) -> Factors:
        parameters = self._selection.label(found)
        factors = Factors(output, parameters, self._selection.coverage(parameters))
        if parameters:
            self.dtype = self.dtype or working_dtype(entry.parameter for entry in parameters)
            assert self.dtype is not None
            require_finite_kernel(factors, self._selection.named(), self.dtype)
        return factors


def _describe(model: object) -> str:
    return f"the class {model.__name__} itself" if isinstance(model, type) else type(model).__name__
