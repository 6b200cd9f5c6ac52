"""Multiplies by a kernel's Jacobian, with vectors in the parameters' own names and shapes."""

import math
import weakref
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ntkit.arrays import as_tensor, dtype_name, like, nonfinite_rows, real_entries, require_finite
from ntkit.errors import NTKTypeError, NTKValueError, warn
from ntkit.jacobian.matching import doubt_about, is_nameless
from ntkit.jacobian.pairing import partners_of
from ntkit.jacobian.protocol import Jacobian
from ntkit.kernel.gram import Gram
from ntkit.kernel.state import State
from ntkit.memory import require_memory

_SHOWN = 4  # Names in a message.


class _Layout(NamedTuple):
    shape: tuple[int, ...]
    size: int  # Real entries.

    @property
    def is_complex(self) -> bool:
        return self.size > math.prod(self.shape)


class _Origin(NamedTuple):
    """Says which vjp made an array."""

    columns: Jacobian  # It has the kernel's parameters, and no rows.
    ids: dict[str, int]  # Of all the arrays that the vjp returned.
    batch: tuple[int, ...]  # The axes that they have before the parameters' own.


# Two kernels may have different parameters, or call one by different names, and names alone cannot
# tell that from a mistake. So each array from a vjp is remembered, by its id, while it lives. The
# result stays a plain dict, which torch.func and torch.load need.
_ORIGINS: dict[int, _Origin] = {}


def named_vjp(state: State, v: object) -> dict[str, Any]:
    """Check a user's v, and return Jᵀv by name."""
    gram, ranks = state.gram, state.gram.left.ranks
    with ranks.together():
        _require_rows(gram, "vjp")
        given = as_tensor(v, "Kernel.vjp", "v").detach()
        _require_device(v, gram, "Kernel.vjp", "v")
        require_finite(given, "Kernel.vjp", "v")
    columns = _as_columns(given, gram).to(gram.device, gram.dtype)
    count = columns.shape[1]
    ranks.require_same(count, "Kernel.vjp: v needs the same number of columns on every rank.")
    pulled = gram.left.vjp(columns, gram.backend) if count else {}
    if nonfinite_rows(torch.stack([columns.new_zeros(()), *map(_largest, pulled.values())])):
        raise NTKValueError(f"Kernel.vjp: the product overflows {dtype_name(gram.dtype)}.")
    result, batch = {}, () if count == 1 else (count,)
    for name, layout in _layouts(state).items():
        if (flat := pulled.pop(name, None)) is None:
            size, what = count * layout.size * gram.dtype.itemsize, f"Kernel.vjp: '{name}'"
            require_memory(size, gram.device, what, "Leave it out with params=.")
            flat = columns.new_zeros(count, layout.size)
        flat = torch.complex(flat[:, ::2], flat[:, 1::2]) if layout.is_complex else flat
        result[name] = like(flat.contiguous().view((*batch, *layout.shape)), v)
    origin = _Origin(state.columns(), {name: id(array) for name, array in result.items()}, batch)
    for array in result.values():
        _ORIGINS[id(array)] = origin
        weakref.finalize(array, _ORIGINS.pop, id(array))
    return result


def named_jvp(state: State, tangents: object) -> Any:
    """Check a user's tangents, and return J t."""
    gram, ranks, layouts = state.gram, state.gram.left.ranks, _layouts(state)
    with ranks.together():
        _require_rows(gram, "jvp")
        if not isinstance(tangents, Mapping):
            raise NTKTypeError(
                "Kernel.jvp: tangents must be a dict from the parameters' names to tensors, as vjp "
                f"returns, not {type(tangents).__name__}."
            )
        flat, batches = {}, {}
        for name, key in _keys(tangents, state, layouts).items():
            flat[name], batches[key] = _flattened(tangents[key], key, layouts[name], gram)
        origin = _origin_of(tangents)
        first, batch = next(iter(batches.items()), ("", origin.batch if origin else ()))
        if odd := [key for key, own in batches.items() if own != batch]:
            raise NTKValueError(
                f"Kernel.jvp: tangents[{first!r}] and tangents[{odd[0]!r}] differ in their first "
                "axis. Either all have the parameters' shapes, or all hold k vectors."
            )
    ranks.require_same(batch, "Kernel.jvp: every rank needs the same number of tangents.")
    example = torch.empty(0, math.prod(batch), dtype=gram.dtype, device=gram.device)
    result = gram.left.jvp(flat if math.prod(batch) else {}, example, gram.backend)
    with ranks.together():
        if nonfinite_rows(result):
            raise NTKValueError(f"Kernel.jvp: the product overflows {dtype_name(gram.dtype)}.")
    return like(result.view(len(result), *batch), dict(tangents))


def _layouts(state: State) -> dict[str, _Layout]:
    """Describe every trainable parameter that any rank knows, in the model's order."""
    jacobian = state.gram.left
    own = {p.name: _Layout(p.shape, p.size) for p in (*jacobian.parameters, *state.unused)}
    own = {name: own[name] for name in jacobian.coverage if name in own}
    every = {name: one for theirs in jacobian.ranks.gather(own) for name, one in theirs.items()}
    strings = {name: name for name in own}  # Not their copies: see `_doubtful_name`.
    return {strings.get(name, name): one for name, one in every.items()}


def _require_rows(gram: Gram, what: str) -> None:
    if gram.rows_per_sample != gram.left.outputs:
        raise NTKValueError(
            f"Kernel.{what}: with outputs='trace' a row stands for {gram.left.outputs} outputs, "
            "and so for no one gradient. Make the kernel with outputs='matrix'."
        )


def _require_device(given: object, gram: Gram, caller: str, name: str) -> None:
    if isinstance(given, Tensor) and given.device != gram.device:
        raise NTKValueError(
            f"{caller}: {name} is on {given.device}, and the kernel is on {gram.device}."
        )


def _as_columns(v: Tensor, gram: Gram) -> Tensor:
    """Return v as (this rank's rows, k)."""
    (samples, outputs), rows, ranks = gram.left.output.shape, gram.shape[0], gram.left.ranks
    if v.ndim > 2 and v.shape[:2] == (1, samples) and math.prod(v.shape[2:]) == outputs:
        v = v[0]  # As SIREN has it.
    width, by_row = math.prod(v.shape[1:]), v.ndim in (1, 2) and len(v) == rows
    by_sample = v.ndim > 1 and (len(v), width) == (samples, outputs)
    with ranks.together():
        if not (by_row or by_sample):
            more = f", or ({samples}, {outputs}) by sample and output" * (outputs > 1)
            raise NTKValueError(
                f"Kernel.vjp: v has shape {tuple(v.shape)}, and must be ({rows},) or "
                f"({rows}, k){more}."
            )
    # On a rank with no rows both may hold, and the others decide.
    return v.reshape(rows, 1 if not all(ranks.gather(by_row)) and by_sample else width)


def _largest(tensor: Tensor) -> Tensor:
    return tensor.abs().max() if tensor.numel() else tensor.sum()


def _origin_of(tangents: Mapping[Any, Any]) -> _Origin | None:
    """Return the vjp that returned just these arrays under these names, if there is one."""
    origin = _ORIGINS.get(id(next(iter(tangents.values()), None)))
    if origin is None or origin.ids != {key: id(array) for key, array in tangents.items()}:
        return None
    return origin if all(_ORIGINS.get(own) is origin for own in origin.ids.values()) else None


def _keys(
    tangents: Mapping[Any, Any], state: State, layouts: Mapping[str, _Layout]
) -> dict[str, Any]:
    """Return the key in `tangents` for each of the kernel's parameters that moves."""
    jacobian = state.gram.left
    if (origin := _origin_of(tangents)) is not None:
        ours, theirs = state.columns(), origin.columns
        partners = partners_of(ours, theirs)
        # A copy of the model shares no parameter, and takes the tangents by their names.
        if partners or not jacobian.sizes.keys() <= tangents.keys():
            if doubt := doubt_about(ours, theirs, partners):
                warn(f"Kernel.jvp: {doubt}")
            return partners
        if not _are_copies(ours, theirs):
            warn(
                "Kernel.jvp: the tangents are from the vjp of another model, with the same names "
                "and other values. They are paired by name, whereas the two kernels' cross is "
                "zero. To say that this is meant, pass a clone() of each."
            )
    if unknown := [key for key in tangents if key not in jacobian.coverage and key not in layouts]:
        raise NTKValueError(
            f"Kernel.jvp: the kernel has no parameter called {_listed(unknown)}. Its names are "
            f"{_listed(layouts)}: see kernel.coverage."
        )
    if missing := [name for name in jacobian.sizes if name not in tangents]:
        raise NTKValueError(
            f"Kernel.jvp: tangents lacks {_listed(missing)}. Pass zeros for a parameter that does "
            "not move."
        )
    if origin is None and (name := _doubtful_name(tangents, jacobian)):
        warn(
            f"Kernel.jvp: {name!r} only tells the order in which a function met its tensors, and "
            "may stand for another of that shape where the tangents came from. Name the tensors "
            "in both kernels, with params={name: tensor}."
        )
    return {name: name for name in layouts if name in tangents}


def _are_copies(ours: Jacobian, theirs: Jacobian) -> bool:
    """Return whether parameters of one name have the same values, at the lower precision."""
    others = {parameter.name: parameter.tensor for parameter in theirs.parameters}
    for parameter in ours.parameters:
        one, other = parameter.tensor, others.get(parameter.name)
        if one is not None and other is not None:
            a, b = (real_entries(own.detach()).cpu() for own in (one, other))
            dtype = min(a.dtype, b.dtype, key=lambda own: own.itemsize)
            if not torch.equal(a.to(dtype), b.to(dtype)):
                return False
    return True


def _doubtful_name(tangents: Mapping[Any, Any], jacobian: Jacobian) -> str | None:
    """Return a made-up name that another kernel may have given to another tensor. A dict that is
    built from this kernel's own vjp or coverage has the very same strings for keys."""
    keys, own = set(map(id, tangents)), {name: name for name in jacobian.coverage}
    nameless = [parameter for parameter in jacobian.parameters if is_nameless(parameter)]
    shapes = Counter(parameter.shape for parameter in nameless)
    return next(
        (p.name for p in nameless if shapes[p.shape] > 1 and id(own[p.name]) not in keys), None
    )


def _listed(names: Iterable[object]) -> str:
    shown = [repr(name) for name in names]
    more = f" and {len(shown) - _SHOWN} more" * (len(shown) > _SHOWN)
    return ", ".join(shown[:_SHOWN]) + more


def _flattened(
    given: object, key: str, layout: _Layout, gram: Gram
) -> tuple[Tensor, tuple[int, ...]]:
    """Return one parameter's tangents as (k, size), and the axes that they had before its own."""
    what, halves = f"tangents[{key!r}]", [given]
    _require_device(given, gram, "Kernel.jvp", what)
    if layout.is_complex and "complex" in dtype_name(getattr(given, "dtype", "")):
        halves = [given.real, given.imag]  # type: ignore[attr-defined]
    real, *imaginary = (as_tensor(half, "Kernel.jvp", what).detach() for half in halves)
    extra = real.ndim - len(layout.shape)
    if extra not in (0, 1) or real.shape[extra:] != layout.shape:
        raise NTKValueError(
            f"Kernel.jvp: {what} has shape {tuple(real.shape)}, and the parameter has "
            f"{layout.shape}."
        )
    batch = tuple(real.shape[:extra])
    if layout.is_complex:
        real = torch.stack([real, *(imaginary or [torch.zeros_like(real)])], -1)
    require_finite(real, "Kernel.jvp", what)
    # It is copied, as a tensor that a native backend has seen can no longer be resized.
    flat = torch.empty(math.prod(batch), layout.size, dtype=gram.dtype, device=gram.device)
    return flat.copy_(real.reshape(flat.shape).to(gram.device)), batch
