"""How floats become codes. One code serves numpy, torch and CuPy arrays."""

from .inputs import fake_quantize
from .stacks import expert_batches, quantize_stack
from .weights import quantize_weight

__all__ = ["expert_batches", "fake_quantize", "quantize_stack", "quantize_weight"]
