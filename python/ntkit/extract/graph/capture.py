"""The steps that take a model's autograd graph to its factors, in order."""

import math

import torch
from torch import Tensor, nn

from ntkit.arrays import working_dtype
from ntkit.errors import NTKValueError
from ntkit.extract.batch import Batch
from ntkit.extract.graph.backward import output_backprops
from ntkit.extract.graph.derived import Carrier
from ntkit.extract.graph.explicit import explicit_gradients
from ntkit.extract.graph.forward import Run, Runner, require_precision
from ntkit.extract.graph.independence import Probe
from ntkit.extract.graph.ownership import Ownership, find_layouts, settle
from ntkit.extract.graph.reference import Reference
from ntkit.extract.graph.site_parts import site_parts
from ntkit.extract.meter import Meter
from ntkit.extract.selection import Found, Selection
from ntkit.jacobian.merging import consolidate

# For each value at a site, the graph holds about this many numbers, and a backward pass one more.
_HELD_PER_VALUE = 3


def capture(
    runner: Runner,
    batch: Batch,
    selection: Selection,
    share: float,
    probed: bool,
    independent: bool,
    in_groups: bool,
) -> tuple[list[Found], Tensor]:
    """Return each selected parameter's parts, and the output, (samples, outputs).

    `share` is of the memory budget. A model already `probed` on this batch is not probed again.
    Unless `independent`, samples may interact. `in_groups` is as for `Meter`.
    """
    if isinstance(model := runner.sandbox.model, nn.Module) and runner.dtype is not None:
        widths = [m.out_features for m in model.modules() if isinstance(m, nn.Linear)]
        Meter(len(batch), runner.dtype, batch.device, share).reserve(_HELD_PER_VALUE * sum(widths))

    run, batch, dtype = runner.first(batch)
    require_precision(run.graph, dtype)
    if run.graph.counts_lookups and independent:
        raise NTKValueError(
            "ntk: samples interact in an embedding with scale_grad_by_freq=True, which divides "
            "each gradient by a count over the batch. Set its scale_grad_by_freq to False, or pass "
            "independent=False for the kernel of this one batch."
        )
    linear = not run.graph.has_user_code
    reached, left_out = run.graph.reached, run.graph.left_out
    output, meter = run.output.detach().to(dtype, copy=True), _meter(run, dtype, share, in_groups)
    ownership = find_layouts(run)
    probe = None
    if len(output) and reached and not probed:
        probe = Probe(run, batch, ownership.layouts, independent)
    found, rest = _from_sites(run, ownership, meter)
    attached = run.output if rest else None
    del run  # One graph at a time, if that can be.

    if probe is not None:
        second = probe.check(runner)
        if left_out and selection.chosen is None:
            _warn_left_out(left_out, runner.read(second, second).graph.left_out, selection)
        del second
    if attached is not None:
        rerun = (lambda samples: runner.rows(batch.slice(samples))) if independent else None
        found |= explicit_gradients(attached, rest, rerun, meter, linear)

    # Where no stand-in can go, as into a custom Function, the parameter itself is a second leaf.
    by_parameter: dict[int, Found] = {}
    for key, leaf in reached.items():
        _, parts, explicit = found[key]
        tensor = runner.sandbox.stand_ins.original(leaf)
        if first := by_parameter.get(id(tensor)):
            merged, unfactored = consolidate({key: first.parts + parts}, meter.reserve)
            parts, explicit = merged[key], explicit or first.explicit or bool(unfactored)
        by_parameter[id(tensor)] = Found(tensor, parts, explicit)
    return list(by_parameter.values()), output


def capture_output(output: Tensor, selection: Selection) -> tuple[list[Found], Tensor]:
    """Do the same for an output that has been computed already, and cannot be computed again."""
    run = Run.of(output, output, lambda leaf: selection.includes(leaf, True))
    run.graph.has_user_code = True  # Nobody watched for hooks.
    dtype = working_dtype(run.graph.reached.values()) or torch.float32
    require_precision(run.graph, dtype)
    meter = _meter(run, dtype, share=1.0)
    found, rest = _from_sites(run, find_layouts(run), meter)
    if rest:
        found |= explicit_gradients(run.output, rest, None, meter, linear=False)
    return [found[key] for key in run.graph.reached], run.output.detach().to(dtype, copy=True)


def _meter(run: Run, dtype: torch.dtype, share: float, in_groups: bool = False) -> Meter:
    samples = len(run.output)
    values = {site.node: math.prod(site.shape) for site in run.graph.sites}
    meter = Meter(samples, dtype, run.output.device, share, in_groups)
    meter.reserve(sum(values.values()) * _HELD_PER_VALUE // max(samples, 1))
    return meter


def _from_sites(
    run: Run, ownership: Ownership, meter: Meter
) -> tuple[dict[int, Found], dict[int, Tensor]]:
    """Return what the sites give, and the leaves that are left over; both by the leaf's id."""
    run, (layouts, reference) = settle(run, ownership)
    graph, carrier = run.graph, Carrier(meter)
    uncovered = set(graph.uncovered)
    for site, layout in zip(graph.sites, layouts, strict=True):
        uncovered.update(site.view.origin.leaves if layout is None else ())
    covered = {key: leaf for key, leaf in graph.reached.items() if key not in uncovered}
    if not covered:
        return {}, graph.reached

    backprops = output_backprops(run, meter)
    for site, layout, rows in zip(graph.sites, layouts, backprops, strict=True):
        leaves = site.view.origin.leaves.keys()
        if layout is not None and not leaves <= uncovered:
            for part in site_parts(site, layout, rows, meter):
                carrier.add(site.view, part)
                if site.is_convolution and not part.factored():
                    carrier.explicit.update(leaves)
    del backprops
    found = carrier.finish(graph.derived, covered)

    is_complex = any(dtype.is_complex for dtype in graph.dtypes)
    if not graph.row_wise or graph.has_user_code or graph.derived or is_complex:
        reference = reference or Reference.of(run.output, covered)
        if graph.has_user_code:
            reference = reference.tested_for_linearity(run.output, covered)
        for key in reference.disagrees(found):
            del found[key]
    return found, {key: leaf for key, leaf in graph.reached.items() if key not in found}


def _warn_left_out(first: list[Tensor], second: list[Tensor], selection: Selection) -> None:
    """Warn of plain tensors that both runs used. One that is new each time is the input's copy."""
    lasting = set(map(id, second))
    if shapes := ", ".join(str(tuple(leaf.shape)) for leaf in first if id(leaf) in lasting):
        selection.warn_once(
            "ntk: the output depends on tensors that require grad but are not nn.Parameter (shapes "
            f"{shapes}), so they are left out of the kernel. To count them, list them in params=."
        )
