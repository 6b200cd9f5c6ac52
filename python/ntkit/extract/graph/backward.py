"""Runs backward passes that stop at the sites, and so need not form a parameter's gradient."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from ntkit.arrays import real_entries, real_size
from ntkit.extract.graph.forward import Run, backward_failure
from ntkit.extract.meter import Meter
from ntkit.memory import keep_to_budget
from ntkit.torch_internals import results_of, with_memory


def pull_back(
    run: Run, cotangent: Tensor, leaves: Sequence[Tensor] = ()
) -> tuple[list[Tensor], list[Tensor]]:
    """Run one vjp. Return each site's backprops, (rows, out), and each leaf's flat gradient."""
    keep_to_budget()
    sites = run.graph.sites
    targets: list[GradientEdge | Tensor] = [GradientEdge(site.node, 0) for site in sites]
    gradients = differentiate(run.output, [*targets, *leaves], cotangent)
    backprops = []
    for site, gradient in zip(sites, gradients, strict=False):
        if gradient is None:
            dtype = results_of(site.node)[0].dtype
            gradient = torch.zeros(site.shape, dtype=dtype, device=cotangent.device)
        backprops.append(site.backprops(gradient))
    return backprops, flat_gradients(leaves, gradients[len(sites) :])


def differentiate(
    output: Tensor, targets: Sequence[Tensor | GradientEdge], cotangent: Tensor
) -> Sequence[Tensor | None]:
    try:
        # The graph is retained because part of it may be the user's.
        return torch.autograd.grad(
            output,
            targets,  # type: ignore[arg-type]
            cotangent,
            retain_graph=True,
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


def output_backprops(run: Run, meter: Meter) -> list[Tensor]:
    """Return each site's backprops for every output, (rows, outputs, out).

    Sites with the same backprops, such as a weight's and its bias's, get the same tensor. A site
    that is the output itself gets one identity matrix, which all its rows share.
    """

    def one_pass(output: int) -> tuple[Tensor, list[Tensor]]:
        cotangent = torch.zeros_like(run.output)
        cotangent[:, output].fill_(1)
        return cotangent, pull_back(run, cotangent)[0]

    def memory(p: Tensor) -> object:
        return p.data_ptr(), p.shape, p.stride() if p.shape[1] > 1 else p.stride(0)

    (samples, outputs), (cotangent, first) = run.output.shape, one_pass(0)
    keys = [memory(part) for part in first]
    sites, stacked = {key: site for site, key in enumerate(keys)}, {}
    if outputs > 1 and sites.pop(memory(cotangent), None) is not None:
        identity = torch.eye(outputs, dtype=meter.dtype, device=cotangent.device)
        stacked[memory(cotangent)] = identity.expand(samples, -1, -1)
    meter.reserve_backprops(outputs, [real_size(first[site]) for site in sites.values()])
    for key, site in sites.items():
        own = at_precision(with_memory(first[site]), meter.dtype).unsqueeze(1)
        stacked[key] = own.expand(-1, outputs, -1).contiguous()
    for output in range(1, outputs if sites else 0):
        parts = one_pass(output)[1]
        for key, site in sites.items():
            stacked[key][:, output] = with_memory(parts[site])
    return [stacked[key] for key in keys]


def at_precision(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Convert to `dtype`, or its complex twin, and resolve any lazy conjugation or negation."""
    wanted = dtype.to_complex() if tensor.is_complex() else dtype
    return tensor.to(wanted).resolve_conj().resolve_neg()
