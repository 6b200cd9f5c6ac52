"""Factors of any module or callable, read from its autograd graph."""
