from qregistry.base.errors import QuantizationError
from qregistry.cli import options
from qregistry.cli.output import print_json, print_table
from qregistry.config.base import METHODS
from qregistry.config.blocks import ALIASES, preset_names


def methods(json: options.Json = False) -> None:
    """List every name that --quantization takes."""
    rows = [(name, _summary(name), METHODS.owner(name)) for name in METHODS.names()]
    rows += [(alias, f"Another name for {name}.", "alias") for alias, name in ALIASES.items()]
    for name, path in preset_names().items():
        rows.append((name, path.read_text().partition("\n")[0].lstrip("# "), "preset"))
    header = ("name", "description", "origin")
    if json:
        print_json([dict(zip(header, row, strict=True)) for row in rows])
    else:
        print_table(header, rows)


def _summary(name: str) -> str:
    try:
        return (METHODS.get(name).__doc__ or "").strip().partition("\n")[0]
    except QuantizationError as error:
        return f"Broken: {error}"
