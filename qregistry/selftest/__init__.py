"""Checking every kernel on the user's device, and timing a few."""

from .plan import PARTS, Report, run
from .setup import Setup
from .verdicts import Verdict

__all__ = ["PARTS", "Report", "Setup", "Verdict", "run"]
