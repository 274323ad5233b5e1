"""How each producer spells a quantized weight on disk. One description both reads and writes.

These names are all that a plugin needs; docs/plugins.md explains them.
"""

from . import codecs
from .base import Headers, StoredTensor, WeightFormat, matrix
from .checkpoint_format import FORMATS, CheckpointFormat, Inventory, get_format, require_fit

__all__ = [
    "FORMATS",
    "CheckpointFormat",
    "Headers",
    "Inventory",
    "StoredTensor",
    "WeightFormat",
    "codecs",
    "get_format",
    "matrix",
    "require_fit",
]
