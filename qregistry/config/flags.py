"""What a user asks for. It is read once, where it enters, and passed on as a `Flag`."""

from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import TypeAlias

from qregistry.base.documents import read_document

from .base import METHODS, QuantConfig
from .blocks import Block, read_block

_FILE_SUFFIXES = (".yaml", ".yml", ".json")


@dataclass(frozen=True)
class Flag:
    """A block, and the file or the config that it came from, if any."""

    block: Block
    file: Path | None = None
    config: QuantConfig | None = None


Spec: TypeAlias = str | PathLike | Block | QuantConfig | Flag | None


def read_flag(spec: Spec) -> Flag | None:
    """From a name, JSON text, a mapping, a preset or a file. None if it asks for nothing."""
    if isinstance(spec, Flag):
        return spec
    if isinstance(spec, QuantConfig):
        return Flag(spec.to_dict(), config=spec)
    file = None
    names_file = isinstance(spec, str) and spec.strip().lower().endswith(_FILE_SUFFIXES)
    if names_file or isinstance(spec, PathLike):
        file = Path(str(spec).strip()).expanduser()
    block = read_block(read_document(file) if file else spec, METHODS)
    return None if block is None else Flag(block, file)
