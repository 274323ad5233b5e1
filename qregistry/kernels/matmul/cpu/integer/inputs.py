"""The vector code that quantizes one input row, to the same codes as `fake_quantize`."""

from functools import partial, reduce
from typing import NamedTuple

from qregistry.kernels.cpu.vectors import F32, I8, I16, I32, Value, Vectors, lanes
from qregistry.layout import STRIP

from .variant import Staging

MAGNITUDE = 0x7FFFFFFF
SMALLEST_SCALE = 2.0**-126


class InputVariant(NamedTuple):
    """How inputs are quantized.

    Attributes:
        top: The code that the largest magnitude becomes.
        group: Columns that share a scale, within a strip, or 0 for all.
    """

    staging: Staging
    top: float
    group: int
    static: bool


class InputArguments(NamedTuple):
    x: Value  # float32, in whole strips
    input_scale: Value
    strips: Value
    out: Value


def quantize_row(v: Vectors, variant: InputVariant, a: InputArguments) -> None:
    """A strip at a time, so that its groups share the shuffles that reduce them."""
    staging = variant.staging
    larger = partial(_larger, v)

    def load(strip: Value) -> list[Value]:
        first = v.address(a.x, (strip, 4 * STRIP))
        return [v.load(v.floats, v.add(first, 4 * at)) for at in range(0, STRIP, v.count)]

    def magnitudes(strip: Value) -> list[Value]:
        return [v.and_(v.b.bitcast(each, v.integers), MAGNITUDE) for each in load(strip)]

    def runs(vectors: list[Value], columns: int) -> list[list[Value]]:
        length = columns // v.count
        return [vectors[at : at + length] for at in range(0, len(vectors), length)]

    def record_of(strip: Value, column: int) -> tuple[Value, int]:
        """The record that holds a column of a strip, and the column's span in it."""
        step, place = divmod(column, staging.step)
        record = v.address(a.out, (strip, staging.strip_size), (step, staging.record_size))
        return record, place // staging.span

    if not variant.group:
        largest = v.variable(v.integers(0))
        with v.loop(a.strips) as strip:
            v.b.store(larger(reduce(larger, magnitudes(strip)), v.b.load(largest)), largest)
        scales = _scales(v, variant, a, v.totals([v.b.load(largest)], larger))

    with v.loop(a.strips) as strip:  # apart from the next loop, as both wait on long chains
        if variant.group:
            groups = [reduce(larger, run) for run in runs(magnitudes(strip), variant.group)]
            scales = _scales(v, variant, a, v.totals(groups, larger))
        for column in range(0, STRIP, staging.span):
            record, span = record_of(strip, column)
            scale = v.b.extract_element(scales, I32(column // (variant.group or STRIP)))
            v.store(scale, v.add(record, staging.scale_at(span)))

    with v.loop(a.strips) as strip:
        places = [record_of(strip, column) for column in range(0, STRIP, staging.span)]
        sums = []
        for (record, span), values in zip(places, runs(load(strip), staging.span), strict=True):
            scale = v.broadcast(v.add(record, staging.scale_at(span)))
            codes = [_round(v, v.fdiv(each, scale)) for each in values]
            _store(v, staging, codes, v.add(record, span * staging.span * staging.code_size))
            sums.append(reduce(v.add, codes))
        corrections = v.mul(v.totals(sums, v.add), -staging.offset)
        for i, (record, span) in enumerate(places):
            correction = v.b.extract_element(corrections, I32(i))
            v.store(correction, v.add(record, staging.correction_at(span)))


def _larger(v: Vectors, a: Value, b: Value) -> Value:
    """Of magnitudes as bits: among integers, a NaN is the largest of all."""
    return v.call(f"llvm.smax.v{a.type.count}i32", a.type, a, b)


def _scales(v: Vectors, variant: InputVariant, a: InputArguments, largest: Value) -> Value:
    """One is not finite if any of its inputs is not, and so neither is the output."""
    amax = v.b.bitcast(largest, lanes(F32, largest.type.count))
    if variant.static:
        return v.fadd(v.load(amax.type, a.input_scale), v.fmul(amax, 0.0))
    scales, smallest = v.fdiv(amax, variant.top), amax.type(SMALLEST_SCALE)
    return v.b.select(v.b.fcmp_ordered("<", scales, smallest), smallest, scales)


def _round(v: Vectors, values: Value) -> Value:
    for comparison, limit in ((">", v.floats(-128.0)), ("<", v.floats(127.0))):
        values = v.b.select(v.b.fcmp_ordered(comparison, values, limit), values, limit)
    return v.b.fptosi(v.call(f"llvm.rint.v{v.count}f32", v.floats, values), v.integers)


def _store(v: Vectors, staging: Staging, codes: list[Value], address: Value) -> None:
    for i, vector in enumerate(codes):
        narrow = v.b.trunc(vector, lanes(I16 if staging.wide else I8, v.count))
        if staging.wide:
            order = [at + lane for at in range(0, v.count, 4) for lane in (0, 2, 1, 3)]
            narrow = v.shuffle(narrow, narrow, order)
        v.store(narrow, v.add(address, i * v.count * staging.code_size))
