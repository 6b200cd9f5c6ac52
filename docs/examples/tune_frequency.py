"""Tunes a sine network's frequency s for a picture by gradient, without training the network.

A wide network, trained on some pixels, predicts the others as kernel regression with its NTK does.
That prediction's error is a function of K, and K is a function of s.
"""

from importlib.resources import files

import numpy as np
import torch
from PIL import Image
from torch import Tensor

import ntkit

SIDE = 20
PATH = files("ntkit") / "io/data/camera.png"  # Or a picture of your own.
PIXELS = torch.tensor(np.array(Image.open(PATH).convert("L").resize((SIDE, SIDE))) / 255).flatten()
PIXELS = (PIXELS - PIXELS.mean()) / PIXELS.std()
X = ntkit.grid(SIDE, SIDE, dtype=torch.float64)
SEEN = (torch.arange(SIDE)[:, None] + torch.arange(SIDE)).flatten() % 2 == 0  # A chessboard.
NET = ntkit.MLP([2, 128, 128, 1], activation="sin", s=1.0, dtype=torch.float64)


def error(s: Tensor | float) -> Tensor:
    """Return the mean squared error on the unseen pixels, with the first layer's frequency at s."""
    kernel = ntkit.ntk(lambda x: NET(s * x), X, differentiable=True)[:, SEEN]
    own = kernel[SEEN]
    ridge = 1e-3 * own.diagonal().mean() * torch.eye(len(own))
    predicted = kernel[~SEEN] @ torch.linalg.solve(own + ridge, PIXELS[SEEN])
    return (predicted - PIXELS[~SEEN]).square().mean()


def tuned(start: float, steps: int = 12) -> float:
    log_s = torch.tensor(start, dtype=torch.float64).log().requires_grad_()
    optimiser = torch.optim.Rprop([log_s], lr=0.2, step_sizes=(1e-3, 0.5))
    for _ in range(steps):
        optimiser.zero_grad()
        error(log_s.exp()).backward(inputs=[log_s])
        optimiser.step()
    return log_s.exp().item()


if __name__ == "__main__":
    s = tuned(2.0)
    print(f"s from 2 to {s:.1f}: error from {error(2.0):.3f} to {error(s):.3f}")
