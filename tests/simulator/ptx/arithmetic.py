"""Instructions on each thread's own numbers. Approximate ones are exact here."""

import operator
from functools import reduce

import ml_dtypes
import numpy as np

from .parser import TYPES, UNSIGNED
from .table import instruction

_FUNCTIONS = {
    "add": operator.add,
    "sub": operator.sub,
    "neg": operator.neg,
    "abs": np.abs,
    "copysign": lambda sign, size: np.copysign(size, sign),
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "ex2": np.exp2,
    "lg2": np.log2,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
}
_COMPARISONS = {
    "eq": operator.eq,
    "ne": operator.ne,
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
    "lo": operator.lt,
    "ls": operator.le,
    "hi": operator.gt,
    "hs": operator.ge,
}
_TO_INTEGER = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}


def is_float(kind):
    return kind[0] not in "bsup" or kind.startswith("bf")


def numbers(threads, operand, kind):
    """An operand's values, with narrow floats as float32."""
    values = threads.read(operand, kind)
    return values.astype(np.float32) if values.itemsize < 4 and is_float(kind) else values


def _sources(threads, op):
    """With two types, as in `fma.f32.bf16`, the last source has the first."""
    *leading, last = op.operands[1:]
    values = [numbers(threads, operand, op.types[-1]) for operand in leading]
    return [*values, numbers(threads, last, op.types[0])]


def _finish(threads, op, result):
    threads.write(op.operands[0], result.astype(TYPES[op.types[0]].base, copy=False))


@instruction(*_FUNCTIONS, modifiers="rn ftz approx")
def elementwise(threads, op):
    _finish(threads, op, _FUNCTIONS[op.opcode](*_sources(threads, op)))


@instruction("min", "max", modifiers="NaN ftz")
def extreme(threads, op):
    if "NaN" in op.modifiers:
        function = np.minimum if op.opcode == "min" else np.maximum
    else:
        function = np.fmin if op.opcode == "min" else np.fmax
    _finish(threads, op, reduce(function, _sources(threads, op)))


@instruction("mul", "mad", modifiers="lo rn ftz")
def multiply(threads, op):
    a, b, *addend = _sources(threads, op)
    _finish(threads, op, sum(addend, a * b))


@instruction("mul.wide", "mad.wide", modifiers="")
def multiply_wide(threads, op):
    kind = op.types[0]
    wide = f"{kind[0]}{2 * int(kind[1:])}"
    a, b = (threads.read(operand, kind).astype(TYPES[wide]) for operand in op.operands[1:3])
    addend = [threads.read(operand, wide) for operand in op.operands[3:]]
    threads.write(op.operands[0], sum(addend, a * b))


@instruction("mul.hi", "mad.hi", modifiers="")
def multiply_high(threads, op):
    a, b, *addend = _sources(threads, op)
    wide = object if a.itemsize == 8 else f"{a.dtype.kind}8"
    high = (a.astype(wide) * b.astype(wide) >> 8 * a.itemsize).astype(a.dtype)
    _finish(threads, op, sum(addend, high))


@instruction("fma", modifiers="rn ftz")
def fused_multiply_add(threads, op):
    a, b, c = _sources(threads, op)
    _finish(threads, op, a.astype(np.float64) * b + c)


@instruction("fma.rm", modifiers="ftz")
def fused_multiply_add_down(threads, op):
    a, b, c = _sources(threads, op)
    _finish(threads, op, _directed(a.astype(np.float64) * b + c, a.dtype, "rm"))


@instruction("div", "rem", modifiers="rn full approx ftz")
def divide(threads, op):
    a, b = _sources(threads, op)
    if is_float(op.types[0]):
        _finish(threads, op, a / b)
    else:
        remainder = np.fmod(a, b)  # takes the sign of a, as in C
        _finish(threads, op, remainder if op.opcode == "rem" else (a - remainder) // b)


@instruction("setp")
def compare(threads, op):
    a, b = (numbers(threads, operand, op.types[0]) for operand in op.operands[1:3])
    relation, *rest = op.modifiers
    if len(op.operands) > 3 or set(rest) - {"ftz"}:
        raise NotImplementedError("a comparison combined with a predicate")
    if not is_float(op.types[0]):
        result = _COMPARISONS[relation](a, b)
    else:
        unordered = np.isnan(a) | np.isnan(b)
        if relation in ("nan", "num"):
            result = unordered == (relation == "nan")
        else:
            ordered = _COMPARISONS[relation[:2]](a, b)
            result = np.where(unordered, relation.endswith("u"), ordered)
    if result.ndim == 2:
        for register, column in zip(op.operands[0], result.T, strict=True):
            threads.write(register, column)
    else:
        threads.write(op.operands[0], result)


@instruction("selp", modifiers="")
def select(threads, op):
    result, a, b, condition = op.operands
    choices = (threads.read(operand, op.types[0]) for operand in (a, b))
    threads.write(result, np.where(threads.read(condition, "pred"), *choices))


@instruction("cvt", modifiers="rn rz rm rp rni rzi rmi rpi sat satfinite ftz")
def convert(threads, op):
    target, source = op.types
    dtype = TYPES[target].base
    values = [numbers(threads, operand, source) for operand in op.operands[1:]]
    values = np.stack(values[::-1], 1) if len(values) == 2 else values[0]
    if rounding := op.among(_TO_INTEGER):
        values = _TO_INTEGER[rounding](values)
    if not is_float(target):
        if is_float(source) or "sat" in op.modifiers:
            limits = np.iinfo(dtype)
            values = np.nan_to_num(values.astype(np.longdouble)).clip(limits.min, limits.max)
    elif "sat" in op.modifiers:
        values = np.nan_to_num(values).clip(0, 1)
    elif "satfinite" in op.modifiers:
        largest = float(ml_dtypes.finfo(dtype).max)
        values = values.clip(-largest, largest)
    if direction := op.among(("rz", "rm", "rp")):
        values = _directed(values, dtype, direction)
    threads.write(op.operands[0], values.astype(dtype))


@instruction("cvt.rna", modifiers="")
def convert_to_tf32(threads, op):
    threads.write(op.operands[0], (threads.read(op.operands[1], "b32") + 0x1000) & 0xFFFFE000)


def _directed(exact, dtype, direction):
    """Round toward zero (`rz`), down (`rm`) or up (`rp`)."""
    nearest = exact.astype(dtype)
    size, rounded_size = np.abs(exact.astype(np.float64)), np.abs(nearest.astype(np.float64))
    outward = {"rz": np.False_, "rm": exact < 0, "rp": exact > 0}[direction]
    bits = nearest.view(UNSIGNED[nearest.itemsize])
    bits = bits + (outward & (rounded_size < size)) - (~outward & (rounded_size > size))
    return bits.view(dtype)
