"""What the persistent kernels share: their order of work, and the warp that feeds them by TMA.

A program takes tiles of BM rows and BN outputs in turn, and each of its warpgroups takes some of
those outputs. Where tiles are too few to fill the GPU, they split K.
"""

# mypy: disable-error-code="no-untyped-def, annotation-unchecked, assignment, misc"

import copy

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from qregistry.base.arrays import Tensor, ceil_div
from qregistry.kernels.cuda.overlap import await_inputs
from qregistry.kernels.cuda.support import TYPES
from qregistry.kernels.matmul.reference import MatmulSpec
from qregistry.kernels.runtime import Runtime
from qregistry.layout import STRIP, TILE

from . import split_k
from .constants import MatmulConstants
from .routing import find_block, place
from .variant import KernelVariant

# Renamed after Triton 3.6.
load_tile = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared

SHARED_MEMORY = 227 << 10


@gluon.jit
def find_work(work, index, F: gl.constexpr, BM: gl.constexpr, BN: gl.constexpr,
              SPLIT: gl.constexpr):  # fmt: skip
    """A tile's expert, rows (start, count), first tile of 64 outputs, and strips (first, end)."""
    TABLE, M, N, E, BLOCKS = work
    block, column = place(index // SPLIT, BLOCKS, gl.cdiv(N, BN))
    expert, start, count = find_block(TABLE, block, M, E, BM, F)
    first, end = index % SPLIT * F.strips // SPLIT, (index % SPLIT + 1) * F.strips // SPLIT
    if F.routing != "dense":
        end = gl.where((count > 0) & (expert >= 0), end, first)
    return expert, start, count, column * (BN // 64), first, end


@gluon.jit
def barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr):
    found = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(COUNT):
        mbarrier.init(found.index(i), count=ARRIVALS)
    return found


@gluon.jit
def allocate_ring(X, maps, STAGES: gl.constexpr, GROUPS: gl.constexpr, HEIGHT: gl.constexpr):
    """Inputs, the codes of GROUPS warpgroups of HEIGHT outputs, and barriers: full and empty."""
    COPIES: gl.constexpr = 128 // X.block_shape[1]
    xs = gl.allocate_shared_memory(
        X.dtype, [STAGES * COPIES, X.block_shape[0], X.block_shape[1]], X.layout
    )
    ws = ()
    for i in gl.static_range(len(maps)):
        ws += (_allocate_codes(maps[i], STAGES * GROUPS, HEIGHT),)
    return xs, ws, barriers(STAGES, 1), barriers(STAGES, GROUPS)


@gluon.jit
def _allocate_codes(W, COUNT: gl.constexpr, HEIGHT: gl.constexpr):
    return gl.allocate_shared_memory(W.dtype, [COUNT, HEIGHT, W.block_shape[1]], W.layout)


@gluon.jit
def _corner(tile, strip, HIGH: gl.constexpr, WIDTH: gl.constexpr, F: gl.constexpr):
    """Where a tile's strip starts in the matrix of bytes, or in that of one of the bit planes."""
    if F.bits == 8:
        at = tile * 64, strip * WIDTH
    else:
        at = (tile * F.strips + strip) * (F.stride // WIDTH) + HIGH * 64 * F.words // WIDTH, 0
    return at


@gluon.jit
def produce(X, maps, ring, work, F: gl.constexpr, BM: gl.constexpr, BN: gl.constexpr,
            SPLIT: gl.constexpr):  # fmt: skip
    xs, ws, full, empty = ring
    STAGES: gl.constexpr = full.shape[0]
    COPIES: gl.constexpr = xs.shape[0] // STAGES
    HEIGHT: gl.constexpr = ws[0].shape[1]
    N, BLOCKS = work[2], work[4]
    stage, phase = 0, 1
    for index in range(gl.program_id(0), BLOCKS * gl.cdiv(N, BN) * SPLIT, gl.num_programs(0)):
        expert, start, _, column, first, end = find_work(work, index, F, BM, BN, SPLIT)
        tile = expert * gl.cdiv(N, 64) + column
        for strip in range(first, end):
            mbarrier.wait(empty.index(stage), phase)
            ready = full.index(stage)
            mbarrier.expect(ready, COPIES * BM * 128 + BN * 16 * F.bits)
            for n in gl.static_range(0, BN, 64):
                for i in gl.static_range(len(maps)):
                    at = _corner(tile + n // 64, strip, i, maps[i].block_shape[1], F)
                    codes = ws[i].index(stage * (BN // HEIGHT) + n // HEIGHT)
                    load_tile(maps[i], at, ready, codes.slice(n % HEIGHT, 64, 0))
            await_inputs(F.overlap)
            for h in gl.static_range(COPIES):
                load_tile(X, [start, strip * 128 + h * 64], ready, xs.index(stage * COPIES + h))
            stage += 1
            if stage == STAGES:
                stage, phase = 0, phase ^ 1


def _tensor_map(dtype: str, rows: int, columns: int, bits: int) -> str:
    width = columns * bits // 8
    layout = gl.NVMMASharedLayout(width if width > 16 else 0, bits, 2)
    return f"tensordesc<{TYPES[dtype]}[{rows},{columns}],{layout!r}>"


class PersistentVariant(KernelVariant):
    """Its kernel takes tensor maps: X, W, and HIGH for a second bit plane.

    Attributes:
        programs: How many are resident at once.
    """

    programs: int
    split: int

    def build_with_maps(
        self,
        spec: MatmulSpec,
        function: triton.JITFunction,
        operand: str,
        constants: MatmulConstants,
        tile: dict[str, int],
        **options: int,
    ) -> None:
        self.sorted_inputs = bool(spec.layout.experts)
        self.device = spec.device
        kind, bits = (operand, 8) if constants.direct else ("int16", 16)
        self.widths = [8 * width for width in spec.layout.planes] or [STRIP * 8 // bits]
        maps = [_tensor_map(kind, TILE, width, bits) for width in self.widths]
        types = dict(zip(("W", "HIGH"), maps, strict=False)) | split_k.TYPES
        x_bits = 8 if constants.eight_bit else 16
        types["X"] = _tensor_map(operand, self.block_rows, 1024 // x_bits, x_bits)
        fixed = {**tile, "SPLIT": self.split} | ({} if "HIGH" in types else {"HIGH": None})
        self.build(spec, function, operand, constants, fixed, types, num_warps=4, **options)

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
