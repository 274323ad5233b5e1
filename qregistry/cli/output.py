"""Printing. Text from a checkpoint or a user is never taken as markup or as terminal codes."""

import json
import sys
from collections.abc import Iterable, Sequence
from typing import Any


def plain(value: object) -> str:
    """Control characters are written out, except for line breaks and tabs."""
    return "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in str(value))


def say(text: str = "") -> None:
    print(plain(text))


def note(text: str) -> None:
    """To stderr, which leaves stdout to results."""
    print(plain(text), file=sys.stderr, flush=True)


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Columns as wide as their contents, so that nothing is cut or wrapped."""
    lines = [
        [plain("-" if c is None else c).replace("\n", "\\n") for c in r] for r in (header, *rows)
    ]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(map(str.ljust, line, widths)).rstrip())


def size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB"
