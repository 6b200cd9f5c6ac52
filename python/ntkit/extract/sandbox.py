"""Runs a model so that the user's model, and the process, stay as they were."""

import os
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules import module as all_modules

from ntkit import torch_internals as internals
from ntkit.errors import NTKValueError
from ntkit.extract.batch import Batch
from ntkit.extract.modules import Changes, Copier, lend
from ntkit.extract.randomness import Draws
from ntkit.extract.selection import Selection
from ntkit.extract.stand_ins import StandIns
from ntkit.full_precision import ordinary_torch, plain_operations
from ntkit.index_guard import indices_in_range

T = TypeVar("T")

# These need stand-ins in their own tables. No mode sees inside TorchScript, and DataParallel has to
# stay on one device.
BORROWERS = (torch.jit.ScriptModule, nn.DataParallel)


def shielded(work: Callable[[], T], *undoers: Callable[[], object]) -> T:
    """Call `work`, and then put this thread's modes back and call `undoers`, even after Ctrl-C.

    An interrupt can land in the very code that cleans up. So that code runs twice, and must be
    harmless the second time: one interrupt cannot cut both short.
    """
    undoers = (internals.mode_restorer(), *undoers)
    try:
        try:
            return work()
        except BaseException as stop:
            if not isinstance(stop, Exception):
                # A context manager that was left half way finishes when its frame goes: now.
                traceback.clear_frames(stop.__traceback__)
            raise
        finally:
            for undo in undoers:
                undo()
    finally:
        for undo in undoers:
            undo()


class Sandbox:
    """Hosts one evaluation of a model, which may call it several times."""

    # One thread evaluates at a time, since torch's switches and generators belong to the process.
    _lock = threading.RLock()
    _open: "set[Sandbox]" = set()  # noqa: RUF012

    def __init__(
        self,
        model: Callable[..., Any],
        selection: Selection,
        stand_ins: StandIns,
        draws: Draws,
        as_copy: bool,
    ) -> None:
        """If `as_copy`, a module runs as a copy of itself, where that cannot change its results."""
        self._as_copy = as_copy
        self.model, self.stand_ins, self.draws, self._selection = model, stand_ins, draws, selection
        self._thread, self._changes = threading.get_ident(), Changes()
        self._copier = Copier(stand_ins.of)
        self._twin: Callable[..., Any] | None = None  # What is called.
        self._cached: set[object] = set()  # The user's own keys in torch's cache of weights.
        self._calling = False
        self._recomputing: nn.Module | None = None
        self._met: set[tuple[int, ...]] = set()  # Ids of each module called, and its parameters.
        self._hooked = False  # Whether any of them has a forward hook.
        # If set, it is told of each module's call: the user's module, its input, and its result,
        # which is None before the call.
        self.observer: Callable[[nn.Module, Any, Any], None] | None = None

    def run(self, work: Callable[[], T], device: torch.device) -> T:
        """Call `work`, which calls the model through `call`."""

        def prepared() -> T:
            self._open.add(self)
            all_modules.register_module_forward_pre_hook(self._enter)
            all_modules.register_module_forward_hook(self._leave, always_call=True)
            with ordinary_torch(device), plain_operations(device):
                return work()

        with self._lock:
            self._cached = set(internals.cached_weights())
            return shielded(prepared, self._close, self.draws.take_back)

    def _close(self) -> None:
        internals.remove_global_hooks((self._enter, self._leave))
        self._undo()
        self._open.discard(self)

    def _undo(self) -> None:
        self._changes.undo()
        # A weight that was cached from stand-ins would cut the user's own off from its gradient.
        cache = internals.cached_weights()
        for key in cache.keys() - self._cached:
            cache.pop(key, None)

    @staticmethod
    def is_own_hook(hook: object) -> bool:
        """Such a hook does nothing on any thread but its own."""
        return isinstance(getattr(hook, "__self__", None), Sandbox)

    def met_hooks(self) -> bool:
        """Return whether a hook of the user's has seen any module's call."""
        return self._hooked or not all(map(self.is_own_hook, internals.forward_hooks()))

    @classmethod
    def after_fork(cls) -> None:
        """The other threads do not exist in a child, and will never leave their sandboxes."""
        cls._lock = threading.RLock()
        for sandbox in [one for one in cls._open if one._thread != threading.get_ident()]:
            sandbox._close()

    def call(self, batch: Batch, mode: AbstractContextManager[Any] | None = None) -> Any:
        """Call the model on stand-ins. State that it keeps lasts until `rewind`. A function `mode`
        sees the model's own calls, before any tensor is replaced."""
        (args, kwargs), device = batch.arguments(), batch.device
        if self._twin is None:
            self._twin = self._copier(self.model) if self._as_copy else self.model
            if self._copier.left:
                self._copier, self._twin = Copier(self.stand_ins.of), self.model
        self.stand_ins.leave_alone((args, kwargs))
        self.stand_ins.steps, self.stand_ins.hooked = 0, False
        watching = self.draws if self.draws.are_unexplained() else nullcontext()
        try:
            self._calling = True
            inner = mode or nullcontext()
            with _uncompiled(), indices_in_range(device), watching, self.stand_ins, inner:
                output = self._twin(*args, **kwargs)
        finally:
            self._calling = False
        return self.stand_ins.swap(output)

    def rewind(self) -> None:
        """Put the model's state back as it was at first."""
        if self._twin is not None:
            self._undo()
            self.stand_ins.rewind()
            self._copier, self._twin = Copier(self.stand_ins.of), None

    def _enter(self, module: nn.Module, args: Any) -> None:
        if threading.get_ident() != self._thread:
            return
        if not self._calling and self._recomputing is None:  # A checkpoint, in a backward pass.
            self._recomputing = module
            self.stand_ins.__enter__()
        original = self._copier.originals.get(id(module))
        if original is None and not self._changes.covers(module):
            internals.unobserved(self._meet, module)
        held = (id(module), *map(id, internals.tables_of(module)[0].values()))
        if self._calling:
            self._met.add(held)
            self._hooked = self._hooked or bool(internals.forward_hooks(module))
        elif held not in self._met and any(met[0] == id(module) for met in self._met):
            raise NTKValueError(
                f"ntk: a checkpoint recomputes {type(module).__name__} on other parameters than "
                "its forward pass had, as happens inside functional_call. Turn checkpointing off."
            )
        if self.observer is not None:
            self.observer(module if original is None else original, args, None)

    def _meet(self, root: nn.Module) -> None:
        """Prepare for the call of one of the user's own modules."""
        modules = list(root.modules())
        tensors = [
            t for m in modules for table in internals.tables_of(m)[:2] for t in table.values()
        ]
        if not all(t is None or self._selection.claims(t) for t in tensors):
            self._selection.offer(root, is_users=self.stand_ins.can_copy)
        if any(map(nn.parameter.is_lazy, tensors)):
            require_initialised(dict(root.named_parameters()))
        self._changes.begin(modules)
        for module in modules:
            if isinstance(module, BORROWERS):
                lend(module, module, self.stand_ins.of)

    def _leave(self, module: nn.Module, args: Any, result: Any) -> None:
        if threading.get_ident() != self._thread:
            return
        if self.observer is not None and result is not None:
            self.observer(self._copier.originals.get(id(module), module), args, result)
        self._changes.end(module)
        if self._recomputing is module:
            self._recomputing = None
            self.stand_ins.__exit__(None, None, None)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=Sandbox.after_fork)


def require_initialised(parameters: dict[str, Tensor] | dict[str, nn.Parameter]) -> None:
    if lazy := [name for name, tensor in parameters.items() if nn.parameter.is_lazy(tensor)]:
        raise NTKValueError(f"ntk: '{lazy[0]}' is not initialised. Call the model first.")


@contextmanager
def _uncompiled() -> Iterator[None]:
    """Compiled code is one opaque node of the graph, so the code it came from is run instead."""
    with ExitStack() as stack:
        stack.enter_context(torch.jit.optimized_execution(False))  # type: ignore[attr-defined]
        if "torch._dynamo" in sys.modules:
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", ".*when there are global hooks")  # Those are ours.
            if hasattr(torch.compiler, "set_stance"):
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            else:  # torch 2.5 then tries to compile our hooks, and gives up.
                warnings.filterwarnings("ignore", "Graph break due to unsupported builtin")
        yield
