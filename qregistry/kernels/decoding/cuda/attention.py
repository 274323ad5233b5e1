"""The step's attention in Triton. `H` is a `HeadConstants`, and `F` the cache's, or None.

The first parameters of `append` and `attend` are the fields of `AttentionOperands`, in order.
"""
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from qregistry.kernels.cache.triton_kernels import attend_tile, fields_of, meet, pack, restore
from qregistry.kernels.cuda.attention import LOWEST, merge_parts, online_softmax, store_parts

from .rows import take_turn


@triton.jit
def _rotated(Heads, wanted, token, rotation, norm, H: tl.constexpr):
    """float32 [heads, width], from a column of pointers to heads and one of their tokens."""
    Cos, Sin, Partner = rotation
    Weight, epsilon, offset = norm
    d = tl.arange(0, H.width)[None, :]
    real = wanted[:, None] & (d < H.size)
    partner = tl.load(Partner + d, d < H.size, 0)
    x = tl.load(Heads[:, None] + d, real, 0.0).to(tl.float32)
    other = tl.load(Heads[:, None] + partner, real, 0.0).to(tl.float32)
    if H.norms:
        scale = tl.rsqrt(tl.sum(x * x, 1) / H.size + epsilon)[:, None]
        x *= scale * (tl.load(Weight + d, d < H.size, 0.0).to(tl.float32) + offset)
        other *= scale * (tl.load(Weight + partner).to(tl.float32) + offset)
    at = token[:, None] * H.size + d
    rotated = x * tl.load(Cos + at, real, 0.0) + other * tl.load(Sin + at, real, 0.0)
    return tl.where(real, rotated, 0.0)


@triton.jit
def _cache(x, side, head, slot, wanted, H: tl.constexpr, F: tl.constexpr):
    Codes, Fields, Table = side
    if F is None:
        d = tl.arange(0, H.width)[None, :]
        at = Codes + slot[:, None] * H.size + d
        tl.store(at, x.to(Codes.dtype.element_ty), wanted[:, None] & (d < H.size))
    else:
        pack(x, Codes, Fields, Table, head, slot, wanted, F)


@triton.jit
def _append(
    NewKeys, NewValues, wanted, token, rotation, norm, keys, values, head, slot,
    H: tl.constexpr, F: tl.constexpr,
):  # fmt: skip
    d = tl.arange(0, H.width)[None, :]
    _cache(_rotated(NewKeys, wanted, token, rotation, norm, H), keys, head, slot, wanted, H, F)
    new = tl.load(NewValues[:, None] + d, wanted[:, None] & (d < H.size), 0.0)
    _cache(new, values, head, slot, wanted, H, F)


@triton.jit
def append(
    Q, q_stride, q_step, K, k_stride, k_step, V, v_stride, v_step,
    QWeight, q_epsilon, q_offset, KWeight, k_epsilon, k_offset, Cos, Sin, Partner,
    Keys, KeyFields, KeyTable, Values, ValueFields, ValueTable,
    capacity, start, Counter, window, scaling, rows,
    H: tl.constexpr, F: tl.constexpr, TOKENS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Some of a prompt's rows, for one key head."""
    row, head = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS), tl.program_id(1)
    take_turn(OVERLAP)
    token = tl.load(Counter) + row
    _append(
        K + row * k_stride + head * k_step, V + row * v_stride + head * v_step, row < rows, token,
        (Cos, Sin, Partner), (KWeight, k_epsilon, k_offset),
        (Keys, KeyFields, KeyTable), (Values, ValueFields, ValueTable),
        head, head.to(tl.int64) * capacity + start + token, H, F,
    )  # fmt: skip


@triton.jit
def _write(x, Out, query, wanted, ValueTable, head, H: tl.constexpr, F: tl.constexpr):
    d = tl.arange(0, H.width)[None, :]
    if F is not None:
        x = restore(x, ValueTable, head, F)
    at = Out + query[:, None] * H.size + d
    tl.store(at, x.to(Out.dtype.element_ty), wanted[:, None] & (d < H.size))


@triton.jit
def attend(
    Q, q_stride, q_step, K, k_stride, k_step, V, v_stride, v_step,
    QWeight, q_epsilon, q_offset, KWeight, k_epsilon, k_offset, Cos, Sin, Partner,
    Keys, KeyFields, KeyTable, Values, ValueFields, ValueTable,
    capacity, start, Counter, window, scaling, rows, skip, Sums, Stats, Out,
    H: tl.constexpr, F: tl.constexpr, QUERIES: tl.constexpr, BLOCK: tl.constexpr,
    SPLITS: tl.constexpr, ONE_ROW: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """Some of a key head's queries, over every SPLITS-th block of their tokens.

    With `ONE_ROW` it first caches that row, and leaves parts for `merge`. The last rows, which see
    the most, start first.
    """
    band, head, split = (
        tl.num_programs(0) - 1 - tl.program_id(0),
        tl.program_id(1),
        tl.program_id(2),
    )
    member, d = band * QUERIES + tl.arange(0, QUERIES), tl.arange(0, H.width)[None, :]
    row = skip + member // H.group
    wanted = row < rows
    rotation = Cos, Sin, Partner
    first = head.to(tl.int64) * capacity  # pointers move once, so that offsets fit in 32 bits
    if F is None:
        Keys, Values = Keys + first * H.size, Values + first * H.size
    else:
        Keys, Values = Keys + first * F.width, Values + first * F.width
        KeyFields, ValueFields = KeyFields + first * F.fields, ValueFields + first * F.fields
    take_turn(OVERLAP)
    counted = tl.load(Counter)
    slot = start + counted + row
    stop = start + counted + tl.minimum(skip + (band * QUERIES + QUERIES - 1) // H.group + 1, rows)
    lowest = tl.maximum(start + counted + skip + band * QUERIES // H.group - window + 1, 0)
    begin = (lowest // BLOCK + split) * BLOCK
    top = tl.full([QUERIES], LOWEST, tl.float32)
    # In Triton 3.6 and 3.7, `tl.zeros` takes no field of a constant.
    total, sums = tl.zeros([QUERIES], tl.float32), tl.full([QUERIES, H.width], 0.0, tl.float32)
    if begin < stop:
        if ONE_ROW:
            if (stop - 1 - begin) // BLOCK % SPLITS == 0:  # no other program reads the new token
                own = skip + tl.zeros([1], tl.int32)
                _append(
                    K + own * k_stride + head * k_step, V + own * v_stride + head * v_step,
                    own < rows, counted + own, rotation, (KWeight, k_epsilon, k_offset),
                    (Keys, KeyFields, KeyTable), (Values, ValueFields, ValueTable),
                    head, start + counted + own, H, F,
                )  # fmt: skip
            tl.debug_barrier()
        Heads = Q + row * q_stride + head * q_step + member % H.group * H.size
        q = _rotated(Heads, wanted, counted + row, rotation, (QWeight, q_epsilon, q_offset), H)
        queries = q.to(Q.dtype.element_ty) if F is None else meet(q * scaling, KeyTable, head, F)
        for base in range(begin, stop, SPLITS * BLOCK):
            t = base + tl.arange(0, BLOCK)
            age = slot[:, None] - t[None, :]
            is_seen = (age >= 0) & (age < window) & (t < stop)[None, :]
            if F is None:
                at, cached = t[:, None] * H.size + d, (t < stop)[:, None] & (d < H.size)
                keys, values = tl.load(Keys + at, cached, 0.0), tl.load(Values + at, cached, 0.0)
                logits = tl.dot(queries, tl.trans(keys), input_precision="ieee") * scaling
                logits = tl.where(is_seen, logits, float("-inf"))
                weights, decay, top, total = online_softmax(logits, top, total)
                sums = tl.dot(weights.to(values.dtype), values, sums * decay[:, None], "ieee")
            else:
                fields = fields_of(KeyFields, ValueFields, t, t < stop, F)
                bias = tl.where(is_seen, 0.0, float("-inf"))
                top, total, sums = attend_tile(
                    queries, Keys, Values, fields, t, t < stop, bias, top, total, sums, F
                )
    query = ((row - skip) * tl.num_programs(1) + head) * H.group + member % H.group
    if ONE_ROW:
        store_parts(Sums, Stats, query * SPLITS + split, wanted, sums, top, total, H.size)
    else:
        _write(sums / total[:, None], Out, query, wanted, ValueTable, head, H, F)


@triton.jit
def merge(
    Sums, Stats, ValueTable, Out,
    H: tl.constexpr, F: tl.constexpr, SPLITS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    query = tl.program_id(0)
    take_turn(OVERLAP)
    out = merge_parts(Sums, Stats, query, SPLITS, H.size, H.width, SPLITS)
    one = query + tl.zeros([1], tl.int32)
    _write(out, Out, one, one >= 0, ValueTable, query // H.group, H, F)
