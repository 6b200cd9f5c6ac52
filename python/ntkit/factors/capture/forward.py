"""Running a user's model: at the right precision, and with errors that name their cause."""

import re
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ntkit.arrays import FLOATS, dtype_name, working_dtype
from ntkit.errors import NTKError, NTKMemoryError, NTKTypeError, NTKValueError, plural
from ntkit.factors.capture.graph import Graph, read_graph
from ntkit.factors.inputs import copy_input, require_finite_input
from ntkit.full_precision import without_dnn_library
from ntkit.index_guard import indices_in_range
from ntkit.memory import ran_out_of_memory


class Run(NamedTuple):
    x: Tensor  # As the model received it.
    sample_axis: int  # Of x.
    output: Tensor  # (samples, outputs), attached to the graph.
    graph: Graph
    selected: Callable[[Tensor], bool]  # Whether a leaf counts as a parameter.


class _DtypeClash(NTKTypeError):
    """The model failed in a way that an input of another dtype might mend."""


class WrongPrecision(NTKTypeError):
    """The model cannot be evaluated at the precision that was asked for."""


class _HookWatch(TorchFunctionMode):
    """Notices the two ways to put a hook on a gradient, which the graph does not show."""

    _WAYS = (Tensor.register_hook, Tensor.grad_fn.__get__)  # type: ignore[union-attr]
    hooked = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.hooked |= func in self._WAYS
        if func is torch.lstm:  # oneDNN would hide the whole layer in one node, in float32.
            with without_dnn_library(args[0].device):
                return func(*args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))


@dataclass
class Runner:
    model: Callable[..., Any]
    selected: Callable[[Tensor], bool]
    name: str  # Of the input, for messages.
    requires_grad: bool  # Whether the user's input does, as a PDE residual may need.
    before: Callable[[], None] = lambda: None  # Called before each run.

    def __call__(self, x: Tensor) -> Run:
        with _HookWatch() as watch:
            output = self.output(x)
        if output.device != x.device:
            raise NTKValueError(
                f"ntk: {self.name} is on {x.device} and the model's output is on {output.device}. "
                "Move the model and its input to one device."
            )
        axis, rows = _one_row_per_sample(output, x, self.name)
        try:
            graph = read_graph(output, len(rows), self.selected)
        except RuntimeError as error:
            raise backward_failure(error) from error
        graph.row_wise &= not watch.hooked
        return Run(x, axis, rows, graph, self.selected)

    def rows(self, x: Tensor, sample_axis: int, samples: slice) -> Tensor:
        """The output, (samples, outputs), on a part of x."""
        part = x[:, samples] if sample_axis else x[samples]
        return _one_row_per_sample(self.output(part), part, self.name)[1]

    def output(self, x: Tensor) -> Tensor:
        self.before()
        given = x.clone().requires_grad_(self.requires_grad and x.is_floating_point())
        try:
            with _uncompiled(), indices_in_range(x.device):
                output = self.model(given)
        except NTKError:
            raise
        except Exception as error:
            if not self.requires_grad and re.search("not require grad|'t require grad", str(error)):
                self.requires_grad = True  # A residual differentiates by its input.
                return self.output(x)
            raise self._failure(error, x) from error
        if isinstance(output, tuple | list) and output:
            output = output[0]
        if isinstance(output, Mapping) and output:
            key = max(output, key=lambda k: getattr(output[k], "grad_fn", None) is not None)
            raise NTKTypeError(
                f"ntk: the model returned a dict with keys {list(output)}. Choose one: "
                f"ntkit.ntk(lambda x: model(x)[{key!r}], x)."
            )
        if not isinstance(output, Tensor):
            raise NTKTypeError(f"ntk: the model returned {type(output).__name__}, not a tensor.")
        if output.is_complex():
            raise NTKTypeError("ntk: the model's output is complex. Return its .real, say.")
        return output

    def _failure(self, error: Exception, x: Tensor) -> NTKError:
        text = " ".join(str(error).split())
        said = f"({type(error).__name__}: {text})"
        if ran_out_of_memory(error):
            return _out_of_memory("the model", error)
        if "nference tensor" in text:
            return NTKValueError(
                "ntk: the model holds tensors that were made in inference mode, which autograd "
                "cannot use. Build or load it outside torch.inference_mode()."
            )
        if shapes := re.search(r"cannot be multiplied \(\d+x(\d+) and (\d+)x\d+\)", text):
            return NTKValueError(
                f"ntk: a layer that takes {plural(int(shapes[2]), 'feature')} was given "
                f"{shapes[1]}, and {self.name} has shape {tuple(x.shape)}. Check its feature count."
            )
        message = f"ntk: the model failed on {self.name} of shape {tuple(x.shape)} {said}."
        if re.search(r"dtype|scalar type|\b(Float|Double|Half|long)\b|Input type", text):
            return _DtypeClash(message)
        return NTKValueError(message)


@contextmanager
def _uncompiled() -> Iterator[None]:
    """Compiled code is one opaque node of the graph, so the code it came from is run instead."""
    with ExitStack() as stack:
        stack.enter_context(torch.jit.optimized_execution(False))  # type: ignore[attr-defined]
        if "torch._dynamo" in sys.modules:
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", ".*when there are global hooks")  # Those are ours.
            if hasattr(torch.compiler, "set_stance"):
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            else:  # torch 2.5 then tries to compile our hooks, and gives up.
                warnings.filterwarnings("ignore", "Graph break due to unsupported builtin")
        yield


def given_run(output: Tensor, selected: Callable[[Tensor], bool]) -> tuple[Run, torch.dtype]:
    """Of an output, (samples, outputs), that the user computed; and its precision."""
    try:
        graph = read_graph(output, len(output), selected)
    except RuntimeError as error:
        raise backward_failure(error) from error
    graph.row_wise = False  # Nobody watched for hooks.
    run = Run(output, 0, output, graph, selected)
    dtype = working_dtype(graph.reached.values()) or torch.float32
    _require_precision(run, dtype)
    return run, dtype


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


def first_run(
    runner: Runner, x: Tensor, dtype: torch.dtype | None, converted: bool
) -> tuple[Run, torch.dtype]:
    """Run the model at `dtype`, or if that is None at its parameters' own, and return which.

    `converted` says that the model's tensors have been changed to `dtype`. x is given as it is,
    or widened, if the model takes it so: only running a model shows what it takes.
    """
    floats = FLOATS[::-1] if torch.float64 in (dtype, x.dtype) else FLOATS
    fallback: tuple[Run, torch.dtype] | None = None
    clashes, as_given = [], None
    require_finite_input(x, runner.name)
    for candidate in floats if x.is_floating_point() else (x.dtype, *floats):
        try:
            run = runner(copy_input(x, candidate, runner.name))
        except _DtypeClash as clash:
            clashes.append(clash)
            continue
        except NTKError as error:
            if candidate.is_floating_point or isinstance(error, MemoryError):
                raise
            as_given = error
            continue
        own = dtype or working_dtype(run.graph.reached.values()) or floats[0]
        fallback = (run, own)
        too_narrow = candidate == torch.float32 and own == torch.float64
        if not too_narrow:
            break
    if fallback is None:
        if as_given is not None:  # The model wants its integers, and failed on them.
            raise as_given
        if converted and dtype is not None:
            raise wrong_precision(dtype, "it fixes the dtype of some tensor") from clashes[0]
        raise NTKTypeError(str(clashes[0])) from clashes[0].__cause__
    _require_precision(*fallback)
    return fallback


def _require_precision(run: Run, dtype: torch.dtype) -> None:
    narrowest = max(run.graph.dtypes, key=lambda used: torch.finfo(used).eps, default=dtype)
    if torch.finfo(narrowest).eps > torch.finfo(torch.float32).eps:
        raise NTKTypeError(
            f"ntk: the model computes in {dtype_name(narrowest)}, and float32 is the least that "
            "gives a meaningful kernel. Pass the module itself, with no autocast inside it."
        )
    if torch.finfo(narrowest).eps > torch.finfo(dtype).eps:
        raise wrong_precision(dtype, "it computes in float32")
    if dtype == torch.float32 and working_dtype(run.graph.reached.values()) == torch.float64:
        raise wrong_precision(dtype, "its parameters are float64")


def wrong_precision(dtype: torch.dtype, cause: str) -> WrongPrecision:
    wanted, method, other = (
        ("float64", "double", "float32")
        if dtype == torch.float64
        else ("float32", "float", "float64")
    )
    return WrongPrecision(
        f"ntk: the model cannot be evaluated in {wanted}, because {cause}. Either convert it "
        f"yourself (net.{method}(), and any dtype that its code names), or pass "
        f"factor_dtype=torch.{other} to evaluate it in {other} and sum in {wanted}."
    )


def _one_row_per_sample(output: Tensor, x: Tensor, name: str) -> tuple[int, Tensor]:
    """The axis of x that counts samples, and the output as (samples, outputs)."""
    rows = output[0] if output.ndim == 3 and len(output) == 1 else output
    if rows.ndim < 2 and len(x) == 1 and (rows.ndim == 0 or x.ndim < 3):  # squeeze() on one sample
        rows = rows.unsqueeze(0)
    if rows.ndim == 1:
        rows = rows.unsqueeze(1)
    if rows.ndim == 2 and rows.shape[1] > 0:
        if len(rows) == len(x):
            return 0, rows
        if x.ndim > 2 and x.shape[:2] == (1, len(rows)):
            return 1, rows
    raise NTKValueError(
        f"ntk: the model must give one row per sample, shaped (N,), (N, O) or (1, N, O), but for "
        f"{name} of shape {tuple(x.shape)} it gave {tuple(output.shape)}."
    )
