"""Which accesses of a block's warps are ordered, by vector clocks, and which race."""

import numpy as np

from ..machine import Fault

_LINE = 16  # bytes of shared memory to a record, and so bits in its mask


class Clocks:
    """`known[w, v]` is the last epoch of the block's vth warp that happens before w's present.

    One more column says whether a wait for the previous kernel does.
    """

    def __init__(self, blocks, warps_per_block):
        self.warps_per_block = warps_per_block
        start = np.eye(warps_per_block, warps_per_block + 1, dtype=np.int64)
        self.known = np.tile(start, (blocks, 1))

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

    def mark_previous_kernel_done(self, warps):
        self.known[warps, -1] = 1

    def previous_kernel_done(self, warps):
        return self.known[warps, -1].all()


class Accesses:
    """For each line of shared memory and each warp, its latest reads or writes there.

    A record is the epoch, followed by a bit for each byte that was touched in it.
    """

    def __init__(self, kind, size, clocks):
        self.kind = kind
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
        unordered = records >> _LINE > self.clocks.known.take(warps, 0)[:, :-1]
        if not unordered.any():
            return
        races = np.argwhere(unordered & (records & _bytes(places, size)[:, None] != 0))
        if len(races):
            access, other = races[0]
            warp = warps[access] % self.clocks.warps_per_block
            raise Fault(
                f"race in shared memory: warp {warp}'s {kind} follows warp {other}'s "
                f"{self.kind} with no barrier between"
            )


def _bytes(places, size):
    return (1 << size) - 1 << places % _LINE
