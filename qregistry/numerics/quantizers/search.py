"""Choosing each group's scale by trying several ranges."""

from qregistry.base.arrays import Array, namespace
from qregistry.numerics.elements import round_scale
from qregistry.numerics.scheme import Grid

from .grid import Fit, extremes, fit_range, snap

# Large weights tend to meet large inputs, so clipping them costs more than their error suggests.
# A weight whose square is this many times its group's mean counts double.
DOUBLING_POINT = 16.0


def factors(grid: Grid) -> tuple[float, ...]:
    """What to multiply the width of a group's range by, besides 1."""
    if grid.number.bits > 6:  # clipping buys nothing at this resolution
        return ()
    if grid.number.bits > 4:
        step = 0.03 / (grid.number.bits - 4)
        return tuple(1 + step * count for count in (1, 0.5, -0.5, -1, -1.5, -2, -2.7))
    if grid.scale == "e8m0":
        return (0.5,)
    if grid.number.is_float:  # E2M1 is sparse at the top, so a larger scale often fits better
        return 0.86, 0.93, 1.08, 1.16, 1.25, 1.34, 1.43, 1.52, 1.62
    if grid.number.levels:
        return 1.1, 1.05, 0.95, 0.9
    # The more values a group has for each code, the further out its extremes lie.
    crowded = not 0 < grid.group[1] <= 8 << grid.number.bits or not grid.zero_point
    near = (1.05, 1.025, 0.975, 0.95, 0.925, 0.9, 0.87)
    return (*near, 0.83, 0.78, 0.72, 0.65, 0.55) if crowded else near


def gains_without_data(grid: Grid) -> bool:
    """Whether a search that knows nothing of the inputs reliably beats plain rounding.

    Fine grids gain so little that clipping one weight which meets large inputs can undo it.
    """
    if grid.number.bits > 4 or grid.number.levels:
        return False
    return not (grid.zero_point and grid.number.bits == 4 and grid.group[1] > 0)


def search(
    groups: Array, grid: Grid, second: Array | None = None, importance: Array | None = None
) -> Fit:
    """The fit with the least squared error in each group.

    Each candidate range gives codes, and is judged by the best scale for those codes.
    `importance` weights each value's error, and broadcasts against `groups`.
    """
    xp = namespace(groups)
    low, high = extremes(groups)
    plain = fit_range(low, high, grid, second)
    if not factors(grid):
        return plain
    values = groups / plain.step  # in steps, so that squaring cannot overflow
    if importance is None:
        importance = values * values
        importance += DOUBLING_POINT * xp.mean(importance, axis=0)

    def refit(fit: Fit) -> tuple[Fit, Array]:
        """The fit with its least-squares scale, and its error up to a constant."""
        codes = snap(groups, fit, grid)
        if fit.zero is not None:
            codes -= fit.zero
        weighted = codes * importance
        square, cross = xp.sum(weighted * codes, axis=0), xp.sum(weighted * values, axis=0)
        if grid.scale != "e8m0":
            ideal = plain.scale * (cross / square.clip(1e-30, None))
            fit = fit._replace(scale=xp.where(cross > 0, round_scale(ideal, grid.scale), fit.scale))
        ratio = fit.scale / plain.scale
        return fit, ratio * (ratio * square - 2 * cross)

    best, least = refit(plain)
    middle = low / 2 + high / 2 if grid.zero_point else 0.0
    for factor in factors(grid):
        below, above = (middle + (end - middle) * factor for end in (low, high))
        fit, error = refit(fit_range(below, above, grid, second))
        better, least = error < least, xp.minimum(error, least)
        zero = None if fit.zero is None else xp.where(better, fit.zero, best.zero)
        best = Fit(xp.where(better, fit.scale, best.scale), zero, second)
    return best
