"""Runs a study from its flags, and writes its files."""

import argparse
import sys
from contextlib import redirect_stdout
from pathlib import Path
from time import perf_counter
from typing import Any

import torch

from ntkit import studies
from ntkit.backend.diagnosis import versions
from ntkit.cli.inputs import device_of, factory_of, name_of, require_other, signal_of
from ntkit.cli.options import say
from ntkit.cli.study_text import table
from ntkit.errors import NTKValueError
from ntkit.io.journal import Journal
from ntkit.io.results import as_json, replacing, write_csv, write_figure, write_json
from ntkit.plots import studies as figures
from ntkit.plots.paper import paper_figure
from ntkit.studies.points import DRAWN


def run(options: argparse.Namespace, sizes: tuple[int, int] | None, drawn_side: int) -> None:
    start, name = perf_counter(), options.study
    arguments = {key: getattr(options, key) for key in getattr(options, "given", ())}
    if "activation" in arguments:
        arguments["activations"] = arguments.pop("activation")
    if options.weights and not options.model:
        raise NTKValueError("--weights needs --model, as a study makes its own built-in networks.")
    if options.weights and name == "drift":  # Nothing random is left.
        arguments.setdefault("seeds", 1)
    data, source = ([], {}) if name == "paper" else _data(options, arguments, sizes, drawn_side)

    suffixes = {"runs": "csv", "report": "json", "figure": "png", "figure_pdf": "pdf"}
    suffixes |= {"network": "pt"} if name == "memorization" else {}
    files = {kind: options.out / f"{name}.{suffix}" for kind, suffix in suffixes.items()}
    for path in files.values():
        require_other(path, options)
    with redirect_stdout(sys.stderr):  # A user's model may print.
        arguments |= {"model": factory_of(options)} if options.model else {}
        arguments["device"] = device_of(options)
        journal = Journal(options.out / f".{name}.resume")
        study = getattr(studies, name)(*data, **arguments, cache=journal, progress=True)
    if journal.reused:
        say(f"{journal.reused} finished runs were read back from {journal.path}")

    write_csv(files["runs"], study.runs)
    if study.fit is not None:
        with replacing(files["network"]) as file:
            state = {key: value.cpu() for key, value in study.fit.network.state_dict().items()}
            torch.save({"state_dict": state, "x": study.fit.x.cpu(), "y": study.fit.y.cpu()}, file)
    caption = name_of(options.input) if options.input or sizes else None
    draw = paper_figure if name == "paper" else getattr(figures, name)
    write_figure(draw(study, caption), files["figure"], files["figure_pdf"])
    report = {
        "study": name,
        **study.summary,
        "notes": study.notes,
        "settings": study.settings | source,
        "seeds": study.settings["seeds"],
        "versions": versions(),
        "seconds": round(perf_counter() - start, 3),
        "files": {kind: str(path) for kind, path in files.items()},
    }
    write_json(files["report"], report)
    print(as_json(report) if options.json else table(study, list(files.values())))


def _data(
    options: argparse.Namespace,
    arguments: dict[str, Any],
    sizes: tuple[int, int] | None,
    drawn_side: int,
) -> tuple[list[Any], dict[str, Any]]:
    """Read the input. Return the study's positional arguments, and the report's file entries."""
    source = {key: str(value) for key in ("model", "weights") if (value := getattr(options, key))}
    if "data" in arguments:
        if options.input:
            raise NTKValueError("give INPUT or --data, not both.")
        if arguments["data"] not in DRAWN and Path(arguments["data"]).is_file():
            options.input = Path(arguments.pop("data"))
    if sizes is None and options.input is None:
        if options.size or options.columns or options.target or options.decimal or options.rescale:
            raise NTKValueError(
                "--size, --columns, --target, --decimal and --rescale need an INPUT."
            )
        return [], source

    if sizes is None:
        size = options.size
        signal = signal_of(options, side=size or drawn_side, samples=size, rows=size)
    else:
        side, points = (options.size or size for size in sizes)
        signal = signal_of(
            options, side=side, samples=points, rows=points, channels=options.channels
        )
        if signal.y is None:
            raise NTKValueError("name the column that holds the signal's values, with --target.")
    source |= {"input": str(options.input or name_of(None)), "taken": signal.taken}
    return [signal.x] if sizes is None else [signal.x, signal.y], source
