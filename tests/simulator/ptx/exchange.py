"""Instructions by which the threads of a warp exchange registers."""

import numpy as np

from .table import instruction
from .threads import WARP

_REDUCTIONS = {
    "add": np.add,
    "min": np.fmin,
    "max": np.fmax,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


def _across_warp(function, values):
    return function.reduce(values.reshape(-1, WARP), 1, values.dtype).repeat(WARP)


@instruction("shfl.sync", collective=True)
def shuffle(threads, op):
    target, source, lane, limits, _ = op.operands
    if threads.uniform(limits) not in (0, WARP - 1):
        raise NotImplementedError("a shuffle within parts of a warp")
    own, other = threads.lanes, threads.read(lane, "s32") % WARP
    match op.modifiers[1]:
        case "bfly":
            other = own ^ other
        case "up":
            other = np.where(own >= other, own - other, own)
        case "down":
            other = np.where(own + other < WARP, own + other, own)
    threads.write(target, threads.read(source, "b32")[np.arange(len(threads)) - own + other])


@instruction("vote.sync", modifiers="ballot any all", collective=True)
def vote(threads, op):
    votes = threads.read(op.operands[1], "pred")
    if "ballot" in op.modifiers:
        result = _across_warp(np.bitwise_or, votes << threads.lanes)
    else:
        result = _across_warp(np.logical_or if "any" in op.modifiers else np.logical_and, votes)
    threads.write(op.operands[0], result)


@instruction("redux.sync", collective=True)
def reduce_in_warp(threads, op):
    if threads.uniform(op.operands[2]) % 2**WARP != 2**WARP - 1:
        raise NotImplementedError("a reduction within parts of a warp")
    values, name = threads.read(op.operands[1], op.types[0]), op.among(_REDUCTIONS)
    function = _REDUCTIONS[name]
    if "abs" in op.modifiers:
        values = np.abs(values)
    if "NaN" in op.modifiers:
        function = np.minimum if name == "min" else np.maximum
    threads.write(op.operands[0], _across_warp(function, values))


@instruction("elect.sync", collective=True)
def elect(threads, op):
    leader, is_leader = op.operands[0]
    threads.write(leader, np.zeros(len(threads), np.uint32))
    threads.write(is_leader, threads.lanes == 0)
