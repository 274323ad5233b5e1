"""Vector arithmetic in LLVM IR, which LLVM lowers to AVX-512, AVX2 or NEON."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import TypeAlias

from llvmlite import ir
from numba.core import cgutils

LANES = 16
PAGE, PAGE_LEAD = 4096, 8
I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F16, F32 = ir.HalfType(), ir.FloatType()
FLOAT_BITS = {"float32": I32, "bfloat16": I16, "float16": I16}
Value: TypeAlias = ir.Value


class _BFloat(ir.HalfType):
    def __str__(self) -> str:
        return "bfloat"


BF16 = object.__new__(_BFloat)  # llvmlite has no such type, and caches one instance of its own


def lanes(kind: ir.Type, count: int = LANES) -> ir.VectorType:
    return ir.VectorType(kind, count)


class Vectors:
    """An IR builder that takes addresses as integers and constants as Python numbers."""

    def __init__(self, builder: ir.IRBuilder, count: int = LANES) -> None:
        self.b = builder
        self.count = count
        self.floats = lanes(F32, count)
        self.integers = lanes(I32, count)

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

    def stack(self, size: int) -> Value:
        """The address of `size` bytes of the function's own, on a cache line."""
        return self.b.ptrtoint(cgutils.alloca_once(self.b, lanes(F32), -(-size // 64)), I64)

    def constant(self, value: Value) -> Value:
        """The address of a constant."""
        return self.b.ptrtoint(cgutils.global_constant(self.b, "constant", value), I64)

    def variable(self, value: Value) -> Value:
        """A pointer to a value that a loop may change, which LLVM keeps in a register."""
        return cgutils.alloca_once_value(self.b, value)

    @contextmanager
    def loop(self, count: Value | int) -> Iterator[Value]:
        with cgutils.for_range(self.b, I64(count) if isinstance(count, int) else count) as loop:
            yield loop.index

    def when(self, a: Value, comparison: str, b: int) -> AbstractContextManager:
        return self.b.if_then(self.b.icmp_signed(comparison, a, a.type(b)))

    def minimum(self, a: Value, b: Value | int) -> Value:
        b = a.type(b) if isinstance(b, int) else b
        return self.b.select(self.b.icmp_signed("<", a, b), a, b)

    def copy(self, target: Value, source: Value, size: Value) -> None:
        pointers = (self.b.inttoptr(each, I8.as_pointer()) for each in (target, source))
        cgutils.raw_memcpy(self.b, *pointers, size, 1)

    def splat(self, scalar: Value) -> Value:
        one = self.b.insert_element(lanes(scalar.type, self.count)(None), scalar, I32(0))
        return self.shuffle(one, one, [0] * self.count)

    def broadcast(self, address: Value, kind: ir.Type = F32) -> Value:
        """The value at an address, in every lane."""
        return self.splat(self.load(kind, address))

    def shuffle(self, a: Value, b: Value, order: Sequence[int]) -> Value:
        return self.b.shuffle_vector(a, b, lanes(I32, len(order))(list(order)))

    def call(self, name: str, result: ir.Type, *arguments: Value) -> Value:
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        return self.b.call(
            cgutils.get_or_insert_function(self.b.module, signature, name), arguments
        )

    def fma(self, a: Value, b: Value, c: Value) -> Value:
        return self.call(f"llvm.fmuladd.v{self.count}f32", a.type, a, b, c)

    def dot_pairs(self, a: Value, b: Value, c: Value) -> Value:
        """`c` plus, in each lane, the products of two neighbouring bfloat16 values."""
        a, b = (self.b.bitcast(each, lanes(BF16, 32)) for each in (a, b))
        return self.call("llvm.x86.avx512bf16.dpbf16ps.512", c.type, c, a, b)

    def prefetch(self, address: Value, near: bool = False) -> None:
        """Into the second-level cache, or if it is `near`, the first."""
        pointer = self.b.inttoptr(address, I8.as_pointer())
        self.call("llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(3 if near else 2), I32(1))

    def prefetch_pages(self, address: Value, size: Value | int) -> None:
        """Touch each page of as many bytes further on, so that no read waits for a page walk."""
        size = I64(size) if isinstance(size, int) else size
        with self.loop(self.udiv(self.add(size, PAGE - 1), PAGE)) as page:
            self.prefetch(self.address(address, (page, PAGE), (PAGE_LEAD, PAGE)))

    def barrier(self) -> None:
        """LLVM moves no load or prefetch across this. It is no instruction."""
        self.b.asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], side_effect=True)

    def pinned(self, value: Value) -> Value:
        """The same vector, on x86. LLVM regroups no sum across it, which would spill registers."""
        signature = ir.FunctionType(value.type, [value.type])
        return self.b.asm(signature, "", "=v,0", [value], side_effect=True)

    def to_float(self, integers: Value) -> Value:
        return self.b.sitofp(integers, self.floats)

    def from_half(self, bits: Value) -> Value:
        return self.b.fpext(self.b.bitcast(bits, lanes(F16, self.count)), self.floats)

    def to_bfloat16(self, finite: Value) -> Value:
        bits = self.b.bitcast(finite, lanes(I32, finite.type.count))
        rounded = self.add(self.add(bits, 0x7FFF), self.and_(self.lshr(bits, 16), 1))
        return self.b.trunc(self.lshr(rounded, 16), lanes(I16, finite.type.count))

    def to_pairs(self, values: Value) -> Value:
        """32 float32 values as bfloat16, by the processor's own instruction."""
        low, high = (self.shuffle(values, values, range(at, at + LANES)) for at in (0, LANES))
        return self.call("llvm.x86.avx512bf16.cvtne2ps2bf16.512", lanes(BF16, 32), high, low)

    def widen(self, bits: Value, dtype: str) -> Value:
        """float32 values from the bits of a float type."""
        if dtype == "float16":
            return self.from_half(bits)
        if dtype == "bfloat16":
            bits = self.shl(self.b.zext(bits, self.integers), 16)
        return self.b.bitcast(bits, self.floats)

    def narrow(self, values: Value, dtype: str) -> Value:
        """float32 values as a float type, rounded to nearest even."""
        if dtype == "float16":
            return self.b.fptrunc(values, lanes(F16, self.count))
        if dtype == "bfloat16":
            is_nan = self.b.fcmp_unordered("uno", values, values)
            return self.to_bfloat16(self.b.select(is_nan, values.type(math.nan), values))
        return values

    def transpose(self, rows: Sequence[Value]) -> list[Value]:
        """The columns of a square of 32-bit lanes, by shuffles that are one instruction each."""
        count, rows = self.count, list(rows)
        distance = count // 2
        while distance:
            if distance >= 4:  # exchange blocks of whole 128-bit parts
                low = [i + count - distance if i & distance else i for i in range(count)]
                high = [i + distance for i in low]
            else:  # interleave within them
                low = [i // 4 * 4 + i % 4 // 2 + i % 2 * count for i in range(count)]
                high = [i + 2 for i in low]
            for i in range(count):
                if not i & distance:
                    pair = rows[i], rows[i + distance]
                    rows[i] = self.shuffle(*pair, low)
                    rows[i + distance] = self.shuffle(*pair, high)
            distance //= 2
        return rows

    def unzip(self, vectors: Sequence[Value]) -> list[Value]:
        """The columns of `count` short rows of 32-bit lanes, which fill the vectors in order."""
        if len(vectors) == 1:
            return list(vectors)
        pairs = list(zip(vectors[::2], vectors[1::2], strict=True))
        even, odd = (
            self.unzip([self.shuffle(*pair, range(first, 2 * self.count, 2)) for pair in pairs])
            for first in (0, 1)
        )
        return [column for pair in zip(even, odd, strict=True) for column in pair]

    def totals(
        self, vectors: Sequence[Value], add: Callable[[Value, Value], Value] | None = None
    ) -> Value:
        """One lane per vector, holding the sum of its lanes. The count is a power of two."""
        vectors, per_sum = list(vectors), vectors[0].type.count
        add = add or self.fadd
        while per_sum > 1:
            per_sum //= 2
            paired = len(vectors) > 1
            count = vectors[0].type.count * (2 if paired else 1)
            low = [i for i in range(count) if not i & per_sum]
            high = [i + per_sum for i in low]
            pairs = zip(vectors[::2], vectors[1::2] if paired else vectors, strict=True)
            vectors = [add(self.shuffle(*p, low), self.shuffle(*p, high)) for p in pairs]
        return vectors[0]
