"""Gives factors that stay attached to autograd, for the gradient of a kernel."""
