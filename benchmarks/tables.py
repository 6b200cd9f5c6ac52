"""Measures how fast a text table is read, and in how much memory. It needs Linux.

python benchmarks/tables.py [MEGABYTES ...]
"""

import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch

from harness import in_a_new_process, judged
from ntkit.bench.meters import with_peak
from ntkit.bench.report import Row, table
from ntkit.io.signals import Choices, read_signal

# The header, a row's format, and the decimal mark.
KINDS = {
    "six decimals": ("x,y,z", "{:.6f},{:.6f},{:.6f}", "."),
    "np.savetxt": ("# x y z", "{:.18e} {:.18e} {:.18e}", "."),
    "whole numbers": ("x,y,z", "{:.0f},{:.0f},{:.0f}", "."),
    "spreadsheet": ("site;x;y;z", '"Café, north";{:.4f};{:.4f};{:.4f}', ","),
    "thousands": ("x\ty\tz", "{:,.2f}\t{:,.2f}\t{:,.2f}", "."),
}
POINTS = np.random.default_rng(0).integers(0, 2000, (10_000, 3))


def write(path: Path, kind: str, megabytes: float) -> None:
    header, row, mark = KINDS[kind]
    body = "".join(f"{row.format(*point)}\n" for point in POINTS.tolist()).replace(".", mark)
    path.write_text(f"{header}\n" + body * max(round(1e6 * megabytes / len(body)), 1), "utf-8")


def _read_here(small: Path, path: Path) -> tuple[float, int]:
    read_signal(small, Choices(target=["z"]))  # Loads the libraries' code.
    start = time.process_time()
    signal, peak = with_peak(lambda: read_signal(path, Choices(target=["z"])), torch.device("cpu"))
    seconds = time.process_time() - start
    if not (np.hstack([signal.x, signal.y]).reshape(-1, *POINTS.shape) == POINTS).all():
        raise ValueError(f"{path} was misread")
    return seconds, peak


def tables(dtype: torch.dtype, sizes: Sequence[float] = (10, 100)) -> Iterator[Row]:
    if dtype != torch.float64 or sys.platform != "linux":
        return
    for megabytes in sizes:
        rates, ratios, raw = {}, {}, {}
        for kind in KINDS:
            with tempfile.TemporaryDirectory() as folder:
                small, path = Path(folder, "small.csv"), Path(folder, "table.csv")
                write(small, kind, 0)
                write(path, kind, megabytes)
                size, (seconds, peak) = (
                    path.stat().st_size,
                    in_a_new_process(_read_here, small, path),
                )
            rates[kind], ratios[kind], raw[kind] = size / 1e6 / seconds, peak / size, seconds
        name = f"A table of {megabytes:g} MB"
        yield from judged(f"{name}: MB a CPU second", dtype, 10, rates, raw)
        yield from judged(f"{name}: peak memory / size", dtype, 5, ratios, {}, at_most=True)


PARTS = (tables,)

if __name__ == "__main__":
    print(table(list(tables(torch.float64, [float(size) for size in sys.argv[1:]] or (10, 100)))))
