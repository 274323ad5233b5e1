"""How floats become codes. One code serves numpy, torch and CuPy arrays."""

from .inputs import fake_quantize
from .weights import quantize_weight

__all__ = ["fake_quantize", "quantize_weight"]
