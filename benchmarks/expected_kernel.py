"""Prints the table in docs/api.md of how near `expected_ntk` is to real networks' kernels."""

import torch

import ntkit

NETWORKS = (("cos", 30, "siren"), ("cos", 3, "he"), ("relu", 1, "he"), ("relu", 1, "siren"))
SEEDS = {4: 8000, 16: 4000, 64: 1500, 256: 400}  # By width. Narrower networks vary more.


def cell(x: torch.Tensor, width: int, activation: str, s: float, init: str) -> str:
    """Give the relative error of the mean, its standard error, and one network's distance."""
    widths = [x.shape[1], width, width, width, 1]
    expected = ntkit.expected_ntk(x, widths=widths, activation=activation, s=s, init=init)
    nets = (
        ntkit.MLP(widths, activation, s, init, seed=seed, dtype=torch.float64)
        for seed in range(SEEDS[width])
    )
    real = torch.stack([ntkit.ntk(net, x) for net in nets])
    size = real.mean(0).norm()
    error, noise = (expected - real.mean(0)).norm() / size, real.std(0).norm() / len(real) ** 0.5
    single = (real - expected).norm(dim=(1, 2)).median() / size
    return f"{error:.1%} ± {noise / size:.1%} ({single:.0%})"


def main() -> None:
    x = 2 * torch.rand(16, 2, dtype=torch.float64, generator=torch.Generator().manual_seed(99)) - 1
    print("| Network |", " | ".join(f"Width {width}" for width in SEEDS), "|")
    print("|---" * (1 + len(SEEDS)) + "|")
    for activation, s, init in NETWORKS:
        cells = " | ".join(cell(x, width, activation, s, init) for width in SEEDS)
        print(f"| `{activation}`, s = {s}, `{init}` | {cells} |", flush=True)


if __name__ == "__main__":
    main()
