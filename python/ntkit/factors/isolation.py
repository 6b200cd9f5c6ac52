"""Evaluating a model without being affected by the caller's modes, and leaving it as it was."""

import operator
import threading
from collections.abc import Iterable, Iterator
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

    Given a `dtype`, a module's floating tensors are replaced by copies in it. A function's are not,
    since its modules come to light only as it calls them.
    """

    def __init__(self, model: object, dtype: torch.dtype | None, device: torch.device) -> None:
        self._model, self._dtype, self._device = model, dtype, device
        self._stack = ExitStack()
        self._tables: list[tuple[Any, dict[str, Any]]] = []
        self._modules: dict[int, nn.Module] = {}
        self._copies: dict[int, Tensor] = {}
        self._originals: dict[int, Tensor] = {}
        self._thread = threading.get_ident()

    def __enter__(self) -> "Borrowed":
        with ExitStack() as stack:
            stack.callback(self._give_back, torch.get_rng_state())
            if self._device.type not in ("cpu", "meta"):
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

    @property
    def modules(self) -> Iterable[nn.Module]:
        return self._modules.values()

    def original(self, tensor: Tensor) -> Tensor:
        """The user's tensor that this one stands in for, or else itself."""
        return self._originals.get(id(tensor), tensor)

    def _meet(self, module: nn.Module, _: object) -> None:
        if threading.get_ident() == self._thread and id(module) not in self._modules:
            self._borrow(module, None)

    def _borrow(self, module: nn.Module, dtype: torch.dtype | None) -> None:
        self._modules[id(module)] = module
        tables: tuple[Any, ...] = (vars(module), module._parameters, module._buffers)
        for table in tables:
            saved = table.copy() if isinstance(table, dict) else dict(table.items())  # Scripted.
            self._tables.append((table, saved))
            is_buffers = table is module._buffers
            for key, value in saved.items() if is_buffers or dtype else ():
                if isinstance(value, Tensor):
                    wanted = dtype if dtype and value.is_floating_point() else value.dtype
                    if is_buffers or wanted != value.dtype:
                        table[key] = self._copy(value, wanted)

    def _give_back(self, random_state: Tensor) -> None:
        torch.set_rng_state(random_state)
        for table, saved in self._tables:
            if len(table) == len(saved) and all(map(operator.is_, table.values(), saved.values())):
                continue
            for key in set(table.keys()) - saved.keys():
                del table[key]
            for key, value in saved.items():
                table[key] = value

    def _copy(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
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
