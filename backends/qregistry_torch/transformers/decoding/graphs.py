"""What becomes of a fused step whose CUDA graph cannot be captured."""

from dataclasses import dataclass

import torch

from qregistry.base.errors import warn
from qregistry.kernels.dispatch import is_out_of_memory


@dataclass
class GraphCapture:
    """Shared by a model's steps, so that a capture which cannot succeed is tried only once."""

    may_fall_back: bool = False
    possible: bool = True

    def report(self, error: Exception, device: torch.device) -> None:
        """For a step that runs, but whose capture raised this error."""
        self.possible = is_out_of_memory(error)
        warn(
            f"capturing the decoding step as a CUDA graph failed on {device}: {error!r:.300}; "
            "falling back to launching its kernels one by one, which is slower"
        )
