import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from qregistry.cli import options
from qregistry.cli.output import print_json, print_table, say
from qregistry.cli.progress import progress

WORST_LAYERS = 5


def eval(
    model: options.Model,
    text: Annotated[Path, typer.Option(metavar="FILE", help="The text to measure on.")],
    quantization: Annotated[
        list[str] | None,
        typer.Option("--quantization", "-q", metavar="SPEC", help="Repeatable. [default: stored]"),
    ] = None,
    reference: Annotated[
        str | None, typer.Option(metavar="MODEL", help="The float model of a quantized checkpoint.")
    ] = None,
    calibration: Annotated[
        str | None, typer.Option(metavar="self|FILE", help="Other text, to calibrate on.")
    ] = None,
    windows: Annotated[int, typer.Option(min=1, help="Windows from the text's start.")] = 8,
    length: Annotated[int, typer.Option(min=2, help="Tokens per window.")] = 512,
    backend: options.Backend = None,
    device: options.Device = None,
    dtype: Annotated[str | None, typer.Option(help="[default: float32]")] = None,
    activations: Annotated[
        str | None, typer.Option(help="native, auto or a16. [default: native]")
    ] = None,
    trust_remote_code: options.TrustRemoteCode = False,
    config: options.Config = None,
    json: options.Json = False,
) -> None:
    """Measure quantized models against the float one: KL, perplexity, agreement and size."""
    from qregistry.api.evaluation import evaluate

    given = options.settle(
        config,
        quantization=quantization or None,
        backend=backend,
        device=device,
        dtype=dtype,
        activations=activations,
    )
    specs = given.pop("quantization", None)
    with progress() as report, redirect_stdout(sys.stderr):  # model libraries print freely
        scores = evaluate(
            model,
            specs if isinstance(specs, list) else [specs],
            text.expanduser(),
            reference=reference,
            calibration=None if calibration is None else {"data": calibration, "progress": report},
            windows=windows,
            length=length,
            progress=report,
            trust_remote_code=trust_remote_code,
            **given,
        )
    if json:
        print_json([asdict(score) for score in scores])
        return
    rows: list[tuple] = [("float", None, None, f"{scores[0].float_perplexity:.2f}", None)]
    for score in scores:
        bits = f"{score.bits_per_weight:.2f}" if score.bits_per_weight else None
        losses = f"{score.kl:.4f}", f"{score.perplexity:.2f}"
        rows.append((score.quantization, bits, *losses, f"{score.top1_agreement:.1%}"))
    print_table(("quantization", "bits/weight", "KL", "perplexity", "top-1 agreement"), rows)
    for score in (score for score in scores if score.layers):
        say(f"\nLargest output errors under {score.quantization}:")
        for name, error in list(score.layers.items())[:WORST_LAYERS]:
            say(f"  {error:6.1%}  {name}")
