"""Measures time, error and peak memory, and the machine's own GEMM rate and bandwidth."""

import platform
import random
import re
import statistics
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from ntkit.backend.choice import choose_backend
from ntkit.backend.diagnosis import versions
from ntkit.memory import return_freed_memory

T = TypeVar("T")
_CPU = torch.device("cpu")


def finished(call: Callable[[], T], device: torch.device) -> Callable[[], T]:
    """Wrap a call so that it returns only when the device is done."""

    def waiting() -> T:
        result = call()
        torch.cuda.synchronize(device)
        return result

    return waiting if device.type == "cuda" else call


def compare(actual: Tensor, expected: Tensor, dtype: torch.dtype) -> tuple[float, bool]:
    """Return the largest error over the largest entry, and whether `dtype` rounding explains it."""
    error = float((actual - expected).abs_().max() / expected.abs().max())
    return error, error < 1000 * torch.finfo(dtype).eps


def median_seconds(
    calls: Mapping[str, Callable[[], object]],
    rounds: int,
    repeats: int | Mapping[str, int] = 1,
    rest: float = 0.15,
) -> dict[str, float]:
    """Return each call's median time over `rounds` turns of `repeats` calls.

    Taking turns spreads a slow spell of the machine over all calls. The order is shuffled, because
    each is affected by the state that the last left memory in. A call that returns a float has
    timed itself. Freeing a result is not timed.
    """
    shuffler = random.Random(0)
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in shuffler.sample(list(calls.items()), len(calls)):
            time.sleep(rest)  # The last call's BLAS threads are still spinning.
            for _ in range(repeats if isinstance(repeats, int) else repeats.get(name, 1)):
                start = time.perf_counter()
                result = call()
                times[name].append(result if type(result) is float else time.perf_counter() - start)
                del result
    return {name: statistics.median(values) for name, values in times.items()}


class Gemms:
    """Offers each library's square matrix product (GEMM) to be timed, into memory that it owns."""

    def __init__(self, dtype: torch.dtype, device: torch.device = _CPU, size: int = 0) -> None:
        self._size = size or (2048 if device.type == "cpu" else 8192)
        a, b, c = (
            torch.ones(3, self._size, self._size, dtype=dtype, device=device).cumsum_(2).sin_()
        )
        self.calls: dict[str, Callable[[], object]] = {
            "torch GEMM": finished(partial(torch.mm, a, b, out=c), device)
        }
        if device.type == "cpu":
            self.calls["NumPy GEMM"] = partial(np.matmul, a.numpy(), b.numpy(), out=c.numpy())

    def rate(self, seconds: Mapping[str, float]) -> float:
        """Return the operations a second of the faster library, given each one's time."""
        return 2 * self._size**3 / min(seconds[name] for name in self.calls)


def write_bandwidth(device: torch.device) -> float:
    """Return the bytes a second that can be written to a buffer too large for any cache."""
    buffer = torch.zeros(2**26, dtype=torch.float32, device=device)
    call = finished(partial(buffer.fill_, 1), device)
    return buffer.nbytes / median_seconds({"fill": call}, 5, rest=0)["fill"]


def with_peak(call: Callable[[], T], device: torch.device) -> tuple[T, int | None]:
    """Return the call's result and the most bytes that it added; None outside Linux and CUDA."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        held = torch.cuda.memory_allocated(device)
        return call(), torch.cuda.max_memory_allocated(device) - held
    try:
        return_freed_memory()
        Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
        held = resident_bytes()
    except OSError:
        return call(), None
    return call(), max(resident_bytes(peak=True) - held, 0)


def resident_bytes(peak: bool = False, process: int | str = "self") -> int:
    """Return a Linux process's resident memory, now or at its `peak`."""
    status = Path(f"/proc/{process}/status").read_text()
    return 1024 * int(re.findall(rf"{'VmHWM' if peak else 'VmRSS'}:\s*(\d+) kB", status)[0])


def machine(device: torch.device = _CPU) -> dict[str, Any]:
    """Describe the device, backend, threads and library versions that a benchmark runs on."""
    name = platform.processor() or platform.machine()
    with suppress(OSError, IndexError):
        name = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    return {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else name,
        "backend": choose_backend("auto", device).label,
        "threads": torch.get_num_threads(),
        **versions(),
    }
