"""Reads a convolution as a linear layer on every patch of its input."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.grad import conv2d_weight

from ntkit.extract.meter import Meter
from ntkit.jacobian.merging import multiply_into
from ntkit.torch_internals import saved

# Patches are gathered by an index for so many images, with lines and patches no larger than these.
_WORTH_AN_INDEX, _SHORT, _MOST_PLACES = 16, 16, 2**16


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

    def _places(self) -> Tensor:
        """Number one image's entries from 1, and return its patches, flat. Padding is 0."""
        shape = self.images.shape[1:]
        numbers = torch.arange(1, shape.numel() + 1, device=self.images.device).view(1, *shape)
        return self._replace(images=numbers).patches().flatten()

    def by_image(self, gradient: Tensor, out: Tensor, meter: Meter) -> None:
        """Write each image's gradient of the weight to `out`, (images, the weight's size), given
        that of the convolution's value."""
        width, positions = self.weight_shape[0], math.prod(gradient.shape[2:])
        native = gradient.is_cpu and gradient.dtype == torch.float32  # Torch has fast loops for it.
        # oneDNN needs no patches, which pays where they would be larger than the result.
        direct = (
            native
            and gradient.ndim == 4
            and torch.backends.mkldnn.is_available()
            and torch.backends.mkldnn.enabled
            and positions >= 4 * width
            and min(self.weight_shape[1:]) > 1
            and self.weight_shape[1] >= 8
        )
        unfolded = positions * math.prod(self.weight_shape[1:])
        # Unfolding copies an image line by line, which is slow if the lines are short.
        small = gradient.shape[-1] <= _SHORT and unfolded <= _MOST_PLACES
        gathered = native and small and math.prod(self.weight_shape[2:]) > 1 and not direct
        places = self._places() if gathered and len(out) >= _WORTH_AN_INDEX else None
        each = self.images[0].numel() + gradient[0].numel() if direct else unfolded
        at_a_time = meter.samples_at_a_time(2 * each)
        for images in (slice(i, i + at_a_time) for i in range(0, len(out), at_a_time)):
            own, to = gradient[images], out[images]
            if direct:  # The images are the groups of one convolution.
                x, own = (t.flatten(0, 1).unsqueeze(0) for t in (self.images[images], own))
                shape = len(to) * width, *self.weight_shape[1:]
                settings = self.strides, self.paddings, self.dilations, len(to)
                pulled = conv2d_weight(x, shape, own, *settings)
                to.copy_(pulled.reshape(to.shape))
                continue
            if places is None:
                patches = self.patches(images)
            else:
                entries = functional.pad(self.images[images].flatten(1), (1, 0))
                patches = entries.index_select(1, places).view(len(to), positions, -1)
            multiply_into(to, own.flatten(2), patches)
