"""Runs plans over links, with the GIL released, and holds the reduction kernels."""
