"""What `quantize` and `convert` share: their options, progress and report."""

import os
import shlex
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
_OF_THIS_RUN = ("output", "overwrite", "json", "device")

Output = Annotated[Path, typer.Option("--output", "-o", help="The folder to write.")]
Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Replace the checkpoint in that folder.")
]
ShardSize = Annotated[str, typer.Option(metavar="SIZE", help="The size of each file of weights.")]


def write_and_report(
    context: typer.Context, draft: "Draft", to: "Destination", json: bool, **more: object
) -> None:
    """`more` goes into the JSON."""
    from qregistry.writing.output import write

    rank = f"rank {to.rank}: " if to.ranks > 1 else ""
    with progress(shared=to.ranks > 1) as report:
        written = partial(report, f"{rank}written")
        write(draft, to, written, lambda text: note(rank + text), command=_command_line(context))
    count = sum(header.nbytes for item in draft.items for header in item.headers)
    layers = len(draft.contents.matrices)
    summary = {"output": str(to.folder), "format": draft.format, "layers": layers, "bytes": count}
    readers = {name: verdict.report() for name, verdict in draft.verdicts.items()}
    if to.rank == 0 and json:
        print_json(summary | {"readers": readers} | more)
    elif to.rank == 0:
        say(f"{to.folder}: {layers} layers as {draft.format}, {size(count)} in all")
        say_readers(readers)


def say_readers(readers: dict[str, dict]) -> None:
    from qregistry.writing.card import reader_line

    for name, verdict in readers.items():
        say(f"  {reader_line(name, **verdict)}")


def _command_line(context: typer.Context) -> str:
    """What bears on the output, fit to publish: no file or folder is given by its path."""
    words = ["qregistry", str(context.info_name)]
    for parameter in context.command.params:
        value = context.params.get(str(parameter.name))
        if parameter.name in _OF_THIS_RUN or value is None or value == parameter.default:
            continue
        if parameter.param_type_name == "option":
            words.append(parameter.opts[0])
        if value is not True:
            words.append(_without_path(str(value)))
    return shlex.join([*words, "--output", "OUT"])


def _without_path(word: str) -> str:
    from qregistry.checkpoint.origin import hub_id_of

    path = os.path.expanduser(word.strip())
    if not os.path.exists(path):
        return word
    place = Path(os.path.abspath(path))
    return hub_id_of(place) or place.name
