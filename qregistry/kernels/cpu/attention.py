"""Queries that share a key head, over cached tokens that are packed or float.

A result is a part: for each query its weighted values, then the weights' sum and the largest
logit. Parts over different tokens are then merged.
"""

from typing import NamedTuple

import numpy as np
from numba import njit

from .attention_tiles import LOWEST, QUERIES, TILE, Tiles
from .generated import call
from .memory import ITEM_SIZES, address_of, aligned, from_bits, keep, view, widen
from .vectors import LANES

BAND = 4 * TILE  # tokens whose logits are held at a time
LEAD = 2 * TILE  # tokens by which prefetching is ahead
STRIDE = BAND + LANES  # the gap keeps rows of logits in different cache sets
TINY = np.float32(2.0**-126)
f32 = np.float32

exact = njit(error_model="numpy", fastmath=False)
summing = njit(error_model="numpy", fastmath={"reassoc", "contract"})


class RawBuffer(NamedTuple):
    """Keys or values by address: `codes` is [rows, capacity, size], of a type in `memory.TYPES`.

    Attributes:
        fields: bfloat16 [rows, capacity, field_count]: nothing, a scale, or a scale and an offset.
        nibbles: 1 if a byte holds two codes, else 0.
    """

    codes: int
    fields: int
    capacity: int
    size: int
    kind: int
    nibbles: int
    field_count: int


@exact
def _address(buffer: RawBuffer, token: int) -> int:
    return buffer.codes + (token * buffer.size * ITEM_SIZES[buffer.kind] >> buffer.nibbles)


@exact
def load_codes(buffer: RawBuffer, token: int, count: int, scratch: np.ndarray) -> None:
    """The codes of some tokens, as floats [count, size] at the start of `scratch`."""
    out = scratch[: count * buffer.size]
    if buffer.nibbles:
        pairs = view(_address(buffer, token), len(out) // 2, np.int8)
        for i in range(len(pairs)):
            out[2 * i], out[2 * i + 1] = np.int8(pairs[i] << 4) >> 4, pairs[i] >> 4
    else:
        widen(buffer.codes, token * buffer.size, buffer.kind, out)


@exact
def load_fields(buffer: RawBuffer, token: int, scales: np.ndarray, offsets: np.ndarray) -> None:
    stride, count = buffer.field_count, len(scales)
    bits = view(buffer.fields + token * stride * 2, count * stride, np.int16)
    for t in range(count):
        scales[t] = from_bits(bits[t * stride] << 16) if stride else 1
    for t in range(count):
        offsets[t] = from_bits(bits[2 * t + 1] << 16) if stride == 2 else 0


@njit(inline="always")
def _up(count: int, multiple: int) -> int:
    return (count + multiple - 1) // multiple * multiple


@summing
def attend_tokens(
    tiles: Tiles, keys: RawBuffer, values: RawBuffer, token: int, count: int,
    queries: np.ndarray, visible: np.ndarray, bias: int, out: np.ndarray,
) -> None:  # fmt: skip
    """The part `out` [queries, size + 2], over `count` tokens from `token` on.

    The queries are scaled. `visible` [queries, 2] has the start and the stop of each one's tokens,
    and `bias` is float32 [count] to add to all logits, or 0.

    Tiles read whole vectors. Where those would pass the end of a head or of the cache, they read a
    copy, and what they compute from its padding is never used.
    """
    rows, size = _up(len(queries), QUERIES), keys.size
    width = _up(values.size, LANES)
    tile_size = _up(TILE * max(size, values.size) + TILE * LANES, LANES)
    memory = aligned(2 * tile_size + 5 * BAND + rows * (STRIDE + width + LANES + size))
    tile = address_of(memory)
    turned = tile + 4 * tile_size
    fields = turned + 4 * tile_size
    logits = fields + 4 * 5 * BAND
    sums = logits + 4 * rows * STRIDE
    padded = sums + 4 * rows * (width + LANES)
    _clear(sums, rows * (width + LANES + size))
    _clear(fields, 5 * BAND)
    state, own = view(sums, (rows, width + LANES), f32), view(padded, (rows, size), f32)
    for q in range(len(queries)):
        total = f32(0)
        for i in range(size):
            own[q, i] = queries[q, i]
            total += queries[q, i]
        state[q, width + 1], state[q, width + 2] = LOWEST, total

    per_token, floats = view(fields, (5, BAND), f32), view(tile, tile_size, f32)
    is_direct = tiles.transpose_cached != 0 and size % LANES == 0 and values.size == width
    for band in range(0, count, BAND):
        length, first = min(BAND, count - band), token + band
        for t in range(0, length, TILE):
            tokens = min(TILE, length - t)
            columns = _up(tokens, LANES)
            function, source = tiles.transpose_cached, _address(keys, first + t)
            if not (is_direct and tokens == columns):
                function, source = tiles.transpose, tile
                load_codes(keys, first + t, tokens, floats)
                _clear(tile + 4 * tokens * size, (columns - tokens) * size + LANES)
            ahead, extent = _ahead(keys, first, values, first, t, length)
            half = extent // 2
            call(function, (source, size, columns, turned, ahead, half))
            operands = padded, size, turned, TILE, logits + 4 * t, STRIDE
            call(tiles.multiply, (*operands, rows, size, columns, 0, ahead + half, half))
        load_fields(keys, first, per_token[0, :length], per_token[1, :length])
        load_fields(values, first, per_token[2, :length], per_token[3, :length])
        if bias:
            widen(bias, band, np.int64(0), per_token[4, :length])
        where = address_of(visible), band, length, fields, BAND
        call(tiles.softmax, (logits, STRIDE, len(queries), *where, sums, width))
        for t in range(0, length, TILE):
            tokens = min(TILE, length - t)
            function, source = tiles.multiply_cached, _address(values, first + t)
            if not (is_direct and rows <= 2 * QUERIES):  # more of them repay converting just once
                function, source = tiles.multiply, tile
                load_codes(values, first + t, tokens, floats)
            following = _ahead(values, first, keys, first + BAND, t, length)
            operands = logits + 4 * t, STRIDE, source, values.size, sums, width + LANES
            call(function, (*operands, rows, tokens, width, 1, *following))

    for q in range(len(queries)):
        for i in range(values.size):
            out[q, i] = state[q, i]
        out[q, values.size], out[q, values.size + 1] = state[q, width], state[q, width + 1]
    keep(memory)


@exact
def _clear(address: int, count: int) -> None:
    """Also where the result is never used, since subnormal rubbish would be slow."""
    floats = view(address, count, f32)
    for i in range(count):
        floats[i] = 0


@exact
def _ahead(
    buffer: RawBuffer, first: int, then: RawBuffer, then_first: int, t: int, length: int
) -> tuple[int, int]:
    """The address and the size of the tile to fetch at token `t` of a band, or of the next."""
    beyond = t + LEAD - _up(length, TILE)
    source, token = (buffer, first + t + LEAD) if beyond < 0 else (then, then_first + beyond)
    start = _address(source, token)
    return start, _address(source, token + TILE) - start


@summing
def merge(parts: np.ndarray) -> np.ndarray:
    """The outputs [queries, size], from parts [count, queries, size + 2]."""
    count, queries, width = parts.shape
    size = width - 2
    out, weights = np.zeros((queries, size), f32), np.empty(count, f32)
    for q in range(queries):
        top, total = f32(-np.inf), f32(0)
        for part in range(count):
            top = max(top, parts[part, q, size + 1])
        for part in range(count):
            below = parts[part, q, size + 1] - top
            weights[part] = np.exp(below) if below else 1
            total += weights[part] * parts[part, q, size]
        for part in range(count):
            weight = weights[part] / max(total, TINY)
            for i in range(size):
                out[q, i] += weight * parts[part, q, i]
    return out
