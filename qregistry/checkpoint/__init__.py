"""A model's files: its config, and where each tensor lies. No code of theirs is run."""

from .folder import Checkpoint
from .headers import Header

__all__ = ["Checkpoint", "Header"]
