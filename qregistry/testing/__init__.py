"""Conformance checks for a plugin's methods, formats and kernels, and for our own."""

from .formats import check_format
from .kernels import check_kernel
from .methods import check_method

__all__ = ["check_format", "check_kernel", "check_method"]
