"""The steps of a capture, in order."""

import warnings
from collections.abc import Callable
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from ntkit.errors import NTKValueError
from ntkit.factors.capture.backward import output_backprops
from ntkit.factors.capture.forward import Run, Runner, first_run
from ntkit.factors.capture.independence import Probe
from ntkit.factors.capture.self_check import Layout, check_sites, natural_layout
from ntkit.factors.inputs import without_leading_one
from ntkit.factors.isolation import Borrowed
from ntkit.factors.jacobian import Use
from ntkit.factors.parameters import Selection
from ntkit.memory import require_memory

# A weight that is used S times for each sample makes S² terms.
_MOST_USES = 256


def capture(
    model: Callable[..., Any],
    x: Tensor,
    name: str,
    selection: Selection,
    dtype: torch.dtype | None,
) -> tuple[list[tuple[Tensor, list[Use]]], Tensor]:
    """Each selected parameter with its uses, and the output, (samples, outputs).

    `dtype` is the precision to evaluate at; None means that of the parameters that turn up.
    """
    if isinstance(model, nn.Module) and dtype is not None:
        widths = [m.out_features for m in model.modules() if isinstance(m, nn.Linear)]
        _require_room(len(without_leading_one(x)) * 2 * sum(widths), dtype, x.device)

    convert = any(p.is_floating_point() and p.dtype != dtype for p in selection.own.values())
    with Borrowed(model, dtype if convert else None, x.device) as borrowed:
        runner = Runner(
            model, lambda leaf: selection.includes(borrowed.original(leaf)), name, x.requires_grad
        )
        run, dtype = first_run(runner, x, dtype, convert)
        for leaf in run.graph.reached:  # Positions follow the forward pass.
            selection.name(borrowed.original(leaf))

        layouts, faults = _layouts(run)
        uses = [] if faults else _uses(run, layouts, dtype)
        output, left_out = run.output.detach().to(dtype), run.graph.left_out
        if len(output) > 0 and (uses or faults):
            probe = Probe(run, layouts)
            del run  # One graph at a time.
            # A tensor that the model makes afresh on each call is a copy of the input.
            lasting = {id(leaf) for leaf in probe.check(runner).graph.left_out}
            left_out = [leaf for leaf in left_out if id(leaf) in lasting]
        else:
            left_out = []

        if faults:
            raise _uncovered([(selection.name(borrowed.original(p)), why) for p, why in faults])
        if left_out and not selection.explicit:
            _warn_left_out(left_out)
        found: dict[int, tuple[Tensor, list[Use]]] = {}
        for leaf, use in uses:
            parameter = borrowed.original(leaf)
            found.setdefault(id(parameter), (parameter, []))[1].append(use)
        return list(found.values()), output


def _layouts(run: Run) -> tuple[list[Layout], list[tuple[Tensor, str]]]:
    graph, samples = run.graph, len(run.output)
    if graph.uncovered or not graph.sites:
        return [], graph.uncovered
    if graph.row_wise or samples == 0:
        layouts = [natural_layout(site.rows, samples) for site in graph.sites]
    else:
        layouts, faults = check_sites(run)
        if faults:
            return [], faults
    return layouts, [
        (
            site.leaf,
            f"is applied to {outer * inner:,} rows of each sample (the most is {_MOST_USES})",
        )
        for site, (outer, _, inner) in zip(graph.sites, layouts, strict=True)
        if site.features is not None and outer * inner > _MOST_USES
    ]


def _uses(run: Run, layouts: list[Layout], dtype: torch.dtype) -> list[tuple[Tensor, Use]]:
    sites = run.graph.sites
    if not sites:
        return []
    outputs = run.output.shape[1]
    values = {site.node: torch.Size(site.shape).numel() for site in sites}
    _require_room(sum(values.values()) * (2 * outputs - 1), dtype, run.x.device)

    pieces: dict[tuple[int, Layout], list[Tensor]] = {}

    def split(rows: Tensor, layout: Layout) -> list[Tensor]:
        if layout.outer * layout.inner == 1:
            return [rows]
        # Kept, so that a weight and its bias go on sharing the same tensors.
        if (id(rows), layout) not in pieces:
            blocks, repeats = layout.split(rows), product(range(layout.outer), range(layout.inner))
            pieces[id(rows), layout] = [blocks[outer, :, inner] for outer, inner in repeats]
        return pieces[id(rows), layout]

    uses = []
    backprops = output_backprops(run, dtype)
    features = [None if s.features is None else s.features.to(dtype).unsqueeze(1) for s in sites]
    weighted = {id(g) for f, g in zip(features, backprops, strict=True) if f is not None}
    for site, layout, f, g in zip(sites, layouts, features, backprops, strict=True):
        if f is not None:
            pairs = zip(split(f, layout), split(g, layout), strict=True)
            uses += [(site.leaf, Use(*pair, site.transposed)) for pair in pairs]
        elif id(g) in weighted or layout.outer * layout.inner == 1:
            uses += [(site.leaf, Use(None, piece)) for piece in split(g, layout)]
        else:
            uses.append((site.leaf, Use(None, layout.split(g).sum((0, 2)))))
    return uses


def _require_room(numbers: int, dtype: torch.dtype, device: torch.device) -> None:
    what = "ntk: computing the model's factors"
    require_memory(numbers * dtype.itemsize, device, what, "Use fewer samples.")


def _uncovered(faults: list[tuple[str, str]]) -> NTKValueError:
    causes = dict(reversed(faults))  # The first cause for each parameter.
    listed = "; ".join(f"'{name}' {causes[name]}" for name in dict(faults))
    return NTKValueError(
        f"ntk: cannot factor every parameter's gradient: {listed}. To leave "
        f"{'it' if len(causes) == 1 else 'them'} out of the kernel, set requires_grad=False or "
        "list the others in params=."
    )


def _warn_left_out(tensors: list[Tensor]) -> None:
    shapes = ", ".join(str(tuple(tensor.shape)) for tensor in tensors)
    warnings.warn(
        f"ntk: the output depends on tensors that require grad but are not nn.Parameter (shapes "
        f"{shapes}), so they are left out of the kernel. To count them, list them in params=.",
        stacklevel=5,
    )
