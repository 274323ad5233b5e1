"""The inner loops of the quantizers, which a device may replace with kernels of its own."""

from typing import NamedTuple

from qregistry.base.arrays import Array
from qregistry.numerics.scheme import Grid

from .grid import Fit, restore, snap
from .search import search


class Panel(NamedTuple):
    """C columns of a weight under GPTQ. `feedback` is [C, C], and the others [C, N].

    `targets` are the columns as the errors of earlier panels have moved them.
    """

    columns: Array
    targets: Array
    feedback: Array
    codes: Array
    errors: Array


class Loops:
    """The loops in plain array operations: the path of a CPU, and the reference of the kernels."""

    def round_rows(self, rows: Array, grid: Grid) -> tuple[Array, Fit] | None:
        """The codes and the fit of plain rounding to integers, if it has one loop for both."""
        return None

    def search(
        self, groups: Array, grid: Grid, second: Array | None, importance: Array | None
    ) -> Fit:
        return search(groups, grid, second, importance)

    def round_panel(self, panel: Panel, fit: Fit, grid: Grid) -> None:
        """Fill the panel's codes and errors, a column at a time. The fit's arrays are [N]."""
        columns, targets, feedback, codes, errors = panel
        for j, target in enumerate(targets):
            codes[j] = snap(target + feedback[j, :j] @ errors[:j], fit, grid)
            errors[j] = columns[j] - restore(codes[j], fit)


PLAIN_LOOPS = Loops()
