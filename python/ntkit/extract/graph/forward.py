"""Runs a user's model at the right precision, with errors that name their cause."""

import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ntkit.arrays import dtype_name, working_dtype
from ntkit.errors import NTKError, NTKMemoryError, NTKTypeError, NTKValueError, plural
from ntkit.extract.batch import Batch
from ntkit.extract.graph.dataflow import Dataflow
from ntkit.extract.graph.walk import Graph, depends_on, read_graph
from ntkit.extract.sandbox import Sandbox
from ntkit.extract.selection import Selection
from ntkit.memory import keep_to_budget, ran_out_of_memory
from ntkit.torch_internals import trees


class Run(NamedTuple):
    """Holds the result of one call of the model."""

    output: Tensor  # (samples, outputs), attached to the graph.
    graph: Graph
    selected: Callable[[Tensor], bool]  # Whether a leaf counts as a parameter.
    dataflow: Dataflow | None = None  # If the call was followed.

    @staticmethod
    def of(output: Tensor, rows: Tensor, selected: Callable[[Tensor], bool]) -> "Run":
        """Read the graph of an output, of which `rows` is a view."""
        try:
            return Run(rows, read_graph(output, len(rows), selected), selected)
        except RuntimeError as error:
            raise backward_failure(error) from error


class ModelFailure(Exception):
    """The model's own code raised, after so many torch functions. Users get `error`."""

    def __init__(self, error: NTKError, steps: int) -> None:
        self.error, self.steps = error, steps


class NeedsCopy(Exception):
    """A module has handed its own parameter to a custom Function, where no mode can replace it."""


class Runner:
    """Calls the model in a sandbox. `dtype` is the precision, if one is asked for. `outputs` can
    keep a range of the model's outputs, and leave out the rest."""

    def __init__(
        self,
        sandbox: Sandbox,
        selection: Selection,
        dtype: torch.dtype | None,
        outputs: slice | None = None,
    ) -> None:
        self.sandbox, self.dtype, self._selection, self._outputs = (
            sandbox,
            dtype,
            selection,
            outputs,
        )
        self.rewinds = False  # Whether each call starts from the model's first state.
        self.needs_stand_ins = False  # Whether to raise `NeedsCopy`.
        self.given: Batch | None = None  # What the last call got.
        self._requires_grad = False  # Whether the input does, as a PDE residual may need.

    def first(self, batch: Batch) -> tuple[Run, Batch, torch.dtype]:
        """Find an input that the model takes. Return its run, that input, and the precision.

        Only running a model shows which dtype it takes and whether it differentiates by its input,
        so each is tried. If all fail, the error is that of the attempt that got furthest.
        """
        batch.require_finite()
        self._requires_grad = batch.requires_grad
        failures: list[tuple[ModelFailure, torch.dtype]] = []
        found = None
        try:
            for cast, given in batch.casts(wide=self.dtype == torch.float64):
                if (tried := self._try(cast, given, failures)) is not None:
                    own = self.dtype or working_dtype(tried[0].graph.reached.values()) or given
                    found = *tried, own if own == torch.float64 else torch.float32
                    if (given, own) != (torch.float32, torch.float64):  # Else x is too narrow.
                        break
            if found is None:
                own_dtype = self.dtype or working_dtype(t for _, t in self._selection.parameters())
                raise max(failures, key=lambda one: (one[0].steps, one[1] == own_dtype))[0]
            return found
        finally:
            failures.clear()  # Their tracebacks hold graphs, and this frame.

    def _try(
        self, batch: Batch, given: torch.dtype, failures: list[tuple[ModelFailure, torch.dtype]]
    ) -> tuple[Run, Batch] | None:
        before = self._requires_grad
        for wanted in (True,) if before else (False, True)[: 1 + given.is_floating_point]:
            self.sandbox.rewind()
            try:
                self._requires_grad = wanted
                return self._run(batch)
            except ModelFailure as failure:
                failures.append((failure, given))
        self._requires_grad = before
        return None

    def _run(self, batch: Batch) -> tuple[Run, Batch]:
        dataflow = Dataflow(self.sandbox.stand_ins)
        output, *others = self._call(batch, dataflow=dataflow)
        if output.device != batch.device:
            raise NTKValueError(
                f"ntk: {batch.name} is on {batch.device} and the model's output is on "
                f"{output.device}. Move the model and its input to one device."
            )
        settled, rows = self._as_rows(batch, output)
        run = self.read(output, rows)._replace(dataflow=dataflow)
        # A graph that reaches the user's own parameter was built, and maybe hooked, out of sight.
        original = self.sandbox.stand_ins.original
        unseen = any(original(t) is t for t in run.graph.reached.values())
        run.graph.has_user_code |= self.sandbox.stand_ins.hooked or unseen
        if self.needs_stand_ins and unseen:
            raise NeedsCopy
        if any(depends_on(other, run.selected) for other in others):
            self._selection.warn_once(
                "ntk: the model returned several tensors that depend on its parameters, and only "
                "the first counts. To count all, join them: lambda x: torch.column_stack(model(x))"
                ". To count one, choose it: lambda x: model(x)[0]."
            )
        return run, settled

    def read(self, output: Tensor, rows: Tensor) -> Run:
        selection, original = self._selection, self.sandbox.stand_ins.original
        return Run.of(output, rows, lambda leaf: selection.includes(original(leaf), True))

    def rows(self, batch: Batch, dataflow: Dataflow | None = None) -> Tensor:
        """Return the output as (samples, outputs), without reading its graph."""
        return self._as_rows(batch, self._call(batch, dataflow=dataflow)[0])[1]

    def rows_afresh(self, batch: Batch) -> Tensor:
        """Return the `rows` of the model's first call again, whatever it has counted since."""
        self.sandbox.rewind()
        return self.rows(batch)

    def _as_rows(self, batch: Batch, output: Tensor) -> tuple[Batch, Tensor]:
        settled, rows = batch.one_row_each(output)
        return settled, rows if self._outputs is None else rows[:, self._outputs]

    def output(self, batch: Batch, mode: Any = None, copy: bool = True) -> Tensor:
        """Call the model under a function `mode`. Unless `copy`, it gets the batch's own memory."""
        return self._call(batch, mode, copy)[0]

    def _call(
        self, batch: Batch, mode: Any = None, copy: bool = True, dataflow: Dataflow | None = None
    ) -> list[Tensor]:
        """Return the model's output, and then any other tensors that came with it."""
        if self.rewinds:
            self.sandbox.rewind()
        keep_to_budget()
        try:
            self.given = given = batch.copied(self._requires_grad) if copy else batch
            call = partial(self.sandbox.call, given, mode)
            output = call() if dataflow is None else dataflow.follow(call, given)
        except NTKError:
            raise
        except Exception as error:
            if ran_out_of_memory(error):
                raise _out_of_memory("the model", error) from error
            raise ModelFailure(_described(error, batch), self.sandbox.stand_ins.steps) from error
        others, path = [], "model(x)"
        if isinstance(output, tuple | list) and output:
            later = trees.tree_leaves([*output[1:]])
            fields = trees.tree_leaves([getattr(one, "__dict__", None) for one in later])
            others = [one for one in (*later, *fields) if isinstance(one, Tensor)]
            output, path = output[0], "model(x)[0]"
        if isinstance(output, Mapping) and output:
            key = max(output, key=lambda k: getattr(output[k], "grad_fn", None) is not None)
            raise NTKTypeError(
                f"ntk: the model returned a dict with keys {list(output)}. Choose one: "
                f"ntkit.ntk(lambda x: {path}[{key!r}], x)."
            )
        if not isinstance(output, Tensor):
            fields = [k for k, v in getattr(output, "__dict__", {}).items() if torch.is_tensor(v)]
            remedy = f" Choose one: ntkit.ntk(lambda x: {path}.{fields[0]}, x)." if fields else ""
            kind = type(output).__name__
            raise NTKTypeError(f"ntk: the model returned {kind}, not a tensor.{remedy}")
        if output.is_complex():
            raise NTKTypeError("ntk: the model's output is complex. Return its .real, say.")
        if dataflow is not None:
            dataflow.end_with(output)
        return [output, *others]


def _described(error: Exception, batch: Batch) -> NTKError:
    """Word a failure for the user. Its text decides nothing but the wording."""
    text = " ".join(str(error).split())
    if "nference tensor" in text:
        return NTKValueError(
            "ntk: the model holds tensors that were made in inference mode, which autograd "
            "cannot use. Build or load it outside torch.inference_mode()."
        )
    if shapes := re.search(r"cannot be multiplied \(\d+x(\d+) and (\d+)x\d+\)", text):
        return NTKValueError(
            f"ntk: a layer that takes {plural(int(shapes[2]), 'feature')} was given "
            f"{shapes[1]}, and {batch.name} has {batch.describe()}. Check its feature count."
        )
    if isinstance(error, TypeError) and re.search(r"missing \d+ required|positional arg", text):
        return NTKTypeError(
            f"ntk: the model takes other arguments than {batch.name} gives it ({text}). Pass "
            "several as ntkit.Inputs(first, second, ...)."
        )
    of_dtypes = re.search(r"dtype|scalar type|\b(Float|Double|Half|long)\b|Input type", text)
    return (NTKTypeError if of_dtypes else NTKValueError)(
        f"ntk: the model failed on {batch.name} of {batch.describe()} "
        f"({type(error).__name__}: {text})."
    )


def backward_failure(error: Exception) -> NTKError:
    if ran_out_of_memory(error):
        return _out_of_memory("the model's backward pass", error)
    text = " ".join(str(error).split())
    return NTKValueError(f"ntk: autograd cannot differentiate the model ({text}).")


def _out_of_memory(what: str, error: Exception) -> NTKMemoryError:
    text = " ".join(str(error).split())
    return NTKMemoryError(
        f"ntk: {what} ran out of memory ({type(error).__name__}: {text}). Use fewer samples, or "
        "a lower ntkit.memory_budget, under which they are taken in chunks."
    )


def require_precision(graph: Graph, dtype: torch.dtype) -> None:
    """Raise unless all that the parameters affect was computed in `dtype`, or more precisely."""
    narrowest = max(graph.dtypes, key=lambda used: torch.finfo(used).eps, default=dtype)
    if torch.finfo(narrowest).eps > torch.finfo(torch.float32).eps:
        raise NTKTypeError(
            f"ntk: the model computes in {dtype_name(narrowest)}, and float32 is the least that "
            "gives a meaningful kernel. Take the casts and any autocast out of its code."
        )
    if torch.finfo(narrowest).eps > torch.finfo(dtype).eps:
        raise wrong_precision(dtype, "it computes in float32")
    if graph.reached and {leaf.dtype.to_real() for leaf in graph.reached.values()} != {dtype}:
        raise wrong_precision(dtype, "it uses a parameter of another dtype where no copy can go")


def wrong_precision(dtype: torch.dtype, cause: str) -> NTKTypeError:
    wanted, method, other = (
        ("float64", "double", "float32")
        if dtype == torch.float64
        else ("float32", "float", "float64")
    )
    return NTKTypeError(
        f"ntk: the model cannot be evaluated in {wanted}, because {cause}. Either convert it "
        f"yourself (net.{method}(), and any dtype that its code names), or pass "
        f"factor_dtype=torch.{other} to evaluate it in {other} and sum in {wanted}."
    )
