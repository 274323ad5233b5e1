"""The calibrated quantizers' inner loops for integer grids, compiled for the CPU."""

import numpy as np

from qregistry.base.arrays import Array
from qregistry.kernels.cpu.compiling import kernel
from qregistry.numerics.elements import round_scale
from qregistry.numerics.quantizers.grid import Fit, extremes, fit_range
from qregistry.numerics.quantizers.loops import Panel
from qregistry.numerics.quantizers.search import factors
from qregistry.numerics.scheme import Grid

from .rounding import RoundingLoops

LANES = 128  # rows of a weight that stay in the first-level cache together


class CompiledLoops(RoundingLoops):
    def search(
        self, groups: Array, grid: Grid, second: Array | None, importance: Array | None
    ) -> Fit:
        """All the candidate ranges at once, where the plain loop takes one after the other."""
        if importance is None or not (_is_plain_integer(grid) and factors(grid)):
            return super().search(groups, grid, second, importance)
        size, *shape = groups.shape
        values = groups.reshape(size, -1)
        low, high = extremes(values)
        middle = low / 2 + high / 2 if grid.zero_point else 0.0
        widths = np.array([1, *factors(grid)], np.float32)[:, None]
        below, above = (middle + (end - middle) * widths for end in (low, high))
        scales, zeros, _ = fit_range(below, above, grid)
        zeros = np.zeros_like(scales) if zeros is None else zeros
        weights = np.ascontiguousarray(np.broadcast_to(importance, groups.shape)).reshape(size, -1)
        square, cross = _products(values, weights, scales, zeros, *_limits(grid))
        ideal = round_scale(scales * (cross / square.clip(1e-30)), grid.scale)
        ideal = np.where(cross > 0, ideal, scales)
        found, tried = ideal / scales[0], scales / scales[0]
        best = np.argmin(found * (found * square - 2 * tried * cross), 0), np.arange(len(low))
        zero = zeros[best].reshape(shape) if grid.zero_point else None
        return Fit(ideal[best].reshape(shape), zero)

    def round_panel(self, panel: Panel, fit: Fit, grid: Grid) -> None:
        if not _is_plain_integer(grid):
            return super().round_panel(panel, fit, grid)
        zeros = np.zeros_like(fit.step) if fit.zero is None else fit.zero
        dense = panel._replace(feedback=np.ascontiguousarray(panel.feedback))
        return _round_panel(*dense, fit.step, zeros, *_limits(grid))


def _is_plain_integer(grid: Grid) -> bool:
    return grid.number.is_integer and not grid.second_scale and grid.scale != "e8m0"


def _limits(grid: Grid) -> tuple[np.float32, np.float32]:
    return np.float32(grid.number.min), np.float32(grid.number.max)


@kernel()
def _products(
    values: Array, weights: Array, scales: Array, zeros: Array, least: float, most: float
) -> tuple[Array, Array]:
    """For each candidate [F, M], the weighted sums of code * code and of code * value / scale."""
    squares, crosses = np.zeros_like(scales), np.zeros_like(scales)
    for start in range(0, values.shape[1], LANES):
        stop = start + LANES
        for candidate in range(len(scales)):
            scale, zero = scales[candidate, start:stop], zeros[candidate, start:stop]
            square, cross = squares[candidate, start:stop], crosses[candidate, start:stop]
            for row in range(len(values)):
                value, weight = values[row, start:stop], weights[row, start:stop]
                for i in range(len(value)):
                    steps = value[i] / scale[i]
                    code = np.rint(min(max(steps + zero[i], least), most)) - zero[i]
                    square[i] += weight[i] * code * code
                    cross[i] += weight[i] * code * steps
    return squares, crosses


@kernel(fastmath={"contract"})
def _round_panel(
    columns: Array,
    targets: Array,
    feedback: Array,
    codes: Array,
    errors: Array,
    steps: Array,
    zeros: Array,
    least: float,
    most: float,
) -> None:
    missed = np.zeros((len(columns) + 3, LANES), np.float32)
    moved = np.zeros(LANES, np.float32)
    shares = np.zeros(len(missed), np.float32)
    for start in range(0, columns.shape[1], LANES):
        stop = start + LANES
        step, zero = steps[start:stop], zeros[start:stop]
        for j in range(len(columns)):
            column, target = columns[j, start:stop], targets[j, start:stop]
            code, error = codes[j, start:stop], errors[j, start:stop]
            for i in range(len(target)):
                moved[i] = target[i]
            shares[:] = 0
            for k in range(j):
                shares[k] = feedback[j, k]
            for k in range(0, j, 4):  # four at a time, so that the sum is stored less often
                a, b, c, d = shares[k], shares[k + 1], shares[k + 2], shares[k + 3]
                for i in range(LANES):
                    pair = a * missed[k, i] + b * missed[k + 1, i]
                    moved[i] += pair + c * missed[k + 2, i] + d * missed[k + 3, i]
            for i in range(len(target)):
                code[i] = np.rint(min(max(moved[i] / step[i] + zero[i], least), most))
            for i in range(len(target)):
                missed[j, i] = error[i] = column[i] - (code[i] - zero[i]) * step[i]
