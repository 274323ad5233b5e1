"""The training recipes' variant of the FP4 codec, on numpy, torch and CuPy arrays.

Groups, rounding, codes and the Hadamard matrix are those of inference. Three things differ, and
each changes bytes: values are multiplied by a reciprocal instead of divided (`_fit`), a scale may
be zero (`_fit`), and -0.0 has no sign (`encode`).
"""

from collections.abc import Callable
from dataclasses import replace
from functools import wraps
from typing import Generic, NamedTuple, ParamSpec, TypeVar

import array_api_compat
import numpy as np

from qregistry.base.arrays import (
    FLOATS,
    Array,
    asarray_like,
    bitcast,
    cast,
    ceil_div,
    dtype_name,
    namespace,
    pad,
)
from qregistry.base.errors import QuantizationError
from qregistry.numerics.elements import (
    E2M1,
    E4M3,
    EXPONENT_FIELD,
    Element,
    decode_scale,
    encode_scale,
    round_scale,
)
from qregistry.numerics.hadamard import rotate
from qregistry.numerics.quantizers.grid import from_groups, to_groups
from qregistry.numerics.scheme import Grid, Scheme
from qregistry.numerics.weight import QuantizedWeight

from .params import Quantizer

RHT = 16
SIGNS = (1, 1, 1, -1, 1, -1, -1, -1, -1, -1, -1, 1, -1, 1, -1, -1)
TOP = E2M1.max * E4M3.max  # what a tensor's largest magnitude is mapped to
FLOAT_MAX = float(np.finfo(np.float32).max)
MIXERS = (0x21F0AAAD, 0x735A2D97)  # of a 32-bit integer hash with good avalanche

P = ParamSpec("P")
T = TypeVar("T")


def quietly(function: Callable[P, T]) -> Callable[P, T]:
    """Infinity and NaN are no errors here: they must reach the loss scaler."""

    @wraps(function)  # before numpy 2, `errstate` is not safe as a decorator across threads
    def quiet(*args: P.args, **kwargs: P.kwargs) -> T:
        with np.errstate(all="ignore"):
            return function(*args, **kwargs)

    return quiet


class PackedOperand(NamedTuple, Generic[T]):
    """One quantized copy of a matrix [R, C]. A value is `code * scale * amax / 2688`.

    Attributes:
        codes: uint8 [R, ceil(C / 2)]; the even column is in the low half of a byte.
        scales: uint8 E4M3 or E8M0 bits, one per block of a row, for R padded to whole tiles.
        amax: float32 [1], the largest magnitude. MXFP4 has no such factor, and holds 2688.
    """

    codes: T
    scales: T
    amax: T


def quantize(
    values: Array, quantizer: Quantizer, seed: int = 0
) -> tuple[PackedOperand[Array] | None, PackedOperand[Array] | None]:
    """The rowwise and the columnwise copy of an array, whose leading axes are flattened."""
    if dtype_name(values) not in FLOATS or values.ndim < 2 or 0 in values.shape:
        raise QuantizationError(
            f"a {', '.join(FLOATS)} array with values along two or more axes is expected, not "
            f"{dtype_name(values)} {list(values.shape)}"
        )
    matrix = values.reshape(-1, values.shape[-1])
    row_key, column_key = keys(seed)
    return (
        encode(matrix, quantizer, row_key) if quantizer.rowwise else None,
        encode(flip(matrix, quantizer), quantizer, column_key) if quantizer.columnwise else None,
    )


def keys(*seed: int) -> list[int]:
    """Unrelated 31-bit keys for the noise of the two copies."""
    return (np.random.SeedSequence(seed).generate_state(2) >> 1).tolist()


def flipped_width(rows: int, quantizer: Quantizer | None) -> int:
    """The transform mixes zeros that fill the last block with values, so those columns stay."""
    return ceil_div(rows, RHT) * RHT if quantizer and quantizer.with_rht else rows


@quietly
def flip(matrix: Array, quantizer: Quantizer) -> Array:
    """What the columnwise copy holds: the transpose, transformed if so asked, in the same type."""
    if not quantizer.with_rht:
        return matrix.T
    rows, columns = matrix.shape
    blocks = pad(cast(matrix, "float32").T, columns, flipped_width(rows, quantizer))
    rotated = transform(blocks.reshape(-1, RHT), quantizer).reshape(columns, -1)
    return namespace(matrix).astype(rotated, matrix.dtype)


def transform(blocks: Array, quantizer: Quantizer) -> Array:
    """The random Hadamard transform of float32 [any, 16]."""
    signs = asarray_like(blocks, SIGNS, "float32") if quantizer.with_random_sign_mask else 1
    return rotate(blocks * signs, RHT)


@quietly
def encode(matrix: Array, quantizer: Quantizer, key: int = 0) -> PackedOperand[Array]:
    xp, grid = namespace(matrix), quantizer.grid
    rows, columns = matrix.shape
    height, width = grid.group
    whole = ceil_div(rows, height) * height, ceil_div(columns, width) * width
    groups = to_groups(pad(cast(matrix, "float32"), *whole), grid)
    scales, factors, amax = _fit(xp.max(abs(groups), axis=0), quantizer)
    scaled = from_groups(groups * factors, grid, whole)[:rows, : columns + columns % 2]
    scaled = xp.where(abs(scaled) > 0, scaled, 0.0).clip(E2M1.min, E2M1.max)  # no NaN, no -0.0
    if quantizer.stochastic_rounding:
        step = _spacing(scaled, E2M1)
        scaled = xp.copysign(xp.floor(abs(scaled) / step + _noise(scaled, key)) * step, scaled)
    codes = E2M1.encode(E2M1.round(scaled))
    bits = xp.where(xp.isnan(scales), 0x7F, encode_scale(scales, grid.scale))
    return PackedOperand(
        codes[:, ::2] | (codes[:, 1::2] << 4), xp.repeat(bits, height, axis=0), amax
    )


def row_grid(quantizer: Quantizer) -> Grid:
    """The grid of a packed copy, in which each row repeats its tile's scale."""
    return replace(quantizer.grid, group=(1, quantizer.quant_tile_shape[1]))


def unpack(packed: PackedOperand[Array], quantizer: Quantizer, columns: int) -> QuantizedWeight:
    """The same numbers in the form that inference and checkpoints use."""
    xp, grid = namespace(packed.codes), row_grid(quantizer)
    rows = len(packed.codes)
    codes = xp.stack([packed.codes & 15, packed.codes >> 4], axis=-1).reshape(rows, -1)
    second = xp.tile(packed.amax / asarray_like(packed.amax, TOP, "float32"), (rows,))
    return QuantizedWeight(
        Scheme(grid, algorithm="rtn"),
        codes[:, :columns],
        decode_scale(packed.scales[:rows], grid.scale),
        second_scale=second if grid.second_scale else None,
    )


@quietly
def expand(packed: PackedOperand[Array], quantizer: Quantizer, columns: int) -> Array:
    """`code * scale` as float32. It has six significant bits, so bfloat16 holds it too."""
    return replace(unpack(packed, quantizer, columns), second_scale=None).values()


def _fit(largest: Array, quantizer: Quantizer) -> tuple[Array, Array, Array]:
    """From each tile's largest magnitude: its scale, the factor on its values, and `amax`."""
    xp = namespace(largest)
    # Arrays, because on a GPU torch multiplies by a Python number's reciprocal.
    one, six, top, limit = asarray_like(largest, [[1], [E2M1.max], [TOP], [FLOAT_MAX]], "float32")
    wanted = largest / six
    if quantizer.pow_2_scales:
        scales = xp.where(wanted > 2.0**-127, round_scale(wanted, "e8m0"), 2.0**-127)
        scales = xp.where(xp.isfinite(wanted), scales, np.inf)
        return scales, one / scales, top
    amax = xp.max(largest).reshape(1)
    if quantizer.pow_2_second_scale:
        amax = xp.where(xp.isfinite(amax), round_scale(amax / top, "e8m0") * top, np.inf)
    gain = xp.minimum(top / amax, limit)
    gain = xp.where(gain == 0, one, gain)
    wanted = wanted * gain
    if quantizer.stochastic_rounding:  # upwards: a clipped value would be biased
        step = _spacing(wanted.clip(None, E4M3.max), E4M3)
        wanted = xp.ceil(wanted / step) * step
    scales = E4M3.round(wanted)
    return scales, xp.minimum(one / (scales * (one / gain)), limit), amax


def _spacing(values: Array, element: Element) -> Array:
    """The distance between the two numbers of a float type that lie around each value."""
    binade = bitcast(bitcast(values, "int32") & EXPONENT_FIELD, "float32")
    return binade.clip(2.0**element.min_exponent, None) * 2.0**-element.mantissa


def _noise(like: Array, key: int) -> Array:
    """Uniform in (0, 1): a hash of the key and the position, so every device draws the same."""
    xp, device = namespace(like), array_api_compat.device(like)
    row, column = (xp.arange(size, dtype=xp.int32, device=device) for size in like.shape)
    bits = _mix(_mix(row ^ key)[:, None] + column)
    return (cast((bits >> 16) & 0xFFFF, "float32") + 0.5) * 2.0**-16


def _mix(bits: Array) -> Array:
    for mixer in MIXERS:
        bits = (bits ^ ((bits >> 16) & 0xFFFF)) * mixer
    return bits
