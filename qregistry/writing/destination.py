"""The folder to write: what may be replaced, where work is staged, and how ranks meet there."""

import os
import shutil
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path

from ..checkpoint.folder import SIDE_FILES, WEIGHT_FILES
from ..errors import QuantizationError

SHARD_BYTES = 10**9
PATIENCE = 30  # seconds for a rank to start, and so clear the mark of an earlier failure
_STAGED = ("*.part", "*.shard", "*.done", "*.failed", "ready")


def place_among_ranks() -> tuple[int, int]:
    """(rank, ranks), as torchrun and other launchers give them."""
    rank, ranks = os.environ.get("RANK", "0").strip(), os.environ.get("WORLD_SIZE", "1").strip()
    if not (rank.isdecimal() and ranks.isdecimal() and int(rank) < int(ranks)):
        raise QuantizationError(f"RANK={rank} is not one of WORLD_SIZE={ranks} processes")
    return int(rank), int(ranks)


@dataclass(frozen=True)
class Destination:
    """Made by `at`. Work is done in `staging`, and a checkpoint is assembled in `ready`.

    Attributes:
        overwrite: Replace the checkpoint in a folder that is not empty. Other files stay.
        rank, ranks: This process's place among those that share the job.
    """

    folder: Path
    overwrite: bool
    shard_bytes: int
    rank: int = 0
    ranks: int = 1
    started: float = field(default_factory=time.time)

    @classmethod
    def at(
        cls,
        folder: str | PathLike,
        overwrite: bool = False,
        shard_bytes: int = SHARD_BYTES,
        place: tuple[int, int] = (0, 1),
    ) -> "Destination":
        self = cls(Path(folder).expanduser().resolve(), overwrite, shard_bytes, *place)
        self.check()
        return self

    @property
    def staging(self) -> Path:
        return self.folder.parent / f"{self.folder.name}.partial"

    @property
    def ready(self) -> Path:
        return self.staging / "ready"

    def check(self) -> None:
        if self.folder.exists() and not self.folder.is_dir():
            raise QuantizationError(f"{self.folder} is a file; name a folder to write")
        if self.folder.exists() and any(self.folder.iterdir()) and not self.overwrite:
            raise QuantizationError(
                f"{self.folder} is not empty; name another folder, or replace the checkpoint there "
                "with --overwrite (overwrite=True)"
            )
        if self.staging.is_file() or not all(
            any(map(path.match, _STAGED)) for path in self.staging.glob("*")
        ):
            raise QuantizationError(f"{self.staging} is in the way; rename it")

    def begin(self, job: str) -> None:
        """Make the staging folder, and clear it of all but this job's files."""
        self.staging.mkdir(parents=True, exist_ok=True)
        self._mark(job, self.rank, "failed").unlink(missing_ok=True)
        for path in self.staging.iterdir():
            if path.is_file() and not path.name.startswith(job):
                path.unlink(missing_ok=True)

    def give_up(self, job: str, keep: bool) -> None:
        if self.ranks > 1:
            with suppress(OSError):
                self._mark(job, self.rank, "failed").touch()
        else:
            shutil.rmtree(self.ready if keep else self.staging, ignore_errors=True)

    def gather(self, job: str) -> None:
        """Rank 0 returns once every rank has finished, and the others once it has published.

        Rank 0 first clears the marks, and living ranks put theirs back.
        """
        marks = [self._mark(job, rank, "done") for rank in range(1, self.ranks)]
        for mark in marks if self.rank == 0 else ():
            mark.unlink(missing_ok=True)
        while self.rank or not all(mark.exists() for mark in marks):
            with suppress(FileNotFoundError):
                for failed in self.staging.glob("*.failed"):
                    if (
                        failed.stat().st_mtime > self.started
                        or time.time() > self.started + PATIENCE
                    ):
                        raise QuantizationError("another rank failed; its message says why")
            try:
                if self.rank and not marks[self.rank - 1].exists():
                    marks[self.rank - 1].touch()
            except FileNotFoundError:  # the staging folder is removed last of all
                return
            time.sleep(0.05)

    def publish(self) -> None:
        """Turn `ready` into the folder."""
        if self.folder.exists():
            self._move_in()
        else:
            self.ready.rename(self.folder)
        # In one step, since waiting ranks would put their marks back.
        shutil.rmtree(self.staging.rename(self.staging.with_suffix(f".{uuid.uuid4().hex}")))

    def _mark(self, job: str, rank: int, state: str) -> Path:
        return self.staging / f"{job}-{rank}.{state}"

    def _move_in(self) -> None:
        """config.json goes first and comes last, so the folder is never a mix that would load."""
        weights = [name.replace(".", glob) for name in WEIGHT_FILES for glob in (".", "-*-of-*.")]
        indexes = [f"{name}.index.json" for name in WEIGHT_FILES]
        for pattern in ("config.json", *SIDE_FILES, *indexes, *weights):
            for path in self.folder.glob(pattern):
                path.unlink()
        files = [path for path in self.ready.rglob("*") if path.is_file()]
        for path in sorted(files, key=lambda path: path.name == "config.json"):
            new = self.folder / path.relative_to(self.ready)
            new.parent.mkdir(parents=True, exist_ok=True)
            new.unlink(missing_ok=True)  # it may be a link into a cache
            shutil.move(path, new)
