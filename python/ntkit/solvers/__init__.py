"""Eigenvalues and linear systems, with one solver in each file. They see only an `Operator`."""
