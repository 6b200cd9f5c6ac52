"""A Jacobian in factored form, and the terms of its Gram. This package knows no model."""
