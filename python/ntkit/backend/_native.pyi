from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from numpy.typing import NDArray

_Floats: TypeAlias = NDArray[Any]

def isas() -> dict[str, bool]:
    """Each instruction set that was built, fastest first, and whether it can run here."""

def assemble(
    terms: Sequence[tuple[_Floats, _Floats, float, _Floats, _Floats]],
    out: _Floats,
    symmetric: bool,
    isa: str,
    threads: int,
    progress: Callable[[float], object] | None = None,
) -> None:
    """Write Σ (F F'ᵀ + c) ∘ (G G'ᵀ) over terms (F, F', c, G, G') to `out`.

    Factors are (samples, outputs, width) and `out` is (samples, outputs, samples', outputs'), all
    with any strides. F and F' may have one output, which all then share.
    """

def wave(
    values: _Floats,
    slopes: _Floats,
    bias: _Floats | None,
    s: float,
    cosine: bool,
    isa: str,
    threads: int,
) -> None:
    """Replace z in `values` by cos or sin of s (z + bias), and write its derivative to `slopes`."""
