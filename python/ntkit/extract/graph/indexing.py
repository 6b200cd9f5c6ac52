"""Finds which entries an indexing operation picks, by replaying it on a tensor of positions."""

import math
from typing import Any

import torch
from torch import Tensor

from ntkit.extract.graph.views import TRANSPOSES, View, axis_order
from ntkit.torch_internals import saved, saved_index

LOOKUPS = ("Embedding", "Index", "IndexSelect", "Gather", "Take")  # The data may say which.
PARTS = ("Slice", "Select", "Unbind", "Split", "SplitWithSizes", *TRANSPOSES)


def positions_taken(node: Any, kind: str, operand: View, output: int = 0) -> Tensor:
    """Return, for each entry of the node's value, its flat position in the operand. An entry that
    passes no gradient back gets -1."""
    shape, device = operand.shape, next(iter(operand.origin.leaves.values())).device
    if kind == "Embedding":  # Its table may be far larger than all that is taken from it.
        rows = saved(node, "indices").long().unsqueeze(-1)
        positions = rows * shape[1] + torch.arange(shape[1], device=device)
        return positions.masked_fill_(rows == saved_index(node, "padding_idx"), -1)
    table = torch.arange(math.prod(shape), device=device).view(shape)
    if kind == "Index":
        return table[tuple(slice(None) if i is None else i for i in saved(node, "indices"))]
    if kind == "Take":
        return table.take(saved(node, "index"))
    if kind in TRANSPOSES:
        return table.permute(axis_order(node, kind, len(shape)))
    axis = saved_index(node, "dim")
    if kind == "IndexSelect":
        return table.index_select(axis, saved(node, "index"))
    if kind == "Gather":
        return table.gather(axis, saved(node, "index"))
    if kind == "Slice":
        start, end = saved_index(node, "start"), saved_index(node, "end")
        return table.movedim(axis, 0)[start : end : saved(node, "step")].movedim(0, axis)
    if kind in ("Select", "Unbind"):
        return table.select(axis, saved_index(node, "index") if kind == "Select" else output)
    sizes = saved(node, "split_size" if kind == "Split" else "split_sizes")
    return table.split(sizes, axis)[output]


def grid_corners(node: Any, kind: str, operand: View) -> tuple[Tensor, Tensor] | None:
    """Return the positions that `grid_sample` blends, (points, channels, corners), and their
    weights, (points, 1, corners); or None unless it is linear and pads with zeros or the border."""
    mode, padding, aligned = 0, 0, True  # Torch takes cuDNN's for these settings alone.
    if kind != "CudnnGridSampler":
        settings = "interpolation_mode", "padding_mode", "align_corners"
        mode, padding, aligned = (saved(node, name) for name in settings)
    if mode != 0 or padding > 1:
        return None
    grid = saved(node, "grid").detach().flatten(1, -2)  # (batch, points, axes), last axis first.
    batch, channels, *lengths = operand.shape
    steps = torch.arange(2, device=grid.device)
    cells, weights = steps.new_zeros(*grid.shape[:2], 1), grid.new_ones(*grid.shape[:2], 1)
    for length, along in zip(lengths, grid.flip(-1).split(1, -1), strict=True):
        at = (along + 1) / 2 * (length - 1) if aligned else ((along + 1) * length - 1) / 2
        at = at.clamp(0, length - 1) if padding == 1 else at
        corners = at.floor() + steps
        inside = corners.nan_to_num().clamp(0, length - 1)
        shares = (1 - (at - corners).abs()) * (corners == inside)
        cells = (cells.unsqueeze(3) * length + inside.long().unsqueeze(2)).flatten(2)
        weights = (weights.unsqueeze(3) * shares.unsqueeze(2)).flatten(2)
    planes = torch.arange(batch * channels, device=grid.device).view(batch, 1, channels, 1)
    positions = planes * math.prod(lengths) + cells.unsqueeze(2)
    return positions.flatten(0, 1), weights.flatten(0, 1).unsqueeze(1)
