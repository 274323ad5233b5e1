"""The vector code for one tile of 64 weight rows, generated and cached for each variant."""

from ast import literal_eval
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from hashlib import sha256
from itertools import product
from typing import NamedTuple

from llvmlite import ir
from numba import cfunc, types
from numba.core import cgutils
from numba.core.ccallback import CFunc
from numba.extending import intrinsic

from qregistry.kernels.cpu.compiling import compile_cached, source_digest
from qregistry.kernels.cpu.vectors import F32, I64, LANES, Value, Vectors, lanes
from qregistry.layout import STRIP, TILE

from .decoders import CHUNK_BYTES, Strip, Variant, decoder

MAX_ROWS = 4  # input rows per call
EXPAND = {"float32": 0, "bfloat16": -1}  # values of `rows` that dequantize the tile into `out`


class Arguments(NamedTuple):
    """All are int64; strides are in bytes."""

    codes: Value
    scales: Value  # float32 [chunks, 64]
    zeros: Value  # the same
    code_map: Value
    strips: Value
    scale_stride: Value  # from strip to strip; 0 when a row has one scale
    x: Value  # float32 in the order of the decoder's vectors; for pairs, plain bfloat16
    x_stride: Value
    rows: Value
    out: Value  # float32 [rows, 64]; when expanding, [64, width]
    ahead: Value  # codes to prefetch, as many as a tile has


def _strip(v: Vectors, variant: Variant, a: Arguments, row: Value, strip: Value) -> Strip:
    size = STRIP * variant.bits // 8
    if variant.bits == 4:
        codes = v.address(a.codes, (strip, TILE * size), (row, size))
    else:
        codes = v.address(a.codes, (row, v.mul(a.strips, size)), (strip, size))
    scale, zero = (v.address(p, (strip, a.scale_stride), (row, 4)) for p in (a.scales, a.zeros))
    return Strip(codes, scale, zero, v.address(a.code_map, (row, 8)))


def _multiply(v: Vectors, variant: Variant, a: Arguments, rows: int) -> None:
    """Dot products of `rows` inputs with a few weight rows at a time, in the order of memory."""
    height = 4 if variant.avx512 else 2 if rows == 1 else 1
    steps, add = (4, v.dot_pairs) if variant.pairs else (8, v.fma)
    size, vector = height * STRIP * variant.bits // 8, lanes(F32)
    memory = v.b.ptrtoint(cgutils.alloca_once(v.b, vector, TILE * rows), I64)  # [rows, 64] vectors
    with cgutils.for_range(v.b, I64(TILE * rows)) as each:
        v.store(vector(0.0), v.address(memory, (each.index, 64)))

    sums = {at: cgutils.alloca_once(v.b, vector) for at in product(range(rows), range(height))}

    @contextmanager
    def in_registers(block: Value) -> Iterator[None]:
        first = v.address(memory, (block, height * 64))
        for (m, r), total in sums.items():
            v.b.store(v.load(vector, v.add(first, (m * TILE + r) * 64)), total)
        yield
        for (m, r), total in sums.items():
            v.store(v.b.load(total), v.add(first, (m * TILE + r) * 64))

    def accumulate(block: Value, strip: Value, done: Value) -> None:
        for line in range(0, size, 64):
            v.prefetch(v.address(a.ahead, (done, size), (line, 1)), near=True)
        own = [v.add(v.mul(block, height), r) for r in range(height)]
        weights = [decoder(v, variant, _strip(v, variant, a, row, strip)) for row in own]
        for i in range(steps):
            at = v.address(a.x, (strip, steps * 64), (i, 64))
            x = [v.load(vector, v.address(at, (m, a.x_stride))) for m in range(rows)]
            for r, weight in enumerate(weights):
                values = weight(i)
                for m in range(rows):
                    v.b.store(add(values, x[m], v.b.load(sums[m, r])), sums[m, r])

    blocks, loop = I64(TILE // height), partial(cgutils.for_range, v.b)
    if variant.bits == 4:  # a strip's rows lie together
        with loop(a.strips) as strip, loop(blocks) as block, in_registers(block.index):
            accumulate(block.index, strip.index, v.address(block.index, (strip.index, blocks)))
    else:
        with loop(blocks) as block, in_registers(block.index), loop(a.strips) as strip:
            accumulate(block.index, strip.index, v.address(strip.index, (block.index, a.strips)))

    with cgutils.for_range(v.b, I64(TILE * rows // LANES)) as part:
        first = v.address(memory, (part.index, LANES * 64))
        vectors = [v.load(vector, v.add(first, 64 * lane)) for lane in range(LANES)]
        v.store(v.totals(vectors), v.address(a.out, (part.index, LANES * 4)))


def _expand(v: Vectors, variant: Variant, a: Arguments, narrow: bool) -> None:
    size = 2 if narrow else 4
    order = [c // 2 + c % 2 * LANES if variant.bits == 4 else c for c in range(32)]
    with cgutils.for_range(v.b, I64(TILE)) as row, cgutils.for_range(v.b, a.strips) as strip:
        step = v.address(strip.index, (row.index, a.strips))
        for line in range(0, STRIP * variant.bits // 8, 64):
            v.prefetch(v.address(a.ahead, (step, STRIP * variant.bits // 8), (line, 1)))
        own = _strip(v, variant, a, row.index, strip.index)
        weight = decoder(v, variant._replace(pairs=variant.pairs and narrow), own)
        for j in range(4):
            out = v.address(a.out, (step, STRIP * size), (j, 32 * size))
            if variant.pairs and narrow:
                v.store(weight(j), out)
            else:
                values = v.shuffle(weight(2 * j), weight(2 * j + 1), order)
                v.store(v.to_bfloat16(values) if narrow else values, out)


def scale_stride(chunk: int, width: int) -> int:
    return 0 if chunk == width else STRIP // chunk * CHUNK_BYTES


ARGUMENTS = types.UniTuple(types.int64, len(Arguments._fields))


@intrinsic
def _body(typer: object, spelled: types.Type, arguments: types.Type) -> tuple | None:
    if not isinstance(spelled, types.StringLiteral):
        return None
    variant = Variant(*literal_eval(spelled.literal_value))

    def generate(context: object, builder: ir.IRBuilder, signature: object, values: tuple) -> None:
        v, a = Vectors(builder), Arguments(*cgutils.unpack_tuple(builder, values[1]))
        # Without this, LLVM splits 512-bit vectors on processors that prefer narrower ones.
        set.add(builder.function.attributes, '"min-legal-vector-width"="512"')
        for rows in range(-1, MAX_ROWS + 1):
            with builder.if_then(builder.icmp_signed("==", a.rows, I64(rows))):
                if rows > 0:
                    _multiply(v, variant, a, rows)
                else:
                    _expand(v, variant, a, narrow=rows == EXPAND["bfloat16"])

    return types.void(spelled, ARGUMENTS), generate


@intrinsic
def call_tile(typer: object, address: types.Type, arguments: types.Type) -> tuple:
    """Call the function at `address` with a tuple in the order of `Arguments`."""

    def generate(context: object, builder: ir.IRBuilder, signature: object, values: tuple) -> None:
        kind = ir.FunctionType(ir.VoidType(), [I64] * ARGUMENTS.count)
        function = builder.inttoptr(values[0], kind.as_pointer())
        builder.call(function, cgutils.unpack_tuple(builder, values[1]))

    return types.void(types.int64, ARGUMENTS), generate


@cache
def tile_function(variant: Variant) -> CFunc:
    """The compiled function; its `address` is what `call_tile` takes."""
    spelled = repr(tuple(variant))

    def tile(
        a: int, b: int, c: int, d: int, e: int, f: int, g: int, h: int, i: int, j: int, k: int
    ) -> None:
        _body(spelled, (a, b, c, d, e, f, g, h, i, j, k))

    # One cache file per variant: processes that compile different ones then cannot mix them up.
    digest = sha256(f"{spelled} {source_digest()}".encode()).hexdigest()[:16]
    tile.__qualname__ = f"tile_{variant.codes}_{digest}"
    return compile_cached(partial(cfunc, types.void(*ARGUMENTS)), tile)
