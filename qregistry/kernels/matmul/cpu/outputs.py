"""The vector code that adds a tile's bias and stores its results in the output's type."""

from collections.abc import Callable
from typing import NamedTuple

from qregistry.kernels.cpu.memory import FLOAT32, TYPES
from qregistry.kernels.cpu.vectors import FLOAT_BITS, I64, Value, Vectors
from qregistry.layout import TILE


class Destination(NamedTuple):
    """Where one tile's results go."""

    order: Value  # int64 [rows]: each row's place in `y`
    bias: Value  # float32 [64]
    y: Value
    y_stride: Value  # in bytes
    y_type: Value
    outputs: Value  # the tile's rows that are not padding


class SumsArguments(NamedTuple):
    sums: Value  # float32 [rows, 64]
    rows: Value
    factors: Value  # float32 [64]
    destination: Destination


def prefetch_rows(v: Vectors, to: Destination, rows: tuple[Value, Value], column: Value) -> None:
    """Fetch the lines that `store_rows` will write, as later stores would queue behind it."""
    first, count = rows
    size = v.b.select(v.b.icmp_signed("==", to.y_type, I64(FLOAT32)), I64(4), I64(2))
    with v.loop(count) as m:
        place = v.load(I64, v.address(to.order, (v.add(first, m), 8)))
        v.prefetch(v.address(to.y, (place, to.y_stride), (column, size)), near=True)


def store_rows(
    v: Vectors,
    to: Destination,
    rows: tuple[Value, Value],
    column: Value,
    width: int,
    result: Callable[[Value, int], Value],
) -> None:
    """Store `width` results from `column` on, for `rows`: a first one and a count.

    `result` takes a place among those rows and one in the width, and gives a vector.
    """
    first, count = rows
    outputs = v.minimum(v.sub(to.outputs, column), width)
    spare = v.stack(width * 4)
    for dtype, kind in FLOAT_BITS.items():
        size = kind.width // 8
        with v.when(to.y_type, "==", TYPES.index(dtype)), v.loop(count) as m:
            place = v.load(I64, v.address(to.order, (v.add(first, m), 8)))
            y = v.address(to.y, (place, to.y_stride), (column, size))
            target = v.b.select(v.b.icmp_signed("==", outputs, I64(width)), y, spare)
            for at in range(0, width, v.count):
                bias = v.load(v.floats, v.address(to.bias, (column, 4), (at, 4)))
                v.store(v.narrow(v.fadd(result(m, at), bias), dtype), v.add(target, at * size))
            with v.when(outputs, "<", width):
                v.copy(y, spare, v.mul(outputs, size))


def store_sums(v: Vectors, _: None, a: SumsArguments) -> None:
    """For float sums, which take the second scales."""

    def result(m: Value, at: int) -> Value:
        total = v.load(v.floats, v.address(a.sums, (m, TILE * 4), (at, 4)))
        return v.fmul(total, v.load(v.floats, v.add(a.factors, at * 4)))

    store_rows(v, a.destination, (I64(0), a.rows), I64(0), TILE, result)
