"""From a checkpoint to layers: the plan for each weight, and putting it into a model."""

from .loader import Loader
from .plan import Plan

__all__ = ["Loader", "Plan"]
