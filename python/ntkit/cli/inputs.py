"""Makes a signal, a network and a device from the shared flags. It imports torch."""

import argparse
import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ntkit.cli.options import BUILT_IN_FLAGS, say
from ntkit.errors import NTKValueError
from ntkit.io.images import SAMPLE, SAMPLE_CREDIT
from ntkit.io.models import load_factory, load_weights
from ntkit.io.signals import Choices, Signal, read_signal
from ntkit.networks import factories
from ntkit.networks.factories import Factory
from ntkit.networks.mlp import MLP

_FAR = 100  # Coordinates beyond this are hardly what a network was made for.


def signal_of(options: argparse.Namespace, quiet: bool = False, **choices: Any) -> Signal:
    """Read the input file, or the built-in photograph if none was named."""
    table = {name: getattr(options, name) for name in ("columns", "target", "decimal", "rescale")}
    signal = read_signal(options.input or SAMPLE, Choices(**table, **choices))
    if options.input and not quiet:
        say(f"using {signal.taken}")
        if (reach := np.abs(signal.x).max()) > _FAR:
            say(f"the coordinates reach {reach:.3g}; --rescale maps them to [-1, 1]")
    return signal


def name_of(path: Path | None) -> str:
    """Return the input's name, on one line and safe to print."""
    if path is None:
        return SAMPLE_CREDIT
    return "".join(c if c.isprintable() else "?" for c in path.name)


def factory_of(options: argparse.Namespace) -> Factory | None:
    if options.model is None:
        return None
    if idle := [name for name in BUILT_IN_FLAGS if name in getattr(options, "given", ())]:
        flag = idle[0].replace("_", "-")
        raise NTKValueError(f"--{flag} is for the built-in network, and --model replaces that.")
    return load_factory(options.model, options.weights)


def network_of(options: argparse.Namespace, x: Tensor, dtype: torch.dtype) -> nn.Module:
    """Build the network that the flags describe, for the points x and on their device."""
    if (factory := factory_of(options)) is None:
        widths = [x.shape[1], *options.widths, 1]
        net = MLP(
            widths, options.activation, options.s, options.init, seed=options.seed, dtype=dtype
        )
        return load_weights(net, options.weights).to(x.device, dtype)
    offers = {"input_dim": x.shape[1]}
    if options.s is not None:
        factories.require_argument(options.command, factory, "s")
        offers["s"] = options.s
    made = factories.build(options.command, factory, offers, options.seed)
    made = factories.convert(made, dtype, x.device)
    factories.outputs_on(options.command, made, x[:2].to(dtype))
    return made


def device_of(options: argparse.Namespace) -> torch.device:
    if options.device == "cuda" and not torch.cuda.is_available():
        raise NTKValueError("--device cuda, but torch sees no GPU. Run `ntkit doctor`.")
    if options.device == "cpu" or not torch.cuda.is_available():
        return torch.device("cpu")
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())


def require_other(written: Path, options: argparse.Namespace) -> None:
    """Raise if writing to `written` would replace the input or the weights."""
    for given in (options.input, options.weights):
        if given and given.exists() and written.exists() and written.samefile(given):
            raise NTKValueError(f"'{written}' is the input. Choose another name.")
