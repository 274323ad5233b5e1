"""The step's CPU kernels. A framework would spend longer dispatching these than they take."""

from functools import partial

import numpy as np
from numba import njit

from qregistry.base.arrays import Tensor
from qregistry.kernels.cpu import pool
from qregistry.kernels.cpu.attention import RawBuffer, attend_in_spans
from qregistry.kernels.cpu.compiling import FAST, kernel
from qregistry.kernels.cpu.memory import TYPES, narrow, view
from qregistry.kernels.matmul.cpu import dense
from qregistry.kernels.matmul.cpu.dense import load
from qregistry.kernels.runtime import Runtime

from .decoder import Sizes

SPAN = 128  # tokens in one task; few, since a small model has fewer key heads than a CPU has cores


class CpuStepKernels:
    """What sits between a step's matmuls. Vectors are passed by address, in the model's type.

    Attributes:
        linear: One row through a float layer.
        norm: (residual, delta, weight, epsilon, out): add `delta` to the residual, then RMSNorm.
        gate: (gate, up, out): `silu(gate) * up`.
    """

    linear = staticmethod(dense.linear)

    def __init__(self, sizes: Sizes, like: Tensor, runtime: Runtime) -> None:
        kind = TYPES.index(sizes.dtype)
        self.norm = partial(_norm, kind, sizes.hidden)
        self.gate = partial(_gate, kind, sizes.inner)
        self.shape = kind, sizes.heads, sizes.key_heads, sizes.head
        self.guard = pool.pool_guard()
        self.threads = runtime.threads()

    def attend(self, *arguments: object) -> None:
        pool.use_threads(self.threads)
        with self.guard:
            _attend(self.shape, *arguments)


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
    source: int, heads: int, size: int, kind: int,
    norm: tuple, rotation: tuple, now: int, scaling: float,
) -> np.ndarray:  # fmt: skip
    weight, epsilon = norm
    cos, sin, partner = rotation
    cosines, sines = load(cos, now * size, size, kind), load(sin, now * size, size, kind)
    partners = view(partner, size, np.int32)
    x, out = load(source, 0, heads * size, kind), np.empty((heads, size), np.float32)
    for head in range(heads):
        own = x[head * size :][:size]
        if weight:
            _normalize(own, weight, epsilon, kind)
        for i in range(size):
            out[head, i] = (cosines[i] * own[i] + sines[i] * own[partners[i]]) * np.float32(scaling)
    return out


@njit(**FAST)
def _no_bias(length: int) -> np.ndarray:
    """A parallel kernel would wake its threads to fill these zeros."""
    return np.zeros((1, length), np.float32)


@kernel(parallel=True, **FAST)
def _attend(
    shape: tuple, qkv: tuple, cache: tuple, rotation: tuple, norms: tuple, scaling: float, out: int
) -> None:
    """Normalize each head of q and k if the model does, rotate them, cache k and v, and attend.

    `norms` are the weight and the epsilon of q, then of k; or zeros.
    """
    kind, heads, key_heads, size = shape
    q, k, v = qkv
    keys, values, capacity, position = cache
    now = int(view(position, 1, np.int32)[0])
    new_keys = _rotated(k, key_heads, size, kind, norms[2:], rotation, now, 1.0)
    for head in range(key_heads):
        narrow(new_keys[head], keys, (head * capacity + now) * size, kind)
        narrow(load(v, head * size, size, kind), values, (head * capacity + now) * size, kind)
    queries = _rotated(q, heads, size, kind, norms[:2], rotation, now, scaling)
    attended = attend_in_spans(
        RawBuffer(keys, 0, capacity, size, kind, 0, 0),
        RawBuffer(values, 0, capacity, size, kind, 0, 0),
        0,
        queries.reshape(key_heads, -1, size),
        _no_bias(now + 1),
        SPAN,
    )
    narrow(attended.reshape(-1), out, 0, kind)
