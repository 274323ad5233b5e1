"""Executes the few PTX instructions that the kernels inline, as the PTX manual defines them."""

import re
from functools import reduce
from operator import or_

import ml_dtypes
import numpy as np

U32 = np.uint32


def _lop3(a, b, c, table):
    terms = [
        (a if i & 4 else ~a) & (b if i & 2 else ~b) & (c if i & 1 else ~c)
        for i in range(8)
        if table.flat[0] >> i & 1
    ]
    return reduce(or_, terms)


def _prmt(a, b, selector):
    source, out = a.astype(np.uint64) | b.astype(np.uint64) << np.uint64(32), 0
    for i in range(4):
        choice = int(selector.flat[0]) >> 4 * i & 15
        byte = (source >> np.uint64(8 * (choice & 7))).astype(U32) & 255
        out = out | ((byte >> 7) * 255 if choice & 8 else byte) << 8 * i
    return out


def _fma(dtype):
    def fma(*words):
        a, b, c = (np.ascontiguousarray(w).view(dtype).astype(np.float64) for w in words)
        return (a * b + c).astype(dtype).view(U32)

    return fma


INSTRUCTIONS = {
    "mov.b32": lambda a: a,
    "shl.b32": np.left_shift,
    "shr.b32": np.right_shift,
    "and.b32": np.bitwise_and,
    "xor.b32": np.bitwise_xor,
    "add.u32": np.add,
    "sub.u32": np.subtract,
    "lop3.b32": _lop3,
    "prmt.b32": _prmt,
    "fma.rn.f16x2": _fma(np.float16),
    "fma.rn.bf16x2": _fma(ml_dtypes.bfloat16),
    "mul.rn.f32": lambda a, b: (a.view(np.float32) * b.view(np.float32)).view(U32),
}


def execute(text, arrays, dtype, pack):
    """Inline assembly on `pack` neighbouring elements at a time, packed into 32-bit registers."""
    if text.startswith("griddepcontrol"):
        return np.zeros(1, dtype)
    count = arrays[0].size // pack
    outputs = pack * np.dtype(dtype).itemsize // 4
    words = [np.ascontiguousarray(a).reshape(count, pack).view(U32) for a in arrays]
    inputs = [np.ascontiguousarray(column) for word in words for column in word.T]
    registers = {f"${outputs + i}": value for i, value in enumerate(inputs)}

    def read(operand):
        if operand in registers:
            return registers[operand]
        return np.full(count, reduce(or_, (int(part, 0) for part in operand.split("|"))), U32)

    for statement in text.strip("{}").split(";"):
        if statement.strip() and ".reg" not in statement:
            name, rest = statement.split(maxsplit=1)
            target, *operands = re.split(r"\s*,\s*", rest.strip())
            registers[target] = INSTRUCTIONS[name](*map(read, operands))
    result = np.stack([registers[f"${i}"] for i in range(outputs)], axis=1)
    return result.view(dtype).reshape(arrays[0].shape)
