"""The vector code that multiplies few float rows by one tile of 64 weight rows, or expands it."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from typing import NamedTuple

from qregistry.kernels.cpu.vectors import F32, LANES, Value, Vectors, lanes
from qregistry.layout import STRIP, TILE

from .decoders import CHUNK_BYTES, Strip, Variant, decoder, per_chunk, unscaled_decoder

MAX_ROWS = 4  # input rows per call
LEAD_BYTES = 8192  # how far prefetching runs ahead of the codes that are read together
EXPAND = {"float32": 0, "bfloat16": -1}  # values of `rows` that dequantize the tile into `out`


class PackedTile(NamedTuple):
    """Strides are in bytes."""

    codes: Value
    scales: Value  # float32 [chunks, 64]
    zeros: Value  # the same
    code_map: Value
    strips: Value
    scale_stride: Value  # from strip to strip; 0 when a row has one scale


class Arguments(NamedTuple):
    tile: PackedTile
    x: Value  # float32 in the order of the decoder's vectors; for pairs, plain bfloat16
    x_stride: Value
    rows: Value
    out: Value  # float32 [rows, 64]; when expanding, [64, width]
    later_scales: Value  # the next tile's, as they are stored, to prefetch
    later_zeros: Value
    scale_size: Value  # bytes of a stored scale


def strip_of(v: Vectors, variant: Variant, a: PackedTile, row: Value, strip: Value) -> Strip:
    size = STRIP * variant.bits // 8
    if variant.planes:
        first, codes = v.address(a.codes, (strip, TILE * size)), []
        for width in variant.planes:
            codes.append(v.address(first, (row, STRIP * width // 8)))
            first = v.add(first, TILE * STRIP * width // 8)
    else:
        codes = [v.address(a.codes, (row, v.mul(a.strips, size)), (strip, size))]
    scale, zero = (v.address(p, (strip, a.scale_stride), (row, 4)) for p in (a.scales, a.zeros))
    return Strip(codes, scale, zero, v.address(a.code_map, (row, 8)))


def _height_of(variant: Variant, rows: int) -> int:
    """How many weight rows are read together. Memory is fastest in one stream."""
    if not variant.avx512:
        return 2 if rows == 1 and not variant.planes else 1
    if rows == 1 and variant.bits == 8:
        return 1
    return 2 if rows != 2 and variant.bits in (5, 6) else 4


def _run_of(variant: Variant, rows: int) -> int:
    """How many vectors are summed before their scale applies; 0 if the weights are scaled."""
    if variant.scales_table:
        return 0
    if variant.pairs:
        return variant.chunk // (2 * LANES)
    run = 2 if variant.mixed else variant.chunk // LANES
    return run if run > rows else 0


def _multiply(v: Vectors, variant: Variant, a: Arguments, rows: int) -> None:
    """Dot products of `rows` inputs with a few weight rows at a time, in the order of memory."""
    height = _height_of(variant, rows)
    steps, add = (4, v.dot_pairs) if variant.pairs else (8, v.fma)
    size, vector = height * STRIP * variant.bits // 8, lanes(F32)
    run = _run_of(variant, rows)
    mixed = variant.mixed
    memory = v.stack(rows * TILE * 64)  # [rows, 64] vectors
    with v.loop(TILE * rows) as each:
        v.store(vector(0.0), v.address(memory, (each, 64)))

    sums = {at: v.variable(vector(0.0)) for at in product(range(rows), range(height))}

    @contextmanager
    def in_registers(block: Value) -> Iterator[None]:
        first = v.address(memory, (block, height * 64))
        for (m, r), total in sums.items():
            v.b.store(v.load(vector, v.add(first, (m * TILE + r) * 64)), total)
        yield
        for (m, r), total in sums.items():
            v.store(v.b.load(total), v.add(first, (m * TILE + r) * 64))

    ahead = v.add(a.tile.codes, LEAD_BYTES)
    if len(variant.planes) > 1:
        ahead = v.add(ahead, TILE * STRIP * variant.planes[0] // 8)
    elif height > 1 and not variant.planes:
        ahead = v.address(ahead, (a.tile.strips, size))

    def accumulate(block: Value, strip: Value, done: Value) -> None:
        for line in range(0, size, 64):
            v.prefetch(v.address(ahead, (done, size), (line, 1)), near=True)
        if variant.planes:  # whose scales are many for their codes
            scales = v.mul(done, height * STRIP // variant.chunk)
            v.prefetch(v.address(a.later_scales, (scales, a.scale_size)))
            if variant.zero_point:
                v.prefetch(v.add(a.later_zeros, scales))
        own = [v.add(v.mul(block, height), r) for r in range(height)]
        strips = [strip_of(v, variant, a.tile, row, strip) for row in own]
        weights = [(unscaled_decoder if run else decoder)(v, variant, each) for each in strips]
        parts: dict[tuple[int, int], Value] = {}
        for i in range(steps):
            at = v.address(a.x, (strip, steps * 64), (i, 64))
            x = [v.load(vector, v.address(at, (m, a.x_stride))) for m in range(rows)]
            for r, weight in enumerate(weights):
                values = weight(i)
                for m in range(rows):
                    total = v.b.load(sums[m, r])
                    if not run:
                        total = add(values, x[m], total)
                    else:
                        parts[m, r] = add(values, x[m], parts[m, r] if i % run else vector(-0.0))
                        if (i + 1) % run == 0:
                            scale = per_chunk(v, variant, strips[r].scale, i * 8 // steps, mixed)
                            total = v.fma(parts[m, r], scale, total)
                    v.b.store(total, sums[m, r])

    blocks = TILE // height
    if variant.planes:  # a strip's rows lie together
        with v.loop(a.tile.strips) as strip:
            v.prefetch_pages(v.address(a.tile.codes, (strip, blocks * size)), blocks * size)
            with v.loop(blocks) as block, in_registers(block):
                accumulate(block, strip, v.address(block, (strip, blocks)))
    else:
        stride = v.mul(a.tile.strips, size)
        with v.loop(blocks) as block:
            v.prefetch_pages(v.address(ahead, (block, stride)), stride)
            with in_registers(block), v.loop(a.tile.strips) as strip:
                accumulate(block, strip, v.address(strip, (block, a.tile.strips)))

    with v.loop(TILE * rows // LANES) as part:
        first = v.address(memory, (part, LANES * 64))
        vectors = [v.load(vector, v.add(first, 64 * lane)) for lane in range(LANES)]
        v.store(v.totals(vectors), v.address(a.out, (part, LANES * 4)))


def float32_vectors(v: Vectors, variant: Variant, strip: Strip) -> list[Value]:
    """A strip's weights in order, as four vectors of 32."""
    weight = decoder(v, variant._replace(pairs=False), strip)
    order = [c // 2 + c % 2 * LANES if variant.planes else c for c in range(32)]
    return [v.shuffle(weight(2 * j), weight(2 * j + 1), order) for j in range(4)]


def bfloat16_vectors(v: Vectors, variant: Variant, strip: Strip) -> list[Value]:
    """The same, on a processor that has bfloat16 instructions."""
    if variant.pairs and variant.scales_table:
        return list(map(decoder(v, variant, strip), range(4)))
    return [v.to_pairs(values) for values in float32_vectors(v, variant, strip)]


def _expand(v: Vectors, variant: Variant, a: Arguments, narrow: bool) -> None:
    size = 2 if narrow else 4
    with v.loop(TILE) as row, v.loop(a.tile.strips) as strip:
        step = v.address(strip, (row, a.tile.strips))
        later = v.address(step, (TILE, a.tile.strips))
        for line in range(0, STRIP * variant.bits // 8, 64):
            v.prefetch(v.address(a.tile.codes, (later, STRIP * variant.bits // 8), (line, 1)))
        own = strip_of(v, variant, a.tile, row, strip)
        if narrow and variant.pairs:
            vectors = bfloat16_vectors(v, variant, own)
        else:
            vectors = [v.to_bfloat16(x) if narrow else x for x in float32_vectors(v, variant, own)]
        for j, values in enumerate(vectors):
            v.store(values, v.address(a.out, (step, STRIP * size), (j, 32 * size)))


def scale_stride(chunk: int, width: int) -> int:
    return 0 if chunk == width else STRIP // chunk * CHUNK_BYTES


def multiply_or_expand(v: Vectors, variant: Variant, a: Arguments) -> None:
    for rows in range(-1, MAX_ROWS + 1):
        with v.when(a.rows, "==", rows):
            if rows > 0:
                _multiply(v, variant, a, rows)
            else:
                _expand(v, variant, a, narrow=rows == EXPAND["bfloat16"])
