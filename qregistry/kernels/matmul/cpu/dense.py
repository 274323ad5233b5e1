"""A float matrix times few rows, at the speed of memory. A float head is half of a small model."""

import numpy as np
from numba import njit

from qregistry.base.arrays import Tensor
from qregistry.kernels.cpu import memory
from qregistry.kernels.cpu.compiling import FAST
from qregistry.kernels.cpu.memory import BFLOAT16, FLOAT16, FLOAT32, TYPES, narrow, view, widen
from qregistry.kernels.runtime import Runtime

from .bound import BoundMatmul
from .records import BUFFERS, FIELDS, TASK, make_setup, phase, record_at, record_type
from .scratch import divide

SETUP = record_type(*FIELDS, "transposed")


def bind(
    runtime: Runtime, weight: Tensor, bias: Tensor | None, transposed: bool = False
) -> BoundMatmul:
    """For a contiguous weight [N, K], whose type all tensors have.

    A `transposed` one is float32 [K, N], as in Paddle on a CPU.
    """
    n, k = weight.shape[::-1] if transposed else weight.shape
    kind = TYPES.index(runtime.dtype(weight))
    assert kind == FLOAT32 or not transposed
    setup = make_setup(
        SETUP,
        multiply=phase(multiply_dense).address,
        n=n,
        k=k,
        x_type=kind,
        work_size=4 * (k + n),
        transposed=transposed,
    )
    return BoundMatmul(setup, [weight, *[None] * (len(BUFFERS) - 1), bias])


def linear(runtime: Runtime, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """[1, N] from contiguous tensors of one type: x with K values, and a weight [N, K]."""
    y = runtime.empty(x, (1, weight.shape[0]))
    bind(runtime, weight, bias).launcher(runtime)(x.data_ptr(), y.data_ptr(), 1)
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
def _sums(x: np.ndarray, weight: int, start: int, stop: int, y: np.ndarray) -> None:
    """The same for a float32 weight [K, N], four of whose rows are added at a time."""
    k, own = len(x), y[start:stop]
    rows = view(weight, (k, len(y)), np.float32)
    own[:] = 0
    for i in range(0, k - 3, 4):
        a, b, c, d = rows[i, start:], rows[i + 1, start:], rows[i + 2, start:], rows[i + 3, start:]
        p, q, r, s = x[i], x[i + 1], x[i + 2], x[i + 3]
        for j in range(len(own)):
            own[j] += p * a[j] + q * b[j] + r * c[j] + s * d[j]
    for i in range(k - k % 4, k):
        for j in range(len(own)):
            own[j] += x[i] * rows[i, start + j]


@njit(**FAST)
def _products(
    s: np.record, x: np.ndarray, weight: int, start: int, stop: int, y: np.ndarray
) -> None:
    """Each branch compiles to a loop for its own type."""
    if s.transposed:
        _sums(x, weight, start, stop, y)
    elif s.x_type == FLOAT32:
        _dots(x, weight, start, stop, y, FLOAT32)
    elif s.x_type == BFLOAT16:
        _dots(x, weight, start, stop, y, BFLOAT16)
    else:
        _dots(x, weight, start, stop, y, FLOAT16)


def multiply_dense(address: int) -> None:
    t = record_at(address, TASK)
    s = record_at(t.setup, SETUP)
    work = divide(t)[0]
    x, y = view(work, s.k, np.float32), view(work + 4 * s.k, s.n, np.float32)
    start, stop = s.n * t.part // t.parts, s.n * (t.part + 1) // t.parts
    for row in range(t.rows):
        widen(t.x, row * s.k, s.x_type, x)
        _products(s, x, t.codes, start, stop, y)
        if t.bias:
            for i in range(start, stop):
                y[i] += _item(t.bias, i, s.x_type)
        narrow(y[start:stop], t.y, row * s.n + start, s.x_type)
