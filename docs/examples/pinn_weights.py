"""Solves Poisson's equation with a PINN, with and without loss weights from the NTK's traces.

Balancing the losses by their kernels is due to Wang, Yu and Perdikaris (arXiv:2007.14527).
"""

import matplotlib.pyplot as plt
import torch
from matplotlib.colors import LogNorm

import ntkit

points, test = ntkit.grid(14, 14), ntkit.grid(40, 40)
on_edge = points.abs().amax(1) == 1
edge, inside = points[on_edge], points[~on_edge]


def exact(x):
    return (4 * x).sin().prod(1) + x[:, 0]


def train(weighted):
    net = ntkit.MLP([2, 48, 48, 1], activation="sin", s=6.0)

    def boundary(x):
        return net(x)[:, 0] - exact(x)

    def residual(x):
        x = x.clone().requires_grad_()
        (slope,) = torch.autograd.grad(net(x).sum(), x, create_graph=True)
        rows = [torch.autograd.grad(slope[:, i].sum(), x, create_graph=True)[0] for i in (0, 1)]
        return rows[0][:, 0] + rows[1][:, 1] + 32 * (4 * x).sin().prod(1)

    blocks = [(boundary, edge), (residual, inside)]
    kernels = [ntkit.Kernel(function, x) for function, x in blocks]
    # These weights give both blocks the same mean diagonal. A trace takes time linear in N.
    sizes = [float(kernel.trace()) / kernel.shape[0] for kernel in kernels]
    weights = [(max(sizes) / size) ** 0.5 if weighted else 1.0 for size in sizes]
    K = ntkit.stack(kernels, weights).dense()

    optimiser, errors = torch.optim.Adam(net.parameters(), 1e-3), {}
    for step in range(401):
        if step % 10 == 0:
            errors[step] = float(boundary(test).detach().norm() / exact(test).norm())
        optimiser.zero_grad()
        sum((w * f(x)).square().sum() for w, (f, x) in zip(weights, blocks, strict=True)).backward()
        optimiser.step()
    return K, errors


runs = {"Equal weights": train(False), "Trace weights": train(True)}

figure, (*maps, curves) = plt.subplots(1, 3, figsize=(10, 3.1), layout="constrained")
blues = plt.get_cmap("Blues", 5)  # One shade for each power of ten.
ticks = [len(edge) / 2, len(edge) + len(inside) / 2], ["boundary", "residual"]
for axes, (name, (K, errors)) in zip(maps, runs.items(), strict=True):
    image = axes.imshow(K.abs().numpy(), norm=LogNorm(1, 1e5), cmap=blues, interpolation="nearest")
    axes.set_title(name)
    axes.set_xticks(*ticks)
    axes.set_yticks(*ticks, rotation=90, va="center")
    curves.semilogy(list(errors), list(errors.values()), label=name)
figure.colorbar(image, label="|K| before training")
curves.set(title="The solution's relative error", xlabel="Adam step")
curves.legend()
figure.savefig("pinn_weights.png")
