"""The inner loops with which calibration rounds."""

import numpy as np

from qregistry.base.arrays import Array
from qregistry.kernels.dispatch import missing_package
from qregistry.kernels.quantizing import loops_for
from qregistry.numerics.quantizers.loops import Loops

MIN_WIDTH = 384  # a model of narrower layers is done before the loops are compiled


def calibrating_loops(matrix: Array) -> Loops:
    """For a weight, some of its rows, or the moments of its inputs."""
    if (
        not isinstance(matrix, np.ndarray)
        or matrix.shape[1] < MIN_WIDTH
        or missing_package("numba")
    ):
        return loops_for(matrix)
    from qregistry.kernels.quantizing.cpu import CompiledLoops  # imports numba

    return CompiledLoops()
