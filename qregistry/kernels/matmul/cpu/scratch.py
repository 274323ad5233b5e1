"""Where things lie in a call's scratch memory: the inputs that parts share, then each part's own.

A part's own memory holds its work area, a panel, its staged inputs, and the sorted rows.
"""

import numpy as np
from numba import njit

from .records import setup_of


@njit(inline="always")
def _whole_lines(size: int) -> int:
    return (size + 63) & -64


@njit
def _sizes(s: np.record, rows: int) -> tuple[int, int, int, int]:
    """Of the shared inputs, a panel, a part's own inputs, and all that a part has."""
    shared = (rows + 1) * s.x_stride if rows >= s.shared_rows else 0  # panels read rows in pairs
    own = (min(rows, s.band, s.shared_rows) + 1) * s.x_stride
    panel = s.panel_size if rows >= s.panel_rows else 0
    sorting = 8 * (4 * rows + s.experts + 2)
    return shared, panel, own, _whole_lines(s.work_size + panel + own + sorting)


@njit
def scratch_size(s: np.record, rows: int, parts: int) -> int:
    shared, _, _, each = _sizes(s, rows)
    return 64 + shared + parts * each


@njit
def divide(t: np.record) -> tuple[int, int, int, int]:
    """The addresses of a task's work area, panel, staged inputs and sorted rows."""
    s = setup_of(t)
    shared, panel_size, own, each = _sizes(s, t.rows)
    first = _whole_lines(t.scratch)
    work = first + shared + t.part * each
    panel = work + s.work_size
    return work, panel, first if shared else panel + panel_size, panel + panel_size + own
