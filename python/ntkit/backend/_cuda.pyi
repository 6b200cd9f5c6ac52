from collections.abc import Sequence
from typing import TypeAlias

# Address, bytes in an element, shape, and strides in elements.
_View: TypeAlias = tuple[int, int, Sequence[int], Sequence[int]]
_Terms: TypeAlias = Sequence[tuple[_View, _View, float, _View, _View]]
# A policy for each pass, the multiprocessors to keep busy, and a limit on the workspace in bytes.
_Method: TypeAlias = tuple[Sequence[str], int, int]

ARCHITECTURES: str  # Such as "75 80 89 90".
RUNTIME_VERSION: int  # 13000 for CUDA 13.0.

def policies() -> dict[str, tuple[int, int]]:
    """Return each policy's oldest architecture, and its bytes of shared memory."""

def device(index: int, /) -> tuple[str, int, int, int, list[str]]:
    """Return a GPU's name, its compute capability, the architecture of the code that it gets, its
    number of multiprocessors, and the policies that it can run, fastest first."""

def plan(
    terms: _Terms, out: _View, symmetric: bool, method: _Method, /
) -> tuple[int, int, int, int]:
    """Return what `assemble` would do, as the fields of `cuda.gpu.Plan`."""

def assemble(
    terms: _Terms,
    out: _View,
    symmetric: bool,
    method: _Method,
    workspace: tuple[int, int],
    device: int,
    stream: int,
    /,
) -> None:
    """Queue what `_native.assemble` does. `workspace` is an address and a number of bytes."""

def cosine_pass(
    z: _View, bias: _View | None, s: float, cosine: bool, slopes: _View, device: int, stream: int, /
) -> None:
    """Queue replacing z by cos or sin of s (z + bias), and writing its derivative to `slopes`."""
