"""Takes the usual call of `ntk`, on a known chain, straight from the sweep to the backend.

On a GPU, a kernel of a few thousand samples takes less time than the Python that names parameters
and pairs their parts. This does neither, and hands the backend the same terms. It explains nothing:
at anything unusual it declines, and `Request` then does the work or names the fault.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ntkit.arrays import FLOATS
from ntkit.backend.choice import choose_backend
from ntkit.backend.portable import Backend, Layer
from ntkit.extract.chain.backpropagate import numbers_held
from ntkit.extract.chain.encoding import Encoding
from ntkit.extract.chain.recognise import known_chain
from ntkit.extract.chain.trace import Chain
from ntkit.extract.finite import JOINED_BYTES, is_plainly_in_range
from ntkit.extract.footprint import WHOLE_SHARE
from ntkit.full_precision import unrounded
from ntkit.jacobian.terms import Side, Term, Terms
from ntkit.kernel.destination import destination, require_room
from ntkit.kernel.gram import dense_shape
from ntkit.memory import allocate, chosen_budget, working_budget, worth_trying
from ntkit.progress import ProgressOption, reporting
from ntkit.torch_internals import is_transformed

_MOST_OUTPUTS = 64  # Their identity matrix is kept between calls.


def chain_kernel(
    model: object,
    inputs: Sequence[Any],
    outputs: str,
    dtypes: tuple[object, object],
    out: object,
    backend: str,
    progress: ProgressOption,
) -> Tensor | None:
    """Return the kernel, or None with nothing written. `inputs` has x1, and x2 unless the kernel is
    symmetric. `dtypes` has `dtype` and `factor_dtype`. The rest are as for `ntk`."""
    if type(outputs) is not str or outputs not in ("matrix", "trace", "full") or is_transformed():
        return None
    if (chain := known_chain(model)) is None or not _takes(chain, inputs, dtypes):
        return None
    dtype, device, each = inputs[0].dtype, inputs[0].device, chain.layers[-1].fan_out
    counts = [x.shape[0] for x in inputs]
    shape = dense_shape(outputs, (counts[0], each), (counts[-1], each))
    if out is None and math.prod(shape) * dtype.itemsize > worth_trying(device):
        require_room(shape, dtype, device)
    chosen = choose_backend(backend, device)
    try:
        with unrounded(device):
            if not _fits(chain, inputs):
                return None
            layers = [_detached(layer) for layer in chain.layers]
            sides = [_factors(layers, chain.encoding, x, chosen, out is not None) for x in inputs]
        if sides[0] is None or sides[-1] is None:
            return None
        terms = [
            Term(left, right, 0.0 if layer.bias is None else 1.0)
            for layer, left, right in zip(layers, sides[0], sides[-1], strict=True)
        ]
        if outputs == "trace" and each > 1:
            terms, each = Terms(terms, []).traced(each).fused, 1
        if out is None:
            result = allocate(shape, dtype, device)
        else:
            result = destination(out, shape, dtype, device)
    except torch.OutOfMemoryError:
        return None
    if outputs == "full":
        by_samples = result.permute(0, 2, 1, 3)
    else:
        by_samples = result.view(counts[0], each, counts[-1], each)
    with reporting(progress) as report:
        chosen.assemble(terms, by_samples, len(inputs) == 1, report)
    return result


def _takes(chain: Chain, inputs: Sequence[Any], dtypes: tuple[object, object]) -> bool:
    """Return whether the inputs need no conversion."""
    dtype = chain.dtype
    if dtype not in FLOATS or chain.layers[-1].fan_out > _MOST_OUTPUTS:
        return False
    for wanted in dtypes:
        if wanted is not None and wanted is not dtype:
            return False
    for x in inputs:
        if type(x) is not Tensor or x.layout != torch.strided or x.is_nested or x.is_meta:
            return False
        if x.dtype is not dtype or x.device != chain.device or x.ndim != 2:
            return False
        if x.shape[0] == 0 or not (chain.encoding or x.shape[1] == chain.layers[0].fan_in):
            return False
    return True


def _fits(chain: Chain, inputs: Sequence[Tensor]) -> bool:
    """Return whether any encoding takes the inputs, and their factors fit the memory budget."""
    if chain.encoding and any(chain.encoding.numbers_held(x) is None for x in inputs):
        return False
    held = sum([x.shape[0] * numbers_held(chain, x) * x.itemsize for x in inputs])
    held += 0 if inputs[0].is_cpu else min(held, JOINED_BYTES)
    device = inputs[0].device
    if held <= WHOLE_SHARE * min(chosen_budget(), worth_trying(device)):
        return True
    return held <= WHOLE_SHARE * working_budget(device)


def _detached(layer: Layer) -> Layer:
    weight, flipped, fan_in, fan_out, bias, s, activation = layer
    weight = weight.detach().t() if flipped else weight.detach()
    bias = None if bias is None else bias.detach()
    return Layer(weight, False, fan_in, fan_out, bias, s, activation)


def _factors(
    layers: list[Layer], encoding: Encoding | None, x: Tensor, backend: Backend, copy: bool
) -> list[Side] | None:
    """Return each layer's factors, if the kernel is sure to lie within its dtype's range."""
    x = x.detach()
    # NumPy must not see the user's tensor, which could then no longer be resized.
    if copy or x.is_cpu or x.is_neg() or not x.is_contiguous():
        x = x.clone(memory_format=torch.contiguous_format)
    given = []  # An encoding may hide what is wrong with x.
    if encoding is not None:
        given, x = [x.unsqueeze(1)], encoding(x)
    values, backprops = backend.propagate(layers, x)
    *features, output = [rows.unsqueeze(1) for rows in (x, *values)]
    witness = features[-1] if layers[-1].bias is None else None
    if not is_plainly_in_range([*given, *features, *backprops, output], 2 * len(layers), witness):
        return None
    backprops.append(_identity(layers[-1].fan_out, x.dtype, x.device).expand(x.shape[0], -1, -1))
    return list(map(Side, features, backprops))


@functools.lru_cache(maxsize=16)
def _identity(outputs: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return the last layer's backprops. A copy from the host is complete for every stream."""
    return torch.eye(outputs, dtype=dtype, device="cpu").to(device)
