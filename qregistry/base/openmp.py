"""The OpenMP runtime that a framework has loaded, whose threads our CPU kernels share."""

import ctypes
import os
from contextlib import suppress

_PAUSE_SOFT = 1
_stopped = True
workers_lost = False  # to a fork, so that a parallel loop would wait for them for ever


def _runtime() -> ctypes.CDLL | None:
    """torch makes its runtime's symbols global; Paddle uses the system's. None is loaded here."""
    for name in (None, "libgomp.so.1") if os.name == "posix" else ():
        with suppress(OSError):
            library = ctypes.CDLL(name, os.RTLD_NOLOAD)
            if hasattr(library, "omp_get_num_places"):
                return library
    return None


def places() -> set[int]:
    """The cores that OpenMP binds its threads to; none without `OMP_PROC_BIND` or its kin."""
    found: set[int] = set()
    if library := _runtime():
        for place in range(library.omp_get_num_places()):
            ids = (ctypes.c_int * library.omp_get_place_num_procs(place))()
            library.omp_get_place_proc_ids(place, ids)
            found.update(ids)
    return found


def stop_workers() -> bool:
    """End this thread's idle workers, if that can be done. Its next parallel loop starts others."""
    library = _runtime()
    if library is None:
        return True
    pause = getattr(library, "omp_pause_resource_all", None)  # since OpenMP 5
    return pause is not None and pause(_PAUSE_SOFT) == 0


def restart_workers(count: int) -> None:
    """Give this thread new workers, which inherit its present affinity."""
    library = _runtime()
    if library and stop_workers():
        library.GOMP_parallel(library.omp_get_thread_num, None, count, 0)  # a task with no effect


def _before_fork() -> None:
    global _stopped
    _stopped = stop_workers()


def _after_fork_in_child() -> None:
    global workers_lost
    workers_lost |= not _stopped


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_after_fork_in_child)
