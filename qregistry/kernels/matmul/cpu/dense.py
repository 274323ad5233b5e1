"""A float matrix times one row, at the speed of memory. A float head is half of a small model."""

import numpy as np
from numba import njit, prange

from qregistry.base.arrays import Tensor
from qregistry.kernels.cpu import memory, pool
from qregistry.kernels.cpu.compiling import FAST, kernel
from qregistry.kernels.cpu.memory import BFLOAT16, FLOAT16, FLOAT32, TYPES, narrow, view, widen
from qregistry.kernels.runtime import Runtime


def linear(runtime: Runtime, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """[1, N] from contiguous tensors of one type: x with K values, and a weight [N, K]."""
    n, k = weight.shape
    y = runtime.empty(x, (1, n))
    addresses = [0 if each is None else each.data_ptr() for each in (x, weight, bias, y)]
    with pool.pool_guard():
        threads = pool.use_threads(runtime.threads())
        _linear(TYPES.index(runtime.dtype(x)), threads, n, k, *addresses)
    return y


@njit(**FAST)
def load(address: int, start: int, count: int, kind: int) -> np.ndarray:
    values = np.empty(count, np.float32)
    widen(address, start, kind, values)
    return values


@njit(inline="always")
def _item(address: int, i: int, kind: int) -> float:
    if kind == FLOAT32:
        return view(address, 1, np.float32)[np.uint64(i)]
    word = view(address, 1, np.int16)[np.uint64(i)]
    return memory.from_bits(word << 16) if kind == BFLOAT16 else memory.from_half(word)


@njit(inline="always")
def _dots(x: np.ndarray, weight: int, start: int, stop: int, y: np.ndarray, kind: int) -> None:
    """Four rows at a time, from far apart: one stream of reads cannot keep memory busy."""
    k, gap = len(x), (stop - start + 3) // 4
    for a in range(start, start + gap):
        b, c, d = min(a + gap, stop - 1), min(a + 2 * gap, stop - 1), min(a + 3 * gap, stop - 1)
        p = q = r = s = np.float32(0)
        for i in range(k):
            p += x[i] * _item(weight, a * k + i, kind)
            q += x[i] * _item(weight, b * k + i, kind)
            r += x[i] * _item(weight, c * k + i, kind)
            s += x[i] * _item(weight, d * k + i, kind)
        y[a], y[b], y[c], y[d] = p, q, r, s


@njit(**FAST)
def _rows(x: np.ndarray, weight: int, start: int, stop: int, y: np.ndarray, kind: int) -> None:
    if kind == FLOAT32:  # each branch compiles to a loop for its own type
        _dots(x, weight, start, stop, y, FLOAT32)
    elif kind == BFLOAT16:
        _dots(x, weight, start, stop, y, BFLOAT16)
    else:
        _dots(x, weight, start, stop, y, FLOAT16)


@kernel(parallel=True, **FAST)
def _linear(
    kind: int, parts: int, n: int, k: int, x: int, weight: int, bias: int, out: int
) -> None:
    inputs, y = load(x, 0, k, kind), np.empty(n, np.float32)
    for index in prange(parts):
        part = np.int64(index)
        _rows(inputs, weight, n * part // parts, n * (part + 1) // parts, y, kind)
    if bias:
        for i, offset in enumerate(load(bias, 0, n, kind)):
            y[i] += offset
    narrow(y, out, 0, kind)
