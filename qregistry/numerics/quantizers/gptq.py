"""Error-compensating rounding (GPTQ): each column makes up for the errors of those before it.

With the inputs' second moments written as H = L' D L, for a unit lower triangular L, a row's output
error is the sum over columns j of D[j] * ((L @ error)[j]) ** 2. So column j is rounded towards its
weight plus L[j, :j] @ (the earlier errors), and D[j] is the price of missing that target.
"""

from functools import cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from qregistry.base.arrays import Array, asarray_like, namespace, to_numpy
from qregistry.numerics.scheme import Scheme
from qregistry.numerics.weight import QuantizedWeight, concatenate

from .grid import Fit, to_groups
from .loops import PLAIN_LOOPS, Loops, Panel
from .weights import assemble, choose_fit, prepare, weight_second_scale

PANEL = 64  # columns that take in all earlier errors with one matrix product
BAND = 2048  # rows that a CPU takes at a time


class Factors(NamedTuple):
    """The order of the columns, where each group starts in it, and L and D in that order."""

    order: np.ndarray
    bounds: np.ndarray
    feedback: Array
    price: Array


class Compensator:
    """Quantizes the weights of layers that read one input, whose damped moments are [K, K]."""

    def __init__(self, moments: Array, loops: Loops = PLAIN_LOOPS) -> None:
        self.loops = loops
        self.factors = cache(lambda width: factorize(moments, width))

    def __call__(self, weight: Array, scheme: Scheme) -> QuantizedWeight:
        """`weight` is a float [N, K]; the scheme's scale type is settled."""
        scheme = scheme.dynamic()
        grid = scheme.weight
        n = len(weight)
        factors = self.factors(grid.group_shape(weight.shape)[1])
        # GPTQ keeps several float32 copies, which for a head would outweigh a small model.
        in_bands = isinstance(weight, np.ndarray) and grid.group[0] == 1 and not grid.second_scale
        step = BAND if in_bands else n
        bands = (prepare(weight[start : start + step], scheme) for start in range(0, n, step))
        return concatenate([compensate(band, scheme, factors, self.loops) for band in bands])


def factorize(moments: Array, width: int) -> Factors:
    """The busiest groups go first, and the busiest columns within each.

    Groups stay whole, so no permutation has to be stored, and each scale can wait until the earlier
    errors have moved its weights.
    """
    xp = namespace(moments)
    energy = to_numpy(xp.linalg.diagonal(moments))
    group = np.arange(len(energy)) // width
    peak = np.maximum.reduceat(energy, np.arange(0, len(energy), width))
    order = np.lexsort((-energy, group, -peak[group]))
    bounds = np.flatnonzero(np.diff(group[order], prepend=-1, append=-1))
    index = asarray_like(moments, order)
    root = _lower_root(xp.take(moments[index], index, axis=1))
    pivots = xp.asarray(xp.linalg.diagonal(root), copy=True)
    root /= pivots[:, None]
    return Factors(order, bounds, root, (pivots / xp.max(pivots)) ** 2)


def inverse_diagonal(moments: Array) -> Array:
    """The diagonal of the inverse, which overwrites `moments`.

    numpy's own inverse works on several float64 copies, which outweigh all else in calibration.
    """
    xp = namespace(moments)
    root, step = _lower_root(moments), _step(moments)
    for start in range(0, len(root), step):
        rows = root[start : start + step, : start + step]
        corner = xp.linalg.inv(rows[:, start:])
        if start:
            rows[:, :start] = -corner @ (rows[:, :start] @ root[:start, :start])
        rows[:, start:] = corner
    return xp.linalg.vector_norm(root, axis=1) ** 2


def _step(matrix: Array) -> int:
    return PANEL if isinstance(matrix, np.ndarray) else len(matrix)


def _lower_root(matrix: Array) -> Array:
    """Overwrite a matrix with the lower triangular R for which it is R' R.

    numpy's Cholesky works in float64 and is slow, so there most of the work is matrix products.
    """
    xp = namespace(matrix)
    step = _step(matrix)
    for start in reversed(range(0, len(matrix), step)):
        stop = start + step
        rows = matrix[start:stop, :stop]
        if stop < len(matrix):
            rows -= matrix[stop:, start:stop].T @ matrix[stop:, :stop]
            matrix[start:stop, stop:] = 0
        corner = xp.flip(xp.linalg.cholesky(xp.flip(rows[:, start:])))
        rows[:, start:] = corner.T
        if start:
            rows[:, :start] = xp.linalg.inv(corner) @ rows[:, :start]
    return matrix


def compensate(weight: Array, scheme: Scheme, factors: Factors, loops: Loops) -> QuantizedWeight:
    xp, grid = namespace(weight), scheme.weight
    order, bounds, feedback, price = factors
    height = grid.group_shape(weight.shape)[0]
    row_groups = asarray_like(weight, np.arange(len(weight)) // height)
    second = None
    if grid.second_scale:
        second = weight_second_scale(asarray_like(weight, xp.max(abs(weight))).reshape(1), scheme)
    columns = xp.take(weight.T, asarray_like(weight, order), axis=0)
    errors, codes, fits = xp.zeros_like(columns), xp.zeros_like(columns), {}
    for start, stop in pairwise(bounds.tolist()):
        own = slice(start, stop)
        carried = feedback[own, :start] @ errors[:start]
        # The group's best values in float, now that the earlier groups are fixed.
        ideal = columns[own] + (xp.linalg.inv(feedback[own, own]) @ carried if start else 0)
        importance = xp.tile(price[own], (height,))[:, None, None]
        groups = to_groups(ideal.T, grid)
        fit = fits[order[start]] = choose_fit(groups, scheme, second, importance, loops)
        fit = Fit(fit.step[row_groups, 0], None if fit.zero is None else fit.zero[row_groups, 0])
        carried += columns[own]
        for first in range(start, stop, PANEL):
            last = min(first + PANEL, stop)
            targets = carried[first - start : last - start]
            span = slice(first, last)
            if first > start:
                targets += feedback[span, start:first] @ errors[start:first]
            panel = Panel(columns[span], targets, feedback[span, span], codes[span], errors[span])
            loops.round_panel(panel, fit, grid)
    scales, zeros, _ = zip(*(fits[column] for column in sorted(fits)), strict=True)
    fit = Fit(
        xp.concat(scales, axis=1), xp.concat(zeros, axis=1) if grid.zero_point else None, second
    )
    codes = grid.number.encode(codes).T
    return assemble(scheme, xp.take(codes, asarray_like(weight, np.argsort(order)), axis=1), [fit])
