"""Answers requests in a peer's worker. It runs in the peer's environment, which has no ntkit.

A request is one line of JSON on stdin, and so is its answer on stdout.
"""

import ctypes
import json
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

# From a method's name and a problem, to a call that gives the kernel in the peer's own layout:
# (N, M), or (N, M, O, O). Making the call is where a peer compiles.
Prepare = Callable[[str, Mapping[str, Any]], Callable[[], Any]]


def serve(prepare: Prepare) -> None:
    answers, sys.stdout = sys.stdout, sys.stderr
    Path("/proc/self/oom_score_adj").write_text("1000")  # If memory runs out, this process goes.
    calls = {}
    for request in map(json.loads, sys.stdin):
        method, start, answer = request["method"], time.perf_counter(), {}
        try:
            if "problem" in request:
                problem = _load(request["problem"], request["samples"])
                calls[method] = prepare(method, problem)
                ctypes.CDLL(None).malloc_trim(0)  # Memory kept from before would hide the peak.
            else:
                kernel = calls[method]()
                answer["seconds"] = time.perf_counter() - start
                if "rows" in request:
                    answer["entries"] = _entries(np.asarray(kernel), request)
                del kernel
            answer.setdefault("seconds", time.perf_counter() - start)
        except Exception as error:
            answer = {"error": f"{type(error).__name__}: {error}"}
        print(json.dumps(answer), file=answers, flush=True)


def _load(path: str, samples: int | None) -> dict[str, Any]:
    with np.load(path) as stored:
        problem = {key: value.item() if value.ndim == 0 else value for key, value in stored.items()}
    depth = sum(key.endswith("weight") for key in problem)
    layers = [[problem[f"layers.{i}.{part}"] for part in ("weight", "bias")] for i in range(depth)]
    x1, x2 = problem["x1"][:samples], problem["x2"][:samples] if "x2" in problem else None
    return {**problem, "layers": layers, "x1": x1, "x2": x2}


def _entries(kernel: np.ndarray, request: Mapping[str, Any]) -> list[list[float]]:
    rows, columns = np.array(request["rows"])[:, None], np.array(request["columns"])
    if kernel.ndim == 2:
        return kernel[rows, columns].tolist()
    each = kernel.shape[2]
    return kernel[rows // each, columns // each, rows % each, columns % each].tolist()
