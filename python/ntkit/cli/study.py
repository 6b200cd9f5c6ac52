"""Defines the flags of `ntkit study`. One that is not typed is left to the study's own default."""

import argparse
from pathlib import Path
from typing import Any

from ntkit.cli.options import (
    FILE_KINDS,
    Noted,
    add_common_flags,
    add_device_flag,
    add_model_flags,
    add_table_flags,
    listed,
    positive,
    positive_real,
)

_COUNTS = {"type": listed(positive, "positive integers such as 100,200"), "nargs": "+"}
_REALS = {"type": listed(positive_real, "positive numbers such as 2,4.5"), "nargs": "+"}
_FLAGS: dict[str, tuple[str, dict[str, Any]]] = {
    "data": ("gaussian, sphere or grid; or a file, in place of INPUT", {}),
    "samples": ("the values of N", _COUNTS),
    "ratio": ("the wide layer's width over N; several sweep the width at one N", _REALS),
    "wide-layer": ("which hidden layer is wide, from 1", {"type": positive}),
    "input-dim": ("of drawn points", {"type": positive}),
    "widths": ("the hidden layers, but for any wide one", _COUNTS),
    "activation": (
        "any of cos, sin, relu, tanh, gaussian and sinc",
        {"type": listed(str, "names such as cos,relu"), "nargs": "+"},
    ),
    "s": ("frequency; beside other activations, relu keeps 1", {"type": positive_real}),
    "init": ("siren, he, lecun or unit", {}),
    "bias": ("whether layers have biases", {"nargs": 0}),
    "held-out": ("the share of the points that judge the fit", {"type": positive_real}),
    "trials": ("go on from the kernel's choice by a few trials of training", {"nargs": 0}),
    "train": ("check the recommendation by training every s in full", {"nargs": 0}),
    "steps": ("of training", {"type": int}),
    "learning-rate": ("of training", {"type": positive_real}),
    "newton-steps": ("the most of Gauss-Newton, which trains beside Adam", {"type": int}),
    "checkpoints": ("how many steps to measure at", {"type": positive}),
    "parts": (
        "8N and 15N are Figures 1 and 2, lipschitz is 3 and 4, relu is Nguyen et al.'s figure, and "
        "data is Figure 1 on other distributions",
        {"type": listed(str, "names such as 8N,lipschitz"), "nargs": "+"},
    ),
    "max-width": ("leave out points with a wider layer, to save time", {"type": positive}),
    "seeds": ("how many", {"type": positive}),
    "seed": ("the first", {"type": int}),
}
_SPELLINGS = {
    "activation": "--activations",
    "bias": "--no-bias",
    "learning-rate": "--lr",
    "trials": "--no-trials",
}

_NETWORK = {
    "activation": "cos,relu",
    "s": "30 for cos and sin, else 1",
    "init": "siren",
    "bias": "yes",
}
_SEEDS = {"seeds": "3", "seed": "0"}
_WIDENING = {
    "data": "gaussian",
    "samples": "25,50,100,200,400; or 100 with several ratios",
    "ratio": "8",
    "wide-layer": "1",
    "input-dim": "400; 2 for a grid",
    "widths": "400",
    **_NETWORK,
    "init": "he",
    "bias": "on a grid or a file's points",
    **_SEEDS,
}
# Each study's summary, and its flags with their defaults in words.
STUDIES = {
    "paper": (
        "the published figures of arXiv 2402.04783, beside our own runs",
        {"parts": "8N,15N,lipschitz,relu,data", "max-width": "none", **_SEEDS},
    ),
    "scaling": ("how λ_min grows with one layer's width", {**_WIDENING, "seeds": "5"}),
    "assumptions": (
        "each layer's σ_min, row norms and Lipschitz constant, against width",
        {**_WIDENING, "input-dim": "50; 2 for a grid"},
    ),
    "memorization": (
        "fitting random labels, by training and by construction",
        {
            "data": "gaussian",
            "samples": "from half the width to twice the parameters",
            "input-dim": "8; 2 for a grid",
            "widths": "16,16",
            **_NETWORK,
            "steps": "1000",
            "learning-rate": "0.003",
            "newton-steps": "30",
            **_SEEDS,
        },
    ),
    "frequency": (
        "which s suits a signal",
        {
            "held-out": "0.25",
            "widths": "128,128,128",
            **_NETWORK,
            "activation": "cos",
            "s": "ten, up to what the points can show",
            "trials": "yes",
            "train": "no",
            "steps": "500",
            "learning-rate": "0.001",
            **_SEEDS,
        },
    ),
    "drift": (
        "how far the kernel moves in training",
        {
            "widths": "128,128,128",
            **_NETWORK,
            "steps": "1000",
            "learning-rate": "half the largest stable one",
            "checkpoints": "12",
            **_SEEDS,
        },
    ),
}
# For those that fit a signal: a picture's longer side, and the points of a sound or a table.
SIZES = {"frequency": (48, 2048), "drift": (24, 512)}
_DRAWN_SIDE = 512  # For the others, which draw points from a picture's grid.


def add_command(commands: Any) -> None:
    summary = "test the theory of periodic networks, or choose s for a signal"
    parser = commands.add_parser("study", help=summary, description=f"{summary.capitalize()}.")
    names = parser.add_subparsers(title="studies", dest="study", required=True)
    for name, (about, defaults) in STUDIES.items():
        description = f"Study {about}. Run it again to resume."
        _add_flags(names.add_parser(name, help=about, description=description), name, defaults)


def _add_flags(parser: argparse.ArgumentParser, study: str, defaults: dict[str, str]) -> None:
    parser.set_defaults(run=_run)
    add, files = parser.add_argument, f"{FILE_KINDS} (default: a photograph)"
    if study in SIZES:
        add("input", nargs="?", type=Path, metavar="INPUT", help=files)
        side, points = SIZES[study]
        sizes = f"a picture's longer side (default: {side}), or else points (default: {points})"
        add("--size", type=positive, help=sizes)
        add("--channels", action="store_true", help="keep colours, or a sound's two sides")
    elif study != "paper":  # Its data and networks are the paper's own.
        add("input", nargs="?", type=Path, metavar="INPUT", help=f"{files}, to draw points from")
        sizes = f"a picture's longer side (default: {_DRAWN_SIDE}), or else points (default: all)"
        add("--size", type=positive, help=sizes)
    for flag, default in defaults.items():
        about, kind = (
            ("the values to try", _REALS) if (study, flag) == ("frequency", "s") else _FLAGS[flag]
        )
        spellings = [f"--{flag}", *_SPELLINGS.get(flag, "").split()]
        add(*spellings, action=Noted, help=f"{about} (default: {default})", **kind)
    if study == "paper":
        parser.set_defaults(input=None, model=None, weights=None)
    else:
        add_model_flags(parser)
        add_table_flags(parser, rescale=study in SIZES)
    add_device_flag(parser)
    add("--out", type=Path, default="ntkit-study", metavar="DIR", help="default: %(default)s")
    add_common_flags(parser)


def _run(options: argparse.Namespace) -> None:
    from ntkit.cli.study_run import run

    run(options, SIZES.get(options.study), _DRAWN_SIDE)
