"""Which rows of which stored modules make up a model's layer, however either side fuses them."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from qregistry.base.errors import QuantizationError, abbreviate
from qregistry.naming.names import FUSED_INTO, canonical, parts_of


class Piece(NamedTuple):
    """Some rows of a checkpoint's module."""

    name: str
    rows: slice = slice(None)


class Sources:
    """`rename` gives a checkpoint module's name in the model; `heights` its layers' rows."""

    def __init__(
        self,
        names: Iterable[str],
        rename: Callable[[str], str] = str,
        heights: Mapping[str, int] | None = None,
    ) -> None:
        self.heights = heights or {}
        self._exact = {rename(name): name for name in names}
        self._loose: dict[str, list[str]] = defaultdict(list)
        for renamed, name in self._exact.items():
            self._loose[canonical(renamed)].append(name)

    def find(self, name: str) -> list[Piece]:
        """The pieces of a model's layer, in order; none if the checkpoint lacks any."""
        if (whole := self._one(name)) is not None:
            return [Piece(whole)]
        parts = [self._one(part) for part in parts_of(name)]
        if parts and all(parts):
            return [Piece(str(part)) for part in parts]
        parent, dot, leaf = name.rpartition(".")
        fused = parent + dot + FUSED_INTO[leaf] if leaf in FUSED_INTO else None
        if fused and (whole := self._one(fused)):
            siblings = parts_of(fused)
            heights = [self.heights.get(part, 0) for part in siblings]
            start = sum(heights[: siblings.index(name)])
            return [Piece(whole, slice(start, start + self.heights[name]))] if all(heights) else []
        return []

    def check_shape(self, name: str, pieces: list[Piece], shapes: list, wanted: tuple) -> None:
        """Refuse pieces, of these shapes, that do not make up a model's tensor."""
        if pieces[0].rows != slice(None):  # a part of a fused module: all parts must add up
            parent, dot, leaf = name.rpartition(".")
            siblings = parts_of(parent + dot + FUSED_INTO[leaf])
            wanted = (sum(self.heights[part] for part in siblings), *wanted[1:])
        found = shapes[0] and (sum(shape[0] for shape in shapes), *shapes[0][1:])
        if found != wanted or len({shape and shape[1:] for shape in shapes}) > 1:
            raise QuantizationError(
                f"the model needs the shape {list(wanted)}, but "
                f"{abbreviate(piece.name for piece in pieces)} has {abbreviate(map(str, shapes))}"
            )

    def _one(self, name: str) -> str | None:
        if name in self._exact:
            return self._exact[name]
        found = self._loose.get(canonical(name), [])
        return found[0] if len(found) == 1 else None
