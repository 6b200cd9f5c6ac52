"""Figures of the studies' results."""
