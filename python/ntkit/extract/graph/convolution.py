"""Reads a convolution as a linear layer on every patch of its input."""

import math
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import functional

from ntkit.backend.portable import Backend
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

    def _windows(self, images: slice = slice(None)) -> Tensor:
        """View the padded images as (images, channels, *a window's lengths, *positions)."""
        window, patches = self.weight_shape[2:], self.images[images]
        if any(self.paddings):
            patches = functional.pad(patches, [p for p in self.paddings[::-1] for _ in "lr"])
        for axis, (size, stride, dilation) in enumerate(
            zip(window, self.strides, self.dilations, strict=True), 2
        ):
            patches = patches.unfold(axis, (size - 1) * dilation + 1, stride)[..., ::dilation]
        # Copying is several times faster with the positions last, where they are neighbours.
        rank = len(window)
        return patches.permute(0, 1, *range(2 + rank, 2 + 2 * rank), *range(2, 2 + rank))

    def patches(self) -> Tensor:
        """Return (images, positions, a patch's entries). It may share the input's memory."""
        return self._windows().flatten(2 - len(self.weight_shape)).flatten(1, -2).mT

    def by_image(self, gradient: Tensor, out: Tensor, meter: Meter, backend: Backend) -> None:
        """Write each image's gradient of the weight to `out`, (images, the weight's size), given
        that of the convolution's value."""
        is_pointwise = {*self.weight_shape[2:], *self.strides} == {1} and not any(self.paddings)
        each = math.prod(gradient.shape[2:]) * math.prod(self.weight_shape[1:])
        if backend.reads_in_place(gradient, self.images):
            lengths = zip(self.images.shape[2:], self.paddings, strict=True)
            each = self.images.shape[1] * math.prod(n + 2 * padding for n, padding in lengths)
        at_a_time = meter.samples_at_a_time(2 * each)
        for images in (slice(i, i + at_a_time) for i in range(0, len(out), at_a_time)):
            if is_pointwise:
                factors = gradient[images].flatten(2), self.images[images].flatten(2)
            else:
                factors = gradient[images], self._windows(images)
            backend.write_gradients(*factors, out[images])
