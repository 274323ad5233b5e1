"""Which rows and which weights a block of a matmul works on, decided on the device.

A block is up to BM rows that share one expert. `MatmulConstants.routing` is one of:

    dense    Consecutive rows.
    single   One row per block, for very few rows. TABLE is the expert numbers themselves.
    sorted   ORDER lists the rows by expert. TABLE has each block's expert, start and count.
"""

# mypy: disable-error-code="no-untyped-def, annotation-unchecked"

import triton
import triton.language as tl

from qregistry.base.arrays import Tensor
from qregistry.kernels.cuda import launch
from qregistry.kernels.cuda.overlap import admit_next, await_inputs
from qregistry.kernels.runtime import Device, Runtime


@triton.jit
def place(index, blocks, columns):
    """A tile's (block of rows, column), in bands of 8 blocks so that the L2 serves both sides."""
    band, within = index // (8 * columns), index % (8 * columns)
    height = tl.minimum(blocks - band * 8, 8)
    return band * 8 + within % height, within // height


@triton.jit
def find_block(TABLE, block, M, E, BM: tl.constexpr, F: tl.constexpr):
    """(expert, start, count). The expert is -1 if none exists, and a spare block counts 0."""
    if F.routing == "dense":
        expert, start = block * 0, block * BM
        count = tl.minimum(M - start, BM)
    elif F.routing == "single":
        expert, start, count = tl.load(TABLE + block), block, block * 0 + 1
    else:
        entry = TABLE + 3 * block
        expert, start, count = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
    if F.routing != "dense":
        expert = tl.where((expert >= 0) & (expert < E), expert, -1)
    return expert, start, count


@triton.jit
def find_rows(ORDER, start, count, m, F: tl.constexpr):
    """The row at each place `m` of a block. Places from `count` on repeat the last."""
    rows = start + tl.minimum(m, count - 1)
    if F.routing == "sorted":
        rows = tl.load(ORDER + rows)
    return rows


@triton.jit
def store_rows(Y, y, expert, rows, live, n, N, F: tl.constexpr):
    if F.routing != "dense":
        y = tl.where(expert >= 0, y, 0.0)
    tl.store(Y + rows.to(tl.int64) * N + n, y.to(Y.dtype.element_ty), mask=live & (n < N))


@triton.jit
def _owners(EXPERTS, rows, M, E, BINS: tl.constexpr):
    """Each row's expert; E where that does not exist, and the last bin beyond the last row."""
    owners = tl.load(EXPERTS + rows, mask=rows < M, other=0)
    return tl.where(rows < M, tl.where((owners >= 0) & (owners < E), owners, E), BINS - 1)


@triton.jit
def sort_rows(
    EXPERTS, TABLE, ORDER, M, E, BM, BLOCKS,
    BINS: tl.constexpr, STEP: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """A stable counting sort. Each program counts all rows, then lists one expert's."""
    await_inputs(OVERLAP)
    admit_next(OVERLAP)
    expert, lanes, bins = tl.program_id(0), tl.arange(0, STEP), tl.arange(0, BINS)
    counts = tl.zeros([BINS], tl.int32)
    for row in range(0, M, STEP):
        counts += tl.histogram(_owners(EXPERTS, row + lanes, M, E, BINS), BINS)
    start = tl.sum(tl.where(bins < expert, counts, 0))
    count = tl.sum(tl.where(bins == expert, counts, 0))
    first = tl.sum(tl.where(bins < expert, (counts + BM - 1) // BM, 0))

    blocks = tl.where(expert == E, BLOCKS - first, (count + BM - 1) // BM)  # the last takes spares
    for done in range(0, blocks, STEP):
        block = done + lanes
        entry, live = TABLE + 3 * (first + block), block < blocks
        tl.store(entry, expert, mask=live)
        tl.store(entry + 1, start + block * BM, mask=live)
        tl.store(entry + 2, tl.minimum(tl.maximum(count - block * BM, 0), BM), mask=live)
    for row in range(0, M, STEP):
        mine = (_owners(EXPERTS, row + lanes, M, E, BINS) == expert).to(tl.int32)
        tl.store(ORDER + start + tl.cumsum(mine, 0) - 1, row + lanes, mask=mine != 0)
        start += tl.sum(mine)


class Sorter:
    """Builds the `sorted` routing on the device, so the host never waits for the expert numbers."""

    def __init__(self, experts: int, device: Device) -> None:
        overlap = device.capability >= 90
        types = dict.fromkeys(("EXPERTS", "TABLE", "ORDER"), "*i32")
        types |= dict.fromkeys(("M", "E", "BM", "BLOCKS"), "i32")
        bins = max(32, triton.next_power_of_2(experts + 2))
        constants = {"BINS": bins, "STEP": 512, "OVERLAP": overlap}
        program = launch.Program(sort_rows, types, constants, num_warps=16, launch_pdl=overlap)
        self.kernel = launch.build(program, device)

    def __call__(
        self, runtime: Runtime, stream: int, owners: Tensor, experts: int, block_rows: int
    ) -> tuple[Tensor, int, int, int]:
        """Memory to hold until the matmul is launched, TABLE, ORDER and the number of blocks."""
        rows = owners.shape[0]
        blocks = min(rows, rows // block_rows + experts + 1)
        memory = runtime.empty(owners, (3 * blocks + rows,))
        table = memory.data_ptr()
        arguments = owners.data_ptr(), table, table + 12 * blocks, rows, experts, block_rows, blocks
        self.kernel((experts + 1, 1, 1), stream, *arguments)
        return memory, table, table + 12 * blocks, blocks
