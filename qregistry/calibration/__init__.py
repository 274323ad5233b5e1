"""Quantizing with data: static scales, channel scaling and error-compensating rounding."""

from .options import Calibration
from .run import calibrate

__all__ = ["Calibration", "calibrate"]
