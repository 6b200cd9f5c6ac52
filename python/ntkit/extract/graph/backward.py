"""Runs backward passes that stop at the sites, and so need not form a parameter's gradient."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from ntkit.arrays import real_entries, real_size
from ntkit.extract.graph.forward import Run, backward_failure
from ntkit.extract.graph.sites import Site
from ntkit.extract.meter import Meter
from ntkit.memory import chosen_budget, keep_to_budget, return_freed_memory
from ntkit.torch_internals import has_memory, results_of, with_memory

# It takes a site and the gradient by its node's value, and gives each sample's own sum over rows.
Summation: TypeAlias = Callable[[Site, Tensor], Tensor]

# After so many bytes of sums and of feature maps, what a spent graph has freed goes back to the
# system. glibc would keep it, and seldom use it again. That slows the pass, which must then map its
# temporaries afresh, so it needs a budget or a graph with at least so many bytes at its sites.
_RETURN_AFTER, _WORTH_RETURNING = 2**25, 2**27
_NARROW = 8  # A product is narrow if it has this many times as many features as values.


def pull_back(
    run: Run, cotangent: Tensor, leaves: Sequence[Tensor] = ()
) -> tuple[list[Tensor], list[Tensor]]:
    """Run one vjp. Return each site's backprops, (rows, out), and each leaf's flat gradient."""
    keep_to_budget()
    sites = run.graph.sites
    targets: list[GradientEdge | Tensor] = [GradientEdge(site.node, 0) for site in sites]
    gradients = differentiate(run.output, [*targets, *leaves], cotangent)
    pairs = zip(sites, gradients, strict=False)
    backprops = [site.backprops(_or_zeros(site, one, cotangent)) for site, one in pairs]
    return backprops, flat_gradients(leaves, gradients[len(sites) :])


def _or_zeros(site: Site, gradient: Tensor | None, cotangent: Tensor) -> Tensor:
    if gradient is not None:
        return gradient
    return cotangent.new_zeros((), dtype=results_of(site.node)[0].dtype).expand(site.shape)


def _bottlenecks(run: Run) -> set[Any]:
    """Return narrow products, at which it costs little to see whether a gradient is all zero."""
    sites = (site for site in run.graph.sites if site.node in run.graph.above_sites)
    return {site.node for site in sites if site.width * _NARROW <= (site.fan_in or 0)}


def _drop_zeros(gradients: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
    """Autograd skips whatever lies behind a gradient of None."""
    return tuple(one if one is not None and one.any() else None for one in gradients)


def _is_worth_returning(run: Run) -> bool:
    size = run.graph.values_at_sites() * run.output.element_size()
    return chosen_budget() < math.inf or size >= _WORTH_RETURNING


def _pull_and_sum(
    run: Run,
    cotangent: Tensor,
    sums: Mapping[int, Summation],
    private: bool,
    last: bool,
    pruned: Collection[Any],
) -> list[Tensor]:
    """Run one vjp. Return each site's sum if it is in `sums`, and otherwise its backprops.

    A `private` graph may be given hooks, so that each gradient is summed as soon as it exists, and
    then freed. Its `last` pass frees the graph on the way, too. A gradient of zero goes no further
    than a node in `pruned`.
    """
    keep_to_budget()
    sites, results, handles = run.graph.sites, dict[int, Tensor](), []
    written, returning = 0, last and cotangent.is_cpu and _is_worth_returning(run)

    def take(i: int, gradients: Sequence[Tensor | None]) -> None:
        nonlocal written
        site, gradient = sites[i], _or_zeros(sites[i], gradients[0], cotangent)
        results[i] = sums[i](site, with_memory(gradient)) if i in sums else site.backprops(gradient)
        if last and i in sums:
            sites[i] = site._replace(features=None, gain=1.0, convolution=None, by_image=None)
            written += results[i].nbytes + (gradient.nbytes if site.convolution else 0)
            if returning and written > _RETURN_AFTER:
                written = 0
                return_freed_memory()

    passed = run.graph.above_sites if private else ()
    early = {i for i in sums if sites[i].node in passed and not sites[i].needs_check}
    late = [i for i in range(len(sites)) if i not in early]
    try:
        handles += [sites[i].node.register_prehook(partial(take, i)) for i in sorted(early)]
        handles += [node.register_prehook(_drop_zeros) for node in pruned]
        targets = [GradientEdge(sites[i].node, 0) for i in late]
        gradients = list(differentiate(run.output, targets, cotangent, keep=not last))
    finally:
        for handle in handles:
            handle.remove()
    while late:
        take(late.pop(), [gradients.pop()])
    return [results[i] for i in range(len(sites))]


def differentiate(
    output: Tensor, targets: Sequence[Tensor | GradientEdge], cotangent: Tensor, keep: bool = True
) -> Sequence[Tensor | None]:
    try:
        # The graph is usually kept, because part of it may be the user's.
        return torch.autograd.grad(
            output,
            targets,  # type: ignore[arg-type]
            cotangent,
            retain_graph=keep,
            allow_unused=True,
        )
    except (RuntimeError, MemoryError) as error:
        raise backward_failure(error) from error


def flat_gradients(leaves: Sequence[Tensor], gradients: Sequence[Tensor | None]) -> list[Tensor]:
    return [
        real_entries(torch.zeros_like(leaf) if gradient is None else gradient)
        for leaf, gradient in zip(leaves, gradients, strict=True)
    ]


def random_cotangent(output: Tensor) -> Tensor:
    """Return fixed pseudo-random numbers shaped like `output`, of either sign and of size 1 to 2.

    Just ±1 would let two outputs cancel. They are a hash of their position, made on the device, as
    a copy from a generator on the host would wait for it.
    """
    dtype = output.dtype if output.is_floating_point() else torch.float32
    places = torch.arange(1, output.numel() + 1, dtype=dtype, device=output.device)
    drawn = places.square_().sin_().mul_(16).frac_()
    return drawn.add_(torch.ones_like(drawn).copysign_(drawn)).view(output.shape)


def output_backprops(
    run: Run, sums: Mapping[int, Summation], meter: Meter, private: bool, spend: bool
) -> list[Tensor]:
    """Return each site's backprops for every output, (rows, outputs, out); or for a site in `sums`,
    its gradients, (samples, outputs, size), of which one output's must be reserved already.

    Sites with the same backprops, such as a weight's and its bias's, get the same tensor. A site
    that is the output itself gets one identity matrix, which all its rows share. A `private` graph
    holds no node of the user's. If `spend`, it cannot be used afterwards.
    """

    # An equation of a system leaves out most derivatives. On a GPU, finding that out would wait.
    may_prune = run.output.is_cpu and bool(run.graph.steps) and not run.graph.has_user_code

    def one_pass(output: int) -> tuple[Tensor, list[Tensor]]:
        cotangent = torch.zeros_like(run.output)
        cotangent[:, output].fill_(1)
        last = spend and output == cotangent.shape[1] - 1
        # The first pass must be whole, to show which sites have the same backprops in every pass.
        pruned = _bottlenecks(run) if output and may_prune else ()
        return cotangent, _pull_and_sum(run, cotangent, sums, private, last, pruned)

    def memory(p: Tensor) -> object:
        address = p.data_ptr() if has_memory(p) else id(p)
        return address, p.shape, p.stride() if p.shape[1] > 1 else p.stride(0)

    (samples, outputs), (cotangent, first) = run.output.shape, one_pass(0)
    keys = [memory(part) for part in first]
    sites, stacked = {key: site for site, key in enumerate(keys)}, {}
    if outputs > 1 and sites.pop(memory(cotangent), None) is not None:
        identity = torch.eye(outputs, dtype=meter.dtype, device=cotangent.device)
        stacked[memory(cotangent)] = identity.expand(samples, -1, -1)
    sizes = [real_size(first[site]) for site in sites.values()]
    meter.reserve_backprops(outputs, sizes, sum(first[site].numel() for site in sums))
    for key, site in sites.items():
        own = at_precision(with_memory(first[site]), meter.dtype).unsqueeze(1)
        if outputs == 1:
            stacked[key] = own if site in sums else own.contiguous()
        else:
            stacked[key] = meter.empty((len(own), outputs, own.shape[2]), own.dtype)
            stacked[key][:, :1] = own
    del first
    for output in range(1, outputs if sites else 0):
        parts = one_pass(output)[1]
        for key, site in sites.items():
            stacked[key][:, output] = with_memory(parts[site])
    return [stacked[key] for key in keys]


def at_precision(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Convert to `dtype`, or its complex twin, and resolve any lazy conjugation or negation."""
    wanted = dtype.to_complex() if tensor.is_complex() else dtype
    return tensor.to(wanted).resolve_conj().resolve_neg()
