"""What `quantize` and `convert` share: their options, progress and report."""

import re
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ..errors import QuantizationError
from .output import note, print_json, say, size

if TYPE_CHECKING:
    from ..writing.outline import Outline
    from ..writing.output import Destination

FORMATS = "compressed-tensors, modelopt, fp8, mxfp4, gptq, awq, fastdeploy, qregistry or float."

Output = Annotated[Path, typer.Option("--output", "-o", help="The folder to write.")]
Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Replace the checkpoint in that folder.")
]
ShardSize = Annotated[str, typer.Option(metavar="SIZE", help="The size of each file of weights.")]


def parse_size(text: str) -> int:
    match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?([kmgt]?)b?", text.strip().lower())
    count = match and int(float(match[1]) * 1000 ** " kmgt".index(match[2] or " "))
    if not count:
        raise QuantizationError(f"a size such as 500MB or 5GB is expected, not {text!r:.40}")
    return count


def write_and_report(outline: "Outline", to: "Destination", json: bool) -> None:
    from ..writing.output import write

    live, shown = sys.stderr.isatty() and to.ranks == 1, time.monotonic()
    who = f"rank {to.rank}: " * (to.ranks > 1)

    def progress(done: int, total: int) -> None:
        nonlocal shown
        if done == total or time.monotonic() - shown > (0.2 if live else 10):
            shown, line = time.monotonic(), f"{who}{size(done)} of {size(total)} written"
            if live:
                print(f"\r{line:<40}", end="\n" * (done == total), file=sys.stderr, flush=True)
            else:
                note(line)

    write(outline, to, progress)
    count = sum(header.nbytes for item in outline.items for header in item.headers)
    layers = len(outline.contents.matrices)
    if to.rank == 0 and json:
        print_json(
            {"output": str(to.folder), "format": outline.format, "layers": layers, "bytes": count}
        )
    elif to.rank == 0:
        say(f"{to.folder}: {layers} layers as {outline.format}, {size(count)} in all")
