"""Packed integer weights as the vectors that dot products take, with one weight row to a lane.

A lane holds four neighbouring columns as unsigned bytes, less their zero point and plus the
staging's offset. For wide inputs it holds two, as int16.
"""

from typing import NamedTuple

from qregistry.kernels.cpu.vectors import FLOAT_BITS, I8, I16, Value, Vectors, lanes
from qregistry.layout import STRIP, TILE

from .variant import IntegerVariant


class TileReader(NamedTuple):
    """One tile's buffers. Each method reads a vector's worth of rows, from `row` on."""

    v: Vectors
    variant: IntegerVariant
    codes: Value
    scales: Value
    zeros: Value
    strips: Value

    def scale(self, row: Value, step: Value) -> Value:
        dtype = self.variant.scale
        return self.v.widen(self._per_chunk(self.scales, FLOAT_BITS[dtype], row, step), dtype)

    def strip(self, row: Value, strip: Value) -> list[Value]:
        """A strip's vectors, in the order of its columns."""
        v, staging = self.v, self.variant.staging
        quads = self._nibbles(row, strip) if self.variant.bits == 4 else self._bytes(row, strip)
        steps, length = STRIP // staging.step, staging.step // 4
        result = []
        for i in range(steps):
            shift = self._shift(row, v.add(v.mul(strip, steps), i))
            vectors = [v.add(quad, shift) for quad in quads[i * length : (i + 1) * length]]
            if staging.wide:
                words = [v.b.bitcast(vector, lanes(I16, 2 * v.count)) for vector in vectors]
                vectors = [half for word in words for half in (v.and_(word, 255), v.lshr(word, 8))]
            result += [v.b.bitcast(vector, v.integers) for vector in vectors]
        return result

    def _shift(self, row: Value, step: Value) -> Value:
        """What to add to each stored byte."""
        v, variant = self.v, self.variant
        stored_offset = 8 if variant.bits == 4 else 0
        shift = lanes(I8, 4 * v.count)(variant.staging.offset - stored_offset)
        if not variant.zero_point:
            return shift
        zeros = self._per_chunk(self.zeros, I8, row, step)
        return v.sub(shift, v.shuffle(zeros, zeros, [i // 4 for i in range(4 * v.count)]))

    def _per_chunk(self, base: Value, kind: Value, row: Value, step: Value) -> Value:
        v, size = self.v, kind.width // 8
        chunk = 0 if self.variant.row_scales else step
        if self.variant.shared_scales:
            return v.broadcast(v.address(base, (chunk, size)), kind)
        return v.load(lanes(kind, v.count), v.address(base, (chunk, TILE * size), (row, size)))

    def _bytes(self, row: Value, strip: Value) -> list[Value]:
        v, stride = self.v, self.v.mul(self.strips, STRIP)
        first = v.address(self.codes, (row, stride), (strip, STRIP))
        rows = [v.address(first, (lane, stride)) for lane in range(v.count)]
        return self._columns(rows, STRIP, list(range(4 * v.count)))

    def _nibbles(self, row: Value, strip: Value) -> list[Value]:
        """Even bytes hold the first two planes of 32 columns, and odd bytes the other two."""
        v, size = self.v, STRIP // 2
        first = v.address(self.codes, (strip, TILE * size), (row, size))
        rows = [v.add(first, lane * size) for lane in range(v.count)]
        evens_first = [i // 16 * 16 + i % 8 * 2 + i % 16 // 8 for i in range(4 * v.count)]
        columns = self._columns(rows, size, evens_first)
        quads = []
        for plane in range(4):
            for quad in range(8):
                octets = columns[quad // 2 * 4 + plane // 2 * 2 + quad % 2]
                shifted = v.lshr(v.b.bitcast(octets, v.integers), plane % 2 * 4)
                quads.append(v.b.bitcast(v.and_(shifted, 0x0F0F0F0F), octets.type))
        return quads

    def _columns(self, rows: list[Value], size: int, order: list[int]) -> list[Value]:
        """`size` bytes at each address, put in `order` and transposed four at a time."""
        v, kind = self.v, lanes(I8, 4 * self.v.count)
        columns = []
        for start in range(0, size, kind.count):
            loaded = [v.load(kind, v.add(row, start)) for row in rows]
            square = [v.b.bitcast(v.shuffle(each, each, order), v.integers) for each in loaded]
            columns += [v.b.bitcast(column, kind) for column in v.transpose(square)]
        return columns
