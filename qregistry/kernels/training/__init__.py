"""Kernels that quantize the operands of a training step."""
