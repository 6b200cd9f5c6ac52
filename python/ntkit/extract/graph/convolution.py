"""Reads a convolution as a linear layer on every patch of its input."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.grad import conv2d_weight

from ntkit.extract.meter import Meter
from ntkit.torch_internals import saved


class Convolution(NamedTuple):
    """Holds a convolution's input and settings."""

    images: Tensor  # (images, channels, *lengths)
    weight_shape: tuple[int, ...]
    strides: tuple[int, ...]
    paddings: tuple[int, ...]
    dilations: tuple[int, ...]

    @staticmethod
    def of(node: Any, weight_shape: tuple[int, ...]) -> "Convolution":
        settings = (tuple(saved(node, name)) for name in ("stride", "padding", "dilation"))
        strides, paddings, dilations = (s * ((len(weight_shape) - 2) // len(s)) for s in settings)
        images = saved(node, "input").detach()
        return Convolution(images, weight_shape, strides, paddings, dilations)

    def patches(self, images: slice = slice(None)) -> Tensor:
        """Return (images, positions, a patch's entries). It may share the input's memory."""
        window, patches = self.weight_shape[2:], self.images[images]
        if any(self.paddings):
            patches = functional.pad(patches, [p for p in self.paddings[::-1] for _ in "lr"])
        for axis, (size, stride, dilation) in enumerate(
            zip(window, self.strides, self.dilations, strict=True), 2
        ):
            patches = patches.unfold(axis, (size - 1) * dilation + 1, stride)[..., ::dilation]
        # Copying is several times faster with the positions last, where they are neighbours.
        rank = len(window)
        patches = patches.permute(0, 1, *range(2 + rank, 2 + 2 * rank), *range(2, 2 + rank))
        entries, positions = math.prod(self.weight_shape[1:]), math.prod(patches.shape[-rank:])
        return patches.reshape(len(patches), entries, positions).mT

    def by_image(self, gradient: Tensor, out: Tensor, meter: Meter) -> None:
        """Write each image's gradient of the weight to `out`, (images, the weight's size), given
        that of the convolution's value."""
        width, positions = self.weight_shape[0], math.prod(gradient.shape[2:])
        # oneDNN needs no patches, which pays where they would be larger than the result.
        direct = (
            gradient.is_cpu
            and gradient.dtype == torch.float32
            and gradient.ndim == 4
            and torch.backends.mkldnn.is_available()
            and torch.backends.mkldnn.enabled
            and positions >= 2 * width
            and min(self.weight_shape[1:]) > 1
            and self.weight_shape[1] >= 8
        )
        unfolded = positions * math.prod(self.weight_shape[1:])
        at_a_time = meter.samples_at_a_time(self.images[0].numel() if direct else unfolded)
        for images in (slice(i, i + at_a_time) for i in range(0, len(out), at_a_time)):
            own, to = gradient[images], out[images]
            if direct:  # The images are the groups of one convolution.
                x, own = (t.flatten(0, 1).unsqueeze(0) for t in (self.images[images], own))
                shape = len(to) * width, *self.weight_shape[1:]
                settings = self.strides, self.paddings, self.dilations, len(to)
                pulled = conv2d_weight(x, shape, own, *settings)
                to.copy_(pulled.reshape(to.shape))
            else:
                torch.bmm(own.flatten(2), self.patches(images), out=to.view(len(to), width, -1))
