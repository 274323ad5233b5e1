"""Processes that share one job. They meet through marks in the staging folder."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from qregistry.base.errors import QuantizationError, abbreviate
from qregistry.checkpoint.staging import Staging, acquire

from .destination import Destination

PATIENCE = 30  # seconds for a rank to start, and so clear the mark of an earlier failure
FIRST_NOTICE = 1  # seconds of waiting before a rank says so; later notices are further apart


def place_among_ranks() -> tuple[int, int]:
    """(rank, ranks), as torchrun and other launchers give them."""
    rank, ranks = os.environ.get("RANK", "0").strip(), os.environ.get("WORLD_SIZE", "1").strip()
    if not (rank.isdecimal() and ranks.isdecimal() and int(rank) < int(ranks)):
        raise QuantizationError(f"RANK={rank} is not one of WORLD_SIZE={ranks} processes")
    return int(rank), int(ranks)


class Job:
    """One rank's share of the work. The names of its files start with the job's `digest`."""

    def __init__(self, to: Destination, digest: str) -> None:
        self.to = to
        self.digest = digest
        self.staging = Staging(to.folder)
        self.started = time.time()

    @contextmanager
    def running(self) -> Iterator[None]:
        """Rank 0 owns the staging folder, and clears it of other jobs' files."""
        rank = self.to.rank
        scratch = self.staging.scratch
        with self._rank_lock() if rank else self.staging:
            scratch.mkdir(exist_ok=True)
            self._mark(rank, "failed").unlink(missing_ok=True)
            for path in scratch.iterdir() if rank == 0 else ():
                if not path.name.startswith(self.digest):
                    path.unlink(missing_ok=True)
            try:
                yield
            except BaseException:
                if self.to.ranks > 1:
                    self.staging.keep_scratch = True
                    with suppress(OSError):
                        self._mark(rank, "failed").touch()
                raise

    def gather(self, notify: Callable[[str], None]) -> None:
        """Rank 0 returns once every rank has finished, and the others once it has published.

        Rank 0 first clears the marks, and living ranks put theirs back.
        """
        rank = self.to.rank
        since = time.monotonic()
        notice = FIRST_NOTICE
        marks = {peer: self._mark(peer, "done") for peer in range(1, self.to.ranks)}
        for mark in marks.values() if rank == 0 else ():
            mark.unlink(missing_ok=True)
        while awaited := [0] if rank else [peer for peer in marks if not marks[peer].exists()]:
            self._check_peers()
            try:
                if rank and not marks[rank].exists():
                    marks[rank].touch()
            except FileNotFoundError:  # the scratch folder is removed after publishing
                return
            if time.monotonic() - since > notice:
                notice *= 4
                notify(
                    f"waiting for rank {abbreviate(map(str, awaited))} of "
                    f"WORLD_SIZE={self.to.ranks}; to work alone, unset RANK and WORLD_SIZE"
                )
            time.sleep(0.05)

    def _check_peers(self) -> None:
        with suppress(FileNotFoundError):
            for failed in self.staging.scratch.glob("*.failed"):
                if failed.stat().st_mtime > self.started or time.time() > self.started + PATIENCE:
                    raise QuantizationError("another rank failed; its message says why")

    @contextmanager
    def _rank_lock(self) -> Iterator[None]:
        self.staging.scratch.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self._mark(self.to.rank, "lock"))
        acquire(lock, self.to.folder)
        try:
            yield
        finally:
            lock.release()

    def _mark(self, rank: int, state: str) -> Path:
        return self.staging.scratch / f"{self.digest}-{rank}.{state}"
