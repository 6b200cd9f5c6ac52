"""Draws a SIREN's NTK spectrum before and after it is trained on a photograph."""

from importlib.resources import files

import matplotlib.pyplot as plt
import numpy as np
import torch
from PIL import Image

import ntkit

SIDE = 32
PATH = files("ntkit") / "io/data/camera.png"  # Or a picture of your own.
photo = Image.open(PATH).convert("L").resize((SIDE, SIDE))
y = torch.tensor(np.array(photo) / 255, dtype=torch.float32).reshape(-1, 1)
x, y = ntkit.grid(SIDE, SIDE), y - y.mean()
net = ntkit.MLP([2, 64, 64, 64, 1], activation="sin", s=10.0)

before = ntkit.spectrum(ntkit.Kernel(net, x, dtype=torch.float64), targets=y, vectors=3)
optimiser = torch.optim.Adam(net.parameters(), 1e-3)
for _ in range(300):
    optimiser.zero_grad()
    (net(x) - y).square().mean().backward()
    optimiser.step()
after = ntkit.spectrum(ntkit.Kernel(net, x, dtype=torch.float64), targets=y, vectors=3)

figure = plt.figure(figsize=(10, 3.4), layout="constrained")
decay, vectors = figure.subfigures(1, 2)
decay = decay.subplots()
rows = vectors.subplots(2, 3)
for name, found, row in zip(("before", "after"), (before, after), rows, strict=True):
    found.plot(decay, label=f"{name}: effective rank {found.effective_rank().value:.0f}")
    row[0].set_ylabel(name)
    for axes, vector in zip(row, found.vectors.T.numpy(), strict=True):
        reach = abs(vector).max()
        axes.imshow(vector.reshape(SIDE, SIDE), cmap="RdBu_r", vmin=-reach, vmax=reach)
        axes.set(xticks=[], yticks=[])
decay.set_title("Eigenvalues, before and after training")
decay.legend()
rows[0, 1].set_title("The top three eigenvectors")
figure.savefig("siren_spectrum.png")
