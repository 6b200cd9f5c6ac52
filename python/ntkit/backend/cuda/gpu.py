"""One GPU, as the kernels see it. The only importer of the CUDA extension."""

import functools
import importlib.util
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ntkit.errors import NTKRuntimeError
from ntkit.jacobian.terms import Term

_REBUILD = "install the CUDA toolkit and run `NTKIT_CUDA=ON pip install --no-cache-dir .` again"

SMALL_WORKSPACE = 2**26  # Bytes that a product may take however small its factors are.


class Unusable(Exception):
    """Why the kernels cannot run, as a clause."""


class Method(NamedTuple):
    """Says how to compute a product."""

    policy: str
    # If there are any, the device surveys the terms. One that does not suit the split takes the
    # first of these policies, or the last if a few of its entries outweigh the rest.
    fallbacks: tuple[str, ...] = ()
    # The workspace stays within this many bytes, unless the product cannot do with so few.
    limit: int = SMALL_WORKSPACE
    # The number to keep busy, by default all. With one, no product is cut into slices.
    multiprocessors: int | None = None


class Plan(NamedTuple):
    """What a method makes of a product. The counts are those of its first policy."""

    workspace_bytes: int
    blocks: int  # Those that have work, in the first patch.
    slices: int  # Along the width; zero if one block sums each tile.
    patches: int  # More than one if the Grams that outputs share cannot all be stored at once.


def extension() -> Any:
    if importlib.util.find_spec("ntkit.backend._cuda") is None:
        raise Unusable(f"ntkit was built without its CUDA kernels; to get them, {_REBUILD}")
    try:
        from ntkit.backend import _cuda
    except ImportError as error:
        raise Unusable(f"the CUDA extension did not load ({error}); {_REBUILD}") from error
    return _cuda


def describe_build(native: Any) -> str:
    major, rest = divmod(native.RUNTIME_VERSION, 1000)
    targets = ", ".join(f"sm_{number}" for number in native.ARCHITECTURES.split())
    return f"CUDA {major}.{rest // 10} for {targets} and PTX"


class Gpu:
    """Work is queued on torch's current stream, and nothing here waits for it."""

    def __init__(self, native: Any, index: int) -> None:
        self._native, self.index = native, index
        self.device = torch.device("cuda", index)
        try:
            with self.runtime.device(index):
                card = native.device(index)
        except RuntimeError as error:
            raise Unusable(
                f"ntkit's kernels, built with {describe_build(native)}, cannot run on cuda:{index} "
                f"({error}). They need compute capability 7.5, and a driver for that CUDA; build "
                "ntkit with the toolkit that torch uses"
            ) from error
        self.name, self.capability, self.architecture, self.multiprocessors, self.policies = card
        # By kernel: why it failed its self-check, or None if it passed.
        self.verdicts: dict[str, str | None] = {}

    @property
    def runtime(self) -> Any:
        """Streams and events."""
        return torch.cuda

    def holds(self, tensor: Tensor) -> bool:
        return tensor.device == self.device

    def pinned(self, length: int, dtype: torch.dtype) -> Tensor:
        return torch.empty(length, dtype=dtype, device="cpu", pin_memory=True)

    def plan(self, method: Method, terms: Sequence[Term], out: Tensor, symmetric: bool) -> Plan:
        """Work out what `assemble` would do. Only the shape and dtype of `out` count."""
        views = self._views(terms)
        return Plan(*self._native.plan(views, _view(out), symmetric, self._spelled(method)))

    def assemble(self, method: Method, terms: Sequence[Term], out: Tensor, symmetric: bool) -> None:
        product = self._views(terms), self._own(out), symmetric, self._spelled(method)
        # Torch reuses freed memory in the stream's order, so this may go once the work is queued.
        size = Plan(*self._native.plan(*product)).workspace_bytes
        workspace = torch.empty(size, dtype=torch.uint8, device=self.device)
        self._launch(self._native.assemble, *product, (workspace.data_ptr(), size))
        self.keep_for_stream(factors_of(terms))

    def keep_for_stream(self, tensors: Iterable[Tensor]) -> None:
        """A `Kernel` may have been made on another stream, and be dropped while work is queued."""
        stream = torch.cuda.current_stream(self.index)
        for tensor in tensors:
            tensor.record_stream(stream)

    def cosine_pass(self, z: Tensor, bias: Tensor | None, s: float, cosine: bool) -> Tensor:
        """Replaces z by its activation, and returns the slopes."""
        slopes = torch.empty_like(z)
        bias = None if bias is None else bias.contiguous()
        added = None if bias is None else self._own(bias)
        self._launch(self._native.cosine_pass, self._own(z), added, s, cosine, _view(slopes))
        return slopes

    def _launch(self, function: Any, *arguments: object) -> None:
        try:
            with self.runtime.device(self.index):
                function(
                    *arguments, self.index, self.runtime.current_stream(self.index).cuda_stream
                )
        except RuntimeError as error:
            raise NTKRuntimeError(
                f"ntk: CUDA failed on cuda:{self.index} while {error}. Run `ntkit doctor`, or use "
                "backend='torch'."
            ) from error

    def _spelled(self, method: Method) -> tuple[list[str], int, int]:
        policies = [method.policy, *method.fallbacks]
        return policies, method.multiprocessors or self.multiprocessors, method.limit

    def _views(self, terms: Sequence[Term]) -> list[tuple[object, ...]]:
        seen = {id(factor): self._own(factor) for factor in factors_of(terms)}
        return [
            (seen[id(f)], seen[id(f_right)], offset, seen[id(g)], seen[id(g_right)])
            for (f, g), (f_right, g_right), offset in terms
        ]

    def _own(self, tensor: Tensor) -> tuple[object, ...]:
        # The extension sees only an address, and would misread anything else without a word.
        assert self.holds(tensor), tensor.device
        assert tensor.dtype in (torch.float32, torch.float64) and not tensor.is_neg()
        return _view(tensor)


def factors_of(terms: Sequence[Term]) -> Iterable[Tensor]:
    """Return each tensor once, though both sides of a symmetric product have it."""
    return {id(t): t for term in terms for side in term[:2] for t in side}.values()


def _view(tensor: Tensor) -> tuple[object, ...]:
    return tensor.data_ptr(), tensor.element_size(), tuple(tensor.shape), tensor.stride()


def open_gpu(device: torch.device) -> Gpu:
    """Raises `Unusable`."""
    if device.type != "cuda":
        raise Unusable(f"the tensors are on {device}")
    native = extension()
    if torch.version.hip is not None:
        raise Unusable("this torch is for ROCm, and ntkit's kernels are for CUDA")
    if not torch.cuda.is_available():
        raise Unusable("torch sees no GPU" if torch.version.cuda else "this torch has no CUDA")
    return _open(native, torch.cuda.current_device() if device.index is None else device.index)


_open = functools.cache(Gpu)
