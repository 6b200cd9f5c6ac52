"""Checks arrays against the free memory before they are allocated."""

import ctypes
import math
import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from numbers import Real
from typing import Any

import numpy as np
import torch

from ntkit.errors import NTKMemoryError, NTKTypeError, NTKValueError

# Asking the system takes as long as a small kernel does, so small requests are not checked.
ALWAYS_FITS = 32 * 2**20
_WORTH_TRYING = 2**31
_HUGE_PAGE = 2 * 2**20
_TRIM_FROM = 2**29
_TRIM_BUDGETS_FROM = 2**22  # A smaller budget is lost in the interpreter's own noise.
_DEFAULT_SHARE = 0.8
_NO_LIMIT = 2**62
_BUDGET = ContextVar("memory_budget", default=math.inf)


@contextmanager
def memory_budget(bytes: float) -> Iterator[None]:
    """Cap the working memory of the calls inside: factors and temporaries, but not results.

    Factors that would exceed it are computed in chunks of samples, and again whenever they are
    needed. A call that cannot keep to it raises, and names the size that it needs.

    Args:
        bytes: The cap, such as 4e9. Without one, a call may use 80% of the free memory.

    Returns:
        A context manager. The cap holds for the current thread, until the `with` block ends.

    >>> import ntkit
    >>> with ntkit.memory_budget(15e6):  # The float64 matrix would take 20 MB.
    ...     kernel = ntkit.Kernel(ntkit.MLP([2, 32, 1]), ntkit.grid(40, 40))
    ...     ntkit.top_eigenpairs(kernel, 2).converged
    True
    """
    if not isinstance(bytes, Real) or isinstance(bytes, bool):
        raise NTKTypeError(
            f"memory_budget: expected a number of bytes, such as 4e9, not {bytes!r}."
        )
    if not bytes > 0:
        raise NTKValueError(f"memory_budget: the number of bytes must be positive, not {bytes}.")
    token = _BUDGET.set(float(bytes))
    try:
        yield
    finally:
        _BUDGET.reset(token)


def working_budget(device: torch.device, share: float = _DEFAULT_SHARE) -> float:
    """Return the bytes that a call may use: `share` of what is free, or the user's cap if less."""
    free = free_bytes(device)
    return min(_BUDGET.get(), math.inf if free is None else share * free)


def chosen_budget() -> float:
    """Return the user's cap in bytes, or infinity. Unlike `working_budget`, this costs no time."""
    return _BUDGET.get()


def worth_trying(device: torch.device) -> int:
    """Return the bytes that a caller may take without asking what is free, if it can recover from
    `torch.OutOfMemoryError`. CUDA's allocator raises that, while a host may end the process."""
    return _WORTH_TRYING if device.type == "cuda" else ALWAYS_FITS


def require_memory(size: int, device: torch.device, what: str, remedy: str) -> None:
    """Raise unless `size` bytes are free on `device`. `what` opens the message."""
    if size <= ALWAYS_FITS:
        return
    free = free_bytes(device)
    if free is not None and size > free:
        raise NTKMemoryError(
            f"{what} needs {format_bytes(size)} and {format_bytes(free)} are free. {remedy}"
        )


def allocate(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Return an uninitialised float32 or float64 tensor, on huge pages if it is large."""
    size = math.prod(shape) * dtype.itemsize
    if size < _HUGE_PAGE or device.type != "cpu":
        return torch.empty(shape, dtype=dtype, device=device)
    if size >= _TRIM_FROM:  # What a capture's graph has freed would add to the peak.
        return_freed_memory()
    # NumPy asks Linux for huge pages and torch does not, which makes the first write six times
    # faster. Only whole, aligned ones are given; the padding beyond them is never touched.
    try:
        raw = np.empty(size + 2 * _HUGE_PAGE, np.uint8)
    except MemoryError as error:
        raise NTKMemoryError(f"ntk: the system refused {format_bytes(size)}.") from error
    start = -raw.ctypes.data % _HUGE_PAGE
    return torch.from_numpy(raw[start : start + size].view(f"f{dtype.itemsize}").reshape(shape))


def ran_out_of_memory(error: BaseException) -> bool:
    """Return whether the error is a failed allocation. Torch's host allocator and CUDA's libraries
    raise a plain RuntimeError, which only its text tells from any other."""
    signs = "out of memory|can't allocate|bad_alloc|_ALLOC_FAILED"
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and re.search(signs, str(error)) is not None
    )


def keep_to_budget() -> None:
    """Return freed memory between the passes of a model, if the user has set a budget. glibc seldom
    reuses it for torch's aligned blocks, which can triple the resident peak."""
    if _TRIM_BUDGETS_FROM <= _BUDGET.get() < math.inf:
        return_freed_memory()


def return_freed_memory() -> None:
    """Give freed memory back to the system, since glibc would keep it."""
    if sys.platform == "linux" and hasattr(library := ctypes.CDLL(None), "malloc_trim"):
        library.malloc_trim(0)


def free_bytes(device: torch.device) -> int | None:
    """Return the bytes that are free on the device, or None if it does not say."""
    if device.type == "cpu":
        return min([*_system_room(), *_cgroup_room()], default=None)
    library: Any = getattr(torch, device.type, None)
    if not hasattr(library, "mem_get_info"):
        return None
    if hasattr(library, "memory_stats_as_nested_dict"):  # Each of the two below flattens all this.
        cached = 0
        if stats := library.memory_stats_as_nested_dict(device):  # Empty before the first use.
            reserved, allocated = stats["reserved_bytes"]["all"], stats["allocated_bytes"]["all"]
            cached = reserved["current"] - allocated["current"]
    else:
        cached = library.memory_reserved(device) - library.memory_allocated(device)
    return library.mem_get_info(device)[0] + cached


def format_bytes(size: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB", "TB", "PB"):
        if size < 999.5 or unit == "PB":
            break
        size /= 1000
    return f"{size:.1f} {unit}" if size < 9.95 and unit != "bytes" else f"{size:,.0f} {unit}"


def _read(path: str) -> str:
    """Read a small file. A call may read a dozen, and pathlib would double the time."""
    with open(path, "rb", buffering=0) as file:
        return os.fsdecode(file.readall())


def _field(text: str, name: str) -> int | None:
    found = re.search(rf"^{name}\s+(\d+)", text, re.MULTILINE)
    return int(found[1]) if found else None


def _system_room() -> list[int]:
    import psutil

    try:
        return [psutil.virtual_memory().available]
    except OSError:  # A sandbox may hide it.
        return []


# By controller: its folder, the limit, the usage, the page cache, and shared memory. The kernel
# counts shared memory (/dev/shm, a DataLoader's batches) as cache, but cannot drop it.
_CGROUP_FILES = {
    "": ("", "memory.max", "memory.current", "file", "shmem"),
    "memory": (
        "memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        "total_cache",
        "total_shmem",
    ),
}


def _cgroup_room(root: str = "") -> list[int]:
    """List the bytes left under each limit that a container or a job scheduler has set."""
    try:
        memberships = _read(f"{root}/proc/self/cgroup").splitlines()
    except OSError:
        return []
    room = []
    for _, controller, group in (line.split(":", 2) for line in memberships):
        if controller not in _CGROUP_FILES:
            continue
        mount, limit, usage, *counters = _CGROUP_FILES[controller]
        folder = f"{root}/sys/fs/cgroup/{mount}"
        for part in group.rstrip("/").split("/"):  # From the root down.
            folder += f"{part}/"
            with suppress(OSError, ValueError):  # No such group here, or its limit is "max".
                if (most := int(_read(folder + limit))) < _NO_LIMIT:
                    left, counts = most - int(_read(folder + usage)), _read(f"{folder}memory.stat")
                    cache, shared = (_field(counts, name) or 0 for name in counters)
                    room.append(max(left + cache - shared, 0))
    return room
