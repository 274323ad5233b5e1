"""What `quantize` and `convert` share: their options, progress and report."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from qregistry.formats import FORMATS

from .output import note, print_json, say, size
from .progress import progress

if TYPE_CHECKING:
    from qregistry.writing.destination import Destination
    from qregistry.writing.draft import Draft

FORMAT_HELP = f"{', '.join(FORMATS.names())} or float."

Output = Annotated[Path, typer.Option("--output", "-o", help="The folder to write.")]
Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Replace the checkpoint in that folder.")
]
ShardSize = Annotated[str, typer.Option(metavar="SIZE", help="The size of each file of weights.")]


def write_and_report(draft: "Draft", to: "Destination", json: bool) -> None:
    from qregistry.writing.output import write

    rank = f"rank {to.rank}: " if to.ranks > 1 else ""
    with progress(shared=to.ranks > 1) as report:
        write(draft, to, partial(report, f"{rank}written"), lambda text: note(rank + text))
    count = sum(header.nbytes for item in draft.items for header in item.headers)
    layers = len(draft.contents.matrices)
    summary = {"output": str(to.folder), "format": draft.format, "layers": layers, "bytes": count}
    readers = {name: verdict.report() for name, verdict in draft.verdicts.items()}
    if to.rank == 0 and json:
        print_json(summary | {"readers": readers})
    elif to.rank == 0:
        say(f"{to.folder}: {layers} layers as {draft.format}, {size(count)} in all")
        say_readers(readers)


def say_readers(readers: dict[str, dict]) -> None:
    for name, verdict in readers.items():
        if not verdict["loads"]:
            say(f"  {name} does not load it: {verdict['reason']}")
        else:
            say(f"  {name} loads it {verdict['reason'] or ''}".rstrip())
