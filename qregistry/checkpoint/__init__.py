"""A model's files: its config, and where each tensor lies. Nothing here runs a checkpoint's code."""

from .folder import Checkpoint
from .headers import Header

__all__ = ["Checkpoint", "Header"]
