"""Sixteen-lane vector arithmetic in LLVM IR, which LLVM lowers to AVX-512, AVX2 or NEON."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from llvmlite import ir
from numba.core import cgutils

LANES = 16
I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F16, F32 = ir.HalfType(), ir.FloatType()
Value: TypeAlias = ir.Value


class _BFloat(ir.HalfType):
    def __str__(self) -> str:
        return "bfloat"


BF16 = object.__new__(_BFloat)  # llvmlite has no such type, and caches one instance of its own


def lanes(kind: ir.Type, count: int = LANES) -> ir.VectorType:
    return ir.VectorType(kind, count)


class Vectors:
    """An IR builder that takes addresses as integers and constants as Python numbers."""

    def __init__(self, builder: ir.IRBuilder) -> None:
        self.b = builder

    def __getattr__(self, name: str) -> Callable[..., Value]:
        """Any binary instruction; a Python number takes the other operand's type."""
        operation = getattr(self.b, name)
        return lambda a, b: operation(a, b if isinstance(b, ir.Value) else a.type(b))

    def address(self, base: Value, *terms: tuple[Value | int, Value | int]) -> Value:
        """`base` plus a sum of products."""
        for count, size in terms:
            base = self.add(base, self.mul(I64(count) if isinstance(count, int) else count, size))
        return base

    def load(self, kind: ir.Type, address: Value) -> Value:
        return self.b.load(self.b.inttoptr(address, kind.as_pointer()), align=1, typ=kind)

    def store(self, value: Value, address: Value) -> None:
        self.b.store(value, self.b.inttoptr(address, value.type.as_pointer()), align=1)

    def broadcast(self, address: Value) -> Value:
        """The float32 at an address, in every lane."""
        one = self.b.insert_element(lanes(F32)(None), self.load(F32, address), I32(0))
        return self.shuffle(one, one, [0] * LANES)

    def shuffle(self, a: Value, b: Value, order: Sequence[int]) -> Value:
        return self.b.shuffle_vector(a, b, lanes(I32, len(order))(list(order)))

    def call(self, name: str, result: ir.Type, *arguments: Value) -> Value:
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        return self.b.call(
            cgutils.get_or_insert_function(self.b.module, signature, name), arguments
        )

    def fma(self, a: Value, b: Value, c: Value) -> Value:
        return self.call("llvm.fmuladd.v16f32", a.type, a, b, c)

    def dot_pairs(self, a: Value, b: Value, c: Value) -> Value:
        """`c` plus, in each lane, the products of two neighbouring bfloat16 values."""
        a, b = (self.b.bitcast(each, lanes(BF16, 32)) for each in (a, b))
        return self.call("llvm.x86.avx512bf16.dpbf16ps.512", c.type, c, a, b)

    def prefetch(self, address: Value, near: bool = False) -> None:
        """Into the second-level cache, or if it is `near`, the first."""
        pointer = self.b.inttoptr(address, I8.as_pointer())
        self.call("llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(3 if near else 2), I32(1))

    def to_float(self, integers: Value) -> Value:
        return self.b.sitofp(integers, lanes(F32))

    def from_half(self, bits: Value) -> Value:
        return self.b.fpext(self.b.bitcast(bits, lanes(F16)), lanes(F32))

    def to_bfloat16(self, finite: Value) -> Value:
        bits = self.b.bitcast(finite, lanes(I32, finite.type.count))
        rounded = self.add(self.add(bits, 0x7FFF), self.and_(self.lshr(bits, 16), 1))
        return self.b.trunc(self.lshr(rounded, 16), lanes(I16, finite.type.count))

    def totals(self, vectors: Sequence[Value]) -> Value:
        """One lane per vector, holding the sum of its lanes. The count is a power of two."""
        vectors, per_sum = list(vectors), LANES
        while per_sum > 1:
            per_sum //= 2
            paired = len(vectors) > 1
            count = vectors[0].type.count * (2 if paired else 1)
            low = [i for i in range(count) if not i & per_sum]
            high = [i + per_sum for i in low]
            pairs = zip(vectors[::2], vectors[1::2] if paired else vectors, strict=True)
            vectors = [self.fadd(self.shuffle(*p, low), self.shuffle(*p, high)) for p in pairs]
        return vectors[0]
