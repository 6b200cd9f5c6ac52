"""Builds a user's network from their function."""

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from ntkit.arrays import dtype_name
from ntkit.errors import NTKTypeError, NTKValueError
from ntkit.index_guard import indices_in_range
from ntkit.torch_internals import apply_to_tensors

Factory: TypeAlias = Callable[..., nn.Module] | nn.Module


def _accepts(factory: Factory, name: str) -> bool:
    return not isinstance(factory, nn.Module) and name in inspect.signature(factory).parameters


def require_argument(caller: str, factory: Factory, name: str) -> None:
    if not _accepts(factory, name):
        raise NTKValueError(
            f"{caller}: to set {name}, the model must be a function with an argument of that name, "
            f"as in `def make({name}): ...`."
        )


def build(caller: str, factory: Factory, offers: Mapping[str, Any], seed: int) -> nn.Module:
    """Build a new module in eval mode. The factory gets the `offers` that it has arguments for."""
    if isinstance(factory, nn.Module):
        return copy_of(factory).eval()
    with torch.random.fork_rng(devices=range(torch.cuda.device_count())):
        torch.manual_seed(seed)
        made = factory(**{name: value for name, value in offers.items() if _accepts(factory, name)})
    if not isinstance(made, nn.Module):
        raise NTKTypeError(
            f"{caller}: the model's factory must return an nn.Module, not {type(made).__name__}."
        )
    return copy_of(made).eval()  # It may give the same one each time.


def copy_of(model: nn.Module) -> nn.Module:
    """Deep-copy a module, even one with a computed tensor, as `weight_norm` leaves, which
    `deepcopy` alone refuses."""
    held = (tensor for module in model.modules() for tensor in _held(module))
    return copy.deepcopy(model, {id(t): t.detach().clone() for t in held if not t.is_leaf})


def convert(model: nn.Module, dtype: torch.dtype, device: torch.device) -> nn.Module:
    """Move a module to a dtype and device, in place. Unlike `Module.to`, this also converts its
    complex tensors and the tensors that it keeps as plain attributes."""

    def converted(tensor: Tensor) -> Tensor:
        real = dtype if tensor.is_floating_point() else None
        return tensor.to(device, dtype.to_complex() if tensor.is_complex() else real)

    for module in model.modules():
        for tensor in _held(module):
            moved = converted(tensor.data).requires_grad_(tensor.requires_grad)
            torch.utils.swap_tensors(tensor, moved)
    return apply_to_tensors(model, converted)


def _held(value: object) -> Iterator[Tensor]:
    """Yield a module's own tensors other than parameters, even from inside lists and dicts."""
    items = vars(value) if isinstance(value, nn.Module) else value
    if isinstance(items, dict | list | tuple):
        for item in items.values() if isinstance(items, dict) else items:
            if isinstance(item, Tensor) and not isinstance(item, nn.Parameter):
                yield item
            elif not isinstance(item, nn.Module):
                yield from _held(item)


class Rows(nn.Module):
    """Wraps a user's network so that its output is always (samples, outputs)."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        output = self.model(x)
        output = output[0] if isinstance(output, tuple | list) else output
        if not isinstance(output, Tensor):
            raise NTKTypeError(f"the model returns {type(output).__name__}, and not a tensor.")
        if len(x) > 1 and output.shape[:1] != (len(x),) and output.shape[:2] != (1, len(x)):
            raise NTKValueError(
                f"the model's output has shape {tuple(output.shape)}, for {len(x):,} points."
            )
        return output.reshape(len(x), -1)


def outputs_on(caller: str, model: nn.Module, x: Tensor) -> int:
    """Run the model on x and count its outputs. Raise, with the cause, if it cannot take x."""
    try:
        with indices_in_range(x.device):
            return int(Rows(model)(x).shape[1])
    except (NTKTypeError, NTKValueError):
        raise
    except Exception as error:
        hint = ". Its code must not name a dtype, as x.float() does." * ("dtype" in str(error))
        raise NTKValueError(
            f"{caller}: the model fails on {dtype_name(x.dtype)} points of shape {tuple(x.shape)}: "
            f"{type(error).__name__}: {error}{hint}"
        ) from error
