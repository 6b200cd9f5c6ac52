"""Prints the table in docs/studies.md that holds `frequency`'s advice against full training.

    python benchmarks/frequency_advice.py [--size 32] [--samples 1024] [--seeds 2] FILE...

Both costs are CPU time. The advice's is the whole study's, kernels included. It is compared with
training every candidate and doing nothing else.
"""

import argparse
from pathlib import Path
from time import process_time

import numpy as np
import torch

import ntkit
from ntkit import studies
from ntkit.io.signals import Choices, read_signal
from ntkit.studies.descent import loss_of, train_with_adam


def trained(x: torch.Tensor, y: torch.Tensor, s: float, seed: int, settings: dict) -> list[float]:
    """Train one candidate as `--train` does. Return its held-out error and its CPU time."""
    start = process_time()
    order = torch.from_numpy(np.random.default_rng(seed).permutation(len(x)))
    test, rest = order.tensor_split([round(settings["held_out"] * len(x))])
    net = ntkit.MLP([x.shape[1], *settings["widths"], 1], s=s, seed=seed, dtype=torch.float64)
    train_with_adam(net, x[rest], y[rest], settings["steps"], settings["learning_rate"])
    return [loss_of(net, x[test], y[test]), process_time() - start]


def row(path: Path, options: argparse.Namespace) -> list[str]:
    signal = read_signal(path, Choices(side=options.size, samples=options.samples))
    x, y = torch.tensor(signal.x), torch.tensor((signal.y - signal.y.mean()) / signal.y.std())
    start = process_time()
    study = studies.frequency(x, y, seeds=options.seeds, device="cpu")
    advice, settings = process_time() - start, study.settings
    full = np.array(
        [[trained(x, y, s, seed, settings) for seed in settings["seeds"]] for s in settings["s"]]
    )
    errors = dict(zip(settings["s"], full[..., 0].mean(1), strict=True))
    training = full[..., 1].sum()
    choice, best = study.summary["recommended"]["cos"], min(errors, key=errors.get)
    steps = np.mean([run["trial_steps"] for run in study.runs]) / settings["steps"]
    return [
        path.stem,
        f"{best:g} ({errors[best]:.3g})",
        *(
            f"{s:g} ({errors[s] / errors[best] - 1:+.0%})"
            for s in (choice["kernel_s"], choice["s"])
        ),
        f"{steps:.0%}",
        f"{advice:.0f} s of {training:.0f} s ({advice / training:.0%})",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    for flag, default in (("--size", 32), ("--samples", 1024), ("--seeds", 2)):
        parser.add_argument(flag, type=int, default=default)
    options = parser.parse_args()
    # Torch loads its optimisers at their first use, which neither side should pay for.
    studies.frequency(ntkit.grid(16), ntkit.grid(16), widths=[4], steps=1, seeds=1, device="cpu")
    columns = ["Signal", "Best s (its error)", "Kernel's s", "Recommended s", "Steps", "CPU time"]
    print(f"| {' | '.join(columns)} |", "|---" * len(columns) + "|", sep="\n")
    for path in options.files:
        print(f"| {' | '.join(row(path, options))} |", flush=True)


if __name__ == "__main__":
    main()
