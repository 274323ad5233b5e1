"""The folder to write: whether it may be written, and how."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

from qregistry.base.errors import QuantizationError
from qregistry.checkpoint.staging import Staging, is_empty, recover
from qregistry.checkpoint.weights import variants_in

from . import replacement

SHARD_BYTES = 10**9


def parse_size(size: int | str) -> int:
    """Bytes, from a number or from text such as 500MB or 2GiB."""
    match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?([kmgt]?)(ib|b?)", str(size).strip().lower())
    if match:
        number, prefix, unit = match.groups()
        base = 1024 if unit == "ib" else 1000
        if count := int(float(number) * base ** ["", "k", "m", "g", "t"].index(prefix)):
            return count
    raise QuantizationError(f"a size such as 500MB or 5GB is expected, not {size!r:.40}")


@dataclass(frozen=True)
class Destination:
    """Made by `at`.

    Attributes:
        overwrite: Replace the checkpoint in a folder that is not empty. Other files stay.
        rank, ranks: This process's place among those that share the job.
        keep_unrecorded: Tokenizers and the like stay, unless an earlier save brought them.
        variant: Goes into the weights' file names, as in `model.int8.safetensors`.
    """

    folder: Path
    overwrite: bool
    shard_bytes: int
    rank: int = 0
    ranks: int = 1
    keep_unrecorded: bool = False
    variant: str | None = None

    @classmethod
    def at(
        cls,
        folder: str | PathLike,
        overwrite: bool = False,
        shard_size: int | str = SHARD_BYTES,
        place: tuple[int, int] = (0, 1),
        keep_unrecorded: bool = False,
        variant: str | None = None,
    ) -> "Destination":
        if not isinstance(folder, str | PathLike) or folder == "":
            raise QuantizationError(f"name a folder to write, not {folder!r:.60}")
        if variant and not (isinstance(variant, str) and re.fullmatch(r"[\w.-]{1,100}", variant)):
            raise QuantizationError(f"a variant is a word such as int8, not {variant!r:.60}")
        folder = Path(folder).expanduser().resolve()
        size = parse_size(shard_size)
        self = cls(folder, overwrite, size, *place, keep_unrecorded, variant or None)
        with self.reporting():
            self.check()
        return self

    def check(self) -> None:
        recover(self.folder)
        Staging(self.folder).check()
        if not (self.overwrite or is_empty(self.folder)):
            raise QuantizationError(
                f"{self.folder} is not empty; name another folder, or replace the checkpoint there "
                "with --overwrite (overwrite=True)"
            )
        replacement.check_replaceable(self.folder, self.keep_unrecorded)

    def protect(self, source: Path) -> None:
        """Refuse to replace the source's files, be they in this folder or links that lead here."""
        with self.reporting():
            leaving = replacement.model_files(self.folder, self.variant)
            replaced = {_place(self.folder / name) for name in leaving}
            variants = {None, *variants_in(source)}
            names = {name for each in variants for name in replacement.model_files(source, each)}
            hops = (hop for name in names for hop in _hops(source / name))
            if source == self.folder or any(_place(hop) in replaced for hop in hops):
                raise QuantizationError(
                    f"{source} is the source, which is never changed, and its files lie in "
                    f"{self.folder}; name another folder"
                )

    def publish(self, staging: Staging, companions: Mapping[str, Path]) -> list[str]:
        self.check()  # hours may have passed
        return replacement.publish(staging, companions, self.keep_unrecorded, self.variant)

    @contextmanager
    def reporting(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            notes = "".join(f"; {note}" for note in getattr(error, "__notes__", ()))
            raise QuantizationError(f"{self.folder} was not written: {error}{notes}") from error


def _hops(path: Path) -> Iterator[Path]:
    """A path, and each that its chain of links goes through."""
    while path.exists():
        yield path
        if not path.is_symlink():
            return
        path = path.parent / os.readlink(path)


def _place(path: Path) -> tuple[int, int, str]:
    """A folder's entry, the same by whatever link or mount the folder is reached."""
    folder = path.parent.stat()
    return folder.st_dev, folder.st_ino, path.name
