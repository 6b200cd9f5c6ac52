"""Finds the sums of outer products that cancel, as a finite difference's do, and restates them.

A sum that is c times smaller than its summands loses c units of rounding when it is written out,
as it does in autograd. The kernel's terms multiply the summands in pairs, and would lose c².
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ntkit.jacobian.parts import Outer, Positional, summed

_MOST_LOST = 64  # Units of rounding in a diagonal entry of the kernel.
_SKETCH = 8  # Columns that stand for all of a gradient's.


def cancels(outers: Sequence[Outer], step: int) -> Tensor:
    """Return whether their sum is much smaller than they are, in any row. Samples are taken `step`
    at a time."""
    sides, verdicts = list(zip(*(outer.sides for outer in outers), strict=True)), []
    for start in range(0, len(outers[0].backprops), step):
        some = (torch.broadcast_tensors(*(t[start : start + step] for t in own)) for own in sides)
        down, along = (side @ side.mT for side in (torch.stack(own, 2) for own in some))
        pairs = down * along
        apart = pairs.diagonal(dim1=2, dim2=3).sum(2)
        verdicts.append((apart > _MOST_LOST * pairs.sum((2, 3))).any())
    return torch.stack(verdicts).any()


def positions_cancel(parts: Sequence[Positional]) -> Tensor:
    """Return the same for the sums over positions, of all these parameters together. Their norms
    are estimated, since computing them would cost a good part of the kernel."""
    norm, apart, together = torch.linalg.vector_norm, [], []
    for part in parts:
        f, g = part.by_position(part.backprops.dtype)
        places = torch.arange(f.shape[3] * _SKETCH, dtype=f.dtype, device=f.device)
        mix = places.square_().cos_().view(-1, _SKETCH) * math.sqrt(2 / _SKETCH)
        apart.append((norm(f, dim=3) * norm(g, dim=3)).square_().sum(2))
        together.append(norm((f @ mix).mT @ g, dim=(2, 3)).square_())
    return (summed(apart) > _MOST_LOST * summed(together)).any()


def orthogonal(outers: Sequence[Outer]) -> tuple[Outer, ...]:
    """Return as many outer products with the same sum, which cannot cancel, because each sample's
    features are orthonormal. The features must all be on one side."""
    features = torch.stack([outer.features for outer in outers])
    backprops = torch.stack([outer.backprops for outer in outers])
    limits = torch.finfo(features.dtype)
    for i, (f, g) in enumerate(zip(features, backprops, strict=True)):  # Modified Gram-Schmidt.
        length = torch.linalg.vector_norm(f, dim=2, keepdim=True)
        length.masked_fill_((length < math.sqrt(limits.tiny)) | length.isinf(), 1)
        amounts = (features[i + 1 :] * f.div_(length)).sum(3, keepdim=True)
        features[i + 1 :].addcmul_(amounts, f, value=-1)
        g.mul_(length)
        for amount, later in zip(amounts, backprops[i + 1 :], strict=True):
            g.addcmul_(amount, later)
    pairs = zip(backprops, features, strict=True)
    return tuple(Outer(g, f, outers[0].transposed) for g, f in pairs)
