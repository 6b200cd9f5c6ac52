"""Users' tensors, arrays and dtypes on their way in and out."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from ntkit.errors import NTKTypeError, NTKValueError, plural
from ntkit.torch_internals import trees

Array: TypeAlias = torch.Tensor | NDArray[Any]

FLOATS = (torch.float32, torch.float64)


class Inputs:
    """Holds the arguments of a model that takes several. Given as x, it makes ntkit call
    `model(*args, **kwargs)`.

    Each tensor or array in it, even inside a list or a dict, has one row for each sample. Anything
    else, such as a flag or a tensor with no axes, is passed as it is.

    Args:
        args: The model's positional arguments.
        kwargs: Its keyword arguments.

    >>> import ntkit
    >>> import torch
    >>> from ntkit import Inputs
    >>> layer = torch.nn.Bilinear(1, 1, 1, bias=False)
    >>> ntkit.ntk(layer, Inputs(torch.tensor([[1.0], [2.0]]), torch.tensor([[3.0], [1.0]])))
    tensor([[9., 6.],
            [6., 4.]])
    """

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        self.args, self.kwargs = args, kwargs

    def __repr__(self) -> str:
        named = (f"{key}={value!r}" for key, value in self.kwargs.items())
        return f"Inputs({', '.join([*map(repr, self.args), *named])})"


Input: TypeAlias = Array | Inputs | Mapping[Any, Any]  # What may be given as x.


def as_inputs(x: object) -> Inputs | None:
    """Return the arguments of a model's call, or None if x is meant as one array."""
    return Inputs(x) if isinstance(x, Mapping) else x if isinstance(x, Inputs) else None


def arguments_of(inputs: Inputs) -> Any:
    """Return (args, kwargs) as a pytree. A mapping of another class that holds arrays, such as a
    tokeniser's result, becomes a dict."""

    def opened(leaf: object) -> object:
        values = leaf.values() if isinstance(leaf, Mapping) else ()
        has_arrays = any(isinstance(value, torch.Tensor | np.ndarray) for value in values)
        return dict(leaf) if has_arrays else leaf  # type: ignore[call-overload]

    return trees.tree_map(opened, (inputs.args, inputs.kwargs))


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def as_dtype(dtype: Any, caller: str, name: str = "dtype") -> torch.dtype:
    """Return float32 or float64, however torch or NumPy spells it."""
    try:
        spelled = dtype_name(dtype) if isinstance(dtype, torch.dtype) else np.dtype(dtype).name
    except (TypeError, ValueError):
        spelled = repr(dtype)
    if spelled not in ("float32", "float64"):
        raise NTKTypeError(f"{caller}: {name} must be float32 or float64, not {spelled}.")
    return getattr(torch, spelled)


def working_dtype(tensors: Iterable[torch.Tensor]) -> torch.dtype | None:
    """Return float64 if any of the tensors has it, else float32; or None if there are none."""
    dtypes = {tensor.dtype for tensor in tensors}
    if not dtypes:
        return None
    return torch.float64 if dtypes & {torch.float64, torch.complex128} else torch.float32


def as_tensor(value: object, caller: str, name: str) -> torch.Tensor:
    """Return a real, dense tensor. It may share memory with `value`, so do not write to it."""
    if not isinstance(value, torch.Tensor):
        value = _from_array(value, caller, name)
    if value.is_complex():
        raise NTKTypeError(f"{caller}: {name} is complex, and must be real.")
    if value.layout != torch.strided or value.is_nested or value.is_quantized:
        raise NTKTypeError(
            f"{caller}: {name} must be a dense tensor, not sparse, nested or quantised."
        )
    if value.is_meta:
        raise NTKValueError(f"{caller}: {name} is on the meta device, which holds no numbers.")
    return value


def _from_array(value: object, caller: str, name: str) -> torch.Tensor:
    if np.ma.is_masked(value):
        raise NTKValueError(f"{caller}: {name} has masked entries. Drop or fill them.")
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise NTKTypeError(f"{caller}: {name} is not an array of numbers: {error}") from error
    if array.dtype.kind not in "biufc":
        held = f"an array of {array.dtype}" if array is value else type(value).__name__
        raise NTKTypeError(f"{caller}: {name} must be a tensor or an array of numbers, not {held}.")
    # torch takes neither long doubles, foreign byte order, negative strides nor read-only memory.
    widest = np.dtype({"f": "f8", "c": "c16"}.get(array.dtype.kind, "i8"))
    dtype = widest if array.itemsize > widest.itemsize else array.dtype.newbyteorder("=")
    if 1 in array.shape:  # Such an axis may have any stride and still count as contiguous.
        array = array.copy()
    return torch.from_numpy(np.require(array, dtype, ["C", "A", "W"]))


def holds_tensors(given: object) -> bool:
    """Return whether results for this input are to be tensors, and not NumPy arrays."""
    if isinstance(given, torch.Tensor) or (inputs := as_inputs(given)) is None:
        return isinstance(given, torch.Tensor)
    return any(map(torch.is_tensor, trees.tree_leaves(arguments_of(inputs))))


def like(result: torch.Tensor, given: object) -> Array:
    """Return a tensor if the user gave one, and otherwise a NumPy array."""
    return result if holds_tensors(given) else result.cpu().numpy()


def real_size(tensor: torch.Tensor) -> int:
    return tensor.numel() * (2 if tensor.is_complex() else 1)


def real_entries(values: torch.Tensor, kept_axes: int = 0) -> torch.Tensor:
    """Flatten all later axes, with a complex number as two neighbouring entries."""
    values = values.to_dense() if values.is_sparse else values
    if values.is_complex():
        values = torch.view_as_real(values.resolve_conj())
    return values.unsqueeze(-1).flatten(kept_axes)


def on_host(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Fetch tensors from their device in one transfer, and so with one wait for it. Tensors of
    several dtypes may come back in the widest."""
    if all(tensor.is_cpu for tensor in tensors):
        return list(tensors)
    joined = torch.cat([tensor.flatten().to(tensors[0].device) for tensor in tensors]).cpu()
    parts = joined.split([tensor.numel() for tensor in tensors])
    return [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]


def equal_pairs(pairs: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> list[bool]:
    """Return for each pair whether the two have the same shape, dtype, device and values."""
    answers, pending = [], {}
    for i, (one, other) in enumerate(pairs):
        alike = (one.shape, one.dtype, one.device) == (other.shape, other.dtype, other.device)
        answers.append(alike and one.is_cpu and torch.equal(one, other))
        if alike and not one.is_cpu:
            pending[i] = (one == other).all()
    for i, equal in zip(pending, on_host(list(pending.values())), strict=True):
        answers[i] = bool(equal)
    return answers


def nonfinite_rows(tensor: torch.Tensor) -> str | None:
    """Return a phrase such as "NaN in row 17 (and 2 more rows)", or None if all is finite."""
    if not tensor.is_floating_point() or math.isfinite(tensor.detach().sum()):
        return None
    rows = torch.atleast_1d(tensor).unsqueeze(-1).flatten(1)
    bad = (~rows.isfinite().all(1)).nonzero().flatten()
    if len(bad) == 0:  # Only the sum overflowed.
        return None
    first = int(bad[0])
    more = f" (and {plural(len(bad) - 1, 'more row')})" if len(bad) > 1 else ""
    return f"{'NaN' if rows[first].isnan().any() else 'infinity'} in row {first}{more}"


def require_finite(tensor: torch.Tensor, caller: str, name: str) -> None:
    if fault := nonfinite_rows(tensor):
        raise NTKValueError(f"{caller}: {name} has {fault}.")


def nearly_equal(
    one: torch.Tensor, other: torch.Tensor, like: torch.Tensor, tight: bool = False
) -> bool:
    """Return whether two outputs agree, on the scale of `like`. Unless `tight`, they come from
    batches of different shapes, which are rounded differently."""
    eps = torch.finfo(one.dtype).eps
    allowed = (32 * eps if tight else eps**0.5) * like.abs().max()
    return one.shape == other.shape and not bool(((one - other).abs() > allowed).any())
