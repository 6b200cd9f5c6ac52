"""Offers neural-tangents' empirical kernels, for a torch function `f(params, x, **kwargs)`."""

from ntkit.compat.neural_tangents import predict
from ntkit.compat.neural_tangents._batching import batch
from ntkit.compat.neural_tangents._empirical import (
    NtkImplementation,
    empirical_kernel_fn,
    empirical_nngp_fn,
    empirical_ntk_fn,
    empirical_ntk_vp_fn,
)
from ntkit.compat.neural_tangents._linearize import linearize

__all__ = [
    "NtkImplementation",
    "batch",
    "empirical_kernel_fn",
    "empirical_nngp_fn",
    "empirical_ntk_fn",
    "empirical_ntk_vp_fn",
    "linearize",
    "predict",
]
