"""The matmul for more than 16 rows on Hopper.

The kernel is persistent. Two warpgroups each decode 64 outputs' weights and run wgmma.
"""

# mypy: disable-error-code="no-untyped-def, annotation-unchecked"

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from qregistry.base.arrays import ceil_div
from qregistry.kernels.cuda.overlap import admit_next, await_inputs
from qregistry.kernels.matmul.reference import MatmulSpec
from qregistry.layout import STRIP, TILE

from .constants import constants_of, operand_of
from .decoders import load_groups, quarter, row_terms, span_scale, window
from .persistent import SHARED_MEMORY, PersistentVariant, allocate_ring, find_work, produce
from .routing import find_rows, store_rows
from .split_k import MAX_SPLIT, join_parts
from .staging import in_stage, read_words
from .variant import SizeClass


@gluon.jit
def multiply(total, xs, stored, stage, zeros, scales, XS, strip, rows, M, F: gl.constexpr):
    """`total` plus the product of the strip in a stage."""
    C: gl.constexpr = total.type.layout
    A: gl.constexpr = gl.DotOperandLayout(0, C, 4 if F.eight_bit else 2)
    QUARTERS: gl.constexpr = F.span // 32 if F.span != 0 else 4  # to a sum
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
            weights = quarter(codes, j, zeros, scales, k, F)
        if j % QUARTERS == 0:
            pending = gl.zeros(total.shape, SUM, C) if F.span != 0 else total
            factor = span_scale(j, scales, XS, strip, rows, M, F) if F.span != 0 else None
        adds = F.span == 0 or j % QUARTERS != 0
        pending = warpgroup_mma(weights, x.permute((1, 0)), pending, use_acc=adds, is_async=True)
        if (j + 1) % QUARTERS == 0:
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
        expert, start, count, column, first, end = find_work(work, index, F, BM, 128, SPLIT)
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
    maps = (W,) if HIGH is None else (W, HIGH)
    ring, work = allocate_ring(X, maps, STAGES, 2, 64), (TABLE, M, N, E, BLOCKS)
    if F.routing != "dense":
        await_inputs(F.overlap)
    admit_next(F.overlap)
    pointers = S, Z, SECOND, BIAS, Y, XS, ORDER, PARTS, ARRIVED
    gl.warp_specialize(
        [
            (consume, (pointers, ring, work, 0, F, BM, SPLIT)),
            (consume, (pointers, ring, work, 1, F, BM, SPLIT)),
            (produce, (X, maps, ring, work, F, BM, 128, SPLIT)),
        ],
        [4, 1],
        [REGISTERS, 24],
    )


class ManyRows(PersistentVariant):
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
        stages = min(5 if residents == 1 else 4, (SHARED_MEMORY // residents - 10 * 1024) // stage)
        self.programs = residents * size.processors
        self.split = 1
        if not layout.experts:  # parts of at least 6 strips
            tiles = ceil_div(size.rows, rows) * columns
            self.split = max(1, min(MAX_SPLIT, constants.strips // 6, self.programs // tiles))

        self.block_rows = rows
        registers, mean = (232, 168) if residents == 1 else (104, 80)
        tile = {"STAGES": stages, "REGISTERS": registers}
        self.build_with_maps(spec, many_rows, operand, constants, tile, maxnreg=mean)
