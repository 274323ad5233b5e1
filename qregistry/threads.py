"""How many CPU threads to use."""

import os
import sys
from functools import cache
from pathlib import Path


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
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


_SET_BEFORE_PADDLE = "OMP_NUM_THREADS" in os.environ and "paddle" not in sys.modules
