"""`ntkit kernel` writes a network's dense kernel to a .npy file."""

import argparse
import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING, Any

from ntkit.cli.options import (
    FILE_KINDS,
    add_common_flags,
    add_device_flag,
    add_network_flags,
    add_table_flags,
    positive,
    say,
)

if TYPE_CHECKING:
    from ntkit.ranks import Ranks


def add_command(commands: Any) -> None:
    summary = "a network's dense kernel on a file's points, as a .npy file"
    description = f"Write {summary}. Run it again to resume, and under torchrun to share the work."
    parser = commands.add_parser("kernel", help=summary, description=description)
    parser.set_defaults(run=_run)
    add = parser.add_argument
    add("input", type=Path, metavar="INPUT", help=FILE_KINDS)
    add("-o", "--out", type=Path, required=True, metavar="K.npy")
    add("--size", type=positive, help="a picture's side, or the most points (default: all)")
    add_network_flags(parser)
    add("--dtype", choices=("float32", "float64"), default="float64", help="default: float64")
    add_table_flags(parser)
    add_device_flag(parser)
    add_common_flags(parser)


def _run(options: argparse.Namespace) -> None:
    import torch

    from ntkit.arrays import as_dtype
    from ntkit.cli.inputs import device_of, network_of, require_other, signal_of
    from ntkit.kernel.disk import write_kernel
    from ntkit.kernel.partial_file import checked_path
    from ntkit.kernel.request import Request

    start, size = perf_counter(), options.size
    dtype, device = as_dtype(options.dtype, "kernel"), device_of(options)
    with _ranks() as ranks, redirect_stdout(sys.stderr):  # A user's model may print.
        first = ranks.rank == 0
        with ranks.together():
            path = checked_path(options.out)
            require_other(path, options)
            signal = signal_of(options, not first, side=size, square=True, samples=size, rows=size)
            x = torch.from_numpy(signal.x).to(device)
            gram = Request(network_of(options, x, dtype), {"the input": x}).gram()
        if first:
            rows = gram.shape[0]
            say(f"writing the {rows:,} × {rows:,} kernel of points in {x.shape[1]} dimensions")
        write_kernel(path, gram, first, ranks)

    report = {
        "file": str(options.out),
        "n": len(x),
        "taken": signal.taken,
        "dtype": options.dtype,
        "backend": gram.backend.label,
        "ranks": ranks.size,
        "seconds": round(perf_counter() - start, 3),
    }
    if first:
        lines = (f"{key:<10}{value}" for key, value in report.items())
        print(json.dumps(report) if options.json else "\n".join(lines))


@contextmanager
def _ranks() -> Iterator["Ranks"]:
    """Yield the ranks that torchrun started. They exchange little, so gloo will do on GPUs too."""
    from torch import distributed

    from ntkit.ranks import ranks_of

    launched = "MASTER_ADDR" in os.environ and "RANK" in os.environ
    if not launched or int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield ranks_of(None)
        return
    distributed.init_process_group("gloo")
    try:
        yield ranks_of(distributed.group.WORLD)
    finally:
        distributed.destroy_process_group()
