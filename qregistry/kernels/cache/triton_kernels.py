"""The cache's GPU kernels. A row is one head of one sequence; `F` is a `CacheConstants`.

Products take float16 operands, which hold every code exactly, and scales are applied outside them.
"""

# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl

TINY = tl.constexpr(2.0**-126)
LOWEST = tl.constexpr(-3.4e38)  # stands for the largest logit until there is one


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
def _butterfly(x, distance: tl.constexpr):
    pairs = tl.reshape(x, (x.shape[0] * x.shape[1] // (2 * distance), 2, distance))
    first = tl.arange(0, 2)[None, :, None] == 0
    total = tl.sum(pairs, 1, keep_dims=True)
    difference = tl.sum(tl.where(first, pairs, -pairs), 1, keep_dims=True)
    return tl.reshape(tl.where(first, total, difference), x.shape)


@triton.jit
def _rotate(x, F: tl.constexpr):
    for stage in tl.static_range(tl.constexpr(F.stages)):
        x = _butterfly(x, 1 << stage)
    return x * F.norm


@triton.jit
def _reflect(x, mirror):
    return x - tl.sum(x * mirror, 1, keep_dims=True) * mirror


@triton.jit
def _restore(x, Table, head, F: tl.constexpr):
    step, second = _table(Table, head, F)
    return (_rotate(_reflect(x, second), F) if F.fields else x - second) * step


@triton.jit
def _encode(x, F: tl.constexpr):
    """As `Element.round` and `Element.encode` do; the codes are the results' low bits."""
    x = tl.minimum(tl.maximum(x, F.lowest), F.highest)
    if F.is_float:
        bits = x.to(tl.int32, bitcast=True)
        magic = tl.maximum(bits & 0x7F800000, 121 << 23) + (20 << 23)
        steps = (tl.abs(x) + magic.to(tl.float32, bitcast=True)).to(tl.int32, bitcast=True) - magic
        codes = steps + (((magic >> 23) - 141) << 3) | (bits >> 24) & 128
    else:
        codes = (x + 12582912.0).to(tl.int32, bitcast=True)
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
def _store(New, Codes, Fields, Table, head, source, token, inside, F: tl.constexpr):
    channel, real = _channels(F)
    x = tl.load(New + source[:, None] * F.size + channel, inside[:, None] & real, 0.0)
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
    if tl.program_id(1) == 0:
        _store(NewKeys, Keys, KeyFields, KeyTable, head, source, token, t < count, F)
    else:
        _store(NewValues, Values, ValueFields, ValueTable, head, source, token, t < count, F)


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
    x = _restore(x, Table, row % heads, F)
    tl.store(Out + (row * count + t)[:, None] * F.size + channel, x, (t < count)[:, None] & real)


@triton.jit
def _beside(KeyFields, ValueFields, Keep, keeps, Bias, biases, t, count, F: tl.constexpr):
    key_scale, key_offset = _fields(KeyFields, t, t < count, F)
    scale, offset = _fields(ValueFields, t, t < count, F)
    t = t[None, :]
    keep, bias = tl.load(Keep + t, t < keeps, 1), tl.load(Bias + t, t < biases, 0.0)
    return key_scale, key_offset, scale, offset, keep, bias


@triton.jit
def attend(
    Keys, KeyFields, KeyTable, Values, ValueFields, heads, capacity, start, count, span, Queries,
    factor, Keep, keeps, Bias, biases, mask_stride, Parts, F: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """A row's queries over `span` of its tokens. `keeps` and `biases` are `count` or 0.

    A part is [size + 2] for each query: weighted values, the weights' sum, the largest logit.
    """
    row, member = tl.program_id(0).to(tl.int64), tl.arange(0, F.members)
    channel, real = _channels(F)
    query, wanted = row * F.group + member, member < F.group
    q = tl.load(Queries + query[:, None] * F.size + channel, wanted[:, None] & real, 0.0)
    step, mirror = _table(KeyTable, row % heads, F)
    q = q.to(tl.float32) * step * factor  # a static zero point adds the same to every logit
    if F.fields:
        q = _reflect(_rotate(q, F), mirror)
    whole, unit = tl.sum(q, 1), tl.maximum(tl.max(tl.abs(q), 1), TINY)
    q = (q / unit[:, None]).to(tl.float16)

    # Pointers move to the row once, so that the loop's offsets fit in 32 bits.
    first = row * capacity + start
    Keys, Values = Keys + first * F.width, Values + first * F.width
    KeyFields, ValueFields = KeyFields + first * F.fields, ValueFields + first * F.fields
    Keep, Bias = Keep + row // heads * mask_stride, Bias + row // heads * mask_stride
    top, total = tl.full(unit.shape, LOWEST, tl.float32), tl.zeros(unit.shape, tl.float32)
    shift, out = tl.zeros(unit.shape, tl.float32), tl.zeros(q.shape, tl.float32)
    begin = tl.program_id(1) * span
    t = begin + tl.arange(0, TILE)
    ahead = _beside(KeyFields, ValueFields, Keep, keeps, Bias, biases, t, count, F)
    for base in range(begin, tl.minimum(begin + span, count), TILE):
        t = base + tl.arange(0, TILE)
        # Triton prefetches only the codes, so the small loads are made a tile early.
        key_scale, key_offset, scale, offset, keep, bias = ahead
        ahead = _beside(KeyFields, ValueFields, Keep, keeps, Bias, biases, t + TILE, count, F)
        logits = tl.dot(q, tl.trans(_decode(Keys, t, t < count, F))) * (unit * F.gain)[:, None]
        logits *= key_scale.to(tl.float32)
        if F.fields == 2:
            logits += whole[:, None] * key_offset.to(tl.float32)
        logits += tl.where((t[None, :] < count) & (keep != 0), bias.to(tl.float32), float("-inf"))
        higher = tl.maximum(top, tl.max(logits, 1))
        weights, decay = tl.exp(logits - higher[:, None]), tl.exp(top - higher)
        top, total = higher, total * decay + tl.sum(weights, 1)
        if F.fields == 2:
            shift = shift * decay + tl.sum(weights * offset.to(tl.float32), 1)
        weights *= scale.to(tl.float32)
        peak = tl.maximum(tl.max(weights, 1), TINY)[:, None]
        part = tl.dot((weights / peak).to(tl.float16), _decode(Values, t, t < count, F))
        out = out * decay[:, None] + part * (peak * F.gain)

    Parts += (query * tl.num_programs(1) + tl.program_id(1)) * (F.size + 2)
    tl.store(Parts[:, None] + channel, out + shift[:, None], wanted[:, None] & real)
    tl.store(Parts + F.size, total, wanted)
    tl.store(Parts + F.size + 1, top, wanted)


@triton.jit
def merge(Parts, Table, heads, splits, Out, F: tl.constexpr, TILE: tl.constexpr):
    """One query's parts, of which there are at most `TILE`."""
    query, split = tl.program_id(0).to(tl.int64), tl.arange(0, TILE)
    channel, real = _channels(F)
    Parts += (query * splits + split) * (F.size + 2)
    tops = tl.load(Parts + F.size + 1, split < splits, LOWEST)
    weights = tl.exp(tops - tl.max(tops, 0))
    total = tl.sum(weights * tl.load(Parts + F.size, split < splits, 0.0), 0)
    parts = tl.load(Parts[:, None] + channel, (split < splits)[:, None] & real, 0.0)
    out = tl.sum(parts * weights[:, None], 0, keep_dims=True) / tl.maximum(total, TINY)
    out = _restore(out, Table, query // F.group % heads, F)
    tl.store(Out + query * F.size + channel, out, real)
