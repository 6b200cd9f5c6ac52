"""A PINN's blocks of rows, and their joint Jacobian by row-by-row autograd."""

import contextlib

import torch
from torch import nn

import ntkit
import oracle
from oracle import points
from zoo import derivative

WEIGHTS = [3.0, -0.7, 1.0, 0.25]
BUDGETS = [1.5e4, 7e4]  # These put the first two blocks in chunks.


class Problem:
    """Two networks with the same names, and a coefficient. The blocks have 2, 3, 1 and 1 outputs,
    and each has other parameters."""

    def __init__(self, counts=(5, 7, 3, 2), width=6, dtype=torch.float64, device="cpu"):
        self.u = ntkit.MLP([2, width, width, 2], "sin", s=3.0, dtype=dtype).to(device)
        self.v = ntkit.MLP([2, width, 1], "sin", s=2.0, dtype=dtype, seed=1).to(device)
        self.k = nn.Parameter(torch.tensor(0.5, dtype=dtype).to(device))
        self.parameters = [*self.u.parameters(), *self.v.parameters(), self.k]
        u, v, k = self.u, self.v, self.k

        def residual(x):
            x = x.clone().requires_grad_()
            y = u(x)
            return torch.cat([derivative(y[:, 0] * v(x)[:, 0], x), k * y[:, 1:]], 1)

        def slope(x):
            x = x.clone().requires_grad_()
            return derivative(u(x)[:, 1], x)[:, 0]

        self.functions = [u, residual, v, slope]
        self.xs = [points(n, 2, seed=i, dtype=dtype).to(device) for i, n in enumerate(counts)]

    def kernels(self, chunked=(), **options):
        kernels = []
        for i, (function, x) in enumerate(zip(self.functions, self.xs, strict=True)):
            with ntkit.memory_budget(BUDGETS[i]) if i in chunked else contextlib.nullcontext():
                kernels.append(ntkit.Kernel(function, x, **options))
        return kernels

    def jacobian(self, weights=WEIGHTS):
        return joint_jacobian(self.functions, self.xs, self.parameters, weights)


def joint_jacobian(functions, xs, parameters, weights):
    """(rows, parameters)."""
    blocks = zip(functions, xs, weights, strict=True)
    return torch.cat([w * oracle.jacobian(f, x, parameters).flatten(0, 1) for f, x, w in blocks])
