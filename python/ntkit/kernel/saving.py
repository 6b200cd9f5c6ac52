"""Writes the file of `Kernel.save`. docs/large.md describes its format."""

import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any
from zipfile import ZipFile

import torch
from torch import Tensor

from ntkit.arrays import dtype_name
from ntkit.errors import NTKError, NTKFileError, NTKTypeError
from ntkit.jacobian.plain import plain_block
from ntkit.jacobian.protocol import Held
from ntkit.kernel.archive import TensorWriter
from ntkit.kernel.state import State
from ntkit.progress import ProgressOption, reporting

FILE_VERSION = 1
LABEL = "ntkit-kernel.json"  # This member comes first, so that a file that was cut still shows it.
CONTENTS = "contents.json"


def as_path(given: object, caller: str) -> Path:
    if not isinstance(given, str | bytes | os.PathLike):
        raise NTKTypeError(f"{caller}: path must be a file's name, not {type(given).__name__}.")
    if "\0" in (name := os.fsdecode(given)):
        raise NTKFileError(f"{caller}: {name!r} cannot be a file's name.")
    return Path(name)


def save_state(state: State, given: object, progress: ProgressOption) -> None:
    """Write a kernel's factors, with one block in memory at a time."""
    contents, jacobian = state.settings(), state.gram.left
    contents["dtype"] = dtype_name(state.gram.dtype)
    contents["parameters"] = [
        {"name": p.name, "layer": p.layer, "shape": p.shape, "size": p.size}
        for p in jacobian.parameters
    ]
    contents["coverage"], blocks = jacobian.coverage, []
    with (
        reporting(progress, "save") as report,
        _replacing(as_path(given, "save")) as file,
        ZipFile(file, "w") as archive,
    ):
        _write_json(archive, LABEL, {"version": FILE_VERSION})
        writer = TensorWriter(archive)
        for samples in jacobian.ranges:
            if report is not None:
                report(samples.start / max(jacobian.samples, 1))
            blocks.append(_write_block(jacobian.block(samples), jacobian.dtype, writer))
        _write_json(archive, CONTENTS, contents | {"blocks": blocks})


def _write_block(block: Held, dtype: torch.dtype, writer: TensorWriter) -> dict[str, Any]:
    """Write a block's tensors, and return its plain form with a reference in place of each.
    `dtype` is the whole Jacobian's, which a member of a stack may exceed."""
    found: dict[int, tuple[int, Tensor]] = {}

    def refer(value: Any) -> Any:
        if isinstance(value, Tensor):
            return {"tensor": found.setdefault(id(value), (len(found), value))[0]}
        if isinstance(value, dict):
            return {key: refer(item) for key, item in value.items()}
        return list(map(refer, value)) if isinstance(value, list) else value

    # The output is written out in full, so that the file's size bounds the number of its rows.
    described = refer(plain_block(block) | {"output": block.output.to(dtype).contiguous()})
    tensors = [found.pop(key)[1] for key in list(found)]  # `refer` is a cycle, and would keep them.
    return described | {"tensors": writer.write(tensors)}


def _write_json(archive: ZipFile, member: str, value: object) -> None:
    with archive.open(member, "w") as file:
        file.write(json.dumps(value, separators=(",", ":")).encode())


@contextmanager
def _replacing(given: Path) -> Iterator[IO[bytes]]:
    """Yield a new file, which takes the given name only once it is whole and on the disk."""
    path = Path(os.path.realpath(given))  # A link is followed, and not replaced.
    draft = path.parent / f"ntkit-{uuid.uuid4().hex}.saving"
    try:
        if path.exists() and not path.is_file():
            raise OSError("it is a folder" if path.is_dir() else "it is not a regular file")
        if not path.parent.is_dir():
            raise OSError(f"there is no folder '{given.parent}'")
        with draft.open("xb") as file:
            if path.exists():
                shutil.copymode(path, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except NTKError:
        raise
    except OSError as error:
        raise NTKFileError(f"save: cannot write '{given}': {error.strerror or error}.") from error
    finally:
        with suppress(OSError):
            draft.unlink()
