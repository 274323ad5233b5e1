"""What `quantize` and `convert` share: their options, progress and report."""

import sys
import time
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from .output import note, print_json, say, size
from .progress import progress

if TYPE_CHECKING:
    from qregistry.writing.destination import Destination
    from qregistry.writing.draft import Draft

FORMATS = "compressed-tensors, modelopt, fp8, mxfp4, gptq, awq, fastdeploy, qregistry or float."

Output = Annotated[Path, typer.Option("--output", "-o", help="The folder to write.")]
Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Replace the checkpoint in that folder.")
]
ShardSize = Annotated[str, typer.Option(metavar="SIZE", help="The size of each file of weights.")]


class Progress:
    """One line on a terminal; elsewhere, a line every ten seconds and at each end."""

    def __init__(self, shared: bool = False) -> None:
        self.live, self.shown = sys.stderr.isatty() and not shared, time.monotonic()

    def show(self, line: str, finished: bool) -> None:
        if finished or time.monotonic() - self.shown > (0.2 if self.live else 10):
            self.shown = time.monotonic()
            if self.live:
                print(f"\r{line:<40}", end="\n" * finished, file=sys.stderr, flush=True)
            else:
                note(line)

    def stage(self, name: str, done: int, total: int) -> None:
        self.show(f"{name}: {done} of {total}", done == total)


def write_and_report(draft: "Draft", to: "Destination", json: bool) -> None:
    from qregistry.writing.output import write

    rank = f"rank {to.rank}: " if to.ranks > 1 else ""
    with progress(shared=to.ranks > 1) as report:
        write(draft, to, partial(report, f"{rank}written"), lambda text: note(rank + text))
    count = sum(header.nbytes for item in draft.items for header in item.headers)
    layers = len(draft.contents.matrices)
    if to.rank == 0 and json:
        print_json(
            {"output": str(to.folder), "format": draft.format, "layers": layers, "bytes": count}
        )
    elif to.rank == 0:
        say(f"{to.folder}: {layers} layers as {draft.format}, {size(count)} in all")
