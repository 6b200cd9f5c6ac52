"""Offers other libraries' NTK calls, with their names, shapes and scaling. See docs/peers.md."""

from ntkit.compat import asdl, neural_tangents, torch_func, torchntk

__all__ = ["asdl", "neural_tangents", "torch_func", "torchntk"]
