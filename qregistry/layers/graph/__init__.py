"""A packed layer as standard operators, for graphs that run where qregistry is not installed."""

from .matmul import multiply
from .symbols import Operator, Symbol
from .weights import effective_rows

__all__ = ["Operator", "Symbol", "effective_rows", "multiply"]
