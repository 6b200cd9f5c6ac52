"""The one way from a model and its inputs to a `Gram`."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ntkit.arrays import require_finite
from ntkit.backend.choice import choose_backend
from ntkit.errors import NTKError, NTKTypeError, NTKValueError, require_choice
from ntkit.extract.extractor import Extractor
from ntkit.extract.meter import ManyOutputs
from ntkit.extract.selection import Params
from ntkit.kernel.destination import destination, require_room
from ntkit.kernel.gram import REDUCTIONS, Gram, dense_shape
from ntkit.memory import return_freed_memory
from ntkit.progress import ProgressOption, reporting, share_of

# Entries. A larger kernel is not summed over groups of outputs, as that takes a second one.
_SMALL_KERNEL = 2**22


class Request:
    """Holds checked arguments. The model has not been evaluated yet, so a caller can still refuse.

    `inputs` has the rows' input, and then the columns' unless the kernel is symmetric, each under
    the name that messages use. The other arguments are those of `ntk`.
    """

    def __init__(
        self,
        model: Callable[..., Any],
        inputs: Mapping[str, object],
        outputs: str = "matrix",
        params: Params = None,
        dtype: torch.dtype | None = None,
        factor_dtype: torch.dtype | None = None,
        backend: str = "auto",
        independent: bool = True,
        differentiable: bool = False,
    ) -> None:
        require_choice("ntk", "outputs", outputs, REDUCTIONS)
        if not isinstance(independent, bool | np.bool_):
            raise NTKTypeError(f"ntk: independent must be True or False, not {independent!r}.")
        if len(inputs) > 1 and not independent:
            raise NTKValueError(
                "ntk: independent=False gives the kernel of one batch, and so takes no x2. Join "
                "the two by torch.cat, and take a block of the result."
            )
        self._reduction, self._inputs = outputs, inputs
        self.extractor = Extractor(model, params, dtype, factor_dtype, independent=independent)
        self.extractor.selection.is_attached = differentiable
        try:
            self.batches = [self.extractor.batch(x, name) for name, x in inputs.items()]
        except (NTKTypeError, NTKValueError) as error:
            raise self._explained(error) from error.__cause__
        first, last = self.batches[0], self.batches[-1]
        shapes = [[tensor.shape[1:] for tensor in batch.tensors] for batch in (first, last)]
        if first.axis != last.axis and shapes[0] == shapes[1]:  # One of them has a single sample.
            self.batches = [batch.along_first_axis() for batch in self.batches]
        if first.device != last.device:
            raise NTKValueError(
                f"ntk: {first.name} is on {first.device} and {last.name} is on {last.device}. Move "
                "them to one device."
            )
        self.device, self._backend = first.device, choose_backend(backend, first.device)

    def require_room(self) -> None:
        """Refuse a dense kernel that cannot fit, taking the least for what is not known yet."""
        sides = [(len(batch), self.extractor.outputs or 1) for batch in self.batches]
        shape = dense_shape(self._reduction, sides[0], sides[-1])
        require_room(shape, self.extractor.dtype or torch.float32, self.device)

    def detached(self) -> "Request":
        """Return the same request, on inputs that do not require grad."""
        twin = copy.copy(self)
        twin.batches = [batch.mapped(Tensor.detach) for batch in self.batches]
        return twin

    def gram(self, lasting: bool = False, chunk: int | None = None) -> Gram:
        """Evaluate the model. The arguments are those of `Extractor.jacobian`. A `lasting` Gram
        keeps its own copy of the inputs."""
        if lasting:
            self.batches = [batch.copied(batch.requires_grad) for batch in self.batches]
        return self._gram_by(self.extractor, lasting, chunk)

    def dense(self, out: object, progress: ProgressOption) -> Tensor:
        """Compute every entry. A kernel that is wanted for each output alone need not have all the
        outputs' backprops at once, which can be as many as the square of the outputs."""
        entries = len(self.batches[0]) * len(self.batches[-1])
        is_small = out is None and entries <= _SMALL_KERNEL
        self.extractor.in_groups = is_small and self._reduction in ("trace", "diagonal")
        self.extractor.own_gram = len(self.batches) == 1
        try:
            return self.gram().dense(out, progress)
        except ManyOutputs as many:
            outputs, step = many.outputs, many.at_a_time(max(map(len, self.batches)))
        shape = dense_shape(self._reduction, *((len(self.batches[i]), outputs) for i in (0, -1)))
        total, starts = None, range(0, outputs, step)
        with reporting(progress) as report:
            for done, group in enumerate(slice(start, start + step) for start in starts):
                gram = self._gram_by(self.extractor.of_outputs(group))
                if total is None:
                    total = destination(None, shape, gram.dtype, self.device).zero_()
                own = total if self._reduction == "trace" else total[:, :, group]
                own += gram.dense(None, share_of(report, done, len(starts)) or False)
                del gram
                return_freed_memory()
        assert total is not None
        require_finite(total, "ntk", "the kernel overflows: it")
        return total

    def _gram_by(
        self, extractor: Extractor, lasting: bool = False, chunk: int | None = None
    ) -> Gram:
        try:
            sides = [extractor.jacobian(x, self._backend, lasting, chunk) for x in self.batches]
        except (NTKTypeError, NTKValueError) as error:
            raise self._explained(error) from error.__cause__
        assert extractor.dtype is not None
        return Gram(sides[0], sides[-1], self._reduction, extractor.dtype, self._backend)

    def _explained(self, error: NTKError) -> NTKError:
        """Add the likely cause, if a list of arrays was meant as several inputs and not as rows."""
        for name, x in self._inputs.items():
            if isinstance(x, list | tuple) and any(getattr(item, "ndim", 0) for item in x):
                told = str(error).partition(": setting an array element")[0].rstrip(".")
                return type(error)(
                    f"{told}. A {type(x).__name__} is taken as one row for each item. To give the "
                    f"model several inputs, pass ntkit.Inputs(*{name})."
                )
        return error


def gram_of_output(model: nn.Module, output: Tensor) -> Gram:
    """Return the Gram of an output, (samples, outputs), that the user has computed already."""
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    backend = choose_backend("auto", output.device)
    jacobian = Extractor(model, trainable, trace=False).jacobian_of(output, backend)
    return Gram(jacobian, jacobian, "matrix", jacobian.dtype, backend)
