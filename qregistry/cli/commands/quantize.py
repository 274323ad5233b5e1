import sys
from contextlib import redirect_stdout
from typing import Annotated

import typer

from qregistry.base.errors import QuantizationError
from qregistry.cli import options, writing
from qregistry.cli.progress import progress


def quantize(
    context: typer.Context,
    model: options.Model,
    output: writing.Output,
    quantization: options.Quantization = None,
    format: Annotated[
        str | None, typer.Option(help=f"{writing.FORMAT_HELP} [default: what engines read]")
    ] = None,
    calibration: Annotated[
        str | None,
        typer.Option(
            metavar="self|FILE", help="Text to calibrate on; self lets the model write it."
        ),
    ] = None,
    backend: options.Backend = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
    trust_remote_code: Annotated[
        bool, typer.Option(help="Fetch the model's own Python files, and run them to calibrate.")
    ] = False,
    shard_size: writing.ShardSize = "1GB",
    overwrite: writing.Overwrite = False,
    config: options.Config = None,
    json: options.Json = False,
) -> None:
    """Quantize a float checkpoint and write it. An interrupted run resumes."""
    from qregistry.api import conversion
    from qregistry.writing.destination import Destination
    from qregistry.writing.ranks import place_among_ranks

    given = options.settle(
        config, quantization=quantization, backend=backend, device=device, dtype=dtype
    )
    flag = given.pop("quantization", None)
    place = place_among_ranks()
    if calibration is None and backend:
        raise QuantizationError("--backend needs --calibration; without it, no model is run")
    if calibration is None and dtype:
        raise QuantizationError("--dtype needs --calibration; without it, tensors keep their types")
    if calibration is not None:  # each block needs the one before it, so one rank does all
        if place[0]:
            return
        place = 0, 1
    to = Destination.at(output, overwrite, shard_size, place)
    if calibration is None:
        draft = conversion.quantized(
            model, to, format, flag, given.get("device"), trust_remote_code
        )
    else:
        with progress() as report, redirect_stdout(sys.stderr):  # model libraries print freely
            settings = {"data": calibration, "progress": report}
            draft = conversion.calibrated(
                model, to, format, flag, settings, trust_remote_code=trust_remote_code, **given
            )
    writing.write_and_report(context, draft, to, json)
