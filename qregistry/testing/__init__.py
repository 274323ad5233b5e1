"""Conformance checks for a plugin's methods, formats and kernels, and for our own."""

from .kernels import check_kernel
from .methods import check_method

__all__ = ["check_kernel", "check_method"]
