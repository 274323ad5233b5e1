"""A part's process: `python -m qregistry.selftest.worker CHECKS RESULTS SECONDS`."""

import json
import os
import pickle
import resource
import signal
import sys
from dataclasses import asdict
from pathlib import Path


def work(checks: str, results: str, seconds: str) -> None:
    """Append a line of JSON for each check."""
    signal.alarm(int(seconds))  # ends a hang even if the command itself has been killed
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with open(results, "a") as out:
        for check in pickle.loads(Path(checks).read_bytes()):
            result = check.judge()
            print(json.dumps(asdict(result)), file=out, flush=True)
            if result.status == "failed":  # after a device fault, all else would fail too
                return


if __name__ == "__main__":
    work(*sys.argv[1:])
    os._exit(0)  # tearing down a framework takes a while, and on a broken device may never end
