from pathlib import Path
from typing import Annotated

import typer

from qregistry.cli import options
from qregistry.cli.output import note, print_json, print_table, say
from qregistry.components import Bundle, format_quantization_summary, verification
from qregistry.components.exporters import get_exporter


def verify(
    bundle: Annotated[Path, typer.Argument(help="A folder from export.")],
    model: Annotated[
        str | None, typer.Option(help="As given to export; also checks the model's final output.")
    ] = None,
    json: options.Json = False,
) -> None:
    """Check a bundle's files, and compare its outputs with the quantized torch model's."""
    opened = Bundle.open(bundle)
    whole = get_exporter().open_model(model, None)[0] if model else None
    found = verification.verify(opened, whole)
    if json:
        print_json([each._asdict() | {"result": each.result} for each in found])
    else:
        say(format_quantization_summary(opened.metadata) + "\n")
        rows = [(c.name, f"{c.cosine:.6f}", f"{c.repeatability:.6f}", c.result) for c in found]
        print_table(("artifact", "cosine", "torch with itself", "result"), rows)
    if failed := [each.name for each in found if each.result != "pass"]:
        note(f"error: the cosine is below {verification.MIN_COSINE} for {', '.join(failed)}")
        if any(each.result == "inconclusive" for each in found):
            note(
                "Where it is inconclusive, rounding noise moves the torch model's own output about "
                "as far. Judge that graph by its results on your task."
            )
        raise typer.Exit(1)
