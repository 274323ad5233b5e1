"""Packed integer weights as the vectors that dot products take, with one weight row to a lane.

A lane holds four neighbouring columns as unsigned bytes, less their zero point and plus the
staging's offset; with late zero points, as they are stored. For wide inputs it holds two, as int16.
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

    def stored_zero(self, row: Value, step: Value) -> Value:
        """The stored code that means zero, as int32."""
        zeros = self.v.b.sext(self._per_chunk(self.zeros, I8, row, step), self.v.integers)
        return self.v.add(zeros, self.variant.stored_offset)

    def scale_lines(self, row: Value, strip: Value) -> list[Value]:
        """These rows' share of the lines that hold a strip's scales and zero points."""
        v, variant = self.v, self.variant
        if variant.row_scales or variant.shared_scales:
            return []
        steps = STRIP // variant.staging.step
        first = v.mul(v.address(row, (strip, TILE)), steps)
        sizes = [(self.scales, FLOAT_BITS[variant.scale].width // 8)]
        if variant.zero_point:
            sizes.append((self.zeros, 1))
        return [
            v.add(v.address(base, (first, size)), at)
            for base, size in sizes
            for at in range(0, steps * v.count * size, 64)
        ]

    def strip(self, row: Value, strip: Value) -> list[Value]:
        """A strip's vectors, in the order of its columns."""
        v, staging = self.v, self.variant.staging
        quads = self._planes(row, strip) if self.variant.planes else self._bytes(row, strip)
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
        shift = lanes(I8, 4 * v.count)(variant.offset - variant.stored_offset)
        if variant.late_zeros or not variant.zero_point:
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
        columns = self._columns(first, stride, STRIP, list(range(4 * v.count)))
        return [v.b.bitcast(column, lanes(I8, 4 * v.count)) for column in columns]

    def _planes(self, row: Value, strip: Value) -> list[Value]:
        v, variant = self.v, self.variant
        first = v.address(self.codes, (strip, TILE * STRIP * variant.bits // 8))
        quads, lowest = [v.integers(0)] * (STRIP // 4), 0
        for width in variant.planes:
            plane = v.add(first, TILE * STRIP * lowest // 8)
            fields = self._plane(v.address(plane, (row, STRIP * width // 8)), width, lowest)
            quads = [v.or_(*pair) for pair in zip(quads, fields, strict=True)]
            lowest += width
        return [v.b.bitcast(quad, lanes(I8, 4 * v.count)) for quad in quads]

    def _plane(self, first: Value, width: int, lowest: int) -> list[Value]:
        """One plane's bits of every code, at their place in its byte."""
        v, size = self.v, STRIP * width // 8
        evens_first = [i // 16 * 16 + i % 8 * 2 + i % 16 // 8 for i in range(4 * v.count)]
        columns = self._columns(first, size, size, evens_first)
        fields = []
        for column in range(0, STRIP, 4):
            field, word = divmod(column, 8 * width)
            byte, bit = divmod(field * width, 8)
            octets = columns[word // 8 * 4 + byte * 2 + word % 8 // 4]
            moved = v.lshr(octets, bit - lowest) if bit >= lowest else v.shl(octets, lowest - bit)
            fields.append(v.and_(moved, 0x01010101 * (2**width - 1) << lowest))
        return fields

    def _columns(
        self, first: Value, stride: Value | int, size: int, order: list[int]
    ) -> list[Value]:
        """`size` bytes of each row, put in `order` and transposed four at a time."""
        v, kind = self.v, lanes(I8, 4 * self.v.count)

        def load(address: Value) -> Value:
            octets = v.load(kind, address)
            return v.b.bitcast(v.shuffle(octets, octets, order), v.integers)

        if size < kind.count:  # such rows have no gaps between them
            return v.unzip([load(v.add(first, at)) for at in range(0, v.count * size, kind.count)])
        rows = [v.address(first, (lane, stride)) for lane in range(v.count)]
        squares = [[load(v.add(row, at)) for row in rows] for at in range(0, size, kind.count)]
        return [column for square in squares for column in v.transpose(square)]
