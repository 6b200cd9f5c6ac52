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
    from ntkit.studies.spectrum import Spectrum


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
    add("--top", type=positive, metavar="K", help="eigenpairs to find (default: 8)")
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
    from ntkit.plots.spectrum import spectrum_figure
    from ntkit.studies.spectrum import takes_all, whole_spectrum, with_relu
    from ntkit.studies.spectrum_top import top_of_spectrum

    start, size, device = perf_counter(), options.size, device_of(options)
    files = {"eigenvalues": options.out / "eigenvalues.npy", "figure": options.out / "spectrum.png"}
    for path in files.values():
        require_other(path, options)
    if len(options.target) > 1:
        raise NTKValueError("spectrum: --target takes one column here.")
    signal = signal_of(options, side=size or 64, square=True, samples=size or 4096, rows=size)
    rows, values = len(signal.x), None if signal.y is None else signal.y[:, 0]
    top = options.top or min(8, rows)
    whole = takes_all(rows, as_dtype(options.dtype or "float64", "spectrum"), device, options.top)
    precision = options.dtype or ("float64" if whole else "float32")
    x = torch.from_numpy(signal.x).to(device, as_dtype(precision, "spectrum"))
    with redirect_stdout(sys.stderr):  # A user's model may print.
        networks = [network_of(options, x, x.dtype)]
        if options.model is None and options.weights is None:
            networks = with_relu(networks[0], options.widths, options.init, options.seed, x)
        prepare_folder(options.out)
        if whole and rows > 96**2:
            say(
                "finding every eigenvalue takes long at this size; --top 8 finds the largest sooner"
            )
        spectra = [
            whole_spectrum(net, x, values, say, top)
            if whole
            else top_of_spectrum(net, x, values, say, top, net is networks[0])
            for net in networks
        ]

    name, widths = name_of(options.input), "-".join(map(str, (x.shape[1], *options.widths, 1)))
    grid = signal.shape or ()
    on = f"a {grid[0]} × {grid[1]} grid" if len(grid) == 2 else f"{rows:,} points"
    if options.model:
        title = f"NTK of {name_of(Path(options.model))} on {on} ({precision})"
    else:
        weights = name_of(options.weights) if options.weights else options.init
        title = f"NTK of a {widths} network on {on} ({weights}, {precision})"
    with replacing(files["eigenvalues"]) as file:
        np.save(file, spectra[0].eigenvalues)
    write_figure(spectrum_figure(spectra, signal, title, name), files["figure"])

    seconds = perf_counter() - start
    if options.json:
        print(as_json({**_summary(spectra[0], seconds, files), "taken": signal.taken}))
    else:
        print(_table(spectra[0], name, seconds, files))


def _summary(spectrum: "Spectrum", seconds: float, files: dict[str, Path]) -> dict[str, object]:
    return {
        "n": spectrum.rows,
        "lambda_max": float(spectrum.eigenvalues[-1]),
        "lambda_min": asdict(spectrum.smallest),
        "condition_number": asdict(spectrum.condition),
        "top": spectrum.eigenvalues[::-1][: len(spectrum.modes)].tolist(),
        "matrix_free": spectrum.rest is not None,
        "floor": spectrum.floor,
        "trace": spectrum.trace,
        "backend": spectrum.backend,
        "seconds": seconds,
        "files": {key: str(path) for key, path in files.items()},
    }


def _table(spectrum: "Spectrum", name: str, seconds: float, files: dict[str, Path]) -> str:
    largest, smallest, condition = spectrum.eigenvalues[-1], spectrum.smallest, spectrum.condition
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
        "N": f"{spectrum.rows}",
        "λ_max": f"{largest:.6g}" if largest > spectrum.floor else "below the rounding floor",
        "λ_min": bottom,
        "condition number": ratio,
        "backend": spectrum.backend,
        "time": f"{seconds:.1f} s, of which {spectrum.kernel_seconds:.2f} s for the kernel",
        "wrote": ", ".join(map(str, files.values())),
    }
    return "\n".join(f"{label:<18}{value}" for label, value in lines.items())
