"""Builds the models that benchmarks/general.py times. Their weights are random."""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional


def tutorial_cnn() -> nn.Module:
    """Return the network of PyTorch's NTK tutorial, for 3 × 32 × 32 images."""
    return nn.Sequential(
        *(nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 32, 3), nn.ReLU(), nn.Conv2d(32, 32, 3)),
        *(nn.Flatten(), nn.Linear(21632, 10)),
    )


class Block(nn.Module):
    def __init__(self, fan_in: int, fan_out: int) -> None:
        super().__init__()
        stride = fan_out // fan_in
        self.body = nn.Sequential(
            *(nn.Conv2d(fan_in, fan_out, 3, stride, 1, bias=False), nn.BatchNorm2d(fan_out)),
            nn.ReLU(),
            *(nn.Conv2d(fan_out, fan_out, 3, 1, 1, bias=False), nn.BatchNorm2d(fan_out)),
        )
        self.skip = nn.Conv2d(fan_in, fan_out, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(self.body(x) + self.skip(x))


def small_resnet() -> nn.Module:
    """Return a ResNet of three blocks and one output, for 3 × 16 × 16 images."""
    return nn.Sequential(
        *(nn.Conv2d(3, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16), nn.ReLU()),
        *(Block(16, 16), Block(16, 32), Block(32, 64)),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 1)),
    ).eval()


class Encoder(nn.Module):
    """Two transformer layers of width 64 and one output, for tokens of 16 features."""

    def __init__(self) -> None:
        super().__init__()
        layers = (nn.TransformerEncoderLayer(64, 4, 128, 0.0, batch_first=True) for _ in range(2))
        self.embed, self.layers = nn.Linear(16, 64), nn.Sequential(*layers)
        self.head = nn.Linear(64, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.layers(self.embed(x)).mean(1))


class Splines(nn.Module):
    """A layer of a Kolmogorov-Arnold network: on each edge, a SiLU and a scaled cubic B-spline."""

    def __init__(self, fan_in: int, fan_out: int, cells: int = 5) -> None:
        super().__init__()
        self.base = nn.Parameter(torch.randn(fan_out, fan_in) / fan_in**0.5)
        self.splines = nn.Parameter(torch.randn(fan_out, fan_in, cells + 3) / fan_in**0.5)
        self.scales = nn.Parameter(torch.rand(fan_out, fan_in))
        self.register_buffer("knots", torch.arange(-3, cells + 4) * 2 / cells - 1)

    def forward(self, x: Tensor) -> Tensor:
        t, at = self.knots, x.unsqueeze(2)
        bases = ((at >= t[:-1]) & (at < t[1:])).to(x.dtype)
        for k in (1, 2, 3):
            rising = (at - t[: -k - 1]) / (t[k:-1] - t[: -k - 1]) * bases[..., :-1]
            bases = rising + (t[k + 1 :] - at) / (t[k + 1 :] - t[1:-k]) * bases[..., 1:]
        weight = (self.splines * self.scales.unsqueeze(2)).flatten(1)
        base = functional.linear(functional.silu(x), self.base)
        return base + functional.linear(bases.flatten(1), weight)


def kan() -> nn.Module:
    return nn.Sequential(*(Splines(*widths) for widths in pairwise((2, 64, 64, 1))))


def tanh_network(*widths: int) -> nn.Module:
    layers = [one for pair in pairwise(widths) for one in (nn.Linear(*pair), nn.Tanh())]
    return nn.Sequential(*layers[:-1])


class FirstLogit(nn.Module):
    """Gives one of a Hugging Face classifier's logits."""

    def __init__(self, classifier: nn.Module) -> None:
        super().__init__()
        self.classifier = classifier.eval()

    def forward(self, x: Tensor) -> Tensor:
        return self.classifier(x).logits[:, :1]


def large_model(name: str, samples: int) -> tuple[nn.Module, Tensor]:
    """Return one of `LARGE` and its input. Raise ImportError if transformers is not installed."""
    import transformers as hf

    if name == "DistilBERT":
        model = hf.DistilBertForSequenceClassification(hf.DistilBertConfig())
        return FirstLogit(model), torch.randint(1000, 30000, (samples, 64))
    if name == "ResNet-50":
        model = hf.ResNetForImageClassification(hf.ResNetConfig())
    else:
        small = hf.Dinov2Config(hidden_size=384, num_attention_heads=6, image_size=518)
        model = hf.Dinov2ForImageClassification(small)
    with torch.no_grad():  # Trained weights are not zero, as many are at first.
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=1e-3)
    return FirstLogit(model), torch.randn(samples, 3, 224, 224)


LARGE = ("DistilBERT", "ResNet-50", "DINOv2-small")

# An equation takes the fields u, (..., fields), their slopes, (..., fields, 2), and their
# Laplacians, (..., fields), and gives its residuals.
Equation = Callable[[Tensor, Tensor, Tensor], Tensor]


def poisson(u: Tensor, slopes: Tensor, laplacians: Tensor) -> Tensor:
    return laplacians


def navier_stokes(u: Tensor, slopes: Tensor, laplacians: Tensor) -> Tensor:
    """Return the residuals of steady flow in a plane, whose fields are (u, v, p)."""
    carried = (slopes[..., :2, :] * u[..., None, :2]).sum(-1)
    momentum = carried + slopes[..., 2, :] - laplacians[..., :2] / 40
    return torch.cat([momentum, (slopes[..., 0, 0] + slopes[..., 1, 1]).unsqueeze(-1)], -1)


def residual(equation: Equation, net: nn.Module, x: Tensor) -> Tensor:
    """Compute the residuals as a PINN's training loop does, by autograd on the whole batch."""

    def slope(value: Tensor) -> Tensor:
        return torch.autograd.grad(value.sum(), x, create_graph=True)[0]

    u = net(x.requires_grad_())
    slopes = [slope(field) for field in u.T]
    # The pressure's Laplacian is not needed.
    laplacians = [slope(one[:, 0])[:, 0] + slope(one[:, 1])[:, 1] for one in slopes[:2]]
    return equation(u, torch.stack(slopes, 1), torch.stack(laplacians, 1))
