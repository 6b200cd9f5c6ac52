"""Backward passes that stop at the sites, and so never form a parameter's gradient."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from ntkit.factors.capture.forward import Run, backward_failure


def pull_back(
    run: Run, cotangent: Tensor, leaves: Sequence[Tensor] = ()
) -> tuple[list[Tensor], list[Tensor]]:
    """Each site's backprops, (rows, out), and the gradient of each of `leaves`."""
    sites = run.graph.sites
    targets: list[GradientEdge | Tensor] = [GradientEdge(site.node, 0) for site in sites]
    try:
        # The graph is retained because part of it may be the user's.
        gradients = torch.autograd.grad(
            run.output,
            [*targets, *leaves],  # type: ignore[arg-type]
            cotangent,
            retain_graph=True,
            allow_unused=True,
        )
    except RuntimeError as error:
        raise backward_failure(error) from error
    shapes = [site.shape for site in sites] + [leaf.shape for leaf in leaves]
    dense = [
        cotangent.new_zeros(shape) if gradient is None else gradient
        for gradient, shape in zip(gradients, shapes, strict=True)
    ]
    return [site.backprops(g) for site, g in zip(sites, dense, strict=False)], dense[len(sites) :]


def output_backprops(run: Run, dtype: torch.dtype) -> list[Tensor]:
    """Each site's backprops for every output, (rows, outputs, out).

    Sites with the same backprops, such as a weight's and its bias's, get the same tensor.
    """
    passes = []
    for output in range(run.output.shape[1]):
        cotangent = torch.zeros_like(run.output)
        cotangent[:, output] = 1
        passes.append(pull_back(run, cotangent)[0])

    stacked: dict[object, Tensor] = {}
    backprops = []
    for parts in zip(*passes, strict=True):
        memory = tuple(
            (p.data_ptr(), p.shape, p.stride() if p.shape[1] > 1 else p.stride(0)) for p in parts
        )
        if memory not in stacked:
            whole = parts[0].unsqueeze(1) if len(parts) == 1 else torch.stack(parts, dim=1)
            if whole._is_zerotensor():  # Autograd's zero that has no memory.
                whole = torch.zeros(whole.shape, dtype=dtype, device=whole.device)
            stacked[memory] = whole.to(dtype).resolve_neg().contiguous()
        backprops.append(stacked[memory])
    return backprops
