from qregistry.blocks import ALIASES, preset_names
from qregistry.config import METHODS

from ...errors import QuantizationError
from .. import options
from ..output import print_json, print_table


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
