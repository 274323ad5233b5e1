"""Plain rounding to integers on a CPU, from a weight's own bits and with no float32 copy of it."""

import numpy as np

from qregistry.base.arrays import Array, dtype_name
from qregistry.kernels.cpu.compiling import kernel
from qregistry.numerics.quantizers.grid import Fit, fit_range
from qregistry.numerics.quantizers.loops import Loops
from qregistry.numerics.quantizers.weights import require_finite
from qregistry.numerics.scheme import Grid

BAND = 1 << 20  # values that stay in a cache from their extremes to their codes


class RoundingLoops(Loops):
    """It uses one thread, as starting a second for each weight costs more than it gains."""

    def round_rows(self, rows: Array, grid: Grid) -> tuple[Array, Fit]:
        codes = np.empty(rows.shape, np.int8)
        scales, zeros = np.zeros((2, *grid.scale_shape(rows.shape)), np.float32)
        step = max(1, BAND // rows.shape[1])
        for start in range(0, len(rows), step):
            band = slice(start, start + step)
            _round_band(rows[band], grid, codes[band], scales[band], zeros[band])
        return codes, Fit(scales, zeros if grid.zero_point else None)


def _round_band(rows: Array, grid: Grid, codes: Array, scales: Array, zeros: Array) -> None:
    is_short = dtype_name(rows) == "bfloat16"
    rows = np.ascontiguousarray(rows, None if is_short else np.float32)
    bits = rows.view(np.uint16 if is_short else np.uint32)
    width = grid.group_shape(rows.shape)[1]
    end_bits = np.empty((2, *scales.shape), bits.dtype)
    _extremes(bits.view(f"i{bits.itemsize}"), bits, width, end_bits)
    ends = end_bits.view(rows.dtype).astype(np.float32)
    require_finite(ends)
    fit = fit_range(ends[0].clip(None, 0), ends[1].clip(0, None), grid)
    scales[:] = fit.scale
    if fit.zero is not None:
        zeros[:] = fit.zero
    _snap(bits, width, scales, zeros, np.float32(grid.number.max), codes)


@kernel()
def _extremes(signed: Array, unsigned: Array, width: int, ends: Array) -> None:
    """As unsigned bits the lowest negative float is the largest, and as signed ones the highest."""
    for row in range(len(signed)):
        for group in range(ends.shape[2]):
            columns = slice(group * width, (group + 1) * width)
            as_signed, as_unsigned = signed[row, columns], unsigned[row, columns]
            high, low = as_signed[0], as_unsigned[0]
            for i in range(len(as_signed)):
                high = max(high, as_signed[i])
                low = max(low, as_unsigned[i])
            ends[0, row, group] = low
            ends[1, row, group] = high


@kernel()
def _snap(bits: Array, width: int, scales: Array, zeros: Array, top: float, codes: Array) -> None:
    shift = 32 - 8 * bits.itemsize
    bottom = -top - np.float32(1)
    for row in range(len(bits)):
        for group in range(scales.shape[1]):
            columns = slice(group * width, (group + 1) * width)
            given, found = bits[row, columns], codes[row, columns]
            scale, zero = scales[row, group], zeros[row, group]
            for i in range(len(given)):
                value = np.uint32(given[i] << shift).view(np.float32)
                found[i] = np.int32(np.rint(min(max(value / scale + zero, bottom), top)))
