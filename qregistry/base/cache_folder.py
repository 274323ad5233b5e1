"""Where compiled kernels are kept when the install and the home folder are read-only."""

import getpass
import os
import stat
import tempfile
from functools import cache
from pathlib import Path


@cache
def fallback_cache_folder() -> Path | None:
    """This user's own folder among the temporary files, or None if there can be none."""
    user = os.getuid() if hasattr(os, "getuid") else getpass.getuser()
    try:
        folder = Path(tempfile.gettempdir()) / f"qregistry-{user}"
        folder.mkdir(mode=0o700, exist_ok=True)
        status = folder.lstat()
    except OSError:
        return None
    # Code is loaded from it, so nobody else may have been able to write there.
    private = status.st_uid == user and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return folder if stat.S_ISDIR(status.st_mode) and (private or os.name == "nt") else None
