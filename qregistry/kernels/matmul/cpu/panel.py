"""The vector code that multiplies many float rows by one tile of 64 weight rows.

`fill` decodes some strips into a panel, one weight row to a lane, and `multiply` passes all inputs
over it. The panel is [parts of the tile, depth, vectors] vectors.
"""

from itertools import product
from typing import NamedTuple

from qregistry.kernels.cpu.vectors import LANES, Value, Vectors
from qregistry.layout import STRIP, TILE

from .bands import BLOCK_ROWS
from .decoders import Variant, decoder
from .tile import PackedTile, bfloat16_vectors, strip_of

PANEL_STRIPS = 8  # few enough to stay in the second-level cache
PANEL_SIZE = 4 * TILE * PANEL_STRIPS * STRIP  # in bytes, at most


class PanelShape(NamedTuple):
    """With `pairs`, inputs are plain bfloat16, and weights of any width are rounded to it."""

    vectors: int
    pairs: bool

    @property
    def strip_depth(self) -> int:
        return STRIP // 2 if self.pairs else STRIP

    @property
    def part_size(self) -> int:
        return PANEL_STRIPS * self.strip_depth * self.vectors * 64


class FillArguments(NamedTuple):
    tile: PackedTile
    lead: Value  # bytes from the codes that are read to those to prefetch
    first: Value  # strip
    count: Value
    panel: Value


class PanelArguments(NamedTuple):
    panel: Value
    depth: Value  # without padding
    x: Value  # a row after the last is read too
    x_stride: Value
    rows: Value
    out: Value  # float32 [rows + 1, 64], which is added to


def fewest_rows(variant: Variant, shape: PanelShape) -> int:
    """From how many rows a panel beats decoding in registers, as measured on Zen 5."""
    if shape.pairs:
        return 10 if variant.pairs else 6
    if variant.avx512:
        return 20
    return 7 if variant.levels or len(variant.planes) > 1 else 12


def fill(v: Vectors, kind: tuple[Variant, PanelShape], a: FillArguments) -> None:
    variant, shape = kind
    squares = shape.strip_depth // LANES
    decoded = v.stack(squares * LANES * 64)  # [squares, 16 rows] vectors
    with v.loop(TILE // LANES) as vector, v.loop(a.count) as strip:
        with v.loop(LANES) as lane:
            row = v.address(lane, (vector, LANES))
            own = strip_of(v, variant, a.tile, row, v.add(a.first, strip))
            for codes, width in zip(own.codes, variant.planes or [variant.bits], strict=True):
                for line in range(0, STRIP * width // 8, 64):
                    v.prefetch(v.add(v.add(codes, a.lead), line))
            if shape.pairs:
                values = bfloat16_vectors(v, variant, own)
            else:
                values = list(map(decoder(v, variant, own), range(squares)))
            for i, value in enumerate(values):
                v.store(value, v.address(decoded, (lane, 64), (i, LANES * 64)))
        part, place = v.udiv(vector, shape.vectors), v.urem(vector, shape.vectors)
        first = v.address(a.panel, (part, shape.part_size), (place, 64))
        with v.loop(squares) as i:
            square = v.address(decoded, (i, LANES * 64))
            rows = [v.load(v.integers, v.add(square, lane * 64)) for lane in range(LANES)]
            depth = v.address(v.mul(i, LANES), (strip, shape.strip_depth))
            for j, column in enumerate(v.transpose(rows)):
                v.store(column, v.address(first, (v.add(depth, j), shape.vectors * 64)))


def multiply(v: Vectors, shape: PanelShape, a: PanelArguments) -> None:
    """One function serves every format."""
    width = shape.vectors * LANES
    blocks = v.udiv(v.add(a.rows, BLOCK_ROWS - 1), BLOCK_ROWS)
    with v.loop(TILE // width) as part, v.loop(blocks) as block:
        first = v.mul(block, BLOCK_ROWS)
        left = v.minimum(v.sub(a.rows, first), BLOCK_ROWS)
        own = a._replace(
            panel=v.address(a.panel, (part, shape.part_size)),
            x=v.address(a.x, (first, a.x_stride)),
            out=v.address(a.out, (first, TILE * 4), (part, width * 4)),
        )
        for rows in range(2, BLOCK_ROWS + 1, 2):
            with v.when(left, ">", rows - 2), v.when(left, "<=", rows):
                _multiply_block(v, shape, own, rows)


def _multiply_block(v: Vectors, shape: PanelShape, a: PanelArguments, rows: int) -> None:
    add = v.dot_pairs if shape.pairs else v.fma
    sums = {at: v.variable(v.floats(0.0)) for at in product(range(rows), range(shape.vectors))}
    with v.loop(a.depth) as i:  # unrolled, it would run out of registers
        first = v.address(a.panel, (i, shape.vectors * 64))
        weights = [v.load(v.floats, v.add(first, n * 64)) for n in range(shape.vectors)]
        for m in range(rows):
            x = v.broadcast(v.address(a.x, (m, a.x_stride), (i, 4)))
            for n, weight in enumerate(weights):
                v.b.store(add(weight, x, v.b.load(sums[m, n])), sums[m, n])
    for (m, n), total in sums.items():
        at = v.add(a.out, (m * TILE + n * LANES) * 4)
        v.store(v.fadd(v.load(v.floats, at), v.b.load(total)), at)
