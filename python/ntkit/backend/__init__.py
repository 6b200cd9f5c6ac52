"""Does the arithmetic, behind one interface. It is singular as `ntkit.backends` is a function."""
