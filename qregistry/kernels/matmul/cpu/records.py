"""The records of int64 values through which the compiled parts of a CPU matmul talk."""

from collections.abc import Callable
from functools import cache, partial

import numpy as np
from numba import cfunc, njit, types
from numba.core.ccallback import CFunc

from qregistry.kernels.cpu.compiling import compile_cached, source_digest
from qregistry.kernels.cpu.memory import view
from qregistry.kernels.matmul.reference import WEIGHT_BUFFERS

BUFFERS = (*WEIGHT_BUFFERS, "columns", "column_scale", "input_scale")


def record_type(*names: str) -> np.dtype:
    return np.dtype([(name, np.int64) for name in names])


# What stays the same from call to call: the `s` of a driver, which appends fields of its own.
FIELDS = (
    "stage",  # the address of a `phase`, or 0 where parts always stage their own inputs
    "multiply",
    "n",
    "k",
    "width",
    "hadamard",
    "experts",
    "codes_size",  # bytes of a tile
    "scales_size",
    "zeros_size",
    "x_type",
    "y_type",
    "x_stride",  # bytes from one staged input row to the next
    "band",  # input rows that share the decoding of a tile
    "panel_rows",  # from this many, weights are decoded into a panel
    "panel_size",  # bytes of scratch memory, for each part
    "work_size",
)
SETUP = record_type(*FIELDS)
# One part of one call: the `t` of a driver. Absent buffers have the address 0.
TASK = record_type(
    "setup", *BUFFERS, "bias", "x", "y", "rows", "repeats", "experts", "scratch", "part", "parts"
)


def make_setup(kind: np.dtype, **fields: float) -> np.ndarray:
    """A record whose other fields are 0."""
    setup = np.zeros(1, kind)
    for name, value in fields.items():
        setup[name] = value
    return setup


@njit(inline="always")
def record_at(address: int, kind: np.dtype) -> np.record:
    return view(address, 1, kind)[0]


@njit(inline="always")
def setup_of(t: np.record) -> np.record:
    """The fields that all drivers have."""
    return record_at(t.setup, SETUP)


@cache
def phase(function: Callable[[int], None]) -> CFunc:
    """Compile a function of a task's address, so that other compiled code can `call` it."""
    function.__qualname__ += f"_{source_digest()}"
    return compile_cached(partial(cfunc, types.void(types.int64), error_model="numpy"), function)
