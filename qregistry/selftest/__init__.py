"""Checking every kernel on the user's device, and timing a few."""

from .checks import Result
from .plan import PARTS, Report, run
from .setup import Setup

__all__ = ["PARTS", "Report", "Result", "Setup", "run"]
