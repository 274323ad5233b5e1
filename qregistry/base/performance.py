"""Telling the user of a faster path that their model cannot take."""

import warnings
from functools import cache


class PerformanceWarning(UserWarning):
    """Nothing has failed and nothing asked for is missing, so it is no `QuantizationWarning`."""


@cache
def warn_once(message: str) -> None:
    """Python's own memory of warnings is lost whenever a library changes the filters."""
    warnings.warn(message, PerformanceWarning, stacklevel=2)
