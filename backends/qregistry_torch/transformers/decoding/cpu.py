"""What sits between a step's packed products on a CPU. torch would spend longer dispatching it."""

from functools import partial
from typing import Any

import numpy as np
from numba import njit, prange

from qregistry.base.arrays import Tensor
from qregistry.kernels.cpu import pool
from qregistry.kernels.cpu.compiling import kernel
from qregistry.kernels.cpu.memory import TYPES, narrow, view, widen
from qregistry.kernels.matmul.cpu import dense
from qregistry.kernels.matmul.cpu.dense import FAST, load
from qregistry.kernels.runtime import Runtime
from qregistry_torch_core.runtime import RUNTIME

from .blocks import Sizes

BLOCK = 32  # cached positions widened at a time
linear = partial(dense.linear, RUNTIME)


class Kernels:
    """Arguments are addresses of vectors in the model's type, unless they are numbers.

    norm(residual, delta, weight, epsilon, out): adds `delta` to the residual, then RMSNorm.
    gate(gate, up, out): `silu(gate) * up`.
    attend(q, k, v, keys, values, capacity, position, cos, sin, partner, q_weight, q_epsilon,
        k_weight, k_epsilon, scaling, out): normalizes each head of q and k if the model does,
        rotates them, caches k and v at `position` (the address of an int32), and attends.
    """

    def __init__(self, sizes: Sizes, like: Tensor, runtime: Runtime) -> None:
        kind, self.guard = TYPES.index(sizes.dtype), pool.pool_guard()
        self.norm = partial(_norm, kind, sizes.hidden)
        self.gate = partial(_gate, kind, sizes.inner)
        self.fixed = kind, sizes.heads, sizes.key_heads, sizes.head
        self.threads = runtime.threads()

    def attend(self, *arguments: Any) -> None:
        pool.use_threads(self.threads)
        with self.guard:
            _attend(*self.fixed, *arguments)


@njit(**FAST)
def _normalize(x: np.ndarray, weight: int, epsilon: float, kind: int) -> None:
    total, factors = np.float32(0), load(weight, 0, len(x), kind)
    for i in range(len(x)):
        total += x[i] * x[i]
    scale = np.float32(1 / np.sqrt(total / len(x) + epsilon))
    for i in range(len(x)):
        x[i] *= scale * factors[i]


@kernel(**FAST)
def _norm(kind: int, n: int, residual: int, delta: int, weight: int, eps: float, out: int) -> None:
    x, change = load(residual, 0, n, kind), load(delta, 0, n, kind)
    for i in range(n):
        x[i] += change[i]
    narrow(x, residual, 0, kind)
    _normalize(x, weight, eps, kind)
    narrow(x, out, 0, kind)


@kernel(**FAST)
def _gate(kind: int, n: int, gate: int, up: int, out: int) -> None:
    x, factors = load(gate, 0, n, kind), load(up, 0, n, kind)
    for i in range(n):
        x[i] *= factors[i] / (np.float32(1) + np.exp(-x[i]))
    narrow(x, out, 0, kind)


@njit(**FAST)
def _rotated(
    source: int, head: int, size: int, weight: int, epsilon: float, rotation: tuple, kind: int
) -> np.ndarray:
    cos, sin, partner, position = rotation
    x, partners = load(source, head * size, size, kind), view(partner, size, np.int32)
    if weight:
        _normalize(x, weight, epsilon, kind)
    out, sines = load(cos, position * size, size, kind), load(sin, position * size, size, kind)
    for i in range(size):
        out[i] = out[i] * x[i] + sines[i] * x[partners[i]]
    return out


@njit(**FAST)
def _one_head(
    query: np.ndarray, keys: int, values: int, start: int, length: int, scaling: float, kind: int
) -> np.ndarray:
    size, best, total = len(query), np.float32(-np.inf), np.float32(0)
    scores, block = np.empty(length, np.float32), np.empty(BLOCK * size, np.float32)
    for t in range(length):
        if t % BLOCK == 0:
            widen(keys, start + t * size, kind, block[: min(BLOCK, length - t) * size])
        row, score = block[t % BLOCK * size :], np.float32(0)
        for i in range(size):
            score += query[i] * row[i]
        scores[t] = score * np.float32(scaling)
        best = max(best, scores[t])
    out = np.zeros(size, np.float32)
    for t in range(length):
        if t % BLOCK == 0:
            widen(values, start + t * size, kind, block[: min(BLOCK, length - t) * size])
        row, share = block[t % BLOCK * size :], np.exp(scores[t] - best)
        total += share
        for i in range(size):
            out[i] += share * row[i]
    for i in range(size):
        out[i] /= total
    return out


@kernel(parallel=True, **FAST)
def _attend(
    kind: int,
    heads: int,
    key_heads: int,
    size: int,
    q: int,
    k: int,
    v: int,
    keys: int,
    values: int,
    capacity: int,
    position: int,
    cos: int,
    sin: int,
    partner: int,
    q_weight: int,
    q_epsilon: float,
    k_weight: int,
    k_epsilon: float,
    scaling: float,
    out: int,
) -> None:
    now = np.int64(view(position, 1, np.int32)[0])
    for head in range(key_heads):
        key = _rotated(k, head, size, k_weight, k_epsilon, (cos, sin, partner, now), kind)
        narrow(key, keys, (head * capacity + now) * size, kind)
        narrow(load(v, head * size, size, kind), values, (head * capacity + now) * size, kind)
    for index in prange(heads):
        own = np.int64(index)
        query = _rotated(q, own, size, q_weight, q_epsilon, (cos, sin, partner, now), kind)
        start = own // (heads // key_heads) * capacity * size
        narrow(_one_head(query, keys, values, start, now + 1, scaling, kind), out, own * size, kind)
