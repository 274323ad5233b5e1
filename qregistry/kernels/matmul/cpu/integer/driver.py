"""Staging and tasks around the generated functions. Compiled once, for all schemes."""

import numpy as np
from numba import njit

from qregistry.kernels.cpu.generated import call
from qregistry.kernels.cpu.memory import prefetch, view
from qregistry.kernels.matmul.cpu.bands import (
    BIAS_SIZE,
    begin,
    destination,
    rows_of,
    shares_inputs,
    sort_rows,
    take_row_group,
)
from qregistry.kernels.matmul.cpu.inputs import stored_row
from qregistry.kernels.matmul.cpu.records import FIELDS, TASK, record_at, record_type, setup_of
from qregistry.kernels.matmul.cpu.scratch import divide
from qregistry.layout import STRIP, TILE

SETUP = record_type(
    *FIELDS,
    "quantize",  # generated functions
    "few_rows",
    "many_rows",
    "steps",
    "panels",
)


@njit
def _quantize(s: np.record, t: np.record, rows: np.ndarray, work: int, staged: int) -> None:
    for i, row in enumerate(rows):
        stored_row(t, row, work + BIAS_SIZE)
        expert = view(t.experts, t.rows, np.int32)[row] if t.experts else 0
        scale = t.input_scale + 4 * expert
        call(s.quantize, (work + BIAS_SIZE, scale, s.width // STRIP, staged + i * s.x_stride))


def stage_integers(address: int) -> None:
    """Quantize a part's share of the rows, each to its sorted place."""
    t = record_at(address, TASK)
    s = record_at(t.setup, SETUP)
    work, _, staged, sorting = divide(t)
    order, _ = sort_rows(t, sorting)
    start, stop = t.rows * t.part // t.parts, t.rows * (t.part + 1) // t.parts
    _quantize(s, t, order[start:stop], work, staged + start * s.x_stride)


def multiply_integers(address: int) -> None:
    t = record_at(address, TASK)
    s = record_at(t.setup, SETUP)
    work, panel, staged, sorting = divide(t)
    is_shared = shares_inputs(setup_of(t), t.rows, t.parts)
    if not is_shared:
        take_row_group(t)
    order, bands, tiles, own = begin(t, sorting)
    staged_band = -1
    for task in own[0]:
        band, column = task // tiles, task % tiles * TILE
        expert, first, last = bands[band, 0], bands[band, 1], bands[band, 2]
        tile = expert * tiles + task % tiles
        scales, zeros = t.scales + tile * s.scales_size, t.zeros + tile * s.zeros_size
        if not is_shared and band != staged_band:
            _quantize(s, t, order[first:last], work, staged)
            staged_band = band
        start, stop = rows_of(bands[band], task, own)
        if start < stop:
            weight = t.codes + tile * s.codes_size, scales, zeros, s.width // STRIP, s.steps
            place = start if is_shared else start - first
            inputs = staged + place * s.x_stride, s.x_stride, stop - start
            to = destination(t, order[start:stop], expert, column, work)
            is_few = stop - start < s.panel_rows
            if not is_few or s.scales_size <= 4 * TILE:  # else they are fetched with the codes
                prefetch(scales + s.scales_size, s.scales_size)
                prefetch(zeros + s.zeros_size, s.zeros_size)
            function = s.few_rows if is_few else s.many_rows
            call(function, (*weight, *inputs, *to, panel, s.panels))
