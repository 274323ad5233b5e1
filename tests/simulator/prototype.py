"""Two int4 kernels that gave right results on a real H100, and so can test the simulator.

They share no code with the product. Leave them as they are: an edit would void that evidence.

Both read one packing. Words are [N/64, K/128, 64, 32] int16, and nibble j of word c holds element
32*j + c of that row's group of 128. Scales are [N/64, K/128, 64]. Inputs are bfloat16.
"""

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2
from triton.experimental.gluon.language.nvidia.hopper import (
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

# Renamed after Triton 3.6.
barrier = getattr(gl, "barrier", None) or gl.thread_barrier
async_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared


@triton.constexpr_function
def plane_ptx(j):
    # 0x4300 | code is the bf16 number 128 + code; 0x4308 is 136.
    return (
        f"{{.reg .b32 t, c; shr.b32 t, $1, {4 * j}; lop3.b32 t, t, 0x000f000f, 0x43004300, 0xea;"
        " mov.b32 c, 0x43084308; sub.bf16x2 $0, t, c;}"
    )


@triton.jit
def plane(words, J: tl.constexpr):
    """Nibble J of every word, as bf16. Callable from both Triton and Gluon kernels."""
    return tl.inline_asm_elementwise(plane_ptx(J), "=r,r", [words], tl.bfloat16, True, 2)


@gluon.jit
def grid_dependency(ACTION: gl.constexpr):
    gl.inline_asm_elementwise("griddepcontrol." + ACTION + "; // $0", "=r", [], gl.int32, False, 1)


@gluon.jit
def axes(S0: gl.constexpr, S1: gl.constexpr, S2: gl.constexpr, L: gl.constexpr):
    a = gl.arange(0, S0, gl.SliceLayout(1, gl.SliceLayout(2, L)))[:, None][:, :, None]
    b = gl.arange(0, S1, gl.SliceLayout(0, gl.SliceLayout(2, L)))[None, :][:, :, None]
    c = gl.arange(0, S2, gl.SliceLayout(0, gl.SliceLayout(1, L)))[None, :][:, None, :]
    return a, b, c


@gluon.jit
def few_rows(
    X,
    W,
    S,
    Y,
    M,
    N: gl.constexpr,
    K: gl.constexpr,
    BM: gl.constexpr,
    BN: gl.constexpr,
    WARPS: gl.constexpr,
    DEPTH: gl.constexpr,
):
    """M <= 16. Warps split K; weights go from global memory straight into mma operands."""
    G: gl.constexpr = K // 128
    STEPS: gl.constexpr = G // WARPS
    C: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [WARPS, 1, 1], [1, 16, 8])
    A: gl.constexpr = gl.DotOperandLayout(0, C, 8)
    B: gl.constexpr = gl.DotOperandLayout(1, C, 8)
    PAIRS: gl.constexpr = gl.BlockedLayout([1, 1, 4], [1, 8, 4], [WARPS, 1, 1], [2, 1, 0])
    n0 = gl.program_id(0) * BN
    row0 = n0 // 64 * (G * 64) + n0 % 64
    g, n, c = axes(WARPS, BN, 16, PAIRS)
    wp = W.to(gl.pointer_type(gl.int32)) + (row0 + g * 64 + n) * 16 + c
    g, n, _ = axes(WARPS, BN, BM, C)
    sp = S + row0 + g * 64 + n
    g, k, m = axes(WARPS, 32, BM, B)
    xp = X + g * 128 + k + m * K
    live = m < M

    # These loads overlap the previous kernel's tail, so that kernel must not write the weights.
    ahead = ()
    for i in gl.static_range(DEPTH):
        ahead += (
            (
                gl.load(wp + i * WARPS * 1024, eviction_policy="evict_first"),
                gl.load(sp + i * WARPS * 64),
            ),
        )
    grid_dependency("wait")
    grid_dependency("launch_dependents")

    acc = gl.zeros([WARPS, BN, BM], gl.float32, C)
    for i in gl.static_range(STEPS):
        pairs, scale = ahead[0]
        ahead = ahead[1:]
        if i + DEPTH < STEPS:
            ahead += (
                (
                    gl.load(wp + (i + DEPTH) * WARPS * 1024, eviction_policy="evict_first"),
                    gl.load(sp + (i + DEPTH) * WARPS * 64),
                ),
            )
        words = gl.join(pairs.to(gl.int16), (pairs >> 16).to(gl.int16)).reshape([WARPS, BN, 32])
        words = gl.convert_layout(words, A, assert_trivial=True)
        group = gl.zeros([WARPS, BN, BM], gl.float32, C)
        for j in gl.static_range(4):
            x = gl.load(xp + i * WARPS * 128 + j * 32, mask=live, other=0.0)
            group = mma_v2(plane(words, j), x, group)
        acc += group * scale.to(gl.float32)

    GATHERED: gl.constexpr = gl.BlockedLayout([WARPS, 1, 1], [1, 16, 2], [1, 1, WARPS], [1, 2, 0])
    OUT: gl.constexpr = gl.SliceLayout(0, GATHERED)
    y = gl.sum(gl.convert_layout(acc, GATHERED), 0)
    n = gl.arange(0, BN, gl.SliceLayout(1, OUT))[:, None]
    m = gl.arange(0, BM, gl.SliceLayout(0, OUT))[None, :]
    gl.store(Y + m * N + n0 + n, y.to(gl.bfloat16), mask=m < M)


@gluon.jit
def place(t, M, N: gl.constexpr, BM: gl.constexpr, SPLIT: gl.constexpr):
    """Tile t as (row tile, column tile, K part), in bands of 8 row tiles for L2 reuse."""
    BAND: gl.constexpr = 8 * (N // 128)
    band, within = t // SPLIT // BAND, t // SPLIT % BAND
    height = gl.minimum(gl.cdiv(M, BM) - band * 8, 8)
    return band * 8 + within % height, within // height, t % SPLIT


@gluon.jit
def produce(
    XD,
    WD,
    xs,
    ws,
    full,
    empty,
    M,
    N: gl.constexpr,
    K: gl.constexpr,
    BM: gl.constexpr,
    SPLIT: gl.constexpr,
    STAGES: gl.constexpr,
):
    G: gl.constexpr = K // 128
    stage, phase = 0, 1
    for t in range(gl.program_id(0), gl.cdiv(M, BM) * (N // 128) * SPLIT, gl.num_programs(0)):
        pm, pn, pk = place(t, M, N, BM, SPLIT)
        for g in range(pk * G // SPLIT, (pk + 1) * G // SPLIT):
            mbarrier.wait(empty.index(stage), phase)
            ready = full.index(stage)
            mbarrier.expect(ready, BM * 256 + 8192)
            for h in gl.static_range(2):
                async_load(WD, [((pn * 2 + h) * G + g) * 64, 0], ready, ws.index(stage * 2 + h))
            grid_dependency("wait")
            for h in gl.static_range(2):
                async_load(XD, [pm * BM, g * 128 + h * 64], ready, xs.index(stage * 2 + h))
            stage += 1
            if stage == STAGES:
                stage, phase = 0, phase ^ 1


@gluon.jit
def consume(
    S,
    Y,
    PARTS,
    ARRIVED,
    xs,
    ws,
    full,
    empty,
    M,
    HALF: gl.constexpr,
    N: gl.constexpr,
    K: gl.constexpr,
    BM: gl.constexpr,
    SPLIT: gl.constexpr,
    STAGES: gl.constexpr,
):
    G: gl.constexpr = K // 128
    C: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, BM, 16])
    A: gl.constexpr = gl.DotOperandLayout(0, C, 2)
    stage, phase = 0, 0
    for t in range(gl.program_id(0), gl.cdiv(M, BM) * (N // 128) * SPLIT, gl.num_programs(0)):
        pm, pn, pk = place(t, M, N, BM, SPLIT)
        first, end = pk * G // SPLIT, (pk + 1) * G // SPLIT
        sp = S + (pn * 2 + HALF) * G * 64 + gl.arange(0, 64, gl.SliceLayout(1, A))
        upcoming = gl.load(sp + first * 64)
        acc = gl.zeros([64, BM], gl.float32, C)
        for g in range(first, end):
            scale = upcoming[:, None]
            upcoming = gl.load(sp + gl.minimum(g + 1, end - 1) * 64)
            mbarrier.wait(full.index(stage), phase)
            words = ws.index(stage * 2 + HALF).load(A)
            pending = acc
            for j in gl.static_range(4):
                x = xs.index(stage * 2 + j // 2).slice(j % 2 * 32, 32, 1).permute((1, 0))
                pending = warpgroup_mma(plane(words, j) * scale, x, pending, is_async=True)
            acc = warpgroup_mma_wait(0, deps=(pending,))
            mbarrier.arrive(empty.index(stage))
            stage += 1
            if stage == STAGES:
                stage, phase = 0, phase ^ 1

        last = True
        if SPLIT > 1:
            # The last part to arrive sums all parts in a fixed order, so results repeat.
            n = gl.arange(0, 64, gl.SliceLayout(1, C))[:, None]
            m = gl.arange(0, BM, gl.SliceLayout(0, C))[None, :]
            slot = t // SPLIT * 2 + HALF
            parts = PARTS + slot * (SPLIT * 64 * BM)
            parts += (n // 8 * (BM // 8) + m // 8) * 64 + n % 8 * 8 + m % 8
            gl.store(parts + pk * (64 * BM), acc)
            barrier()
            last = gl.atomic_add(ARRIVED + slot, 1, sem="acq_rel") == SPLIT - 1
            if last:
                acc = gl.load(parts, cache_modifier=".cg")
                for p in gl.static_range(1, SPLIT):
                    acc += gl.load(parts + p * (64 * BM), cache_modifier=".cg")
                gl.store(ARRIVED + slot, 0)
        if last:
            OUT: gl.constexpr = gl.BlockedLayout([8, 1], [8, 4], [1, 4], [0, 1])
            y = gl.convert_layout(acc.to(gl.bfloat16), OUT)
            col = (pn * 2 + HALF) * 64 + gl.arange(0, 64, gl.SliceLayout(1, OUT))[:, None]
            row = pm * BM + gl.arange(0, BM, gl.SliceLayout(0, OUT))[None, :]
            gl.store(Y + row * N + col, y, mask=row < M)


@gluon.jit
def many_rows(
    XD,
    WD,
    S,
    Y,
    PARTS,
    ARRIVED,
    M,
    N: gl.constexpr,
    K: gl.constexpr,
    BM: gl.constexpr,
    SPLIT: gl.constexpr,
    STAGES: gl.constexpr,
    REGISTERS: gl.constexpr,
):
    """M > 16. Persistent; one warp feeds TMA, two warpgroups decode and run wgmma."""
    xs = gl.allocate_shared_memory(gl.bfloat16, [STAGES * 2, BM, 64], XD.layout)
    ws = gl.allocate_shared_memory(gl.int16, [STAGES * 2, 64, 32], WD.layout)
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(STAGES):
        mbarrier.init(full.index(i), count=1)
        mbarrier.init(empty.index(i), count=2)
    grid_dependency("launch_dependents")
    gl.warp_specialize(
        [
            (consume, (S, Y, PARTS, ARRIVED, xs, ws, full, empty, M, 0, N, K, BM, SPLIT, STAGES)),
            (consume, (S, Y, PARTS, ARRIVED, xs, ws, full, empty, M, 1, N, K, BM, SPLIT, STAGES)),
            (produce, (XD, WD, xs, ws, full, empty, M, N, K, BM, SPLIT, STAGES)),
        ],
        [4, 1],
        [REGISTERS, 24],
    )
