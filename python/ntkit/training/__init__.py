"""Uses the kernel to say what training does."""
