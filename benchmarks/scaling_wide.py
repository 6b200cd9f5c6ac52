"""Prints the table in docs/studies.md of λ_min at N = 500, as n₁ grows to 65,536.

It needs about 6 GB. Give it a file name to keep finished runs there, and to resume from them.
"""

import sys
from pathlib import Path

import numpy as np

from ntkit import studies
from ntkit.io.journal import Journal

N, WIDTHS = 500, (1024, 4096, 16384, 65536)
NETWORKS = (("cos", 5, "he", 2), ("cos", 5, "unit", 1))  # Each ends with its number of seeds.


def main() -> None:
    cache = Journal(Path(sys.argv[1])) if sys.argv[1:] else None
    columns = ["Network", *(f"n₁ = {width:,}" for width in WIDTHS), "Exponent", "Last step's"]
    columns += ["a + b n₁", "Misfit: line, power law", "Predicted / measured"]
    print(f"| {' | '.join(columns)} |", "|---" * len(columns) + "|", sep="\n")
    for name, s, init, seeds in NETWORKS:
        options = {"activations": name, "s": s, "init": init, "seeds": seeds, "cache": cache}
        study = studies.scaling(samples=N, ratio=[width / N for width in WIDTHS], **options)
        means = [np.mean([r["lambda_min"] for r in study.runs if r["width"] == w]) for w in WIDTHS]
        fit, line, ratios = (study.summary[k][name] for k in ("exponents", "lines", "predictions"))
        cells = [
            f"`{name}`, s = {s}, `{init}`",
            *(f"{mean:.3g}" for mean in means),
            f"{fit['value']:.2f}",
            f"{np.log(means[-1] / means[-2]) / np.log(WIDTHS[-1] / WIDTHS[-2]):.2f}",
            f"{line['offset']:.3g} + {line['slope']:.3g} n₁",
            f"{line['misfit']:.1%}, {line['power_law_misfit']:.1%}",
            f"{ratios['least']:.2f} to {ratios['most']:.2f}",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
