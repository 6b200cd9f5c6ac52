"""Draws the figures of the command's results."""
