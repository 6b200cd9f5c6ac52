"""Builds coordinate networks and the grids that they are evaluated on."""
