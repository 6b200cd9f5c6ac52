"""From factors to the kernel: dense, or as an operator."""
