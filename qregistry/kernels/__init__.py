"""The kernels, and what a plugin needs to add one. Choosing imports no compiler or framework."""

from .dispatch import KernelFailure
from .matmul.choice import (
    KERNELS,
    candidates,
    check_activations,
    matmul_for,
    problem_for,
)
from .matmul.kernel import Kernel
from .matmul.reference import MatmulKernel, MatmulSpec

__all__ = [
    "KERNELS",
    "Kernel",
    "KernelFailure",
    "MatmulKernel",
    "MatmulSpec",
    "candidates",
    "check_activations",
    "matmul_for",
    "problem_for",
]
