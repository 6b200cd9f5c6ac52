"""Offers torchNTK's autograd functions, which take an output that has been computed already.

The model is not run again, so nothing checks that its samples are independent. If they are not,
the result is still the exact kernel of `y` as it was computed.
"""

import torch
from torch import Tensor, nn

from ntkit.errors import NTKTypeError, NTKValueError
from ntkit.kernel.gram import Gram
from ntkit.kernel.request import gram_of_output

__all__ = ["autograd_components_ntk", "autograd_ntk"]


def autograd_ntk(model: nn.Module, y: Tensor) -> Tensor:
    """Compute the empirical NTK of an output that still has its autograd graph.

    Args:
        model: The module that gave `y`. Its trainable parameters count.
        y: One output for each of N samples, (N,) or (N, 1).

    Returns:
        The kernel, (N, N).

    >>> import torch
    >>> from torch import nn
    >>> from ntkit.compat.torchntk import autograd_ntk
    >>> layer = nn.Linear(1, 1)
    >>> autograd_ntk(layer, layer(torch.tensor([[1.0], [2.0]]))).tolist()
    [[2.0, 3.0], [3.0, 5.0]]
    """
    return _gram(model, y).dense()


def autograd_components_ntk(model: nn.Module, y: Tensor) -> dict[str, Tensor]:
    """Compute each trainable parameter's share of `autograd_ntk`.

    Args:
        model: The module that gave `y`. Its trainable parameters count.
        y: One output for each of N samples, (N,) or (N, 1), which still has its autograd graph.

    Returns:
        An (N, N) kernel under each parameter's name. They sum to the whole kernel.

    >>> import torch
    >>> from torch import nn
    >>> from ntkit.compat.torchntk import autograd_components_ntk
    >>> layer = nn.Linear(1, 1)
    >>> autograd_components_ntk(layer, layer(torch.tensor([[2.0]])))
    {'weight': tensor([[4.]]), 'bias': tensor([[1.]])}
    """
    gram = _gram(model, y)
    return {
        name: gram.between(gram.left.only([name])).dense()
        for name, parameter in model.named_parameters()
        if parameter.requires_grad
    }


def _gram(model: nn.Module, y: Tensor) -> Gram:
    if not isinstance(model, nn.Module) or not isinstance(y, Tensor):
        raise NTKTypeError("ntk: expected a module, and the tensor that it returned.")
    if y.ndim == 0 or y.shape[1:] not in ((), (1,)) or y.is_complex():
        raise NTKValueError(f"ntk: y must be real, of shape (N,) or (N, 1), not {tuple(y.shape)}.")
    if not y.requires_grad:
        raise NTKValueError(
            "ntk: y has no graph. Compute it outside no_grad(), and do not detach it."
        )
    with torch.inference_mode(False), torch.enable_grad():
        column = y.reshape(len(y), 1)
    return gram_of_output(model, column)
