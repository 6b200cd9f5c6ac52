"""Fits a small photograph to rounding with Gauss-Newton, and with Adam for comparison."""

from importlib.resources import files

import matplotlib.pyplot as plt
import numpy as np
import torch
from matplotlib.colors import LogNorm
from PIL import Image

import ntkit

SIDE = 28
photo = Image.open(files("ntkit") / "io/data/camera.png").resize((SIDE, SIDE))  # Or your own.
x, y = ntkit.grid(SIDE, SIDE, dtype=torch.float64), torch.tensor(np.array(photo) / 255).flatten()


def fit(name, steps):
    net = ntkit.MLP([2, 96, 96, 96, 1], activation="sin", dtype=torch.float64)

    def residual(x, y):
        return net(x)[:, 0] - y

    newton, adam = ntkit.GaussNewton(net.parameters()), torch.optim.Adam(net.parameters(), 3e-4)
    errors = []
    for _ in range(steps):
        if name == "Gauss-Newton":
            newton.step([(residual, ntkit.Inputs(x, y))])
        else:
            adam.zero_grad()
            residual(x, y).square().sum().backward()
            adam.step()
        left = residual(x, y).detach()
        errors.append(float(left.norm() / y.norm()))
    return errors, left.abs().view(SIDE, SIDE).numpy()


runs = {"Adam": fit("Adam", 200), "Gauss-Newton": fit("Gauss-Newton", 8)}

figure, (curves, *maps) = plt.subplots(1, 3, figsize=(10, 3.1), layout="constrained")
for axes, (name, (errors, left)) in zip(maps, runs.items(), strict=True):
    curves.loglog(range(1, len(errors) + 1), errors, label=name)
    image = axes.imshow(left + 1e-16, norm=LogNorm(1e-16, 1), cmap="magma", interpolation="nearest")
    axes.set(title=f"{name}, {len(errors)} steps", xticks=[], yticks=[])
figure.colorbar(image, label="error of each pixel")
curves.set(title="Relative error", xlabel="step")
curves.legend()
figure.savefig("gauss_newton.png")
