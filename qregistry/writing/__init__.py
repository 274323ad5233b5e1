"""Writing checkpoints: from a live model, or from file to file."""

from os import PathLike

from qregistry.base.arrays import Module
from qregistry.loading.library import pipeline_library, saver_of

from .destination import SHARD_BYTES, Destination
from .from_model import write_model

__all__ = ["save"]


def save(
    model: Module,
    folder: str | PathLike,
    format: str | None = None,
    *,
    overwrite: bool = False,
    shard_bytes: int = SHARD_BYTES,
) -> None:
    """Write a torch Module or a Paddle Layer as a checkpoint, with its source's other files.

    Args:
        format: A format's name, or `float`. By default, the one that serving engines read.
        overwrite: Replace the checkpoint in a folder that is not empty.
        shard_bytes: The size at which the weights are split into several files.
    """
    if library := pipeline_library(model):
        library.save_pipeline(model, folder, format, overwrite, shard_bytes)
    elif saver := saver_of(model):
        saver(folder, format, overwrite, shard_bytes)
    else:
        to = Destination.at(folder, overwrite, shard_bytes)
        write_model(getattr(model, "_orig_mod", model), to, format)
