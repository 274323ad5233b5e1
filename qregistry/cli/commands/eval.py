import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from qregistry.cli import options
from qregistry.cli.output import print_json, print_table, say, size
from qregistry.cli.progress import progress

if TYPE_CHECKING:
    from qregistry.api.evaluation import Score

WORST_LAYERS = 5

# Each column's heading, its field of a score, and how that is written.
COLUMNS: tuple[tuple[str, str, Callable[[float], str]], ...] = (
    ("size", "bytes", size),
    ("bits/weight", "bits_per_weight", "{:.2f}".format),
    ("KL", "kl", "{:.4f}".format),
    ("perplexity", "perplexity", "{:.2f}".format),
    ("top-1 agreement", "top1_agreement", "{:.1%}".format),
    ("cosine", "cosine", "{:.5f}".format),
    ("output error", "output_error", "{:.2%}".format),
)


def eval(
    model: options.Model,
    text: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Text, JSON Lines or Parquet to measure on. [default: made up]"
        ),
    ] = None,
    inputs: Annotated[
        Path | None,
        typer.Option(metavar="FILE.npz", help="Or arrays, named as the model's arguments."),
    ] = None,
    quantization: Annotated[
        list[str] | None,
        typer.Option("--quantization", "-q", metavar="SPEC", help="Repeatable. [default: stored]"),
    ] = None,
    reference: Annotated[
        str | None, typer.Option(metavar="MODEL", help="The float model of a quantized checkpoint.")
    ] = None,
    calibration: options.Calibration = None,
    windows: Annotated[int, typer.Option(min=1, help="Samples, or windows of the text.")] = 8,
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
    """Measure quantized models against the float one: their size, and how far outputs agree."""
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
            text,
            inputs=inputs,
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
    _print_scores(scores)


def _print_scores(scores: "list[Score]") -> None:
    first = scores[0]
    records: list[dict] = [
        {"quantization": "float", "bytes": first.float_bytes, "perplexity": first.float_perplexity}
    ]
    records += map(asdict, scores)
    known = {key for record in records for key, value in record.items() if value is not None}
    columns = [(heading, key, show) for heading, key, show in COLUMNS if key in known]
    rows = []
    for record in records:
        cells = (None if record.get(key) is None else show(record[key]) for _, key, show in columns)
        rows.append((record["quantization"], *cells))
    print_table(("quantization", *(heading for heading, _, _ in columns)), rows)
    caveat = " Real ones may give other figures; pass them with --text or --inputs."
    say(f"\nMeasured on {first.inputs}.{caveat if first.synthetic else ''}")
    for score in (score for score in scores if score.layers):
        say(f"\nLargest output errors under {score.quantization}:")
        for name, error in list(score.layers.items())[:WORST_LAYERS]:
            say(f"  {error:6.1%}  {name}")
