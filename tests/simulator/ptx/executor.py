"""Runs a launch: a wave of blocks at a time, and in it all threads that are at one instruction."""

from collections import deque
from dataclasses import dataclass, field

import numpy as np

from simulator.machine import Fault

from . import arithmetic, bits, exchange, tensor_cores, tensor_memory, transfers  # noqa: F401  (fill the table)
from .barriers import RUNNING
from .copies import CommitGroups
from .memory import GlobalMemory, SharedMemory
from .parser import PARAMETER_SLOT, Kernel
from .races import Clocks
from .table import look_up
from .threads import WARP, Threads

WAVE_THREADS = 1 << 14  # enough to hide Python's overhead, and few enough for the CPU's cache
MOST_STEPS = 5_000_000


@dataclass
class Launch:
    """One run of a kernel, and what it did.

    Attributes:
        arguments: The bytes of each parameter.
        overlaps: Whether it may start before the previous kernel ends (dependent launch).
        unfinished: The allocations that earlier kernels may then still be writing.
        early_reads: The allocations that it read before waiting for those kernels.
        releases_early: Whether it let the next kernel start before that wait.
    """

    kernel: Kernel
    grid: tuple
    shared_bytes: int
    arguments: list
    device: int = 0
    stream: int = 0
    overlaps: bool = False
    unfinished: set = field(default_factory=set)
    early_reads: set = field(default_factory=set)
    releases_early: bool = False
    written: set = field(default_factory=set)

    def parameters(self, addresses, size):
        """A row of `size` bytes from each address in the parameters' space."""
        slots = b"".join(argument.ljust(PARAMETER_SLOT) for argument in self.arguments)
        return np.frombuffer(slots, np.uint8).reshape(-1, size)[addresses // size]

    def run(self, rng):
        """Blocks start in a random order, since a kernel may rely on none."""
        blocks = rng.permutation(np.indices(self.grid).reshape(3, -1).T)
        count = WAVE_THREADS // self.kernel.threads
        with np.errstate(all="ignore"):
            for start in range(0, len(blocks), count):
                Wave(self, blocks[start : start + count]).run()


class Wave:
    """Blocks that are resident together. Their threads and warps are numbered consecutively."""

    def __init__(self, launch, block_indices):
        kernel, blocks = launch.kernel, len(block_indices)
        thread_count = blocks * kernel.threads
        self.launch = launch
        self.kernel = kernel
        self.block_indices = block_indices
        self.warps_per_block = kernel.threads // WARP
        self.clocks = Clocks(blocks, self.warps_per_block)
        self.shared = SharedMemory(launch, blocks, self.clocks)
        self.memories = {"shared": self.shared, "global": GlobalMemory(launch, self.clocks)}
        self.barrier_states = np.full(thread_count // WARP, RUNNING)
        self.register_counts = np.full(thread_count // WARP, kernel.register_limit)
        self.mbarriers = {}
        self.copies = CommitGroups(thread_count)
        self.products = CommitGroups(thread_count)
        self.tensor_memory = None
        self.in_flight = deque()  # what the hardware has yet to finish, as functions
        self.progress = 0
        self.parked = {0: Threads(self, np.arange(thread_count), {})}  # by their next instruction

    def run(self):
        while self.parked:
            if self.progress > MOST_STEPS:
                raise Fault(f"{self.kernel.name} does not end")
            self._schedule()
        if self.in_flight or any(mbarrier.bytes_due for mbarrier in self.mbarriers.values()):
            raise Fault(f"{self.kernel.name} ends with bytes due at an mbarrier")

    def _schedule(self):
        """Move the earliest threads that can move, so that they catch up with the others."""
        before, partly_ready = self.progress, None
        for position in sorted(self.parked):
            ready = self._advance(position, self.parked.pop(position))
            if self.progress != before:
                return
            if ready.any():
                partly_ready = position, ready
        if self.in_flight:
            self.in_flight.popleft()()
        elif partly_ready:
            position, ready = partly_ready
            threads = self.parked.pop(position)
            self._advance(position, threads.subset(ready))
            self._park(position, threads.subset(~ready))
        else:
            waits = " and ".join(f"`{self.kernel.code[position].text}`" for position in self.parked)
            raise Fault(f"deadlock in {self.kernel.name} at {waits}")

    def _advance(self, position, threads):
        """Run threads until they branch, meet others or wait. If they wait, say which need not."""
        while True:
            op = self.kernel.code[position]
            if op.opcode in ("bra", "brx", "ret", "exit"):
                self.progress += 1
                return self._branch(position, threads, op)
            try:
                ready = _execute(threads, op)
            except Exception as error:
                kind = Fault if isinstance(error, Fault) else NotImplementedError
                raise kind(f"{error}, at `{op.text[:200]}` in {self.kernel.name}") from error
            if ready is None:
                self.progress += 1
                position += 1
                for register in op.last_uses:
                    threads.registers.pop(register, None)
            if ready is not None or position in self.parked:
                self._park(position, threads)
                return ready

    def _branch(self, position, threads, op):
        ended = -1
        targets = np.array(op.targets or [ended])
        choices = threads.read(op.operands[0] if op.opcode == "brx" else 0, "u32")
        taken = threads.read(op.guard or 1, "pred")
        destinations = np.where(taken, targets[choices], position + 1)
        if (destinations == destinations[0]).all():
            parts = {int(destinations[0]): threads}
        else:
            parts = {d: threads.subset(destinations == d) for d in np.unique(destinations).tolist()}
        for destination, part in parts.items():
            if destination != ended:
                self._park(destination, part)

    def _park(self, position, threads):
        others = self.parked.get(position)
        self.parked[position] = threads if others is None else threads.joined(others)


def _execute(threads, op):
    entry = look_up(op.opcode, op.modifiers)
    threads.active = None
    if op.guard:
        active = threads.read(op.guard, "pred")
        count = np.count_nonzero(active)
        if not count:
            return None
        if count < len(active):
            threads.active = active
    if entry.collective:
        if not threads.are_whole_warps:
            return threads.in_whole_warps
        if threads.active is not None and op.opcode in ("bar", "barrier", "wgmma", "setmaxnreg"):
            raise NotImplementedError("a guard that only some warps pass")
    return entry.handler(threads, op)
