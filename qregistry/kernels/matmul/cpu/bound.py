"""Running a CPU matmul by address: from compiled code in parts, or from Python on all threads.

Compiled code calls `stage` for every part if `needs_staging`, waits for them all, and then calls
`multiply` for every part. Any thread may run any part, and none of this allocates or waits.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cache, partial
from typing import NamedTuple, cast

import numpy as np
from numba import njit, prange, types
from numba.core.dispatcher import Dispatcher

from qregistry.base.arrays import Tensor
from qregistry.kernels.cpu import pool
from qregistry.kernels.cpu.compiling import kernel
from qregistry.kernels.cpu.generated import call
from qregistry.kernels.cpu.memory import address_of, keep, view
from qregistry.kernels.runtime import Runtime

from .bands import shares_inputs
from .records import BUFFERS, SETUP, record_at
from .scratch import scratch_size

# Products that one thread computes sooner than it wakes the others, which takes about 3 us.
SERIAL_FLOATS, SERIAL_INTEGERS = 1 << 17, 1 << 19
OPERANDS = len(BUFFERS) + 2  # with the setup before them and the bias after


class Job(NamedTuple):
    """y [rows, N] from x [rows / repeat, K]. `experts` is int32 [rows], or 0 for a dense layer."""

    x: int
    y: int
    rows: int
    repeat: int
    experts: int
    scratch: int  # of any alignment and content


class BoundMatmul:
    """A kernel with one layer's tensors, which it keeps alive: its `BUFFERS`, then its bias."""

    def __init__(self, setup: np.ndarray, tensors: Sequence[Tensor | None]) -> None:
        self.setup = setup
        self.tensors = tensors
        addresses = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
        self.operands = np.array([setup.ctypes.data, *addresses], np.int64)
        self.address = self.operands.ctypes.data

    def scratch_size(self, rows: int, parts: int) -> int:
        """In bytes. It also serves fewer rows."""
        return _scratch_size(self.address, rows, parts)

    def needs_staging(self, rows: int, parts: int) -> bool:
        return _shares_inputs(self.address, rows, parts)

    def launcher(self, runtime: Runtime) -> Callable[[int, int, int], None]:
        """A dense layer's call from Python: of x's address, y's, and the rows.

        It does not keep the layer's tensors alive.
        """
        return partial(_launch, runner(), runtime, self.setup, self.operands.tolist())


def _launch(
    run: Callable[..., None], runtime: Runtime, held_setup: np.ndarray, operands: list[int],
    x: int, y: int, rows: int,
) -> None:  # fmt: skip
    run(pool.use_threads(runtime.threads()), *operands, x, y, rows, 1, 0)


@njit(inline="always")
def _setup(matmul: int) -> np.record:
    return record_at(view(matmul, 1, np.int64)[0], SETUP)


@njit
def _call(function: int, matmul: int, job: Job, part: int, parts: int) -> None:
    o = view(matmul, OPERANDS, np.int64)
    operands = o[0], o[1], o[2], o[3], o[4], o[5], o[6], o[7], o[8], o[9]
    call(function, (*operands, *job[:], np.int64(part), np.int64(parts)))


@njit
def stage(matmul: int, job: Job, part: int, parts: int) -> None:
    _call(_setup(matmul).stage, matmul, job, part, parts)


@njit
def multiply(matmul: int, job: Job, part: int, parts: int) -> None:
    _call(_setup(matmul).multiply, matmul, job, part, parts)


@kernel()
def _scratch_size(matmul: int, rows: int, parts: int) -> int:
    return scratch_size(_setup(matmul), rows, parts)


@kernel()
def _shares_inputs(matmul: int, rows: int, parts: int) -> bool:
    return shares_inputs(_setup(matmul), rows, parts)


@cache
def runner() -> Callable[..., None]:
    """`_run`, without numba's dispatch on types, and within the pool's lock if it has one."""
    guard = pool.pool_guard()
    run = cast(Dispatcher, _run).compile((types.int64,) * (OPERANDS + 6))

    def guarded(*arguments: int) -> None:
        with guard:
            run(*arguments)

    return run if isinstance(guard, nullcontext) else guarded


@kernel(parallel=True)
def _run(
    threads: int, setup: int,
    codes: int, scales: int, zeros: int, second_scale: int, code_map: int,
    columns: int, column_scale: int, input_scale: int, bias: int,
    x: int, y: int, rows: int, repeat: int, experts: int,
) -> None:  # fmt: skip
    """One part for each thread. Plain integers are the arguments that numba takes soonest."""
    s = record_at(setup, SETUP)
    parts = threads if rows * s.n * s.k > (SERIAL_INTEGERS if s.stage else SERIAL_FLOATS) else 1
    memory = np.empty(scratch_size(s, rows, parts), np.uint8)
    scratch = address_of(memory)
    weight = codes, scales, zeros, second_scale, code_map
    operands = np.array((setup, *weight, columns, column_scale, input_scale, bias))
    matmul = address_of(operands)
    for function in (s.stage if shares_inputs(s, rows, parts) else 0, s.multiply):
        if function and parts == 1:
            _call(function, matmul, Job(x, y, rows, repeat, experts, scratch), np.int64(0), parts)
        elif function:
            for part in prange(parts):
                job = Job(x, y, rows, repeat, experts, scratch)
                _call(function, matmul, job, np.int64(part), parts)
    keep(memory)
    keep(operands)
