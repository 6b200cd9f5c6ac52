from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from numpy.typing import NDArray

_Floats: TypeAlias = NDArray[Any]

def isas() -> dict[str, bool]:
    """Return whether each instruction set that was built can run here, the fastest first."""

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

def sweep(
    x: _Floats,
    layers: Sequence[tuple[_Floats, _Floats | None, float, bool, _Floats, _Floats | None]],
    isa: str,
    threads: int,
) -> None:
    """Fill each layer's `values` (samples, units) and `backprops` (samples, outputs, units).

    A layer is (weight, bias, s, cosine or else sine, values, backprops). The last is linear, and
    has no backprops. All but the weights are contiguous.
    """

def gradients(
    down: _Floats, along: _Floats, entry_axes: int, out: _Floats, isa: str, threads: int
) -> None:
    """Write each sample's `down` times the transpose of its `along` to `out`, (samples, a, b).

    `down` is (samples, a, positions). After the samples, `along` has `entry_axes` axes that number
    b, and at least one that numbers the positions. Both have any strides, and the dtype of `out`,
    in which each sample's matrix is contiguous.
    """

def pull(
    outers: Sequence[tuple[_Floats, _Floats, _Floats]], vectors: _Floats, isa: str, threads: int
) -> None:
    """For each (L, R, M) and each column v of `vectors`, add Lᵀ diag(v) R to that vector's M.

    L is (samples, a) and R is (samples, b), with any strides. M is (vectors, a, b), contiguous, and
    of the vectors' dtype.
    """

def push(
    outers: Sequence[tuple[_Floats, _Floats, _Floats]], out: _Floats, isa: str, threads: int
) -> None:
    """Add the row sums of (L M) ∘ R to each vector's column of `out`. Shapes are as for `pull`."""
