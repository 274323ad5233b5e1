"""Kernels that multiply by a packed weight."""
