"""The matmul for more than 16 rows on Hopper.

The kernel is persistent. One warp feeds shared memory by TMA, and two warpgroups each decode 64
outputs' weights and run wgmma. Where tiles are too few to fill the GPU, they split K.
"""

# mypy: disable-error-code="no-untyped-def, annotation-unchecked"

import copy

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from qregistry.base.arrays import Tensor, ceil_div
from qregistry.kernels.cuda.overlap import admit_next, await_inputs
from qregistry.kernels.cuda.support import TYPES
from qregistry.kernels.matmul.reference import MatmulSpec
from qregistry.kernels.runtime import Runtime
from qregistry.layout import STRIP, TILE

from . import split_k
from .constants import constants_of, operand_of
from .decoders import load_groups, plane, row_terms, span_scale, window
from .routing import find_block, find_rows, place, store_rows
from .split_k import join_parts
from .staging import in_stage, read_words
from .variant import KernelVariant, SizeClass

# Renamed after Triton 3.6.
load_tile = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared


@gluon.jit
def find_work(work, index, F: gl.constexpr, BM: gl.constexpr, SPLIT: gl.constexpr):
    """A tile's expert, rows (start, count), first tile of 64 outputs, and strips (first, end)."""
    TABLE, M, N, E, BLOCKS = work
    block, column = place(index // SPLIT, BLOCKS, gl.cdiv(N, 128))
    expert, start, count = find_block(TABLE, block, M, E, BM, F)
    first, end = index % SPLIT * F.strips // SPLIT, (index % SPLIT + 1) * F.strips // SPLIT
    if F.routing != "dense":
        end = gl.where((count > 0) & (expert >= 0), end, first)
    return expert, start, count, column * 2, first, end


@gluon.jit
def corner(tile, strip, PLANE: gl.constexpr, WIDTH: gl.constexpr, F: gl.constexpr):
    """Where a tile's strip starts in the matrix of bytes, or in that of one of the bit planes."""
    if F.bits == 8:
        at = tile * 64, strip * WIDTH
    else:
        at = (tile * F.strips + strip) * (F.stride // WIDTH) + PLANE * 64 * F.words // WIDTH, 0
    return at


@gluon.jit
def produce(X, maps, ring, work, F: gl.constexpr, BM: gl.constexpr, SPLIT: gl.constexpr):
    xs, ws, full, empty = ring
    STAGES: gl.constexpr = full.shape[0]
    COPIES: gl.constexpr = xs.shape[0] // STAGES
    N, BLOCKS = work[2], work[4]
    stage, phase = 0, 1
    for index in range(gl.program_id(0), BLOCKS * gl.cdiv(N, 128) * SPLIT, gl.num_programs(0)):
        expert, start, _, column, first, end = find_work(work, index, F, BM, SPLIT)
        tile = expert * gl.cdiv(N, 64) + column
        for strip in range(first, end):
            mbarrier.wait(empty.index(stage), phase)
            ready = full.index(stage)
            mbarrier.expect(ready, COPIES * BM * 128 + 128 * 16 * F.bits)
            for h in gl.static_range(2):
                for i in gl.static_range(len(maps)):
                    at = corner(tile + h, strip, i, maps[i].block_shape[1], F)
                    load_tile(maps[i], at, ready, ws[i].index(stage * 2 + h))
            await_inputs(F.overlap)
            for h in gl.static_range(COPIES):
                load_tile(X, [start, strip * 128 + h * 64], ready, xs.index(stage * COPIES + h))
            stage += 1
            if stage == STAGES:
                stage, phase = 0, phase ^ 1


@gluon.jit
def multiply(total, xs, stored, stage, zeros, scales, XS, strip, rows, M, F: gl.constexpr):
    """`total` plus the product of the strip in a stage."""
    C: gl.constexpr = total.type.layout
    A: gl.constexpr = gl.DotOperandLayout(0, C, 4 if F.eight_bit else 2)
    PLANES: gl.constexpr = F.span // 32 if F.span != 0 else 4  # to a sum
    SUM: gl.constexpr = gl.int32 if F.operand == gl.int8 else gl.float32
    k = gl.arange(0, 32, gl.SliceLayout(0, A))[None, :]
    if F.bits != 8:
        words = read_words(stored, A)
    for j in gl.static_range(4):
        if F.eight_bit:
            x = xs.index(stage).slice(j * 32, 32, 1)
        else:
            x = xs.index(stage * 2 + j // 2).slice(j % 2 * 32, 32, 1)
        if F.direct:
            weights = stored[0].slice(j * 32, 32, 1)
        else:
            if F.bits == 8:  # two bytes to a register, which spares shuffling them
                pairs = stored[0].slice(j * 16, 16, 1).load(gl.DotOperandLayout(0, C, 1))
                codes = gl.join(pairs, gl.zeros_like(pairs)).reshape([64, 32])
                codes = gl.convert_layout(codes, A, assert_trivial=True)
            else:
                codes = window(words, j, k, F)
            weights = plane(codes, j, zeros, scales, k, F)
        if j % PLANES == 0:
            pending = gl.zeros(total.shape, SUM, C) if F.span != 0 else total
            factor = span_scale(j, scales, XS, strip, rows, M, F) if F.span != 0 else None
        adds = F.span == 0 or j % PLANES != 0
        pending = warpgroup_mma(weights, x.permute((1, 0)), pending, use_acc=adds, is_async=True)
        if (j + 1) % PLANES == 0:
            part = warpgroup_mma_wait(0, deps=(pending,))
            total = total + part.to(gl.float32) * factor if F.span != 0 else part
    return total


@gluon.jit
def consume(pointers, ring, work, HALF: gl.constexpr,
            F: gl.constexpr, BM: gl.constexpr, SPLIT: gl.constexpr):  # fmt: skip
    S, Z, SECOND, BIAS, Y, XS, ORDER, PARTS, ARRIVED = pointers
    xs, ws, full, empty = ring
    M, N, BLOCKS = work[1], work[2], work[4]
    C: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, BM, 32 if F.eight_bit else 16])
    A: gl.constexpr = gl.DotOperandLayout(0, C, 4 if F.eight_bit else 2)
    SUM: gl.constexpr = gl.int32 if F.operand == gl.int8 and F.span == 0 else gl.float32
    n = gl.arange(0, 64, gl.SliceLayout(1, C))[:, None]
    zero_rows = gl.arange(0, 64, gl.SliceLayout(1, A))[:, None]
    scale_rows = n if F.span != 0 else zero_rows
    stage, phase = 0, 0
    for index in range(gl.program_id(0), BLOCKS * gl.cdiv(N, 128) * SPLIT, gl.num_programs(0)):
        expert, start, count, column, first, end = find_work(work, index, F, BM, SPLIT)
        column += HALF
        tile = gl.maximum(expert, 0) * gl.cdiv(N, 64) + gl.minimum(column, (N - 1) // 64)
        places = start + gl.arange(0, BM, gl.SliceLayout(0, C))[None, :]
        next_scales = load_groups(S, tile, first, scale_rows, F.grouped, F)
        next_zeros = load_groups(Z, tile, first, zero_rows, F.zero_point, F)
        await_inputs(F.overlap)
        sums = gl.zeros([64, BM], SUM, C)
        for strip in range(first, end):
            scales, zeros, following = next_scales, next_zeros, gl.minimum(strip + 1, end - 1)
            next_scales = load_groups(S, tile, following, scale_rows, F.grouped, F)
            next_zeros = load_groups(Z, tile, following, zero_rows, F.zero_point, F)
            mbarrier.wait(full.index(stage), phase)
            stored = in_stage(ws, stage * 2 + HALF)
            sums = multiply(sums, xs, stored, stage, zeros, scales, XS, strip, places, M, F)
            mbarrier.arrive(empty.index(stage))
            stage += 1
            if stage == full.shape[0]:
                stage, phase = 0, phase ^ 1

        factor, bias = row_terms(S, SECOND, BIAS, expert, column * 64 + n, N, F)
        total, last = sums.to(gl.float32), count > 0
        if SPLIT > 1:
            slot = index // SPLIT * 2 + HALF
            last, total = join_parts(total, PARTS, ARRIVED, slot, index % SPLIT, SPLIT)
        if last:
            if F.eight_bit and F.input_group == 0:
                total *= gl.load(XS + places)
            OUT: gl.constexpr = gl.BlockedLayout([8, 1], [8, 4], [1, 4], [0, 1])
            y = gl.convert_layout((total * factor + bias).to(Y.dtype.element_ty), OUT)
            outputs = column * 64 + gl.arange(0, 64, gl.SliceLayout(1, OUT))[:, None]
            m = gl.arange(0, BM, gl.SliceLayout(0, OUT))[None, :]
            rows = start + m if F.routing == "dense" else find_rows(ORDER, start, count, m, F)
            store_rows(Y, y, expert, rows, m < count, outputs, N, F)


@gluon.jit
def many_rows(
    X, W, HIGH, PARTS, ARRIVED, S, Z, SECOND, MAP, BIAS, Y, XS, TABLE, ORDER, M, N, E, FAN, BLOCKS,
    F: gl.constexpr, BM: gl.constexpr, SPLIT: gl.constexpr, STAGES: gl.constexpr,
    REGISTERS: gl.constexpr,
):  # fmt: skip
    COPIES: gl.constexpr = 128 // X.block_shape[1]
    xs = gl.allocate_shared_memory(X.dtype, [STAGES * COPIES, BM, X.block_shape[1]], X.layout)
    maps, ws = (W,) if HIGH is None else (W, HIGH), ()
    for i in gl.static_range(len(maps)):
        codes = maps[i]
        ws += (
            gl.allocate_shared_memory(
                codes.dtype, [STAGES * 2, 64, codes.block_shape[1]], codes.layout
            ),
        )
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(STAGES):
        mbarrier.init(full.index(i), count=1)
        mbarrier.init(empty.index(i), count=2)
    if F.routing != "dense":
        await_inputs(F.overlap)
    admit_next(F.overlap)
    pointers = S, Z, SECOND, BIAS, Y, XS, ORDER, PARTS, ARRIVED
    ring, work = (xs, ws, full, empty), (TABLE, M, N, E, BLOCKS)
    gl.warp_specialize(
        [
            (consume, (pointers, ring, work, 0, F, BM, SPLIT)),
            (consume, (pointers, ring, work, 1, F, BM, SPLIT)),
            (produce, (X, maps, ring, work, F, BM, SPLIT)),
        ],
        [4, 1],
        [REGISTERS, 24],
    )


def _tensor_map(dtype: str, rows: int, columns: int, bits: int) -> str:
    width = columns * bits // 8
    layout = gl.NVMMASharedLayout(width if width > 16 else 0, bits, 2)
    return f"tensordesc<{TYPES[dtype]}[{rows},{columns}],{layout!r}>"


class ManyRows(KernelVariant):
    name = "many_rows"
    block_outputs = 2 * TILE

    @staticmethod
    def takes(spec: MatmulSpec, size: SizeClass) -> bool:
        is_ccq = spec.layout.scheme.weight.number.has_code_map
        return spec.device.capability == 90 and not is_ccq and size.rows > 16

    def __init__(self, spec: MatmulSpec, size: SizeClass) -> None:
        layout, operand = spec.layout, operand_of(spec)
        constants = constants_of(spec, operand, size.routing)
        columns = ceil_div(layout.n, self.block_outputs)
        rows = min(size.rows, 128)
        # The tallest tile has no registers or shared memory to spare, and must fill the GPU.
        lean = not constants.eight_bit and layout.bits <= 4
        if lean and size.rows > 256 and size.rows // 256 * columns >= 0.9 * size.processors:
            rows = 256
        # Two programs share a multiprocessor if their sums and scales fit in half the registers.
        residents = 2 if rows <= (32 if constants.span or constants.parts > 2 else 64) else 1
        x_bits = 8 if constants.eight_bit else 16
        stage = (rows * x_bits + self.block_outputs * layout.bits) * STRIP // 8
        stages = min(5 if residents == 1 else 4, (227 * 1024 // residents - 10 * 1024) // stage)
        self.programs = residents * size.processors
        self.split = 1
        if not layout.experts:  # parts of at least 6 strips
            tiles = ceil_div(size.rows, rows) * columns
            self.split = max(1, min(8, constants.strips // 6, self.programs // tiles))

        self.block_rows = rows
        self.sorted_inputs = bool(layout.experts)
        self.device = spec.device
        kind, bits = (operand, 8) if constants.direct else ("int16", 16)
        self.widths = [8 * width for width in layout.planes] or [STRIP * 8 // bits]
        maps = [_tensor_map(kind, TILE, width, bits) for width in self.widths]
        types = dict(zip(("W", "HIGH"), maps, strict=False)) | split_k.TYPES
        types["X"] = _tensor_map(operand, rows, 1024 // x_bits, x_bits)
        registers, mean = (232, 168) if residents == 1 else (104, 80)
        tile = {"SPLIT": self.split, "STAGES": stages, "REGISTERS": registers}
        if "HIGH" not in types:
            tile["HIGH"] = None
        self.build(spec, many_rows, operand, constants, tile, types, num_warps=4, maxnreg=mean)

    def crowded(self) -> KernelVariant:
        same = copy.copy(self)
        same.programs = 3
        return same

    def __call__(self, runtime: Runtime, like: Tensor, stream: int, *arguments: int) -> None:
        x, codes, *rest = arguments
        m, n, experts, _, blocks = rest[-5:]
        constants, tensor_map = self.constants, self.kernel.tensor_map
        rows = (experts or 1) * ceil_div(n, TILE) * TILE
        maps = tensor_map(0, x, m, constants.columns, constants.columns)
        for index, box in enumerate(self.widths, 1):
            if constants.bits == 8:
                height, width = rows, constants.strips * box
            else:  # all codes, as if they were rows of this bit plane
                height, width = rows * constants.strips * 8 * constants.bits // box, box
            maps += tensor_map(index, codes, height, width, width)
        tiles = blocks * ceil_div(n, self.block_outputs) * self.split
        scratch = 0, 0
        if self.split > 1:
            sums = tiles * self.block_rows * self.block_outputs
            parts, counters = split_k.workspace(runtime, like, self.device, stream, sums)
            scratch = parts.data_ptr(), counters
        self.kernel((min(tiles, self.programs), 1, 1), stream, *maps, *scratch, *rest)
