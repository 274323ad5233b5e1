"""How many CPU threads to use, and on which cores."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from . import openmp


def paddle_set_omp() -> bool:
    """Whether `OMP_NUM_THREADS=1` is the value that importing Paddle sets, and not the user's."""
    return "paddle" in sys.modules and os.environ.get("OMP_NUM_THREADS") == "1" and not _users_own()


@cache
def _users_own() -> bool:
    at_start = Path("/proc/self/environ")
    started = at_start.exists() and b"OMP_NUM_THREADS=1" in at_start.read_bytes().split(b"\0")
    return _SET_BEFORE_PADDLE or started


def thread_count() -> int:
    """The user's `OMP_NUM_THREADS`, or else every core that this process may run on."""
    wanted = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if wanted.isdecimal() and int(wanted) and not paddle_set_omp():
        return int(wanted)
    return len(cores())


def cores() -> set[int]:
    """The cores that this process may run on, which a pinned thread's own affinity hides."""
    if not hasattr(os, "sched_getaffinity"):
        return set(range(os.cpu_count() or 1))
    own = os.sched_getaffinity(0)
    if len(own) > 1 and not _OPENMP_BINDS:
        return own
    return _cores_around(frozenset(own), os.getpid())


@cache
def _cores_around(own: frozenset[int], process: int) -> set[int]:
    if places := openmp.places():
        return places
    found = set(own)
    if process == _IMPORTER:  # a forked worker that pins itself wants no more than its own core
        found |= _CORES_AT_IMPORT
    for thread in Path(f"/proc/{process}/task").glob("*"):
        with suppress(ProcessLookupError):
            found |= os.sched_getaffinity(int(thread.name))
    return found


def unpin(thread: int = 0) -> None:
    """Let a thread, by default this one, use all the cores. It inherits its maker's pinning."""
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(thread, cores())


@contextmanager
def unpinned(thread: int = 0) -> Iterator[bool]:
    """`unpin` for a while, so that the threads started meanwhile do not share one core.

    Gives whether the thread was pinned.
    """
    if not hasattr(os, "sched_getaffinity") or (before := os.sched_getaffinity(thread)) >= cores():
        yield False
        return
    unpin(thread)
    try:
        yield True
    finally:
        os.sched_setaffinity(thread, before)


_SET_BEFORE_PADDLE = "OMP_NUM_THREADS" in os.environ and "paddle" not in sys.modules
_OPENMP_BINDS = bool(os.environ.keys() & {"OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY"})
_IMPORTER = os.getpid()
_CORES_AT_IMPORT = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set()
