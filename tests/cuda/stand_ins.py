"""Gluon for the interpreter. Layouts do not change what a kernel computes, so they are dropped.

Warp groups are threads that run one at a time and take turns at barriers, so a deadlock is found.
A copy to shared memory lands only when someone waits for it, so a missing wait is found too.
"""

import ctypes
import re
import threading
from types import SimpleNamespace

import numpy as np
import triton.language as tl
from triton.runtime import interpreter as stock


def _tensor(array, dtype):
    return tl.tensor(stock.TensorHandle(array, dtype), tl.block_type(dtype, list(array.shape)))


def _plain(numbers):
    return [int(number.__index__()) for number in numbers]


class TensorMap:
    def __init__(self, kind, address, rows, columns, stride):
        name, height, width = re.match(r"tensordesc<(\w+)\[(\d+),(\d+)\]", kind).groups()
        self.dtype, self.layout = tl.str_to_ty(name, None), None
        self.block_shape = int(height), int(width)
        carrier = stock._get_np_dtype(self.dtype)
        assert address % 16 == 0 and stride * carrier.itemsize % 16 == 0
        self.span = address, rows * stride * carrier.itemsize
        memory = (ctypes.c_char * self.span[1]).from_address(address)
        self.matrix = np.frombuffer(memory, carrier).reshape(rows, stride)[:, :columns]


class Shared:
    def __init__(self, array, dtype):
        self.array, self.dtype, self.shape = array, dtype, array.shape

    def index(self, i):
        return Shared(self.array[i.__index__()], self.dtype)

    def slice(self, start, length, axis):
        assert axis == 1
        return Shared(self.array[:, start : start + length], self.dtype)

    def permute(self, order):
        return Shared(self.array.transpose(order), self.dtype)

    def load(self, layout=None):
        return _tensor(self.array.copy(), self.dtype)


class Barriers:
    """mbarrier and TMA, and the scheduler of the threads that wait on them."""

    def __init__(self):
        self.states, self.turn, self.waiting, self.errors = {}, threading.Condition(), [], []

    def _state(self, barrier):
        return self.states[barrier.array.ctypes.data]

    def init(self, barrier, count):
        state = SimpleNamespace(count=count, missing=count, phase=0, expected=0, copies=[])
        self.states[barrier.array.ctypes.data] = state

    def arrive(self, barrier):
        state = self._state(barrier)
        assert state.missing > 0
        state.missing -= 1
        self._settle(state)

    def expect(self, barrier, size):
        self._state(barrier).expected += size
        self.arrive(barrier)

    def load_tile(self, source, corner, barrier, target):
        (row, column), (height, width) = _plain(corner), source.block_shape
        assert target.shape == source.block_shape and min(row, column) >= 0
        tile = np.zeros_like(target.array)
        inside = source.matrix[row : row + height, column : column + width]
        tile[: len(inside), : inside.shape[1]] = inside
        target.array.view(np.uint8)[...] = 0xFF
        self._state(barrier).copies.append((target.array, tile))

    def _settle(self, state):
        if state.missing == 0 and state.expected == 0:
            state.missing, state.phase = state.count, state.phase ^ 1

    def wait(self, barrier, parity):
        state, parity = self._state(barrier), parity.__index__()

        def passed():
            while state.copies:
                target, tile = state.copies.pop()
                target[...] = tile
                state.expected -= tile.nbytes
                self._settle(state)
            return state.phase != parity or self.errors

        self.turn.notify_all()
        assert self.turn.wait_for(passed, timeout=60), "deadlock"
        assert not self.errors

    def warp_specialize(self, partitions, warps, registers):
        def work(function, arguments):
            with self.turn, np.errstate(all="ignore"):
                try:
                    function(*arguments)
                except Exception as error:
                    self.errors.append(error)
                self.turn.notify_all()

        threads = [threading.Thread(target=work, args=partition) for partition in partitions]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        if self.errors:
            raise self.errors[0]


class Language:
    """`gl`: Triton's own function of the same name, unless it takes a layout."""

    def __init__(self, barriers):
        self.warp_specialize = barriers.warp_specialize

    def __getattr__(self, name):
        return (lambda *a, **k: None) if name.endswith("Layout") else getattr(tl, name)

    def arange(self, start, stop, layout):
        return tl.arange(start, stop)

    def zeros(self, shape, dtype, layout):
        return tl.full(list(shape), 0, dtype)

    def convert_layout(self, value, layout, assert_trivial=False):
        return value

    def to_tensor(self, value):
        return stock.interpreter_semantic.to_tensor(value)

    def allocate_shared_memory(self, dtype, shape, layout):
        return Shared(np.zeros(shape, stock._get_np_dtype(dtype)), dtype)


def _mma(a, b, total, use_acc=True, is_async=False):
    a, b = (x.load() if isinstance(x, Shared) else x for x in (a, b))
    assert a.dtype == b.dtype
    start = total if use_acc else tl.full(total.shape, 0, total.dtype)
    result = stock.interpreter_builder.create_dot(a.handle, b.handle, start.handle)
    return tl.tensor(result, total.type)


def names():
    """What replaces the Gluon names in a kernel's module, for one launch."""
    barriers = Barriers()
    barriers.MBarrierLayout = lambda: None
    return {
        "gl": Language(barriers),
        "mbarrier": barriers,
        "load_tile": barriers.load_tile,
        "barrier": lambda: None,
        "mma_v2": _mma,
        "warpgroup_mma": _mma,
        "warpgroup_mma_wait": lambda outstanding, deps: deps[0],
    }
