"""Fast, exact empirical neural tangent kernels of coordinate networks.

>>> import ntkit
>>> net = ntkit.MLP([2, 64, 64, 1], activation="cos", s=30.0)
>>> ntkit.ntk(net, ntkit.grid(16, 16)).shape
torch.Size([256, 256])

The names in `__all__` of `ntkit`, `ntkit.compat` and `ntkit.studies` are the public interface.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from ntkit import migrations as _migrations  # noqa: F401  # Pickles need its import hook.
from ntkit.errors import NTKError

__version__ = "0.1.0"
__all__ = [
    "MLP",
    "Estimate",
    "GaussNewton",
    "Inputs",
    "Kernel",
    "NTKError",
    "Spectrum",
    "backends",
    "condition_number",
    "eigenvalues",
    "expected_ntk",
    "grid",
    "infinite_width_ntk",
    "load",
    "memory_budget",
    "min_eigenvalue",
    "ntk",
    "predict",
    "select",
    "solve",
    "spectral_density",
    "spectrum",
    "stack",
    "top_eigenpairs",
]

if TYPE_CHECKING:
    from ntkit.arrays import Inputs
    from ntkit.backend.choice import backends
    from ntkit.kernel.function import ntk
    from ntkit.kernel.operator import Kernel, load
    from ntkit.kernel.stacking import stack
    from ntkit.memory import memory_budget
    from ntkit.networks.coordinates import grid
    from ntkit.networks.expected import expected_ntk
    from ntkit.networks.infinite_width import infinite_width_ntk
    from ntkit.networks.mlp import MLP
    from ntkit.solvers.dense import eigenvalues
    from ntkit.solvers.density import spectral_density
    from ntkit.solvers.floor import Estimate
    from ntkit.solvers.linear import solve
    from ntkit.solvers.selection import select
    from ntkit.solvers.smallest import condition_number, min_eigenvalue
    from ntkit.solvers.spectrum import Spectrum, spectrum
    from ntkit.solvers.top import top_eigenpairs
    from ntkit.training.gauss_newton import GaussNewton
    from ntkit.training.prediction import predict
else:
    # Names load on first use, so that the command line can answer before torch has loaded.
    _HOMES = {
        "Estimate": "solvers.floor",
        "GaussNewton": "training.gauss_newton",
        "Inputs": "arrays",
        "Kernel": "kernel.operator",
        "MLP": "networks.mlp",
        "Spectrum": "solvers.spectrum",
        "backends": "backend.choice",
        "condition_number": "solvers.smallest",
        "eigenvalues": "solvers.dense",
        "expected_ntk": "networks.expected",
        "grid": "networks.coordinates",
        "infinite_width_ntk": "networks.infinite_width",
        "load": "kernel.operator",
        "memory_budget": "memory",
        "min_eigenvalue": "solvers.smallest",
        "ntk": "kernel.function",
        "predict": "training.prediction",
        "select": "solvers.selection",
        "solve": "solvers.linear",
        "spectral_density": "solvers.density",
        "spectrum": "solvers.spectrum",
        "stack": "kernel.stacking",
        "top_eigenpairs": "solvers.top",
    }

    def __getattr__(name: str) -> object:
        if name in ("compat", "studies"):
            return import_module(f"ntkit.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'ntkit' has no attribute {name!r}")
        globals()[name] = value = getattr(import_module(f"ntkit.{_HOMES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
