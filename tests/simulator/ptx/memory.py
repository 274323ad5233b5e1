"""Global and shared memory, with every access checked.

An access is `size` bytes at each of some addresses, made by the warps given beside them. Data are
rows of `size` bytes. Atomic accesses are not recorded, since they do not race with each other.
"""

import numpy as np

from simulator.machine import Fault, machine

from .parser import SHARED_BASE
from .races import GlobalAccesses, SharedAccesses
from .threads import WARP

UNWRITTEN = 0xFF  # NaN in each float type


def _require_aligned(addresses, size):
    if np.bitwise_or.reduce(addresses) % size:
        raise Fault(f"misaligned address for {size} bytes")


def _items(data, size):
    """Bytes as items that numpy moves whole."""
    return np.ascontiguousarray(data).reshape(-1).view(f"u{size}" if size <= 8 else f"V{size}")


def _rows(items):
    return items.view(np.uint8).reshape(len(items), items.itemsize)


class GlobalMemory:
    def __init__(self, launch, clocks):
        self.launch = launch
        self.clocks = clocks
        self.accesses = {}

    def load(self, warps, addresses, size, atomic=False):
        result = _items(np.empty(len(addresses) * size, np.uint8), size)
        for allocation, chosen, items, index in self._parts(addresses, size):
            if self._is_early(warps[chosen]):
                self.launch.early_reads.add(allocation)
                if allocation in self.launch.unfinished:
                    raise Fault("read of the previous kernel's result before griddepcontrol.wait")
            if not atomic:
                reads, writes = self._accesses(allocation)
                writes.require_before("read", warps[chosen], addresses[chosen], size)
                reads.add(warps[chosen], addresses[chosen], size)
            result[chosen] = items[index]
        return _rows(result)

    def store(self, warps, addresses, data, atomic=False):
        size = data.shape[1]
        for allocation, chosen, items, index in self._parts(addresses, size):
            if self._is_early(warps[chosen]):
                raise Fault("write to global memory before griddepcontrol.wait")
            if not atomic:
                reads, writes = self._accesses(allocation)
                reads.require_before("write", warps[chosen], addresses[chosen], size)
                writes.add(warps[chosen], addresses[chosen], size)
            self.launch.written.add(allocation)
            items[index] = _items(data, size)[chosen]

    def _accesses(self, allocation):
        if allocation not in self.accesses:
            each = [GlobalAccesses(kind, allocation, self.clocks) for kind in ("read", "write")]
            self.accesses[allocation] = each
        return self.accesses[allocation]

    def _is_early(self, warps):
        return self.launch.overlaps and not self.clocks.previous_kernel_done(warps)

    def _parts(self, addresses, size):
        """For each allocation touched: it, which accesses, its items, and their indices there."""
        _require_aligned(addresses, size)
        chosen, left = slice(None), addresses
        while len(left):
            lowest = int(left.min())
            allocation = self._allocation(lowest, size)
            skipped = -allocation.address % size
            count = (allocation.size - skipped) // size
            items = _items(allocation.bytes()[skipped : skipped + count * size], size)
            start = allocation.address + skipped
            end = start + count * size
            beyond = left[left >= end]
            if len(beyond) or left is not addresses:
                chosen = (addresses >= start) & (addresses < end)
            yield allocation, chosen, items, (addresses[chosen] - start) // size
            left = beyond

    def _allocation(self, address, size):
        allocation = machine.find(address)
        if allocation is None or address + size > allocation.address + allocation.size:
            raise Fault(f"illegal address {address:#x}: out of bounds, freed, or the host's")
        if allocation.device != self.launch.device:
            raise Fault(f"illegal address {address:#x}: it is on device {allocation.device}")
        return allocation


class SharedMemory:
    """That of all resident blocks, one after the other."""

    def __init__(self, launch, blocks, clocks):
        self.size = launch.shared_bytes
        self.stride = -(-self.size // 16) * 16
        self.warps_per_block = launch.kernel.threads // WARP
        self.bytes = np.full(blocks * self.stride, UNWRITTEN, np.uint8)
        self.reads = SharedAccesses("read", len(self.bytes), clocks)
        self.writes = SharedAccesses("write", len(self.bytes), clocks)

    def load(self, warps, addresses, size, atomic=False):
        places = self.places(warps, addresses, size)
        self.writes.require_before("read", warps, places, size)
        if not atomic:
            self.reads.add(warps, places, size)
        return _rows(_items(self.bytes, size)[places // size])

    def store(self, warps, addresses, data, atomic=False):
        size = data.shape[1]
        places = self.places(warps, addresses, size)
        items, index, values = _items(self.bytes, size), places // size, _items(data, size)
        self.reads.require_before("write", warps, places, size)
        before = items[index]
        items[index] = values
        lost = items[index] != values
        # One lane of a warp wins. Triton counts on that for sums that lanes round differently.
        if lost.any() and not np.isin(warps << 32 | index, (warps << 32 | index)[~lost]).all():
            raise Fault("race in shared memory: warps write different values to one address")
        # Where a layout repeats a value, each warp that holds it stores it. That is no race.
        changes = before != items[index]
        self.writes.require_before("write", warps[changes], places[changes], size)
        if not atomic:
            self.writes.add(warps, places, size)

    def reserve(self, warps, addresses, size):
        """Start an asynchronous write. Until it lands, the bytes are undefined."""
        places = self.places(warps, addresses, size)
        self.reads.require_before("copy", warps, places, size)
        self.writes.add(warps, places, size)
        self.put(places, np.full((len(places), size), UNWRITTEN, np.uint8))
        return places

    def put(self, places, data):
        """Write with no checks."""
        size = data.shape[1]
        _items(self.bytes, size)[places // size] = _items(data, size)

    def places(self, warps, addresses, size):
        """Indices into `bytes`."""
        _require_aligned(addresses, size)
        offsets = addresses - SHARED_BASE
        if len(offsets) and (offsets.min() < 0 or offsets.max() + size > self.size):
            raise Fault("shared memory access out of bounds")
        return warps // self.warps_per_block * self.stride + offsets


def swizzled(addresses, width):
    """Where 16-byte pieces lie in a tile whose rows are `width` bytes."""
    return addresses ^ (addresses >> 7 & width // 16 - 1) << 4
