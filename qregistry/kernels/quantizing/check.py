"""The first-use checks: a kernel must give numpy's bits on a small sample."""

from collections.abc import Callable

import numpy as np

from qregistry.base.arrays import Array, asarray_like, to_numpy
from qregistry.kernels.dispatch import compare
from qregistry.numerics.quantizers.gptq import PANEL
from qregistry.numerics.quantizers.grid import Fit
from qregistry.numerics.quantizers.loops import PLAIN_LOOPS, Loops, Panel
from qregistry.numerics.scheme import Grid


def check_search(loops: Loops, like: Array, grid: Grid, weighted: bool) -> None:
    """Raise `Mismatch` if the search is wrong on the device of `like`."""
    rng = np.random.default_rng(0)
    groups = rng.standard_t(4, (13, 3, 7)).astype(np.float32) / 50
    groups[:, 0, 0] = 0
    second = np.array([[2.0**-11], [3e-4], [1e-4]], np.float32) if grid.second_scale else None
    importance = rng.uniform(0.1, 1, (13, 1, 7)).astype(np.float32) if weighted else None

    def trial(loops: Loops, place: Callable) -> list[Array]:
        fit = loops.search(place(groups), grid, place(second), place(importance))
        return [fit.scale, fit.zero] if fit.zero is not None else [fit.scale]

    _compare(trial, loops, like)


def check_panel(loops: Loops, like: Array, grid: Grid) -> None:
    """The same for GPTQ's columns. The values have few bits, so sums are exact in any order."""
    rng = np.random.default_rng(0)
    shape = PANEL - 3, 11
    columns = (rng.integers(-100, 100, shape) / 16).astype(np.float32)
    targets = columns + (rng.integers(-8, 8, shape) / 16).astype(np.float32)
    feedback = (rng.integers(-2, 3, (shape[0], shape[0])) / 16).astype(np.float32)
    steps = (2.0 ** rng.integers(-1, 2, shape[1])).astype(np.float32)
    zeros = rng.integers(-2, 2, shape[1]).astype(np.float32) if grid.zero_point else None

    def trial(loops: Loops, place: Callable) -> list[Array]:
        codes, errors = np.zeros((2, *shape), np.float32)
        panel = Panel(*map(place, (columns, targets, feedback, codes, errors)))
        loops.round_panel(panel, Fit(place(steps), place(zeros)), grid)
        return [panel.codes, panel.errors]

    _compare(trial, loops, like)


def _compare(trial: Callable[[Loops, Callable], list[Array]], loops: Loops, like: Array) -> None:
    expected = trial(PLAIN_LOOPS, lambda array: array)
    found = trial(loops, lambda array: None if array is None else asarray_like(like, array))
    for ours, plain in zip(found, expected, strict=True):
        compare("results", to_numpy(ours), plain)
