"""Suspends the modes and switches under which torch would round or keep no graph.

The TF32 and bfloat16 switches belong to the whole process.
Other threads get full precision meanwhile.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch

from ntkit.torch_internals import enable_dnn_library

_FULL = ("none", "ieee")
_BACKENDS: Any = torch.backends
# From torch 2.9, each library has switches of its own beside the one for all matrix products.
_HAS_SWITCHES = hasattr(_BACKENDS, "fp32_precision")
_PRODUCT_SWITCHES = (_BACKENDS.cuda.matmul, _BACKENDS.mkldnn.matmul) if _HAS_SWITCHES else ()


class _Switches:
    """Holds torch's precision switches at full precision for as long as any thread needs it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holders: set[object] = set()
        self._before: tuple[list[str], str] | None = None

    @contextmanager
    def raised(self) -> Iterator[None]:
        token = object()
        try:
            try:
                with self._lock:
                    self._holders.add(token)
                    if _products_are_lowered():
                        self._raise()
                yield
            finally:
                self._release(token)
        finally:  # Again, since Ctrl-C may have cut the first time short.
            self._release(token)

    def are_full(self) -> bool:
        """Return whether the switches are at full precision by the user's own choice."""
        with self._lock:
            return self._before is None and not _products_are_lowered()

    def after_fork(self) -> None:
        """Release the switches in a child process, where the threads that held them are gone."""
        self._lock, self._holders = threading.Lock(), set()
        self._release(None)

    def _raise(self) -> None:
        """Set full precision on both kinds of switch, since torch raises if they disagree."""
        each = [switch.fp32_precision for switch in _PRODUCT_SWITCHES]
        for switch in _PRODUCT_SWITCHES:
            switch.fp32_precision = "ieee"
        self._before = each, torch.get_float32_matmul_precision()
        torch.set_float32_matmul_precision("highest")

    def _release(self, token: object) -> None:
        self._holders.discard(token)
        if self._before is None:
            return
        with self._lock:
            if self._before is not None and not self._holders:
                torch.set_float32_matmul_precision(self._before[1])
                for switch, value in zip(_PRODUCT_SWITCHES, self._before[0], strict=True):
                    switch.fp32_precision = "none"  # A value that was inherited stays inherited.
                    if switch.fp32_precision != value:
                        switch.fp32_precision = value
                self._before = None


_SWITCHES = _Switches()
full_products = _SWITCHES.raised
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_SWITCHES.after_fork)


@contextmanager
def ordinary_torch(device: torch.device) -> Iterator[None]:
    """Suspend the caller's no_grad, inference mode, autocast and TF32."""
    with full_products(), ExitStack() as stack:
        if torch.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(False))
        if not torch.is_grad_enabled():
            stack.enter_context(torch.enable_grad())
        if _is_autocast(device):
            stack.enter_context(torch.autocast(device.type, enabled=False))
        if device.type != "cpu":  # Autograd's own thread for the device has no context at first.
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        yield


def unrounded(device: torch.device) -> AbstractContextManager[None]:
    """Suspend autocast and TF32 for work that needs no graph. If both are off, this is free."""
    if _SWITCHES.are_full() and not _is_autocast(device):
        return nullcontext()
    return ordinary_torch(device)


def _is_autocast(device: torch.device) -> bool:
    kind = device.type
    return torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)


def _products_are_lowered() -> bool:
    if _HAS_SWITCHES:
        return any(switch.fp32_precision not in _FULL for switch in _PRODUCT_SWITCHES)
    return torch.get_float32_matmul_precision() != "highest" or _BACKENDS.cuda.matmul.allow_tf32


def plain_operations(device: torch.device) -> AbstractContextManager[None]:
    """Leave out cuDNN, or oneDNN if it would round; torch then uses its own operations.

    cuDNN rounds to TF32 by default, hides a recurrent layer's weights in one node, and cannot
    differentiate that layer in eval mode. oneDNN's switches cannot be put back exactly.
    """
    parts = (_BACKENDS.mkldnn.conv, _BACKENDS.mkldnn.rnn) if _HAS_SWITCHES else ()
    if device.type == "cuda" or any(part.fp32_precision not in _FULL for part in parts):
        return without_dnn_library(device)
    return nullcontext()


@contextmanager
def without_dnn_library(device: torch.device) -> Iterator[None]:
    """Turn off cuDNN or oneDNN, whichever serves this device. For one thread at a time."""
    on_gpu = device.type == "cuda"
    before = (_BACKENDS.cudnn if on_gpu else _BACKENDS.mkldnn).enabled
    try:
        enable_dnn_library(on_gpu, False)
        yield
    finally:
        enable_dnn_library(on_gpu, before)
