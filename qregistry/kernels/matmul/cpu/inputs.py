"""An input row as the stored weights meet it: scaled, rotated, reordered and padded."""

import numpy as np
from numba import njit

from qregistry.kernels.cpu.memory import view, widen

from .records import setup_of


def row_size(k: int, width: int) -> int:
    """The bytes that `stored_row` works in."""
    return 4 * (width + -(-k // 16) * 16)


@njit
def stored_row(t: np.record, row: int, memory: int) -> np.ndarray:
    """The float32 input of an output row, at the start of `memory`."""
    s = setup_of(t)
    expert = view(t.experts, t.rows, np.int32)[row] if t.experts else 0
    stored = view(memory, s.width, np.float32)
    values = view(memory + 4 * s.width if t.columns else memory, s.k, np.float32)
    widen(t.x, row // t.repeats * s.k, s.x_type, values)
    if t.column_scale:
        factors = view(t.column_scale + 4 * expert * s.k, s.k, np.float32)
        for i in range(s.k):
            values[i] *= factors[i]
    if s.hadamard > 1:
        _rotate(values, s.hadamard)
    if t.columns:
        columns = view(t.columns + 4 * expert * s.width, s.width, np.int32)
        for i in range(s.width):
            stored[i] = values[columns[i]] if 0 <= columns[i] < s.k else 0
    else:
        stored[s.k :] = 0
    return stored


@njit
def _rotate(values: np.ndarray, block: int) -> None:
    """The fast Walsh-Hadamard transform of each block, in place."""
    half = 1
    while half < block:
        for start in range(0, len(values), 2 * half):
            low, high = values[start : start + half], values[start + half : start + 2 * half]
            for i in range(half):
                low[i], high[i] = low[i] + high[i], low[i] - high[i]
        half *= 2
    factor = np.float32(block**-0.5)
    for i in range(len(values)):
        values[i] *= factor
