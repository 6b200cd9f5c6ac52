"""Suspending torch's switches that round float32 products to TF32 or bfloat16.

The switches belong to the whole process. Other threads get full precision meanwhile.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

_FULL = ("none", "ieee")
_BACKENDS: Any = torch.backends
# From torch 2.9, each library has switches of its own beside the one for all matrix products.
_HAS_SWITCHES = hasattr(_BACKENDS, "fp32_precision")
_PRODUCT_SWITCHES = (_BACKENDS.cuda.matmul, _BACKENDS.mkldnn.matmul) if _HAS_SWITCHES else ()


class _FullProducts:
    """The first thread to enter changes the switches, and the last to leave puts them back."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._restore: Callable[[], None] | None = None

    def __enter__(self) -> None:
        with self._lock:
            if self._restore is None and _products_are_lowered():
                self._restore = _raise_products()
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if self._users == 0 and self._restore is not None:
                restore, self._restore = self._restore, None
                restore()


FULL_PRODUCTS = _FullProducts()


def _products_are_lowered() -> bool:
    if _HAS_SWITCHES:
        return any(switch.fp32_precision not in _FULL for switch in _PRODUCT_SWITCHES)
    return torch.get_float32_matmul_precision() != "highest" or _BACKENDS.cuda.matmul.allow_tf32


def _raise_products() -> Callable[[], None]:
    """Both kinds of switch are set, because torch raises an error where they disagree."""
    before = [switch.fp32_precision for switch in _PRODUCT_SWITCHES]
    for switch in _PRODUCT_SWITCHES:
        switch.fp32_precision = "ieee"
    overall = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")

    def restore() -> None:
        torch.set_float32_matmul_precision(overall)
        for switch, value in zip(_PRODUCT_SWITCHES, before, strict=True):
            switch.fp32_precision = "none"  # A value that was inherited stays inherited.
            if switch.fp32_precision != value:
                switch.fp32_precision = value

    return restore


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
    # The public attribute refuses once `torch.backends.disable_global_flags()` has been called.
    enable = torch._C._set_cudnn_enabled if on_gpu else torch._C._set_mkldnn_enabled
    try:
        enable(False)
        yield
    finally:
        enable(before)
