"""Fitting a grid and rounding to it in Triton, step by step as `quantizers.grid` does."""
# mypy: allow-untyped-defs

from dataclasses import dataclass

import triton
import triton.language as tl

from qregistry.numerics.scheme import Grid

from .floats import (
    EXPONENT,
    INTEGER_MAGIC,
    clip,
    copy_sign,
    from_bits,
    round_magnitude,
    round_scale,
    to_bits,
)


@dataclass(frozen=True)
class GridConstants:
    """A grid as the kernels see it."""

    lowest: float
    highest: float
    top_binade: float
    is_float: bool
    mantissa: int
    min_exponent: int
    zero_point: bool
    scale: str
    fit: str
    static: bool
    second_scale: bool

    @classmethod
    def of(cls, grid: Grid) -> "GridConstants":
        return cls(
            lowest=grid.number.min,
            highest=grid.number.max,
            top_binade=grid.number.top_binade,
            is_float=grid.number.is_float,
            mantissa=grid.number.mantissa,
            min_exponent=grid.number.min_exponent,
            zero_point=grid.zero_point,
            scale=grid.scale,
            fit=grid.fit,
            static=grid.static,
            second_scale=grid.second_scale,
        )


@triton.jit
def round_to_grid(values, GRID: tl.constexpr):
    """`Element.round`."""
    values = clip(values, GRID.lowest, GRID.highest)
    if GRID.is_float:
        magnitudes, _ = round_magnitude(tl.abs(values), GRID.mantissa, GRID.min_exponent)
        values = copy_sign(magnitudes, values)
    else:
        values = values + INTEGER_MAGIC - INTEGER_MAGIC
    return values


@triton.jit
def fit_range(low, high, amax, second, GRID: tl.constexpr):
    """The scale and zero point of each range. `amax` is the larger of `-low` and `high`."""
    SPAN: tl.constexpr = GRID.highest - GRID.lowest
    if GRID.zero_point:
        scale = tl.div_rn(high, SPAN) - tl.div_rn(low, SPAN)
    elif GRID.fit == "mx":
        scale = from_bits((to_bits(amax) + (1 << 21)) & EXPONENT) * (1 / GRID.top_binade)
    else:
        scale = tl.div_rn(amax, (SPAN / 2 if GRID.fit == "range" else GRID.highest) * second)
    # Triton 3.6 passes a constant's field to a jitted function only if it is wrapped.
    scale = round_scale(tl.where(amax == 0, 1.0, scale), tl.constexpr(GRID.scale))
    zero = tl.zeros_like(scale)
    if GRID.zero_point:
        zero = round_to_grid(GRID.lowest - tl.div_rn(low, scale), GRID)
    return scale, zero
