"""Threads, staging and scaling around the tile functions. Compiled once, for all formats."""

import numpy as np
from numba import njit, prange

from qregistry.kernels.cpu.compiling import kernel
from qregistry.kernels.cpu.memory import (
    INT8,
    ITEM_SIZES,
    address_of,
    aligned,
    keep,
    narrow,
    prefetch,
    view,
    widen,
)
from qregistry.layout import STRIP, TILE

from .bands import share, sort_rows
from .tile import MAX_ROWS, call_tile

BAND = 64  # input rows that stay in cache while a thread's tiles pass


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
def _run_tile(
    s: np.record,
    codes: int,
    code_map: int,
    tile: int,
    scales: np.ndarray,
    x: int,
    rows: int,
    out: int,
) -> None:
    size = TILE * s.width * s.bits // 8
    own, first = codes + tile * size, address_of(scales)
    # Prefetching runs eight rows ahead; or a tile when expanding, which reads out of order.
    lead = max(s.width, 4096) * s.bits if rows > 0 else size
    call_tile(
        s.function,
        (
            own, first, first + s.chunks * TILE * 4, code_map + tile * TILE * 8,
            s.width // STRIP, s.scale_stride, x, (s.width + 16) * 4, rows, out, own + lead,
        ),
    )  # fmt: skip


@njit
def _stage(s: np.record, x: int, start: int, k: int, kind: int, out: np.ndarray) -> None:
    """One input row, padded, in the form that the tile function reads."""
    if s.pairs:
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
    call: tuple,
    order: np.ndarray,
    bands: np.ndarray,
    part: int,
    parts: int,
) -> None:
    """One thread's consecutive (band, tile) tasks."""
    codes, scales, zeros, second, code_map = weight
    x, repeat, k, x_type, bias, y = call
    tiles, stride = -(-s.n // TILE), s.width + 16  # the gap keeps rows in different cache sets
    staged, staged_band = aligned(min(BAND, len(order)) * stride), -1
    unpacked, sums, offsets = aligned(2 * s.chunks * TILE), aligned(MAX_ROWS * TILE), aligned(TILE)
    for task in range(*share(bands, tiles, part, parts)):
        band, column = task // tiles, task % tiles * TILE
        expert, own = bands[band, 0], order[bands[band, 1] : bands[band, 2]]
        if band != staged_band:
            for i, row in enumerate(own):
                _stage(s, x, row // repeat * k, k, x_type, staged[i * stride :])
            staged_band = band
        tile, count = expert * tiles + task % tiles, min(TILE, s.n - column)
        _unpack_scales(s, scales, zeros, tile, unpacked)
        if bias:
            widen(bias, expert * s.n + column, s.y_type, offsets[:count])
        factors = view(second + tile * TILE * 4, TILE, np.float32)
        for first in range(0, len(own), MAX_ROWS):
            rows, inputs = min(MAX_ROWS, len(own) - first), address_of(staged) + first * stride * 4
            _run_tile(s, codes, code_map, tile, unpacked, inputs, rows, address_of(sums))
            for i in range(rows):
                result = sums[i * TILE : i * TILE + count]
                for j in range(count if second else 0):
                    result[j] *= factors[j]
                for j in range(count if bias else 0):
                    result[j] += offsets[j]
                narrow(result, y, own[first + i] * s.n + column, s.y_type)
    keep(staged)
    keep(unpacked)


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
        call = x, repeat, k, x_type, bias, y
        _share(setup[0], weight, call, order, bands, np.int64(part), threads)


@njit
def _expand_tile(s: np.record, weight: tuple, tile: int, mode: int, out: int) -> None:
    codes, scales, zeros, second, code_map = weight
    unpacked = aligned(2 * s.chunks * TILE)
    _unpack_scales(s, scales, zeros, tile, unpacked)
    factors = view(second + tile * TILE * 4, TILE, np.float32)
    for i in range(s.chunks * TILE if second else 0):
        unpacked[i] *= factors[i % TILE]
    _run_tile(s, codes, code_map, tile, unpacked, 0, mode, out)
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
