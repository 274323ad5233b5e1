"""The stages that take each row by itself. `kind` is the model's type, in `memory.TYPES`."""

import math
from typing import NamedTuple

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.extending import intrinsic

from qregistry.kernels.cpu import attention_tiles
from qregistry.kernels.cpu.compiling import FAST
from qregistry.kernels.cpu.memory import narrow, view, widen
from qregistry.kernels.cpu.stages import ByAddress, unpack
from qregistry.kernels.cpu.vectors import Vectors
from qregistry.kernels.decoding.operands import ACTIVATIONS, RawNorm, Rows
from qregistry.kernels.matmul.cpu import bound
from qregistry.kernels.matmul.cpu.bound import Job

f32 = np.float32
GELU_TANH = ACTIVATIONS.index("gelu_tanh")
PIECE = 1024  # columns at a time, so that one row is shared among threads


@intrinsic
def _exp(typer: object, x: types.Type) -> tuple:
    def lower(context: object, builder: ir.IRBuilder, signature: object, values: list) -> ir.Value:
        return attention_tiles.exp(Vectors(builder), values[0])

    return types.float32(types.float32), lower


@njit(inline="always")
def share(count: int, part: int, parts: int) -> range:
    return range(count * part // parts, count * (part + 1) // parts)


@njit(**FAST)
def gains(norm: RawNorm, size: int, kind: int) -> np.ndarray:
    """Empty if there is no norm."""
    out = np.empty(size if norm.weight else 0, f32)
    widen(norm.weight, np.int64(0), kind, out)
    for i in range(len(out)):
        out[i] += f32(norm.offset)
    return out


@njit(**FAST)
def normalize(x: np.ndarray, factors: np.ndarray, epsilon: float) -> None:
    total = f32(0)
    for i in range(len(factors)):
        total += x[i] * x[i]
    scale = f32(1 / np.sqrt(total / len(x) + epsilon))
    for i in range(len(factors)):
        x[i] *= scale * factors[i]


class NormArguments(NamedTuple):
    kind: int
    size: int
    rows: int
    residual: int
    delta: int
    delta_norm: RawNorm
    norm: RawNorm
    out: int


@ByAddress
def norm(arguments: int, part: int, parts: int) -> None:
    a = unpack(NormArguments, arguments)
    x, change = np.empty(a.size, f32), np.empty(a.size, f32)
    delta_gains, own_gains = gains(a.delta_norm, a.size, a.kind), gains(a.norm, a.size, a.kind)
    for row in share(a.rows, part, parts):
        start = row * a.size
        widen(a.residual, start, a.kind, x)
        if a.delta:
            widen(a.delta, start, a.kind, change)
            normalize(change, delta_gains, a.delta_norm.epsilon)
            for i in range(a.size):
                x[i] += change[i]
            narrow(x, a.residual, start, a.kind)
        normalize(x, own_gains, a.norm.epsilon)
        narrow(x, a.out, start, a.kind)


class GateArguments(NamedTuple):
    kind: int
    activation: int
    rows: int
    width: int
    gate: Rows
    up: Rows
    out: int


@ByAddress
def gate(arguments: int, part: int, parts: int) -> None:
    """Both activations are x * sigmoid(x * (linear + cubic * x * x))."""
    a = unpack(GateArguments, arguments)
    linear = f32(math.sqrt(8 / math.pi) if a.activation == GELU_TANH else 1)
    cubic = linear * f32(0.044715 if a.activation == GELU_TANH else 0)
    gates, ups = np.empty(PIECE, f32), np.empty(PIECE, f32)
    pieces = -(-a.width // PIECE)
    for task in share(a.rows * pieces, part, parts):
        row, column = task // pieces, task % pieces * PIECE
        count = min(PIECE, a.width - column)
        widen(a.gate.address, row * a.gate.stride + column, a.kind, gates[:count])
        widen(a.up.address, row * a.up.stride + column, a.kind, ups[:count])
        for i in range(count):
            x = gates[i]
            small = _exp(-abs(x * (linear + cubic * x * x)))
            gates[i] = ups[i] * x * (small if x < 0 else f32(1)) / (f32(1) + small)
        narrow(gates[:count], a.out, row * a.width + column, a.kind)


class RouteArguments(NamedTuple):
    kind: int  # of the logits
    size: int
    top_k: int
    least_sum: float
    rows: int
    logits: int
    correction: int
    experts: int
    weights: int


@ByAddress
def route(arguments: int, part: int, parts: int) -> None:
    a = unpack(RouteArguments, arguments)
    shares, scores = np.empty(a.size, f32), np.empty(a.size, f32)
    correction = view(a.correction, a.size, f32)
    for row in share(a.rows, part, parts):
        experts = view(a.experts + 4 * row * a.top_k, a.top_k, np.int32)
        weights = view(a.weights + 4 * row * a.top_k, a.top_k, f32)
        widen(a.logits, row * a.size, a.kind, shares)
        top, total, kept = shares[0], f32(0), f32(0)
        for e in range(a.size):
            top = max(top, shares[e])
        for e in range(a.size):
            shares[e] = _exp(shares[e] - top)
            total += shares[e]
        for e in range(a.size):
            shares[e] /= total
            scores[e] = shares[e] + correction[e]
        for k in range(a.top_k):
            best = 0
            for e in range(a.size):
                best = e if scores[e] > scores[best] else best
            experts[k], weights[k], scores[best] = best, shares[best], -np.inf
            kept += shares[best]
        for k in range(a.top_k):
            weights[k] /= max(kept, f32(a.least_sum))


class MixArguments(NamedTuple):
    kind: int
    size: int
    top_k: int
    rows: int
    results: int
    weights: int
    shared: int
    out: int


@ByAddress
def mix(arguments: int, part: int, parts: int) -> None:
    a = unpack(MixArguments, arguments)
    total, each = np.empty(a.size, f32), np.empty(a.size, f32)
    weights = view(a.weights, a.rows * a.top_k, f32)
    for row in share(a.rows, part, parts):
        if a.shared:
            widen(a.shared, row * a.size, a.kind, total)
        else:
            total[:] = 0
        for k in range(row * a.top_k, (row + 1) * a.top_k):
            widen(a.results, k * a.size, a.kind, each)
            weight = weights[k]
            for i in range(a.size):
                total[i] += weight * each[i]
        narrow(total, a.out, row * a.size, a.kind)


class WidenArguments(NamedTuple):
    kind: int
    size: int
    source: int
    out: int
    counter: int
    advance: int


@ByAddress
def to_float32(arguments: int, part: int, parts: int) -> None:
    a = unpack(WidenArguments, arguments)
    own = share(a.size, part, parts)
    widen(a.source, own.start, a.kind, view(a.out + 4 * own.start, own.stop - own.start, f32))
    if part == 0:
        view(a.counter, 1, np.int32)[0] += a.advance


class MatmulArguments(NamedTuple):
    matmul: int
    job: Job


@ByAddress
def prepare_inputs(arguments: int, part: int, parts: int) -> None:
    a = unpack(MatmulArguments, arguments)
    bound.stage(a.matmul, a.job, part, parts)


@ByAddress
def multiply(arguments: int, part: int, parts: int) -> None:
    a = unpack(MatmulArguments, arguments)
    bound.multiply(a.matmul, a.job, part, parts)
