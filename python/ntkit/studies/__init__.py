"""Experiments. Each returns plain results and writes nothing."""
