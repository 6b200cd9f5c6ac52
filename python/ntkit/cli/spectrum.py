"""`ntkit spectrum` computes and plots the NTK spectrum of a network on a file's points."""

import argparse
import sys
from contextlib import redirect_stdout
from dataclasses import asdict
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
    from ntkit.studies.spectrum import Curve, Summary


def add_command(commands: Any) -> None:
    summary = "the NTK spectrum of a network on a file's points"
    parser = commands.add_parser("spectrum", help=summary, description=f"Compute {summary}.")
    parser.set_defaults(run=_run)
    add = parser.add_argument
    files = f"{FILE_KINDS} (default: a photograph)"
    add("input", nargs="?", type=Path, metavar="INPUT", help=files)
    sizes = "a picture's side (default: 64), or the most points (of a sound, by default 4096)"
    add("--size", type=positive, help=sizes)
    add_network_flags(parser)
    add("--top", type=positive, metavar="K", help="largest eigenvalues to report (default: 8)")
    curve = "eigenvalues to draw (default: all, or 1000 if matrix-free)"
    add("--values", type=positive, metavar="K", help=curve)
    add("--dtype", choices=("float32", "float64"), help="default: float64; float32 if matrix-free")
    add("--out", type=Path, default="ntkit-spectrum", metavar="DIR", help="default: %(default)s")
    add_table_flags(parser)
    add_device_flag(parser)
    add_common_flags(parser)


def _run(options: argparse.Namespace) -> None:
    import numpy as np
    import torch

    from ntkit.arrays import as_dtype
    from ntkit.cli.inputs import device_of, name_of, network_of, require_other, signal_of
    from ntkit.errors import NTKValueError
    from ntkit.io.results import as_json, prepare_folder, replacing, write_figure
    from ntkit.plots.overview import spectrum_figure
    from ntkit.studies.spectrum import study, takes_all, with_relu

    start, size, device = perf_counter(), options.size, device_of(options)
    names = {"eigenvalues": "eigenvalues.npy", "figure": "spectrum.png", "curves": "spectrum.npz"}
    files = {key: options.out / name for key, name in names.items()}
    for path in files.values():
        require_other(path, options)
    if len(options.target) > 1:
        raise NTKValueError("spectrum: --target takes one column here.")
    signal = signal_of(options, side=size or 64, square=True, samples=size or 4096, rows=size)
    rows, values = len(signal.x), None if signal.y is None else signal.y[:, 0]
    top = options.top or min(8, rows)
    wide = as_dtype(options.dtype or "float64", "spectrum")
    whole = takes_all(rows, wide, device, options.top, options.values)
    precision = options.dtype or ("float64" if whole else "float32")
    x = torch.from_numpy(signal.x).to(device, as_dtype(precision, "spectrum"))
    with redirect_stdout(sys.stderr):  # A user's model may print.
        networks = [network_of(options, x, x.dtype)]
        if options.model is None and options.weights is None:
            networks = with_relu(networks[0], options.widths, options.init, options.seed, x)
        prepare_folder(options.out)
        if whole and rows > 96**2:
            say("finding every eigenvalue takes long at this size; --values 1000 is sooner done")
        count = rows if whole else options.values
        curve, summarise = study(networks[0], x, values, say, top, count)
        summary = summarise()
        del summarise  # It holds the factors, whose room the next network needs.
        curves = [curve, *(study(net, x, values, say, top, count)[0] for net in networks[1:])]

    name, widths = name_of(options.input), "-".join(map(str, (x.shape[1], *options.widths, 1)))
    grid = signal.shape or ()
    on = f"a {grid[0]} × {grid[1]} grid" if len(grid) == 2 else f"{rows:,} points"
    if options.model:
        title = f"NTK of {name_of(Path(options.model))} on {on} ({precision})"
    else:
        weights = name_of(options.weights) if options.weights else options.init
        title = f"NTK of a {widths} network on {on} ({weights}, {precision})"
    with replacing(files["eigenvalues"]) as file:
        np.save(file, (curve.values if whole else summary.top)[::-1])
    with replacing(files["curves"]) as file:
        arrays = {key: getattr(curve, key) for key in ("values", "lower", "upper", "energy")}
        np.savez(file, **{key: array for key, array in arrays.items() if array is not None})
    write_figure(spectrum_figure(curves, signal, title, name), files["figure"])

    seconds = perf_counter() - start
    if options.json:
        more = {"matrix_free": not whole, "taken": signal.taken}
        print(as_json(_report(curve, summary, seconds, files) | more))
    else:
        print(_table(curve, summary, name, seconds, files))


def _report(
    curve: "Curve", summary: "Summary", seconds: float, files: dict[str, Path]
) -> dict[str, object]:
    return {
        "n": curve.rows,
        "lambda_max": float(summary.top[0]),
        "lambda_min": asdict(summary.smallest),
        "condition_number": asdict(summary.condition),
        "top": summary.top.tolist(),
        "values": len(curve.values),
        "route": summary.route,
        "floor": curve.floor,
        "trace": summary.trace,
        "backend": summary.backend,
        "seconds": seconds,
        "files": {key: str(path) for key, path in files.items()},
    }


def _table(
    curve: "Curve", summary: "Summary", name: str, seconds: float, files: dict[str, Path]
) -> str:
    largest, smallest, condition = summary.top[0], summary.smallest, summary.condition
    if not smallest.resolved:
        bottom = f"at most {smallest.upper:.2g}: {smallest.reason}"
        ratio = f"at least {condition.lower:.2g}"
    elif smallest.value == 0:
        bottom, ratio = f"0, because {smallest.reason}", "infinite"
    else:
        error = max(smallest.upper - smallest.value, smallest.value - smallest.lower)
        bottom, ratio = f"{smallest.value:.6g} ± {error:.1g}", f"{condition.value:.3g}"
    lines = {
        "input": name,
        "N": f"{curve.rows}",
        "λ_max": f"{largest:.6g}" if largest > curve.floor else "below the rounding floor",
        "λ_min": bottom,
        "condition number": ratio,
        "backend": summary.backend,
        "time": f"{seconds:.1f} s",
        "wrote": ", ".join(map(str, files.values())),
    }
    return "\n".join(f"{label:<18}{value}" for label, value in lines.items())
