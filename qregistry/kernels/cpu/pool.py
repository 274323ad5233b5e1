"""numba's thread pool, kept usable in forked children and from pinned threads."""

import ctypes
import os
import threading
from contextlib import AbstractContextManager, nullcontext
from functools import cache

import numba
from numba.np.ufunc import parallel

from qregistry.base import openmp
from qregistry.base.threads import cores, unpinned

_local = threading.local()


@cache
def pool_guard() -> AbstractContextManager:
    """Starts the pool. numba's own, its choice without OpenMP or TBB, takes one call at a time."""
    # Starting the pool resets the calling thread's OpenMP thread count, which torch shares.
    starter = threading.Thread(target=_start)
    with unpinned(), unpinned(os.getpid()):  # TBB asks the main thread for the process's cores
        starter.start()
        starter.join()
    if numba.threading_layer() != "workqueue":
        return nullcontext()
    lock = threading.Lock()
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(
            before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
        )
    return lock


def _start() -> None:
    # numba took its limit from the affinity of the thread that imported it, and has no setter.
    if "NUMBA_NUM_THREADS" not in os.environ and not parallel._is_initialized:
        parallel.NUM_THREADS = max(parallel.NUM_THREADS, len(cores()))
        numba.config.NUMBA_NUM_THREADS = parallel.NUM_THREADS
    numba.get_num_threads()


def use_threads(wanted: int) -> int:
    """Size the pool for this thread's next calls, within `NUMBA_NUM_THREADS`."""
    if getattr(_local, "wanted", None) != wanted:
        _local.wanted = wanted
        _local.threads = min(wanted, 1 if openmp.workers_lost else parallel.NUM_THREADS)
        parallel._set_num_threads(_local.threads)
        if _local.threads > 1 and numba.threading_layer() == "omp":
            with unpinned() as was_pinned:
                if was_pinned and not openmp.places():  # else OpenMP places them itself
                    openmp.restart_workers(_local.threads)
    return _local.threads


def _before_fork() -> None:
    _local.wanted = None  # OpenMP's workers end here, and both processes start new ones


def _after_fork_in_child() -> None:
    if parallel._is_initialized and numba.threading_layer() == "omp":
        from numba.np.ufunc import omppool  # it can be imported only where OpenMP is installed

        # numba kills the children of the process that last launched the pool.
        ctypes.CFUNCTYPE(None, ctypes.c_int)(omppool.launch_threads)(parallel.NUM_THREADS)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_after_fork_in_child)
