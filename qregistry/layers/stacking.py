"""Cutting and packing a batch of experts, in the launches that one expert takes."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from qregistry.base.arrays import Array, asarray_like, bitcast, namespace, pad
from qregistry.layout import TILE, Layout
from qregistry.numerics.weight import QuantizedWeight

ROW_ARRAYS = {"codes", "scales", "zeros", "second_scale", "code_map"}
INPUT_ARRAYS = "column_scale", "input_scale", "input_zero"


def cut_stack(
    weights: Sequence[QuantizedWeight], cut: Callable[[QuantizedWeight], QuantizedWeight]
) -> list[QuantizedWeight]:
    """Each weight's `cut`, which takes some of its rows or columns."""
    if not _can_batch(weights):
        return [cut(weight) for weight in weights]
    # Picking rows or columns leaves a last axis as it is.
    stacks = _stacks(weights, axis=-1)
    part = cut(QuantizedWeight(weights[0].scheme, **weights[0].arrays() | stacks))
    xp = namespace(part.codes)
    for name in stacks:
        moved = xp.moveaxis(getattr(part, name), -1, 0)
        stacks[name] = moved.reshape(-1).reshape(moved.shape)  # flattening makes it dense
    return [
        replace(part, **{name: stack[expert] for name, stack in stacks.items()})
        for expert in range(len(weights))
    ]


def pack_stack(layout: Layout, weights: Sequence[QuantizedWeight]) -> dict[str, Array]:
    """The buffers of experts that all have this layout, with an axis of experts in front."""
    first, count = weights[0], len(weights)
    xp = namespace(first.codes)
    if count == 1:
        return {name: array[None] for name, array in layout.pack(first).items()}
    if not _can_batch(weights):
        packed = [layout.pack(weight) for weight in weights]
        return {name: xp.stack([each[name] for each in packed]) for name in layout.buffers}

    # Padded to whole tiles, experts lie in memory as one tall weight does.
    stacks = _stacks(weights, axis=0)
    on_inputs = {name: stacks.pop(name) for name in INPUT_ARRAYS if name in stacks}
    rows, height = layout.tiles * TILE, TILE // layout.scale_rows
    groups = asarray_like(first.codes, pad(first.row_groups(), rows)[::height])
    for name, stack in stacks.items():
        rest = stack.shape[2:]
        padded = stack[:, groups] if name in ("scales", "zeros") else pad(stack, count, rows, *rest)
        stacks[name] = padded.reshape(-1, *rest)
    scheme = first.scheme.with_weight(group=(height, first.scheme.weight.group[1]))
    tall = replace(layout, n=count * rows, experts=0).pack(replace(first, scheme=scheme, **stacks))

    buffers = {name: bitcast(stack, "int32") for name, stack in on_inputs.items()}
    for name, (shape, _) in layout.stacked(count).buffers.items():
        if name in ("columns", "groups"):
            buffers[name] = xp.tile(tall[name], (count, 1))
        elif name not in buffers:
            buffers[name] = tall[name].reshape(shape)
    return buffers


def _can_batch(weights: Sequence[QuantizedWeight]) -> bool:
    first, *others = weights
    return bool(others) and all(
        (other.scheme, other.shape) == (first.scheme, first.shape)
        and other.group_index is first.group_index
        for other in others
    )


def _stacks(weights: Sequence[QuantizedWeight], axis: int) -> dict[str, Array]:
    """All arrays but the group index, which the weights share."""
    xp, names = namespace(weights[0].codes), weights[0].arrays().keys() - {"group_index"}
    return {name: xp.stack([getattr(each, name) for each in weights], axis=axis) for name in names}
