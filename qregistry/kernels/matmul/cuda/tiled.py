"""The matmul for more than 16 rows with `mma`, on any GPU from sm_80 on.

Strips of inputs and codes are copied asynchronously into a ring in shared memory, and scales are
fetched a strip ahead. Each warp takes some outputs and all rows, so a program decodes a weight
once. Where tiles are too few to fill the GPU, they split K.
"""

# mypy: disable-error-code="no-untyped-def, annotation-unchecked, assignment, misc"

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2

from qregistry.base.arrays import Tensor, ceil_div
from qregistry.kernels.cuda.overlap import admit_next, await_inputs
from qregistry.kernels.matmul.reference import MatmulSpec
from qregistry.kernels.runtime import Runtime
from qregistry.layout import STRIP

from . import split_k
from .constants import constants_of, has_many_scales, has_wide_tile, operand_of
from .decoders import ccq_windows, load_groups, quarter, span_scale, window
from .routing import find_block, find_rows, place
from .split_k import MAX_SPLIT, barrier, join_parts
from .staging import finish, in_stage, outputs, read_words
from .variant import KernelVariant, SizeClass

# Renamed after Triton 3.6.
copy_async = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared

# Bytes of shared memory that a multiprocessor's programs can share; 1 kB of each is the driver's.
SHARED_MEMORY = {80: 164 << 10, 87: 164 << 10, 90: 228 << 10, 100: 228 << 10, 103: 228 << 10}
LEAST_SHARED_MEMORY = 100 << 10
WIDE_COST = 5 / 3  # of a strip of 256 outputs, in strips of 128; docs/kernels.md derives it


@gluon.constexpr_function
def copy_layout(columns, dtype, warps):
    """16 bytes to a thread, along a row."""
    each = 128 // dtype.primitive_bitwidth
    across = columns // each
    return gl.BlockedLayout([1, each], [32 // across, across], [warps, 1], [1, 0])


@gluon.constexpr_function
def ring_layout(columns, dtype, run):
    """No bank conflicts where four threads read `run` neighbouring elements of a row each."""
    size = dtype.primitive_bitwidth // 8
    row = columns * size
    vector = min(row, max(16, 4 * run * size))
    return gl.SwizzledSharedLayout(
        vector // size, max(1, 128 // row), min(128, row) // vector, [1, 0]
    )


@gluon.jit
def code_ring(W, first, tiles, BN: gl.constexpr, WORDS: gl.constexpr, STAGES: gl.constexpr,
              RUN: gl.constexpr, F: gl.constexpr):  # fmt: skip
    """Pointers to the first strip of bytes or of a bit plane, and shared memory to copy it to."""
    CODE: gl.constexpr = W.dtype.element_ty
    L: gl.constexpr = copy_layout(WORDS, CODE, gl.num_warps())
    tile, n = outputs(first, tiles, BN, L)
    codes = W + tile.to(gl.int64) * (F.strips * 64 * (F.words + F.high_words))
    codes += n * (WORDS if CODE.is_int16() else F.strips * WORDS)
    SHARED: gl.constexpr = ring_layout(WORDS, CODE, 1 if F.element == "ccq" else RUN)
    ring = gl.allocate_shared_memory(CODE, [STAGES, BN, WORDS], SHARED)
    return (codes + gl.arange(0, WORDS, gl.SliceLayout(0, L))[None, :],), (ring,)


@gluon.jit
def fetch(ring, sources, stage, strip, end, F: gl.constexpr):
    """Start to copy a strip, if there is one left."""
    xs, ws = ring
    inputs, k, codes = sources
    if strip < end:
        mask = None if F.columns == F.strips * 128 else strip * 128 + k < F.columns
        copy_async(xs.index(stage), inputs + strip * 128, mask)
        for i in gl.static_range(len(ws)):
            copy_async(ws[i].index(stage), codes[i] + strip * F.stride)
    async_copy.commit_group()


@gluon.jit
def fetch_groups(groups, strip, F: gl.constexpr):
    """A strip's scales and zero points."""
    S, scaled, Z, shifted = groups
    scales = load_groups(S, scaled[0], strip, scaled[1], F.grouped, F)
    return scales, load_groups(Z, shifted[0], strip, shifted[1], F.zero_point, F)


@gluon.jit
def multiply(total, x, stored, zeros, scales, code_map, XS, strip, rows, M,
             RUN: gl.constexpr, F: gl.constexpr):  # fmt: skip
    """`total` plus the product of a strip in shared memory."""
    C: gl.constexpr = total.type.layout
    A: gl.constexpr = gl.DotOperandLayout(0, C, RUN)
    QUARTERS: gl.constexpr = F.span // 32 if F.span != 0 else 4  # to a sum
    SUM: gl.constexpr = gl.int32 if F.operand == gl.int8 else gl.float32
    k = gl.arange(0, 32, gl.SliceLayout(0, A))[None, :]
    if stored[0].dtype == gl.int16:
        words = read_words(stored, A)
    for j in gl.static_range(4):
        if F.element == "ccq":
            octets = stored[0].slice(j * 8, 8, 1).load(gl.DotOperandLayout(0, C, 1))
            windows = ccq_windows(octets, code_map[0], code_map[1]).reshape([total.shape[0], 32])
            codes = gl.convert_layout(windows, A, assert_trivial=True)
        elif F.bits == 8:
            codes = stored[0].slice(j * 32, 32, 1).load(A)
        else:
            codes = window(words, j, k, F)
        inputs = x.slice(j * 32, 32, 1).permute((1, 0)).load(gl.DotOperandLayout(1, C, RUN))
        if j % QUARTERS == 0:
            part = gl.zeros(total.shape, SUM, C) if F.span != 0 else total
            factor = span_scale(j, scales, XS, strip, rows, M, F) if F.span != 0 else None
        part = mma_v2(quarter(codes, j, zeros, scales, k, F), inputs, part)
        if (j + 1) % QUARTERS == 0:
            total = total + part.to(gl.float32) * factor if F.span != 0 else part
    return total


@gluon.jit
def tiled(
    PARTS, ARRIVED, X, W, S, Z, SECOND, MAP, BIAS, Y, XS, TABLE, ORDER, M, N, E, FAN, BLOCKS,
    F: gl.constexpr, BM: gl.constexpr, BN: gl.constexpr, WARPS: gl.constexpr,
    SPLIT: gl.constexpr, STAGES: gl.constexpr, RUN: gl.constexpr,
):  # fmt: skip
    """A thread holds RUN neighbouring columns of an operand."""
    C: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [WARPS, 1], [16, 8])
    A: gl.constexpr = gl.DotOperandLayout(0, C, RUN)
    await_inputs(F.overlap)
    admit_next(F.overlap)
    slot, part = gl.program_id(0) // SPLIT, gl.program_id(0) % SPLIT
    block, column = place(slot, BLOCKS, gl.cdiv(N, BN))
    expert, start, count = find_block(TABLE, block, M, E, BM, F)
    if F.routing == "sorted":  # noqa: SIM102 (the outer test is made while compiling)
        if count == 0:
            return
    first, end = part * F.strips // SPLIT, (part + 1) * F.strips // SPLIT
    tile0 = gl.maximum(expert, 0) * gl.cdiv(N, 64)
    own, tiles = tile0 + column * (BN // 64), tile0 + gl.cdiv(N, 64)

    XL: gl.constexpr = copy_layout(128, F.operand, WARPS)
    m = gl.arange(0, BM, gl.SliceLayout(1, XL))[:, None]
    k = gl.arange(0, 128, gl.SliceLayout(0, XL))[None, :]
    tokens = find_rows(ORDER, start, count, m, F) // (1 if F.routing == "dense" else FAN)
    inputs = X + tokens.to(gl.int64) * F.columns + k
    xs = gl.allocate_shared_memory(F.operand, [STAGES, BM, 128], ring_layout(128, F.operand, RUN))
    codes, ws = code_ring(W, own, tiles, BN, F.words, STAGES, RUN, F)
    if F.high_words != 0:
        high = code_ring(W + 64 * F.words, own, tiles, BN, F.high_words, STAGES, RUN, F)
        codes, ws = codes + high[0], ws + high[1]
    ring, sources = (xs, ws), (inputs, k, codes)
    groups = S, outputs(own, tiles, BN, C if F.span != 0 else A), Z, outputs(own, tiles, BN, A)
    ahead = fetch_groups(groups, first, F)
    for i in gl.static_range(STAGES):
        fetch(ring, sources, i, first + i, end, F)
    code_map = ()
    if F.element == "ccq":
        tile, n = outputs(own, tiles, BN, gl.DotOperandLayout(0, C, 1))
        code_map = gl.load(MAP + 2 * (tile * 64 + n)), gl.load(MAP + 2 * (tile * 64 + n) + 1)
    rows = find_rows(ORDER, start, count, gl.arange(0, BM, gl.SliceLayout(0, C))[None, :], F)

    SUM: gl.constexpr = gl.int32 if F.operand == gl.int8 and F.span == 0 else gl.float32
    sums, stage = gl.zeros([BN, BM], SUM, C), 0
    for strip in range(first, end):
        scales, zeros = ahead
        following = gl.minimum(strip + 1, end - 1)
        if BN <= 128:
            ahead = fetch_groups(groups, following, F)
        async_copy.wait_group(STAGES - 1)
        barrier()
        x, stored = xs.index(stage), in_stage(ws, stage)
        sums = multiply(sums, x, stored, zeros, scales, code_map, XS, strip, rows, M, RUN, F)
        barrier()
        if BN > 128:  # it has had no registers for them; the other program works meanwhile
            ahead = fetch_groups(groups, following, F)
        if F.strips > STAGES:  # Triton 3.6 fails on a copy that can never run
            fetch(ring, sources, stage, strip + STAGES, end, F)
        else:
            async_copy.commit_group()
        stage = gl.where(stage == STAGES - 1, 0, stage + 1)

    total, last = sums.to(gl.float32), True
    if SPLIT > 1:
        last, total = join_parts(total, PARTS, ARRIVED, slot, part, SPLIT)
    if last:
        if F.eight_bit and F.input_group == 0:
            total *= gl.load(XS + rows)
        finish(total, (S, SECOND, BIAS, Y, ORDER), expert, start, count, column * BN, N, F)


def best_split(tiles: int, strips: int, processors: int) -> tuple[float, int]:
    """The least work that the busiest multiprocessor can be left, and the split of K for it."""

    def cost(split: int) -> float:
        """In strips. Filling the ring takes about one, and adding a part's sums half of one."""
        programs = ceil_div(tiles * split, processors)
        return programs * (ceil_div(strips, split) + 1) + (split / 2 if split > 1 else 0)

    most = 1 if tiles > 2 * processors else min(MAX_SPLIT, strips)
    return min((cost(split), split) for split in range(1, most + 1))


class Tiled(KernelVariant):
    name = "tiled"

    def __init__(self, spec: MatmulSpec, size: SizeClass) -> None:
        layout, operand = spec.layout, operand_of(spec)
        constants = constants_of(spec, operand, size.routing)
        rows = min(max(size.rows, 16), 64)
        blocks = size.weights if layout.experts else ceil_div(size.rows, rows)

        def plan(outputs: int) -> tuple[float, int]:
            tiles = blocks * ceil_div(layout.n, outputs)
            if layout.experts:
                return ceil_div(tiles, size.processors), 1
            return best_split(tiles, constants.strips, size.processors)

        scarce = blocks * ceil_div(layout.n, 128) * MAX_SPLIT < size.processors
        outputs = 64 if scarce else 128
        if rows == 64 and has_wide_tile(spec) and plan(256)[0] * WIDE_COST < plan(128)[0]:
            outputs = 256
        _, self.split = plan(outputs)
        # A warp takes 32 outputs if their scales leave it the registers.
        warps = 8 if has_many_scales(constants) and outputs == 128 else 4

        stage = (rows * (8 if constants.eight_bit else 16) + outputs * layout.bits) * STRIP // 8
        shared = SHARED_MEMORY.get(spec.device.capability, LEAST_SHARED_MEMORY)
        # Two programs to a multiprocessor hide each other's barriers.
        residents = 2 if 2 * (2 * stage + 1024) <= shared else 1
        stages = min(4, constants.strips, (shared // residents - 1024) // stage)

        # For the widest reads of shared memory.
        run = 2 if layout.planes else 8 if layout.bits == 8 else 4
        self.device = spec.device
        self.block_rows, self.block_outputs = rows, outputs
        tile = {
            "BN": outputs,
            "WARPS": warps,
            "SPLIT": self.split,
            "STAGES": stages,
            "RUN": 4 if constants.eight_bit else run,
        }
        self.build(spec, tiled, operand, constants, tile, split_k.TYPES, num_warps=warps)

    def __call__(self, runtime: Runtime, like: Tensor, stream: int, *arguments: int) -> None:
        n, _, _, blocks = arguments[-4:]
        programs = ceil_div(n, self.block_outputs) * blocks * self.split
        scratch = 0, 0
        if self.split > 1:
            sums = programs * self.block_rows * self.block_outputs
            parts, counters = split_k.workspace(runtime, like, self.device, stream, sums)
            scratch = parts.data_ptr(), counters
        self.kernel((programs, 1, 1), stream, *scratch, *arguments)
