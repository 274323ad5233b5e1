"""The quantizers' inner loops, compiled for a GPU or a CPU. Importing this imports no compiler."""

import math
from collections.abc import Callable
from functools import cache

import numpy as np
from array_api_compat import is_cupy_array, is_torch_array

from qregistry.base.arrays import Array
from qregistry.base.errors import QuantizationError
from qregistry.kernels.cuda.support import cuda_refusal
from qregistry.kernels.devices import find_device
from qregistry.kernels.dispatch import Candidate, Dispatcher, missing_package
from qregistry.kernels.runtime import Device
from qregistry.numerics.quantizers.grid import Fit
from qregistry.numerics.quantizers.loops import PLAIN_LOOPS, Loops, Panel
from qregistry.numerics.quantizers.search import factors
from qregistry.numerics.scheme import Grid

from .check import check_panel, check_search

MIN_VALUES = 1 << 19  # a model of smaller weights is done before the kernels are compiled
_chosen = Dispatcher[Loops]("quantizing")


def loops_for(matrix: Array) -> Loops:
    """The fastest loops for quantizing a weight, or for the moments of its inputs."""
    if math.prod(matrix.shape) < MIN_VALUES:
        return PLAIN_LOOPS
    if is_cupy_array(matrix):
        return _gpu_loops(matrix.device.id)  # type: ignore[attr-defined]
    if is_torch_array(matrix) and matrix.is_cuda:
        return _gpu_loops(matrix.device.index)
    return _cpu_loops() if isinstance(matrix, np.ndarray) else PLAIN_LOOPS


class CheckedLoops(Loops):
    """Each loop is one launch if its kernel has passed a check on this GPU, and else is plain.

    The kernels round to integers and floats, not to tables.
    """

    def __init__(self, device: Device) -> None:
        self.device = device

    def search(
        self, groups: Array, grid: Grid, second: Array | None, importance: Array | None
    ) -> Fit:
        loops = PLAIN_LOOPS
        if factors(grid) and not grid.number.levels:
            weighted = importance is not None
            loops = self._choose("scale search", check_search, groups, grid, weighted)
        return loops.search(groups, grid, second, importance)

    def round_panel(self, panel: Panel, fit: Fit, grid: Grid) -> None:
        loops = PLAIN_LOOPS
        if not grid.number.levels:
            loops = self._choose("GPTQ", check_panel, panel.columns, grid)
        loops.round_panel(panel, fit, grid)

    def _choose(self, name: str, check: Callable[..., None], like: Array, *case: object) -> Loops:
        def build() -> Loops:
            from .fused import FusedLoops  # imports Triton

            return FusedLoops(self.device)

        candidates = (
            Candidate(
                name, build, cuda_refusal(self.device), lambda loops: check(loops, like, *case)
            ),
            Candidate("reference", lambda: PLAIN_LOOPS),
        )
        return _chosen.choose((name, self.device, type(like), *case), candidates, self.device, None)


@cache
def _cpu_loops() -> Loops:
    if missing_package("numba"):  # the core does not need it, and the codes are the same
        return PLAIN_LOOPS
    from .rounding import RoundingLoops

    return RoundingLoops()


def _gpu_loops(index: int) -> Loops:
    try:
        return CheckedLoops(find_device(f"cuda:{index}"))
    except QuantizationError:  # another maker's GPU, or no bindings to ask the driver with
        return CheckedLoops(Device("cuda", index))
