"""Evaluating a model without being affected by the caller's modes, and leaving it as it was."""

import operator
import random
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ntkit.arrays import equal_pairs
from ntkit.full_precision import FULL_PRODUCTS

# Held while a model is read or evaluated: its tensors may be swapped, and the random state is
# shared by all threads. The kernel itself is assembled outside it.
MODEL_LOCK = threading.RLock()


@contextmanager
def ordinary_torch(device: torch.device) -> Iterator[None]:
    """Suspend the caller's no_grad, inference mode, autocast and TF32."""
    with FULL_PRODUCTS, ExitStack() as stack:
        if torch.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(False))
        if not torch.is_grad_enabled():
            stack.enter_context(torch.enable_grad())
        if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
            stack.enter_context(torch.autocast(device.type, enabled=False))
        if device.type != "cpu":  # Autograd's own thread for the device has no context at first.
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        yield


def python_random_state() -> object:
    """Changes whenever Python's or NumPy's global generator is drawn from."""
    numpy_state: Any = np.random.get_state(legacy=False)["state"]
    return random.getstate(), [np.asarray(part).tobytes() for part in numpy_state.values()]


_EVERY_MODULES = frozenset(vars(nn.Module()))


class Attributes:
    """Modules' attributes, and the items of their lists and dicts, to be put back later."""

    def __init__(self) -> None:
        self._tables: list[tuple[Any, dict[Any, Any]]] = []
        self._lists: list[tuple[list[Any], list[Any]]] = []

    def save(self, module: nn.Module) -> None:
        own = vars(module)
        tables: list[Any] = [own, module._parameters, module._buffers]
        for key in own.keys() - _EVERY_MODULES:
            if isinstance(value := own[key], dict):
                tables.append(value)
            elif isinstance(value, list):
                self._lists.append((value, value.copy()))
        # A scripted module's tables are not dicts.
        self._tables += [(t, t.copy() if type(t) is dict else dict(t.items())) for t in tables]

    def keep_changes_since(self, table: dict[str, Any], then: dict[str, Any]) -> None:
        """What has been put in the table since `then` is to stay there."""
        for saved in (saved for own, saved in self._tables if own is table):
            saved.update({key: now for key, now in table.items() if now is not then.get(key)})

    def restore(self) -> None:
        for items, before in self._lists:
            items[:] = before
        for table, saved in self._tables:
            if len(table) == len(saved) and all(map(operator.is_, table.values(), saved.values())):
                continue
            for key in set(table.keys()) - saved.keys():
                del table[key]
            for key, value in saved.items():
                table[key] = value


class Borrowed:
    """A context in which a model runs on copies of its buffers. At its end every module's
    attributes and parameters, and torch's random state, are put back.

    Given a `dtype`, a module's floating tensors are replaced by copies in it. A function's are
    not, since its modules come to light only as it calls them.
    """

    def __init__(self, model: object, dtype: torch.dtype | None, device: torch.device) -> None:
        self._model, self._dtype, self._device = model, dtype, device
        self._stack = ExitStack()
        self._attributes = Attributes()
        self._values: list[tuple[Tensor, Tensor, Tensor]] = []  # Parameter, its memory, a copy.
        self._grads: list[tuple[Tensor, Tensor | None]] = []
        self._modules: dict[int, nn.Module] = {}  # Held, so that no id is reused.
        self._copies: dict[int, Tensor] = {}
        self._originals: dict[int, Tensor] = {}
        self._thread = threading.get_ident()
        # Modules that a function has called, and their tensors' tables as each call left them.
        self._met: dict[int, list[tuple[dict[str, Any], dict[str, Any]]]] = {}

    def __enter__(self) -> "Borrowed":
        with ExitStack() as stack:
            stack.callback(self._give_back, torch.get_rng_state())
            if self._device.type != "cpu":
                forked = torch.random.fork_rng([self._device], device_type=self._device.type)
                stack.enter_context(forked)
            self._borrow_model()
            stack.enter_context(nn.modules.module.register_module_forward_pre_hook(self._meet))
            leave = nn.modules.module.register_module_forward_hook(self._leave, always_call=True)
            stack.enter_context(leave)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def original(self, tensor: Tensor) -> Tensor:
        """The user's tensor that this one stands in for, or else itself."""
        return self._originals.get(id(tensor), tensor)

    def rewind(self) -> None:
        """Put the modules back as they were at first, on new copies of their buffers."""
        with torch._C.DisableTorchFunction():
            self._restore()
            self._attributes, self._values, self._grads, self._met = Attributes(), [], [], {}
            self._modules = {}
            self._copies = {key: t for key, t in self._copies.items() if t.requires_grad}
            self._originals = {id(t): self._originals[id(t)] for t in self._copies.values()}
            self._borrow_model()

    def _borrow_model(self) -> None:
        owner = getattr(self._model, "__self__", None)  # As in ntk(net.forward, x).
        if isinstance(self._model, nn.Module):
            self._borrow(self._model, self._dtype)
        elif isinstance(owner, nn.Module):
            self._borrow(owner, None)

    def _meet(self, module: nn.Module, _: object) -> None:
        if threading.get_ident() == self._thread and id(module) not in self._modules:
            with torch._C.DisableTorchFunction():  # None of this is the model's doing.
                self._borrow(module, None)
            self._met[id(module)] = []

    def _leave(self, module: nn.Module, *_: object) -> None:
        if threading.get_ident() == self._thread and id(module) in self._met:
            tables: list[Any] = [t for m in module.modules() for t in (m._parameters, m._buffers)]
            self._met[id(module)] = [(table, dict(table.items())) for table in tables]

    def _borrow(self, root: nn.Module, dtype: torch.dtype | None) -> None:
        for module in root.modules():
            if id(module) not in self._modules:
                self._borrow_own(module, dtype)

    def _borrow_own(self, module: nn.Module, dtype: torch.dtype | None) -> None:
        self._modules[id(module)] = module
        self._attributes.save(module)
        if isinstance(module, nn.DataParallel):
            module.device_ids = []  # It then calls its module as it is, on one device.
        for parameter in module._parameters.values():
            # Left in place, as the model may hold them elsewhere too; but it may write to them.
            if (
                type(parameter) is nn.Parameter
                and parameter.layout == torch.strided
                and not parameter.is_meta
            ):
                self._values.append((parameter, parameter.data, parameter.data.clone()))
                self._grads.append((parameter, parameter.grad))
                if parameter.grad is not None:  # The model may call backward() itself.
                    parameter.grad = None
        tables: tuple[Any, ...] = (vars(module), module._parameters) if dtype else ()
        for table in (module._buffers, *tables):
            for key, value in list(table.items()):
                if isinstance(value, Tensor) and not nn.parameter.is_lazy(value):
                    wanted = dtype if dtype and value.is_floating_point() else value.dtype
                    wanted = dtype.to_complex() if dtype and value.is_complex() else wanted
                    if table is module._buffers or wanted != value.dtype:
                        table[key] = self._copy(value, wanted)

    def _give_back(self, random_state: Tensor) -> None:
        torch.set_rng_state(random_state)
        self._restore()

    def _restore(self) -> None:
        # torch.func.functional_call lends a module other tensors, and takes them back itself.
        for table, then in (pair for pairs in self._met.values() for pair in pairs):
            if any(now is not then.get(key) for key, now in table.items()):
                self._attributes.keep_changes_since(table, then)
        self._attributes.restore()
        held = self._values[::-1]
        equal = equal_pairs([(memory, values) for _, memory, values in held])
        for (parameter, memory, values), same in zip(held, equal, strict=True):
            if parameter.data_ptr() != memory.data_ptr():
                parameter.data = memory
            if not same:
                memory.copy_(values)
        for parameter, grad in reversed(self._grads):
            if parameter.grad is not grad:
                parameter.grad = grad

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
