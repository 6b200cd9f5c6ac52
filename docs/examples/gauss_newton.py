"""Fits a small photograph to rounding with Gauss-Newton, and with Adam for comparison."""

from importlib.resources import files

import matplotlib.pyplot as plt
import numpy as np
import torch
from PIL import Image

import ntkit

SIDE = 32
PATH = files("ntkit") / "io/data/camera.png"  # Or a picture of your own.
photo = Image.open(PATH).convert("L").resize((SIDE, SIDE))
x = ntkit.grid(SIDE, SIDE, dtype=torch.float64)
y = torch.tensor(np.array(photo) / 255).reshape(-1, 1)
fits = {"Gauss-Newton": [], "Adam": []}  # The network's output after each step.

net = ntkit.MLP([2, 96, 96, 96, 1], activation="sin", dtype=torch.float64)
optimiser = ntkit.GaussNewton(net.parameters())
for _ in range(7):
    optimiser.step([(lambda x, y: net(x) - y, ntkit.Inputs(x, y))])
    fits["Gauss-Newton"].append(net(x).detach())

rival = ntkit.MLP([2, 96, 96, 96, 1], activation="sin", dtype=torch.float64)  # The same start.
adam = torch.optim.Adam(rival.parameters(), 3e-4)
for _ in range(200):
    adam.zero_grad()
    (rival(x) - y).square().sum().backward()
    adam.step()
    fits["Adam"].append(rival(x).detach())

errors = {name: [float((fit - y).norm() / y.norm()) for fit in own] for name, own in fits.items()}
layout = {"figsize": (10, 2.8), "layout": "constrained", "width_ratios": (1.5, 1, 1, 1)}
figure, (curves, *pictures) = plt.subplots(1, 4, **layout)
for name, own in errors.items():
    curves.loglog(range(1, len(own) + 1), own, label=name)
curves.set(title="Relative error", xlabel="step")
curves.legend(loc="lower right")
for axes, step in zip(pictures, (1, 3, 5), strict=True):
    fit = fits["Gauss-Newton"][step - 1]
    axes.imshow(fit.view(SIDE, SIDE).numpy(), cmap="gray", vmin=0, vmax=1)
    axes.set(title=f"Gauss-Newton, step {step}", xticks=[], yticks=[])
figure.savefig("gauss_newton.png")
