"""The one way in: a model and the options that say how to evaluate it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ntkit.arrays import as_dtype, as_tensor, dtype_name, working_dtype
from ntkit.errors import NTKTypeError, NTKValueError
from ntkit.factors import sweep
from ntkit.factors.capture.route import capture
from ntkit.factors.finite import require_finite_kernel
from ntkit.factors.inputs import copy_input
from ntkit.factors.isolation import MODEL_LOCK, ordinary_torch
from ntkit.factors.jacobian import Factors
from ntkit.factors.parameters import Params, Selection
from ntkit.memory import require_memory


class Source:
    """Attributes are None where only evaluating the model can tell."""

    def __init__(
        self,
        model: Callable[..., Any],
        params: Params,
        dtype: torch.dtype | None,
        factor_dtype: torch.dtype | None,
    ) -> None:
        if not callable(model) or isinstance(model, type):
            raise NTKTypeError(f"ntk: model must be a module or a function, not {_describe(model)}.")
        self._model = model
        with MODEL_LOCK:  # Another thread may have swapped the model's tensors.
            self._selection = Selection(model, params)
            self._closed_form = model if sweep.has_closed_form(model) else None
        own = self._selection.own
        if lazy := [name for name, tensor in own.items() if nn.parameter.is_lazy(tensor)]:
            raise NTKValueError(f"ntk: '{lazy[0]}' is not initialised. Call the model once first.")

        # The precision of the sums, and the one that the model is evaluated at.
        self.dtype = working_dtype(own.values()) if dtype is None else as_dtype(dtype, "ntk")
        self._factor_dtype = self.dtype
        if factor_dtype is not None:
            self._factor_dtype = as_dtype(factor_dtype, "ntk", "factor_dtype")
        self.outputs = None if self._closed_form is None else sweep.sweep_size(self._closed_form)[0]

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
        if self._closed_form is not None:
            return sweep.as_rows(self._closed_form, tensor, name)
        return tensor

    def factors(self, x: Tensor, name: str, arithmetic: sweep.Arithmetic) -> Factors:
        """Evaluate the model on an x that `place` returned."""
        selection = self._selection
        with MODEL_LOCK, ordinary_torch(x.device):
            if self._closed_form is None:
                found, output = capture(self._model, x, name, selection, self._factor_dtype)
            else:
                assert self._factor_dtype is not None
                require_memory(
                    len(x) * sweep.sweep_size(self._closed_form)[1] * self._factor_dtype.itemsize,
                    x.device,
                    f"ntk: computing the {dtype_name(self._factor_dtype)} factors of {len(x):,} "
                    "samples",
                    "Use fewer samples.",
                )
                x = copy_input(x, self._factor_dtype, name)
                found, output = sweep.sweep(self._closed_form, x, selection, arithmetic)

            parameters = selection.label(found)
            samples, outputs = output.shape
            coverage = selection.coverage(parameters)
            factors = Factors(samples, outputs, output.dtype, x.device, parameters, coverage)
            if self.dtype is None:
                self.dtype = working_dtype(entry.parameter for entry in parameters)
            assert self.dtype is not None
            require_finite_kernel(factors, output, selection.named(), self.dtype)
        return factors


def _describe(model: object) -> str:
    return f"the class {model.__name__} itself" if isinstance(model, type) else type(model).__name__
