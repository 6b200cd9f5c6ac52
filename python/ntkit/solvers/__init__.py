"""Finds eigenvalues and solves linear systems, on an `Operator`. Each file has one solver."""
