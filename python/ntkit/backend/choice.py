"""Which backend runs: the one place where that is decided."""

import functools
import warnings
from dataclasses import dataclass

import torch

from ntkit.backend import cpu
from ntkit.backend.portable import Backend
from ntkit.errors import NTKValueError, require_choice

_NO_CUDA = "this version of ntkit has no CUDA kernels"


@dataclass(frozen=True)
class BackendStatus:
    built: bool
    usable: bool
    chosen: bool  # By backend="auto", for tensors on some device of this machine.
    reason: str
    isa: str | None = None  # The instruction set in use.
    isas: tuple[str, ...] = ()  # All that NTKIT_ISA may name here, fastest first.


def backends() -> dict[str, BackendStatus]:
    """For `cpu`, `cuda` and `torch`: whether each is built, usable and chosen, and why.

    >>> backends()["torch"].usable
    True
    """
    if cpu.LOAD_FAILURE:
        native = BackendStatus(False, False, False, cpu.LOAD_FAILURE)
    else:
        isas = tuple(cpu.usable_isas())
        try:
            isa = cpu.CpuBackend().isa
        except NTKValueError as error:
            native = BackendStatus(True, False, False, str(error).removeprefix("ntk: "), None, isas)
        else:
            why = "the fastest here" if isa == isas[0] else f"forced by {cpu.ISA_VARIABLE}"
            native = BackendStatus(True, True, True, f"native kernels; {isa} is {why}", isa, isas)
    needed = not native.built or torch.cuda.is_available() or torch.backends.mps.is_available()
    return {
        "cpu": native,
        "cuda": BackendStatus(False, False, False, _NO_CUDA),
        "torch": BackendStatus(
            True, True, needed, "portable tiles, for devices with no native kernel"
        ),
    }


def choose_backend(name: str, device: torch.device) -> Backend:
    require_choice("ntk", "backend", name, ("auto", "cpu", "cuda", "torch"))
    if name == "torch":
        return Backend()
    if name == "cuda" or (name == "auto" and device.type == "cuda"):
        obstacle = _NO_CUDA
    elif device.type != "cpu":
        obstacle = f"the tensors are on {device}"
    elif cpu.LOAD_FAILURE:
        obstacle = f"{cpu.LOAD_FAILURE}; reinstall ntkit to build it"
    else:
        return cpu.CpuBackend()
    if name != "auto":
        raise NTKValueError(f"ntk: backend '{name}' cannot run: {obstacle}. Use backend='torch'.")
    _warn_once(obstacle)
    return Backend()


@functools.cache
def _warn_once(obstacle: str) -> None:
    warnings.warn(f"ntk: using the slower 'torch' backend, because {obstacle}.", stacklevel=4)
