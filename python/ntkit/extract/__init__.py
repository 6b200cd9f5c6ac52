"""Evaluates a model, which is only read, and extracts its factored Jacobian."""
