"""Runs the `ntkit` command. Nothing here imports torch until a subcommand runs."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NoReturn

from ntkit import __version__
from ntkit.cli import bench, doctor, kernel, spectrum, study
from ntkit.errors import NTKError

_CALLERS = ("ntk", "MLP", "grid", "Kernel", "top_eigenpairs", "spectral_density")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}. See '{self.prog} --help'.\n")


def _budget(size: float | None) -> AbstractContextManager[None]:
    if size is None:
        return nullcontext()
    from ntkit.memory import memory_budget

    return memory_budget(size)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a subcommand and return its exit status. ntkit's errors print one line and give 2."""
    parser = _Parser(prog="ntkit", description="Neural tangent kernels of coordinate networks.")
    parser.add_argument("--version", action="version", version=f"ntkit {__version__}")
    commands = parser.add_subparsers(title="commands", dest="command", required=True)
    for command in (spectrum, kernel, study, bench, doctor):
        command.add_command(commands)
    options = parser.parse_args(arguments)
    try:
        with _budget(getattr(options, "memory", None)):
            return options.run(options) or 0
    except (NTKError, MemoryError, RuntimeError) as error:
        from ntkit.memory import ran_out_of_memory

        if not (isinstance(error, NTKError) or ran_out_of_memory(error)):
            raise
        message = " ".join(str(error).splitlines()) or "out of memory."
        for caller in (*_CALLERS, options.command, getattr(options, "study", "ntk")):
            message = message.removeprefix(f"{caller}: ")
        print(f"ntkit {options.command}: {message}", file=sys.stderr)
        return 2


def run() -> NoReturn:
    """Set up signals and streams for the installed command, run `main`, and exit."""
    # Python would hold Ctrl-C back until LAPACK returns, which can take minutes. No file is left
    # half written under its own name, so the process can simply end.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    if os.name == "posix":  # As in `ntkit spectrum | head -1`.
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    for stream in (sys.stdout, sys.stderr):  # An ASCII terminal has no λ.
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    sys.exit(main())
