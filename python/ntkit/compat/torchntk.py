"""torchNTK's autograd functions, which take an output that has been computed already.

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
    """(N, N), by the model's trainable parameters. `y` is (N,) or (N, 1), and has its graph."""
    return _gram(model, y).dense()


def autograd_components_ntk(model: nn.Module, y: Tensor) -> dict[str, Tensor]:
    """Each trainable parameter's own (N, N) kernel, by name. They sum to `autograd_ntk`."""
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
