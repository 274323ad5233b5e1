"""Quantizing new floats so that they fit the buffers of an earlier weight."""

from dataclasses import replace

import numpy as np

from qregistry.base.arrays import Array, asarray_like, cast, namespace, pad
from qregistry.base.errors import QuantizationError
from qregistry.kernels.quantizing import loops_for
from qregistry.numerics.elements import SmallFloat, Table
from qregistry.numerics.hadamard import rotate
from qregistry.numerics.quantizers import quantize_weight
from qregistry.numerics.scheme import Shape
from qregistry.numerics.weight import QuantizedWeight

_ON_INPUTS = ("group_index", "column_scale", "input_scale", "input_zero")
_LEAST_KEPT = 0.95  # the share of a change that must outlast rounding to nearest


def quantize_like(old: QuantizedWeight, shape: Shape, floats: Array) -> QuantizedWeight:
    """`old` is any rows of a weight of `shape`. Its input scales and order of groups are kept."""
    if tuple(floats.shape) != shape:
        raise QuantizationError(
            f"its weight is {list(shape)} as [out, in], not {list(floats.shape)}"
        )
    if old.column_scale is not None:
        floats = cast(floats, "float32") / old.column_scale
    if old.group_index is None:
        new = quantize_weight(floats, old.scheme, loops=loops_for(floats))
    else:
        new = _quantize_in_groups(old, floats)
    return replace(new, scheme=old.scheme, **{name: getattr(old, name) for name in _ON_INPUTS})


def quantize_changed(old: QuantizedWeight, floats: Array, seed: int) -> QuantizedWeight:
    """`floats` are the values of `old` plus a change, such as an adapter's, that must not be lost.

    A change of less than half a step would round to the old codes. Such a one is rounded
    stochastically on the old scales, which keeps it in the mean.
    """
    nearest = quantize_like(old, old.shape, floats)
    if old.code_map is not None:  # a code stands for several values, so it has no neighbour
        return nearest
    before = old.effective()
    change = floats - before
    stochastic = _round_stochastically(old, change, seed)
    moved = nearest.effective() - before
    keeps_change = (moved * change).sum() >= _LEAST_KEPT * (change**2).sum()
    is_closer = ((moved - change) ** 2).sum() < ((stochastic.effective() - floats) ** 2).sum()
    return nearest if keeps_change and is_closer else stochastic


def _round_stochastically(old: QuantizedWeight, change: Array, seed: int) -> QuantizedWeight:
    xp = namespace(change)
    number = old.scheme.weight.number
    if old.column_scale is not None:
        change = change / old.column_scale
    scales = old.scales[asarray_like(change, old.row_groups())]
    scales = xp.take(scales, asarray_like(change, old.column_groups(), "int64"), axis=1)
    steps = scales if old.second_scale is None else scales * old.second_scale[:, None]
    # A group of zeros has the scale 0 or 1, and one step of 1 would dwarf the other weights.
    is_blank = (scales == 0) | ((scales == 1) & (old.values() == 0))
    steps = xp.where(is_blank, np.inf, steps)
    wanted = number.decode(old.codes) + rotate(change, old.scheme.hadamard) / steps

    if isinstance(number, SmallFloat | Table):
        levels = np.unique(number.table[np.isfinite(number.table)])
    else:
        levels = np.arange(number.min, number.max + 1, dtype=np.float32)
    levels = asarray_like(change, levels)
    upper = xp.searchsorted(levels, wanted).clip(1, len(levels) - 1)
    below, above = levels[upper - 1], levels[upper]
    draws = asarray_like(change, np.random.default_rng(seed).random(old.shape, np.float32))
    rounded = xp.where(draws * (above - below) < wanted - below, above, below)
    return replace(old, codes=number.encode(rounded))


def _quantize_in_groups(old: QuantizedWeight, floats: Array) -> QuantizedWeight:
    """Lay the groups side by side, each padded to the size of the largest."""
    n, k = floats.shape
    groups = old.column_groups()
    sizes = np.bincount(groups, minlength=old.scales.shape[1])
    largest = int(sizes.max())
    order = np.argsort(groups)
    within_group = np.empty(k, np.int64)
    within_group[order] = np.arange(k) - (sizes.cumsum() - sizes)[groups[order]]
    columns = asarray_like(floats, within_group + groups * largest)
    spread = pad(floats[:, :0], n, len(sizes) * largest)
    spread[:, columns] = floats
    even = old.scheme.with_weight(group=(old.scheme.weight.group[0], largest))
    new = quantize_weight(spread, even, loops=loops_for(floats))
    return replace(new, codes=new.codes[:, columns])
