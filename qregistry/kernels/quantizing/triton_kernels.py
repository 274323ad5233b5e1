"""`Loops` in Triton.

Every division is exact and no product is fused with a sum. The search also adds in numpy's order,
so it chooses the scales that a CPU does, bit for bit.
"""
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from qregistry.kernels.cuda.floats import round_scale
from qregistry.kernels.cuda.grids import fit_range, round_to_grid
from qregistry.numerics.quantizers import search as plain

DOUBLING_POINT = tl.constexpr(plain.DOUBLING_POINT)
UNROLL = tl.constexpr(4)  # loads in flight for each thread


@triton.jit
def search(
    GROUPS, SECOND, IMPORTANCE, SCALES, ZEROS, size, count, per_second, importance_columns,
    F: tl.constexpr, FACTORS: tl.constexpr, CANDIDATES: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """GROUPS is [size, count]. A thread judges one candidate range for one group."""
    first = tl.program_id(0) * BLOCK
    candidate = tl.arange(0, CANDIDATES)[:, None]
    group = tl.minimum(first + tl.arange(0, BLOCK), count - 1)[None, :]
    group = tl.broadcast_to(group, (CANDIDATES, BLOCK))
    stride = count.to(tl.int64)
    nothing = tl.zeros((CANDIDATES, BLOCK), tl.float32)
    second = nothing + 1.0
    if SECOND is not None:
        second = tl.load(SECOND + group // per_second)

    low, high = nothing, nothing
    for i in tl.range(size, loop_unroll_factor=UNROLL):
        weight = tl.load(GROUPS + i * stride + group)
        low, high = tl.minimum(low, weight), tl.maximum(high, weight)
    plain_scale, _ = fit_range(low, high, tl.maximum(-low, high), second, F)
    plain_step = plain_scale * second

    if IMPORTANCE is None:
        energy = nothing
        for i in tl.range(size, loop_unroll_factor=UNROLL):
            value = tl.div_rn(tl.load(GROUPS + i * stride + group), plain_step)
            energy += value * value
        floor = DOUBLING_POINT * tl.div_rn(energy, size.to(tl.float32))

    factor = nothing + 1.0  # spare candidates repeat the first, which is the whole range
    for index in tl.static_range(len(FACTORS)):
        factor = tl.where(candidate == index + 1, FACTORS[index], factor)
    middle = low * 0.5 + high * 0.5 if F.zero_point else nothing
    below = tl.where(factor == 1, low, middle + (low - middle) * factor)
    above = tl.where(factor == 1, high, middle + (high - middle) * factor)
    scale, zero = fit_range(below, above, tl.maximum(-below, above), second, F)

    step, square, cross = scale * second, nothing, nothing
    for i in tl.range(size, loop_unroll_factor=UNROLL):
        weight = tl.load(GROUPS + i * stride + group)
        value = tl.div_rn(weight, plain_step)
        if IMPORTANCE is None:
            importance = value * value + floor
        else:
            importance = tl.load(IMPORTANCE + i * importance_columns + group % importance_columns)
        code = round_to_grid(tl.div_rn(weight, step) + zero, F) - zero
        square += code * importance * code
        cross += code * importance * value
    if F.scale != "e8m0":
        ideal = plain_scale * tl.div_rn(cross, tl.maximum(square, 1e-30))
        scale = tl.where(cross > 0, round_scale(ideal, tl.constexpr(F.scale)), scale)
    ratio = tl.div_rn(scale, plain_scale)
    error = ratio * (ratio * square - 2 * cross)

    best = tl.min(tl.where(error == tl.min(error, 0, keep_dims=True), candidate, CANDIDATES), 0)
    best = best % CANDIDATES  # the whole range, if no error is a number
    chosen = (candidate == best[None, :]) & (first + tl.arange(0, BLOCK) < count)[None, :]
    tl.store(SCALES + group, scale, chosen)
    if F.zero_point:
        tl.store(ZEROS + group, zero, chosen)


@triton.jit
def round_panel(
    COLUMNS, TARGETS, FEEDBACK, CODES, ERRORS, STEPS, ZEROS, width, n,
    F: tl.constexpr, PANEL: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """A program keeps the targets of BLOCK rows in registers, and adds each error to them."""
    row = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[None, :]
    column, live = tl.arange(0, PANEL)[:, None], row < n
    step = tl.load(STEPS + row, live, 1.0)
    zero = tl.load(ZEROS + row, live, 0.0) if F.zero_point else 0.0
    targets = tl.load(TARGETS + column * n + row, live & (column < width), 0.0)
    for j in range(width):
        weight = tl.load(COLUMNS + j * n + row, live, 0.0)
        feedback = tl.load(FEEDBACK + column * width + j, column < width, 0.0)
        target = tl.sum(tl.where(column == j, targets, 0.0), 0, keep_dims=True)
        code = round_to_grid(tl.div_rn(target, step) + zero, F)
        error = weight - (code - zero) * step
        tl.store(CODES + j * n + row, code, live)
        tl.store(ERRORS + j * n + row, error, live)
        targets += feedback * error
