"""The cache's CPU kernels. A row is one head of one sequence.

A form is (bits, the codes' type, fields, the lowest code, the highest, the floats' type), and a
buffer is (codes, fields, table, size, heads, capacity). Neither needs another compilation.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import njit, prange

from qregistry.kernels.cpu.compiling import kernel
from qregistry.kernels.cpu.memory import BFLOAT16, E4M3, INT8, narrow, view, widen

TILE = 32  # tokens decoded at a time
SPAN = 512  # tokens in one task; fixed, so that results do not depend on the thread count
NO_MASK, BOOLEAN = -1, INT8
TINY = np.float32(2.0**-126)
f32 = np.float32

_exact = njit(error_model="numpy", fastmath=False)
_summing = njit(error_model="numpy", fastmath={"reassoc", "contract"})


class _Room(NamedTuple):
    """A task's memory for a tile: its values, as many spare ones, and its tokens' fields."""

    values: np.ndarray
    spare: np.ndarray
    fields: np.ndarray


@_exact
def _room(count: int) -> _Room:
    return _Room(np.empty(count, f32), np.empty(count, f32), np.empty(2 * SPAN, f32))


@_exact
def _table(buffer: tuple, row: int) -> np.ndarray:
    size, heads = buffer[3], buffer[4]
    return view(buffer[2] + row % heads * size * 8, 2 * size, f32).reshape(2, size)


@_exact
def _butterflies(source: np.ndarray, target: np.ndarray) -> None:
    upper = target[len(source) // 2 :]
    for i in range(len(source) // 2):
        a, b = source[2 * i], source[2 * i + 1]
        target[i], upper[i] = a + b, a - b


@_exact
def _rotate(values: np.ndarray, spare: np.ndarray, size: int) -> None:
    """Each pass turns the lowest bit of the index into the highest, so loops stay long."""
    block, source, target = size & -size, values, spare[: len(values)]
    for _ in range(int(math.log2(block) + 0.5)):
        _butterflies(source, target)
        source, target = target, source
    norm, count = f32(block**-0.5), len(values) // block
    if source.ctypes.data != spare.ctypes.data:
        for i in range(len(source)):
            spare[i] = source[i]
    turned = spare[: len(values)].reshape(block, count)
    out = values.reshape(count, block)
    for i in range(count):
        for j in range(block):
            out[i, j] = turned[j, i] * norm


@_summing
def _reflect(values: np.ndarray, mirror: np.ndarray) -> None:
    rows = values.reshape(-1, len(mirror))
    for t in range(len(rows)):
        along = f32(0)
        for i in range(len(mirror)):
            along += rows[t, i] * mirror[i]
        for i in range(len(mirror)):
            rows[t, i] -= along * mirror[i]


@_exact
def _to_bfloat16(value: float) -> Any:
    bits = f32(value).view(np.int32)
    return np.int32((bits + 0x7FFF + (bits >> 16 & 1)) & -0x10000).view(f32)


@_exact
def _fit(form: tuple, values: np.ndarray) -> tuple:
    """A token's scale and offset."""
    bottom, top, low, high, offset = f32(form[3]), f32(form[4]), values[0], values[0], f32(0)
    for value in values:
        low, high = value if value < low else low, value if value > high else high
    if form[2] == 2:
        offset = _to_bfloat16(low - bottom * ((high - low) / (top - bottom)))
    scale = max((high - offset) / top, (low - offset) / bottom)
    return _to_bfloat16(TINY if scale < TINY else scale), offset


@_exact
def _encode(form: tuple, values: np.ndarray, codes: np.ndarray) -> None:
    """As `Element.round` and `Element.encode` do."""
    for i in range(len(values)):
        values[i] = min(max(values[i], f32(form[3])), f32(form[4]))
    if form[1] == E4M3:
        for i in range(len(values)):
            bits = f32(values[i]).view(np.int32)
            magic = np.maximum(bits & 0x7F800000, 121 << 23) + (20 << 23)
            steps = f32(abs(values[i]) + np.int32(magic).view(f32)).view(np.int32) - magic
            codes[i] = steps + ((magic >> 23) - 141 << 3) | bits >> 24 & 128
    elif form[0] == 8:
        for i in range(len(values)):
            codes[i] = np.int32(np.rint(values[i]))
    else:
        for i in range(len(codes)):
            low, high = np.int32(np.rint(values[2 * i])), np.int32(np.rint(values[2 * i + 1]))
            codes[i] = low & 15 | high << 4


@kernel()
def append(form: tuple, buffer: tuple, batch: int, stop: int, count: int, new: int) -> None:
    codes, fields, _, size, heads, capacity = buffer
    width, (values, spare, own) = size * form[0] // 8, _room(size)
    for row in range(batch * heads):
        table = _table(buffer, row)
        for t in range(count):
            token = row * capacity + stop + t
            widen(new, (row * count + t) * size, form[5], values)
            for i in range(size):
                values[i] /= table[0, i]
            if form[2]:
                _rotate(values, spare, size)
                _reflect(values, table[1])
                own[0], own[1] = scale, offset = _fit(form, values)
                narrow(own[: form[2]], fields, token * form[2], np.int64(BFLOAT16))
                for i in range(size):
                    values[i] = (values[i] - offset) / scale
            else:
                for i in range(size):
                    values[i] += table[1, i]
            _encode(form, values, view(codes + token * width, width, np.uint8))


@_exact
def _decode(form: tuple, buffer: tuple, token: int, count: int, room: _Room) -> np.ndarray:
    """The codes of some tokens, as floats [count, size]."""
    size = buffer[3]
    out = room.values[: count * size]
    if form[0] == 8:
        widen(buffer[0], token * size, form[1], out)
    else:
        pairs = view(buffer[0] + token * size // 2, len(out) // 2, np.int8)
        for i in range(len(pairs)):
            out[2 * i], out[2 * i + 1] = np.int8(pairs[i] << 4) >> 4, pairs[i] >> 4
    return out.reshape(count, size)


@_exact
def _fields(form: tuple, buffer: tuple, token: int, count: int, room: _Room) -> np.ndarray:
    """The scales and the offsets of some tokens, [2, count]."""
    out = room.fields[: 2 * count].reshape(2, count)
    bits = view(buffer[1] + token * form[2] * 2, count * form[2], np.int16)
    for field in range(2):
        for t in range(count):
            stored = field < form[2]
            out[field, t] = (
                np.int32(bits[t * form[2] + field] << 16).view(f32) if stored else 1 - field
            )
    return out


@_exact
def _restore(form: tuple, table: np.ndarray, rows: np.ndarray, spare: np.ndarray) -> None:
    if form[2]:
        _reflect(rows.reshape(-1), table[1])
        _rotate(rows.reshape(-1), spare, rows.shape[1])
    for t in range(len(rows)):
        for i in range(rows.shape[1]):
            rows[t, i] = (rows[t, i] - (f32(0) if form[2] else table[1, i])) * table[0, i]


@_exact
def _read_span(form: tuple, buffer: tuple, row: int, first: int, count: int, out: tuple) -> None:
    size, token = buffer[3], row * buffer[5] + first
    room, table = _room(TILE * size), _table(buffer, row)
    fields = _fields(form, buffer, token, count, room)
    for base in range(0, count, TILE):
        rows = _decode(form, buffer, token + base, min(TILE, count - base), room)
        for t in range(len(rows) if form[2] else 0):
            scale, offset = fields[0, base + t], fields[1, base + t]
            for i in range(size):
                rows[t, i] = rows[t, i] * scale + offset
        _restore(form, table, rows, room.spare)
        narrow(rows.reshape(-1), out[0], (out[1] + base) * size, form[5])


@kernel(parallel=True)
def read(form: tuple, buffer: tuple, batch: int, start: int, length: int, out: int) -> None:
    spans = -(-length // SPAN)
    for task in prange(batch * buffer[4] * spans):
        row, first = np.int64(task) // spans, np.int64(task) % spans * SPAN
        count = min(SPAN, length - first)
        _read_span(form, buffer, row, start + first, count, (out, row * length + first))


@_summing
def _dots(rows: np.ndarray, query: np.ndarray, out: np.ndarray) -> None:
    """Four rows at a time share the loop's overhead."""
    last = len(rows) - 1
    for t in range(0, len(rows), 4):
        u, v, w = min(t + 1, last), min(t + 2, last), min(t + 3, last)
        a = b = c = d = f32(0)
        for i in range(len(query)):
            a += rows[t, i] * query[i]
            b += rows[u, i] * query[i]
            c += rows[v, i] * query[i]
            d += rows[w, i] * query[i]
        out[t], out[u], out[v], out[w] = a, b, c, d


@_summing
def _accumulate(rows: np.ndarray, weights: np.ndarray, out: np.ndarray) -> None:
    whole = len(rows) // 4 * 4
    for t in range(0, whole, 4):
        a, b, c, d = weights[t], weights[t + 1], weights[t + 2], weights[t + 3]
        for i in range(len(out)):
            out[i] += a * rows[t, i] + b * rows[t + 1, i] + c * rows[t + 2, i] + d * rows[t + 3, i]
    for t in range(whole, len(rows)):
        for i in range(len(out)):
            out[i] += weights[t] * rows[t, i]


@_summing
def _attend_span(
    form: tuple, keys: tuple, values: tuple, token: int, queries: Any, bias: Any, out: Any
) -> None:
    """`out` [group, size + 2]: weighted values, then the weights' sum and the largest logit."""
    count, size, room = len(bias), values[3], _room(TILE * max(keys[3], values[3]))
    weights = np.empty((len(queries), count), f32)
    for base in range(0, count, TILE):
        rows = _decode(form, keys, token + base, min(TILE, count - base), room)
        for g in range(len(queries)):
            _dots(rows, queries[g], weights[g, base:])
    fields = _fields(form, keys, token, count, room)
    for g in range(len(queries)):
        whole, top = queries[g].sum(), f32(-3.4e38)
        for t in range(count):
            weights[g, t] = weights[g, t] * fields[0, t] + whole * fields[1, t] + bias[t]
        for t in range(count):
            top = max(top, weights[g, t])
        for t in range(count):
            weights[g, t] = np.exp(weights[g, t] - top)
        out[g, size + 1] = top
    fields = _fields(form, values, token, count, room)
    for g in range(len(queries)):
        total = offset = f32(0)
        for t in range(count):
            total += weights[g, t]
            offset += weights[g, t] * fields[1, t]
            weights[g, t] *= fields[0, t]
        out[g, :size], out[g, size] = offset, total
    for base in range(0, count, TILE):
        rows = _decode(form, values, token + base, min(TILE, count - base), room)
        for g in range(len(queries)):
            _accumulate(rows, weights[g, base:], out[g, :size])


@_exact
def _queries(form: tuple, keys: tuple, batch: int, query: int, group: int, scale: float) -> Any:
    """Queries as the codes meet them. A static zero point adds the same to every logit."""
    size = keys[3]
    out, spare = np.empty((batch * keys[4], group, size), f32), np.empty(group * size, f32)
    widen(query, np.int64(0), form[5], out.reshape(-1))
    for row in range(len(out)):
        table = _table(keys, row)
        for g in range(group):
            for i in range(size):
                out[row, g, i] *= table[0, i] * f32(scale)
        if form[2]:
            _rotate(out[row].reshape(-1), spare, size)
            _reflect(out[row].reshape(-1), table[1])
    return out


@_exact
def _biases(masking: tuple, batch: int, length: int) -> np.ndarray:
    (kind, mask, stride), out = masking, np.zeros((batch, length), f32)
    for row in range(batch if kind != NO_MASK else 0):
        widen(mask, row * stride, kind, out[row])
        for t in range(length if kind == BOOLEAN else 0):
            out[row, t] = 0 if out[row, t] else -np.inf
    return out


@_exact
def _merge(form: tuple, values: tuple, parts: np.ndarray, out: int) -> None:
    (rows, spans, group, _), size = parts.shape, values[3]
    merged, spare = np.empty((group, size), f32), np.empty(group * size, f32)
    for row in range(rows):
        merged[:] = 0
        for g in range(group):
            top, total = f32(-np.inf), f32(0)
            for span in range(spans):
                top = max(top, parts[row, span, g, size + 1])
            for span in range(spans):
                weight = np.exp(parts[row, span, g, size + 1] - top)
                total += weight * parts[row, span, g, size]
                for i in range(size):
                    merged[g, i] += weight * parts[row, span, g, i]
            for i in range(size):
                merged[g, i] /= max(total, TINY)
        _restore(form, _table(values, row), merged, spare)
        narrow(merged.reshape(-1), out, row * group * size, form[5])


@kernel(parallel=True)
def attend(
    form: tuple,
    keys: tuple,
    values: tuple,
    batch: int,
    start: int,
    length: int,
    query: int,
    group: int,
    masking: tuple,
    scale: float,
    out: int,
) -> None:
    heads, spans = keys[4], -(-length // SPAN)
    queries, biases = (
        _queries(form, keys, batch, query, group, scale),
        _biases(masking, batch, length),
    )
    parts = np.empty((batch * heads, spans, group, values[3] + 2), f32)
    for task in prange(batch * heads * spans):
        row, span = np.int64(task) // spans, np.int64(task) % spans
        token, bias = (
            row * keys[5] + start + span * SPAN,
            biases[row // heads, span * SPAN :][:SPAN],
        )
        _attend_span(form, keys, values, token, queries[row], bias, parts[row, span])
    _merge(form, values, parts, out)
