"""Choosing each group's scale by trying several ranges."""

from itertools import product

from ..arrays import Array, namespace
from ..scheme import Grid
from .grid import Fit, extremes, fit_range, restore, snap


def candidates(grid: Grid) -> list[tuple[float, float]]:
    """Factors on the low and high end of a group's range. The first is the plain range."""
    if grid.number.bits > 4:  # clipping buys nothing at this resolution
        return [(1.0, 1.0)]
    if grid.zero_point:
        ends = (1.0, 0.96, 0.92, 0.88, 0.82)
        return list(product(ends, ends))
    factors: tuple[float, ...]
    if grid.scale == "e8m0":
        factors = (1.0, 0.5)
    elif grid.number.is_float:  # E2M1 is sparse at the top, so a larger scale often fits better
        factors = (1.0, 0.86, 0.93, 1.08, 1.16, 1.25, 1.34, 1.43, 1.52, 1.62)
    else:
        factors = (1.0, 0.97, 0.94, 0.91, 0.88, 0.85, 0.82, 0.78, 0.74, 0.7, 0.65, 0.6)
    return [(factor, factor) for factor in factors]


def search(
    groups: Array, grid: Grid, second: Array | None = None, importance: Array | None = None
) -> Fit:
    """The candidate with the least squared error in each group.

    `importance` weights each value's error and broadcasts against `groups`. Without it, large
    weights count for more: they tend to meet large inputs.
    """
    xp = namespace(groups)
    low, high = extremes(groups)
    best, factors = fit_range(low, high, grid, second), candidates(grid)
    if len(factors) == 1:
        return best
    unit = 1 / best.step  # errors are measured in steps, so that squaring cannot overflow
    if importance is None:
        importance = abs(groups) * unit

    def error(fit: Fit) -> Array:
        miss = restore(snap(groups, fit, grid), fit)
        miss -= groups
        miss *= unit
        miss *= miss
        miss *= importance
        return xp.sum(miss, axis=0)

    least = error(best)
    for below, above in factors[1:]:
        fit = fit_range(low * below, high * above, grid, second)
        found = error(fit)
        better, least = found < least, xp.minimum(found, least)
        zero = None if fit.zero is None else xp.where(better, fit.zero, best.zero)
        best = Fit(xp.where(better, fit.scale, best.scale), zero, second)
    return best
