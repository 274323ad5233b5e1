"""Packed codes to float32 vectors: all that the CPU kernel knows about each number format.

A strip of 128 weights becomes eight vectors. Vectors 2j and 2j + 1 cover columns 32j to 32j + 31:
the even and the odd ones for bit planes, else the first and the second half. With `pairs` it
becomes four vectors of 32 bfloat16 values, in order.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from qregistry.base.arrays import FLOATS
from qregistry.kernels.cpu.vectors import BF16, I8, I16, I32, I64, LANES, Value, Vectors, lanes
from qregistry.numerics.elements import E2M1

MAGIC = 2**23  # the float32 whose lowest bit is worth 1


class Variant(NamedTuple):
    """What the generated code depends on."""

    codes: str  # the element's `packed_as`
    planes: tuple[int, ...]
    chunk: int  # columns per scale within a strip
    zero_point: bool
    avx2: bool
    avx512: bool
    pairs: bool  # codes meet bfloat16 inputs as bfloat16, two products to an instruction
    levels: tuple[float, ...] = ()  # of a table

    @property
    def bits(self) -> int:
        return sum(self.planes) or (2 if self.codes == "ccq" else 8)

    @property
    def offset(self) -> int:
        """What decoded integers exceed their codes by."""
        return MAGIC + 2 ** (self.bits - 1) if self.planes and self.codes.startswith("int") else 0

    @property
    def permutes(self) -> bool:
        """Whether one permute looks up a vector of codes in a table."""
        return self.avx512 and bool(self.planes) and self.bits <= 4

    @property
    def mixed(self) -> bool:
        """Whether each vector spans two chunks."""
        return bool(self.planes) and self.chunk == LANES

    @property
    def scales_table(self) -> bool:
        """Whether that table is scaled, once for a chunk."""
        return self.permutes and (self.pairs or not self.mixed)

    @property
    def gain(self) -> int:
        """The power of two that scales take, as small floats are decoded through other types."""
        return {"e4m3": 8, "e2m1": 0 if self.permutes else -25}.get(self.codes, 0)


class Strip(NamedTuple):
    """One row's strip: the address of its codes in each plane, and of its first scale, zero and
    code map."""

    codes: list[Value]
    scale: Value
    zero: Value
    code_map: Value


Decoder = Callable[[int], Value]  # the vector's number to its values
CHUNK_BYTES = 64 * 4  # from one chunk's float32 scales to the next


def _words(v: Vectors, address: Value, width: int) -> Value:
    """A plane's fields, each in the nibble where a 4-bit plane has that column."""
    stored = v.load(lanes(I32, 4 * width), address)
    repeated = v.shuffle(stored, stored, [lane % (4 * width) for lane in range(LANES)])
    shifts = [lane // (4 * width) * width for lane in range(LANES)]
    return v.and_(v.lshr(repeated, shifts), 0x11111111 * (2**width - 1))


def _nibbles(v: Vectors, variant: Variant, strip: Strip) -> list[Value]:
    """The codes' low nibbles, then their high ones if they have any."""
    words = [_words(v, *each) for each in zip(strip.codes, variant.planes, strict=True)]
    return [v.or_(words[0], v.shl(words[1], 2))] if variant.bits == 3 else words


def _octets(v: Vectors, variant: Variant, strip: Strip) -> list[Value]:
    """The codes of the even and of the odd nibbles, a byte each."""
    low, *high = _nibbles(v, variant, strip)
    even, odd = (v.and_(v.lshr(low, shift), 0x0F0F0F0F) for shift in (0, 4))
    if high:
        even = v.or_(even, v.and_(v.shl(high[0], 4), 0xF0F0F0F0))
        odd = v.or_(odd, v.and_(high[0], 0xF0F0F0F0))
    return [even, odd]


def _integers(v: Vectors, variant: Variant, strip: Strip) -> Decoder:
    """A code is masked into the mantissa of a power of two, where its lowest bit is worth 1."""
    octets = _octets(v, variant, strip)

    def vector(i: int) -> Value:
        byte, half = divmod(_nibble(i), 2)
        shift = byte % 2 * 8
        code = v.and_(v.lshr(octets[half], byte // 2 * 16), 2**variant.bits - 1 << shift)
        power = MAGIC >> shift
        raw = v.b.bitcast(v.or_(code, int(np.float32(power).view(np.int32))), v.floats)
        return v.fsub(raw, v.fsub(_zero(v, variant, strip, i, variant.mixed), float(MAGIC - power)))

    return vector


def _integer_pairs(v: Vectors, variant: Variant, strip: Strip) -> Decoder:
    """Codes of 5 and 6 bits are looked up among the whole numbers, from minus their zero point."""
    octets = [v.b.bitcast(each, lanes(I16, 32)) for each in _octets(v, variant, strip)]
    numbers = np.arange(-64, 64).astype(FLOATS["bfloat16"]).view(np.int16)
    origin = v.add(v.constant(lanes(I16, 128)(numbers.tolist())), 128)

    def vector(j: int) -> Value:
        zero = v.b.extract_element(_zero(v, variant, strip, 2 * j, False), I32(0))
        whole = v.b.zext(v.and_(v.b.bitcast(zero, I32), 255), I64)  # the excess over `MAGIC`
        low, high = (
            v.load(lanes(I16, 32), v.address(origin, (whole, -2), (i, 64))) for i in (0, 1)
        )
        index = v.lshr(octets[j % 2], j // 2 * 8)
        return v.call("llvm.x86.avx512.vpermi2var.hi.512", index.type, low, index, high)

    return vector


def _lane_by_lane(v: Vectors, table: Value, codes: Value) -> Value:
    """A look-up for any processor, in a table as long as the codes."""
    found = table.type(None)
    for lane in map(I32, range(table.type.count)):
        code = v.and_(v.b.extract_element(codes, lane), table.type.count - 1)
        found = v.b.insert_element(found, v.b.extract_element(table, code), lane)
    return found


def _look_up(v: Vectors, variant: Variant, table: np.ndarray, octets: Value) -> Value:
    """Each byte's entry among 16 int8 values."""
    entries, codes = lanes(I8, 32)(table.tolist() * 2), v.b.bitcast(octets, lanes(I8, 64))
    halves = [v.shuffle(codes, codes, range(at, at + 32)) for at in (0, 32)]
    if variant.avx2:
        found = [v.call("llvm.x86.avx2.pshuf.b", entries.type, entries, half) for half in halves]
    else:
        found = [_lane_by_lane(v, entries, half) for half in halves]
    return v.shuffle(found[0], found[1], range(64))


def _e2m1(v: Vectors, variant: Variant, strip: Strip) -> Decoder:
    """Twice a value is an int8, which is converted from the top of a lane."""
    doubled = (2 * E2M1.table).astype(np.int8)
    octets = [_look_up(v, variant, doubled, each) for each in _octets(v, variant, strip)]

    def vector(i: int) -> Value:
        byte, half = divmod(_nibble(i), 2)
        order = [at - 3 + byte if at % 4 == 3 else 64 for at in range(64)]
        top = v.shuffle(octets[half], lanes(I8, 64)(0), order)
        return v.to_float(v.b.bitcast(top, v.integers))

    return vector


def _table(v: Vectors, variant: Variant, strip: Strip) -> Decoder:
    """AVX2 looks up a level's four bytes apart and interleaves them: permuting floats is slower."""
    if not variant.avx2:
        (nibbles,), levels = _nibbles(v, variant, strip), _levels(v, variant)
        return lambda i: _lane_by_lane(v, levels, v.lshr(nibbles, 4 * _nibble(i)))
    tables = np.array(variant.levels, np.float32).view(np.int8).reshape(-1, 4).T
    stored = v.load(lanes(I8, 64), strip.codes[0])
    by_byte = [at // 16 * 16 + at % 4 * 4 + at % 16 // 4 for at in range(64)]
    words = v.b.bitcast(v.shuffle(stored, stored, by_byte), v.integers)

    def vector(i: int) -> Value:
        byte, half = divmod(_nibble(i), 2)
        codes = v.and_(v.lshr(words, 4 * half), 0x0F0F0F0F)
        parts = [_look_up(v, variant, table, codes) for table in tables]
        low, high = (_interleave(v, parts[at], parts[at + 1], I8, byte // 2) for at in (0, 2))
        return v.b.bitcast(_interleave(v, low, high, I16, byte % 2), v.floats)

    return vector


def _interleave(v: Vectors, a: Value, b: Value, kind: Value, half: int) -> Value:
    """The first or second half of each 16 bytes, an item of `a` and one of `b` in turn."""
    count, each = 512 // kind.width, 128 // kind.width
    order = [i // each * each + (i % each + half * each) // 2 + i % 2 * count for i in range(count)]
    return v.shuffle(v.b.bitcast(a, lanes(kind, count)), v.b.bitcast(b, lanes(kind, count)), order)


def _bytes(v: Vectors, strip: Strip, i: int, kind: object) -> Value:
    return v.b.sext(v.load(lanes(I8), v.add(strip.codes[0], i * LANES)), lanes(kind))


def _int8(v: Vectors, variant: Variant, strip: Strip) -> Decoder:
    def vector(i: int) -> Value:
        return v.fsub(v.to_float(_bytes(v, strip, i, I32)), _zero(v, variant, strip, i, False))

    return vector


def _e4m3(v: Vectors, variant: Variant, strip: Strip) -> Decoder:
    return lambda i: v.from_half(v.and_(v.shl(_bytes(v, strip, i, I16), 7), -0x4001))  # 0xBFFF


def _ccq(v: Vectors, variant: Variant, strip: Strip) -> Decoder:
    slope, offset = (v.broadcast(v.add(strip.code_map, at)) for at in (0, 4))

    def words(half: int) -> Value:
        codes = v.to_float(v.and_(_bytes(v, strip, half, I32), 255))
        value = v.fadd(v.fadd(v.fmul(codes, slope), offset), 0.5)
        return v.b.fptosi(v.call("llvm.floor.v16f32", value.type, value), lanes(I32))

    def vector(i: int) -> Value:
        word = words(i // 4)
        spread = v.shuffle(word, word, [i % 4 * 4 + lane // 4 for lane in range(LANES)])
        return v.to_float(v.sub(v.and_(v.lshr(spread, [9, 6, 3, 0] * 4), 63), 32))

    return vector


DECODERS = {"e2m1": _e2m1, "table": _table, "int8": _int8, "e4m3": _e4m3, "ccq": _ccq}


def _nibble(i: int) -> int:
    """Which nibble of each 32-bit lane vector `i` is."""
    return i // 2 + 4 * (i % 2)


def per_chunk(v: Vectors, variant: Variant, address: Value, i: int, mixed: bool) -> Value:
    """Vector `i`'s scales or zero points."""
    if not mixed:
        return v.broadcast(v.add(address, i * LANES // variant.chunk * CHUNK_BYTES))
    low, high = (per_chunk(v, variant, address, i & ~1 | half, False) for half in (0, 1))
    return v.shuffle(low, high, [*range(8), *range(24, 32)])


def _zero(v: Vectors, variant: Variant, strip: Strip, i: int, mixed: bool) -> Value:
    """Vector `i`'s zero points, plus the variant's offset."""
    if variant.zero_point:
        return per_chunk(v, variant, strip.zero, i, mixed)
    return v.floats(float(variant.offset))


def _levels(v: Vectors, variant: Variant) -> Value:
    levels = E2M1.table.tolist() if variant.codes == "e2m1" else variant.levels
    return v.floats(list(levels or range(MAGIC, MAGIC + LANES)))


def _permute(v: Vectors, table: Value, words: Value, i: int) -> Value:
    index = v.lshr(words, 4 * _nibble(i))
    return v.call("llvm.x86.avx512.permvar.sf.512", table.type, table, index)


def unscaled_decoder(v: Vectors, variant: Variant, strip: Strip) -> Decoder:
    """The strip's weights less their zero points, where no table is scaled."""
    if variant.pairs:
        return _integer_pairs(v, variant, strip)
    if not variant.permutes:
        return (_integers if variant.offset else DECODERS[variant.codes])(v, variant, strip)
    (words,), table = _nibbles(v, variant, strip), _levels(v, variant)
    return lambda i: v.fsub(
        _permute(v, table, words, i), _zero(v, variant, strip, i, variant.mixed)
    )


def decoder(v: Vectors, variant: Variant, strip: Strip) -> Decoder:
    """The strip's weights, with zero points and scales applied. LLVM merges repeated work."""
    if not variant.scales_table:
        unscaled = unscaled_decoder(v, variant, strip)
        return lambda i: v.fmul(unscaled(i), per_chunk(v, variant, strip.scale, i, variant.mixed))
    (words,) = _nibbles(v, variant, strip)

    def table(i: int) -> Value:
        values = v.fsub(_levels(v, variant), _zero(v, variant, strip, i, False))
        return v.fmul(values, per_chunk(v, variant, strip.scale, i, False))

    def pairs(j: int) -> Value:
        """The index has a fifth bit, which picks the table of the first or last 16 columns."""
        halves = table(2 * j + 1), table(2 * j)
        both = v.call("llvm.x86.avx512bf16.cvtne2ps2bf16.512", lanes(BF16, 32), *halves)
        index = v.lshr(v.b.bitcast(words, lanes(I16, 32)), 4 * j)
        if variant.mixed:
            index = v.or_(v.and_(index, 15), [0] * 16 + [16] * 16)
        both = v.b.bitcast(both, index.type)
        return v.call("llvm.x86.avx512.permvar.hi.512", index.type, both, index)

    return pairs if variant.pairs else lambda i: _permute(v, table(i), words, i)
