"""Which rows of which stored modules make up a model's layer, however either side fuses them."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple

from ..names import FUSED_INTO, canonical, parts_of


class Piece(NamedTuple):
    """Some rows of a checkpoint's module."""

    name: str
    rows: slice = slice(None)


class Sources:
    """`rename` gives a checkpoint module's name in the model; `height` a model layer's rows."""

    def __init__(
        self,
        names: Iterable[str],
        rename: Callable[[str], str],
        height: Callable[[str], int | None],
    ) -> None:
        self.height = height
        self._exact = {rename(name): name for name in names}
        self._loose: dict[str, list[str]] = defaultdict(list)
        for renamed, name in self._exact.items():
            self._loose[canonical(renamed)].append(name)

    def find(self, name: str) -> list[Piece]:
        """The pieces of a model's layer, in order; none if the checkpoint lacks any."""
        if whole := self._one(name):
            return [Piece(whole)]
        parts = [self._one(part) for part in parts_of(name)]
        if parts and all(parts):
            return [Piece(str(part)) for part in parts]
        parent, dot, leaf = name.rpartition(".")
        fused = parent + dot + FUSED_INTO[leaf] if leaf in FUSED_INTO else None
        if fused and (whole := self._one(fused)):
            siblings = parts_of(fused)
            heights = [self.height(part) or 0 for part in siblings[: siblings.index(name) + 1]]
            return [Piece(whole, slice(sum(heights[:-1]), sum(heights)))] if all(heights) else []
        return []

    def _one(self, name: str) -> str | None:
        if name in self._exact:
            return self._exact[name]
        found = self._loose.get(canonical(name), [])
        return found[0] if len(found) == 1 else None
