"""Writing a folder so that, wherever the writer stops, it holds the old files or the new ones.

A new folder is filled elsewhere and renamed. An existing one may be a mount point or a working
directory, and hold other files, so it is never swapped whole. Its new files are staged inside it,
and a journal lists the renames: all old files out, then all new files in. The last rename commits.
Short of it, `recover` undoes the others.
"""

import errno
import json
import os
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from os import PathLike
from pathlib import Path
from typing import Self

from filelock import FileLock, Timeout

from qregistry.base.documents import read_document
from qregistry.base.errors import QuantizationError

STAGING = ".qregistry-staging"  # all that lies under this name is ours, and nothing else is
RECOVERY_PATIENCE = 60  # seconds for a living writer to finish its renames


class Staging:
    """The work on one folder. Entering locks it against other writers, and leaving cleans up.

    Attributes:
        new: The files to publish.
        scratch: Intermediate files, which outlive a failure if `keep_scratch` is set.
    """

    def __init__(self, folder: Path, inside: bool = False) -> None:
        self.folder = folder
        self.beside = folder.parent / f"{folder.name}.partial"
        inside = inside or (folder.exists() and not (self.beside / STAGING).exists())
        self.root = (folder if inside else self.beside) / STAGING
        self.new = self.root / "new"
        self.scratch = self.root / "scratch"
        self.keep_scratch = False
        self._old = self.root / "old"
        self._journal = self.root / "journal.json"
        self._lock = FileLock(self.root / "lock")

    def __enter__(self) -> Self:
        self.check()
        self.root.mkdir(parents=True, exist_ok=True)
        acquire(self._lock, self.folder)
        try:
            self._roll_back()
            for leftover in filter(Path.exists, (self._old, self.new)):
                shutil.rmtree(leftover)
            self.new.mkdir()
        except BaseException:
            self._lock.release()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(OSError):  # what stays behind is cleared by the next writer
            try:
                self._roll_back()
                self._clear()
            finally:
                self._lock.release()
            self.root.rmdir()
            if self.root.parent == self.beside:
                self.beside.rmdir()

    def check(self) -> None:
        if self.folder.exists() and not self.folder.is_dir():
            raise QuantizationError(f"{self.folder} is a file; name a folder to write")
        if self.root.parent == self.beside and not is_empty(self.beside):
            raise QuantizationError(f"{self.beside} is in the way; rename it")

    def publish(self, stale: Iterable[str] = (), order: Callable[[str], tuple] = tuple) -> None:
        """Put the files of `new` in the folder, and take the `stale` ones out.

        Files arrive sorted by `order` and leave in reverse. If those that readers start from sort
        last, other programs find a whole model or none, even before `recover` has run.
        """
        if self.folder.exists() and self.root.parent == self.beside:  # it was made meanwhile
            with Staging(self.folder, inside=True) as inner:
                for path in list(self.new.iterdir()):
                    shutil.move(path, inner.new)
                inner.publish(stale, order)
            return
        for path in (*self.new.rglob("*"), self.new):
            _sync(path)
        if self.folder.exists():
            leaving = sorted(stale, key=order, reverse=True)
            self._replace(leaving, sorted(files_in(self.new), key=order))
        else:
            self.new.rename(self.folder)
            _sync(self.folder.parent)

    def _replace(self, leaving: list[str], arriving: list[str]) -> None:
        self._check_names([*leaving, *arriving])
        for name in arriving:
            if name not in leaving and os.path.lexists(self.folder / name):
                raise in_the_way(self.folder / name)
        part = self._journal.with_suffix(".part")
        part.write_text(json.dumps({"leaving": leaving, "arriving": arriving}))
        _sync(part)
        part.rename(self._journal)
        _sync(self.root)
        _sync(self.folder)
        _move(leaving, self.folder, self._old)
        _move(arriving[:-1], self.new, self.folder)
        _move(arriving[-1:], self.new, self.folder)

    def _roll_back(self) -> None:
        """Undo what the journal lists, unless it was committed. This too may stop and run again."""
        if not self._journal.exists():
            return
        journal = read_document(self._journal)
        leaving, arriving = journal.get("leaving"), journal.get("arriving")
        if not (isinstance(leaving, list) and isinstance(arriving, list) and arriving):
            raise QuantizationError(f"{self._journal} is damaged; {self._by_hand}")
        self._check_names([*leaving, *arriving])
        if (self.new / arriving[-1]).exists():
            arrived = [name for name in arriving if not (self.new / name).exists()]
            left = [name for name in leaving if os.path.lexists(self._old / name)]
            vacant = {*left, *(name for name in arriving if name not in leaving)} - {*arrived}
            if any(os.path.lexists(self.folder / name) for name in vacant):
                raise QuantizationError(
                    f"{self.folder} was written to after a save was cut short; {self._by_hand}"
                )
            _move(arrived[::-1], self.folder, self.new)
            _move(left[::-1], self._old, self.folder)
        for emptied in sorted(_folders([*leaving, *arriving]) - {Path()}, reverse=True):
            with suppress(OSError):
                (self.folder / emptied).rmdir()
        self._journal.unlink()
        _sync(self.root)

    def _clear(self) -> None:
        if self.scratch.exists() and not self.keep_scratch:
            self._old.mkdir(exist_ok=True)
            # In one step, since other processes may still be adding files to it.
            self.scratch.rename(self._old / STAGING)
        for done in (self._old, self.new):
            shutil.rmtree(done, ignore_errors=True)
        self._journal.with_suffix(".part").unlink(missing_ok=True)
        Path(self._lock.lock_file).unlink(missing_ok=True)

    def _check_names(self, names: list[str]) -> None:
        """Nothing is moved through a link or `..`, which would change some other folder."""
        for name in names:
            if not isinstance(name, str) or Path(name).anchor or ".." in Path(name).parts:
                raise QuantizationError(f"{self._journal} is damaged; {self._by_hand}")
        for base in (self.folder, self._old, self.new):
            for path in (base / parent for parent in _folders(names)):
                if path.resolve() != path or path.is_file():
                    raise in_the_way(path)

    @property
    def _by_hand(self) -> str:
        return f"take any earlier files that you need from {self._old}, and remove {self.root}"


def recover(folder: Path) -> None:
    """Undo a replacement that was cut short in a folder, or in the pipeline that it is part of."""
    deadline = time.monotonic() + RECOVERY_PATIENCE
    for place in (folder.parent, folder):
        staging = Staging(place, inside=True)
        while os.path.exists(staging._journal):
            try:
                with staging._lock.acquire(timeout=0.1):
                    staging._roll_back()
            except Timeout:
                if time.monotonic() > deadline:
                    raise _busy(place) from None
            except OSError as error:
                raise QuantizationError(
                    f"a save to {place} was cut short, and cannot be undone ({error}); "
                    "open it once with the right to write there"
                ) from error


def acquire(lock: FileLock, folder: Path) -> None:
    """The system releases the lock when its process ends, so a killed writer blocks nobody."""
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise _busy(folder) from None


def is_empty(folder: Path) -> bool:
    """Whether it is absent, or holds nothing but unfinished work."""
    if not folder.is_dir():
        return not folder.exists()
    return all(path.name == STAGING for path in folder.iterdir())


def files_in(folder: Path) -> list[str]:
    return [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]


def in_the_way(path: Path) -> QuantizationError:
    return QuantizationError(
        f"{path} is in the way, and is no part of a checkpoint; move it, or name another folder"
    )


def check_free(folder: str | PathLike) -> Path:
    folder = Path(folder).expanduser().resolve()
    recover(folder)
    if not is_empty(folder):
        raise QuantizationError(f"{folder} exists already; remove it, or name another folder")
    return folder


@contextmanager
def staged(folder: str | PathLike) -> Iterator[Path]:
    """A folder to fill, which then takes the place of one that is absent or empty."""
    with Staging(check_free(folder)) as staging:
        yield staging.new
        check_free(staging.folder)
        staging.publish()


def _busy(folder: Path) -> QuantizationError:
    return QuantizationError(
        f"another process is writing {folder}; wait for it to end, or name another folder"
    )


def _folders(names: Iterable[str]) -> set[Path]:
    return {parent for name in names for parent in Path(name).parents}


def _move(names: list[str], source: Path, destination: Path) -> None:
    """Returns once the renames would survive a power cut, so that later ones cannot pass them."""
    for name in names:
        (destination / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).rename(destination / name)
    for parent in _folders(names):
        _sync(destination / parent)
        _sync(source / parent)


def _sync(path: Path) -> None:
    is_folder = path.is_dir()
    if is_folder and os.name == "nt":
        return
    descriptor = os.open(path, os.O_RDONLY if is_folder else os.O_RDWR)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some file systems have no fsync
            raise
    finally:
        os.close(descriptor)
