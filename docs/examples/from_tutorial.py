"""Computes one kernel with torch.func's Jacobians, as PyTorch's tutorial does, and with ntkit."""

import matplotlib.pyplot as plt
import torch
from torch import nn
from torch.func import functional_call, jacrev, vmap

import ntkit
from ntkit.compat.torch_func import empirical_ntk_jacobian_contraction

torch.manual_seed(0)
net = nn.Sequential(nn.Linear(1, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 3))
net, x = net.double(), torch.linspace(-6, 6, 80, dtype=torch.float64)[:, None]
params = {name: value.detach() for name, value in net.named_parameters()}


def fnet_single(params, sample):
    return functional_call(net, params, (sample[None],))[0]


# The tutorial's method forms every sample's Jacobian, and then contracts them.
jacobians = vmap(jacrev(fnet_single), (None, 0))(params, x)
J = torch.cat([jacobian.flatten(2) for jacobian in jacobians.values()], dim=2)
contracted = torch.einsum("nap,map->nm", J, J)

# Keep the tutorial's call and change its import, or pass the module as it is.
imported = empirical_ntk_jacobian_contraction(fnet_single, params, x, x, "trace")
direct = ntkit.ntk(net, x, outputs="trace")

panels = {
    "torch.func": contracted,
    "ntkit.ntk": direct,
    "Difference": (direct - contracted).abs(),
}
figure, row = plt.subplots(1, 3, figsize=(10, 2.9), layout="constrained", sharey=True)
for axes, (title, K) in zip(row, panels.items(), strict=True):
    image = axes.imshow(K.numpy(), origin="lower", extent=(-6, 6, -6, 6), interpolation="nearest")
    figure.colorbar(image)
    axes.set(title=title, xlabel="x")
row[0].set_ylabel("x′")
figure.savefig("from_tutorial.png")
