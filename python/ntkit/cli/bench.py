"""`ntkit bench` times ntkit beside plain torch on this machine."""

import argparse
import dataclasses
import math
from collections.abc import Callable
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ntkit.bench.shapes import SHAPES
from ntkit.cli.options import add_common_flags, add_device_flag, listed, positive, say

if TYPE_CHECKING:
    from ntkit.bench.race import Contender, Problem

_DTYPES = ("float32", "float64")
_QUICK = "main-256,main-1024,main-4096,deep"


def add_command(commands: Any) -> None:
    summary = "time, memory and error on this machine, beside plain torch"
    parser = commands.add_parser("bench", help=summary, description=f"Measure {summary}.")
    parser.set_defaults(run=run)
    add_flags(parser)


def add_flags(parser: argparse.ArgumentParser) -> None:
    add, names = parser.add_argument, ", ".join(SHAPES)
    shapes = listed(_shape, f"all, or some of {names}")
    add("--shapes", type=shapes, default=_QUICK, help=f"all, or of {names} (default: %(default)s)")
    add("--samples", type=positive, metavar="N", help="in place of each shape's own")
    add("--dtype", choices=_DTYPES, help="default: both")
    add("--rounds", type=positive, default=5, help="turns for each method (default: %(default)s)")
    add_device_flag(parser)
    add("--out", type=Path, default="ntkit-bench", metavar="DIR", help="default: %(default)s")
    add_common_flags(parser, memory=False)


def _shape(name: str) -> str:
    if name != "all" and name not in SHAPES:
        raise argparse.ArgumentTypeError
    return name


def run(
    options: argparse.Namespace,
    contenders: "Callable[[Problem], dict[str, Contender]] | None" = None,
    slow: float = math.inf,
) -> int:
    """Time every shape and write the report. Return 1 if a method disagrees with float64."""
    from ntkit.arrays import as_dtype
    from ntkit.bench import meters, race
    from ntkit.bench.report import Report, table
    from ntkit.cli.inputs import device_of
    from ntkit.full_precision import full_products
    from ntkit.io.results import as_json, prepare_folder, write_figure
    from ntkit.memory import require_memory
    from ntkit.plots.roofline import roofline

    device = device_of(options)
    shapes = {
        name: SHAPES[name] for name in (SHAPES if "all" in options.shapes else options.shapes)
    }
    if n := options.samples:
        sized = {name.partition("-")[0]: shape for name, shape in shapes.items()}
        shapes = {f"{name}-{n}": dataclasses.replace(shape, n=n) for name, shape in sized.items()}
        least = 4 * min(shape.numbers for shape in shapes.values())
        require_memory(least, device, f"bench: a kernel of {n:,} samples", "Lower --samples.")
    prepare_folder(options.out)

    files = {"report": options.out / "bench.json", "figure": options.out / "roofline.png"}
    bandwidth = meters.write_bandwidth(device)
    report = Report(
        files["report"],
        meters.machine(device) | {"write_bandwidth": bandwidth},
        shapes={name: dataclasses.asdict(shape) for name, shape in shapes.items()},
        files={kind: str(path) for kind, path in files.items()},
    )
    for label, name in product([options.dtype] if options.dtype else _DTYPES, shapes):
        say(f"timing {name} in {label}")
        with full_products():  # With TF32, the rivals would not be computing in float32.
            problem = race.Problem.of(shapes[name], as_dtype(label, "bench"), device)
            field = (contenders or race.local_contenders)(problem)
            report.add(race.race(name, problem, field, options.rounds, slow))

    record = report.record()
    write_figure(roofline(record["rows"], bandwidth, report.header), files["figure"])
    wrote = f"wrote {', '.join(map(str, files.values()))}"
    print(as_json(record) if options.json else f"{report.header}\n{table(report.rows)}\n{wrote}")
    return int(any(row.status == race.DISAGREES for row in report.rows))
