"""Runs `ntkit bench` with the published peers as rivals. docs/performance.md has the method."""

import argparse
import json
import select
import subprocess
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ntkit.bench.meters import resident_bytes
from ntkit.bench.race import (
    FORMULA,
    OUT_OF_MEMORY,
    Contender,
    Excused,
    Problem,
    Trial,
    local_contenders,
)
from ntkit.cli import bench

HERE = Path(__file__).parent
SCRIPTS = {
    "neural-tangents": "with_neural_tangents.py",
    "asdl": "with_torch.py",
    "torch.func": "with_torch.py",
}
# Each method's environment, and whether it works with whole Jacobians, at N² P operations.
METHODS = {
    "ASDL": ("asdl", False),
    "neural-tangents 3": ("neural-tangents", False),
    "neural-tangents 1": ("neural-tangents", True),
    "neural-tangents 2": ("neural-tangents", True),
    "torch.func, Jacobians": ("torch.func", True),
    "torch.func, products": ("torch.func", True),
}
_SLOW = 3.0  # Seconds, past which a peer is timed only twice.
_PATIENCE = 300  # Seconds for any answer.


class Worker:
    """Runs one method in a process of its own, which is started again if it dies."""

    def __init__(self, environment: str) -> None:
        python = HERE.parents[1] / "build/peers" / environment / "bin/python"
        self._command = [python, HERE / SCRIPTS[environment]]
        self._process: subprocess.Popen[str] | None = None

    @property
    def pid(self) -> int:
        assert self._process is not None
        return self._process.pid

    def ask(self, **request: Any) -> dict[str, Any]:
        pipe = subprocess.PIPE
        self._process = self._process or subprocess.Popen(
            self._command, stdin=pipe, stdout=pipe, text=True
        )
        with suppress(BrokenPipeError):  # It was killed while idle, which the next lines find.
            print(json.dumps(request), file=self._process.stdin, flush=True)
        if not select.select([self._process.stdout], [], [], _PATIENCE)[0]:
            self.close()
            raise Excused(f"over {_PATIENCE} s")
        if not (line := self._process.stdout.readline()):
            status = self._process.wait()
            self.close()
            raise Excused(OUT_OF_MEMORY if status == -9 else f"ended with status {status}")
        answer = json.loads(line)
        if error := answer.get("error"):
            full = any(word in error for word in ("Memory", "allocate", "EXHAUSTED"))
            raise Excused(
                OUT_OF_MEMORY if full else error.removeprefix("NotImplementedError: ")[:99]
            )
        return answer

    def close(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.communicate()
            self._process = None


@dataclass
class Peer:
    method: str
    worker: Worker
    file: Path
    problem: Problem
    limit: float  # Seconds.

    def trial(self, rows: Tensor, columns: Tensor) -> Trial:
        if METHODS[self.method][1]:
            self._try_parts()
        setup = self._load(None)
        Path(f"/proc/{self.worker.pid}/clear_refs").write_text("5")
        held = resident_bytes(process=self.worker.pid)
        answer = self.worker.ask(method=self.method, rows=rows.tolist(), columns=columns.tolist())
        peak = max(resident_bytes(True, self.worker.pid) - held, 0)
        entries = torch.tensor(answer["entries"], dtype=torch.float64)
        return Trial(entries, answer["seconds"], peak, {"setup_seconds": setup})

    def __call__(self) -> float:
        return self.worker.ask(method=self.method)["seconds"]

    def _load(self, samples: int | None) -> float:
        return self.worker.ask(method=self.method, problem=str(self.file), samples=samples)[
            "seconds"
        ]

    def _try_parts(self) -> None:
        """Time ever larger parts, and give up if four times the last would pass the limit."""
        shape, samples = self.problem.shape, 16
        while samples < max(shape.n, shape.m or 0):
            self._load(samples)
            if 4 * (seconds := self()) > self.limit:
                self._load(2)  # Frees what it holds.
                raise Excused(f"too slow: {seconds:.2g} s for the first {samples} samples")
            samples *= 4


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    bench.add_flags(parser)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument(
        "--limit", type=float, default=6.0, help="seconds for a Jacobian route's call"
    )
    parser.set_defaults(shapes="all", device="cpu", rounds=3)
    options = parser.parse_args()
    if options.device != "cpu":
        parser.error("the peers are installed for the CPU. `ntkit bench` runs on a GPU.")
    workers = {method: Worker(METHODS[method][0]) for method in options.methods}

    def contenders(problem: Problem) -> dict[str, Contender]:
        arrays = {**problem.net.state_dict(), "x1": problem.x1, "x2": problem.x2}
        shape, file = problem.shape, Path(folder) / "problem.npz"
        settings = {"s": problem.net.s, "activation": shape.activation, "outputs": shape.outputs}
        np.savez(file, **settings, **{k: v.numpy() for k, v in arrays.items() if v is not None})
        ours = local_contenders(problem)
        del ours[FORMULA]
        return ours | {m: Peer(m, own, file, problem, options.limit) for m, own in workers.items()}

    try:
        with tempfile.TemporaryDirectory() as folder:
            return bench.run(options, contenders, slow=_SLOW)
    finally:
        for worker in workers.values():
            worker.close()


if __name__ == "__main__":
    sys.exit(main())
