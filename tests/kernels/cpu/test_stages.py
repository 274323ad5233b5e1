"""Programs of stages."""

from typing import NamedTuple

import numpy as np
import pytest

from qregistry.kernels.cpu.memory import view
from qregistry.kernels.cpu.stages import ByAddress, Program, Stage, unpack


class Vector(NamedTuple):
    address: int
    count: int


class Reversal(NamedTuple):
    source: Vector
    offset: float
    target: int


@ByAddress
def reverse(arguments, part, parts):
    a = unpack(Reversal, arguments)
    count = a.source.count
    source, target = view(a.source.address, count, np.float64), view(a.target, count, np.float64)
    for i in range(part, count, parts):
        target[i] = source[count - 1 - i] + a.offset


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_each_stage_sees_all_of_the_one_before(threads):
    arrays = np.arange(2000.0).reshape(2, -1)
    a, b = (each.ctypes.data for each in arrays)
    there = Stage(reverse, Reversal(Vector(a, 1000), 0.5, b), 7)
    back = Stage(reverse, Reversal(Vector(b, 1000), 0.25, a), 3)
    Program([there, back] * 200)(threads)
    assert arrays[0].tolist() == list(range(150, 1150))
