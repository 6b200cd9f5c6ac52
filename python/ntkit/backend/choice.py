"""Decides which backend runs. No other module does."""

from dataclasses import dataclass

import torch

from ntkit.backend import cpu
from ntkit.backend.cuda import gpu, self_check
from ntkit.backend.cuda.backend import CudaBackend
from ntkit.backend.portable import Backend
from ntkit.errors import NTKValueError, require_choice, warn_once


@dataclass(frozen=True)
class BackendStatus:
    """Says whether a backend is built, usable and chosen on this machine, and why.

    Attributes:
        built: Whether its code was compiled and can be loaded.
        usable: Whether it can run here.
        chosen: Whether `backend="auto"` takes it for the tensors of some device of this machine.
        reason: A sentence on what it runs, or on why it cannot run.
        isa: The instruction set in use, such as "avx2" or "sm_90", or None.
        isas: For `cpu`, all the instruction sets that NTKIT_ISA may name here, fastest first.
    """

    built: bool
    usable: bool
    chosen: bool
    reason: str
    isa: str | None = None
    isas: tuple[str, ...] = ()

    def __repr__(self) -> str:
        state = "chosen" if self.chosen else "usable" if self.usable else "not usable"
        return f"<{state if self.built else 'not built'}: {self.reason}>"


def backends() -> dict[str, BackendStatus]:
    """Report which backends can run on this machine. On a GPU this runs the kernels' self-checks.

    Returns:
        A dict from "cpu", "cuda" and "torch" to a record with the fields `built`, `usable`,
        `chosen`, `reason`, `isa` and `isas`.

    >>> from ntkit import backends
    >>> backends()["torch"].usable
    True
    """
    on_cpu, on_gpu = _cpu_status(), _cuda_status()
    needed = (
        not on_cpu.built
        or (torch.cuda.is_available() and not on_gpu.usable)
        or torch.backends.mps.is_available()
    )
    portable = BackendStatus(
        True, True, needed, "portable tiles, for devices with no native kernel"
    )
    return {"cpu": on_cpu, "cuda": on_gpu, "torch": portable}


def _cpu_status() -> BackendStatus:
    if cpu.LOAD_FAILURE:
        return BackendStatus(False, False, False, cpu.LOAD_FAILURE)
    isas = tuple(cpu.usable_isas())
    try:
        isa = cpu.CpuBackend().isa
    except NTKValueError as error:
        return BackendStatus(True, False, False, str(error).removeprefix("ntk: "), None, isas)
    why = "the fastest here" if isa == isas[0] else f"forced by {cpu.ISA_VARIABLE}"
    return BackendStatus(True, True, True, f"native kernels; {isa} is {why}", isa, isas)


def _cuda_status() -> BackendStatus:
    """Return the status of the `cuda` backend on torch's current GPU."""
    built = False
    try:
        gpu.extension()
        built = True
        card = gpu.open_gpu(torch.device("cuda"))
        CudaBackend(card, named=True)
    except (gpu.Unusable, NTKValueError) as error:
        return BackendStatus(built, False, False, str(error).removeprefix("ntk: "))
    sound = [name for name in card.policies if self_check.failure(card, name) is None]
    why = f"native kernels on {card.name}; passed the self-check: {', '.join(sound) or 'none'}"
    return BackendStatus(True, bool(sound), bool(sound), why, f"sm_{card.architecture}")


def choose_backend(name: str, device: torch.device) -> Backend:
    """Return the named backend. If "auto" finds no native one, it warns and takes `torch`."""
    require_choice("ntk", "backend", name, ("auto", "cpu", "cuda", "torch"))
    if name == "torch":
        return Backend()
    if name == "cuda" or (name == "auto" and device.type != "cpu"):
        try:
            return CudaBackend(gpu.open_gpu(device), named=name == "cuda")
        except gpu.Unusable as error:
            obstacle = str(error)
    elif device.type != "cpu":
        obstacle = f"the tensors are on {device}"
    elif cpu.LOAD_FAILURE:
        obstacle = cpu.LOAD_FAILURE
    else:
        return cpu.CpuBackend()
    if name != "auto":
        raise NTKValueError(f"ntk: backend '{name}' cannot run: {obstacle}. Use backend='torch'.")
    warn_once(f"ntk: using the slower 'torch' backend, because {obstacle}.")
    return Backend()
