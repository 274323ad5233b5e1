"""The two inner loops of the quantizers, which a device may replace with kernels of its own."""

from ..arrays import Array
from ..scheme import Grid
from .grid import Fit, restore, snap
from .search import search


class Loops:
    """The loops in plain array operations: the path of a CPU, and the reference of the kernels."""

    def search(
        self, groups: Array, grid: Grid, second: Array | None, importance: Array | None
    ) -> Fit:
        return search(groups, grid, second, importance)

    def round_panel(
        self,
        columns: Array,
        targets: Array,
        feedback: Array,
        fit: Fit,
        grid: Grid,
        codes: Array,
        errors: Array,
    ) -> None:
        """GPTQ on C columns: fill `codes` and `errors`, a column at a time.

        `targets` are the columns as earlier panels have moved them. `feedback` is [C, C], the fit's
        arrays are [N], and the others [C, N].
        """
        for j, target in enumerate(targets):
            codes[j] = snap(target + feedback[j, :j] @ errors[:j], fit, grid)
            errors[j] = columns[j] - restore(codes[j], fit)


PLAIN_LOOPS = Loops()
