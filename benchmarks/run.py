"""Times the whole `ntkit.ntk` call beside its rivals. docs/performance.md has the method."""

import argparse
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch

import drop_in
import general
import gradient
import ntkit
import rivals
import spectra
import tables
import training
import whole_spectrum
from harness import GEMM_SIZE, in_a_new_process, judged, require_agreement
from ntkit.bench.meters import Gemms, machine, median_seconds, with_peak
from ntkit.bench.plain import blocked, formula
from ntkit.bench.report import Report, Row, table
from ntkit.bench.shapes import MAIN, Shape
from ntkit.io.results import prepare_folder


def race(
    n: int, dtype: torch.dtype, rival: Callable[..., torch.Tensor]
) -> tuple[list[str], dict[str, Callable[[], object]]]:
    """Check ntkit against the rival, and return the models' names and all the calls to time."""
    net, x = rivals.network(dtype), rivals.points(n, dtype)
    ours = {name: partial(ntkit.ntk, model, x) for name, model in rivals.models(net).items()}
    expected = rival(net, x)
    for name, call in ours.items():
        require_agreement(call(), expected, f"{name} at N = {n}")
    return list(ours), {**ours, "rival": partial(rival, net, x)}


def speedups(names: list[str], seconds: dict[str, float]) -> dict[str, float]:
    return {name: seconds["rival"] / seconds[name] for name in names}


def large(dtype: torch.dtype) -> Iterator[Row]:
    n = 8192
    names, calls = race(n, dtype, formula)
    seconds = median_seconds(calls, rounds=3)
    ratios = speedups(names, seconds)
    yield from judged("N = 8192: against the plain formula", dtype, 3.5, ratios, seconds)

    # A race of its own, with more rounds: this ratio must be read to a few per cent.
    del calls["rival"]
    # The GEMMs write to memory that they already own. This call does likewise, which shows what
    # the others pay the operating system for a new K.
    names.append("MLP with out=")
    calls[names[-1]] = partial(calls["MLP"], out=calls["MLP"]())
    gemms = Gemms(dtype, size=GEMM_SIZE)
    seconds = median_seconds(calls | gemms.calls, rounds=15)
    useful = Shape(MAIN, n).operations
    shares = {name: useful / seconds[name] / gemms.rate(seconds) for name in names}
    yield from judged("N = 8192: share of the best GEMM rate", dtype, 0.85, shares, seconds)


def medium(dtype: torch.dtype) -> Iterator[Row]:
    names, calls = race(1024, dtype, rivals.jacobian_contraction)
    seconds = median_seconds(calls, rounds=5, repeats=dict.fromkeys(names, 9))
    yield from judged("N = 1024: against torch.func", dtype, 100, speedups(names, seconds), seconds)


def small(dtype: torch.dtype) -> Iterator[Row]:
    names, calls = race(256, dtype, formula)
    net, x = rivals.network(dtype), rivals.points(256, dtype)
    tiled = {f"blocked by {t}": partial(blocked, net, x, None, "matrix", t) for t in (128, 256)}
    for name, call in tiled.items():
        require_agreement(call(), calls["rival"](), name)
    names.append("new function at each call")
    calls[names[-1]] = lambda: ntkit.ntk(lambda x: net(x), x)
    seconds = median_seconds(calls | tiled, rounds=20, repeats=25)
    ratios = speedups(names, seconds)
    yield from judged("N = 256: against the plain formula", dtype, 1, ratios, seconds)
    best = min(seconds[name] for name in tiled)
    ratios = {name: best / seconds[name] for name in ("MLP", "hand-written", "function")}
    yield from judged("N = 256: against blocked torch", dtype, 1.2, ratios, seconds)


def encodings(dtype: torch.dtype) -> Iterator[Row]:
    x = rivals.points(256, dtype)
    for name, model in rivals.encoded(dtype).items():
        forms = {name: model, "rival": rivals.by_its_graph(model)}
        calls = {key: partial(ntkit.ntk, form, x) for key, form in forms.items()}
        require_agreement(calls[name](), calls["rival"](), name)
        seconds = median_seconds(calls, rounds=20, repeats=10)
        ratios = speedups([name], seconds)
        yield from judged("N = 256: encoded, against its graph", dtype, 1, ratios, seconds)


def _peak_here(name: str, n: int, dtype: torch.dtype) -> int:
    model, x = rivals.models(rivals.network(dtype))[name], rivals.points(n, dtype)
    ntkit.ntk(model, x[:64])  # Loads the libraries' code, which counts as the interpreter's.
    return with_peak(lambda: ntkit.ntk(model, x), x.device)[1]


def memory(dtype: torch.dtype) -> Iterator[Row]:
    if sys.platform != "linux":
        return
    n, names = 16384, rivals.models(rivals.network(dtype))
    peaks = {name: in_a_new_process(_peak_here, name, n, dtype) for name in names}
    kernel, factors = n * n * dtype.itemsize, n * rivals.DEPTH * dtype.itemsize
    ratios = {name: (peak - kernel) / factors for name, peak in peaks.items()}
    yield from judged("N = 16384: (peak memory − K) / factors", dtype, 3, ratios, peaks, True)


def main() -> None:
    others = drop_in, general, gradient, spectra, whole_spectrum, tables, training
    listed = [large, medium, small, encodings, memory, *(p for one in others for p in one.PARTS)]
    parts = {part.__name__: part for part in listed}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures here")
    arguments = parser.parse_args()
    if path := arguments.json:
        if path.exists() and not path.is_file():
            parser.error(f"--json takes a file, which '{path}' is not.")
        path = path.resolve()  # The file is replaced, and a link to it must not be.
        prepare_folder(path.parent)

    report = Report(path, machine())
    print(report.header)
    for part in arguments.only:
        done = len(report.rows)
        for dtype in (torch.float32, torch.float64):
            report.add(parts[part](dtype))
        print(table(report.rows[done:]), flush=True)


if __name__ == "__main__":
    main()
