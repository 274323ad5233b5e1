"""The cache's GPU kernels. A row is one head of one sequence; `F` is a `CacheConstants`.

Matmuls take float16 operands, which hold every code exactly, and scales are applied outside them.
"""

# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl

from qregistry.kernels.cuda.attention import LOWEST, TINY, merge_parts, online_softmax, store_parts
from qregistry.kernels.cuda.floats import INTEGER_MAGIC, round_magnitude, to_bits
from qregistry.kernels.cuda.hadamard import hadamard


@triton.jit
def _channels(F: tl.constexpr):
    channel = tl.arange(0, F.padded)[None, :]
    return channel, channel < F.size


@triton.jit
def _table(Table, head, F: tl.constexpr):
    channel, real = _channels(F)
    first = Table + head * (2 * F.size) + channel
    return tl.load(first, real, 1.0), tl.load(first + F.size, real, 0.0)


@triton.jit
def _rotate(x, F: tl.constexpr):
    return hadamard(x, tl.constexpr(F.stages), True) * F.norm


@triton.jit
def _reflect(x, mirror):
    return x - tl.sum(x * mirror, 1, keep_dims=True) * mirror


@triton.jit
def restore(x, Table, head, F: tl.constexpr):
    step, second = _table(Table, head, F)
    return (_rotate(_reflect(x, second), F) if F.fields else x - second) * step


@triton.jit
def _encode(x, F: tl.constexpr):
    """As `Element.round` and `Element.encode` do; the codes are the results' low bits."""
    x = tl.minimum(tl.maximum(x, F.lowest), F.highest)
    if F.is_float:
        _, codes = round_magnitude(tl.abs(x), 3, -6)
        codes |= (to_bits(x) >> 24) & 128
    else:
        codes = to_bits(x + INTEGER_MAGIC)
    if F.bits == 4:
        low, high = tl.split(tl.reshape(codes, (x.shape[0], x.shape[1] // 2, 2)))
        codes = low & 15 | high << 4
    return codes.to(tl.uint8)


@triton.jit
def _bytes(Codes, token, inside, F: tl.constexpr):
    byte = tl.arange(0, F.padded * F.bits // 8)[None, :]
    return Codes + token[:, None] * F.width + byte, inside[:, None] & (byte < F.width)


@triton.jit
def _decode(Codes, token, inside, F: tl.constexpr):
    """Codes over `F.gain` as float16. Placing bits is faster than converting an integer."""
    pointers, real = _bytes(Codes, token, inside, F)
    octets = tl.load(pointers, real, 0)
    codes = octets.to(tl.uint16)
    if F.is_float and F.gain == 1:
        values = octets.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    elif F.is_float:
        values = ((codes + (codes & 128)) << 7).to(tl.float16, bitcast=True)
    elif F.bits == 8:
        values = (codes ^ 0x6480).to(tl.float16, bitcast=True) - 1152.0
    else:
        codes = tl.interleave(codes & 15, codes >> 4)
        values = (codes ^ 0x6408).to(tl.float16, bitcast=True) - 1032.0
    return values


@triton.jit
def _fields(Fields, token, inside, F: tl.constexpr):
    """Each token's scale and offset [1, tokens], in bfloat16."""
    token, inside = token[None, :], inside[None, :]
    scale, offset = tl.full(token.shape, 1, tl.bfloat16), tl.zeros(token.shape, tl.bfloat16)
    if F.fields:
        scale = tl.load(Fields + token * F.fields, inside, 0.0)
    if F.fields == 2:
        offset = tl.load(Fields + token * 2 + 1, inside, 0.0)
    return scale, offset


@triton.jit
def pack(x, Codes, Fields, Table, head, token, inside, F: tl.constexpr):
    """Store the tokens x [tokens, padded], whose padding is zero."""
    _, real = _channels(F)
    step, second = _table(Table, head, F)
    x = tl.div_rn(x.to(tl.float32), step)
    if F.fields:
        x = _reflect(_rotate(x, F), second)
        low = tl.min(tl.where(real, x, -LOWEST), 1)
        high = tl.max(tl.where(real, x, LOWEST), 1)
        offset = tl.zeros(low.shape, tl.float32)
        if F.fields == 2:
            rounded = (low - F.lowest * ((high - low) / (F.highest - F.lowest))).to(tl.bfloat16)
            tl.store(Fields + token * 2 + 1, rounded, inside)
            offset = rounded.to(tl.float32)
        scale = tl.maximum((high - offset) / F.highest, (low - offset) / F.lowest)
        scale = tl.maximum(scale, TINY).to(tl.bfloat16)
        tl.store(Fields + token * F.fields, scale, inside)
        x = tl.div_rn(x - offset[:, None], scale.to(tl.float32)[:, None])
    else:
        x += second
    pointers, wanted = _bytes(Codes, token, inside, F)
    tl.store(pointers, _encode(x, F), wanted)


@triton.jit
def _place(count, TILE: tl.constexpr):
    """This program's row and tokens, where the grid's first axis holds every tile of every row."""
    tiles = tl.cdiv(count, TILE)
    t = tl.program_id(0) % tiles * TILE + tl.arange(0, TILE)
    return (tl.program_id(0) // tiles).to(tl.int64), t


@triton.jit
def append(
    Keys, KeyFields, KeyTable, Values, ValueFields, ValueTable, heads, capacity, stop, count,
    NewKeys, NewValues, F: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    row, t = _place(count, TILE)
    head, source, token = row % heads, row * count + t, row * capacity + stop + t
    channel, real = _channels(F)
    at, wanted = source[:, None] * F.size + channel, (t < count)[:, None] & real
    if tl.program_id(1) == 0:
        keys = tl.load(NewKeys + at, wanted, 0.0)
        pack(keys, Keys, KeyFields, KeyTable, head, token, t < count, F)
    else:
        values = tl.load(NewValues + at, wanted, 0.0)
        pack(values, Values, ValueFields, ValueTable, head, token, t < count, F)


@triton.jit
def read(
    Codes, Fields, Table, heads, capacity, start, count, Out, F: tl.constexpr, TILE: tl.constexpr
):
    row, t = _place(count, TILE)
    token = row * capacity + start + t
    scale, offset = _fields(Fields, token, t < count, F)
    channel, real = _channels(F)
    x = _decode(Codes, token, t < count, F).to(tl.float32) * F.gain
    x = x * tl.trans(scale).to(tl.float32) + tl.trans(offset).to(tl.float32)
    x = restore(x, Table, row % heads, F)
    tl.store(Out + (row * count + t)[:, None] * F.size + channel, x, (t < count)[:, None] & real)


@triton.jit
def meet(q, KeyTable, head, F: tl.constexpr):
    """Scaled float32 queries as the codes meet them: in float16, their units, and their sums."""
    step, mirror = _table(KeyTable, head, F)
    q *= step  # a static zero point adds the same to every logit
    if F.fields:
        q = _reflect(_rotate(q, F), mirror)
    unit = tl.maximum(tl.max(tl.abs(q), 1), TINY)
    return (q / unit[:, None]).to(tl.float16), unit, tl.sum(q, 1)


@triton.jit
def fields_of(KeyFields, ValueFields, t, inside, F: tl.constexpr):
    key_scale, key_offset = _fields(KeyFields, t, inside, F)
    scale, offset = _fields(ValueFields, t, inside, F)
    return key_scale, key_offset, scale, offset


@triton.jit
def attend_tile(queries, Keys, Values, fields, t, inside, bias, top, total, out, F: tl.constexpr):
    """The new `top`, `total` and `out`, for `meet`'s queries over more tokens."""
    q, unit, whole = queries
    key_scale, key_offset, scale, offset = fields
    logits = tl.dot(q, tl.trans(_decode(Keys, t, inside, F))) * (unit * F.gain)[:, None]
    logits *= key_scale.to(tl.float32)
    if F.fields == 2:
        logits += whole[:, None] * key_offset.to(tl.float32)
    weights, decay, top, total = online_softmax(logits + bias, top, total)
    out *= decay[:, None]
    if F.fields == 2:
        out += tl.sum(weights * offset.to(tl.float32), 1, keep_dims=True)
    weights *= scale.to(tl.float32)
    peak = tl.maximum(tl.max(weights, 1), TINY)[:, None]
    tile = tl.dot((weights / peak).to(tl.float16), _decode(Values, t, inside, F))
    return top, total, out + tile * (peak * F.gain)


@triton.jit
def _masks(Keep, keeps, Bias, biases, t):
    t = t[None, :]
    return tl.load(Keep + t, t < keeps, 1), tl.load(Bias + t, t < biases, 0.0)


@triton.jit
def attend(
    Keys, KeyFields, KeyTable, Values, ValueFields, heads, capacity, start, count, span, Queries,
    factor, Keep, keeps, Bias, biases, mask_stride, Sums, Stats,
    F: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """A row's queries over `span` of its tokens. `keeps` and `biases` are `count` or 0."""
    row, member = tl.program_id(0).to(tl.int64), tl.arange(0, F.members)
    channel, real = _channels(F)
    query, wanted = row * F.group + member, member < F.group
    q = tl.load(Queries + query[:, None] * F.size + channel, wanted[:, None] & real, 0.0)
    queries = meet(q.to(tl.float32) * factor, KeyTable, row % heads, F)

    # Pointers move to the row once, so that the loop's offsets fit in 32 bits.
    first = row * capacity + start
    Keys, Values = Keys + first * F.width, Values + first * F.width
    KeyFields, ValueFields = KeyFields + first * F.fields, ValueFields + first * F.fields
    Keep, Bias = Keep + row // heads * mask_stride, Bias + row // heads * mask_stride
    top, total = tl.full(member.shape, LOWEST, tl.float32), tl.zeros(member.shape, tl.float32)
    out = tl.zeros(q.shape, tl.float32)
    begin = tl.program_id(1) * span
    t = begin + tl.arange(0, TILE)
    next_fields = fields_of(KeyFields, ValueFields, t, t < count, F)
    next_masks = _masks(Keep, keeps, Bias, biases, t)
    for base in range(begin, tl.minimum(begin + span, count), TILE):
        t = base + tl.arange(0, TILE)
        # Triton prefetches only the codes, so the small loads are made a tile early.
        fields = next_fields
        keep, bias = next_masks
        next_fields = fields_of(KeyFields, ValueFields, t + TILE, t + TILE < count, F)
        next_masks = _masks(Keep, keeps, Bias, biases, t + TILE)
        bias = tl.where((t[None, :] < count) & (keep != 0), bias.to(tl.float32), float("-inf"))
        top, total, out = attend_tile(
            queries, Keys, Values, fields, t, t < count, bias, top, total, out, F
        )

    part = query * tl.num_programs(1) + tl.program_id(1)
    store_parts(Sums, Stats, part, wanted, out, top, total, F.size)


@triton.jit
def merge(Sums, Stats, Table, heads, splits, Out, F: tl.constexpr, TILE: tl.constexpr):
    query = tl.program_id(0).to(tl.int64)
    channel, real = _channels(F)
    out = merge_parts(Sums, Stats, query, splits, F.size, F.padded, TILE)
    out = restore(out, Table, query // F.group % heads, F)
    tl.store(Out + query * F.size + channel, out, real)
