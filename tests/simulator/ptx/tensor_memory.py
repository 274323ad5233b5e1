"""Blackwell's tensor memory and its products (`tcgen05`), as far as `tl.dot` uses them.

A block has 128 lanes of 32-bit columns, and an address is `lane << 16 | column`.
"""

import numpy as np

from simulator.machine import Fault

from .barriers import mbarriers
from .table import instruction
from .tensor_cores import as_numbers, shared_matrices
from .threads import WARP
from .transfers import as_list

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


@instruction("tcgen05.alloc.cta_group::1")
def allocate(threads, op):
    wave, count = threads.wave, threads.uniform(op.operands[1])
    if wave.tensor_memory is not None:
        raise NotImplementedError("a second allocation of tensor memory")
    wave.tensor_memory = np.full((len(wave.block_indices), 128, count), -1, np.int32)
    warps, addresses = threads.select(threads.warps), threads.address(op.operands[0], "shared")
    wave.shared.store(warps, addresses, np.zeros((len(warps), 4), np.uint8))


@instruction("tcgen05.dealloc", "tcgen05.relinquish_alloc_permit", "tcgen05.wait::ld")
@instruction("tcgen05.wait::st", "tcgen05.fence::before_thread_sync")
@instruction("tcgen05.fence::after_thread_sync")
def no_effect(threads, op):
    """Loads and stores here are done at once, and no other block waits for the memory."""


def _cells(threads, op, address, half_offset, count):
    """Indices into tensor memory: a row for each of `count` registers of the active threads."""
    lane, column = np.divmod(threads.address(address, "shared"), 1 << 16)
    t, i = threads.select(threads.lanes), np.arange(count)[:, None]
    down, across = _SHAPES[op.among(_SHAPES)](t, i)
    lanes, columns = lane + down, column + across + t // 16 * sum(half_offset)
    if (lanes // WARP != threads.select(threads.warps) % threads.wave.warps_per_block % 4).any():
        raise Fault("access to another warp's lanes of tensor memory")
    return threads.select(threads.blocks), lanes, columns


@instruction("tcgen05.ld", modifiers=_ACCESS, collective=True)
def load(threads, op):
    targets, address, *half_offset = op.operands
    cells = _cells(threads, op, address, half_offset, len(as_list(targets)))
    for register, values in zip(as_list(targets), threads.wave.tensor_memory[cells], strict=True):
        threads.write_selected(register, values)


@instruction("tcgen05.st", modifiers=_ACCESS, collective=True)
def store(threads, op):
    address, *half_offset, sources = op.operands
    values = [threads.select(threads.read(source, "s32")) for source in as_list(sources)]
    threads.wave.tensor_memory[_cells(threads, op, address, half_offset, len(values))] = values


def _matrices(threads, address, height, width):
    """Indices of each active thread's matrix. One of 64 rows takes half of each warp's lanes."""
    lane, column = np.divmod(threads.address(address, "shared")[:, None, None], 1 << 16)
    rows = np.arange(height)[:, None]
    lanes = rows if height == 128 else rows // 16 * WARP + rows % 16
    return threads.select(threads.blocks)[:, None, None], lane + lanes, column + np.arange(width)


@instruction("tcgen05.mma.cta_group::1", modifiers=" ".join(_OPERANDS))
def multiply(threads, op):
    """The sums change as late as the program allows."""
    wave, (target, a, b, descriptor, keep) = threads.wave, op.operands
    fields, kinds = threads.uniform(descriptor), _OPERANDS[op.among(_OPERANDS)]
    height, width = (fields >> 24 & 31) << 4, (fields >> 17 & 63) << 3
    a_kind, b_kind, dtype = kinds[fields >> 7 & 7], kinds[fields >> 10 & 7], _SUMS[fields >> 4 & 3]

    def from_shared(operand, kind, count, transposed):
        warps, descriptors = map(threads.select, (threads.warps, threads.read(operand, "s64")))
        rows = np.arange(count)[None]
        return shared_matrices(wave.shared, warps, descriptors, kind, rows, transposed)[0]

    if isinstance(a, str):
        left = from_shared(a, a_kind, height, fields >> 15 & 1)
    else:
        left = as_numbers(wave.tensor_memory[_matrices(threads, a, height, 8)], a_kind)
    product = (left @ from_shared(b, b_kind, width, fields >> 16 & 1).swapaxes(1, 2)).astype(dtype)
    cells, sums = _matrices(threads, target, height, width), wave.tensor_memory.view(dtype)
    keeps = threads.select(threads.read(keep, "pred"))[:, None, None]

    def land():
        sums[cells] = np.where(keeps, sums[cells], 0) + product

    wave.in_flight.append(land)


@instruction("tcgen05.commit.cta_group::1")
def commit(threads, op):
    wave, barriers = threads.wave, mbarriers(threads, op.operands[0])
    for warp, mbarrier in zip(threads.select(threads.warps), barriers, strict=True):
        mbarrier.publish(wave.clocks, warp)

    def land():
        for mbarrier in barriers:
            mbarrier.update(arrivals=1)

    wave.in_flight.append(land)
