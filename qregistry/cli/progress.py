"""Showing how far a long job is: a bar on a terminal, and a line now and then in a log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from .output import note, plain

Report = Callable[[str, int, int], None]  # a stage's name, the work done, and the work in all

LOG_SECONDS = 10


@contextmanager
def progress(shared: bool = False) -> Iterator[Report]:
    """`shared` says that other processes write to the same terminal."""
    if shared or not sys.stderr.isatty():
        yield _logger()
        return
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress, TaskID

    tasks: dict[str, TaskID] = {}
    with Progress(console=Console(stderr=True), transient=True) as bars:

        def report(stage: str, done: int, total: int) -> None:
            if stage not in tasks:
                tasks[stage] = bars.add_task(escape(plain(stage)))
            bars.update(tasks[stage], completed=done, total=total)

        yield report


def _logger() -> Report:
    last = time.monotonic()

    def report(stage: str, done: int, total: int) -> None:
        nonlocal last
        if done == total or time.monotonic() - last > LOG_SECONDS:
            last = time.monotonic()
            note(f"{stage}: {done / max(total, 1):.0%}")

    return report
