"""From stored codes and scales to operands. Triton and Gluon kernels call the same functions.

A quarter is 32 columns of a strip: nibble J of 32 words, or 32 bytes. Codes of 2, 3, 5 and 6 bits
are first moved to the low bits of a word each. `F` is a `MatmulConstants`.
"""

# mypy: disable-error-code="no-untyped-def, annotation-unchecked, assignment, misc"

import triton
import triton.language as tl

from qregistry.kernels.cuda.floats import decode_e4m3, decode_e8m0


@triton.constexpr_function
def _bits_of(value, half):
    """A power of two as two 16-bit floats in a word."""
    exponent = int(value * 256).bit_length() - 9
    return hex(0x10001 * ((15 + exponent) << 10 if half.is_fp16() else (127 + exponent) << 7))


@triton.constexpr_function
def _window_ptx(j, F):
    """Rotate quarter j's codes from words $1 and $2 of their bit planes, given $3 = column // 8.

    Nibble j of a rotated word has the code's bits. The fifth and sixth go to the next nibble up,
    so that even and odd quarters each share one merged word.
    """
    low, high = F.words // 8, F.high_words // 8
    text = f".reg .b32 t, u, s; and.b32 s, $3, {4 - low};"
    if not high:
        return f"{{{text} add.u32 s, s, {4 * j}; shf.r.wrap.b32 $0, $1, $1, s;}}"
    mask = "0x33333333" if low == 2 else ("0x0f0f0f0f", "0xf0f0f0f0")[j % 2]
    text += f"shf.r.wrap.b32 t, $1, $1, s; and.b32 s, $3, {4 - high}; add.u32 s, s, {32 - low};"
    text += f"shf.r.wrap.b32 u, $2, $2, s; lop3.b32 t, t, u, {mask}, 0xe4;"
    return f"{{{text} shf.r.wrap.b32 $0, t, t, {4 * j};}}"


@triton.constexpr_function
def _half_ptx(j, magic, one, pack, F):
    """Two 16-bit floats per register, exact. The last operand is added to integers, whose bits lie
    in the mantissa of `magic`, and multiplies floats, whose bits lie in the lowest binades."""
    element, fp16 = F.element, F.half.is_fp16()
    fma = f"fma.rn.{'f16' if fp16 else 'bf16'}x2"
    text = f".reg .b32 t, u, one, nil; mov.b32 one, {one}; mov.b32 nil, 0x80008000;"
    if element in ("uint", "ccq"):
        mask = hex(0x10001 * (2 * F.offset - 1))
        text += f"shr.b32 t, $1, {4 * j}; lop3.b32 t, t, {mask}, {magic}, 0xea;"
        return f"{{{text} {fma} $0, t, one, $2;}}"
    if element == "e2m1":
        shift = (9 if fp16 else 6) - 4 * j
        text += f"{'shl' if shift > 0 else 'shr'}.b32 t, $1, {abs(shift)};"
        text += f"shl.b32 u, $1, {12 - 4 * j}; and.b32 u, u, 0x80008000;"
        text += f"lop3.b32 t, t, {'0x0e000e00' if fp16 else '0x01c001c0'}, u, 0xea;"
        return f"{{{text} {fma} $0, t, $2, nil;}}"
    for i in range(pack // 2):  # the input register's first `pack` bytes, two at a time
        out, term = f"${i}", f"${pack // 2 + 1 + i}"
        text += f"prmt.b32 t, ${pack // 2}, 0, {('0x9180', '0xb3a2')[i]};"  # extends their signs
        if element == "e4m3":
            shift, mask = (7, "0xbf80bf80") if fp16 else (4, "0x87f087f0")
            text += f"shl.b32 t, t, {shift}; and.b32 t, t, {mask}; {fma} {out}, t, {term}, nil;"
        elif fp16:
            text += f"lop3.b32 t, t, 0x00ff00ff, {magic} | 0x00800080, 0x6a;"
            text += f"{fma} {out}, t, one, {term};"
        else:  # bfloat16 has room for seven bits; the eighth doubles what is subtracted
            text += f"lop3.b32 u, t, 0x00800080, {magic} | 0x80008000, 0xea;"
            text += f"lop3.b32 t, t, 0x007f007f, {magic}, 0xea; {fma} {out}, t, one, u;"
            if F.zero_point:
                text += f"{fma} {out}, {out}, one, {term};"
    return f"{{{text}}}"


@triton.constexpr_function
def _byte_ptx(j, F):
    """Four integers as bytes. Adding $3 gives 128 + value; as E4M3, 0 to 15 are evenly spaced."""
    text = f".reg .b32 t, u, sign; prmt.b32 t, $1, $2, {'0x6420' if j < 2 else '0x7531'};"
    mask = hex(0x1010101 * (2 * F.offset - 1))
    text += f"shr.b32 t, t, {j % 2 * 4}; and.b32 t, t, {mask}; add.u32 t, t, $3;"
    if F.operand.is_int():
        return f"{{{text} xor.b32 $0, t, 0x80808080;}}"
    text += "prmt.b32 sign, t, 0, 0xba98; sub.u32 u, 0x01010100, t; xor.b32 t, t, 0x80808080;"
    return f"{{{text} lop3.b32 $0, sign, t, u, 0xca;}}"


@triton.constexpr_function
def _table_ptx(j, F):
    """Four nibbles as 16-bit floats. `prmt` picks four of eight bytes, so the values' low and high
    bytes are looked up apart, in both halves of the table, and each code's top bit then chooses."""
    text = ".reg .b32 t, u, half, low, high;"
    text += "shr.b32 t, $2, 4; mov.b32 u, $3;" if j % 2 else "mov.b32 t, $2; shl.b32 u, $3, 4;"
    text += f"lop3.b32 t, t, u, 0x0f0f0f0f, 0xe4; prmt.b32 t, t, 0, {'0x20' if j < 2 else '0x31'};"
    text += "shr.b32 half, t, 1; lop3.b32 half, half, 0x4444, 0x3210, 0xea; and.b32 t, t, 0x7777;"
    for name, words in zip(("low", "high"), F.level_bytes, strict=True):
        a, b, c, d = (hex(word) for word in words)
        text += f"prmt.b32 {name}, {a}, {b}, t; prmt.b32 u, {c}, {d}, t;"
        text += f"prmt.b32 {name}, {name}, u, half;"
    return f"{{{text} prmt.b32 $0, low, high, 0x6240; prmt.b32 $1, low, high, 0x7351;}}"


@triton.constexpr_function
def _level(code, F):
    return F.levels[code]


@triton.constexpr_function
def _times_ptx(half):
    kind = "f16" if half.is_fp16() else "bf16"
    return f"{{.reg .b32 nil; mov.b32 nil, 0x80008000; fma.rn.{kind}x2 $0, $1, $2, nil;}}"


@triton.constexpr_function
def _magic(half):
    """The power of two from which this type counts in ones."""
    return 1024.0 if half.is_fp16() else 128.0


@triton.constexpr_function
def _offset(magic, F):
    """What the PTX leaves on top of an integer's value."""
    if F.element == "int8":
        return magic + 128 if F.half.is_fp16() else 0.0
    return magic + F.offset


@triton.constexpr_function
def _rebias(element, half):
    """A small float's value over what its bits mean in the lowest binades of `half`."""
    return 2.0 ** ((15 if half.is_fp16() else 127) - (1 if element == "e2m1" else 7))


@triton.jit
def table_value(codes, FIRST: tl.constexpr, BIT: tl.constexpr, F: tl.constexpr):
    """The float32 level of each code, chosen by BIT and the bits below it, from FIRST on."""
    if BIT == 0:
        value = tl.cast(_level(FIRST, F), tl.float32)
    else:
        upper = table_value(codes, FIRST + BIT, BIT // 2, F)
        value = tl.where((codes & BIT) != 0, upper, table_value(codes, FIRST, BIT // 2, F))
    return value


@triton.jit
def scale_value(stored, F: tl.constexpr):
    if F.scale == "e4m3":
        value = decode_e4m3(stored)
    elif F.scale == "e8m0":
        value = decode_e8m0(stored)
    else:
        value = stored.to(tl.float32)
    return value


@triton.jit
def scale_term(stored, F: tl.constexpr):
    """A stored scale as `decode` takes it."""
    FACTOR: tl.constexpr = F.prescale * (_rebias(F.element, F.half) if F.folded else 1.0)
    return (scale_value(stored, F) * FACTOR).to(F.operand)


@triton.jit
def zero_term(zero, F: tl.constexpr):
    """A zero point as `decode` takes it."""
    if F.eight_bit:
        term = tl.cast(128 - F.offset - zero, tl.int8)
    else:
        OFFSET: tl.constexpr = _offset(_magic(F.half), F)
        term = ((tl.cast(zero, tl.float32) + OFFSET) * -F.unit).to(F.half)
    return term


@triton.jit
def decode(codes, J: tl.constexpr, zero, scale, F: tl.constexpr):
    """Quarter J as operands. `zero` and `scale` are terms, or None where `F` needs none."""
    if F.direct:
        values = codes.to(F.operand, bitcast=True)
    else:
        if F.folded:
            term = scale
        elif F.element == "table":
            term = None
        elif F.element == "e2m1" or F.element == "e4m3":
            term = tl.cast(_rebias(F.element, F.half) * F.unit, F.half)
        elif F.zero_point:
            term = zero
        else:
            term = zero_term(0, F)
        values = _convert(codes, J, term, F)
        if F.prescale != 0 and not F.folded:
            if F.operand == tl.float32:
                values *= scale
            else:
                PTX: tl.constexpr = _times_ptx(F.half)
                values = tl.inline_asm_elementwise(PTX, "=r,r,r", [values, scale], F.half, True, 2)
    return values


@triton.jit
def _convert(codes, J: tl.constexpr, term, F: tl.constexpr):
    NIBBLE: tl.constexpr = J if F.bits == 4 else 0
    if F.eight_bit:
        BYTES: tl.constexpr = _byte_ptx(NIBBLE, F)
        values = tl.inline_asm_elementwise(BYTES, "=r,r,r,r", [codes, term], tl.int8, True, 4)
    elif F.element == "table" and F.operand == tl.float32:  # 16 bits would round its values
        values = table_value(codes >> (4 * J), 0, 8, F) * F.unit
    elif F.element == "table":
        LOOKUP: tl.constexpr = _table_ptx(J, F)
        values = tl.inline_asm_elementwise(LOOKUP, "=r,=r,r,r", [codes], F.half, True, 4)
    else:
        MAGIC: tl.constexpr = _bits_of(_magic(F.half) * F.unit, F.half)
        ONE: tl.constexpr = _bits_of(1, F.half)
        PACK: tl.constexpr = 32 // codes.dtype.primitive_bitwidth
        PTX: tl.constexpr = _half_ptx(NIBBLE, MAGIC, ONE, PACK, F)
        REGISTERS: tl.constexpr = "=r,r,r" if PACK == 2 else "=r,=r,r,r,r"
        values = tl.inline_asm_elementwise(PTX, REGISTERS, [codes, term], F.half, True, PACK)
    return values.to(F.operand, bitcast=F.eight_bit)


@triton.jit
def window(words, J: tl.constexpr, k, F: tl.constexpr):
    """Quarter J's codes as `decode` takes them, from a word of each bit plane for each column `k`.

    A thread must hold pairs of neighbouring columns.
    """
    if F.bits == 4:
        codes = words[0]
    else:
        PTX: tl.constexpr = _window_ptx(J, F)
        arguments = words[0], words[len(words) - 1], (k // 8).to(tl.int16)
        codes = tl.inline_asm_elementwise(PTX, "=r,r,r,r", arguments, tl.int16, True, 2)
    return codes


@triton.jit
def load_codes(W, tile, strip, n, J: tl.constexpr, F: tl.constexpr):
    """Quarter J's unsigned codes for rows `n` of a tile, from bit planes, in any layout."""
    column = J * 32 + tl.arange(0, 32)[None, :]
    first = W + (tile * F.strips + strip) * F.stride
    codes = _field(first, n, column, F.words)
    if F.high_words != 0:
        codes |= _field(first + 64 * F.words, n, column, F.high_words) << F.words // 8
    return codes.to(tl.int16)


@triton.jit
def _field(first, n, column, WORDS: tl.constexpr):
    BITS: tl.constexpr = WORDS // 8
    words = tl.load(first + (n * WORDS + tl.arange(0, 32)[None, :] % WORDS))
    return (words >> column // WORDS * BITS) & (1 << BITS) - 1


@triton.jit
def ccq_windows(codes, slope, offset):
    """CCQ bytes [..., n] as int16 [..., n, 2, 2], whose low six bits are the next four codes."""
    # `mul.rn` is never fused with the addition, which could change the word.
    product = tl.inline_asm_elementwise(
        "mul.rn.f32 $0, $1, $2;", "=f,f,f", [codes.to(tl.float32), slope], tl.float32, True, 1
    )
    word = tl.floor(product + offset + 0.5).to(tl.int32)
    return tl.join(tl.join(word >> 9, word >> 3), tl.join(word >> 6, word)).to(tl.int16)


@triton.jit
def load_groups(P, tile, strip, rows, WANTED: tl.constexpr, F: tl.constexpr):
    """A strip's stored scales or zero points for rows of a tile: a tuple, by column."""
    found = ()
    if WANTED:
        first = tile.to(tl.int64) * F.chunks + (strip * F.parts if F.grouped else 0)
        pointers = P + first * F.scale_rows + rows % F.scale_rows
        for part in tl.static_range(tl.constexpr(F.parts)):
            found += (tl.load(pointers + part * F.scale_rows),)
    return found


@triton.jit
def of_quarter(groups, J: tl.constexpr, k):
    """The results of `load_groups` that belong to the columns `k` of quarter J."""
    if len(groups) == 8:
        picked = tl.where(k < 16, groups[2 * J], groups[2 * J + 1])
    else:
        picked = groups[J * len(groups) // 4]
    return picked


@triton.jit
def quarter(codes, J: tl.constexpr, zeros, scales, k, F: tl.constexpr):
    """`decode`, given the results of `load_groups` and the quarter's column numbers `k`."""
    zero = zero_term(of_quarter(zeros, J, k), F) if F.zero_point else None
    scale = scale_term(of_quarter(scales, J, k), F) if F.prescale != 0 else None
    return decode(codes, J, zero, scale, F)


@triton.jit
def span_scale(J: tl.constexpr, scales, XS, strip, rows, M, F: tl.constexpr):
    """The factor on an 8-bit product that includes quarter J."""
    factor = scale_value(scales[J * F.parts // 4], F) if F.grouped else 1.0
    if F.input_group != 0:
        group = tl.cast((strip * 128 + J * 32) // F.input_group, tl.int64)
        factor = factor * tl.load(XS + group * ((M + 3) // 4 * 4) + rows)
    return factor


@triton.jit
def row_terms(S, SECOND, BIAS, expert, n, N, F: tl.constexpr):
    """The factor and the addend that turn the sums of outputs `n` into results."""
    own, n = tl.maximum(expert, 0).to(tl.int64), tl.minimum(n, N - 1)
    row = own * ((N + 63) // 64 * 64) + n
    factor, bias = F.gain, 0.0
    if BIAS is not None:  # it may still be null: one binary serves layers with and without
        bias = tl.load(BIAS + own * N + n, mask=BIAS.to(tl.int64) != 0, other=0.0).to(tl.float32)
    if not F.grouped:
        factor *= scale_value(tl.load(S + row // (64 // F.scale_rows)), F)
    if F.second_scale:
        factor *= tl.load(SECOND + row)
    return factor, bias
