"""The matmul in plain Triton, for every layout, input type and GPU from sm_80 on."""

# mypy: disable-error-code="no-untyped-def, annotation-unchecked, assignment, misc"

import triton
import triton.language as tl

from qregistry.kernels.cuda.overlap import admit_next, await_inputs
from qregistry.kernels.matmul.reference import MatmulSpec

from .constants import constants_of, operand_of
from .decoders import ccq_windows, load_codes, load_groups, quarter, row_terms, span_scale
from .routing import find_block, find_rows, place, store_rows
from .support import dot_warps
from .variant import KernelVariant, SizeClass


@triton.jit
def quarters(W, Z, MAP, tile, strip, scales, F: tl.constexpr):
    """A strip of a tile as four operands [64, 32]."""
    n, k = tl.arange(0, 64)[:, None], tl.arange(0, 32)[None, :]
    tile = tile.to(tl.int64)
    zeros = load_groups(Z, tile, strip, n, F.zero_point, F)
    if F.bits == 4:
        codes = tl.load(W + (tile * F.strips + strip) * 2048 + (n * 32 + k))
    found = ()
    for j in tl.static_range(4):
        if F.element == "ccq":
            row = tile * 64 + n
            stored = tl.load(W + (row * F.strips + strip) * 32 + j * 8 + tl.arange(0, 8)[None, :])
            slope, offset = tl.load(MAP + 2 * row), tl.load(MAP + 2 * row + 1)
            codes = ccq_windows(stored, slope, offset).reshape(64, 32)
        elif F.bits == 8:
            codes = tl.load(W + ((tile * 64 + n) * F.strips + strip) * 128 + j * 32 + k)
        elif F.bits != 4:
            codes = load_codes(W, tile, strip, n, j, F)
        found += (quarter(codes, j, zeros, scales, k, F),)
    return found


@triton.jit
def portable(
    X, W, S, Z, SECOND, MAP, BIAS, Y, XS, TABLE, ORDER, M, N, E, FAN, BLOCKS,
    F: tl.constexpr, BM: tl.constexpr,
):  # fmt: skip
    """64 outputs of a block of rows. As the left operand, weights can stay in registers."""
    await_inputs(F.overlap)
    admit_next(F.overlap)
    tiles = tl.cdiv(N, 64)
    block, column = place(tl.program_id(0), BLOCKS, tiles)
    expert, start, count = find_block(TABLE, block, M, E, BM, F)
    if count > 0:
        n, m = tl.arange(0, 64)[:, None], tl.arange(0, BM)[None, :]
        k = tl.arange(0, 32)[:, None]
        tile = tl.maximum(expert, 0) * tiles + column
        rows = find_rows(ORDER, start, count, m, F)
        inputs = X + (rows // FAN).to(tl.int64) * F.columns + k
        SUM: tl.constexpr = tl.int32 if F.operand == tl.int8 else tl.float32
        total = tl.zeros([64, BM], tl.float32)
        part = tl.zeros([64, BM], SUM)
        for strip in range(F.strips):
            scales = load_groups(S, tile, strip, n, F.grouped, F)
            weights = quarters(W, Z, MAP, tile, strip, scales, F)
            for j in tl.static_range(4):
                first = strip * 128 + j * 32
                if F.columns == F.strips * 128:
                    x = tl.load(inputs + first)
                else:
                    x = tl.load(inputs + first, mask=first + k < F.columns, other=0.0)
                if F.span != 0 and j * 32 % max(F.span, 1) == 0:
                    part = tl.zeros([64, BM], SUM)
                part = tl.dot(weights[j], x, part, input_precision="ieee", out_dtype=SUM)
                if F.span != 0 and (j + 1) * 32 % max(F.span, 1) == 0:
                    total += part.to(tl.float32) * span_scale(j, scales, XS, strip, rows, M, F)
        if F.span == 0:
            total = part.to(tl.float32)
        if F.eight_bit and F.input_group == 0:
            total *= tl.load(XS + rows)
        factor, bias = row_terms(S, SECOND, BIAS, expert, column * 64 + n, N, F)
        store_rows(Y, total * factor + bias, expert, rows, m < count, column * 64 + n, N, F)


class Portable(KernelVariant):
    name = "portable"

    def __init__(self, spec: MatmulSpec, size: SizeClass) -> None:
        operand = operand_of(spec)
        constants = constants_of(spec, operand, size.routing)
        self.block_rows = 16 if size.rows <= 16 else 64
        if size.rows > 128 and operand != "float32" and not constants.span:
            self.block_rows = 128
        stages = 2 if operand == "float32" or self.block_rows == 128 else 3
        warps = dot_warps(spec.dtype, spec.device)
        self.build(spec, portable, operand, constants, {}, num_warps=warps, num_stages=stages)
