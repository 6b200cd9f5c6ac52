"""`ntkit spectrum`: its flags, and its report."""

import argparse
import json
import math
import sys
import warnings
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ntkit.spectra.floor import Estimate
    from ntkit.studies.spectrum import Spectrum


def add_command(commands: Any) -> None:
    summary = "the NTK spectrum of a network on a picture's pixel grid"
    parser = commands.add_parser("spectrum", help=summary, description=f"Compute {summary}.")
    parser.set_defaults(run=_run)
    add = parser.add_argument
    add("image", nargs="?", type=Path, metavar="IMAGE", help="default: a built-in photograph")
    add("--size", type=_positive, default=64, help="pixels on each side (default: 64)")
    add(
        "--widths", type=_widths, default="256,256,256", help="hidden layers (default: %(default)s)"
    )
    add("--activation", default="cos", help="cos (default), sin, relu, tanh, gaussian or sinc")
    add("--s", type=float, help="frequency (default: 30 for cos and sin, else 1)")
    add("--init", default="siren", help="siren (default), he, lecun or unit")
    add("--seed", type=int, default=0, help="of the weights (default: 0)")
    add("--dtype", choices=("float32", "float64"), default="float64", help="default: float64")
    add("--out", type=Path, default="ntkit-spectrum", metavar="DIR", help="default: %(default)s")
    add("--json", action="store_true", help="print one JSON object instead of the table")
    parser.allow_abbrev = False  # A flag added later must not break a script.


def _positive(text: str) -> int:
    if not text.strip().isdecimal() or not 0 < int(text) < 2**31:
        raise argparse.ArgumentTypeError(f"expected a positive integer below 2^31, not {text!r}")
    return int(text)


def _widths(text: str) -> list[int]:
    try:
        return [_positive(part) for part in text.split(",")]
    except argparse.ArgumentTypeError:
        message = f"expected positive integers such as 256,256,256, not {text!r}"
        raise argparse.ArgumentTypeError(message) from None


def _run(options: argparse.Namespace) -> None:
    import numpy as np

    from ntkit.arrays import as_dtype
    from ntkit.io.images import SAMPLE, SAMPLE_CREDIT, read_image
    from ntkit.io.results import prepare_folder, replacing
    from ntkit.plots.spectrum import spectrum_figure
    from ntkit.studies.spectrum import compared_networks, image_spectrum, require_room

    start = perf_counter()
    size, dtype = options.size, as_dtype(options.dtype, "spectrum")
    require_room(size, dtype)
    picture, (width, height) = read_image(options.image or SAMPLE, size)
    networks = compared_networks(
        options.widths, options.activation, options.s, options.init, options.seed, dtype
    )
    prepare_folder(options.out)

    if width != height:
        _say(f"using the central square of the {width} × {height} picture")
    spectra = [image_spectrum(net, picture, _say) for net in networks]

    name = options.image.name.encode(errors="replace").decode() if options.image else SAMPLE_CREDIT
    shape = "-".join(map(str, (2, *options.widths, 1)))
    title = f"NTK of a {shape} network on a {size} × {size} grid ({options.init}, {options.dtype})"
    files = {"eigenvalues": options.out / "eigenvalues.npy", "figure": options.out / "spectrum.png"}
    with replacing(files["eigenvalues"]) as file:
        np.save(file, spectra[0].eigenvalues)
    with replacing(files["figure"]) as file, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # A file's name may be in any script.
        caption = name if len(name) <= 36 else f"{name[:35]}…"
        spectrum_figure(spectra, picture, title, caption).savefig(file, format="png")

    seconds = perf_counter() - start
    if options.json:
        print(json.dumps(_summary(spectra[0], seconds, files), allow_nan=False))
    else:
        print(_table(spectra[0], name, seconds, files))


def _say(step: str) -> None:
    print(step, file=sys.stderr, flush=True)


def _summary(spectrum: "Spectrum", seconds: float, files: dict[str, Path]) -> dict[str, object]:
    def estimate(of: "Estimate") -> dict[str, object]:
        numbers = {"value": of.value, "lower": of.lower, "upper": of.upper}
        finite = {key: value if math.isfinite(value) else None for key, value in numbers.items()}
        return {**finite, "resolved": of.resolved, "reason": of.reason}

    return {
        "n": len(spectrum.eigenvalues),
        "lambda_max": float(spectrum.eigenvalues[-1]),
        "lambda_min": estimate(spectrum.smallest),
        "condition_number": estimate(spectrum.condition),
        "floor": spectrum.floor,
        "trace": spectrum.trace,
        "backend": spectrum.backend,
        "seconds": seconds,
        "files": {key: str(path) for key, path in files.items()},
    }


def _table(spectrum: "Spectrum", name: str, seconds: float, files: dict[str, Path]) -> str:
    largest, smallest, condition = spectrum.eigenvalues[-1], spectrum.smallest, spectrum.condition
    if not smallest.resolved:
        bottom = f"below the rounding floor: at most {smallest.upper:.2g}"
        ratio = f"at least {condition.lower:.2g}"
    elif smallest.value == 0:
        bottom, ratio = f"0, because {smallest.reason}", "infinite"
    else:
        error = max(smallest.upper - smallest.value, smallest.value - smallest.lower)
        bottom, ratio = f"{smallest.value:.6g} ± {error:.1g}", f"{condition.value:.3g}"
    lines = {
        "picture": name,
        "N": f"{len(spectrum.eigenvalues)}",
        "λ_max": f"{largest:.6g}" if largest > spectrum.floor else "below the rounding floor",
        "λ_min": bottom,
        "condition number": ratio,
        "backend": spectrum.backend,
        "time": f"{seconds:.1f} s, of which {spectrum.kernel_seconds:.2f} s for the kernel",
        "wrote": ", ".join(map(str, files.values())),
    }
    return "\n".join(f"{label:<18}{value}" for label, value in lines.items())
