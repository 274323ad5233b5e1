"""`codec` in Triton, step for step. One program reads a square tile once and makes both copies.

Magnitudes are compared as integers, which puts NaN above infinity on every device.
"""
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from qregistry.kernels.cuda.floats import (
    EXPONENT,
    binade,
    copy_sign,
    decode_e8m0,
    from_bits,
    round_magnitude,
    to_bits,
)

from . import codec

TILE = tl.constexpr(64)
TOP, FLOAT_MAX = tl.constexpr(codec.TOP), tl.constexpr(codec.FLOAT_MAX)
MIXER_0, MIXER_1 = map(tl.constexpr, codec.MIXERS)
FLIPS = tl.constexpr(sum(1 << i for i, sign in enumerate(codec.SIGNS) if sign < 0))


@triton.jit
def measure(X, ROW_AMAX, COLUMN_AMAX, R, C, SIGNED: tl.constexpr, POW_2: tl.constexpr):
    """Raise the two largest magnitudes, before and after the transform. They start at zero."""
    top, left = _corner(C)
    tile = _load(X, _span(top), _span(left), R, C)
    _raise(ROW_AMAX, tile, POW_2)
    if COLUMN_AMAX is not None:
        _raise(COLUMN_AMAX, _transform(tl.trans(tile), SIGNED), POW_2)


@triton.jit
def quantize(
    X, R, C, FLIPPED,
    ROW_OUT, ROW_SCALES, ROW_AMAX, ROW_PAIRS, ROW_KEY,
    COLUMN_OUT, COLUMN_SCALES, COLUMN_AMAX, COLUMN_PAIRS, COLUMN_KEY,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, STOCHASTIC: tl.constexpr,
    RHT: tl.constexpr, SIGNED: tl.constexpr,
):  # fmt: skip
    """X [R, C] to copies [R, C] and [C, FLIPPED]: codes with `SCALES`, or else `code * scale`."""
    top, left = _corner(C)
    tile = _load(X, _span(top), _span(left), R, C)
    if ROW_OUT is not None:
        _copy(
            tile, top, left, R, C, ROW_OUT, ROW_SCALES, ROW_AMAX, ROW_PAIRS, ROW_KEY,
            HEIGHT, WIDTH, STOCHASTIC,
        )  # fmt: skip
    if COLUMN_OUT is not None:
        tile = tl.trans(tile)
        if RHT:
            tile = _transform(tile, SIGNED)
        _copy(
            tile, left, top, C, FLIPPED, COLUMN_OUT, COLUMN_SCALES, COLUMN_AMAX, COLUMN_PAIRS,
            COLUMN_KEY, HEIGHT, WIDTH, STOCHASTIC,
        )  # fmt: skip


@triton.jit
def expand(CODES, SCALES, OUT, R, C, PAIRS, WIDTH: tl.constexpr):
    top, left = _corner(C)
    pairs = _load(CODES, _span(top), _span(left, 2), R, PAIRS).to(tl.int32)
    bits = _load(SCALES, _span(top), _span(left, WIDTH), R, tl.cdiv(C, WIDTH)).to(tl.int32)
    codes = tl.interleave(pairs & 15, pairs >> 4)
    # A small float's bits, placed in a float32, are its value over a power of two.
    values = from_bits(((codes & 7) << 22) | ((codes & 8) << 28)) * 2.0**126
    scales = decode_e8m0(bits) if WIDTH == 32 else from_bits(bits << 20) * 2.0**120
    values = tl.reshape(values, (TILE, TILE // WIDTH, WIDTH)) * scales[:, :, None]
    _store(OUT, _span(top), _span(left), R, C, tl.reshape(values, (TILE, TILE)))


@triton.jit
def finish(SUMS, A, B, BIAS, OUT, R, C):
    top, left = _corner(C)
    rows, columns = _span(top), _span(left)
    factor = tl.div_rn(tl.load(A), TOP) * tl.div_rn(tl.load(B), TOP)
    result = _load(SUMS, rows, columns, R, C).to(tl.float32) * factor
    if BIAS is not None:
        result += tl.load(BIAS + columns, columns < C, 0).to(tl.float32)[None, :]
    _store(OUT, rows, columns, R, C, result)


@triton.jit
def _copy(
    tile, top, left, R, C, OUT, SCALES, AMAX, PAIRS, KEY,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, STOCHASTIC: tl.constexpr,
):  # fmt: skip
    BLOCKS: tl.constexpr = TILE // WIDTH
    rows, columns = _span(top), _span(left)
    blocks = tl.reshape(tile, (TILE, BLOCKS, WIDTH)).to(tl.float32)
    largest = tl.max(to_bits(blocks) & 0x7FFFFFFF, 2)
    if HEIGHT > 1:
        tall = tl.max(tl.reshape(largest, (TILE // HEIGHT, HEIGHT, BLOCKS)), 1, keep_dims=True)
        tall = tl.broadcast_to(tall, (TILE // HEIGHT, HEIGHT, BLOCKS))
        largest = tl.reshape(tall, (TILE, BLOCKS))
    scales, scale_bits, factors = _fit(from_bits(largest), AMAX, WIDTH == 32, STOCHASTIC)
    scaled = blocks * factors[:, :, None]
    size = tl.minimum(tl.maximum(tl.abs(scaled), 0.0), 6.0)  # this maximum turns NaN into 0
    if STOCHASTIC:  # inverting the exponent's bits of a power of two p gives 2 / p
        power = binade(size, 0)
        noise = tl.reshape(_noise(rows, columns, KEY), (TILE, BLOCKS, WIDTH))
        size = tl.floor(size * from_bits(power ^ EXPONENT) + noise) * (from_bits(power) * 0.5)
    nearest, codes = round_magnitude(size, 1, 0)
    if SCALES is None:
        size = size if STOCHASTIC else nearest
        values = copy_sign(size, scaled) * scales[:, :, None]
        _store(OUT, rows, columns, R, C, tl.reshape(values, (TILE, TILE)))
    else:
        codes = tl.where(scaled < 0, codes | 8, codes)
        even, odd = tl.split(tl.reshape(codes, (TILE, TILE // 2, 2)))
        _store(OUT, rows, _span(left, 2), R, PAIRS, even | (odd << 4))
        height = tl.cdiv(R, HEIGHT) * HEIGHT
        _store(SCALES, rows, _span(left, WIDTH), height, tl.cdiv(C, WIDTH), scale_bits)


@triton.jit
def _fit(largest, AMAX, MXFP4: tl.constexpr, STOCHASTIC: tl.constexpr):
    """Each block's scale, its bits, and the factor on its values."""
    wanted = tl.div_rn(largest, 6.0)
    if MXFP4:
        bits = (tl.minimum(to_bits(wanted), EXPONENT) + 0x7FFFFF) >> 23
        bits = tl.where(to_bits(wanted) > 1 << 22, bits, 0)
        scales = decode_e8m0(bits)
        factors = tl.div_rn(1.0, scales)
    else:
        gain = _at_most(tl.div_rn(TOP, tl.load(AMAX)), FLOAT_MAX)
        gain = tl.where(gain == 0, 1.0, gain)
        wanted = _at_most(wanted * gain, 448.0)
        if STOCHASTIC:
            power = binade(wanted, -6)
            wanted = tl.ceil(wanted * (from_bits(power ^ EXPONENT) * 4)) * (
                from_bits(power) * 0.125
            )
        scales, bits = round_magnitude(wanted, 3, -6)
        bits = tl.where(scales != scales, 0x7F, bits)
        factors = _at_most(tl.div_rn(1.0, scales * tl.div_rn(1.0, gain)), FLOAT_MAX)
    return scales, bits, factors


@triton.jit
def _transform(tile, SIGNED: tl.constexpr):
    i, j = tl.arange(0, 16)[:, None], tl.arange(0, 16)[None, :]
    negative = 0x6996 >> (i & j)  # bit n of this constant is the parity of n
    if SIGNED:
        negative ^= FLIPS >> i
    matrix = tl.where(negative & 1 == 1, -0.25, 0.25).to(tile.dtype)
    rotated = tl.dot(tl.reshape(tile, (TILE * TILE // 16, 16)), matrix, input_precision="ieee")
    return tl.reshape(rotated.to(tile.dtype), (TILE, TILE))


@triton.jit
def _noise(rows, columns, KEY):
    bits = _mix(_mix(rows ^ KEY)[:, None] + columns[None, :])
    return from_bits((bits >> 9) & 0x7FFF80 | 0x3F800040) - 1.0


@triton.jit
def _mix(bits):
    bits = bits.to(tl.uint32, bitcast=True)
    bits = (bits ^ (bits >> 16)) * MIXER_0
    return ((bits ^ (bits >> 16)) * MIXER_1).to(tl.int32, bitcast=True)


@triton.jit
def _raise(AMAX, tile, POW_2: tl.constexpr):
    largest = tl.max(to_bits(tile.to(tl.float32)) & 0x7FFFFFFF)
    if POW_2:
        second = tl.maximum(to_bits(tl.div_rn(from_bits(largest), TOP)), 1 << 23)
        second = (tl.minimum(second, EXPONENT) + 0x7FFFFF) & EXPONENT
        largest = to_bits(from_bits(second) * TOP)
    tl.atomic_max(AMAX.to(tl.pointer_type(tl.int32)), largest, sem="relaxed")


@triton.jit
def _corner(C):
    """This program's place, counted in tiles."""
    return tl.program_id(0) // tl.cdiv(C, TILE), tl.program_id(0) % tl.cdiv(C, TILE)


@triton.jit
def _span(place, STEP: tl.constexpr = 1):
    """A tile's indices along an axis that has one index for every `STEP` values."""
    return place * (TILE // STEP) + tl.arange(0, TILE // STEP)


@triton.jit
def _load(X, rows, columns, R, C):
    inside = (rows < R)[:, None] & (columns < C)[None, :]
    return tl.load(X + rows.to(tl.int64)[:, None] * C + columns[None, :], inside, 0)


@triton.jit
def _store(OUT, rows, columns, R, C, values):
    inside = (rows < R)[:, None] & (columns < C)[None, :]
    tl.store(OUT + rows.to(tl.int64)[:, None] * C + columns[None, :], values, inside)


@triton.jit
def _at_most(values, limit):
    return tl.minimum(values, limit, propagate_nan=tl.PropagateNan.ALL)
