"""`ntk`: from a model and its inputs to a dense kernel."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from ntkit.arrays import Array, Input, like
from ntkit.errors import NTKTypeError
from ntkit.extract.selection import Params
from ntkit.kernel.differentiable import differentiable_kernel, require_attachable
from ntkit.kernel.direct import chain_kernel
from ntkit.kernel.disk import write_kernel
from ntkit.kernel.partial_file import checked_path
from ntkit.kernel.request import Request
from ntkit.progress import ProgressOption


def ntk(
    model: Callable[..., Any],
    x1: Input,
    x2: Input | None = None,
    *,
    outputs: str = "matrix",
    params: Params = None,
    dtype: torch.dtype | None = None,
    factor_dtype: torch.dtype | None = None,
    out: Array | str | os.PathLike[str] | None = None,
    backend: str = "auto",
    progress: ProgressOption = None,
    independent: bool = True,
    differentiable: bool = False,
) -> Any:
    """Compute the empirical NTK, K[n, m, a, b] = <∂f_a(x1[n])/∂θ, ∂f_b(x2[m])/∂θ>.

    When only products, rows or the diagonal are needed, `Kernel` is far cheaper.

    Args:
        model: A module, or any function from a batch to a tensor with one row per sample. Axes
            after the first are flattened into O outputs, except that (1, N, O) counts as N samples.
            If it returns a tuple or a list, the first item counts. The model is only read.
        x1: N samples, as a tensor or a NumPy array of any real dtype; a dict of them, which the
            model gets as its one argument; or `Inputs`, for a model that takes several.
        x2: M samples. None means x1, at half the cost and with an exactly symmetric result.
        outputs: How the O outputs are laid out. `matrix` is (N·O, M·O), with each sample's outputs
            together. `trace` is (N, M), a sum over the outputs. `diagonal` is (N, M, O), and `full`
            is (N, M, O, O).
        params: The tensors to differentiate by, or a dict of them by name. By default, every
            trainable `nn.Parameter` that the output depends on.
        dtype: The precision of the sums and the result, float32 or float64. By default it is the
            model's, whatever x1's is, or float32 for a half-precision module.
        factor_dtype: The precision at which the model is evaluated. By default, `dtype`.
        out: A tensor or array of the result's shape and dtype, to write to and return. For a
            model on a GPU it may be on the host, and larger than the GPU's memory. Or the path of a
            .npy file: that is written in tiles, resumed if it was cut short, and returned as a
            read-only memory map.
        backend: `auto`, `cpu` or `cuda` (native), or `torch` (portable tiles on any device).
        progress: True or False for a bar, or a function that is told the share done. By default,
            a bar appears on a terminal after two seconds.
        independent: False allows samples to interact, as under BatchNorm in training mode. The
            result is then the exact kernel of this one batch, and x2 cannot be given.
        differentiable: True attaches the result to autograd: to x1, x2, the parameters, and any
            other tensor that requires grad and that the model uses, such as a learnable s. It
            gives first derivatives, needs x1 as a tensor and grad mode, and takes no `out`. A
            model that cannot be differentiated twice is refused.

    Returns:
        A tensor on x1's device, detached unless `differentiable`; or a NumPy array if x1 holds no
        tensor. With `out`, that array, or the file's memory map.

    Raises:
        NTKError: If an argument is bad, or the model has no kernel that can be computed exactly, as
            with active Dropout. It names the cause, and nothing has been written to `out`.

    >>> import torch
    >>> from ntkit import ntk
    >>> layer = torch.nn.Linear(1, 2)
    >>> ntk(layer, torch.tensor([[1.0], [2.0]]), outputs="trace").tolist()
    [[4.0, 6.0], [6.0, 10.0]]
    >>> s = torch.tensor(3.0, requires_grad=True)
    >>> kernel = ntk(lambda x: layer(s * x), torch.ones(1, 1), outputs="trace", differentiable=True)
    >>> kernel.item(), torch.autograd.grad(kernel, s)  # 2 (s² + 1), and 4 s.
    (20.0, (tensor(12.),))
    """
    inputs = {"x": x1} if x2 is None or x2 is x1 else {"x1": x1, "x2": x2}
    if differentiable is not False and not isinstance(differentiable, bool | np.bool_):
        raise NTKTypeError(f"ntk: differentiable must be True or False, not {differentiable!r}.")
    if differentiable:
        require_attachable(inputs, out)
    path = checked_path(out) if out is not None and isinstance(out, str | os.PathLike) else None
    if params is None and path is None and independent is True and not differentiable:
        how = outputs, (dtype, factor_dtype), out, backend, progress
        if (direct := chain_kernel(model, list(inputs.values()), *how)) is not None:
            return direct if out is None else out
    options = outputs, params, dtype, factor_dtype, backend, independent, differentiable
    request = Request(model, inputs, *options)
    if out is None:
        request.require_room()
    if differentiable:
        return differentiable_kernel(request, progress)
    if path is not None:
        return write_kernel(path, request.gram(), progress)
    result = request.dense(out, progress)
    return like(result, x1) if out is None else out
