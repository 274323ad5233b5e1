"""Printing. Text from a checkpoint or a user is never taken as markup or as terminal codes."""

import json
import sys
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

_UNLIMITED_WIDTH = 1 << 20


def plain(value: object) -> str:
    """Control characters are written out, except for line breaks and tabs."""
    return "".join(c if _is_text(c) else ascii(c)[1:-1] for c in str(value))


def _is_text(character: str) -> bool:
    """Many scripts need joiners and spaces that Python does not count as printable."""
    is_space = unicodedata.category(character) == "Zs"
    return character.isprintable() or is_space or character in "\n\t\u200c\u200d"


def say(text: str = "") -> None:
    print(plain(text))


def note(text: str) -> None:
    """To stderr, which leaves stdout to results."""
    print(plain(text), file=sys.stderr, flush=True)


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Columns as wide as their contents, so that nothing is cut or wrapped."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(*header, box=None, pad_edge=False)
    for row in rows:
        cells = (plain("-" if cell is None else cell).replace("\n", "\\n") for cell in row)
        table.add_row(*map(Text, cells))
    Console(width=_UNLIMITED_WIDTH).print(table)


def size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB"
