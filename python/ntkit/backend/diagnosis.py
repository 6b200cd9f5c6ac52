"""Finds what was built, what this machine has, and whether the kernels are right on it."""

import dataclasses
import platform
from importlib.metadata import version
from typing import Any

import torch

from ntkit import __version__, torch_internals
from ntkit.backend.choice import backends
from ntkit.backend.cuda import gpu, self_check


def versions() -> dict[str, str]:
    libraries = {name: version(name) for name in ("numpy", "scipy")}
    own = {"ntkit": __version__, "python": platform.python_version()}
    return {**own, "torch": str(torch.__version__), **libraries}


def diagnose() -> dict[str, Any]:
    """Run every self-check on every GPU, and return a report. docs/command.md lists its keys."""
    try:
        build = gpu.describe_build(gpu.extension())
    except gpu.Unusable:
        build = None
    statuses = backends()
    cards = [_examine(index) for index in range(torch.cuda.device_count())]
    sound = all(card["obstacle"] is None and not any(card["failures"].values()) for card in cards)
    usable = statuses["cpu"].usable and (statuses["cuda"].usable or not cards)
    return {
        **versions(),
        "torch_cuda": torch.version.cuda,
        "torch_lacks": (lacks := torch_internals.missing()),
        "cuda_build": build,
        "backends": {name: dataclasses.asdict(status) for name, status in statuses.items()},
        "gpus": cards,
        "healthy": not lacks and usable and sound,
    }


def _examine(index: int) -> dict[str, Any]:
    try:
        card = gpu.open_gpu(torch.device("cuda", index))
    except gpu.Unusable as error:
        unknown = dict.fromkeys(("name", "capability", "code"))
        return {"index": index, **unknown, "obstacle": str(error), "failures": {}}
    kernels = (*card.policies, *self_check.COSINE_PASSES.values())
    return {
        "index": index,
        "name": card.name,
        "capability": f"{card.capability / 10:.1f}",
        "code": f"sm_{card.architecture}",
        "obstacle": None,
        "failures": {kernel: self_check.failure(card, kernel) for kernel in kernels},
    }
