"""The cache's CPU kernels. A row is one head of one sequence.

A `table` is the address of a codec's float32 [heads, 2, size], and `kind` is the floats' type.
One compilation serves every type of cache.
"""

import math

import numpy as np
from numba import prange

from qregistry.kernels.cpu.attention import (
    TINY,
    RawBuffer,
    attend_tokens,
    exact,
    f32,
    load_codes,
    load_fields,
    merge,
    summing,
)
from qregistry.kernels.cpu.attention_tiles import TILE, Tiles
from qregistry.kernels.cpu.compiling import kernel
from qregistry.kernels.cpu.memory import BFLOAT16, E4M3, INT8, address_of, narrow, view, widen

SPAN = 512  # tokens in one task
NO_MASK, BOOLEAN = -1, INT8


@exact
def head_table(table: int, head: int, size: int) -> np.ndarray:
    return view(table + head * size * 8, 2 * size, f32).reshape(2, size)


@exact
def _butterflies(source: np.ndarray, out: np.ndarray) -> None:
    upper = out[len(source) // 2 :]
    for i in range(len(source) // 2):
        a, b = source[2 * i], source[2 * i + 1]
        out[i], upper[i] = a + b, a - b


@exact
def _rotate(values: np.ndarray, spare: np.ndarray, size: int) -> None:
    """Each pass turns the lowest bit of the index into the highest, so loops stay long."""
    block = size & -size
    source, other = values, spare[: len(values)]
    for _ in range(int(math.log2(block) + 0.5)):
        _butterflies(source, other)
        source, other = other, source
    if source.ctypes.data != spare.ctypes.data:
        for i in range(len(source)):
            spare[i] = source[i]
    norm, count = f32(block**-0.5), len(values) // block
    turned = spare[: len(values)].reshape(block, count)
    out = values.reshape(count, block)
    for i in range(count):
        for j in range(block):
            out[i, j] = turned[j, i] * norm


@summing
def _reflect(values: np.ndarray, mirror: np.ndarray) -> None:
    rows = values.reshape(-1, len(mirror))
    for t in range(len(rows)):
        along = f32(0)
        for i in range(len(mirror)):
            along += rows[t, i] * mirror[i]
        for i in range(len(mirror)):
            rows[t, i] -= along * mirror[i]


@exact
def _to_bfloat16(value: float) -> np.float32:
    bits = f32(value).view(np.int32)
    return np.int32((bits + 0x7FFF + (bits >> 16 & 1)) & -0x10000).view(f32)


@exact
def _fit(values: np.ndarray, bottom: float, top: float, has_offset: bool) -> tuple:
    """The scale and the offset that bring a token within the codes' range."""
    low = high = values[0]
    for value in values:
        low = value if value < low else low
        high = value if value > high else high
    offset = _to_bfloat16(low - bottom * ((high - low) / (top - bottom))) if has_offset else f32(0)
    scale = max((high - offset) / top, (low - offset) / bottom)
    return _to_bfloat16(TINY if scale < TINY else scale), offset


@exact
def _store(buffer: RawBuffer, token: int, values: np.ndarray) -> None:
    """As `Element.round` and `Element.encode` do, for values within range."""
    width = buffer.size >> buffer.nibbles
    codes = view(buffer.codes + token * width, width, np.uint8)
    if buffer.kind == E4M3:
        for i in range(width):
            bits = f32(values[i]).view(np.int32)
            magic = np.maximum(bits & 0x7F800000, 121 << 23) + (20 << 23)
            steps = f32(abs(values[i]) + np.int32(magic).view(f32)).view(np.int32) - magic
            codes[i] = steps + ((magic >> 23) - 141 << 3) | bits >> 24 & 128
    elif buffer.nibbles:
        for i in range(width):
            low, high = np.int32(np.rint(values[2 * i])), np.int32(np.rint(values[2 * i + 1]))
            codes[i] = low & 15 | high << 4
    else:
        for i in range(width):
            codes[i] = np.int32(np.rint(values[i]))


@exact
def pack(
    buffer: RawBuffer, table: np.ndarray, limits: tuple, token: int,
    values: np.ndarray, spare: np.ndarray,
) -> None:  # fmt: skip
    """Store one token, whose floats are lost. `limits` are the lowest and the highest code."""
    size, stored = buffer.size, buffer.field_count
    bottom, top = f32(limits[0]), f32(limits[1])
    for i in range(size):
        values[i] /= table[0, i]
    if stored:
        _rotate(values, spare, size)
        _reflect(values, table[1])
        spare[0], spare[1] = scale, offset = _fit(values, bottom, top, stored == 2)
        narrow(spare[:stored], buffer.fields, token * stored, np.int64(BFLOAT16))
        for i in range(size):
            values[i] = min(max((values[i] - offset) / scale, bottom), top)
    else:
        for i in range(size):
            values[i] = min(max(values[i] + table[1, i], bottom), top)
    _store(buffer, token, values)


@kernel()
def append(
    buffer: RawBuffer, table: int, limits: tuple, stop: int, new: int, shape: tuple, kind: int
) -> None:
    """`new` has this `shape`."""
    batch, heads, count, size = shape
    values, spare = np.empty(size, f32), np.empty(size + 2, f32)
    for row in range(batch * heads):
        own = head_table(table, row % heads, size)
        for t in range(count):
            widen(new, (row * count + t) * size, kind, values)
            pack(buffer, own, limits, row * buffer.capacity + stop + t, values, spare)


@exact
def restore(buffer: RawBuffer, table: np.ndarray, rows: np.ndarray, spare: np.ndarray) -> None:
    if buffer.field_count:
        _reflect(rows.reshape(-1), table[1])
        _rotate(rows.reshape(-1), spare, buffer.size)
    for t in range(len(rows)):
        for i in range(buffer.size):
            zero = f32(0) if buffer.field_count else table[1, i]
            rows[t, i] = (rows[t, i] - zero) * table[0, i]


@exact
def _read_span(buffer: RawBuffer, table: np.ndarray, token: int, count: int, to: tuple) -> None:
    out, position, kind = to
    size = buffer.size
    scratch, spare = np.empty(TILE * size, f32), np.empty(TILE * size, f32)
    scales, offsets = np.empty(count, f32), np.empty(count, f32)
    load_fields(buffer, token, scales, offsets)
    for base in range(0, count, TILE):
        rows = scratch[: min(TILE, count - base) * size].reshape(-1, size)
        load_codes(buffer, token + base, len(rows), scratch)
        if buffer.field_count:
            for t in range(len(rows)):
                scale, offset = scales[base + t], offsets[base + t]
                for i in range(size):
                    rows[t, i] = rows[t, i] * scale + offset
        restore(buffer, table, rows, spare)
        narrow(rows.reshape(-1), out, (position + base) * size, kind)


@kernel(parallel=True)
def read(buffer: RawBuffer, table: int, start: int, out: int, shape: tuple, kind: int) -> None:
    batch, heads, length, size = shape
    spans = -(-length // SPAN)
    for task in prange(batch * heads * spans):
        row, first = np.int64(task) // spans, np.int64(task) % spans * SPAN
        token, count = row * buffer.capacity + start + first, min(SPAN, length - first)
        own = head_table(table, row % heads, size)
        _read_span(buffer, own, token, count, (out, row * length + first, kind))


@exact
def meet(keys: RawBuffer, table: np.ndarray, queries: np.ndarray, spare: np.ndarray) -> None:
    """Make queries as the codes meet them. A static zero point adds the same to every logit."""
    for g in range(len(queries)):
        for i in range(keys.size):
            queries[g, i] *= table[0, i]
    if keys.field_count:
        _rotate(queries.reshape(-1), spare, keys.size)
        _reflect(queries.reshape(-1), table[1])


@exact
def _queries(
    keys: RawBuffer, table: int, query: int, shape: tuple, kind: int, scale: float
) -> np.ndarray:
    (batch, heads, group), size = shape, keys.size
    out, spare = np.empty((batch * heads, group, size), f32), np.empty(group * size, f32)
    flat = out.reshape(-1)
    widen(query, np.int64(0), kind, flat)
    for i in range(len(flat)):
        flat[i] *= f32(scale)
    for row in range(len(out)):
        meet(keys, head_table(table, row % heads, size), out[row], spare)
    return out


@exact
def _biases(masking: tuple, batch: int, length: int) -> np.ndarray:
    kind, mask, stride = masking
    out = np.zeros((batch, length), f32)
    for row in range(batch):
        if kind != NO_MASK:
            widen(mask, row * stride, kind, out[row])
        if kind == BOOLEAN:
            for t in range(length):
                out[row, t] = 0 if out[row, t] else -np.inf
    return out


@exact
def _attend_span(
    tiles: Tiles, keys: RawBuffer, values: RawBuffer, token: int,
    queries: np.ndarray, bias: np.ndarray, out: np.ndarray,
) -> None:  # fmt: skip
    visible = np.zeros((len(queries), 2), np.int64)
    visible[:, 1] = len(bias)
    attend_tokens(tiles, keys, values, token, len(bias), queries, visible, address_of(bias), out)


@kernel(parallel=True)
def attend(
    tiles: Tiles, keys: RawBuffer, key_table: int, values: RawBuffer, value_table: int,
    start: int, length: int,
    query: int, shape: tuple, kind: int, masking: tuple, scale: float, out: int,
) -> None:  # fmt: skip
    """The queries' `shape` is (batch, key heads, group); `masking` is (kind, address, stride).

    A task takes `SPAN` tokens, however many threads there are, so that results repeat.
    """
    batch, heads, group = shape
    queries = _queries(keys, key_table, query, shape, kind, scale)
    biases, spans = _biases(masking, batch, length), -(-length // SPAN)
    parts = np.empty((batch * heads, spans, group, values.size + 2), f32)
    for task in prange(batch * heads * spans):
        row, index = np.int64(task) // spans, np.int64(task) % spans
        token = row * keys.capacity + start + index * SPAN
        bias = biases[row // heads, index * SPAN :][:SPAN]
        _attend_span(tiles, keys, values, token, queries[row], bias, parts[row, index])
    spare = np.empty(group * values.size, f32)
    for i in range(batch * heads):
        merged = merge(parts[i])
        restore(values, head_table(value_table, i % heads, values.size), merged, spare)
        narrow(merged.reshape(-1), out, i * merged.size, kind)
