"""Triton and Gluon kernels for NVIDIA GPUs, in a variant for each size class."""
