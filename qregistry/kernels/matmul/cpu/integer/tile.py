"""The vector code that multiplies quantized input rows by one tile of 64 weight rows.

Few rows meet the weights as they are transposed, in registers. Many rows share a panel of
transposed weights in the cache. Both add the same numbers in the same order, so a row's result
does not depend on the rows beside it.
"""

from collections.abc import Iterator
from functools import reduce
from itertools import product
from typing import NamedTuple

from qregistry.kernels.cpu.vectors import I8, I16, I32, I64, Value, Vectors, lanes
from qregistry.kernels.matmul.cpu.bands import BLOCK_ROWS
from qregistry.kernels.matmul.cpu.outputs import Destination, prefetch_rows, store_rows
from qregistry.layout import STRIP, TILE

from .variant import IntegerVariant, safe_products
from .weights import TileReader

FEW_ROWS = 4
PANEL_VECTORS = 2
LEAD_BYTES = 4096  # how far prefetching runs ahead in bit planes, beyond a tile's strip
LEAD_STRIPS = 4  # and in scales, and in each row of 8-bit codes

Weights = Iterator[list[Value]]  # along the columns, a vector for each few weight rows
Sums = dict[tuple[int, int], Value]  # for each input row and vector of weight rows


class TileArguments(NamedTuple):
    """Strides are in bytes. Rows after the last input are read, and their results dropped."""

    codes: Value
    scales: Value
    zeros: Value
    strips: Value
    steps: Value  # those that are not all padding
    x: Value
    x_stride: Value
    rows: Value
    destination: Destination
    panel: Value  # scratch memory
    panels: Value  # how many it holds


class Totals:
    """The running totals of input rows times weight rows, as [rows, width] in memory."""

    def __init__(
        self, v: Vectors, variant: IntegerVariant, a: TileArguments, rows: int, width: int
    ) -> None:
        self.v, self.variant, self.a = v, variant, a
        self.tile = TileReader(v, variant, a.codes, a.scales, a.zeros, a.strips)
        self.width = width
        self.totals = v.stack(rows * width * 4)

    def clear(self, rows: int) -> None:
        for at in range(0, rows * self.width, self.v.count):
            self.v.store(self.v.integers(0), self.v.add(self.totals, at * 4))

    def accumulate(
        self,
        inputs: list[Value],
        weights: Weights,
        rows: list[Value],
        step: Value,
        totals: Value,
    ) -> None:
        """Add one step's products to the totals.

        Args:
            inputs: The address of each input row.
            rows: The first weight row of each vector.
        """
        v, variant, staging = self.v, self.variant, self.variant.staging
        records = [v.address(row, (step, staging.record_size)) for row in inputs]
        zeros = [self.tile.stored_zero(row, step) if variant.late_zeros else None for row in rows]
        parts: Sums = {}
        for span in range(staging.step // staging.span):
            starts = self._corrections(records, zeros, span)
            for (m, n), sums in self._sums(records, weights, starts, span).items():
                if variant.token_scales:
                    parts[m, n] = sums if variant.integer_totals else v.to_float(sums)
                    continue
                factors = v.to_float(sums), v.broadcast(v.add(records[m], staging.scale_at(span)))
                parts[m, n] = v.fma(*factors, parts[m, n]) if span else v.fmul(*factors)
        scales = [self.tile.scale(row, step) for row in rows]
        for (m, n), part in parts.items():
            at = v.add(totals, (m * self.width + n * v.count) * 4)
            total = v.load(part.type, at)
            total = v.add(part, total) if variant.integer_totals else v.fma(part, scales[n], total)
            v.store(total, at)

    def _corrections(self, records: list[Value], zeros: list[Value | None], span: int) -> Sums:
        """What one span's sums start from. A late zero takes the place of the staging's offset."""
        v, staging = self.v, self.variant.staging
        starts = {}
        for (m, record), (n, zero) in product(enumerate(records), enumerate(zeros)):
            start = v.broadcast(v.add(record, staging.correction_at(span)), I32)
            if zero is not None:
                start = v.ashr(v.mul(start, zero), staging.offset.bit_length() - 1)
            starts[m, n] = start
        return starts

    def _sums(self, records: list[Value], weights: Weights, starts: Sums, span: int) -> Sums:
        """One span's exact sums."""
        v, staging = self.v, self.variant.staging
        length = staging.span * staging.code_size // 4
        in_int16 = not (self.variant.vnni or staging.wide)
        run = min(safe_products(self.variant.offset), length) if in_int16 else 1
        sums = dict(starts)
        pairs: Sums = {}
        for i in range(span * length, (span + 1) * length):
            own = next(weights)
            for m, record in enumerate(records):
                x = v.broadcast(v.add(record, 4 * i), I32)
                for n, w in enumerate(own):
                    if self.variant.vnni:
                        sums[m, n] = _dot_quads(v, w, x, sums[m, n])
                    elif staging.wide:
                        sums[m, n] = v.pinned(v.add(sums[m, n], _dot_words(v, w, x)))
                    else:
                        pair = _dot_bytes(v, w, x)
                        pairs[m, n] = v.pinned(v.add(pairs[m, n], pair) if i % run else pair)
                        if (i + 1) % run == 0:
                            sums[m, n] = v.add(sums[m, n], _dot_words(v, pairs[m, n], pair.type(1)))
        return sums

    def finish(self, first: Value, count: Value, column: Value) -> None:
        """Scale the totals of `count` input rows, and store them from `column` on."""
        v, variant, a = self.v, self.variant, self.a

        def result(m: Value, at: int) -> Value:
            total = v.address(self.totals, (m, self.width * 4), (at, 4))
            if variant.integer_totals:
                scales = self.tile.scale(v.add(column, at), I64(0))
                values = v.fmul(v.to_float(v.load(v.integers, total)), scales)
            else:
                values = v.load(v.floats, total)
            if not variant.token_scales:
                return values
            record = v.address(a.x, (v.add(first, m), a.x_stride))
            return v.fmul(values, v.broadcast(v.add(record, variant.staging.scale_at(0))))

        store_rows(v, a.destination, (first, count), column, self.width, result)


def few_rows(v: Vectors, variant: IntegerVariant, a: TileArguments) -> None:
    """Read the tile once, in the order of memory."""
    if variant.zero_point and variant.planes and not variant.vnni:  # where arithmetic binds
        variant = variant._replace(late_zeros=True)
    work = Totals(v, variant, a, FEW_ROWS, TILE)
    vectors, steps = TILE // v.count, STRIP // variant.staging.step

    def visit(rows: int, vector: Value, strip: Value) -> None:
        row = v.mul(vector, v.count)
        inputs = [v.address(a.x, (m, a.x_stride)) for m in range(rows)]
        ahead = (_later_planes if variant.planes else _later_bytes)(work.tile, row, strip)
        ahead += work.tile.scale_lines(row, v.add(strip, LEAD_STRIPS))
        weights = _while_prefetching(v, work.tile.strip(row, strip), ahead)
        for i in range(steps):
            step = v.add(v.mul(strip, steps), i)
            work.accumulate(inputs, weights, [row], step, v.address(work.totals, (row, 4)))

    for fewer, rows in ((0, 1), (1, 2), (2, FEW_ROWS)):
        with v.when(a.rows, ">", fewer), v.when(a.rows, "<=", rows):
            work.clear(rows)
            if variant.planes:  # a strip's rows lie together
                with v.loop(a.strips) as strip:
                    size = TILE * STRIP * variant.bits // 8
                    v.prefetch_pages(v.address(a.codes, (strip, size)), size)
                    with v.loop(vectors) as vector:
                        visit(rows, vector, strip)
            elif rows == 1 and variant.integer_totals and variant.vnni and not variant.zero_point:
                _one_row_of_bytes(work)
            else:
                with v.loop(vectors) as vector, v.loop(a.strips) as strip:
                    visit(rows, vector, strip)
    work.finish(I64(0), a.rows, I64(0))


def _one_row_of_bytes(work: Totals) -> None:
    """In one stream, without transposing: sums that stay integers may take any order."""
    v, a, staging = work.v, work.a, work.variant.staging
    size, stride = 4 * v.count, v.mul(a.strips, STRIP)
    by_lane = v.stack(TILE * size)
    with v.loop(TILE) as row:
        first = v.address(a.codes, (row, stride))
        v.prefetch_pages(first, stride)
        sums = [v.variable(v.integers(0)) for _ in range(0, STRIP, size)]
        with v.loop(a.strips) as strip:
            codes, x = v.address(first, (strip, STRIP)), v.address(a.x, (strip, staging.strip_size))
            for line in range(0, STRIP, 64):
                v.prefetch(v.add(codes, 2 * LEAD_BYTES + line), near=True)
            for at, total in zip(range(0, STRIP, size), sums, strict=True):
                octets = v.add(v.load(lanes(I8, size), v.add(codes, at)), staging.offset)
                operands = v.b.bitcast(octets, v.integers), v.load(v.integers, v.add(x, at))
                v.b.store(_dot_quads(v, *operands, v.b.load(total)), total)
        v.store(reduce(v.add, map(v.b.load, sums)), v.address(by_lane, (row, size)))
    correction = v.variable(v.integers(0))
    with v.loop(a.strips) as strip:
        at = v.address(v.add(a.x, staging.correction_at(0)), (strip, staging.strip_size))
        v.b.store(v.add(v.b.load(correction), v.broadcast(at, I32)), correction)
    with v.loop(TILE // v.count) as vector:
        square = v.address(by_lane, (vector, v.count * size))
        rows = [v.load(v.integers, v.add(square, lane * size)) for lane in range(v.count)]
        totals = v.add(v.totals(rows, v.add), v.b.load(correction))
        v.store(totals, v.address(work.totals, (vector, size)))


def _while_prefetching(v: Vectors, weights: list[Value], lines: list[Value]) -> Weights:
    """Spread prefetches through the arithmetic, which a burst of them would stall."""
    for i, weight in enumerate(weights):
        for line in lines[i * len(lines) // len(weights) : (i + 1) * len(lines) // len(weights)]:
            v.prefetch(line, near=True)
        v.barrier()
        yield [weight]


def _later_planes(tile: TileReader, row: Value, strip: Value) -> list[Value]:
    """Lines to prefetch: as many as a visit reads, further on."""
    v, size = tile.v, STRIP * tile.variant.bits // 8
    first = v.address(tile.codes, (v.add(strip, 1), TILE * size), (row, size))
    return [v.add(first, LEAD_BYTES + at) for at in range(0, v.count * size, 64)]


def _later_bytes(tile: TileReader, row: Value, strip: Value) -> list[Value]:
    """Lines to prefetch: further along the same rows, or else in the next ones."""
    v, stride = tile.v, tile.v.mul(tile.strips, STRIP)
    later = v.add(strip, v.minimum(tile.strips, LEAD_STRIPS))
    wraps = v.b.icmp_signed(">=", later, tile.strips)
    first = v.address(tile.codes, (row, stride), (later, STRIP))
    first = v.b.select(wraps, v.address(first, (v.count - 1, stride)), first)
    return [v.address(first, (i // 2, stride), (i % 2, 64)) for i in range(2 * v.count)]


def many_rows(v: Vectors, variant: IntegerVariant, a: TileArguments) -> None:
    """Transpose weight rows into a few panels, and pass each block of inputs over them in turn."""
    staging, width = variant.staging, PANEL_VECTORS * v.count
    work = Totals(v, variant, a, BLOCK_ROWS, width)
    length = staging.step * staging.code_size // 4  # vectors in a step
    panel_size = v.mul(a.strips, width * STRIP * staging.code_size)
    panels = v.udiv(v.add(a.destination.outputs, width - 1), width)
    blocks = v.udiv(v.add(a.rows, BLOCK_ROWS - 1), BLOCK_ROWS)
    # While it multiplies, each pass fetches its share of the codes that come next.
    packed = v.mul(a.strips, width * STRIP * variant.bits // 8)
    lead = v.mul(packed, TILE // width if variant.planes else a.panels)
    passes = v.mul(blocks, a.steps)
    lines = v.udiv(v.add(v.udiv(packed, 64), v.sub(passes, 1)), passes)

    def place(slot: Value, step: Value, vector: Value | int, i: int) -> Value:
        first = v.address(a.panel, (slot, panel_size), (step, length * width * 4))
        return v.address(first, (i, width * 4), (vector, v.count * 4))

    def fill(panel: Value, slot: Value) -> None:
        with v.loop(PANEL_VECTORS) as vector, v.loop(a.strips) as strip:
            row = v.address(v.mul(panel, width), (vector, v.count))
            step = v.mul(strip, STRIP // staging.step)
            for i, weight in enumerate(work.tile.strip(row, strip)):
                v.store(weight, place(slot, step, vector, i))

    def multiply(rows: int, panel: Value, slot: Value, block: Value) -> None:
        first = v.mul(block, BLOCK_ROWS)
        inputs = [v.address(a.x, (v.add(first, m), a.x_stride)) for m in range(rows)]
        columns = [v.add(v.mul(panel, width), at) for at in range(0, width, v.count)]
        work.clear(rows)
        with v.loop(a.steps) as step:
            done = v.mul(v.address(step, (block, a.steps)), lines)
            with v.loop(v.minimum(lines, v.sub(v.udiv(packed, 64), done))) as line:
                v.prefetch(v.address(v.add(a.codes, lead), (panel, packed), (done, 64), (line, 64)))
            weights = (
                [v.load(v.integers, place(slot, step, n, i)) for n in range(PANEL_VECTORS)]
                for i in range(length)
            )
            work.accumulate(inputs, weights, columns, step, work.totals)

    with v.loop(v.udiv(v.add(panels, v.sub(a.panels, 1)), a.panels)) as turn:
        done = v.mul(turn, a.panels)
        slots = v.minimum(v.sub(panels, done), a.panels)
        with v.loop(slots) as slot:
            fill(v.add(done, slot), slot)
        with v.loop(blocks) as block, v.loop(slots) as slot:
            panel, first = v.add(done, slot), v.mul(block, BLOCK_ROWS)
            count = v.minimum(v.sub(a.rows, first), BLOCK_ROWS)
            prefetch_rows(v, a.destination, (first, count), v.mul(panel, width))
            for rows in range(2, BLOCK_ROWS + 1, 2):
                with v.when(count, ">", rows - 2), v.when(count, "<=", rows):
                    multiply(rows, panel, slot, block)
            work.finish(first, count, v.mul(panel, width))


def _dot_quads(v: Vectors, unsigned: Value, signed: Value, sums: Value) -> Value:
    return v.call(f"llvm.x86.avx512.vpdpbusd.{32 * v.count}", v.integers, sums, unsigned, signed)


def _dot_bytes(v: Vectors, unsigned: Value, signed: Value) -> Value:
    """int16 sums of two products. They saturate, but weights that are not wide are too small to."""
    name = "llvm.x86.avx2.pmadd.ub.sw" if v.count == 8 else "llvm.x86.avx512.pmaddubs.w.512"
    operands = (v.b.bitcast(each, lanes(I8, 4 * v.count)) for each in (unsigned, signed))
    return v.call(name, lanes(I16, 2 * v.count), *operands)


def _dot_words(v: Vectors, a: Value, b: Value) -> Value:
    name = "llvm.x86.avx2.pmadd.wd" if v.count == 8 else "llvm.x86.avx512.pmaddw.d.512"
    return v.call(name, v.integers, *(v.b.bitcast(e, lanes(I16, 2 * v.count)) for e in (a, b)))
