"""Offers other libraries' NTK calls, with their names, shapes and scaling.

- `torch_func` has the two functions of PyTorch's NTK tutorial.
- `neural_tangents` has that library's empirical kernels and predictions, for torch functions.
- `asdl` and `torchntk` have the NTK functions of ASDL and torchNTK.
"""

from ntkit.compat import asdl, neural_tangents, torch_func, torchntk

__all__ = ["asdl", "neural_tangents", "torch_func", "torchntk"]
