"""Asynchronous copies to shared memory. Each lands as late as the program allows."""

import struct
from dataclasses import astuple, dataclass

import numpy as np

from simulator.machine import Fault

from .barriers import mbarriers
from .memory import swizzled
from .parser import PARAMETER_SLOT
from .table import instruction


class CommitGroups:
    """Operations that threads start, commit in groups, and later wait for."""

    def __init__(self, thread_count):
        self.committed = np.zeros(thread_count, np.int64)
        self.pending = []

    def start(self, ids, *arrays):
        """Each array has a row for each of the threads `ids`."""
        self.pending.append((ids, self.committed[ids], *arrays))

    def commit(self, threads):
        self.committed[threads.select(threads.ids)] += 1

    def wait(self, threads, newest):
        """The arrays of the threads' operations in all but their `newest` groups."""
        ids = threads.select(threads.ids)
        limit = np.zeros_like(self.committed)
        limit[ids] = self.committed[ids] - newest
        finished, pending = [], []
        for operation in self.pending:
            done = operation[1] < limit[operation[0]]
            if done.any():
                finished.append([array[done] for array in operation[2:]])
            if not done.all():
                pending.append([array[~done] for array in operation] if done.any() else operation)
        self.pending = pending
        return finished


@instruction("cp.async.ca", "cp.async.cg")
def copy(threads, op):
    wave, (target, source, size, *rest) = threads.wave, op.operands
    warps, sources = threads.select(threads.warps), threads.address(source, "global")
    lengths = threads.select(threads.read(rest[0] if rest else size, "u32"))
    whole = lengths == size
    if lengths[~whole].any():
        raise NotImplementedError("a copy of part of a piece")
    data = np.zeros((len(warps), size), np.uint8)
    data[whole] = wave.memories["global"].load(warps[whole], sources[whole], size)
    places = wave.shared.reserve(warps, threads.address(target, "shared"), size)
    wave.copies.start(threads.select(threads.ids), warps, places, data)


@instruction("cp.async.commit_group")
def commit_copies(threads, op):
    threads.wave.copies.commit(threads)


@instruction("cp.async.wait_group")
def wait_for_copies(threads, op):
    shared = threads.wave.shared
    for warps, places, data in threads.wave.copies.wait(threads, op.operands[0]):
        shared.writes.add(warps, places, data.shape[1])
        shared.put(places, data)


@dataclass
class TensorMap:
    """A matrix, and the box in which it is copied. Widths and the stride are in bytes."""

    address: int
    item_size: int
    height: int
    width: int
    stride: int
    box_height: int
    box_width: int
    swizzle: int

    _BYTES = struct.Struct("8q")

    def encode(self):
        return self._BYTES.pack(*astuple(self))

    @classmethod
    def decode(cls, data):
        return cls(*cls._BYTES.unpack_from(data))


@instruction("cp.async.bulk.tensor.2d.shared.global")
def copy_box(threads, op):
    wave, (target, source, barrier) = threads.wave, op.operands[:3]
    matrix = TensorMap.decode(wave.launch.arguments[threads.uniform(source.base) // PARAMETER_SLOT])
    x, y = (threads.select(threads.read(c, "s32")).astype(np.int64) for c in source.coordinates)
    starts = threads.address(target, "shared")
    if (starts % max(128, 8 * matrix.swizzle)).any():
        raise Fault("misaligned address for a tensor copy's destination")
    issuers = threads.select(threads.warps)
    data = _read_boxes(wave.memories["global"], issuers, matrix, y, x * matrix.item_size)
    pieces = matrix.box_height * matrix.box_width // 16
    addresses = swizzled(starts[:, None] + 16 * np.arange(pieces), matrix.swizzle)
    places = wave.shared.reserve(issuers.repeat(pieces), addresses.ravel(), 16)
    barriers = mbarriers(threads, barrier)
    for warp, mbarrier in zip(issuers, barriers, strict=True):
        mbarrier.publish(wave.clocks, warp)

    def land():
        wave.shared.put(places, data)
        for mbarrier in barriers:
            mbarrier.update(bytes_due=-16 * pieces)

    wave.in_flight.append(land)


def _read_boxes(memory, warps, matrix, tops, lefts):
    """A box for each warp, in pieces of 16 bytes, with zeros outside the matrix."""
    if (lefts % 16).any():
        raise Fault("misaligned address for a tensor copy's source")
    size = np.gcd(matrix.width, 16)
    rows = tops[:, None, None] + np.arange(matrix.box_height)[:, None]
    columns = lefts[:, None, None] + np.arange(0, matrix.box_width, size)
    inside = (rows >= 0) & (rows < matrix.height) & (columns >= 0) & (columns < matrix.width)
    addresses = matrix.address + rows * matrix.stride + columns
    warps = np.broadcast_to(warps[:, None, None], inside.shape)
    data = np.zeros((*inside.shape, size), np.uint8)
    data[inside] = memory.load(warps[inside], addresses[inside], int(size))
    return data.reshape(-1, 16)
