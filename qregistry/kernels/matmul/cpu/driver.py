"""Threads, staging and scaling around the tile functions. Compiled once, for all formats."""

import numpy as np
from numba import njit, prange

from qregistry.kernels.cpu.compiling import kernel
from qregistry.kernels.cpu.generated import call
from qregistry.kernels.cpu.memory import (
    INT8,
    ITEM_SIZES,
    address_of,
    aligned,
    keep,
    prefetch,
    view,
    widen,
)
from qregistry.layout import STRIP, TILE

from .bands import destination, share, sort_rows
from .panel import BLOCK_ROWS, PANEL_SIZE, PANEL_STRIPS
from .tile import MAX_ROWS

BAND = 32 * BLOCK_ROWS  # input rows that share the decoding of a tile


@njit
def _unpack_scales(s: np.record, scales: int, zeros: int, tile: int, out: np.ndarray) -> None:
    """A tile's scales, then its zero points, as float32 [chunks, 64]."""
    count, size = s.chunks * s.scale_rows, s.chunks * TILE
    for source, kind, part in ((scales, s.scale_type, out[:size]), (zeros, INT8, out[size:])):
        if not source:
            continue
        widen(source, tile * count, kind, part[:count])
        prefetch(source + (tile + 1) * count * ITEM_SIZES[kind], count * ITEM_SIZES[kind])
        if kind != INT8 and s.gain != 1:
            for i in range(count):
                part[i] *= np.float32(s.gain)
        if kind == INT8 and s.bits == 4:
            for i in range(count):
                part[i] += np.float32(8)
        if s.scale_rows == 1:
            for chunk in range(s.chunks - 1, -1, -1):
                part[chunk * TILE : (chunk + 1) * TILE] = part[chunk]


@njit
def _packed_tile(s: np.record, codes: int, code_map: int, tile: int, scales: np.ndarray) -> tuple:
    own, first = codes + tile * s.codes_size, address_of(scales)
    zeros = first + s.chunks * TILE * 4
    return own, first, zeros, code_map + tile * TILE * 8, s.width // STRIP, s.scale_stride


@njit
def _few_rows(s: np.record, tile: tuple, x: int, rows: int, sums: np.ndarray) -> None:
    ahead = tile[0] + max(s.width, 4096) * s.bits  # eight weight rows
    for first in range(0, rows, MAX_ROWS):
        inputs, out = x + first * s.x_stride, address_of(sums) + first * TILE * 4
        call(s.few_rows, (*tile, inputs, s.x_stride, min(MAX_ROWS, rows - first), out, ahead))


@njit
def _many_rows(s: np.record, tile: tuple, x: int, rows: int, sums: np.ndarray, panel: int) -> None:
    sums[: (rows + 1) * TILE] = 0
    per_lane = 2 if s.panel_pairs else 1
    for first in range(0, s.columns, PANEL_STRIPS * STRIP):
        columns = min(PANEL_STRIPS * STRIP, s.columns - first)
        call(s.fill, (*tile, s.codes_size, first // STRIP, -(-columns // STRIP), panel))
        inputs = x + first // per_lane * 4
        call(s.many_rows, (panel, columns // per_lane, inputs, s.x_stride, rows, address_of(sums)))


@njit
def _stage(
    s: np.record, x: int, start: int, k: int, kind: int, pairs: int, out: np.ndarray
) -> None:
    """One input row, padded, in the form that the tile function reads."""
    if pairs:
        given, kept = view(x + 2 * start, k, np.int16), out.view(np.int16)
        for i in range(k):
            kept[i] = given[i]
        kept[k : s.width] = 0
        return
    row = np.empty(s.width, np.float32) if s.bits == 4 else out
    widen(x, start, kind, row[:k])
    row[k : s.width] = 0
    if s.bits == 4:
        for base in range(0, s.width, 32):
            source, target = row[base : base + 32], out[base : base + 32]
            for lane in range(16):
                target[lane], target[16 + lane] = source[2 * lane], source[2 * lane + 1]


@njit
def _share(
    s: np.record,
    weight: tuple,
    operands: tuple,
    order: np.ndarray,
    bands: np.ndarray,
    part: int,
    parts: int,
) -> None:
    """One thread's consecutive (band, tile) tasks."""
    codes, scales, zeros, second, code_map = weight
    x, repeat, k, x_type, bias, y = operands
    tiles, stride, most = -(-s.n // TILE), s.x_stride // 4, min(BAND, len(order))
    staged, staged_band = aligned((most + 1) * stride), -1  # panels read rows in pairs
    unpacked, sums = aligned(2 * s.chunks * TILE), aligned((most + 1) * TILE)
    panel = aligned(PANEL_SIZE if most >= s.panel_rows else 0)
    offsets, ones = np.zeros(TILE, np.float32), np.ones(TILE, np.float32)
    for task in range(*share(bands, tiles, part, parts)):
        band, column = task // tiles, task % tiles * TILE
        expert, own = bands[band, 0], order[bands[band, 1] : bands[band, 2]]
        by_panels = len(own) >= s.panel_rows
        if band != staged_band:
            pairs = s.panel_pairs if by_panels else s.pairs
            for i, row in enumerate(own):
                _stage(s, x, row // repeat * k, k, x_type, pairs, staged[i * stride :])
            if by_panels:
                staged[len(own) * stride :][:stride] = 0
            staged_band = band
        tile = expert * tiles + task % tiles
        _unpack_scales(s, scales, zeros, tile, unpacked)
        packed = _packed_tile(s, codes, code_map, tile, unpacked)
        if by_panels:
            _many_rows(s, packed, address_of(staged), len(own), sums, address_of(panel))
        else:
            _few_rows(s, packed, address_of(staged), len(own), sums)
        factors = second + tile * TILE * 4 if second else address_of(ones)
        to = destination(s, own, bias, expert, column, y, offsets)
        call(s.store, (address_of(sums), len(own), factors, *to))
    for array in (staged, unpacked, sums, panel, offsets, ones):
        keep(array)


@kernel(parallel=True)
def multiply(
    setup: np.ndarray,
    threads: int,
    codes: int,
    scales: int,
    zeros: int,
    second: int,
    code_map: int,
    x: int,
    repeat: int,
    k: int,
    x_type: int,
    bias: int,
    y: int,
    rows: int,
    experts: int,
) -> None:
    """y [rows, N] from x [rows / repeat, k]. Absent buffers have the address 0."""
    order, bands = sort_rows(setup[0], experts, rows, y)
    for part in prange(threads):
        weight = codes, scales, zeros, second, code_map
        operands = x, repeat, k, x_type, bias, y
        _share(setup[0], weight, operands, order, bands, np.int64(part), threads)


@njit
def _expand_tile(s: np.record, weight: tuple, tile: int, mode: int, out: int) -> None:
    codes, scales, zeros, second, code_map = weight
    unpacked = aligned(2 * s.chunks * TILE)
    _unpack_scales(s, scales, zeros, tile, unpacked)
    factors = view(second + tile * TILE * 4, TILE, np.float32)
    for i in range(s.chunks * TILE if second else 0):
        unpacked[i] *= factors[i % TILE]
    packed = _packed_tile(s, codes, code_map, tile, unpacked)
    call(s.few_rows, (*packed, 0, 0, mode, out, packed[0] + s.codes_size))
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
