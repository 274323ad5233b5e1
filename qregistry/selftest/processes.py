"""Running checks in processes of their own, so that a hang or a crash is only a result."""

import json
import math
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import groupby
from pathlib import Path

from .checks import Check, Result

POLL_SECONDS = 0.05
EXIT_SECONDS = 1.0  # a process that is stuck in the driver outlives even SIGKILL


def run_checks(
    checks: Sequence[Check], jobs: int, seconds: float, check_seconds: float
) -> Iterator[Result]:
    """A result for each check, as they come in.

    Each part has a process, and `jobs` of them run at once. When a check fails, crashes or hangs,
    the rest of its part goes on in a new process.

    Args:
        seconds: The time for all of them. What has not passed by then has failed.
        check_seconds: The time for any one.
    """
    deadline = time.monotonic() + seconds
    waiting = deque(deque(part) for _, part in groupby(checks, lambda check: check.part))
    running: list[_Process] = []
    try:
        while (waiting or running) and (left := deadline - time.monotonic()) > 0:
            while waiting and len(running) < jobs:
                running.append(_Process(waiting.popleft(), left))
            time.sleep(POLL_SECONDS)
            for process in list(running):
                yield from process.poll(min(check_seconds, deadline - process.since))
                if process.ended:
                    running.remove(process)
                    if process.checks:
                        waiting.append(process.checks)  # last, lest one part use up the time
    finally:
        for process in running:
            process.end()
    for part in (*(process.checks for process in running), *waiting):
        yield from (check.failed("the time ran out before it could run") for check in part)


class _Process:
    """`checks` are those without a result yet. The first of them has run since `since`."""

    def __init__(self, checks: deque[Check], seconds: float) -> None:
        self.checks = checks
        self.since = time.monotonic()
        self.ended = False
        self._folder = tempfile.TemporaryDirectory(prefix="qregistry-", ignore_cleanup_errors=True)
        job, self._results, self._log = (
            Path(self._folder.name, name) for name in ("checks", "results", "log")
        )
        self._taken = 0
        job.write_bytes(pickle.dumps(list(checks)))
        self._results.touch()
        worker = [sys.executable, "-P", "-m", f"{__package__}.worker", job, self._results]
        with self._log.open("wb") as log:
            self._child = subprocess.Popen(
                [*map(str, worker), str(math.ceil(seconds) + 5)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=_environment(),
                start_new_session=True,  # so that its compilers can be ended with it
            )

    def poll(self, limit: float) -> list[Result]:
        """The new results. The process is ended if its present check has taken `limit` seconds."""
        status = self._child.poll()  # first, so that its last results are not missed
        lines = self._results.read_text().split("\n")[self._taken : -1]
        results = [Result(**json.loads(line)) for line in lines]
        self._taken += len(results)
        for _ in results:
            self.checks.popleft()
            self.since = time.monotonic()
        if not self.checks or any(result.status == "failed" for result in results):
            self.end()
        elif status is not None:
            results.append(self.checks.popleft().failed(self._last_words(status)))
            self.end()
        elif not results and time.monotonic() - self.since >= limit:
            results.append(self.checks.popleft().failed(f"it did not finish in {limit:.0f} s"))
            self.end()
        return results

    def end(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._child.pid, signal.SIGKILL)
        with suppress(subprocess.TimeoutExpired):
            self._child.wait(EXIT_SECONDS)
        self._folder.cleanup()
        self.ended = True

    def _last_words(self, status: int) -> str:
        how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        last = self._log.read_text(errors="replace").strip().rpartition("\n")[2][:300]
        return f"its process died ({how}): {last}" if last else f"its process died ({how})"


def _environment() -> dict[str, str]:
    """A process imports what this one does, and asks nothing of the Hub."""
    paths = filter(None, (os.environ.get("PYTHONPATH"), *sys.path))
    return os.environ | {"PYTHONPATH": os.pathsep.join(paths), "HF_HUB_OFFLINE": "1"}
