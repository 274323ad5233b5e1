"""Where things lie in a call's scratch memory: the inputs that parts share, then each part's own.

A part's own memory holds its work area, a panel, its staged inputs, and the sorted rows.
"""

import numpy as np
from numba import njit

from .bands import SHARED_ROWS, shares_inputs
from .records import setup_of


@njit(inline="always")
def _whole_lines(size: int) -> int:
    return (size + 63) & -64


@njit
def _sizes(s: np.record, rows: int, parts: int) -> tuple[int, int, int, int]:
    """Of the shared inputs, a panel, a part's own inputs, and all that a part has.

    None shrinks as rows grow. Panels read rows in pairs, so inputs have a spare one.
    """
    shared, own = 0, min(rows, s.band)
    if s.stage and not s.experts and parts > 2:
        shared = rows + 1
        own = min(own, max(SHARED_ROWS, 2 * rows // parts + 1))
    panel = s.panel_size if rows >= s.panel_rows else 0
    sorting = 8 * (4 * rows + s.experts + 2)
    inputs = (own + 1) * s.x_stride
    return shared * s.x_stride, panel, inputs, _whole_lines(s.work_size + panel + inputs + sorting)


@njit
def scratch_size(s: np.record, rows: int, parts: int) -> int:
    shared, _, _, each = _sizes(s, rows, parts)
    return 64 + shared + parts * each


@njit
def divide(t: np.record) -> tuple[int, int, int, int]:
    """The addresses of a task's work area, panel, staged inputs and sorted rows."""
    s = setup_of(t)
    shared, panel_size, own, each = _sizes(s, t.rows, t.parts)
    first = _whole_lines(t.scratch)
    work = first + shared + t.part * each
    panel = work + s.work_size
    inputs = panel + panel_size
    return work, panel, first if shares_inputs(s, t.rows, t.parts) else inputs, inputs + own
