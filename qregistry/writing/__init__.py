"""Writing checkpoints: from a live model, or from file to file."""

import pkgutil
from os import PathLike
from typing import Any

from .destination import SHARD_BYTES, Destination
from .from_model import is_a, write_model

__all__ = ["save"]


def save(
    model: Any,
    folder: str | PathLike,
    format: str | None = None,
    *,
    overwrite: bool = False,
    shard_bytes: int = SHARD_BYTES,
) -> None:
    """Write a torch Module or a Paddle Layer as a checkpoint, with its source's other files.

    Args:
        format: `compressed-tensors`, `modelopt`, `fp8`, `mxfp4`, `gptq`, `awq`, `fastdeploy`,
            `qregistry` or `float`. By default, the one that serving engines read.
        overwrite: Replace the checkpoint in a folder that is not empty.
        shard_bytes: The size at which the weights are split into several files.
    """
    to = Destination.at(folder, overwrite, shard_bytes)
    if is_a(model, "DiffusionPipeline"):
        pkgutil.resolve_name("qregistry_torch.diffusers.pipelines:save")(model, to, format)
    else:
        write_model(getattr(model, "_orig_mod", model), to, format)
