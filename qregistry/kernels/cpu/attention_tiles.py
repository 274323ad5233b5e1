"""Attention's inner loops as vector code, in float32. Strides count elements."""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from llvmlite import ir

from . import host
from .generated import generate
from .vectors import FLOAT_BITS, I32, I64, LANES, Value, Vectors, lanes

TILE = 64  # tokens decoded at a time
QUERIES = 4  # that share each load of keys or values
LOWEST = -3.4e38  # stands for the largest logit until there is one


class Tiles(NamedTuple):
    """The addresses of the functions below. The last two read a float cache as it is, or are 0."""

    transpose: int
    multiply: int
    softmax: int
    transpose_cached: int
    multiply_cached: int


@cache
def tiles(cached: str | None = None) -> Tiles:
    """`cached` is the type of a float cache."""
    count = LANES if "+avx512f" in host.features() else LANES // 2

    def reading(dtype: str) -> list[int]:
        functions = (transpose, Transposition), (multiply, Product)
        return [generate(*each, dtype, count).address for each in functions]

    addresses = [*reading("float32"), generate(softmax, Softmax, None, count).address]
    return Tiles(*addresses, *(reading(cached) if cached else [0, 0]))


def _load(v: Vectors, dtype: str, base: Value, index: Value) -> Value:
    """A vector of float32, from an array of any float type."""
    bits = FLOAT_BITS[dtype]
    return v.widen(v.load(lanes(bits, v.count), v.address(base, (index, bits.width // 8))), dtype)


def _fetching(
    v: Vectors, start: Value, size: Value, turns: Value, lines: int
) -> Callable[[], None]:
    """Emits, for each turn of a loop, the prefetching of its share of some memory."""
    pace, cursor = v.minimum(v.sdiv(size, turns), 64 * lines), v.variable(start)

    def fetch() -> None:
        address = v.b.load(cursor)
        for line in range(lines):
            v.prefetch(v.add(address, 64 * line))
        v.b.store(v.add(address, pace), cursor)

    return fetch


class Transposition(NamedTuple):
    source: Value  # [tokens, size], of any float type
    size: Value
    tokens: Value  # a multiple of 16
    target: Value  # [size, TILE], and the rows up to a multiple of 16
    ahead: Value  # memory to fetch meanwhile
    ahead_size: Value


def transpose(v: Vectors, dtype: str, a: Transposition) -> None:
    n = v.count
    down, across = v.sdiv(a.tokens, n), v.sdiv(v.add(a.size, n - 1), n)
    fetch = _fetching(v, a.ahead, a.ahead_size, v.mul(down, across), n // 4)
    with v.loop(down) as t, v.loop(across) as i:
        fetch()
        corner = v.mul(v.add(v.mul(t, a.size), i), n)
        rows = [_load(v, dtype, a.source, v.add(corner, v.mul(a.size, row))) for row in range(n)]
        target = v.address(a.target, (i, 4 * n * TILE), (t, 4 * n))
        for row, column in enumerate(v.transpose(rows)):
            v.store(column, v.add(target, 4 * TILE * row))


class Product(NamedTuple):
    """c [rows, columns] = a [rows, depth] @ b [depth, columns], plus c if it `adds`."""

    a: Value
    a_stride: Value
    b: Value  # of any float type
    b_stride: Value
    c: Value
    c_stride: Value
    rows: Value  # a multiple of QUERIES
    depth: Value
    columns: Value  # a multiple of 16
    adds: Value
    ahead: Value  # memory to fetch meanwhile
    ahead_size: Value


def multiply(v: Vectors, dtype: str, p: Product) -> None:
    most = 4 if v.count == LANES else 2  # vectors of a row, as the registers allow
    wide = v.sdiv(p.columns, most * v.count)
    narrow = v.sdiv(v.srem(p.columns, most * v.count), v.count)
    bands = v.sdiv(p.rows, QUERIES)
    turns = v.mul(v.mul(bands, v.add(wide, narrow)), p.depth)
    fetch = _fetching(v, p.ahead, p.ahead_size, turns, 2)
    adds = v.b.icmp_signed("!=", p.adds, I64(0))

    def block(band: Value, column: Value, vectors: int) -> None:
        rows = [v.add(v.mul(band, QUERIES), row) for row in range(QUERIES)]
        starts = [v.address(p.c, (v.mul(row, p.c_stride), 4), (column, 4)) for row in rows]
        places = [[v.add(start, 4 * v.count * j) for j in range(vectors)] for start in starts]
        sums = [
            [v.variable(v.b.select(adds, v.load(v.floats, at), v.floats(0))) for at in row]
            for row in places
        ]
        with v.loop(p.depth) as k:
            fetch()
            start = v.add(v.mul(k, p.b_stride), column)
            right = [_load(v, dtype, p.b, v.add(start, v.count * j)) for j in range(vectors)]
            for row, own in zip(rows, sums, strict=True):
                left = v.broadcast(v.address(p.a, (v.mul(row, p.a_stride), 4), (k, 4)))
                for vector, total in zip(right, own, strict=True):
                    v.b.store(v.fma(left, vector, v.b.load(total)), total)
        for own, row in zip(sums, places, strict=True):
            for total, at in zip(own, row, strict=True):
                v.store(v.b.load(total), at)

    with v.loop(bands) as band:
        with v.loop(wide) as i:
            block(band, v.mul(i, most * v.count), most)
        with v.loop(narrow) as i:
            block(band, v.mul(v.add(v.mul(wide, most), i), v.count), 1)


class Softmax(NamedTuple):
    """Turns the logits of some more tokens into weights, and rescales the sums so far."""

    logits: Value
    stride: Value
    rows: Value
    visible: Value  # int64 [rows, 2]: the start and the stop of a row's tokens
    first: Value  # of these tokens
    count: Value
    fields: Value  # rows: the keys' scales and offsets, the values', and a bias for the logits
    field_stride: Value
    sums: Value  # [rows, width + 16]: values; the weights' sum, the top logit, the query's sum
    width: Value


def softmax(v: Vectors, _: None, a: Softmax) -> None:
    b, n = v.b, v.count
    vectors = v.sdiv(v.add(a.count, n - 1), n)

    def field(number: int, i: Value) -> Value:
        return v.load(v.floats, v.address(a.fields, (a.field_stride, 4 * number), (i, 4 * n)))

    def across(vector: Value, combine: Callable[[Value, Value], Value]) -> Value:
        for distance in (n >> shift for shift in range(1, n.bit_length())):
            vector = combine(vector, v.shuffle(vector, vector, [i ^ distance for i in range(n)]))
        return vector

    def larger(x: Value, y: Value) -> Value:
        return b.select(b.fcmp_ordered(">", x, y), x, y)

    with v.loop(a.rows) as row:
        logits = v.address(a.logits, (v.mul(row, a.stride), 4))
        sums = v.address(a.sums, (v.mul(row, v.add(a.width, LANES)), 4))
        total_at, top_at, query_at = (v.address(sums, (v.add(a.width, i), 4)) for i in range(3))
        ends = (
            v.sub(v.load(I64, v.address(a.visible, (row, 16), (i, 8))), a.first) for i in (0, 1)
        )
        start, stop = (v.splat(b.trunc(v.minimum(end, a.count), I32)) for end in ends)
        query, earlier = v.broadcast(query_at), v.broadcast(top_at)
        highest = v.variable(earlier)
        with v.loop(vectors) as i:
            at = v.address(logits, (i, 4 * n))
            x = v.fma(v.load(v.floats, at), field(0, i), v.fma(query, field(1, i), field(4, i)))
            t = b.add(v.splat(b.trunc(v.mul(i, n), I32)), v.integers(list(range(n))))
            is_seen = b.and_(b.icmp_signed(">=", t, start), b.icmp_signed("<", t, stop))
            x = b.select(is_seen, x, v.floats(-math.inf))
            v.store(x, at)
            b.store(larger(x, b.load(highest)), highest)
        top = across(b.load(highest), larger)
        total, offset = v.variable(v.floats(0)), v.variable(v.floats(0))
        with v.loop(vectors) as i:
            at = v.address(logits, (i, 4 * n))
            weight = exp(v, b.fsub(v.load(v.floats, at), top))
            b.store(b.fadd(b.load(total), weight), total)
            b.store(v.fma(weight, field(3, i), b.load(offset)), offset)
            v.store(b.fmul(weight, field(2, i)), at)
        decay, shift = exp(v, b.fsub(earlier, top)), across(b.load(offset), b.fadd)
        with v.loop(v.sdiv(a.width, n)) as i:
            at = v.address(sums, (i, 4 * n))
            v.store(v.fma(v.load(v.floats, at), decay, shift), at)
        new_total = v.fma(v.broadcast(total_at), decay, across(b.load(total), b.fadd))
        v.store(b.extract_element(new_total, I32(0)), total_at)
        v.store(b.extract_element(top, I32(0)), top_at)


def exp(v: Vectors, x: Value) -> Value:
    """Of a vector or of one value, at most 0. The C library's would be called for each lane."""
    is_vector = isinstance(x.type, ir.VectorType)
    suffix, integers = (f"v{v.count}f32", v.integers) if is_vector else ("f32", I32)
    twos = v.fmul(x, math.log2(math.e))
    whole = v.call(f"llvm.rint.{suffix}", x.type, twos)
    fraction = v.b.fsub(twos, whole)
    series = x.type(math.log(2) ** 6 / math.factorial(6))
    for power in reversed(range(6)):
        term = x.type(math.log(2) ** power / math.factorial(power))
        series = v.call(f"llvm.fmuladd.{suffix}", x.type, series, fraction, term)
    exponent = v.b.bitcast(v.fadd(whole, 2.0**23 + 127), integers)  # in the low bits
    result = v.b.fmul(series, v.b.bitcast(v.shl(exponent, 23), x.type))
    return v.b.select(v.b.fcmp_ordered("<", x, x.type(-60.0)), x.type(0.0), result)
