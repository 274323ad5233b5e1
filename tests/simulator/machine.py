"""The simulated GPUs' shared state: memory, streams, graphs and counters.

Device memory is host memory at its real address. So the driver's kernels and the frameworks'
pretend tensors see the same bytes, and an access outside a live allocation is a fault.
"""

import bisect
import ctypes
import itertools
import threading
from collections import Counter, deque
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

# By compute capability: multiprocessors, and the most shared memory that a block may ask for.
MODELS = {
    75: (40, 64 << 10),
    80: (108, 163 << 10),
    89: (128, 99 << 10),
    90: (132, 227 << 10),
    100: (148, 227 << 10),
    120: (170, 99 << 10),
}
_Span = ctypes.c_uint8 * (1 << 46)  # one type for all sizes, since ctypes keeps each that it makes


class Fault(RuntimeError):
    """Something that a real GPU would refuse, or on which its result is undefined."""


class OutOfMemory(MemoryError):
    """An allocation would pass `Machine.memory_limit`."""


@dataclass(eq=False)
class Allocation:
    address: int
    size: int
    device: int

    def bytes(self):
        """A view, which is valid only while the allocation lives."""
        return np.frombuffer(_Span.from_address(self.address), np.uint8, self.size)


@dataclass
class Counters:
    """`launches` and `syncs` are by name; `bytes` has whatever keys its users choose."""

    launches: Counter = field(default_factory=Counter)
    syncs: Counter = field(default_factory=Counter)
    bytes: Counter = field(default_factory=Counter)
    replays: int = 0


@dataclass
class Graph:
    """Captured work, and the owners of the memory that was allocated meanwhile."""

    number: int
    work: list = field(default_factory=list)
    pool: list = field(default_factory=list)


class _Selection(threading.local):
    def __init__(self):
        self.device = 0
        self.streams = {}


class Machine:
    """Work runs as it is enqueued, unless its stream is being captured.

    Attributes:
        capability: Of every device, as one number: a key of `MODELS`.
        processors: Multiprocessors to report, or None for the model's own number.
        memory_limit: Bytes that each device holds.
        faults: What went wrong inside the driver, which can only answer with a number.
        steps: Counts the work done and the waits, so that a kernel can tell if it follows another.
    """

    def __init__(self):
        self.device_count = 2
        self.capability = 90
        self.processors = None
        self.memory_limit = 80 << 30
        self.counters = Counters()
        self.faults = []
        self.steps = 0
        self.lock = threading.RLock()
        self._selection = _Selection()
        self._stream_handles = itertools.count(0x1000, 0x10)
        self._graph_numbers = itertools.count(1)
        self._captures = {}
        self._addresses = []
        self._allocations = {}
        self._released = deque()
        self._used = Counter()

    @contextmanager
    def configured(self, **settings):
        """Change attributes for a while: `with machine.configured(capability=80): ...`."""
        before = {name: getattr(self, name) for name in settings}
        try:
            for name, value in settings.items():
                setattr(self, name, value)
            yield self
        finally:
            for name, value in before.items():
                setattr(self, name, value)

    @contextmanager
    def counting(self):
        """Fresh counters, which see what happens inside the block."""
        with self.configured(counters=Counters()):
            yield self.counters

    # Memory

    def register(self, address, size, device, owner=None):
        """Make host memory a device's. A graph that is being captured keeps `owner` alive."""
        allocation = Allocation(address, size, device)
        with self.lock:
            if self.memory_used(device) + size > self.memory_limit:
                raise OutOfMemory(f"cannot allocate {size} bytes on device {device}")
            if size:
                self._forget(self._allocations.get(address))
                bisect.insort(self._addresses, address)
                self._allocations[address] = allocation
                self._used[device] += size
        if graph := self._captures.get(self.stream):
            graph.pool.append(owner)
        return allocation

    def release(self, allocation):
        """Safe in a finalizer, which may interrupt any other method."""
        self._released.append(allocation)

    def memory_used(self, device):
        with self.lock:
            self._collect()
            return self._used[device]

    def find(self, address):
        """The live allocation that holds an address, or None."""
        with self.lock:
            self._collect()
            index = bisect.bisect_right(self._addresses, address)
            allocation = self._allocations[self._addresses[index - 1]] if index else None
        inside = allocation and address < allocation.address + allocation.size
        return allocation if inside else None

    def _collect(self):
        while self._released:
            self._forget(self._released.popleft())

    def _forget(self, allocation):
        if allocation and self._allocations.get(allocation.address) is allocation:
            del self._allocations[allocation.address]
            del self._addresses[bisect.bisect_left(self._addresses, allocation.address)]
            self._used[allocation.device] -= allocation.size

    # The calling thread's device and stream. Stream 0 is the default one.

    @property
    def device(self):
        return self._selection.device

    @device.setter
    def device(self, index):
        if not 0 <= index < self.device_count:
            raise Fault(f"CUDA error: invalid device ordinal {index}")
        self._selection.device = index

    @property
    def stream(self):
        return self.stream_of(self.device)

    @stream.setter
    def stream(self, handle):
        self._selection.streams[self.device] = handle

    def stream_of(self, device):
        return self._selection.streams.get(device, 0)

    def new_stream(self):
        return next(self._stream_handles)

    # Work

    def enqueue(self, name, work, stream=None):
        """Count a launch, and call `work` now, or at each replay if the stream is capturing."""
        stream = self.stream if stream is None else stream
        self.counters.launches[name] += 1
        if graph := self._captures.get(stream):
            graph.work.append(work)
        else:
            self._run(work)

    def synchronize(self, what, stream=None):
        """Count a wait of the host for a stream, by default the current one."""
        if self.capturing(stream):
            raise Fault(f"CUDA error: operation not permitted when stream is capturing ({what})")
        self.counters.syncs[what] += 1
        self.steps += 1

    def capturing(self, stream=None):
        return (self.stream if stream is None else stream) in self._captures

    def capture_number(self, stream):
        return self._captures[stream].number if stream in self._captures else 0

    def begin_capture(self):
        """Record the current stream's work in a new graph, instead of doing it."""
        if self.capturing():
            raise Fault("CUDA error: the stream is capturing already")
        self._captures[self.stream] = Graph(next(self._graph_numbers))

    def end_capture(self):
        return self._captures.pop(self.stream)

    def replay(self, graph):
        self.counters.replays += 1
        for work in graph.work:
            self._run(work)

    def _run(self, work):
        self.steps += 1
        work()


machine = Machine()
