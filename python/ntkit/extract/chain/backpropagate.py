"""Gives the factors of a chain in closed form: one pass forward and one back, with no graph."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ntkit.backend.portable import Backend, Layer
from ntkit.errors import NTKValueError, plural
from ntkit.extract.batch import Batch
from ntkit.extract.chain.trace import Chain
from ntkit.extract.meter import Meter
from ntkit.extract.selection import Found, Selection
from ntkit.extract.stand_ins import Values
from ntkit.jacobian.parts import Dense, Outer


def as_rows(layers: Sequence[Layer], batch: Batch) -> Batch:
    """Return the batch as (samples, features), or raise if the chain cannot take it."""
    x, wanted = batch.tensors[0], layers[0].fan_in
    if (x.ndim, batch.axis) == (3, 1):
        x = x[0]
    elif x.ndim == 1 and wanted == 1:
        x = x.unsqueeze(1)
    if x.ndim != 2 or x.shape[1] != wanted:
        has = plural(x.shape[1], "feature") if x.ndim == 2 else f"shape {tuple(x.shape)}"
        raise NTKValueError(
            f"ntk: {batch.name} has {has}, and the model takes {plural(wanted, 'feature')}: "
            f"shape (N, {wanted})."
        )
    return batch if x is batch.tensors[0] else Batch.of(x, batch.name)


def numbers_held(chain: Chain, x: Tensor) -> int:
    """Count the most that a sample takes at once: its encoding, features, slopes and backprops."""
    layers, outputs = chain.layers, chain.layers[-1].fan_out
    encoded = (chain.encoding and chain.encoding.numbers_held(x)) or 0
    inputs = sum([layer.fan_in for layer in layers])
    return encoded + 2 * inputs + outputs * (1 + inputs - layers[0].fan_in)


def backpropagate(
    chain: Chain,
    batch: Batch,
    dtype: torch.dtype,
    share: float,
    selection: Selection,
    values: Values,
    backend: Backend,
) -> tuple[list[Found], Tensor]:
    """Return each selected parameter's parts, and the output. `share` is of the memory budget."""
    Meter(len(batch), dtype, batch.device, share).reserve(numbers_held(chain, batch.tensors[0]))
    batch.require_finite()
    layers, x, selected = chain.layers, batch.cast(dtype).tensors[0], set()

    def numbers(parameter: Tensor) -> Tensor:
        own, trainable = values.get(id(parameter)) or (parameter, parameter.requires_grad)
        if selection.includes(parameter, trainable):
            selected.add(id(parameter))
        return own.detach() if own.dtype == dtype else own.detach().to(dtype)

    if chain.encoding is not None:
        x = chain.encoding(x, numbers)
    plain = [
        Layer(
            numbers(weight).T if flipped else numbers(weight),
            False,
            fan_in,
            fan_out,
            None if bias is None else numbers(bias),
            s,
            activation,
        )
        for weight, flipped, fan_in, fan_out, bias, s, activation in layers
    ]
    (*hidden, output), backprops = backend.propagate(plain, x)
    samples, outputs = output.shape
    backprops.append(torch.eye(outputs, dtype=dtype, device=x.device).expand(samples, -1, -1))

    found = []
    for layer, f, g in zip(layers, (x, *hidden), backprops, strict=True):
        if id(layer.weight) in selected:
            found.append(Found(layer.weight, (Outer.of(f.unsqueeze(1), g, layer.flipped),)))
        if layer.bias is not None and id(layer.bias) in selected:
            found.append(Found(layer.bias, (Dense(g),)))
    return found, output
