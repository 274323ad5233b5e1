"""The stages of a block's attention: caching the rows, attending, and merging one row's parts."""

from typing import NamedTuple

import numpy as np
from numba import njit

from qregistry.kernels.cpu.attention import RawBuffer, attend_tokens, merge
from qregistry.kernels.cpu.attention_tiles import TILE, Tiles
from qregistry.kernels.cpu.compiling import FAST
from qregistry.kernels.cpu.generated import call
from qregistry.kernels.cpu.memory import ITEM_SIZES, address_of, keep, narrow, view, widen
from qregistry.kernels.cpu.stages import ByAddress, unpack
from qregistry.kernels.decoding.operands import AttentionOperands, Heads

from .rows import gains, normalize, share

f32 = np.float32
LEAST_SPAN = 2 * TILE  # tokens that are worth a task of their own


class Codec(NamedTuple):
    """The addresses of the functions in `packed`, and the range of the codes; or zeros."""

    pack: int = 0
    meet: int = 0
    restore: int = 0
    lowest: int = 0
    highest: int = 0


class Arguments(NamedTuple):
    """
    Attributes:
        band: How many rows attend in one task.
        splits: The most tasks among which one row's tokens are split. Their number does not depend
            on the threads, so that results repeat.
        parts: float32 [key heads, splits, group, size + 2], if there are several.
    """

    given: AttentionOperands
    keys: RawBuffer
    values: RawBuffer
    codec: Codec
    tiles: Tiles
    kind: int
    key_heads: int
    group: int
    rows: int
    skip: int
    band: int
    splits: int
    parts: int
    out: int


@njit(inline="always")
def _counted(a: Arguments) -> int:
    return int(view(a.given.counter, 1, np.int32)[0])


@njit(inline="always")
def _address(heads: Heads, row: int, key_head: int, kind: int) -> int:
    return heads.address + (row * heads.stride + key_head * heads.step) * ITEM_SIZES[kind]


@njit(**FAST)
def _rotate(
    a: Arguments, token: int, source: int, norm: tuple, factor: np.float32, spare: int, out: int,
    heads: int,
) -> None:  # fmt: skip
    """Normalize and rotate neighbouring heads into float32 `out`.

    Partners are all one distance apart, before or after, so no column has to be gathered. `spare`
    has zeros for a head on either side of these.
    """
    size, given = a.keys.size, a.given
    cos, sin = (
        view(given.cos + 4 * token * size, size, f32),
        view(given.sin + 4 * token * size, size, f32),
    )
    partners = view(given.partner, size, np.int32)
    widen(source, np.int64(0), a.kind, view(spare + 4 * size, heads * size, f32))
    for head in range(heads):
        start = spare + 4 * (head + 1) * size
        x, rotated = view(start, size, f32), view(out + 4 * head * size, size, f32)
        before, after = (
            view(start - 4 * partners[0], size, f32),
            view(start + 4 * partners[0], size, f32),
        )
        if norm[0]:
            normalize(x, view(norm[0], size, f32), norm[1])
        for i in range(size):
            earlier, later = before[i], after[i]
            rotated[i] = (cos[i] * x[i] + sin[i] * (later if partners[i] > i else earlier)) * factor


@njit(inline="always")
def _convert(
    function: int,
    codec: Codec,
    buffer: RawBuffer,
    table: int,
    head: int,
    rows: np.ndarray,
    token: int,
) -> None:
    """Call a function of `packed`."""
    own = table + 8 * head * buffer.size
    call(
        function, (*buffer[:], own, address_of(rows), len(rows), token, codec.lowest, codec.highest)
    )


@ByAddress
def append(arguments: int, part: int, parts: int) -> None:
    a = unpack(Arguments, arguments)
    given, size, counted = a.given, a.keys.size, _counted(a)
    memory, factors = np.zeros(5 * size, f32), gains(given.k_norm, size, a.kind)
    spare, new = address_of(memory), address_of(memory) + 12 * size
    key, value = view(new, (1, size), f32), view(new + 4 * size, (1, size), f32)
    norm = address_of(factors) if given.k_norm.weight else 0, given.k_norm.epsilon
    for task in share(a.rows * a.key_heads, part, parts):
        row, head = task // a.key_heads, task % a.key_heads
        token = head * given.capacity + given.start + counted + row
        source = _address(given.k, row, head, a.kind)
        _rotate(a, counted + row, source, norm, f32(1), spare, new, np.int64(1))
        widen(_address(given.v, row, head, a.kind), np.int64(0), a.kind, value[0])
        if a.codec.pack:
            _convert(a.codec.pack, a.codec, a.keys, given.keys.table, head, key, token)
            _convert(a.codec.pack, a.codec, a.values, given.values.table, head, value, token)
        else:
            narrow(key[0], a.keys.codes, token * size, a.kind)
            narrow(value[0], a.values.codes, token * size, a.kind)
    keep(memory)
    keep(factors)


@njit(inline="always")
def _spans(a: Arguments, length: int) -> tuple[int, int]:
    """Into how many spans so many tokens are split, and their length."""
    span = max(-(-length // (a.splits * TILE)) * TILE, LEAST_SPAN)
    return -(-length // span), span


@njit(inline="always")
def _first_seen(a: Arguments, slot: int) -> int:
    return max(slot - a.given.window + 1, 0)


@njit(inline="always")
def _finish(a: Arguments, head: int, first: int, parts: np.ndarray) -> None:
    """Write a key head's outputs, for the rows from `first` on."""
    merged = merge(parts)
    if a.codec.restore:
        _convert(a.codec.restore, a.codec, a.values, a.given.values.table, head, merged, 0)
    rows = merged.reshape(-1, a.group * a.values.size)
    for i in range(len(rows)):
        narrow(rows[i], a.out, ((first + i - a.skip) * a.key_heads + head) * len(rows[i]), a.kind)


@njit(inline="always")
def _parts(a: Arguments, head: int) -> np.ndarray:
    count = a.splits * a.group * (a.values.size + 2)
    return view(a.parts + 4 * head * count, (a.splits, a.group, a.values.size + 2), f32)


@ByAddress
def attend(arguments: int, part: int, parts: int) -> None:
    """A task is a key head, a band of rows, and a span of their tokens. The longest come first."""
    a = unpack(Arguments, arguments)
    given, size, counted = a.given, a.keys.size, _counted(a)
    origin = given.start + counted  # the first row's slot
    bands = -(-(a.rows - a.skip) // a.band)
    spans, span = _spans(a, origin + a.rows - _first_seen(a, origin + a.skip))
    spare, factors = np.zeros((a.group + 2) * size, f32), gains(given.q_norm, size, a.kind)
    norm = address_of(factors) if given.q_norm.weight else 0, given.q_norm.epsilon
    for task in share(bands * a.key_heads * spans, part, parts):
        band, head, split = task // spans // a.key_heads, task // spans % a.key_heads, task % spans
        stop = a.rows - band * a.band
        first = max(stop - a.band, a.skip)
        begin = _first_seen(a, origin + first) + split * span
        queries = np.empty(((stop - first) * a.group, size), f32)
        visible = np.empty((len(queries), 2), np.int64)
        for row in range(first, stop):
            source, own = _address(given.q, row, head, a.kind), (row - first) * a.group
            rotated = address_of(queries) + 4 * own * size
            _rotate(
                a,
                counted + row,
                source,
                norm,
                f32(given.scaling),
                address_of(spare),
                rotated,
                a.group,
            )
            for i in range(own, own + a.group):
                visible[i, 0] = _first_seen(a, origin + row) - begin
                visible[i, 1] = origin + row + 1 - begin
        if a.codec.meet:
            _convert(a.codec.meet, a.codec, a.keys, given.keys.table, head, queries, 0)
        out = np.empty((1, len(queries), size + 2), f32) if spans == 1 else _parts(a, head)
        token, count = head * given.capacity + begin, min(span, origin + stop - begin)
        no_bias = np.int64(0)
        attend_tokens(
            a.tiles, a.keys, a.values, token, count, queries, visible, no_bias, out[split]
        )
        if spans == 1:
            _finish(a, head, first, out)
    keep(spare)
    keep(factors)


@ByAddress
def merge_spans(arguments: int, part: int, parts: int) -> None:
    a = unpack(Arguments, arguments)
    slot = a.given.start + _counted(a) + a.skip
    spans, _ = _spans(a, slot + 1 - _first_seen(a, slot))
    for head in share(a.key_heads if spans > 1 else 0, part, parts):
        _finish(a, head, a.skip, _parts(a, head)[:spans])
