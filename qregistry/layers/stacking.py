"""Packing a batch of experts at once."""

from collections.abc import Sequence
from dataclasses import replace

from qregistry.base.arrays import Array, namespace
from qregistry.layout import TILE, Layout
from qregistry.numerics.weight import QuantizedWeight

ROW_ARRAYS = {"codes", "scales", "zeros", "second_scale", "code_map"}


def pack_stack(layout: Layout, weights: Sequence[QuantizedWeight]) -> dict[str, Array]:
    """The buffers of experts that all have this layout, with an axis of experts in front."""
    xp = namespace(weights[0].codes)
    count = len(weights)
    names = weights[0].arrays().keys()
    if count == 1:
        return {name: array[None] for name, array in layout.pack(weights[0]).items()}
    height, width = layout.scheme.weight.group_shape((layout.n, layout.k))
    if layout.n % TILE or layout.n % height or layout.gathered or names - ROW_ARRAYS:
        packed = [layout.pack(weight) for weight in weights]
        return {name: xp.stack([each[name] for each in packed]) for name in layout.buffers}

    # Experts of whole tiles and whole groups lie in memory as one tall weight does.
    arrays = {name: xp.concat([getattr(weight, name) for weight in weights]) for name in names}
    tall = QuantizedWeight(layout.scheme.with_weight(group=(height, width)), **arrays)
    packed_tall = replace(layout, n=count * layout.n, experts=0).pack(tall)
    shapes = layout.stacked(count).buffers
    return {name: array.reshape(shapes[name][0]) for name, array in packed_tall.items()}
