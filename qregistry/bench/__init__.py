"""Timing quantized layers beside the float layer and other libraries' kernels."""

from .layers import Case, cases_for, measure
from .testbed import Testbed
from .timing import time_calls

__all__ = ["Case", "Testbed", "cases_for", "measure", "time_calls"]
