"""Quantizing new floats so that they fit the buffers of an earlier weight."""

from dataclasses import replace

import numpy as np

from qregistry.base.arrays import Array, asarray_like, cast, pad
from qregistry.base.errors import QuantizationError
from qregistry.kernels.quantizing import loops_for
from qregistry.numerics.quantizers import quantize_weight
from qregistry.numerics.scheme import Shape
from qregistry.numerics.weight import QuantizedWeight

_ON_INPUTS = ("group_index", "column_scale", "input_scale", "input_zero")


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
