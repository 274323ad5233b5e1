"""Instructions that move and combine each thread's own bits."""

import operator

import numpy as np

from .parser import TYPES
from .table import instruction

_LOGIC = {"and": operator.and_, "or": operator.or_, "xor": operator.xor, "not": operator.invert}


def _words(threads, operands):
    return [threads.read(operand, "b32") for operand in operands]


def _double_word(low, high):
    return low.astype(np.uint64) | high.astype(np.uint64) << 32


@instruction("mov", "cvta")
def move(threads, op):
    (target, source), kind = op.operands, op.types[0]
    width = 8 * TYPES[kind].itemsize
    if isinstance(source, list):
        parts = [threads.read(part, f"b{width // len(source)}") for part in source]
        threads.write(target, np.stack(parts, 1))
    elif isinstance(target, list):
        for index, part in enumerate(target):
            threads.write(part, threads.read(source, f"b{width}") >> width // len(target) * index)
    else:
        threads.write(target, threads.read(source, kind))


@instruction(*_LOGIC, modifiers="")
def logic(threads, op):
    sources = (threads.read(operand, op.types[0]) for operand in op.operands[1:])
    threads.write(op.operands[0], _LOGIC[op.opcode](*sources))


@instruction("lop3", modifiers="")
def truth_table(threads, op):
    a, b, c = ((~word, word) for word in _words(threads, op.operands[1:4]))
    table, result = threads.uniform(op.operands[4]), np.zeros(len(threads), np.uint32)
    for row in range(8):
        if table >> row & 1:
            result |= a[row >> 2] & b[row >> 1 & 1] & c[row & 1]
    threads.write(op.operands[0], result)


@instruction("shl", "shr", modifiers="")
def shift(threads, op):
    values = threads.read(op.operands[1], op.types[0])
    count = op.operands[2]
    if not isinstance(count, int):
        count = np.minimum(threads.read(count, "u32"), 64).astype(values.dtype)
    threads.write(op.operands[0], values << count if op.opcode == "shl" else values >> count)


@instruction("shf", modifiers="l r wrap clamp")
def funnel_shift(threads, op):
    low, high, count = _words(threads, op.operands[1:])
    count = count & 31 if "wrap" in op.modifiers else np.minimum(count, 32)
    both = _double_word(low, high)
    threads.write(op.operands[0], both << count >> 32 if "l" in op.modifiers else both >> count)


@instruction("prmt", modifiers="")
def permute_bytes(threads, op):
    low, high, selectors = _words(threads, op.operands[1:])
    both, result = _double_word(low, high), np.empty((len(threads), 4), np.uint8)
    for index in range(4):
        selector = selectors >> 4 * index
        byte = (both >> 8 * (selector & 7)).astype(np.int8)
        result[:, index] = np.where(selector & 8, byte >> 7, byte)  # 8 asks for the byte's sign
    threads.write(op.operands[0], result)


@instruction("bfe", modifiers="")
def extract_field(threads, op):
    values = threads.read(op.operands[1], op.types[0])
    start, length = ((word & 255).astype(values.dtype) for word in _words(threads, op.operands[2:]))
    width = 8 * values.itemsize
    spare = width - np.minimum(length, width)
    threads.write(op.operands[0], values >> start << spare >> spare)


@instruction("bfi", modifiers="")
def insert_field(threads, op):
    field, values = (threads.read(operand, op.types[0]) for operand in op.operands[1:3])
    start, length = (word & 255 for word in _words(threads, op.operands[3:]))
    mask = ((np.ones_like(values) << length) - 1) << start
    threads.write(op.operands[0], values & ~mask | field << start & mask)


@instruction("popc", modifiers="")
def count_ones(threads, op):
    value = threads.read(op.operands[1], op.types[0])
    octets = np.ascontiguousarray(value[..., None]).view(np.uint8)  # numpy 1 has no bit count
    threads.write(op.operands[0], np.unpackbits(octets, axis=-1).sum(-1, np.uint32))


@instruction("clz", modifiers="")
def count_leading_zeros(threads, op):
    values = threads.read(op.operands[1], op.types[0])
    _, length = np.frexp(values.astype(np.longdouble))
    threads.write(op.operands[0], 8 * values.itemsize - length)
