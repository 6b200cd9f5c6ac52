"""Evaluating a model without being affected by the caller's modes, and leaving it as it was."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

# Held while a model is read or evaluated: its tensors may be swapped, and the random state is
# shared by all threads. The kernel itself is assembled outside it.
MODEL_LOCK = threading.RLock()


@contextmanager
def ordinary_torch(device: torch.device) -> Iterator[None]:
    """Suspend the caller's no_grad, inference mode and autocast."""
    with ExitStack() as stack:
        if torch.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(False))
        if not torch.is_grad_enabled():
            stack.enter_context(torch.enable_grad())
        if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
            stack.enter_context(torch.autocast(device.type, enabled=False))
        yield


class Borrowed:
    """A context in which a model runs on copies of its buffers. At its end every module's
    attributes, and torch's random state, are put back.

    A module's floating tensors are also replaced by copies in `dtype`. A function's are not,
    since its modules come to light only as it calls them.
    """

    def __init__(self, model: object, dtype: torch.dtype | None, device: torch.device) -> None:
        self._model, self._dtype, self._device = model, dtype, device
        self._stack = ExitStack()
        self._modules: dict[int, nn.Module] = {}
        self._copies: dict[int, Tensor] = {}
        self._originals: dict[int, Tensor] = {}
        self._thread = threading.get_ident()
        self.converted = False

    def __enter__(self) -> "Borrowed":
        with ExitStack() as stack:
            self._stack = stack
            stack.callback(torch.set_rng_state, torch.get_rng_state())
            if self._device.type != "cpu":
                forked = torch.random.fork_rng([self._device], device_type=self._device.type)
                stack.enter_context(forked)
            if isinstance(self._model, nn.Module):
                for module in self._model.modules():
                    self._borrow(module, self._dtype)
            else:
                owner = getattr(self._model, "__self__", None)  # As in ntk(net.forward, x).
                if isinstance(owner, nn.Module):
                    self._borrow(owner, None)
                stack.enter_context(nn.modules.module.register_module_forward_pre_hook(self._meet))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def original(self, tensor: Tensor) -> Tensor:
        """The user's tensor that this one stands in for, or else itself."""
        return self._originals.get(id(tensor), tensor)

    def _meet(self, module: nn.Module, _: object) -> None:
        if threading.get_ident() == self._thread:
            self._borrow(module, None)

    def _borrow(self, module: nn.Module, dtype: torch.dtype | None) -> None:
        if id(module) in self._modules:
            return
        self._modules[id(module)] = module
        for table in (vars(module), module._parameters, module._buffers):
            saved = dict(table.items())
            self._stack.callback(_restore, table, saved)
            for key, value in saved.items():
                if Tensor in type(value).__mro__:  # isinstance is slow for all that is no tensor.
                    convert = value.is_floating_point() and dtype not in (None, value.dtype)
                    if convert or table is module._buffers:
                        self.converted |= convert
                        table[key] = self._copy(value, dtype if convert else value.dtype)

    def _copy(self, tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
        if id(tensor) not in self._copies:  # Tied tensors stay tied.
            copy = tensor.to(dtype, copy=True)
            if isinstance(tensor, nn.Parameter):
                copy = nn.Parameter(copy.detach(), tensor.requires_grad)
            elif tensor.is_leaf:
                copy = copy.detach().requires_grad_(tensor.requires_grad)
            for hook in (tensor._backward_hooks or {}).values() if tensor.is_leaf else ():
                copy.register_hook(hook)
            self._copies[id(tensor)], self._originals[id(copy)] = copy, tensor
        return self._copies[id(tensor)]


def _restore(table: Any, saved: dict[str, Any]) -> None:
    for key, value in list(table.items()):
        if key not in saved:
            del table[key]
        elif value is not saved[key]:
            table[key] = saved[key]
