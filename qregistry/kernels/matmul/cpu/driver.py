"""Staging and scaling around the tile functions. Compiled once, for all formats."""

import numpy as np
from numba import njit, prange

from qregistry.kernels.cpu.compiling import kernel
from qregistry.kernels.cpu.generated import call
from qregistry.kernels.cpu.memory import (
    BFLOAT16,
    INT8,
    ITEM_SIZES,
    address_of,
    aligned,
    from_bits,
    keep,
    narrow,
    prefetch,
    view,
    widen,
)
from qregistry.layout import STRIP, TILE, Layout

from .bands import BIAS_SIZE, BLOCK_ROWS, begin, destination, rows_of
from .inputs import row_size, stored_row
from .panel import PANEL_STRIPS
from .records import FIELDS, TASK, record_at, record_type
from .scratch import divide
from .tile import MAX_ROWS

BAND = 32 * BLOCK_ROWS
SUMS_SIZE = 4 * (BAND + 1) * TILE
SETUP = record_type(
    *FIELDS,
    "few_rows",  # generated functions
    "fill",
    "many_rows",
    "store",
    "pairs",  # whether few rows are multiplied as bfloat16
    "panel_pairs",  # and many
    "interleaved",  # whether a decoder's vectors are the even and the odd columns
    "columns",  # stored ones that are not all padding
    "spreads_scales",  # whether `few_rows` prefetches them as it goes
    "chunks",
    "scale_rows",
    "scale_type",
    "scale_stride",
    "gain",  # as `decoders.Variant` has them
    "offset",
)


def work_size(layout: Layout) -> int:
    """A task's bias, ones, sums, scales, zero points, and one input row."""
    return 2 * BIAS_SIZE + SUMS_SIZE + 8 * layout.chunks * TILE + row_size(layout.k, layout.width)


@njit
def _unpack_scales(s: np.record, scales: int, zeros: int, tile: int, out: np.ndarray) -> None:
    """A tile's scales, then its zero points, as float32 [chunks, 64]."""
    count, size = s.chunks * s.scale_rows, s.chunks * TILE
    for source, kind, part in ((scales, s.scale_type, out[:size]), (zeros, INT8, out[size:])):
        if not source:
            continue
        widen(source, tile * count, kind, part[:count])
        if kind != INT8 and s.gain:
            factor = from_bits(127 + s.gain << 23)
            for i in range(count):
                part[i] *= factor
        if kind == INT8 and s.offset:
            for i in range(count):
                part[i] += np.float32(s.offset)
        if s.scale_rows == 1:
            for chunk in range(s.chunks - 1, -1, -1):
                part[chunk * TILE : (chunk + 1) * TILE] = part[chunk]


@njit
def _packed_tile(s: np.record, codes: int, code_map: int, tile: int, scales: np.ndarray) -> tuple:
    own, first = codes + tile * s.codes_size, address_of(scales)
    zeros = first + s.chunks * TILE * 4
    return own, first, zeros, code_map + tile * TILE * 8, s.width // STRIP, s.scale_stride


@njit
def _later_scales(s: np.record, t: np.record, tile: int, at_once: bool) -> tuple[int, int, int]:
    """The next tile's scales and zero points, and a scale's size. It may prefetch them."""
    scales, zeros = t.scales + (tile + 1) * s.scales_size, t.zeros + (tile + 1) * s.zeros_size
    if at_once:
        prefetch(scales, s.scales_size)
        prefetch(zeros, s.zeros_size)
    return scales, zeros, 0 if at_once else ITEM_SIZES[s.scale_type]


@njit
def _few_rows(s: np.record, tile: tuple, later: tuple, x: int, rows: int, sums: int) -> None:
    for first in range(0, rows, MAX_ROWS):
        inputs, out = x + first * s.x_stride, sums + first * TILE * 4
        call(s.few_rows, (*tile, inputs, s.x_stride, min(MAX_ROWS, rows - first), out, *later))


@njit
def _many_rows(s: np.record, tile: tuple, x: int, rows: int, sums: int, panel: int) -> None:
    view(sums, (rows + 1) * TILE, np.float32)[:] = 0
    per_lane = 2 if s.panel_pairs else 1
    for first in range(0, s.columns, PANEL_STRIPS * STRIP):
        columns = min(PANEL_STRIPS * STRIP, s.columns - first)
        call(s.fill, (*tile, s.codes_size, first // STRIP, -(-columns // STRIP), panel))
        inputs = x + first // per_lane * 4
        call(s.many_rows, (panel, columns // per_lane, inputs, s.x_stride, rows, sums))


@njit
def _stage(s: np.record, t: np.record, rows: np.ndarray, spare: int, staged: int) -> None:
    """A band's inputs, in the form that the tile functions read."""
    by_panels = len(rows) >= s.panel_rows
    for i, row in enumerate(rows):
        place = staged + i * s.x_stride
        values, out = stored_row(t, row, spare), view(place, s.width, np.float32)
        if s.panel_pairs if by_panels else s.pairs:
            narrow(values, place, 0, BFLOAT16)
        elif s.interleaved:
            for base in range(0, s.width, 32):
                source, target = values[base : base + 32], out[base : base + 32]
                for lane in range(16):
                    target[lane], target[16 + lane] = source[2 * lane], source[2 * lane + 1]
        else:
            for column in range(s.width):
                out[column] = values[column]
    if by_panels:  # they read rows in pairs, and stray bits could be slow denormal numbers
        view(staged + len(rows) * s.x_stride, s.width, np.float32)[:] = 0


def multiply_floats(address: int) -> None:
    t = record_at(address, TASK)
    s = record_at(t.setup, SETUP)
    offsets, panel, staged, sorting = divide(t)
    ones = offsets + BIAS_SIZE
    sums = ones + BIAS_SIZE
    unpacked = view(sums + SUMS_SIZE, 2 * s.chunks * TILE, np.float32)
    view(ones, TILE, np.float32)[:] = 1
    order, bands, tiles, own = begin(t, sorting)
    staged_band = -1
    for task in own[0]:
        band, column = task // tiles, task % tiles * TILE
        expert, first, last = bands[band, 0], bands[band, 1], bands[band, 2]
        start, stop = rows_of(bands[band], task, own)
        if start == stop:
            continue
        if band != staged_band:
            _stage(s, t, order[first:last], address_of(unpacked) + unpacked.nbytes, staged)
            staged_band = band
        tile = expert * tiles + task % tiles
        _unpack_scales(s, t.scales, t.zeros, tile, unpacked)
        packed = _packed_tile(s, t.codes, t.code_map, tile, unpacked)
        inputs = staged + (start - first) * s.x_stride
        by_panels = last - first >= s.panel_rows
        later = _later_scales(s, t, tile, by_panels or not s.spreads_scales)
        if by_panels:
            _many_rows(s, packed, inputs, stop - start, sums, panel)
        else:
            _few_rows(s, packed, later, inputs, stop - start, sums)
        factors = t.second_scale + tile * TILE * 4 if t.second_scale else ones
        to = destination(t, order[start:stop], expert, column, offsets)
        call(s.store, (sums, stop - start, factors, *to))


@njit
def _expand_tile(s: np.record, weight: tuple, tile: int, mode: int, out: int) -> None:
    codes, scales, zeros, second, code_map = weight
    unpacked = aligned(2 * s.chunks * TILE)
    _unpack_scales(s, scales, zeros, tile, unpacked)
    factors = view(second + tile * TILE * 4, TILE, np.float32)
    for i in range(s.chunks * TILE if second else 0):
        unpacked[i] *= factors[i % TILE]
    packed = _packed_tile(s, codes, code_map, tile, unpacked)
    call(s.few_rows, (*packed, 0, 0, mode, out, 0, 0, 0))
    keep(unpacked)


@kernel(parallel=True)
def expand(
    setup: np.ndarray,
    codes: int,
    scales: int,
    zeros: int,
    second: int,
    code_map: int,
    first: int,
    count: int,
    mode: int,
    out: int,
) -> None:
    """Dequantize `count` tiles into [64 * count, width]. `mode` is a value of `tile.EXPAND`."""
    size = TILE * setup[0].width * (2 if mode else 4)
    for i in prange(count):
        weight = codes, scales, zeros, second, code_map
        _expand_tile(setup[0], weight, first + np.int64(i), mode, out + np.int64(i) * size)
