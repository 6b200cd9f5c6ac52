"""Makes the functions that compute empirical kernels."""

import dataclasses
import enum
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ntkit.arrays import as_tensor, like, require_finite
from ntkit.compat._bound import Bound, gram_between
from ntkit.compat._nests import as_input, first_array, leaves_by_path
from ntkit.compat.neural_tangents._arguments import Function, answer, bind, requested
from ntkit.compat.neural_tangents._axes import Arrangement, Axes
from ntkit.compat.neural_tangents._batching import tiled
from ntkit.errors import NTKValueError
from ntkit.extract.extractor import Extractor
from ntkit.full_precision import ordinary_torch
from ntkit.jacobian.parts import Cost
from ntkit.jacobian.protocol import Held, Jacobian
from ntkit.kernel.gram import Gram


class NtkImplementation(enum.IntEnum):
    """Names neural-tangents' methods. All give the same kernel, and take the same route here.

    The members are AUTO, JACOBIAN_CONTRACTION, NTK_VECTOR_PRODUCTS and STRUCTURED_DERIVATIVES.

    >>> import torch
    >>> from ntkit.compat.neural_tangents import NtkImplementation, empirical_ntk_fn
    >>> ntk_fn = empirical_ntk_fn(lambda w, x: x @ w, implementation=NtkImplementation.AUTO)
    >>> ntk_fn(torch.tensor([[2.0]]), None, torch.ones(1, 1)).tolist()
    [[4.0]]
    """

    AUTO = 0
    JACOBIAN_CONTRACTION = 1
    NTK_VECTOR_PRODUCTS = 2
    STRUCTURED_DERIVATIVES = 3


def empirical_ntk_fn(
    f: Function,
    trace_axes: Axes = (-1,),
    diagonal_axes: Axes = (),
    vmap_axes: Any = None,
    implementation: int = NtkImplementation.JACOBIAN_CONTRACTION,
) -> Function:
    """Make a function that computes the empirical NTK of `f`.

    Args:
        f: `f(params, x, **kwargs)` maps a batch to its outputs. `params`, `x` and the result may
            each be a tensor or a nest of tuples, lists and dicts.
        trace_axes: The axes of the output that the kernel takes a **mean** over.
        diagonal_axes: The axes of the output that appear once in the kernel. Others appear twice.
        vmap_axes: The samples' axis in the inputs and outputs, or a triple of it in the inputs, the
            outputs and the keywords, such as `(0, 0, {"mask": 0})`. Each sample is then treated
            alone, even by a branch on the data. With None, the samples come first.
        implementation: Any `NtkImplementation`. It changes nothing.

    Returns:
        `ntk_fn(x1, x2, params, **kwargs)`, where x2=None means x1. A keyword that is a tuple of two
        gives its first item to x1 and its second to x2. For outputs (N, O) and (M, O) the kernel is
        (N, M) by default, and (N, M, O, O) with `trace_axes=()`. A nest of outputs gives a like
        nest, with each output's own kernel.

    >>> import torch
    >>> from ntkit.compat.neural_tangents import empirical_ntk_fn
    >>> ntk_fn = empirical_ntk_fn(lambda w, x, gain: gain * x @ w)
    >>> x = torch.tensor([[1.0], [2.0]])
    >>> ntk_fn(x, x, torch.ones(1, 2), gain=(1.0, 3.0)).tolist()
    [[3.0, 6.0], [6.0, 12.0]]
    """
    compute = _kernels_of(f, trace_axes, diagonal_axes, vmap_axes, implementation)

    def ntk_fn(x1: Any, x2: Any, params: Any, **kwargs: Any) -> Any:
        return compute(x1, x2, "ntk", params, kwargs)

    return tiled(ntk_fn)


def empirical_nngp_fn(f: Function, trace_axes: Axes = (-1,), diagonal_axes: Axes = ()) -> Function:
    """Make a function that computes the empirical NNGP kernel, the product of `f`'s *outputs*.

    Args:
        f: `f(params, x, **kwargs)` maps a batch to its outputs. `params`, `x` and the result may
            each be a tensor or a nest of tuples, lists and dicts.
        trace_axes: The axes of the output that the kernel takes a **mean** over.
        diagonal_axes: The axes of the output that appear once in the kernel. Others appear twice.

    Returns:
        `nngp_fn(x1, x2, params, **kwargs)`, whose result has the NTK's shape: (N, M) by default.

    >>> import torch
    >>> from ntkit.compat.neural_tangents import empirical_nngp_fn
    >>> nngp_fn = empirical_nngp_fn(lambda w, x: x @ w)
    >>> nngp_fn(torch.tensor([[1.0], [2.0]]), None, torch.full((1, 2), 3.0)).tolist()
    [[9.0, 18.0], [18.0, 36.0]]
    """
    compute = _kernels_of(f, trace_axes, diagonal_axes)

    def nngp_fn(x1: Any, x2: Any, params: Any, **kwargs: Any) -> Any:
        return compute(x1, x2, "nngp", params, kwargs)

    return tiled(nngp_fn)


def empirical_kernel_fn(
    f: Function,
    trace_axes: Axes = (-1,),
    diagonal_axes: Axes = (),
    vmap_axes: Any = None,
    implementation: int = NtkImplementation.JACOBIAN_CONTRACTION,
) -> Function:
    """Make a function that computes the empirical NTK of `f`, its NNGP kernel, or both.

    The kernels have the shapes that `empirical_ntk_fn` describes.

    Args:
        f: `f(params, x, **kwargs)` maps a batch to its outputs. `params`, `x` and the result may
            each be a tensor or a nest of tuples, lists and dicts.
        trace_axes: The axes of the output that the kernel takes a **mean** over.
        diagonal_axes: The axes of the output that appear once in the kernel. Others appear twice.
        vmap_axes: The samples' axis in the inputs and outputs, or a triple of it in the inputs, the
            outputs and the keywords, such as `(0, 0, {"mask": 0})`. Each sample is then treated
            alone, even by a branch on the data. With None, the samples come first.
        implementation: Any `NtkImplementation`. It changes nothing.

    Returns:
        `kernel_fn(x1, x2, get, params, **kwargs)`. A `get` of "ntk" or "nngp" gives that kernel. A
        tuple of these names, or None for both, gives a named tuple. A nest of outputs gives a like
        nest, with such a result for each output.

    >>> import torch
    >>> from ntkit.compat.neural_tangents import empirical_kernel_fn
    >>> kernel_fn = empirical_kernel_fn(lambda w, x: x @ w)
    >>> kernel_fn(torch.tensor([[2.0]]), None, None, torch.full((1, 2), 3.0))
    EmpiricalKernel(nngp=tensor([[36.]]), ntk=tensor([[4.]]))
    """
    compute = _kernels_of(f, trace_axes, diagonal_axes, vmap_axes, implementation)

    def kernel_fn(x1: Any, x2: Any, get: Any, params: Any, **kwargs: Any) -> Any:
        return compute(x1, x2, get, params, kwargs)

    return tiled(kernel_fn)


def _kernels_of(
    f: Function,
    trace_axes: Axes,
    diagonal_axes: Axes,
    vmap_axes: Any = None,
    implementation: int = 0,
) -> Function:
    if implementation not in list(NtkImplementation):
        raise NTKValueError(f"ntk: implementation must be 0, 1, 2 or 3, not {implementation!r}.")

    def compute(x1: Any, x2: Any, get: Any, params: Any, kwargs: dict[str, Any]) -> Any:
        names = requested(get, ("ntk", "nngp"), "ntk")
        sides, given = bind(f, x1, x2, params, kwargs, vmap_axes), first_array(x1)
        kernels = {name: _KERNELS[name](sides, trace_axes, diagonal_axes) for name in names}
        results = {
            path: answer(get, "EmpiricalKernel", {n: like(kernels[n][path], given) for n in names})
            for path in sides[0].call.shapes
        }
        return sides[0].call.nested(results)

    return compute


def _outputs(
    sides: Sequence[Bound], trace_axes: Axes, diagonal_axes: Axes
) -> Iterator[tuple[str, Arrangement, slice, slice]]:
    """Yield each output's path, its kernel's layout, and its columns on the left and the right."""
    for side in sides:
        side.learn_shapes()
    left, right = sides[0].call, sides[-1].call
    forms = [{p: (axis, len(s)) for p, (axis, s) in call.shapes.items()} for call in (left, right)]
    if forms[0] != forms[1]:
        raise NTKValueError("ntk: x1 and x2 give outputs that differ in their nests or their axes.")
    for path, (axis, _) in left.shapes.items():
        one, other = ((len(call.rows[0]), *call.shapes[path][1]) for call in (left, right))
        axes = Arrangement.of(one, other, axis, trace_axes, diagonal_axes)
        yield path, axes, left.columns()[path], right.columns()[path]


def _nngps(sides: list[Bound], trace_axes: Axes, diagonal_axes: Axes) -> dict[str, Tensor]:
    def evaluate(side: Bound) -> Tensor:
        extractor = Extractor(side, side.weights.named, trace=False)
        batch = extractor.batch(side.x, side.call.name)
        return extractor.sandboxed(lambda runner: runner.first(batch)[0].output.detach(), batch)

    y = list(map(evaluate, sides))
    with ordinary_torch(y[0].device):
        return {
            path: axes.outer(y[0][:, ours].reshape(axes.left), y[-1][:, theirs].reshape(axes.right))
            for path, axes, ours, theirs in _outputs(sides, trace_axes, diagonal_axes)
        }


def _ntks(sides: list[Bound], trace_axes: Axes, diagonal_axes: Axes) -> dict[str, Tensor]:
    gram, kernels = gram_between(sides, lasting=True), {}
    for path, axes, ours, theirs in _outputs(sides, trace_axes, diagonal_axes):
        left = _SomeOutputs.of(gram.left, ours)
        right = left if len(sides) == 1 else _SomeOutputs.of(gram.right, theirs)
        kernels[path] = _arranged(gram.between(left, right), axes)
    return kernels


_KERNELS = {"ntk": _ntks, "nngp": _nngps}


@dataclasses.dataclass(frozen=True, eq=False)
class _SomeOutputs(Jacobian):
    """Views the rows of a Jacobian that belong to a range of each sample's outputs."""

    whole: Jacobian
    chosen: slice

    @staticmethod
    def of(whole: Jacobian, chosen: slice) -> Jacobian:
        if chosen == slice(0, whole.outputs):
            return whole
        return _SomeOutputs(
            whole.output[:, chosen], whole.parameters, whole.coverage, whole, chosen
        )

    @property
    def ranges(self) -> list[slice]:
        return self.whole.ranges

    def block(self, samples: slice) -> Held:
        return self.whole.block(samples).select(outputs=self.chosen)

    def cost(self) -> Cost:
        return self.whole.cost()


def _arranged(gram: Gram, axes: Arrangement) -> Tensor:
    """Compute one output's NTK by the cheapest reduction that has all the entries it needs."""

    def dense(reduction: str) -> Tensor:
        return dataclasses.replace(gram, reduction=reduction).dense()

    outputs = set(range(1, len(axes.left)))
    if axes.is_paired(0):
        return axes.from_blocks(_same_sample_blocks(gram, axes))
    if outputs <= axes.traced:
        return dense("trace") if axes.divisor == 1 else dense("trace").div_(axes.divisor)
    if outputs <= axes.diagonal:
        return axes.from_diagonal(dense("diagonal"))
    return axes.from_blocks(dense("full"))


def _same_sample_blocks(gram: Gram, axes: Arrangement) -> Tensor:
    """Return each sample's kernel with its counterpart, (N, O, O), in time linear in N.

    Only the pairs of outputs that `axes` will read are filled.
    """
    left = gram.left
    blocks = left.output.new_zeros(left.samples, left.outputs, gram.right.outputs)
    paired = [axis - 1 for axis in range(1, len(axes.left)) if axes.is_paired(axis)]
    entries = (enumerate(np.ndindex(shape[1:])) for shape in (axes.left, axes.right))
    pairs = [
        (a, b)
        for (a, one), (b, other) in itertools.product(*entries)
        if all(one[axis] == other[axis] for axis in paired)
    ]
    for span, one, other in gram.diagonal_blocks():
        for a, b in pairs:
            ours, theirs = (
                one.select(outputs=slice(a, a + 1)),
                other.select(outputs=slice(b, b + 1)),
            )
            gram.add_diagonal(ours, theirs, blocks[span, a, b, None])
    return blocks


def empirical_ntk_vp_fn(
    f: Function, x1: Any, x2: Any, params: Any, **apply_fn_kwargs: Any
) -> Function:
    """Make a function that multiplies by the empirical NTK of `f`, without forming it.

    Args:
        f: `f(params, x, **kwargs)`, as for `empirical_ntk_fn`.
        x1: The N samples of the kernel's rows.
        x2: The M samples of its columns. None means x1.
        params: The tensors to differentiate by.
        apply_fn_kwargs: Keywords for `f`. A tuple of two is split between x1 and x2.

    Returns:
        `ntk_vp_fn(cotangents)`, which takes a tensor or nest shaped like `f(params, x2)` and gives
        one shaped like `f(params, x1)`. It takes no mean, and every output acts on every other.

    >>> import torch
    >>> from ntkit.compat.neural_tangents import empirical_ntk_vp_fn
    >>> x = torch.tensor([[1.0], [2.0]])
    >>> empirical_ntk_vp_fn(lambda w, x: x @ w, x, None, torch.ones(1))(torch.ones(2)).tolist()
    [3.0, 6.0]
    """
    sides = bind(f, x1, x2, params, apply_fn_kwargs)
    gram = gram_between(sides, lasting=True)
    for side in sides:
        side.learn_shapes()
    left, right = sides[0].call, sides[-1].call

    def ntk_vp_fn(cotangents: Any) -> Any:
        nest = as_input(cotangents) if list(right.shapes) == [""] else cotangents
        given = {path: v for path, v in leaves_by_path(nest).items() if v is not None}
        if given.keys() != right.shapes.keys():
            wanted = ", ".join(f"cotangents{path}" for path in right.shapes)
            raise NTKValueError(f"ntk: like f's output, cotangents must hold just {wanted}.")
        columns = []
        for path, (_, shape) in right.shapes.items():
            v = as_tensor(given[path], "ntk", name := f"cotangents{path}").detach()
            if v.shape != (gram.right.samples, *shape):
                raise NTKValueError(
                    f"ntk: {name} has shape {tuple(v.shape)}, and must be "
                    f"{(gram.right.samples, *shape)}."
                )
            require_finite(v, "ntk", name)
            columns.append(v.to(gram.right.output).unsqueeze(-1).flatten(1))
        product = gram.matmul(torch.cat(columns, 1).reshape(-1, 1)).view(gram.left.output.shape)
        results = {
            path: product[:, span].reshape(len(product), *left.shapes[path][1])
            for path, span in left.columns().items()
        }
        return left.nested({path: like(y, first_array(nest)) for path, y in results.items()})

    return ntk_vp_fn
