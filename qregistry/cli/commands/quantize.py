import sys
from collections import defaultdict
from contextlib import redirect_stdout
from typing import Annotated, Any

import typer

from qregistry.api.quantizing import size_target
from qregistry.base.errors import QuantizationError
from qregistry.cli import options, writing
from qregistry.cli.output import print_table, say, size
from qregistry.cli.progress import progress
from qregistry.config.flags import read_flag
from qregistry.naming.names import Layer, without_numbers
from qregistry.numerics.scheme import Grid


def quantize(
    context: typer.Context,
    model: options.Model,
    output: writing.Output,
    quantization: options.Quantization = None,
    format: Annotated[
        str | None, typer.Option(help=f"{writing.FORMAT_HELP} [default: what engines read]")
    ] = None,
    calibration: options.Calibration = None,
    target_size: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="In place of -q: the least error that fits, as in 90MB."),
    ] = None,
    target_bits: Annotated[
        float | None, typer.Option(help="The same, in bits for each parameter.")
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
    target = None
    if target_size is not None or target_bits is not None:
        target = size_target(read_flag(flag), target_size, target_bits, format)
        calibration = calibration or "self"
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
        writing.write_and_report(context, draft, to, json)
        return
    given["trust_remote_code"] = trust_remote_code
    plan = None
    with progress() as report, redirect_stdout(sys.stderr):  # model libraries print freely
        settings = {"data": calibration, "progress": report}
        if target:
            draft, plan = conversion.fitted(model, to, target, settings, **given)
        else:
            draft = conversion.calibrated(model, to, format, flag, settings, **given)
    if plan and not json:
        _say_plan(plan)
    writing.write_and_report(context, draft, to, json, **{"plan": plan} if plan else {})


def _say_plan(plan: dict[str, Any]) -> None:
    """A row for each kind of layer and scheme, with the numbers of the blocks that have it."""
    alike = defaultdict(list)
    for layer in plan["layers"]:
        alike[without_numbers(layer["name"]), _describe(layer)].append(layer)
    rows = []
    for (name, scheme), layers in sorted(alike.items()):
        blocks = [block for each in layers if (block := Layer(each["name"]).block) is not None]
        count = sum(each["bytes"] for each in layers)
        rows.append((name, scheme, size(count), " ".join(map(str, blocks))))
    print_table(("layers", "scheme", "size", "blocks"), rows)
    say(
        f"The weight files take {plan['file_bytes']:,} of {plan['target_bytes']:,} bytes, "
        f"{plan['bits_per_parameter']:.2f} bits for each parameter. "
        f"Loaded, the model takes {size(plan['loaded_bytes'])}."
    )


def _describe(layer: dict[str, Any]) -> str:
    if "bits" not in layer:
        return "float"
    group = (1, layer["group_size"])
    return Grid(f"int{layer['bits']}", group, zero_point=not layer["symmetric"]).describe("channel")
