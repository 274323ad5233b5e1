"""Which accesses of different warps are ordered, by vector clocks, and which race."""

import numpy as np

from simulator.machine import Fault

_LINE = 16  # bytes of shared memory to a record, and so bits in its mask
_ACQUIRED, _PREVIOUS_KERNEL_DONE = -2, -1  # the last columns of a clock


class Clocks:
    """`known[w, v]` is the last epoch of the block's vth warp that happens before w's present.

    Two more columns say when the latest atomic that acquires did, and whether a wait for the
    previous kernel does. `released[w]` is w's last epoch that an atomic has shown to other blocks.
    """

    def __init__(self, blocks, warps_per_block):
        self.warps_per_block = warps_per_block
        start = np.eye(warps_per_block, warps_per_block + 2, dtype=np.int64)
        self.known = np.tile(start, (blocks, 1))
        self.released = np.zeros(len(self.known), np.int64)
        self.atomics = 0  # how many have released and acquired so far

    def epochs(self, warps):
        return self.known[warps, warps % self.warps_per_block]

    def tick(self, warps):
        """Call once the warps' clocks are published: what they do next is not covered."""
        self.known[warps, warps % self.warps_per_block] += 1

    def meet(self, present):
        """Order all that the warps in `present[block, warp]` have done before all they will do."""
        known = self.known.reshape(*present.shape, -1)
        where = present[:, :, None]
        np.copyto(known, (known * where).max(1, keepdims=True), where=where)
        self.tick(np.flatnonzero(present))

    def release_and_acquire(self, warps):
        """What an atomic does unless it is relaxed. Its address is ignored, to the safe side."""
        count, warps = self.warps_per_block, np.unique(warps)
        self.atomics += 1
        np.maximum.at(self.released.reshape(-1, count), warps // count, self.known[warps, :count])
        self.known[warps, _ACQUIRED] = self.atomics
        self.tick(warps)

    def mark_previous_kernel_done(self, warps):
        self.known[warps, _PREVIOUS_KERNEL_DONE] = 1

    def previous_kernel_done(self, warps):
        return self.known[warps, _PREVIOUS_KERNEL_DONE].all()


class SharedAccesses:
    """For each line of shared memory and each warp, its latest reads or writes there.

    A record is the epoch, followed by a bit for each byte that was touched in it.
    """

    def __init__(self, kind, size, clocks, memory="shared"):
        self.kind = kind
        self.memory = memory
        self.clocks = clocks
        self.records = np.zeros((size // _LINE, clocks.warps_per_block), np.int64)

    def add(self, warps, places, size):
        records = self.records.reshape(-1)
        count = self.clocks.warps_per_block
        index = places // _LINE * count + warps % count
        records[index] = np.maximum(records[index], self.clocks.epochs(warps) << _LINE)
        if size == _LINE:
            records[index] |= _bytes(0, size)
        else:
            np.bitwise_or.at(records, index, _bytes(places, size))

    def require_before(self, kind, warps, places, size):
        """Fail unless all recorded accesses to these bytes happen before the warps' present."""
        records = self.records.take(places // _LINE, 0)
        unordered = records >> _LINE > self.clocks.known.take(warps, 0)[:, :_ACQUIRED]
        if not unordered.any():
            return
        races = np.argwhere(unordered & (records & _bytes(places, size)[:, None] != 0))
        if len(races):
            access, other = races[0]
            warp = warps[access] % self.clocks.warps_per_block
            raise Fault(
                f"race in {self.memory} memory: warp {warp}'s {kind} follows warp {other}'s "
                f"{self.kind} with no barrier between"
            )


class GlobalAccesses:
    """The latest read, or the latest write, of each byte of one allocation.

    Most allocations are only read or only written, so accesses are merely listed until needed.
    """

    def __init__(self, kind, allocation, clocks):
        self.kind = kind
        self.allocation = allocation
        self.clocks = clocks
        self.listed = []
        self.records = None  # rows of a warp, its epoch, and the atomics before; zeros for none

    def add(self, warps, addresses, size):
        self.listed.append((warps, self.clocks.epochs(warps), self.clocks.atomics, addresses, size))

    def require_before(self, kind, warps, addresses, size):
        if not self.listed and self.records is None:
            return
        self._record_listed()
        clocks, count = self.clocks, self.clocks.warps_per_block
        others, epochs, atomics = self.records[:, self._offsets(addresses, size)]
        warps = warps[:, None]
        in_block = epochs <= clocks.known[warps, others % count]
        by_atomic = (epochs <= clocks.released[others]) & (atomics < clocks.known[warps, _ACQUIRED])
        if not (by_atomic | in_block & (others // count == warps // count) | (epochs == 0)).all():
            raise Fault(
                f"race in global memory: a {kind} follows another warp's {self.kind} "
                "with no barrier or atomic between"
            )

    def _record_listed(self):
        if self.records is None:
            self.records = np.zeros((3, self.allocation.size), np.int32)
        for warps, epochs, atomics, addresses, size in self.listed:
            rows = np.stack(np.broadcast_arrays(warps, epochs, atomics))
            self.records[:, self._offsets(addresses, size)] = rows[:, :, None]
        self.listed.clear()

    def _offsets(self, addresses, size):
        return addresses[:, None] - self.allocation.address + np.arange(size)


def _bytes(places, size):
    return (1 << size) - 1 << places % _LINE
