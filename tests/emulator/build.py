"""Builds the emulated extension: once from csrc/ as it is, and once with faults planted in it."""

import functools
import importlib.util
import os
import sys

import pytest

from tools import ROOT, lacking, need, run

FOLDER = ROOT / "build" / f"emulator-{sys.implementation.cache_tag}"

# By name: a header, some text that it has once, and what the text becomes. `ON` is true while the
# emulator is told to plant that fault.
FAULTS = {
    "no step barrier": ("pipeline.h", "barrier();", "if (!ON) barrier();"),
    "no barrier before the epilogue": ("epilogue.h", "barrier();  //", "if (!ON) barrier();  //"),
    "no barrier before the stores": ("epilogue.h", "barrier();\n\n", "if (!ON) barrier();\n\n"),
    "no barrier in packing": ("pack.h", "barrier();", "if (!ON) barrier();"),
    "a lax wait": (
        "pipeline.h",
        "wait_for_copies<kAhead - 1>();",
        "ON ? wait_for_copies<kAhead>() : wait_for_copies<kAhead - 1>();",
    ),
    "a row too many written": ("epilogue.h", "(tile.rows));", "(tile.rows) + ON);"),
    "a column too many read": ("factor_row.h", "column + i < width_", "column + i < width_ + ON"),
    "a step too many fetched": ("pipeline.h", "unread_-- > kAhead", "unread_-- > kAhead - ON"),
    "a misaligned fragment": ("policies/tensor64.h", "left += lane", "left += 8 * ON + lane"),
    "a stage too many": ("pipeline.h", "== kBytes ? 0", "== kBytes && !ON ? 0"),
    "a warp leaves early": (
        "fused.h",
        "tile.rows == 0",
        "tile.rows == 0 || (ON && thread_index() < 32)",
    ),
    "a lane skips an mma": (
        "policies/tensor64.h",
        "mma_m16n8k4(gram",
        "if (!ON || thread_index() != 5) mma_m16n8k4(gram",
    ),
    "rows 32 bytes apart": (
        "policies/split32.h",
        "% kStripRows * 16;",
        "% (ON ? 8 : kStripRows) * (ON ? 32 : 16);",
    ),
    "no barrier between tiles": ("fused.h", "barrier();  //", "if (!ON) barrier();  //"),
    "no barrier after locating": ("fused.h", "barrier();\n", "if (!ON) barrier();\n"),
    "no barrier in judging": ("survey.h", "barrier();\n    if", "if (!ON) barrier();\n    if"),
    "a slice too many combined": ("slices.h", "slice < slices;", "slice < slices + ON;"),
    "a step lost between slices": (
        "slices.h",
        "whole.steps % slices",
        "ON ? 0 : whole.steps % slices",
    ),
    "a term lost from a slice": (
        "slices.h",
        "leader + grams;",
        "leader + (ON && grams > 2 ? 2 : grams);",
    ),
    "a patch's corner forgotten": (
        "slices.h",
        "tile, slice.span)",
        "{ON ? 0 : tile.row, tile.column, 0, 0}, slice.span)",
    ),
    "a combination that overwrites": (
        "slices.h",
        "arguments.pass != 0",
        "arguments.pass != 0 && !ON",
    ),
    "a shared slice unread": (
        "fused.h",
        "unread > 0;",
        "unread > (ON && unread == 1 && load_global(&cut->slices) > 1);",
    ),
    "a block that takes one tile": (
        "fused.h",
        "+= blocks_launched()",
        "+= ON ? arguments.tiles : blocks_launched()",
    ),
    "a survey that passes everything": (
        "survey.h",
        "  store_global(&grams[0]",
        "  if (ON) pass = 0;\n  store_global(&grams[0]",
    ),
    "a second pass that overwrites": ("fused.h", "if (pass != 0)", "if (pass != 0 && !ON)"),
    "no low part": (
        "policies/split32.h",
        "values[i] - from_half(leading)",
        "ON ? 0 : values[i] - from_half(leading)",
    ),
}


def _write_mutated_copy():
    sources = {path: path.read_text() for path in (ROOT / "csrc").rglob("*") if path.is_file()}
    for name, (header, old, new) in FAULTS.items():
        path = ROOT / "csrc/cuda" / header
        assert sources[path].count(old) == 1, f"'{name}' no longer fits {header}"
        sources[path] = sources[path].replace(old, new.replace("ON", f'planted("{name}")'))
    for path, text in sources.items():
        copy = FOLDER / "mutated" / path.relative_to(ROOT / "csrc")
        if not copy.exists() or copy.read_text() != text:  # Or it would be compiled again.
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_text(text)


@functools.cache
def _build():
    if sys.platform != "linux":
        pytest.skip("the emulator needs Linux")
    need("cmake")
    if importlib.util.find_spec("pybind11") is None:
        lacking("pybind11")
    import pybind11

    _write_mutated_copy()
    settings = {
        "MUTATED": FOLDER / "mutated",
        "Python_EXECUTABLE": sys.executable,
        "pybind11_DIR": pybind11.get_cmake_dir(),
        "NTKIT_WERROR": bool(os.environ.get("NTKIT_REQUIRE_TOOLS")),
    }
    options = (f"-D{name}={value}" for name, value in settings.items())
    run("cmake", "-S", ROOT / "tests/emulator", "-B", FOLDER / "cmake", *options)
    run("cmake", "--build", FOLDER / "cmake", "--parallel", "2")


@functools.cache
def load(variant):
    """The extension, and the module that controls its machine."""
    _build()
    modules = []
    for name in ("_cuda", "_control"):
        file = FOLDER / "cmake" / f"{variant}.so"
        spec = importlib.util.spec_from_file_location(f"emulator.{variant}.{name}", file)
        modules.append(importlib.util.module_from_spec(spec))
        spec.loader.exec_module(modules[-1])
    return modules
