"""The kernel by its definition: one autograd call for each row of the Jacobian. Shares no code
with ntkit."""

import torch


def real_entries(gradient):
    gradient = gradient.to_dense().resolve_conj()
    return (torch.view_as_real(gradient) if gradient.is_complex() else gradient).flatten()


def jacobian(function, x, parameters):
    """(samples, outputs, parameters)."""
    y = function(x.clone().requires_grad_(x.requires_grad))
    y = y[0] if isinstance(y, tuple) else y
    y = y[0] if y.ndim == 3 else y
    y = y[:, None] if y.ndim == 1 else y
    rows = []
    for entry in y.flatten():
        gradients = torch.autograd.grad(
            entry, parameters, retain_graph=True, materialize_grads=True
        )
        rows.append(torch.cat([real_entries(gradient) for gradient in gradients]))
    return torch.stack(rows).unflatten(0, y.shape)


def full_kernel(model, x1, x2=None, parameters=None, other=None):
    if parameters is None:
        parameters = [p for p in model.parameters() if p.requires_grad]
    assert all(p.dtype.to_real() == torch.float64 for p in parameters)
    left = jacobian(model, x1, parameters)
    right = left if x2 is None else jacobian(other or model, x2, parameters)
    return torch.einsum("nap,mbp->nmab", left, right)


def of_output(y, parameters):
    """The kernel of every entry of an output that has been computed already."""
    rows = jacobian(lambda _: y.flatten(), y.detach(), list(parameters))[:, 0]
    return rows @ rows.T


def arrange(full, outputs):
    n, m, a, b = full.shape
    if outputs == "matrix":
        return full.permute(0, 2, 1, 3).reshape(n * a, m * b)
    if outputs == "full":
        return full
    diagonal = full.diagonal(dim1=2, dim2=3)
    return diagonal if outputs == "diagonal" else diagonal.sum(2)


def kernel(*arguments, outputs="matrix", **options):
    return arrange(full_kernel(*arguments, **options), outputs)


def assert_close(actual, expected, tolerance=1e-12):
    """To `tolerance` of the largest entry."""
    actual, expected = torch.as_tensor(actual), torch.as_tensor(expected)
    assert actual.shape == expected.shape
    if expected.numel():
        error, size = (actual.double() - expected).abs().max(), expected.abs().max()
        assert error <= tolerance * size, f"off by {error:.2e} in {size:.2e}"


def points(*shape, seed=0, dtype=torch.float64):
    generator = torch.Generator().manual_seed(seed)
    return (2 * torch.rand(shape, dtype=torch.float64, generator=generator) - 1).to(dtype)
