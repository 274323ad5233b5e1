from pathlib import Path
from typing import Annotated

import typer

from qregistry.checkpoint.staging import check_free
from qregistry.cli import options
from qregistry.cli.output import print_json, print_table, say, size
from qregistry.components import Policy, format_quantization_summary
from qregistry.components.artifacts import FOLDERS
from qregistry.components.exporters import get_exporter
from qregistry.config.flags import read_flag


def export(
    model: Annotated[
        str, typer.Argument(help="A folder, a hub id, or a factory: FILE.py:NAME or MODULE:NAME.")
    ],
    output: Annotated[Path, typer.Option("--output", "-o", help="The bundle's folder.")],
    quantization: Annotated[
        str, typer.Option("--quantization", "-q", help="none, fp8, mixed_nvfp4 or a YAML file.")
    ] = "none",
    target: Annotated[str, typer.Option(help="portable or tensorrt.")] = "portable",
    execution_profile: Annotated[str, typer.Option(help="baseline or optimized.")] = "baseline",
    export_mode: Annotated[
        str, typer.Option(help="full_pipeline, action_head or dit_only.")
    ] = "full_pipeline",
    calibration: Annotated[
        str | None,
        typer.Option(
            metavar="FILE",
            help="Inputs as .safetensors, or text. [default: the factory's, or sampled text]",
        ),
    ] = None,
    calib_size: Annotated[int, typer.Option(min=1, help="Samples to use.")] = 10,
    embodiment: Annotated[str | None, typer.Option(help="A name for the metadata.")] = None,
    device: options.Device = None,
    json: options.Json = False,
) -> None:
    """Calibrate and quantize under a component policy, and write an ONNX graph per component."""
    flag = read_flag(quantization)
    Policy.read(flag)  # these two fail before the model is loaded
    check_free(output / FOLDERS["onnx"])
    exporter = get_exporter()
    loaded, supplied = exporter.open_model(model, device)
    samples, dataset = exporter.samples_for(loaded, supplied, calibration, calib_size)
    bundle = exporter.export(
        loaded, samples, output, flag, target, execution_profile, export_mode, dataset, embodiment
    )
    if json:
        print_json(bundle.metadata)
        return
    say(f"{format_quantization_summary(bundle.metadata)}\n\nWrote {bundle.folder}")
    files = bundle.metadata["files"]
    print_table(("file", "size"), [(f, size((bundle.folder / f).stat().st_size)) for f in files])
