"""Threads and memory around the generated functions. Compiled once, for all schemes."""

import numpy as np
from numba import njit, prange

from qregistry.kernels.cpu.compiling import kernel
from qregistry.kernels.cpu.generated import call
from qregistry.kernels.cpu.memory import (
    address_of,
    aligned,
    keep,
    prefetch,
    view,
)
from qregistry.kernels.matmul.cpu.bands import destination, share, sort_rows
from qregistry.layout import STRIP, TILE

from .tile import FEW_ROWS

QUANTIZE, MULTIPLY = range(2)
SERIAL_INPUTS = 1 << 15  # values that one thread quantizes sooner than it wakes the others


@njit
def _padded(source: int, size: int, spare: np.ndarray) -> int:
    """The address of a copy of `size` bytes, which the zeros of `spare` follow."""
    given, kept = view(source, size // 2, np.int16), spare.view(np.int16)
    for i in range(size // 2):
        kept[i] = given[i]
    return address_of(spare)


@njit
def _quantize(
    s: np.record, inputs: tuple, order: np.ndarray, staged: int, part: int, parts: int
) -> None:
    """One thread's share of the rows, each to its place in `order`."""
    x, repeat, k, column_scale, input_scale, experts = inputs
    size = k * s.x_size
    spare = np.zeros((2, s.width if k < s.width else 0), np.float32)
    padded_expert, factors = -1, column_scale
    for i in range(len(order) * part // parts, len(order) * (part + 1) // parts):
        expert = view(experts + 4 * order[i], 1, np.int32)[0] if experts else 0
        row = x + order[i] // repeat * size
        if k < s.width:
            row = _padded(row, size, spare[0])
        if column_scale and expert != padded_expert:
            padded_expert, factors = expert, column_scale + expert * k * 4
            if k < s.width:
                factors = _padded(factors, k * 4, spare[1])
        scale = input_scale + expert * 4
        call(s.quantize, (row, factors, scale, s.width // STRIP, staged + i * s.x_stride))
    keep(spare)


@njit
def _multiply(
    s: np.record,
    operands: tuple,
    order: np.ndarray,
    bands: np.ndarray,
    staged: int,
    part: int,
    parts: int,
) -> None:
    """One thread's consecutive (band, tile) tasks."""
    codes, scales, zeros, bias, y = operands
    tiles, offsets = -(-s.n // TILE), np.zeros(TILE, np.float32)
    panel = aligned(s.panel_size // 4 if len(order) > FEW_ROWS else 0)
    for task in range(*share(bands, tiles, part, parts)):
        band, column = task // tiles, task % tiles * TILE
        expert, first, stop = bands[band, 0], bands[band, 1], bands[band, 2]
        tile = expert * tiles + task % tiles
        own_scales, own_zeros = scales + tile * s.scales_size, zeros + tile * s.zeros_size
        prefetch(own_scales + s.scales_size, s.scales_size)
        prefetch(own_zeros + s.zeros_size, s.zeros_size)
        weight = codes + tile * s.codes_size, own_scales, own_zeros, s.width // STRIP, s.steps
        inputs = staged + first * s.x_stride, s.x_stride, stop - first
        to = destination(s, order[first:stop], bias, expert, column, y, offsets)
        function = s.few_rows if stop - first <= FEW_ROWS else s.many_rows
        call(function, (*weight, *inputs, *to, address_of(panel)))
    keep(offsets)
    keep(panel)


@kernel(parallel=True)
def multiply(
    setup: np.ndarray,
    threads: int,
    codes: int,
    scales: int,
    zeros: int,
    column_scale: int,
    input_scale: int,
    x: int,
    repeat: int,
    k: int,
    bias: int,
    y: int,
    rows: int,
    experts: int,
) -> None:
    """y [rows, N] from x [rows / repeat, k]. Absent buffers have the address 0."""
    order, bands = sort_rows(setup[0], experts, rows, y)
    staged = aligned((rows + 1) * setup[0].x_stride // 4)  # tiles read rows in pairs
    serial = rows * k <= SERIAL_INPUTS
    if serial:
        inputs = x, repeat, k, column_scale, input_scale, experts
        _quantize(setup[0], inputs, order, address_of(staged), np.int64(0), np.int64(1))
    for phase in range(MULTIPLY if serial else QUANTIZE, MULTIPLY + 1):
        for index in prange(threads):  # one loop for both phases, as each takes seconds to compile
            part = np.int64(index)
            if phase == QUANTIZE:
                shared = x, repeat, k, column_scale, input_scale, experts
                _quantize(setup[0], shared, order, address_of(staged), part, threads)
            else:
                operands = codes, scales, zeros, bias, y
                _multiply(setup[0], operands, order, bands, address_of(staged), part, threads)
