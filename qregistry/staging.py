"""Folders that appear whole or not at all."""

import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path

from .errors import QuantizationError


def check_free(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise QuantizationError(f"{folder} exists already; remove it, or name another folder")


@contextmanager
def staged(folder: str | PathLike) -> Iterator[Path]:
    """A folder to fill, which then takes the place of one that is absent or empty."""
    folder = Path(folder).expanduser().resolve()
    check_free(folder)
    stage = folder.with_name(f"{folder.name}.{uuid.uuid4().hex[:8]}.partial")
    stage.mkdir(parents=True)
    try:
        yield stage
        stage.rename(folder)
    finally:
        shutil.rmtree(stage, ignore_errors=True)
