"""The kernel with its graph, by autograd through explicit Jacobians. Shares no code with ntkit."""

import torch

from oracle import arrange, points, real_entries


def jacobian(model, x, parameters):
    """(samples, outputs, parameters)."""
    y = model(x.clone())
    y = y[0] if isinstance(y, tuple) else y
    y = y[0] if y.ndim == 3 else y
    rows = []
    for entry in y.flatten():
        pulled = torch.autograd.grad(entry, parameters, create_graph=True, materialize_grads=True)
        parts = [part for g in pulled for part in ((g.real, g.imag) if g.is_complex() else (g,))]
        rows.append(torch.cat([part.to_dense().flatten() for part in parts]))
    return torch.stack(rows).unflatten(0, (len(y), -1))


def kernel(model, x1, x2=None, parameters=None, outputs="matrix"):
    parameters = parameters or [p for p in model.parameters() if p.requires_grad]
    left = jacobian(model, x1, parameters)
    right = left if x2 is None else jacobian(model, x2, parameters)
    return arrange(torch.einsum("nap,mbp->nmab", left, right), outputs)


def gradients(kernel, tensors):
    """Of a fixed random mix of the entries, which is not symmetric."""
    if not kernel.requires_grad:
        return [torch.zeros_like(tensor) for tensor in tensors]
    mix = points(*kernel.shape, seed=9).to(kernel)
    return torch.autograd.grad(kernel, tensors, mix, materialize_grads=True)


def assert_same_gradients(actual, expected, tolerance=1e-10):
    """Each to `tolerance` of its own largest entry, or to the rounding of the largest of all."""
    actual, expected = ([real_entries(g.cpu()) for g in own] for own in (actual, expected))
    floor = 1e-3 * torch.cat(expected).abs().max()
    for i, (one, other) in enumerate(zip(actual, expected, strict=True)):
        if other.numel():
            error, size = (one - other).abs().max(), other.abs().max()
            assert error <= tolerance * max(size, floor), f"{i} is off by {error:.2e} in {size:.2e}"
