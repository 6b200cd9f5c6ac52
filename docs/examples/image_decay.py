"""Draws the top of the NTK's spectrum on every pixel of a photograph, with no N × N matrix."""

from importlib.resources import files

import matplotlib.pyplot as plt
import numpy as np
from PIL import Image

import ntkit

PATH = files("ntkit") / "io/data/camera.png"  # Or a picture of your own.
photo = np.array(Image.open(PATH).convert("L")) / 255
x, y = ntkit.grid(*photo.shape), (photo - photo.mean()).ravel()

figure, (decay, energy) = plt.subplots(1, 2, figsize=(10, 3.6), layout="constrained")
spectra = {}
for s in (5, 15):
    net = ntkit.MLP([2, 48, 48, 1], activation="sin", s=s)
    spectra[s] = ntkit.spectrum(ntkit.Kernel(net, x), 100, targets=y)
    spectra[s].plot((decay, energy), label=f"s = {s}")

decay.set_title(f"The 100 largest of {len(x):,} eigenvalues")
energy.set(title="How much of the photograph they explain", ylabel="share of its variance")
decay.legend()
figure.savefig("image_decay.png")
