"""Checks the values of a trace's Jacobian, and of its factors, along one random direction."""

import torch

from ntkit.arrays import on_host
from ntkit.backend.portable import Backend
from ntkit.extract.attached.trace import Trace, refusal
from ntkit.extract.graph.reference import Reference
from ntkit.extract.selection import Found
from ntkit.jacobian.parts import summed
from ntkit.jacobian.protocol import Held, Jacobian

# How far two runs' Jacobians may differ. In float32, rounding can move a unit across a kink.
_SAME_JACOBIAN = {torch.float32: 2e-2, torch.float64: 1e-7}


def confirmed(trace: Trace, attached: Held, forward: Jacobian, backend: Backend) -> Held:
    """Return those of the `attached` columns that agree with autograd. Raise unless the trace has
    the same Jacobian as the `forward` pass, which gives the kernel's value."""
    reached, output = trace.run.graph.reached, trace.run.output
    reference = Reference.of(output, reached)
    if trace.run.graph.has_user_code or trace.is_hooked:
        nonlinear = reference.tested_for_linearity(output, reached).nonlinear
        if names := [name for name, own in trace.named.items() if nonlinear & {*map(id, own)}]:
            raise refusal(
                f"A hook or a custom Function makes the backward pass to '{names[0]}' nonlinear, "
                "as clipping does. Take it out."
            )
    ours = {
        name: summed([reference.expected[id(leaf)] for leaf in leaves])
        for name, leaves in trace.named.items()
    }
    theirs = forward.vjp(reference.v.reshape(-1, 1), backend)
    names = sorted(ours.keys() | theirs.keys())
    errors = [torch.sub(ours.get(name, 0), theirs.get(name, 0)).norm() for name in names]
    error, size = on_host([torch.stack(errors), torch.stack([t.norm() for t in theirs.values()])])
    if not error.norm() <= _SAME_JACOBIAN[output.dtype] * size.norm():
        raise refusal(
            f"Two runs of the model give different gradients for '{names[error.argmax()]}'. Either "
            "it keeps state, or it takes a second derivative through torch's LayerNorm, GroupNorm "
            "or BatchNorm, and torch gets the third wrong. Write that layer in plain operations."
        )
    numbered = dict(enumerate(attached.sizes))
    reference = Reference(reference.v, {i: ours[name] for i, name in numbered.items()})
    found = {i: Found(trace.named[name][0], attached.parts[name]) for i, name in numbered.items()}
    with torch.no_grad():
        wrong = reference.disagrees(found)
    return attached.only([name for i, name in numbered.items() if i not in wrong])
