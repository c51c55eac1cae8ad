"""Simulated NPU devices."""
