"""The outcomes of first-use checks, kept on disk beside Triton's binaries."""

import hashlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from triton.runtime.cache import get_cache_manager

from qregistry.kernels.dispatch import Mismatch, is_rechecking

from .launch import Launcher

PASSED = "passed"


def check_once(binaries: Sequence[Launcher], check: Callable[[], None]) -> None:
    """Run `check`, unless some process has run it on these binaries, this GPU and this driver."""
    # A binary's identity covers its source, its constants, the target and the compiler.
    key = repr([binaries[0].gpu.name, *(binary.identity for binary in binaries)])
    store = get_cache_manager(hashlib.sha256(key.encode()).hexdigest())
    if not is_rechecking() and (path := store.get_file("verdict")):
        outcome = Path(path).read_text()
    else:
        try:
            check()
            outcome = PASSED
        except Mismatch as mismatch:
            outcome = str(mismatch)
        with suppress(OSError):  # a full disk only means checking again next time
            store.put(outcome, "verdict", binary=False)
    if outcome != PASSED:
        raise Mismatch(outcome)
