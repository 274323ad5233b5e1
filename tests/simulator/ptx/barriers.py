"""Instructions that wait: barriers, mbarriers, the register pool and dependent launch."""

import numpy as np

from simulator.machine import Fault

from .table import instruction
from .threads import WARP

RUNNING, RELEASED = -1, -2  # a warp's state when it is not waiting at a numbered barrier


@instruction("bar.warp.sync", collective=True)
def warp_barrier(threads, op):
    """Being a collective instruction is all that it does."""


@instruction("bar.sync", "barrier.sync", "bar.cta.sync", "barrier.cta.sync", collective=True)
def barrier(threads, op):
    wave, warps = threads.wave, threads.warps[::WARP]
    number, *count = (threads.uniform(operand) for operand in op.operands)
    needed = count[0] if count else wave.kernel.threads
    states = wave.barrier_states
    arriving = warps[states[warps] == RUNNING]
    if len(arriving):
        states[arriving] = number
        present = states.reshape(len(wave.block_indices), -1) == number
        arrived = WARP * present.sum(1, keepdims=True)
        if (arrived > needed).any():
            raise Fault(f"more than {needed} threads arrive at barrier {number}")
        present &= arrived == needed
        wave.clocks.meet(present)
        states[present.ravel()] = RELEASED
        wave.progress += 1
    released = states[warps] == RELEASED
    if not released.all():
        return released.repeat(WARP)
    states[warps] = RUNNING
    return None


class Mbarrier:
    """A phase ends when all its arrivals are in, and all the bytes that they announced."""

    def __init__(self, count):
        self.count = count
        self.arrivals_due = count
        self.bytes_due = 0
        self.parity = 0
        self.gathered = 0  # the clocks of all who have arrived
        self.completed = 0  # the same when the last phase ended

    def publish(self, clocks, warp):
        self.gathered = np.maximum(self.gathered, clocks.known[warp])
        clocks.tick(warp)

    def update(self, arrivals=0, bytes_due=0):
        self.arrivals_due -= arrivals
        self.bytes_due += bytes_due
        if self.arrivals_due < 0:
            raise Fault("more arrivals at an mbarrier than its count")
        if self.arrivals_due == self.bytes_due == 0:
            self.arrivals_due = self.count
            self.parity ^= 1
            self.completed = self.gathered


def _places(threads, operand):
    warps = threads.select(threads.warps)
    return threads.wave.shared.places(warps, threads.address(operand, "shared"), 8)


def _at(wave, places):
    try:
        return [wave.mbarriers[place] for place in places.tolist()]
    except KeyError:
        raise Fault("use of an mbarrier that is not initialized") from None


def mbarriers(threads, operand):
    """The mbarrier that each active thread names."""
    return _at(threads.wave, _places(threads, operand))


@instruction("mbarrier.init")
def initialize(threads, op):
    count = threads.uniform(op.operands[1])
    for place in _places(threads, op.operands[0]).tolist():
        threads.wave.mbarriers[place] = Mbarrier(count)


@instruction("mbarrier.inval")
def invalidate(threads, op):
    for place in _places(threads, op.operands[0]).tolist():
        if place in threads.wave.mbarriers and threads.wave.mbarriers.pop(place).bytes_due:
            raise Fault("an mbarrier's byte count differs from the bytes copied")


@instruction("mbarrier.arrive", modifiers="expect_tx shared release cta")
def arrive(threads, op):
    _, place, *rest = op.operands
    amount = threads.uniform(rest[0]) if rest else 1
    warps = threads.select(threads.warps)
    for warp, mbarrier in zip(warps, mbarriers(threads, place), strict=True):
        mbarrier.publish(threads.wave.clocks, warp)
        if "expect_tx" in op.modifiers:
            mbarrier.update(arrivals=1, bytes_due=amount)
        else:
            mbarrier.update(arrivals=amount)


@instruction("mbarrier.try_wait.parity")
def wait_for_phase(threads, op):
    """The real instruction may give up, and is always retried in a loop."""
    done, place, parity = op.operands[:3]
    wave, warps = threads.wave, threads.select(threads.warps)
    places, which = np.unique(_places(threads, place), return_inverse=True)
    barriers = _at(wave, places)
    current = np.array([mbarrier.parity for mbarrier in barriers])[which]
    ended = current != threads.select(threads.read(parity, "u32")) & 1
    if not ended.all():
        ready = np.ones(len(threads), bool)
        ready[threads.select(np.arange(len(threads)))] = ended
        return ready
    for warp, first in zip(*np.unique(warps, return_index=True), strict=True):
        known = wave.clocks.known[warp]
        np.maximum(known, barriers[which[first]].completed, out=known)
    threads.write(done, np.ones(len(threads), bool))
    return None


@instruction("setmaxnreg", collective=True)
def set_register_count(threads, op):
    """Warps take registers from a pool that the others of their block must first fill."""
    wave, warps, count = threads.wave, threads.warps[::WARP], op.operands[0]
    gain = count - wave.register_counts[warps]
    if (gain < 0).any() if "inc" in op.modifiers else (gain > 0).any():
        raise Fault(f"setmaxnreg goes the wrong way, to {count}")
    counts = wave.register_counts.copy()
    counts[warps] = count
    fits = counts.reshape(len(wave.block_indices), -1).mean(1) <= wave.kernel.register_limit
    if not fits.all():
        return fits[threads.blocks]
    wave.register_counts = counts
    return None


@instruction("griddepcontrol.wait")
def wait_for_previous_kernel(threads, op):
    threads.wave.clocks.mark_previous_kernel_done(threads.select(threads.warps))


@instruction("griddepcontrol.launch_dependents")
def let_next_kernel_start(threads, op):
    wave = threads.wave
    if not wave.clocks.previous_kernel_done(threads.select(threads.warps)):
        wave.launch.releases_early = True
