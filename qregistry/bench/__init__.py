"""Timing quantized layers beside the float layer and other libraries' kernels."""

from .layers import Case, cases_for, measure
from .timing import Contestant, Stage, open_stage, race

__all__ = ["Case", "Contestant", "Stage", "cases_for", "measure", "open_stage", "race"]
