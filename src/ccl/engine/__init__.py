"""Makes each call, runs its program over links, and holds the reduction kernels."""
