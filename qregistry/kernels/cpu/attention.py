"""One query for each head over cached tokens, packed or float, in numba.

A row is one key head of one sequence. Its tokens are split into spans, each with a softmax of its
own, which are then merged.
"""

from typing import NamedTuple

import numpy as np
from numba import njit, prange

from .memory import from_bits, view, widen

TILE = 32  # tokens decoded at a time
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
def load_codes(buffer: RawBuffer, token: int, count: int, scratch: np.ndarray) -> np.ndarray:
    """The codes of some tokens, as floats [count, size] at the start of `scratch`."""
    out = scratch[: count * buffer.size]
    if buffer.nibbles:
        pairs = view(buffer.codes + token * buffer.size // 2, len(out) // 2, np.int8)
        for i in range(len(pairs)):
            out[2 * i], out[2 * i + 1] = np.int8(pairs[i] << 4) >> 4, pairs[i] >> 4
    else:
        widen(buffer.codes, token * buffer.size, buffer.kind, out)
    return out.reshape(count, buffer.size)


@exact
def load_fields(buffer: RawBuffer, token: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The scales and the offsets of some tokens."""
    stride, out = buffer.field_count, np.empty((2, count), f32)
    out[0], out[1] = 1, 0
    bits = view(buffer.fields + token * stride * 2, count * stride, np.int16)
    for field in range(stride):
        for t in range(count):
            out[field, t] = from_bits(bits[t * stride + field] << 16)
    return out[0], out[1]


@summing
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


@summing
def _accumulate(rows: np.ndarray, weights: np.ndarray, out: np.ndarray) -> None:
    whole = len(rows) // 4 * 4
    for t in range(0, whole, 4):
        a, b, c, d = weights[t], weights[t + 1], weights[t + 2], weights[t + 3]
        for i in range(len(out)):
            out[i] += a * rows[t, i] + b * rows[t + 1, i] + c * rows[t + 2, i] + d * rows[t + 3, i]
    for t in range(whole, len(rows)):
        for i in range(len(out)):
            out[i] += weights[t] * rows[t, i]


@summing
def _attend_span(
    keys: RawBuffer, values: RawBuffer, token: int,
    queries: np.ndarray, bias: np.ndarray, out: np.ndarray,
) -> None:  # fmt: skip
    """`out` is [group, size + 2]: weighted values, then the weights' sum and the largest logit."""
    count, size = len(bias), values.size
    scratch = np.empty(TILE * max(keys.size, size), f32)
    weights = np.empty((len(queries), count), f32)
    for base in range(0, count, TILE):
        rows = load_codes(keys, token + base, min(TILE, count - base), scratch)
        for g in range(len(queries)):
            _dots(rows, queries[g], weights[g, base:])
    key_scales, key_offsets = load_fields(keys, token, count)
    scales, offsets = load_fields(values, token, count)
    for g in range(len(queries)):
        query_sum, top = queries[g].sum(), f32(-3.4e38)
        for t in range(count):
            weights[g, t] = weights[g, t] * key_scales[t] + query_sum * key_offsets[t] + bias[t]
        for t in range(count):
            top = max(top, weights[g, t])
        for t in range(count):
            weights[g, t] = np.exp(weights[g, t] - top)
        total = offset = f32(0)
        for t in range(count):
            total += weights[g, t]
            offset += weights[g, t] * offsets[t]
            weights[g, t] *= scales[t]
        out[g, :size], out[g, size], out[g, size + 1] = offset, total, top
    for base in range(0, count, TILE):
        rows = load_codes(values, token + base, min(TILE, count - base), scratch)
        for g in range(len(queries)):
            _accumulate(rows, weights[g, base:], out[g, :size])


@exact
def _merge(parts: np.ndarray) -> np.ndarray:
    rows, spans, group, width = parts.shape
    size = width - 2
    out = np.zeros((rows, group, size), f32)
    for row in range(rows):
        for g in range(group):
            top, total = f32(-np.inf), f32(0)
            for span in range(spans):
                top = max(top, parts[row, span, g, size + 1])
            for span in range(spans):
                weight = np.exp(parts[row, span, g, size + 1] - top)
                total += weight * parts[row, span, g, size]
                for i in range(size):
                    out[row, g, i] += weight * parts[row, span, g, i]
            for i in range(size):
                out[row, g, i] /= max(total, TINY)
    return out


@njit(inline="always")
def attend_in_spans(
    keys: RawBuffer, values: RawBuffer, start: int,
    queries: np.ndarray, biases: np.ndarray, span: int,
) -> np.ndarray:  # fmt: skip
    """[rows, group, size], from scaled queries of that shape and the logits' [batch, tokens].

    A task takes `span` tokens, however many threads there are, so that results repeat.
    """
    rows, group, _ = queries.shape
    heads, spans = rows // len(biases), -(-biases.shape[1] // span)
    parts = np.empty((rows, spans, group, values.size + 2), f32)
    for task in prange(rows * spans):
        row, index = np.int64(task) // spans, np.int64(task) % spans
        token = row * keys.capacity + start + index * span
        bias = biases[row // heads, index * span :][:span]
        _attend_span(keys, values, token, queries[row], bias, parts[row, index])
    return _merge(parts)
