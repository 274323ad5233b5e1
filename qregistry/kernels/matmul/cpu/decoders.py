"""Packed codes to float32 vectors: all that the CPU kernel knows about each number format.

A strip of 128 weights becomes eight vectors. Vectors 2j and 2j + 1 cover columns 32j to 32j + 31:
the even and the odd ones for 4-bit codes, else the first and the second half. With `pairs` it
becomes four vectors of 32 bfloat16 values, in order.
"""

from collections.abc import Callable
from typing import NamedTuple

from qregistry.kernels.cpu import host
from qregistry.kernels.cpu.vectors import BF16, F32, I8, I16, I32, LANES, Value, Vectors, lanes
from qregistry.numerics.elements import E2M1


class Variant(NamedTuple):
    """What the generated code depends on."""

    codes: str  # a key of DECODERS, or `table`
    chunk: int  # columns per scale within a strip
    zero_point: bool
    avx512: bool
    pairs: bool  # 4-bit codes meet bfloat16 inputs as bfloat16, two products to an instruction
    levels: tuple[float, ...] = ()  # of a table

    @property
    def bits(self) -> int:
        return {"int4": 4, "e2m1": 4, "table": 4, "ccq": 2}.get(self.codes, 8)

    @property
    def gain(self) -> float:
        """What the scales must be multiplied by, as small floats are decoded through float16."""
        return {"e4m3": 2.0**8, "e2m1": 1.0 if self.avx512 else 2.0**14}.get(self.codes, 1.0)


class Strip(NamedTuple):
    """One row's strip: the address of its codes, and of its first scale, zero and code map."""

    codes: Value
    scale: Value
    zero: Value
    code_map: Value


Decoder = Callable[[int], Value]  # the vector's number to its values
CHUNK_BYTES = 64 * 4  # from one chunk's float32 scales to the next


def _int4(v: Vectors, strip: Strip) -> Decoder:
    words = v.load(lanes(I32), strip.codes)
    halves = [v.b.bitcast(v.and_(v.lshr(words, s), 0x0F0F0F0F), lanes(I8, 64)) for s in (0, 4)]

    def vector(i: int) -> Value:
        byte, half = divmod(_nibble(i), 2)
        order = [4 * (at // 4) + byte if at % 4 == 0 else 64 for at in range(64)]
        return v.to_float(v.b.bitcast(v.shuffle(halves[half], lanes(I8, 64)(0), order), lanes(I32)))

    return vector


def _e2m1(v: Vectors, strip: Strip) -> Decoder:
    words = v.load(lanes(I16, 32), strip.codes)

    def vector(i: int) -> Value:
        top = v.shl(words, 12 - 4 * (i // 2))
        halves = v.and_(v.ashr(top, 3), -0x7200)  # 0x8E00: the sign, then three bits at 11..9
        return v.from_half(v.shuffle(halves, halves, range(i % 2, 32, 2)))

    return vector


def _table(v: Vectors, strip: Strip, levels: tuple[float, ...]) -> Decoder:
    """Without AVX-512, eight codes at a time are looked up in both halves of the table."""
    eight = lanes(F32, 8)

    def look_up(table: Value, codes: Value) -> Value:
        if "+avx2" in host.features():
            return v.call("llvm.x86.avx2.permps", eight, table, codes)
        found = eight(None)
        for lane in map(I32, range(8)):
            code = v.and_(v.b.extract_element(codes, lane), 7)
            found = v.b.insert_element(found, v.b.extract_element(table, code), lane)
        return found

    def half_vector(i: int, offset: int) -> Value:
        words = v.load(lanes(I32, 8), v.add(strip.codes, offset))
        codes = v.lshr(words, 4 * _nibble(i))
        low, high = (look_up(eight(list(half)), codes) for half in (levels[:8], levels[8:]))
        return v.b.select(v.b.icmp_signed("<", v.shl(codes, 28), codes.type(0)), high, low)

    return lambda i: v.shuffle(half_vector(i, 0), half_vector(i, 32), range(LANES))


def _bytes(v: Vectors, strip: Strip, i: int, kind: object) -> Value:
    return v.b.sext(v.load(lanes(I8), v.add(strip.codes, i * LANES)), lanes(kind))


def _int8(v: Vectors, strip: Strip) -> Decoder:
    return lambda i: v.to_float(_bytes(v, strip, i, I32))


def _e4m3(v: Vectors, strip: Strip) -> Decoder:
    return lambda i: v.from_half(v.and_(v.shl(_bytes(v, strip, i, I16), 7), -0x4001))  # 0xBFFF


def _ccq(v: Vectors, strip: Strip) -> Decoder:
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


DECODERS = {"int4": _int4, "e2m1": _e2m1, "int8": _int8, "e4m3": _e4m3, "ccq": _ccq}


def _nibble(i: int) -> int:
    """Which nibble of each 32-bit lane vector `i` is."""
    return i // 2 + 4 * (i % 2)


def decoder(v: Vectors, variant: Variant, strip: Strip) -> Decoder:
    """The strip's weights, with zero points and scales applied. LLVM merges repeated work."""
    mixed = variant.bits == 4 and variant.chunk == 16  # each vector spans two chunks

    def per_chunk(address: Value, i: int, mixed: bool) -> Value:
        if not mixed:
            return v.broadcast(v.add(address, i * LANES // variant.chunk * CHUNK_BYTES))
        low, high = (per_chunk(address, i & ~1 | half, False) for half in (0, 1))
        return v.shuffle(low, high, [*range(8), *range(24, 32)])

    def scaled(values: Value, i: int, mixed: bool = False) -> Value:
        if variant.zero_point:
            values = v.fsub(values, per_chunk(strip.zero, i, mixed))
        elif variant.codes == "int4":
            values = v.fsub(values, 8.0)
        return v.fmul(values, per_chunk(strip.scale, i, mixed))

    if variant.bits != 4 or not variant.avx512:
        levels = variant.levels
        raw = _table(v, strip, levels) if levels else DECODERS[variant.codes](v, strip)
        return lambda i: scaled(raw(i), i, mixed)

    # One permute looks up a vector of codes in a table, which is scaled once for the whole chunk.
    values = E2M1.table.tolist() if variant.codes == "e2m1" else variant.levels or range(16)
    table = lanes(F32)(list(values))
    words = v.load(lanes(I16, 32) if variant.pairs else lanes(I32), strip.codes)

    def floats(i: int) -> Value:
        values, index = table if mixed else scaled(table, i), v.lshr(words, 4 * _nibble(i))
        values = v.call("llvm.x86.avx512.permvar.sf.512", values.type, values, index)
        return scaled(values, i, mixed) if mixed else values

    def pairs(j: int) -> Value:
        """The index has a fifth bit, which picks the table of the first or last 16 columns."""
        halves = scaled(table, 2 * j + 1), scaled(table, 2 * j)
        both = v.call("llvm.x86.avx512bf16.cvtne2ps2bf16.512", lanes(BF16, 32), *halves)
        index = v.lshr(words, 4 * j)
        if mixed:
            index = v.or_(v.and_(index, 15), [0] * 16 + [16] * 16)
        both = v.b.bitcast(both, words.type)
        return v.call("llvm.x86.avx512.permvar.hi.512", words.type, both, index)

    return pairs if variant.pairs else floats
