"""The Gram of two Jacobians, the public calls that make one, and its files."""
