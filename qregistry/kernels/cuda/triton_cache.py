"""The folder in which Triton keeps binaries, and the first-use check its verdicts."""

import os
from contextlib import suppress

import triton

from qregistry.base.cache_folder import fallback_cache_folder


def ensure_writable() -> None:
    """Triton cannot compile without writing, and a container's home may be read-only."""
    folder = triton.knobs.cache.dir
    with suppress(OSError):
        os.makedirs(folder, exist_ok=True)
    if not os.access(folder, os.W_OK | os.X_OK) and (private := fallback_cache_folder()):
        triton.knobs.cache.dir = str(private / "triton")
