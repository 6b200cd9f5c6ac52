"""The steps that take a model's autograd graph to its factors, in order."""

from collections import Counter
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from ntkit.arrays import working_dtype
from ntkit.backend.portable import Backend
from ntkit.errors import NTKValueError
from ntkit.extract.batch import Batch
from ntkit.extract.graph.backward import output_backprops
from ntkit.extract.graph.contraction import Contractor, contractible
from ntkit.extract.graph.derived import Carrier
from ntkit.extract.graph.explicit import explicit_gradients
from ntkit.extract.graph.forward import Run, Runner, require_precision
from ntkit.extract.graph.independence import Probe, is_proven
from ntkit.extract.graph.ownership import Ownership, find_layouts, settle
from ntkit.extract.graph.reference import Reference
from ntkit.extract.graph.site_parts import site_parts, summation, upright
from ntkit.extract.graph.walk import leaves_behind
from ntkit.extract.meter import Meter
from ntkit.extract.selection import Found, Selection
from ntkit.jacobian.merging import consolidate
from ntkit.jacobian.parts import Dense, Part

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
    backend: Backend,
    contracts: bool,
) -> tuple[list[Found], Tensor]:
    """Return each selected parameter's parts, and the output, (samples, outputs).

    `share` is of the memory budget. A model already `probed` on this batch is not probed again.
    Unless `independent`, samples may interact. `in_groups` is as for `Meter`. If it `contracts`,
    the parts may serve for nothing but their own Gram.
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
    private = ownership.proven and run.dataflow is not None and run.dataflow.is_whole
    probe, is_settled = None, probed or not (len(output) and reached)
    may_warn = bool(left_out) and selection.warns_of_others  # That takes the probe's graph.
    if not (is_settled or (private and not may_warn and is_proven(run, batch, runner))):
        probe = Probe(run, batch, ownership.layouts, independent)
    again = (lambda: runner.rows_afresh(batch)) if private and probe is None else None
    original = runner.sandbox.stand_ins.original if contracts else None
    found, rest, attached = _from_sites(run, ownership, meter, backend, again, original)
    del run  # One graph at a time, if that can be.

    if probe is not None:
        second = probe.check(runner)
        if may_warn:
            _warn_left_out(left_out, leaves_behind(second), selection)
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


def capture_output(
    output: Tensor, selection: Selection, backend: Backend
) -> tuple[list[Found], Tensor]:
    """Do the same for an output that has been computed already, and cannot be computed again."""
    run = Run.of(output, output, lambda leaf: selection.includes(leaf, True))
    run.graph.has_user_code = True  # Nobody watched for hooks.
    dtype = working_dtype(run.graph.reached.values()) or torch.float32
    require_precision(run.graph, dtype)
    meter = _meter(run, dtype, share=1.0)
    found, rest, attached = _from_sites(run, find_layouts(run), meter, backend, None)
    if attached is not None:
        found |= explicit_gradients(attached, rest, None, meter, linear=False)
    return [found[key] for key in run.graph.reached], run.output.detach().to(dtype, copy=True)


def _meter(run: Run, dtype: torch.dtype, share: float, in_groups: bool = False) -> Meter:
    samples = len(run.output)
    meter = Meter(samples, dtype, run.output.device, share, in_groups)
    meter.reserve(run.graph.values_at_sites() * _HELD_PER_VALUE // max(samples, 1))
    return meter


def _from_sites(
    run: Run,
    ownership: Ownership,
    meter: Meter,
    backend: Backend,
    again: Callable[[], Tensor] | None,
    original: Callable[[Tensor], Tensor] | None = None,
) -> tuple[dict[int, Found], dict[int, Tensor], Tensor | None]:
    """Return what the sites give, and the leaves that are left over; both by the leaf's id. If any
    are, also return an output that has its graph.

    A graph that is all this call's own, and that can be built `again`, may be used up. Given the
    way to each leaf's `original`, large weights are contracted.
    """
    run, (layouts, reference, proven) = settle(run, ownership)
    graph, carrier, outputs = run.graph, Carrier(meter), run.output.shape[1]
    uncovered = set(graph.uncovered)
    for i, layout in enumerate(layouts):
        uncovered.update(graph.sites[i].view.origin.leaves if layout is None else ())
    covered = {key: leaf for key, leaf in graph.reached.items() if key not in uncovered}
    if not covered:
        return {}, graph.reached, run.output if graph.reached else None

    unsure, wanted, sums = set[int](), {}, {}
    uses = Counter(site.view.origin for site in graph.sites)
    alone = [uses[site.view.origin] == 1 for site in graph.sites]
    proven = proven and not any(dtype.is_complex for dtype in graph.dtypes)
    large = contractible(graph, run.output, original) if original and proven else ()
    contractor = Contractor(meter, backend)
    for i, layout in enumerate(layouts):
        leaves = graph.sites[i].view.origin.leaves.keys()
        unsure.update(leaves if graph.sites[i].needs_check or not proven else ())
        if layout is not None and not leaves <= uncovered:
            wanted[i] = layout
            if chosen := summation(graph.sites[i], layout, alone[i], outputs, meter, backend):
                sums[i], graph.sites[i] = chosen, upright(graph.sites[i])
                carrier.explicit.update(leaves if graph.sites[i].convolution else ())
                if i in large and not graph.sites[i].view.flipped:
                    sums[i] = partial(contractor.summation, i, layout)
    spend = again is not None and bool(sums) and not (uncovered or unsure)
    backprops = output_backprops(run, sums, meter, again is not None, spend)
    for i, layout in wanted.items():
        site, rows = upright(graph.sites[i]), backprops[i]
        if i in sums:
            parts: list[Part] = [contractor.parts.get(i) or Dense(rows)]
        else:
            parts = site_parts(site, layout, alone[i], rows, meter)
        for part in parts:
            carrier.add(site.view, part)
            if site.convolution and not part.factored():
                carrier.explicit.update(site.view.origin.leaves)
    del backprops, contractor, sums
    found = carrier.finish(graph.derived, covered)

    unsure = (unsure | carrier.by_rule) & found.keys()
    if not unsure and len(found) == len(graph.reached):
        return found, {}, None
    output = again() if again is not None and spend else run.output
    if unsure:
        checked = {key: leaf for key, leaf in covered.items() if key in unsure}
        reference = reference or Reference.of(output, checked)
        if graph.has_user_code:
            reference = reference.tested_for_linearity(output, checked)
        for key in reference.disagrees({key: found[key] for key in checked}):
            del found[key]
    rest = {key: leaf for key, leaf in graph.reached.items() if key not in found}
    return found, rest, output if rest else None


def _warn_left_out(first: list[Tensor], second: list[Tensor], selection: Selection) -> None:
    """Warn of plain tensors that both runs used. One that is new each time is the input's copy."""
    lasting = set(map(id, second))
    if shapes := ", ".join(str(tuple(leaf.shape)) for leaf in first if id(leaf) in lasting):
        selection.warn_once(
            "ntk: the output depends on tensors that require grad but are not nn.Parameter (shapes "
            f"{shapes}), so they are left out of the kernel. To count them, list them in params=."
        )
