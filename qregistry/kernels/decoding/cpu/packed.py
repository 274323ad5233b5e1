"""A quantized cache's conversions, called by address so that a float cache compiles none."""

from typing import NamedTuple

import numpy as np
from numba import njit

from qregistry.kernels.cache import numba_kernels
from qregistry.kernels.cpu.attention import RawBuffer
from qregistry.kernels.cpu.memory import view
from qregistry.kernels.cpu.stages import ByAddress, unpack


class Arguments(NamedTuple):
    buffer: RawBuffer
    table: int  # of one head
    rows: int  # float32 [height, size], changed in place
    height: int
    token: int
    lowest: int
    highest: int


@njit
def _arrays(a: Arguments) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The table, the rows, and spare memory."""
    size = a.buffer.size
    rows = view(a.rows, (a.height, size), np.float32)
    return view(a.table, (2, size), np.float32), rows, np.empty(rows.size, np.float32)


@ByAddress
def pack(arguments: int) -> None:
    a = unpack(Arguments, arguments)
    table, rows, spare = _arrays(a)
    numba_kernels.pack(a.buffer, table, (a.lowest, a.highest), a.token, rows[0], spare)


@ByAddress
def meet(arguments: int) -> None:
    a = unpack(Arguments, arguments)
    numba_kernels.meet(a.buffer, *_arrays(a))


@ByAddress
def restore(arguments: int) -> None:
    a = unpack(Arguments, arguments)
    numba_kernels.restore(a.buffer, *_arrays(a))
