"""Reads the file of `Kernel.save`, and trusts nothing in it."""

import json
import struct
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import accumulate, pairwise
from pathlib import Path
from tokenize import TokenError
from typing import Any
from zipfile import ZIP_STORED, BadZipFile, ZipFile

import torch
from torch import Tensor

from ntkit.errors import NTKError, NTKFileError, NTKValueError
from ntkit.jacobian.parts import Cost
from ntkit.jacobian.plain import Stored, block_from
from ntkit.jacobian.protocol import Held, Jacobian, Stacked
from ntkit.jacobian.soundness import check_block, check_parameters, require
from ntkit.kernel.archive import TensorReader
from ntkit.kernel.saving import CONTENTS, FILE_VERSION, LABEL, as_path
from ntkit.kernel.state import State, unused_in
from ntkit.memory import ran_out_of_memory, require_memory, working_budget

_WHOLE_SHARE = 0.75  # Of the memory budget, which also has to hold temporaries.
_ELSEWHERE = "Open it where there is more memory."
_NAME_AT = 30  # A zip file has the name of its first member at this byte.
_OTHER_FORMATS = {
    b"\x93NUMPY": "It is a NumPy array: use numpy.load.",
    b"\x80": "It looks like a pickle: if you trust it, use pickle.load.",
}
# The readers of zip, JSON and .npy raise the first, and contents of the wrong structure the second.
_UNREADABLE = (
    BadZipFile,
    EOFError,
    ValueError,
    RuntimeError,
    struct.error,
    SyntaxError,
    TokenError,
)
_MISSHAPEN = (LookupError, TypeError, AttributeError, OverflowError)


@dataclass(frozen=True, eq=False)
class _InFile(Jacobian):
    """The factors exceed the memory budget, so a block is read whenever it is needed."""

    read: Callable[[int], Held]
    spans: list[slice]
    block_cost: Cost

    @property
    def ranges(self) -> list[slice]:
        return self.spans

    def block(self, samples: slice) -> Held:
        return self.read(self.spans.index(samples)).only(self.sizes)

    def cost(self) -> Cost:
        return self.block_cost


def load_state(given: object, device: torch.device | str | None) -> State:
    path, place = as_path(given, "load"), _checked_device(device)
    with _faults_of(path), ExitStack() as stack:
        _require_label(path)
        archive = stack.enter_context(ZipFile(path))
        size = _checked_size(archive, path)
        contents = json.loads(archive.read(CONTENTS))
        require(
            contents["outputs"] in ("matrix", "trace")
            and contents["dtype"] in ("float32", "float64")
            and contents["backend"] in ("auto", "torch")
            and isinstance(contents["gives_tensors"], bool),
            "its settings are not valid",
        )
        whole = len(contents["blocks"]) == 1 or size <= _WHOLE_SHARE * working_budget(place)
        if whole:
            require_memory(size, place, f"load: '{path}'", "Save it under a smaller memory_budget.")
        jacobian = _Blocks(archive, path, contents, place).joined(whole)
        if not whole:
            stack.pop_all()  # The archive closes itself when the last kernel that reads it goes.
    return State.stored(jacobian, contents | {"dtype": getattr(torch, contents["dtype"])})


class _Blocks:
    """Reads and checks the blocks of an open file."""

    def __init__(
        self, archive: ZipFile, path: Path, contents: dict[str, Any], device: torch.device
    ) -> None:
        self._archive, self._path, self._device = archive, path, device
        self._blocks, self._coverage = contents["blocks"], contents["coverage"]
        self._parameters = tuple(
            Stored(None, p["name"], p["layer"], tuple(p["shape"]), p["size"])
            for p in contents["parameters"]
        )
        unused = unused_in(contents)
        check_parameters((*self._parameters, *unused), self._coverage)
        require(self._parameters, "it has no parameter")
        self._sizes = {p.name: p.size for p in self._parameters}

    def joined(self, whole: bool) -> Jacobian:
        """Go through every block once, so that any fault is found now. Keep them if `whole`."""
        shared = TensorReader(self._archive, self._device) if whole else None
        held, outputs, cost, unseen = [], [], Cost(0, 0), set(self._sizes)
        for number in range(len(self._blocks)):
            block = self.read(number, shared)
            held += [block] if whole else []
            outputs.append(block.output)
            cost, unseen = max(cost, block.cost()), unseen - set(block.sizes)
            del block
        require(not unseen, "a parameter has no factors")
        require(
            len({(y.shape[1], y.dtype) for y in outputs}) == 1, "its blocks do not fit together"
        )
        if len(held) == 1:
            return held[0]
        size, what = sum(y.nbytes for y in outputs), f"load: the output in '{self._path}'"
        require_memory(size, self._device, what, _ELSEWHERE)
        common = torch.cat(outputs), self._parameters, self._coverage
        spans = [slice(*ends) for ends in pairwise(accumulate(map(len, outputs), initial=0))]
        return Stacked(*common, tuple(held)) if whole else _InFile(*common, self.read, spans, cost)

    def read(self, number: int, reader: TensorReader | None = None) -> Held:
        with _faults_of(self._path):
            stored, reader = (
                self._blocks[number],
                reader or TensorReader(self._archive, self._device),
            )
            tensors = dict(enumerate(map(reader.read, stored["tensors"])))
            output = tensors[stored["output"]["tensor"]]
            parts = {name: _resolved(own, tensors) for name, own in stored["parts"].items()}
            plain = {"output": output, "parts": parts}
            require(output.is_contiguous(), "it claims more rows than it holds")
            check_block(plain, self._sizes)
            # A table's length and a repeated axis take no room in the file, but do in a product.
            widths = [t.shape[1:].numel() for t in tensors.values()]
            largest = max([*self._sizes.values(), *widths]) * output.element_size()
            what = f"load: '{self._path}' describes a gradient that"
            require_memory(largest, self._device, what, _ELSEWHERE)
            return block_from(plain, self._parameters, self._coverage)


def _resolved(parts: list[dict[str, Any]], tensors: dict[int, Tensor]) -> list[dict[str, Any]]:
    """Put the tensors in place of the references to them."""

    def field(value: Any) -> Any:
        if isinstance(value, list):
            return _resolved(value, tensors)
        return tensors[value["tensor"]] if isinstance(value, dict) else value

    return [{key: field(value) for key, value in part.items()} for part in parts]


def _checked_device(device: torch.device | str | None) -> torch.device:
    try:
        place = torch.empty(0, device="cpu" if device is None else device).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        cause = str(error).partition("\n")[0]
        raise NTKValueError(f"load: device={device!r} cannot be used here: {cause}") from error
    if place.type == "meta":
        raise NTKValueError("load: the meta device holds no numbers.")
    return place


def _require_label(path: Path) -> None:
    if path.exists() and not path.is_file():
        raise NTKFileError(f"load: '{path}' is {'a folder' if path.is_dir() else 'not a file'}.")
    with path.open("rb") as file:
        start = file.read(_NAME_AT + len(LABEL))
    require(start, "it is empty")
    if not (b"PK".startswith(start[:2]) and LABEL.encode().startswith(start[_NAME_AT:])):
        hints = (f" {hint}" for magic, hint in _OTHER_FORMATS.items() if start.startswith(magic))
        raise NTKFileError(f"load: '{path}' was not written by Kernel.save.{next(hints, '')}")


def _checked_size(archive: ZipFile, path: Path) -> int:
    """Return the bytes in all members, once the version is known to be one that can be read."""
    members = archive.infolist()
    size = sum(max(member.file_size, member.compress_size) for member in members)
    require(archive.getinfo(LABEL).compress_type == ZIP_STORED, "it has been compressed")
    require(archive.getinfo(LABEL).compress_size < 2**16, "its label is too long")
    version = json.loads(archive.read(LABEL))["version"]
    require(type(version) is int and version > 0, f"its version is {version!r}")
    if version > FILE_VERSION:
        raise NTKFileError(f"load: '{path}' has format {version}, which needs a later ntkit.")
    require(all(m.compress_type == ZIP_STORED for m in members), "it has been compressed")
    require(size <= path.stat().st_size, "it claims more bytes than it has")
    require(all(m.header_offset >= 0 for m in members), "some of its bytes are missing")
    return size


@contextmanager
def _faults_of(path: Path) -> Iterator[None]:
    """Turn whatever a bad file causes into an error that names the file."""
    try:
        yield
    except NTKError:
        raise
    except OSError as error:
        raise NTKFileError(f"load: cannot read '{path}': {error.strerror or error}.") from error
    except (*_UNREADABLE, *_MISSHAPEN) as error:
        if ran_out_of_memory(error):
            raise
        cause = f"its contents are incomplete ({error})" if isinstance(error, _MISSHAPEN) else error
        raise NTKFileError(
            f"load: '{path}' has been cut short or damaged: {str(cause).rstrip('.')}. Copy or save "
            "it again."
        ) from error
