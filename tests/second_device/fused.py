"""The fused operations that torch has for CUDA alone, in plain torch on the host.

With these registered, torch builds the same autograd nodes on the second device as on a GPU. Each
follows its schema in torch's `native_functions.yaml`. A workspace is private to its pair.
"""

import torch

aten = torch.ops.aten


def _rms_norm(x, shape, weight, eps):
    eps = torch.finfo(x.dtype).eps if eps is None else eps
    inverse = (x.square().mean(list(range(-len(shape), 0)), keepdim=True) + eps).rsqrt()
    return x * inverse * (1 if weight is None else weight), inverse


def _rms_norm_backward(gradient, x, shape, inverse, weight, wanted):
    normalised, scaled = x * inverse, gradient * (1 if weight is None else weight)
    along = (scaled * normalised).mean(list(range(-len(shape), 0)), keepdim=True)
    by_weight = (gradient * normalised).sum_to_size(shape) if wanted[1] else None
    return inverse * (scaled - normalised * along), by_weight


def _biased(gates, bias):
    return gates if bias is None else gates + bias


def _lstm_cell(from_input, from_state, cell, input_bias=None, state_bias=None):
    i, f, g, o = (_biased(from_input, input_bias) + _biased(from_state, state_bias)).chunk(4, 1)
    i, f, g, o = gates = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
    new_cell = f * cell + i * g
    return o * new_cell.tanh(), new_cell, torch.cat(gates, 1)


def _lstm_cell_backward(by_state, by_cell, cell, new_cell, workspace, has_bias):
    (i, f, g, o), squashed = workspace.chunk(4, 1), new_cell.tanh()
    by_state = torch.zeros_like(cell) if by_state is None else by_state
    by_cell = _biased(by_state * o * (1 - squashed**2), by_cell)
    parts = [by_cell * g * i * (1 - i), by_cell * cell * f * (1 - f), by_cell * i * (1 - g * g)]
    by_gates = torch.cat([*parts, by_state * squashed * o * (1 - o)], 1)
    return by_gates, by_cell * f, by_gates.sum(0) if has_bias else None


def _gru_cell(from_input, from_state, state, input_bias=None, state_bias=None):
    a, b = _biased(from_input, input_bias).chunk(3, 1), _biased(from_state, state_bias).chunk(3, 1)
    r, z = (a[0] + b[0]).sigmoid(), (a[1] + b[1]).sigmoid()
    n = (a[2] + r * b[2]).tanh()
    return n + z * (state - n), torch.cat([r, z, n, state, b[2]], 1)


def _gru_cell_backward(gradient, workspace, has_bias):
    r, z, n, state, recalled = workspace.chunk(5, 1)
    by_n = gradient * (1 - z) * (1 - n * n)
    shared = [by_n * recalled * r * (1 - r), gradient * (state - n) * z * (1 - z)]
    gates = torch.cat([*shared, by_n], 1), torch.cat([*shared, by_n * r], 1)
    return *gates, gradient * z, *(part.sum(0) if has_bias else None for part in gates)


def _cudnn_batch_norm(x, *arguments):
    return *aten.native_batch_norm(x, *arguments), x.new_empty(0, dtype=torch.uint8)


def _zeros(shape, **options):
    return torch.zeros(shape, **options)


def _embedding_backward(gradient, indices, rows, padding, by_frequency, sparse):
    return aten.embedding_dense_backward(gradient, indices, rows, padding, by_frequency)


KERNELS = {
    # This device has no sparse tensors, and no zeros without memory.
    "_efficientzerotensor": _zeros,
    "embedding_backward": _embedding_backward,
    "_fused_rms_norm": _rms_norm,
    "_fused_rms_norm_backward": _rms_norm_backward,
    "_thnn_fused_lstm_cell": _lstm_cell,
    "_thnn_fused_lstm_cell_backward_impl": _lstm_cell_backward,
    "_thnn_fused_gru_cell": _gru_cell,
    "_thnn_fused_gru_cell_backward": _gru_cell_backward,
    "cudnn_batch_norm": _cudnn_batch_norm,
    "cudnn_grid_sampler": lambda x, grid: aten.grid_sampler_2d(x, grid, 0, 0, True),
    "cudnn_grid_sampler_backward": lambda x, grid, gradient: aten.grid_sampler_2d_backward(
        gradient, x, grid, 0, 0, True, [True, True]
    ),
}
