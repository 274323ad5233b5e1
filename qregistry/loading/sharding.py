"""Which part of each layer of a matched model this rank loads."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from qregistry import parallel
from qregistry.base.errors import QuantizationError
from qregistry.layers.shard import STYLES, Shard
from qregistry.naming.names import Layer

from .mapping import part_heights
from .matching import Matcher


def divide(
    matcher: Matcher, style_of: Callable[[Layer], str | None], ranks: int
) -> dict[str, Shard]:
    state = matcher.backend.state(matcher.model)
    schemes = {placement.slot.name: placement.scheme for placement in matcher.placements}
    owners = Counter(id(tensor) for tensor in state.values())
    layers = []
    for name, slot in matcher.slots.items():
        is_tied = owners[id(state.get(f"{name}.weight"))] > 1
        if not (slot.obstacle or is_tied):
            layers += [(layer, schemes.get(name)) for layer in slot.layers()]
    shards = parallel.divide(layers, style_of, matcher.plan.checkpoint, ranks)
    rank = matcher.backend.rank(ranks)
    return {
        name: replace(shard, rank=rank, sections=_qkv_sections(matcher, name, shard))
        for name, shard in shards.items()
    }


def _qkv_sections(matcher: Matcher, name: str, shard: Shard) -> tuple[int, ...]:
    """The rows of q, k and v in a layer that holds one after the other, to divide each."""
    is_divided_qkv = Layer(name).leaf == "qkv_proj" and shard.style == STYLES["colwise"]
    if not is_divided_qkv or matcher.row_order(name) is not None:  # or it is arranged by head
        return ()
    sections = [part.shape[0] for part in matcher.planned(name)]
    if len(sections) != 3:
        sections = part_heights(name, matcher.slots[name].shape[0], matcher.plan.checkpoint)
    if any(rows % shard.size for rows in sections):
        raise QuantizationError(f"{name} cannot be divided by head over {shard.size} ranks")
    return tuple(sections)
