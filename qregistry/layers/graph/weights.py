"""Decoding a `Layout`'s buffers in a graph. Results are float32, and a stack keeps its expert axis.

Graphs have no portable bit casts or shifts, so bits are taken apart by exact arithmetic.
"""

from collections.abc import Mapping

import numpy as np

from qregistry.layout import STRIP, TILE, Layout
from qregistry.numerics.elements import SCALE_CARRIERS, SmallFloat, Table, decode_scale
from qregistry.numerics.hadamard import sylvester

from .symbols import Symbol

Buffers = Mapping[str, Symbol]
_FLOAT_BITS = {"float32": (8, 23), "bfloat16": (8, 7), "float16": (5, 10)}  # exponent, mantissa


def effective_rows(layout: Layout, buffers: Buffers, ids: Symbol | None = None) -> Symbol:
    """`QuantizedWeight.effective`, or its rows `ids`."""
    return scale_columns(layout, buffers, rotate(layout, values(layout, buffers, ids)))


def values(layout: Layout, buffers: Buffers, ids: Symbol | None = None) -> Symbol:
    """`QuantizedWeight.values`, or its rows `ids`."""
    grid = layout.scheme.weight
    rows = buffers["codes"].arange(layout.n)
    if ids is not None:
        rows = rows.take(ids.cast("int64"), 0)  # so an id in the padding is out of range too
    numbers = _numbers(layout, buffers, rows).reshape(-1, layout.chunks, layout.chunk)
    chunks = _in_tiles(rows, layout.chunks, layout.scale_rows)
    if grid.zero_point:
        zeros = buffers["zeros"].reshape(layout.experts or 1, -1).take(chunks, 1)
        numbers -= zeros.cast("float32").reshape(-1, layout.chunks, 1)
    bits = buffers["scales"].reshape(layout.experts or 1, -1).take(chunks, 1)
    scales = _floats(bits, grid.scale).reshape(-1, layout.chunks, 1)
    if grid.second_scale:
        scales *= _floats(_per_row(layout, buffers["second_scale"], rows)).reshape(-1, 1, 1)
    stored = by_expert(layout, numbers * scales, -1, layout.width)
    if layout.gathered:
        return _in_input_order(layout, stored, buffers["columns"])
    return stored if layout.width == layout.k else stored.slice(0, layout.k, -1)


def scale_columns(layout: Layout, buffers: Buffers, rows: Symbol) -> Symbol:
    if not layout.scheme.column_scale:
        return rows
    return rows.cast("float32") * by_expert(layout, _floats(buffers["column_scale"]), 1, layout.k)


def rotate(layout: Layout, rows: Symbol) -> Symbol:
    block = layout.scheme.hadamard
    if block <= 1:
        return rows
    # As a constant, a large matrix would outweigh the layer; it is a Kronecker power.
    signs = np.sign(sylvester(2))
    matrix = rows.constant(sylvester(block)[:1, :1])
    for size in (1 << power for power in range(block.bit_length() - 1)):
        matrix = matrix.reshape(size, 1, size, 1) * signs[:, None, :]
    rotated = rows.cast("float32").reshape(-1, block) @ matrix.reshape(block, block)
    return by_expert(layout, rotated, -1, layout.k)


def by_expert(layout: Layout, symbol: Symbol, *shape: int) -> Symbol:
    """Reshaped, with a stack's expert axis in front."""
    return symbol.reshape(layout.experts, *shape) if layout.experts else symbol.reshape(*shape)


def _numbers(layout: Layout, buffers: Buffers, rows: Symbol) -> Symbol:
    """What the codes of these rows stand for, in their stored order."""
    number = layout.scheme.weight.number
    if layout.planes:
        codes = _join_planes(layout, buffers["codes"], rows)
    else:
        codes = _per_row(layout, buffers["codes"], rows).cast("int32")
    if number.has_code_map:
        code_map = _floats(_per_row(layout, buffers["code_map"], rows))
        words = codes.cast("float32") * code_map.slice(0, 1, -1) + code_map.slice(1, 2, -1) + 0.5
        words = words.apply("Floor").cast("int32").reshape(-1, 1)
        return _field(words, np.array([9, 6, 3, 0]), 6).cast("float32") - 32
    if isinstance(number, SmallFloat | Table):
        return _look_up(number.table, codes)
    signed = codes - layout.code_offset if layout.planes else (codes + 128) % 256 - 128
    return signed.cast("float32")


def _join_planes(layout: Layout, codes: Symbol, rows: Symbol) -> Symbol:
    """The unsigned codes, as int32 [rows * strips, STRIP]."""
    index = _in_tiles(rows, layout.width // STRIP, TILE)
    parts, lowest = [], 0
    for width in layout.planes:
        plane = codes
        if width < layout.bits:
            plane = codes.slice(16 * lowest, 16 * (lowest + width), -2)
        words = plane.reshape(layout.experts or 1, -1, 1, 8 * width).take(index, 1).cast("int32")
        fields = _field(words, np.arange(0, 16, width)[:, None], width).reshape(-1, STRIP)
        parts.append(fields * (1 << lowest) if lowest else fields)
        lowest += width
    return sum(parts[1:], parts[0])


def _per_row(layout: Layout, buffer: Symbol, rows: Symbol) -> Symbol:
    return buffer.reshape(layout.experts or 1, layout.tiles * TILE, -1).take(rows, 1)


def _in_tiles(rows: Symbol, across: int, height: int) -> Symbol:
    """Where some rows' entries lie in a buffer [tiles, across, height], row by row.

    A transpose would be simpler, but Paddle Inference fails on those of small integer types.
    """
    rows = rows.reshape(-1, 1)
    return ((rows // TILE * across + rows.arange(across)) * height + rows % height).reshape(-1)


def _in_input_order(layout: Layout, stored: Symbol, columns: Symbol) -> Symbol:
    count, width = layout.experts or 1, layout.width
    padding_last = columns.cast("int64").reshape(count, width) % (width + 1)
    places = (padding_last * -1).largest(np.array([layout.k])) + width * np.arange(count)[:, None]
    by_column = stored.reshape(count, -1, width).transpose(0, 2, 1).reshape(count * width, -1)
    ordered = by_column.take(places.reshape(-1), 0).reshape(count, layout.k, -1)
    return by_expert(layout, ordered.transpose(0, 2, 1), -1, layout.k)


def _floats(bits: Symbol, kind: str = "float32") -> Symbol:
    """The floats whose bits these integers carry. Those of bytes come flat."""
    if SCALE_CARRIERS[kind] == "uint8":
        table = decode_scale(np.arange(256, dtype=np.uint8), kind)
        return _look_up(table, bits.cast("int32"))
    exponent_bits, mantissa_bits = _FLOAT_BITS[kind]
    bits = bits.cast("int64")
    unit = 1 << mantissa_bits
    magnitude = bits % (unit << exponent_bits)
    binade = (magnitude // unit).apply("Max", 1) - 1  # subnormal numbers share the lowest
    significand = (magnitude - binade * unit).cast("float32") * bits.cast("float32").apply("Sign")
    power = binade.cast("float32") + (2 - (1 << exponent_bits - 1) - mantissa_bits)
    return significand * bits.constant(np.array(2, np.float32)).apply("Pow", power)


def _field(words: Symbol, lowest: np.ndarray, bits: int) -> Symbol:
    """`(words >> lowest) & mask`. A remainder is never negative, even of a negative word."""
    return words % 2 ** (lowest + bits) // 2**lowest


def _look_up(table: np.ndarray, codes: Symbol) -> Symbol:
    """Flat. No layer holds the codes of NaN and infinity, which not every file format can spell."""
    return codes.constant(np.nan_to_num(table, posinf=0)).take(codes.reshape(-1), 0)
