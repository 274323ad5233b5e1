"""The vector code that quantizes one input row, to the same codes as `fake_quantize`."""

from functools import reduce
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
    staging = variant.staging
    block = max(variant.group, staging.step)
    blocks = v.mul(a.strips, STRIP // block)

    def load(index: Value) -> list[Value]:
        columns = [v.add(v.mul(index, block), at) for at in range(0, block, v.count)]
        return [v.load(v.floats, v.address(a.x, (column, 4))) for column in columns]

    if not variant.group:
        largest = v.stack(64)
        v.store(v.integers(0), largest)
        with v.loop(blocks) as index:
            v.store(_largest(v, [v.load(v.floats, largest), *load(index)]), largest)
        scale = _scale(v, variant, a, v.load(v.integers, largest))

    with v.loop(blocks) as index:
        values = load(index)
        for column in range(0, block, staging.span):
            if variant.group and column % variant.group == 0:
                group = values[column // v.count : (column + variant.group) // v.count]
                scale = _scale(v, variant, a, _largest(v, group))
            step, span = divmod(column // staging.span, staging.step // staging.span)
            record = v.add(v.mul(index, block // staging.step), step)
            own = values[column // v.count : (column + staging.span) // v.count]
            codes = [_round(v, v.fdiv(each, v.splat(scale))) for each in own]
            _store(v, staging, codes, scale, v.address(a.out, (record, staging.record_size)), span)


def _largest(v: Vectors, vectors: list[Value]) -> Value:
    """Each lane's largest magnitude, as bits: among integers, a NaN is the largest of all."""
    magnitudes = [v.and_(v.b.bitcast(each, v.integers), MAGNITUDE) for each in vectors]
    return reduce(lambda a, b: v.call(f"llvm.smax.v{v.count}i32", a.type, a, b), magnitudes)


def _scale(v: Vectors, variant: InputVariant, a: InputArguments, largest: Value) -> Value:
    """It is not finite if any input is not, and so neither is the output."""
    amax = v.b.bitcast(v.call(f"llvm.vector.reduce.smax.v{v.count}i32", I32, largest), F32)
    if variant.static:
        return v.fadd(v.load(F32, a.input_scale), v.fmul(amax, 0.0))
    scale = v.fdiv(amax, variant.top)
    return v.b.select(v.b.fcmp_ordered("<", scale, F32(SMALLEST_SCALE)), F32(SMALLEST_SCALE), scale)


def _round(v: Vectors, values: Value) -> Value:
    for comparison, limit in ((">", v.floats(-128.0)), ("<", v.floats(127.0))):
        values = v.b.select(v.b.fcmp_ordered(comparison, values, limit), values, limit)
    return v.b.fptosi(v.call(f"llvm.rint.v{v.count}f32", v.floats, values), v.integers)


def _store(
    v: Vectors, staging: Staging, codes: list[Value], scale: Value, record: Value, span: int
) -> None:
    total = v.call(f"llvm.vector.reduce.add.v{v.count}i32", I32, reduce(v.add, codes))
    v.store(scale, v.add(record, staging.scale_at(span)))
    v.store(v.mul(total, -staging.offset), v.add(record, staging.correction_at(span)))
    for i, vector in enumerate(codes):
        narrow = v.b.trunc(vector, lanes(I16 if staging.wide else I8, v.count))
        if staging.wide:
            order = [at + lane for at in range(0, v.count, 4) for lane in (0, 2, 1, 3)]
            narrow = v.shuffle(narrow, narrow, order)
        v.store(narrow, v.add(record, (span * staging.span + i * v.count) * staging.code_size))
