"""The matmul for more than 16 rows on data-centre Blackwell.

The kernel is persistent. One or two warpgroups each decode 128 outputs' weights, a row to a thread,
into tensor memory. The tensor cores multiply them from there while the next strip is decoded.
"""

# mypy: disable-error-code="no-untyped-def, annotation-unchecked, assignment, misc"

from itertools import product, starmap
from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.blackwell import (
    TensorMemoryLayout,
    allocate_tensor_memory,
    mbarrier,
    tcgen05_mma,
)

from qregistry.base.arrays import ceil_div
from qregistry.kernels.cuda.overlap import admit_next, await_inputs
from qregistry.kernels.matmul.reference import MatmulSpec
from qregistry.layout import STRIP, Layout

from .constants import constants_of
from .decoders import load_groups, quarter, window
from .persistent import (
    SHARED_MEMORY,
    PersistentVariant,
    allocate_ring,
    barriers,
    find_work,
    produce,
)
from .split_k import MAX_SPLIT, barrier, join_parts
from .staging import finish, in_stage, outputs, read_words
from .variant import SizeClass

LANES = 128  # of tensor memory, and so a warpgroup's outputs
MOST_ROWS = 2048  # beyond them, expanding the weight costs less than decoding it again and again


@gluon.constexpr_function
def by_lane(columns):
    """A row to each thread, as tensor memory is read and written."""
    return gl.BlockedLayout([1, columns], [32, 1], [4, 1], [0, 1])


@gluon.jit
def prefetch_groups(P, tile, row, first, end, WANTED: gl.constexpr, F: gl.constexpr):
    """Bring a tile's scales or zero points into the L2: a strip is over before memory answers."""
    if WANTED and F.grouped:
        LINE: gl.constexpr = 1024 // P.dtype.element_ty.primitive_bitwidth
        EACH: gl.constexpr = F.parts * F.scale_rows
        pointers = P + tile.to(gl.int64) * (F.strips * EACH)
        for at in range(first * EACH, end * EACH, 64 * LINE):
            lines = pointers + gl.minimum(at + row * LINE, end * EACH - 1)
            PTX: gl.constexpr = "prefetch.global.L2 [$1]; // $0"
            gl.inline_asm_elementwise(PTX, "=r,l", [lines.to(gl.int64)], gl.int32, False, 1)


@gluon.jit
def decode_strip(stored, zeros, scales, F: gl.constexpr):
    """Operands [128, 128] from the codes in a stage."""
    L: gl.constexpr = by_lane(32)
    k = gl.arange(0, 32, gl.SliceLayout(0, L))[None, :]
    if F.bits != 8:
        words = read_words(stored, L)
    quarters = ()
    for j in gl.static_range(4):
        if F.bits == 8:  # two to a word
            pairs = stored[0].slice(j * 16, 16, 1).load(by_lane(16))
            codes = gl.join(pairs, gl.zeros_like(pairs)).reshape([128, 32])
            codes = gl.convert_layout(codes, L, assert_trivial=True)
        else:
            codes = window(words, j, k, F)
        quarters += (quarter(codes, j, zeros, scales, k, F),)
    joined = gl.join(gl.join(quarters[0], quarters[1]), gl.join(quarters[2], quarters[3]))
    strip = joined.permute([0, 3, 2, 1]).reshape([128, 128])
    return gl.convert_layout(strip, by_lane(128), assert_trivial=True)


@gluon.jit
def consume(pointers, ring, own, work, GROUP: gl.constexpr, F: gl.constexpr,
            BM: gl.constexpr, BN: gl.constexpr, SPLIT: gl.constexpr):  # fmt: skip
    S, Z, SECOND, BIAS, Y, ORDER, PARTS, ARRIVED = pointers
    xs, ws, full, empty = ring
    weights, sums, done = own[0].index(GROUP), own[1].index(GROUP), own[2].index(GROUP)
    N, BLOCKS = work[2], work[4]
    stage, phase, last_product = 0, 0, 1
    for index in range(gl.program_id(0), BLOCKS * gl.cdiv(N, BN) * SPLIT, gl.num_programs(0)):
        expert, start, count, column, first, end = find_work(work, index, F, BM, BN, SPLIT)
        column += 2 * GROUP
        tile0 = gl.maximum(expert, 0) * gl.cdiv(N, 64)
        tile, row = outputs(tile0 + column, tile0 + gl.cdiv(N, 64), 128, by_lane(32))
        next_scales = load_groups(S, tile, first, row, F.grouped, F)
        next_zeros = load_groups(Z, tile, first, row, F.zero_point, F)
        prefetch_groups(S, tile, row, first, end, True, F)
        prefetch_groups(Z, tile, row, first, end, F.zero_point, F)
        await_inputs(F.overlap)
        for strip in range(first, end):
            scales, zeros, following = next_scales, next_zeros, gl.minimum(strip + 1, end - 1)
            next_scales = load_groups(S, tile, following, row, F.grouped, F)
            next_zeros = load_groups(Z, tile, following, row, F.zero_point, F)
            mbarrier.wait(full.index(stage), phase)
            decoded = decode_strip(in_stage(ws, stage * (BN // 128) + GROUP), zeros, scales, F)
            mbarrier.wait(done, last_product)
            weights.store(decoded)
            barrier()
            left, right = xs.index(stage * 2), xs.index(stage * 2 + 1)
            tcgen05_mma(weights.slice(0, 64), left.permute((1, 0)), sums, use_acc=strip > first)
            signals = [empty.index(stage), done]
            tcgen05_mma(weights.slice(64, 64), right.permute((1, 0)), sums, mbarriers=signals)
            last_product ^= 1
            stage += 1
            if stage == full.shape[0]:
                stage, phase = 0, phase ^ 1

        mbarrier.wait(done, last_product)
        total, last = sums.load(by_lane(BM)), count > 0
        if SPLIT > 1:
            slot = index // SPLIT * (BN // 128) + GROUP
            last, total = join_parts(total, PARTS, ARRIVED, slot, index % SPLIT, SPLIT)
        if last:
            finish(total, (S, SECOND, BIAS, Y, ORDER), expert, start, count, column * 64, N, F)


@gluon.jit
def tcgen05(
    X, W, HIGH, PARTS, ARRIVED, S, Z, SECOND, MAP, BIAS, Y, XS, TABLE, ORDER, M, N, E, FAN, BLOCKS,
    F: gl.constexpr, BM: gl.constexpr, BN: gl.constexpr, SPLIT: gl.constexpr, STAGES: gl.constexpr,
):  # fmt: skip
    GROUPS: gl.constexpr = BN // 128
    maps = (W,) if HIGH is None else (W, HIGH)
    ring, work = allocate_ring(X, maps, STAGES, GROUPS, 128), (TABLE, M, N, E, BLOCKS)
    own = (
        allocate_tensor_memory(F.operand, [GROUPS, 128, 128], TensorMemoryLayout((128, 128), 1)),
        allocate_tensor_memory(gl.float32, [GROUPS, 128, BM], TensorMemoryLayout((128, BM), 1)),
        barriers(GROUPS, 1),
    )
    if F.routing != "dense":
        await_inputs(F.overlap)
    admit_next(F.overlap)
    pointers = S, Z, SECOND, BIAS, Y, ORDER, PARTS, ARRIVED
    if GROUPS == 1:
        gl.warp_specialize(
            [
                (consume, (pointers, ring, own, work, 0, F, BM, BN, SPLIT)),
                (produce, (X, maps, ring, work, F, BM, BN, SPLIT)),
            ],
            [1],
            [24],
        )
    else:
        gl.warp_specialize(
            [
                (consume, (pointers, ring, own, work, 0, F, BM, BN, SPLIT)),
                (consume, (pointers, ring, own, work, 1, F, BM, BN, SPLIT)),
                (produce, (X, maps, ring, work, F, BM, BN, SPLIT)),
            ],
            [4, 1],
            [232, 24],
        )


class Tile(NamedTuple):
    rows: int
    outputs: int
    split: int

    def cycles(self, layout: Layout, size: SizeClass) -> float:
        """An estimate for the busiest multiprocessor; docs/kernels.md derives it."""
        rows, outputs, split = self
        blocks = size.weights if layout.experts else ceil_div(size.rows, rows)
        turns = ceil_div(blocks * ceil_div(layout.n, outputs) * split, size.processors)
        decoding = max(540, 340 * outputs / LANES)
        multiplying = rows * outputs * STRIP / 4096
        copying = self.stage_bytes(layout) / 64
        finishing = split * rows * outputs * 4 / 64
        strips = ceil_div(layout.width // STRIP, split)
        return turns * (strips * max(decoding, multiplying, copying) + finishing)

    def stage_bytes(self, layout: Layout) -> int:
        return (16 * self.rows + layout.bits * self.outputs) * STRIP // 8


def best_tile(layout: Layout, size: SizeClass) -> Tile:
    heights = [rows for rows in (32, 64, 128) if rows <= max(size.rows, 32)]
    splits = range(1, min(MAX_SPLIT, layout.width // STRIP) + 1)
    if layout.experts:  # a block has room for all of an expert's rows, as far as it can
        heights, splits = heights[-1:], splits[:1]
    tiles = starmap(Tile, product(heights, (LANES, 2 * LANES), splits))
    return min(tiles, key=lambda tile: tile.cycles(layout, size))


class Tcgen05(PersistentVariant):
    """Quantized inputs arrive rounded but in 16 bits, which is faster here than 8-bit `mma`."""

    name = "tcgen05"
    multiplies_codes = False

    @staticmethod
    def takes(spec: MatmulSpec, size: SizeClass) -> bool:
        is_ccq = spec.layout.scheme.weight.number.has_code_map
        return spec.device.capability // 10 == 10 and not is_ccq and 16 < size.rows <= MOST_ROWS

    def __init__(self, spec: MatmulSpec, size: SizeClass) -> None:
        constants = constants_of(spec, spec.dtype, size.routing)
        tile = best_tile(spec.layout, size)
        self.block_rows, self.block_outputs, self.split = tile
        self.programs = size.processors
        spare = 64 * tile.outputs + 1024  # for transposing results, and for barriers
        stages = min(8, (SHARED_MEMORY - spare) // tile.stage_bytes(spec.layout))
        fixed = {"BN": tile.outputs, "STAGES": stages}
        registers = 168 if tile.outputs > LANES else 128  # the mean; the producer needs few
        self.build_with_maps(spec, tcgen05, spec.dtype, constants, fixed, maxnreg=registers)
