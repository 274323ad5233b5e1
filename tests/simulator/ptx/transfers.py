"""Loads, stores and atomics."""

import numpy as np

from .parser import TYPES, UNSIGNED
from .table import instruction
from .threads import WARP

_ATOMICS = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "exch": lambda old, new: new,
    "cas": lambda old, expected, new: np.where(old == expected, new, old),
}


def as_list(operand):
    return operand if isinstance(operand, list) else [operand]


def _target(threads, op, operand):
    """The memory that an instruction names, and its active threads' warps and addresses."""
    space = op.among(("shared", "local", "const"), "global")
    if space not in threads.wave.memories:
        raise NotImplementedError(f"{space} memory")
    addresses = threads.address(operand, space)
    return threads.wave.memories[space], threads.select(threads.warps), addresses


def _gather(threads, operand, kind):
    """The active threads' values of one register or several, as a row each."""
    columns = [threads.select(threads.read(part, kind)) for part in as_list(operand)]
    return np.stack(columns, 1).reshape(len(columns[0]), -1)


def _scatter(threads, operand, kind, data):
    dtype = TYPES[kind] if kind[0] == "s" else UNSIGNED[TYPES[kind].itemsize]
    columns = np.ascontiguousarray(data.view(dtype).T)
    for register, values in zip(as_list(operand), columns, strict=True):
        threads.write_selected(register, values)


@instruction("ld.param")
def load_parameter(threads, op):
    target, source = op.operands
    size = TYPES[op.types[0]].itemsize * len(as_list(target))
    addresses = threads.address(source, "param")
    _scatter(threads, target, op.types[0], threads.wave.launch.parameters(addresses, size))


@instruction("ld")
def load(threads, op):
    target, source = op.operands[:2]
    memory, warps, addresses = _target(threads, op, source)
    size = TYPES[op.types[0]].itemsize * len(as_list(target))
    _scatter(threads, target, op.types[0], memory.load(warps, addresses, size))


@instruction("st")
def store(threads, op):
    memory, warps, addresses = _target(threads, op, op.operands[0])
    memory.store(warps, addresses, _gather(threads, op.operands[1], op.types[0]).view(np.uint8))


@instruction("atom", "red")
def atomic(threads, op):
    target, place, *sources = op.operands if op.opcode == "atom" else [None, *op.operands]
    memory, warps, addresses = _target(threads, op, place)
    if "shared" not in op.modifiers and "relaxed" not in op.modifiers:
        threads.wave.clocks.release_and_acquire(warps)
    function = _ATOMICS[op.among(_ATOMICS)]
    sources = [_gather(threads, source, op.types[0]) for source in sources]
    old, size = np.empty_like(sources[0]), sources[0][0].nbytes
    left = np.arange(len(addresses))
    while len(left):  # each round serves one thread per address
        _, first = np.unique(addresses[left], return_index=True)
        turn, left = left[first], np.delete(left, first)
        old[turn] = memory.load(warps[turn], addresses[turn], size, atomic=True).view(old.dtype)
        new = function(old[turn], *(source[turn] for source in sources))
        memory.store(warps[turn], addresses[turn], new.view(np.uint8), atomic=True)
    if target:
        _scatter(threads, target, op.types[0], old)


def _matrix_rows(threads, operand, count):
    """The warps and addresses of the rows of `count` matrices: eight lanes name each one's."""
    if threads.active is not None:
        raise NotImplementedError("a guard that only some warps pass")
    named = threads.lanes < 8 * count
    return threads.warps[named], threads.address(operand, "shared")[named]


@instruction("ldmatrix", modifiers="sync aligned m8n8 x1 x2 x4 trans shared", collective=True)
def load_matrices(threads, op):
    registers = as_list(op.operands[0])
    rows = _matrix_rows(threads, op.operands[1], len(registers))
    data = threads.wave.shared.load(*rows, 16)
    matrices = data.view(np.uint16).reshape(-1, len(registers), 8, 8)
    if "trans" in op.modifiers:
        matrices = matrices.swapaxes(2, 3)
    for index, register in enumerate(registers):
        threads.write(register, matrices[:, index].reshape(-1, 2))


@instruction("stmatrix", modifiers="sync aligned m8n8 x1 x2 x4 trans shared", collective=True)
def store_matrices(threads, op):
    registers = as_list(op.operands[1])
    shape = len(threads) // WARP, 8, 8
    matrices = np.stack([threads.read(part, "b16x2").reshape(shape) for part in registers], 1)
    if "trans" in op.modifiers:
        matrices = matrices.swapaxes(2, 3)
    data = np.ascontiguousarray(matrices).reshape(-1, 8).view(np.uint8)
    threads.wave.shared.store(*_matrix_rows(threads, op.operands[0], len(registers)), data)


@instruction("movmatrix", collective=True)
def transpose_matrix(threads, op):
    matrices = threads.read(op.operands[1], "b16x2").reshape(-1, 8, 8)
    threads.write(op.operands[0], matrices.swapaxes(1, 2).reshape(-1, 2))


@instruction("fence", "membar", "prefetch", "createpolicy", "cp.async.bulk.prefetch", "nanosleep")
def no_effect(threads, op):
    """Every access here is seen at once by all, and there are no caches."""


@instruction("prefetch.global.L2")
def prefetch(threads, op):
    """A hint, but one that misses its buffer is a mistake."""
    warps = threads.select(threads.warps)
    threads.wave.memories["global"].load(warps, threads.address(op.operands[0], "global"), 1)
