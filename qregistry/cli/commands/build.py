import shlex
from pathlib import Path
from typing import Annotated

import typer

from qregistry.cli import options
from qregistry.cli.output import note, print_json, say
from qregistry.components import engines, format_quantization_summary


def build(
    bundle: Annotated[Path, typer.Argument(help="A folder from export --target tensorrt.")],
    trtexec: Annotated[str, typer.Option(metavar="PATH", help="TensorRT's builder.")] = "trtexec",
    workspace: Annotated[int, typer.Option(min=1, help="In MB.")] = engines.WORKSPACE_MB,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only print the commands.")] = False,
    json: options.Json = False,
) -> None:
    """Build a TensorRT engine for each graph of a bundle."""
    source = engines.open_for_build(bundle)
    folder = engines.engine_folder(source)
    note(format_quantization_summary(source.metadata))
    if dry_run:
        commands = [engines.command(source, g, folder, trtexec, workspace) for g in source.graphs]
        if json:
            print_json(commands)
        else:
            say("\n".join(map(shlex.join, commands)))
        return
    built = engines.build(source, trtexec, workspace, lambda name: note(f"Building {name}"))
    if json:
        print_json(built.metadata)
    else:
        say(f"Wrote {len(built.graphs)} engines to {folder}")
