"""Defines the flags that several subcommands share, and parses their values."""

import argparse
import math
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

BUILT_IN_FLAGS = ("widths", "activation", "init", "bias", "wide_layer")
FILE_KINDS = "a picture, a WAV file, a .npy or .npz file, or a table such as .csv or .csv.gz"


class Noted(argparse.Action):
    """Stores a flag's value, and notes in `given` that it was typed. Lists are joined into one."""

    def __call__(self, parser: Any, namespace: Any, values: Any, flag: str | None = None) -> None:
        if self.nargs == "+":
            values = [value for part in values for value in part]
        elif self.nargs == 0:
            values = not str(flag).startswith("--no-")
        setattr(namespace, self.dest, values)
        namespace.given = {*getattr(namespace, "given", ()), self.dest}


def add_network_flags(parser: argparse.ArgumentParser) -> None:
    def add(flag: str, help: str, **more: Any) -> None:
        parser.add_argument(flag, action=Noted, help=help, **more)

    widths = listed(positive, "positive integers such as 256,256,256")
    add("--widths", "hidden layers (default: %(default)s)", type=widths, default="256,256,256")
    add("--activation", "cos (default), sin, relu, tanh, gaussian or sinc", default="cos")
    add("--s", "frequency (default: 30 for cos and sin, else 1)", type=float)
    add("--init", "siren (default), he, lecun or unit", default="siren")
    add("--seed", "of the weights (default: 0)", type=int, default=0)
    add_model_flags(parser)


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", metavar="FILE.py:FACTORY", help="your own network, in place of the built-in one")
    weights = "a state dict, in a .safetensors or .npz file or from torch.save"
    add("--weights", type=Path, metavar="FILE", help=weights)


def add_table_flags(parser: argparse.ArgumentParser, rescale: bool = False) -> None:
    add = parser.add_argument_group("for a table, or a .npy or .npz file").add_argument
    names = listed(str, "names or numbers such as x,y")
    add(
        "--columns",
        type=names,
        default=(),
        metavar="A,B",
        help="the coordinates: columns, or a .npz file's arrays, by name or by number from 1 "
        "(default: every numeric column)",
    )
    add("--target", type=names, default=(), metavar="C", help="the column of the signal's values")
    add("--decimal", choices=(".", ","), metavar="MARK", help=". or , where the table is ambiguous")
    add(
        "--rescale",
        action=argparse.BooleanOptionalAction,
        default=rescale,
        help=f"map each coordinate to [-1, 1] (default: {'yes' if rescale else 'no'})",
    )


def add_device_flag(parser: argparse.ArgumentParser) -> None:
    choices = ("auto", "cpu", "cuda")
    parser.add_argument("--device", choices=choices, default="auto", help="auto: a GPU, if any")


def add_common_flags(parser: argparse.ArgumentParser, memory: bool = True) -> None:
    add = parser.add_argument
    if memory:
        add("--memory", type=_size, metavar="SIZE", help="cap on working memory, such as 4G")
    add("--json", action="store_true", help="print one JSON object instead of the table")
    parser.allow_abbrev = False  # A flag added later must not break a script.


def positive(text: str) -> int:
    if not text.strip().isdecimal() or not 0 < int(text) < 2**31:
        raise argparse.ArgumentTypeError(f"expected a positive integer below 2^31, not {text!r}")
    return int(text)


def positive_real(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected a positive number, not {text!r}")


def listed(read: Callable[[str], Any], expected: str) -> Callable[[str], list[Any]]:
    """Return a parser of comma-separated values, each of which is parsed by `read`."""

    def read_all(text: str) -> list[Any]:
        parts = [part.strip() for part in text.split(",")]
        try:
            if all(parts):
                return [read(part) for part in parts]
        except argparse.ArgumentTypeError:
            pass
        raise argparse.ArgumentTypeError(f"expected {expected}, not {text!r}")

    return read_all


def _size(text: str) -> float:
    match = re.fullmatch(
        r"(\d+\.?\d*(?:e\+?\d+)?|\.\d+) *(?:([kmgt])(i)?)?b?", text.strip().lower()
    )
    if match is None or float(match[1]) == 0:
        raise argparse.ArgumentTypeError(f"expected a size such as 500M, 4G or 2GiB, not {text!r}")
    return float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " ")


def say(step: str) -> None:
    print(step, file=sys.stderr, flush=True)
