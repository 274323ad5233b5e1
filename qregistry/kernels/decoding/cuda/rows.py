"""The step's Triton kernels that take each row by itself."""
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from qregistry.kernels.cuda.overlap import admit_next, await_inputs


@triton.jit
def take_turn(OVERLAP: tl.constexpr):
    """Lets the next matmul start fetching its weights, and waits for the previous one."""
    admit_next(OVERLAP)
    await_inputs(OVERLAP)


@triton.jit
def _normalized(x, gains, epsilon, N: tl.constexpr):
    return x * tl.rsqrt(tl.sum(x * x) / N + epsilon) * gains


@triton.jit
def norm(
    Residual, Delta, DeltaWeight, delta_epsilon, delta_offset, Weight, epsilon, offset, Out,
    N: tl.constexpr, BLOCK: tl.constexpr, ADDS: tl.constexpr, DELTA_NORM: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    i = tl.arange(0, BLOCK)
    at = tl.program_id(0) * N + i
    gains = tl.load(Weight + i, i < N, 0.0).to(tl.float32) + offset
    if DELTA_NORM:
        delta_gains = tl.load(DeltaWeight + i, i < N, 0.0).to(tl.float32) + delta_offset
    take_turn(OVERLAP)
    x = tl.load(Residual + at, i < N, 0.0).to(tl.float32)
    if ADDS:
        delta = tl.load(Delta + at, i < N, 0.0).to(tl.float32)
        if DELTA_NORM:
            delta = _normalized(delta, delta_gains, delta_epsilon, N)
        x += delta
    y = _normalized(x, gains, epsilon, N)
    if ADDS:
        tl.debug_barrier()  # several threads may have read each element
        tl.store(Residual + at, x.to(Out.dtype.element_ty), i < N)
    tl.store(Out + at, y.to(Out.dtype.element_ty), i < N)


@triton.jit
def gate(
    Gate, gate_stride, Up, up_stride, Out,
    N: tl.constexpr, BLOCK: tl.constexpr, GELU: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    row, i = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    take_turn(OVERLAP)
    x = tl.load(Gate + row * gate_stride + i, i < N, 0.0).to(tl.float32)
    up = tl.load(Up + row * up_stride + i, i < N, 0.0).to(tl.float32)
    logit = 1.5957691216057308 * (x + 0.044715 * x * x * x) if GELU else x
    tl.store(Out + row * N + i, (x / (1 + tl.exp(-logit)) * up).to(Out.dtype.element_ty), i < N)


@triton.jit
def route(
    Logits, Correction, least_sum, Experts, Weights,
    N: tl.constexpr, BLOCK: tl.constexpr, TOP_K: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """It admits no kernel early: the next may need its experts to know which weights to fetch."""
    row, e = tl.program_id(0), tl.arange(0, BLOCK)
    await_inputs(OVERLAP)
    logits = tl.load(Logits + row * N + e, e < N, float("-inf")).to(tl.float32)
    shares = tl.exp(logits - tl.max(logits))
    shares /= tl.sum(shares)
    scores = shares + tl.load(Correction + e, e < N, float("-inf"))
    scores = tl.where((scores == scores) | (e >= N), scores, 0.0)  # NaN must still choose
    rank = tl.full([BLOCK], TOP_K, tl.int32)
    for k in tl.static_range(TOP_K):
        is_left = (rank == TOP_K) & (e < N)
        left = tl.where(is_left, scores, float("-inf"))
        best = tl.min(tl.where(is_left & (left == tl.max(left)), e, BLOCK))
        rank = tl.where(e == best, k, rank)
    is_kept = rank < TOP_K
    total = tl.maximum(tl.sum(tl.where(is_kept, shares, 0.0)), least_sum)
    tl.store(Experts + row * TOP_K + rank, e, is_kept)
    tl.store(Weights + row * TOP_K + rank, shares / total, is_kept)


@triton.jit
def mix(
    Results, Weights, Shared, Out,
    N: tl.constexpr, BLOCK: tl.constexpr, TOP_K: tl.constexpr, SHARED: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    row, i = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    take_turn(OVERLAP)
    total = tl.zeros([BLOCK], tl.float32)
    if SHARED:
        total += tl.load(Shared + row * N + i, i < N, 0.0).to(tl.float32)
    for k in tl.static_range(TOP_K):
        result = tl.load(Results + (row * TOP_K + k) * N + i, i < N, 0.0).to(tl.float32)
        total += tl.load(Weights + row * TOP_K + k) * result
    tl.store(Out + row * N + i, total.to(Out.dtype.element_ty), i < N)


@triton.jit
def widen(count, Source, Floats, Counter, advance, BLOCK: tl.constexpr, OVERLAP: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    await_inputs(OVERLAP)
    tl.store(Floats + i, tl.load(Source + i, i < count).to(tl.float32), i < count)
    if tl.program_id(0) == 0:
        counted = tl.load(Counter)
        tl.debug_barrier()
        tl.store(Counter, counted + advance)
