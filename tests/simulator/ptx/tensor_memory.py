"""Blackwell's tensor memory and its products (`tcgen05`), for one block at a time.

A block has 128 lanes of 32-bit columns, and an address is `lane << 16 | column`.
"""

from collections import defaultdict
from functools import partial

import numpy as np

from simulator.machine import Fault

from .barriers import mbarriers
from .races import SharedAccesses
from .table import instruction
from .tensor_cores import as_numbers, shared_matrices
from .threads import WARP
from .transfers import as_list

FEWEST_LANES = 16  # of an access. Triton keeps two matrices of 64 rows in the same columns.
# For each shape, the lane and column that thread t's ith register goes to.
_SHAPES = {
    "32x32b": lambda t, i: (t, i),
    "16x32bx2": lambda t, i: (t % 16, i),
    "16x64b": lambda t, i: (t // 4 + t % 2 * 8, t // 2 % 2 + 2 * i),
    "16x128b": lambda t, i: (t // 4 + i % 2 * 8, t % 4 + i // 2 * 4),
    "16x256b": lambda t, i: (t // 4 + i // 2 % 2 * 8, t % 4 * 2 + i % 2 + i // 4 * 8),
}
# The types that a product's descriptor names by number.
_OPERANDS = {
    "kind::f16": {0: "f16", 1: "bf16"},
    "kind::tf32": {2: "tf32"},
    "kind::f8f6f4": {0: "e4m3", 1: "e5m2"},
    "kind::i8": {0: "u8", 1: "s8"},
}
_SUMS = {1: np.float32, 2: np.int32}
_ACCESS = " ".join(["sync", "aligned", *_SHAPES, *(f"x{1 << n}" for n in range(8))])
# The kinds of access that must have finished before each kind starts. Products run in order.
_CONFLICTS = {
    "load": ("store", "sum"),
    "store": ("load", "operand", "sum"),
    "operand": ("store", "sum"),
    "sum": ("load", "store", "operand"),
}


class TensorMemory:
    """That of all resident blocks. Every access is asynchronous.

    Accesses are recorded for each column of 16 lanes, as if it were 16 shared bytes.
    """

    def __init__(self, blocks, columns, clocks):
        self.cells = np.full((blocks, 128, columns), -1, np.int32)
        size = self.cells.size // FEWEST_LANES
        self.unfinished = {kind: np.zeros(size, np.int64) for kind in _CONFLICTS}
        self.finished = {k: SharedAccesses(k, 16 * size, clocks, "tensor") for k in _CONFLICTS}
        self.awaited = {"load": defaultdict(list), "store": defaultdict(list)}  # by warp

    def start(self, kind, warp, block, lanes, columns):
        """Begin a warp's access to some cells, and return the function that finishes it."""
        if columns.max() >= self.cells.shape[2]:
            raise Fault("tensor memory access out of bounds")
        lines = np.unique((128 * block + lanes) // FEWEST_LANES * self.cells.shape[2] + columns)
        warps = np.full(len(lines), warp)
        for other in _CONFLICTS[kind]:
            if self.unfinished[other][lines].any():
                raise Fault(f"race in tensor memory: access as {kind} during an unfinished {other}")
            self.finished[other].require_before(kind, warps, 16 * lines, 16)
        self.unfinished[kind][lines] += 1

        def finish():
            self.unfinished[kind][lines] -= 1
            self.finished[kind].add(warps, 16 * lines, 16)

        return finish


@instruction("tcgen05.alloc.cta_group::1")
def allocate(threads, op):
    wave, count = threads.wave, threads.uniform(op.operands[1])
    if wave.tensor_memory is not None:
        raise NotImplementedError("a second allocation of tensor memory")
    wave.tensor_memory = TensorMemory(len(wave.block_indices), count, wave.clocks)
    warps, addresses = threads.select(threads.warps), threads.address(op.operands[0], "shared")
    wave.shared.store(warps, addresses, np.zeros((len(warps), 4), np.uint8))


@instruction("tcgen05.dealloc", "tcgen05.relinquish_alloc_permit")
@instruction("tcgen05.fence::before_thread_sync", "tcgen05.fence::after_thread_sync")
def no_effect(threads, op):
    """No other block waits for the memory, and a thread's instructions start in order."""


@instruction("tcgen05.wait::ld", "tcgen05.wait::st", collective=True)
def wait(threads, op):
    awaited = threads.wave.tensor_memory.awaited["load" if "wait::ld" in op.modifiers else "store"]
    for warp in np.unique(threads.select(threads.warps)).tolist():
        for finish in awaited.pop(warp, []):
            finish()


def _start(kind, threads, op, address, half_offset, count):
    """Indices into tensor memory: a row for each of `count` registers of the active threads."""
    lane, column = np.divmod(threads.address(address, "shared"), 1 << 16)
    t, i = threads.select(threads.lanes), np.arange(count)[:, None]
    down, across = _SHAPES[op.among(_SHAPES)](t, i)
    lanes, columns = lane + down, column + across + t // 16 * sum(half_offset)
    warps, blocks = threads.select(threads.warps), threads.select(threads.blocks)
    if (lanes // WARP != warps % threads.wave.warps_per_block % 4).any():
        raise Fault("access to another warp's lanes of tensor memory")
    memory, (lanes, columns) = threads.wave.tensor_memory, np.broadcast_arrays(lanes, columns)
    for warp in np.unique(warps).tolist():
        own = warps == warp
        finish = memory.start(kind, warp, blocks[own], lanes[:, own], columns[:, own])
        memory.awaited[kind][warp].append(finish)
    return blocks, lanes, columns


@instruction("tcgen05.ld", modifiers=_ACCESS, collective=True)
def load(threads, op):
    targets, address, *half_offset = op.operands
    cells = _start("load", threads, op, address, half_offset, len(as_list(targets)))
    rows = threads.wave.tensor_memory.cells[cells]
    for register, values in zip(as_list(targets), rows, strict=True):
        threads.write_selected(register, values)


@instruction("tcgen05.st", modifiers=_ACCESS, collective=True)
def store(threads, op):
    address, *half_offset, sources = op.operands
    values = [threads.select(threads.read(source, "s32")) for source in as_list(sources)]
    cells = _start("store", threads, op, address, half_offset, len(values))
    threads.wave.tensor_memory.cells[cells] = values


def _matrices(threads, address, height, width):
    """Indices of each active thread's matrix. One of 64 rows takes half of each warp's lanes."""
    lane, column = np.divmod(threads.address(address, "shared")[:, None, None], 1 << 16)
    rows = np.arange(height)[:, None]
    lanes = rows if height == 128 else rows // 16 * WARP + rows % 16
    return threads.select(threads.blocks)[:, None, None], lane + lanes, column + np.arange(width)


@instruction("tcgen05.mma.cta_group::1", modifiers=" ".join(_OPERANDS))
def multiply(threads, op):
    """It ends as late as the program allows, and may read its operands until then."""
    wave, (target, a, b, descriptor, keep) = threads.wave, op.operands
    fields, kinds = threads.uniform(descriptor), _OPERANDS[op.among(_OPERANDS)]
    height, width = (fields >> 24 & 31) << 4, (fields >> 17 & 63) << 3
    a_kind, b_kind, dtype = kinds[fields >> 7 & 7], kinds[fields >> 10 & 7], _SUMS[fields >> 4 & 3]
    memory, warps, endings = wave.tensor_memory, threads.select(threads.warps), []

    def from_shared(operand, kind, count, transposed):
        descriptors, rows = threads.select(threads.read(operand, "s64")), np.arange(count)[None]
        values, addresses = shared_matrices(wave.shared, warps, descriptors, kind, rows, transposed)
        readers = warps.repeat(addresses.shape[1])
        endings.append(partial(wave.shared.load, readers, addresses.ravel(), 16))
        return values

    def in_tensor_memory(kind, address, columns):
        cells = _matrices(threads, address, height, columns)
        endings.extend(memory.start(kind, *each) for each in zip(warps, *cells, strict=True))
        return cells

    if isinstance(a, str):
        left = from_shared(a, a_kind, height, fields >> 15 & 1)
    else:
        left = as_numbers(memory.cells[in_tensor_memory("operand", a, 8)], a_kind)
    product = (left @ from_shared(b, b_kind, width, fields >> 16 & 1).swapaxes(1, 2)).astype(dtype)
    cells, sums = in_tensor_memory("sum", target, width), memory.cells.view(dtype)
    keeps = threads.select(threads.read(keep, "pred"))[:, None, None]

    def land():
        sums[cells] = np.where(keeps, sums[cells], 0) + product
        for end in endings:
            end()

    wave.in_flight.append(land)


@instruction("tcgen05.commit.cta_group::1")
def commit(threads, op):
    wave, barriers = threads.wave, mbarriers(threads, op.operands[0])
    warps = threads.select(threads.warps)

    def land():
        for warp, mbarrier in zip(warps, barriers, strict=True):
            mbarrier.publish(wave.clocks, warp)
            mbarrier.update(arrivals=1)

    wave.in_flight.append(land)
