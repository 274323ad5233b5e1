"""The arithmetic of a `Grid`, shared by weights and inputs.

Matrices are handled as groups [size, rows, columns]: a group's values lie along the first axis, so
that reductions and broadcasts run along long contiguous axes, however small the groups are.
"""

from typing import NamedTuple

from qregistry.base.arrays import Array, asarray_like, bitcast, namespace, pad
from qregistry.numerics.elements import E4M3, EXPONENT_FIELD, round_scale
from qregistry.numerics.scheme import Grid, Shape


class Fit(NamedTuple):
    """The scale and zero point of each group, and the second scale over them."""

    scale: Array
    zero: Array | None = None
    second: Array | None = None

    @property
    def step(self) -> Array:
        return self.scale if self.second is None else self.scale * self.second


def to_groups(matrix: Array, grid: Grid) -> Array:
    """Short groups at the edges are filled with zeros, which no grid's range leaves out."""
    shape = matrix.shape
    (height, width), (rows, columns) = grid.group_shape(shape), grid.scale_shape(shape)
    blocks = pad(matrix, rows * height, columns * width).reshape(rows, height, columns, width)
    groups = namespace(matrix).permute_dims(blocks, (1, 3, 0, 2))
    return groups.reshape(-1).reshape(height * width, rows, columns)  # flattening makes it dense


def from_groups(groups: Array, grid: Grid, shape: Shape) -> Array:
    (height, width), (rows, columns) = grid.group_shape(shape), grid.scale_shape(shape)
    blocks = groups.reshape(height, width, rows, columns)
    matrix = namespace(groups).permute_dims(blocks, (2, 0, 3, 1)).reshape(rows * height, -1)
    return matrix[: shape[0], : shape[1]]


def extremes(groups: Array) -> tuple[Array, Array]:
    """Each group's range, widened to include zero."""
    xp = namespace(groups)
    return xp.min(groups, axis=0).clip(None, 0), xp.max(groups, axis=0).clip(0, None)


def second_scale(amax: Array, grid: Grid) -> Array:
    """The factor that puts the largest group's scale at the top of E4M3."""
    second = amax / asarray_like(amax, grid.number.max * E4M3.max, "float32")
    return namespace(amax).where(amax == 0, 1.0, second.clip(2.0**-117, None))


def fit_range(low: Array, high: Array, grid: Grid, second: Array | None = None) -> Fit:
    """The scales that cover `low..high`. An all-zero group gets scale 1, if a code means zero."""
    xp, number = namespace(low), grid.number
    amax = xp.maximum(-low, high)
    # Divisors are arrays, because on a GPU torch multiplies by a Python number's reciprocal.
    span = asarray_like(low, number.max - number.min, "float32")
    if grid.zero_point:
        scale = high / span - low / span
    elif grid.fit == "mx":  # amax's power of two, doubled from a significand of 1.75
        scale = bitcast((bitcast(amax, "int32") + (1 << 21)) & EXPONENT_FIELD, "float32")
        scale = scale / number.top_binade
    else:
        top = span / 2 if grid.fit == "range" else asarray_like(low, number.max, "float32")
        scale = amax / (top if second is None else top * second)
    if not number.levels or 0 in number.levels:
        scale = xp.where(amax == 0, 1.0, scale)
    scale = round_scale(scale, grid.scale)
    zero = number.round(number.min - low / scale) if grid.zero_point else None
    return Fit(scale, zero, second)


def snap(values: Array, fit: Fit, grid: Grid) -> Array:
    """The nearest codes, as float32 values."""
    scaled = values / fit.step
    return grid.number.round(scaled if fit.zero is None else scaled + fit.zero)


def restore(codes: Array, fit: Fit) -> Array:
    """What the result of `snap` stands for."""
    return (codes if fit.zero is None else codes - fit.zero) * fit.step
