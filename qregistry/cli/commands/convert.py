from typing import Annotated

import typer

from qregistry.base.arrays import FLOATS
from qregistry.base.errors import QuantizationError, unknown_choice
from qregistry.base.registry import fold
from qregistry.cli import options, writing


def convert(
    context: typer.Context,
    checkpoint: options.Model,
    format: Annotated[str, typer.Option(help=writing.FORMAT_HELP)],
    output: writing.Output,
    quantization: Annotated[
        str | None,
        typer.Option("--quantization", "-q", metavar="SPEC", help="What its files do not record."),
    ] = None,
    dtype: Annotated[
        str | None, typer.Option(help="For the format float. [default: bfloat16]")
    ] = None,
    device: options.Device = None,
    shard_size: writing.ShardSize = "1GB",
    overwrite: writing.Overwrite = False,
    json: options.Json = False,
) -> None:
    """Write a quantized checkpoint in another format, with the same codes."""
    from qregistry.api import conversion
    from qregistry.writing.destination import Destination
    from qregistry.writing.ranks import place_among_ranks

    if dtype and fold(format) != "float":
        raise QuantizationError("--dtype needs --format float; other formats keep the types")
    dtype = fold(dtype or "bfloat16").replace("fp", "float").replace("bf16", "bfloat16")
    if dtype not in FLOATS:
        raise unknown_choice("dtype", dtype, FLOATS)
    to = Destination.at(output, overwrite, shard_size, place_among_ranks())
    draft = conversion.converted(checkpoint, to, format, quantization, dtype, device)
    writing.write_and_report(context, draft, to, json)
