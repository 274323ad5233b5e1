"""The quickest way for calibration to round, on each device."""

import numpy as np

from qregistry.base.arrays import Array
from qregistry.kernels.dispatch import missing_package
from qregistry.kernels.quantizing import loops_for
from qregistry.numerics.quantizers.loops import Loops
from qregistry.numerics.quantizers.weights import CPU_BAND, quantize_weight
from qregistry.numerics.scheme import Scheme
from qregistry.numerics.weight import QuantizedWeight, concatenate

MIN_WIDTH = 384  # a model of narrower layers is done before the loops are compiled
MIN_THREADED = 1 << 21  # values; for fewer, threads only contend with the framework's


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


def round_to_nearest(weight: Array, scheme: Scheme, energy: Array) -> QuantizedWeight:
    """`quantize_weight`, which takes no threads for a single band."""
    (n, k), grid = weight.shape, scheme.weight
    is_small = isinstance(weight, np.ndarray) and n * k < MIN_THREADED
    step = max(1, CPU_BAND // k) if is_small and grid.group[0] == 1 and not grid.second_scale else n
    loops = calibrating_loops(weight)
    bands = (weight[start : start + step] for start in range(0, n, step))
    return concatenate([quantize_weight(band, scheme, energy, loops) for band in bands])
