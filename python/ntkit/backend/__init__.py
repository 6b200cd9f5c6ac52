"""The arithmetic, behind one interface. Singular, because `ntkit.backends` is a function."""
