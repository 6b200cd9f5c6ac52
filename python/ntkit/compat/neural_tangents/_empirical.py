"""The functions that make kernel functions."""

import dataclasses
import enum
import functools
import itertools
from collections import namedtuple
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ntkit.arrays import as_tensor, like, require_finite
from ntkit.compat._bound import Bound, second_input
from ntkit.compat.neural_tangents._axes import Arrangement, Axes
from ntkit.errors import NTKValueError
from ntkit.extract.extractor import Extractor
from ntkit.full_precision import ordinary_torch
from ntkit.kernel.gram import Gram
from ntkit.kernel.request import Request

Function = Callable[..., Any]


class NtkImplementation(enum.IntEnum):
    """All give the same kernel, and take the same route here."""

    AUTO = 0
    JACOBIAN_CONTRACTION = 1
    NTK_VECTOR_PRODUCTS = 2
    STRUCTURED_DERIVATIVES = 3


def _evaluate(
    f: Function, x1: Any, x2: Any, params: Any, options: dict[str, Any]
) -> tuple[Gram, tuple[int, ...]]:
    """Return the Gram, and the shape of one sample's output."""
    model = Bound(functools.partial(f, **options), params, per_sample=False, inputs=[x1, x2])
    inputs = {"x1": x1} if second_input(x1, x2) is None else {"x1": x1, "x2": x2}
    request = Request(model, inputs, params=model.named)
    return request.gram(lasting=True), model.output_shape(request.batches[0].tensors[0])


def empirical_ntk_fn(
    f: Function,
    trace_axes: Axes = (-1,),
    diagonal_axes: Axes = (),
    vmap_axes: Any = None,
    implementation: int = NtkImplementation.JACOBIAN_CONTRACTION,
) -> Function:
    """Gives `ntk_fn(x1, x2, params, **kwargs)`, where x2=None means x1. By default that is (N, M),
    the **mean** over outputs. `vmap_axes` is not needed: samples must be independent anyway."""
    if implementation not in list(NtkImplementation):
        raise NTKValueError(f"ntk: implementation must be 0, 1, 2 or 3, not {implementation!r}.")

    def ntk_fn(x1: Any, x2: Any, params: Any, **kwargs: Any) -> Any:
        gram, shape = _evaluate(f, x1, x2, params, kwargs)
        left, right = gram.left, gram.right
        axes = Arrangement.of(
            (left.samples, *shape), (right.samples, *shape), trace_axes, diagonal_axes
        )

        def dense(outputs: str) -> Tensor:
            return dataclasses.replace(gram, reduction=outputs).dense()

        outputs = set(range(1, len(shape) + 1))
        if axes.is_paired(0):
            result = axes.from_blocks(_same_sample_blocks(gram, axes))
        elif outputs <= axes.traced:
            result = dense(outputs="trace")
            result = result if axes.divisor == 1 else result.div_(axes.divisor)
        elif outputs <= axes.diagonal:
            result = dense(outputs="diagonal").unflatten(2, shape)
        else:
            result = axes.from_blocks(dense(outputs="full"))
        return like(result, x1)

    return _tiled(ntk_fn)


def _same_sample_blocks(gram: Gram, axes: Arrangement) -> Tensor:
    """(N, O, O), in time linear in N. Only the pairs of outputs that count are filled."""
    left = gram.left
    blocks = left.output.new_zeros(left.samples, left.outputs, left.outputs)
    indices = list(np.ndindex(axes.left[1:]))
    paired = [axis - 1 for axis in range(1, len(axes.left)) if axes.is_paired(axis)]
    pairs = [
        (a, b)
        for a, b in itertools.product(range(left.outputs), repeat=2)
        if all(indices[a][axis] == indices[b][axis] for axis in paired)
    ]
    for span, one, other in gram.diagonal_blocks():
        for a, b in pairs:
            ours, theirs = (
                one.select(outputs=slice(a, a + 1)),
                other.select(outputs=slice(b, b + 1)),
            )
            gram.add_diagonal(ours, theirs, blocks[span, a, b, None])
    return blocks


def empirical_nngp_fn(f: Function, trace_axes: Axes = (-1,), diagonal_axes: Axes = ()) -> Function:
    """Gives `nngp_fn(x1, x2, params, **kwargs)`: the product of the *outputs*."""

    def nngp_fn(x1: Any, x2: Any, params: Any, **kwargs: Any) -> Any:
        model = Bound(functools.partial(f, **kwargs), params, per_sample=False, inputs=[x1, x2])
        extractor = Extractor(model, model.named, trace=False)

        def output(given: Any, name: str) -> Tensor:
            batch = extractor.batch(given, name)
            rows = extractor.sandboxed(lambda runner: runner.first(batch)[0].output.detach(), batch)
            return rows.reshape(len(rows), *model.output_shape(batch.tensors[0]))

        one = output(x1, "x1")
        other = one if x2 is None else output(x2, "x2")
        axes = Arrangement.of(one.shape, other.shape, trace_axes, diagonal_axes)
        with ordinary_torch(one.device):
            return like(axes.outer(one, other), x1)

    return _tiled(nngp_fn)


def empirical_kernel_fn(
    f: Function,
    trace_axes: Axes = (-1,),
    diagonal_axes: Axes = (),
    vmap_axes: Any = None,
    implementation: int = NtkImplementation.JACOBIAN_CONTRACTION,
) -> Function:
    """Gives `kernel_fn(x1, x2, get, params, **kwargs)`. `get` is "ntk" or "nngp"; or a tuple of
    them, or None for both, which gives a named tuple."""
    functions = {
        "nngp": empirical_nngp_fn(f, trace_axes, diagonal_axes),
        "ntk": empirical_ntk_fn(f, trace_axes, diagonal_axes, vmap_axes, implementation),
    }

    def kernel_fn(x1: Any, x2: Any, get: Any, params: Any, **kwargs: Any) -> Any:
        given = functions if get is None else get if isinstance(get, tuple | list) else [get]
        names = [str(name).lower() for name in given]
        if not names or len(set(names) & set(functions)) < len(names):
            raise NTKValueError(
                f"ntk: get must be 'ntk', 'nngp', a tuple of them or None, not {get!r}."
            )
        kernels = [functions[name](x1, x2, params, **kwargs) for name in names]
        return kernels[0] if isinstance(get, str) else _named_tuple(*names)(*kernels)

    return _tiled(kernel_fn)


@functools.cache
def _named_tuple(*names: str) -> Any:
    return namedtuple("EmpiricalKernel", names)


def empirical_ntk_vp_fn(
    f: Function, x1: Any, x2: Any, params: Any, **apply_fn_kwargs: Any
) -> Function:
    """Gives `vp(cotangents)`: the kernel, undivided, times a tensor shaped like `f(params, x2)`."""
    gram, shape = _evaluate(f, x1, x2, params, apply_fn_kwargs)
    left, right = gram.left, gram.right

    def ntk_vp_fn(cotangents: Any) -> Any:
        v = as_tensor(cotangents, "ntk", "cotangents").detach()
        if v.shape != (right.samples, *shape):
            raise NTKValueError(
                f"ntk: cotangents has shape {tuple(v.shape)}, and must be "
                f"{(right.samples, *shape)}."
            )
        require_finite(v, "ntk", "cotangents")
        column = v.to(right.output).reshape(v.numel(), 1)
        return like(gram.matmul(column).view(left.samples, *shape), cotangents)

    return ntk_vp_fn


def _tiled(function: Function) -> Function:
    vars(function)["works_in_tiles"] = True
    return function


def batch(
    kernel_fn: Function, batch_size: int = 0, device_count: int = -1, store_on_device: bool = True
) -> Function:
    """The same function. ntkit's work in tiles already, on one device, so `batch_size` only cuts
    up the inputs of a function of your own. With `store_on_device=False` results go to the host."""
    if not isinstance(batch_size, int) or batch_size < 0:
        raise NTKValueError(f"ntk: batch_size must be a whole number, not {batch_size!r}.")
    size = 0 if getattr(kernel_fn, "works_in_tiles", False) else batch_size

    def join(parts: list[Any], axis: int) -> Any:
        if isinstance(first := parts[0], tuple):
            joined = [join(list(same), axis) for same in zip(*parts, strict=True)]
            return type(first)(*joined) if hasattr(first, "_fields") else tuple(joined)
        if not isinstance(first, Tensor):
            return first if len(parts) == 1 else np.concatenate(parts, axis)
        parts = parts if store_on_device else [part.cpu() for part in parts]
        return parts[0] if len(parts) == 1 else torch.cat(parts, axis)

    def batched_fn(x1: Any, x2: Any = None, *args: Any, **kwargs: Any) -> Any:
        if size == 0:
            return join([kernel_fn(x1, x2, *args, **kwargs)], 0)
        down, across = (
            [x[i : i + size] for i in range(0, max(len(x), 1), size)]
            for x in (x1, x1 if x2 is None else x2)
        )
        return join([join([kernel_fn(a, b, *args, **kwargs) for b in across], 1) for a in down], 0)

    return batched_fn
