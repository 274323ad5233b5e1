"""`Loops` in Triton.

Every division is exact and no product is fused with a sum. The search also adds in numpy's order,
so it chooses the scales that a CPU does, bit for bit.
"""
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from qregistry.kernels.cuda.floats import from_bits, to_bits
from qregistry.numerics.elements import E4M3, EXPONENT_FIELD
from qregistry.numerics.quantizers import search as plain

DOUBLING_POINT = tl.constexpr(plain.DOUBLING_POINT)
EXPONENT = tl.constexpr(EXPONENT_FIELD)
E4M3_MAX = tl.constexpr(E4M3.max)
E4M3_MANTISSA = tl.constexpr(E4M3.mantissa)
E4M3_MIN_EXPONENT = tl.constexpr(E4M3.min_exponent)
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
    plain_scale, _ = _fit_range(low, high, second, F)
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
    scale, zero = _fit_range(below, above, second, F)

    step, square, cross = scale * second, nothing, nothing
    for i in tl.range(size, loop_unroll_factor=UNROLL):
        weight = tl.load(GROUPS + i * stride + group)
        value = tl.div_rn(weight, plain_step)
        if IMPORTANCE is None:
            importance = value * value + floor
        else:
            importance = tl.load(IMPORTANCE + i * importance_columns + group % importance_columns)
        code = _round(tl.div_rn(weight, step) + zero, F) - zero
        square += code * importance * code
        cross += code * importance * value
    if F.scale != "e8m0":
        ideal = plain_scale * tl.div_rn(cross, tl.maximum(square, 1e-30))
        scale = tl.where(cross > 0, _round_scale(ideal, F), scale)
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
        code = _round(tl.div_rn(target, step) + zero, F)
        error = weight - (code - zero) * step
        tl.store(CODES + j * n + row, code, live)
        tl.store(ERRORS + j * n + row, error, live)
        targets += feedback * error


@triton.jit
def _fit_range(low, high, second, F: tl.constexpr):
    """The scale and the zero point, as `fit_range` has them."""
    SPAN: tl.constexpr = F.highest - F.lowest
    amax = tl.maximum(-low, high)
    if F.zero_point:
        scale = tl.div_rn(high, SPAN) - tl.div_rn(low, SPAN)
    elif F.fit == "mx":
        scale = from_bits((to_bits(amax) + (1 << 21)) & EXPONENT) * 0.25
    else:
        scale = tl.div_rn(amax, (SPAN / 2 if F.fit == "range" else F.highest) * second)
    scale = _round_scale(tl.where(amax == 0, 1.0, scale), F)
    zero = _round(F.lowest - tl.div_rn(low, scale), F) if F.zero_point else tl.zeros_like(scale)
    return scale, zero


@triton.jit
def _round(values, F: tl.constexpr):
    """`Element.round`."""
    values = tl.minimum(tl.maximum(values, F.lowest), F.highest)
    if F.is_float:
        size = _round_size(tl.abs(values), F.mantissa, F.min_exponent)
        values = from_bits(to_bits(size) | (to_bits(values) & -0x80000000))
    else:
        values = values + 1.5 * 2.0**23 - 1.5 * 2.0**23  # where float32 holds only integers
    return values


@triton.jit
def _round_scale(scales, F: tl.constexpr):
    if F.scale == "e4m3":
        scales = tl.minimum(tl.maximum(scales, 2.0**-9), E4M3_MAX)
        scales = _round_size(scales, E4M3_MANTISSA, E4M3_MIN_EXPONENT)
    elif F.scale == "float16":
        scales = tl.minimum(tl.maximum(scales, 2.0**-24), 65504.0).to(tl.float16).to(tl.float32)
    else:
        scales = tl.maximum(scales, 2.0**-126)
        if F.scale == "bfloat16":
            scales = scales.to(tl.bfloat16).to(tl.float32)
        elif F.scale == "e8m0":
            scales = from_bits((to_bits(scales) + 0x7FFFFF) & EXPONENT)
    return scales


@triton.jit
def _round_size(size, MANTISSA: tl.constexpr, MIN_EXPONENT: tl.constexpr):
    """Add and take away the power of two whose float32 spacing is the small float's."""
    binade = tl.maximum(to_bits(size) & EXPONENT, (127 + MIN_EXPONENT) << 23)
    magic = from_bits(binade + ((23 - MANTISSA) << 23))
    return size + magic - magic
