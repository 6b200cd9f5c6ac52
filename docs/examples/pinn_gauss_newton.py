"""Solves the boundary layer −ε u'' + u' = 1, with u(0) = u(1) = 0, by a PINN and Gauss-Newton.

The equation and the boundary are two blocks of residuals. Nothing is tuned.
"""

import math

import torch
from torch import Tensor, nn

import ntkit

EPSILON = 0.1
INSIDE = torch.linspace(0, 1, 100, dtype=torch.float64)[:, None]
ENDS = INSIDE[[0, -1]]


def exact(x: Tensor) -> Tensor:
    return x - torch.expm1(x / EPSILON) / math.expm1(1 / EPSILON)


def solve(steps: int = 100, seed: int = 0) -> float:
    """Train a network, and return its relative L² error."""
    torch.manual_seed(seed)
    net = nn.Sequential(nn.Linear(1, 24), nn.Tanh(), nn.Linear(24, 1)).double()

    def equation(x: Tensor) -> Tensor:
        (slope,) = torch.autograd.grad(net(x.requires_grad_()).sum(), x, create_graph=True)
        (curvature,) = torch.autograd.grad(slope.sum(), x, create_graph=True)
        return slope - EPSILON * curvature - 1

    optimiser = ntkit.GaussNewton(net.parameters())
    for _ in range(steps):
        optimiser.step([(equation, INSIDE), (net, ENDS)], weights=[len(INSIDE) ** -0.5, 1])
    x = torch.linspace(0, 1, 1001, dtype=torch.float64)[:, None]
    return float((net(x).detach() - exact(x)).norm() / exact(x).norm())


if __name__ == "__main__":
    print(f"relative error {solve():.1e}")
