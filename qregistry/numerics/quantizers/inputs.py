"""Input quantization by emulation: the definition that fused kernels are checked against."""

import numpy as np

from qregistry.base.arrays import Array, namespace
from qregistry.numerics.scheme import Grid

from .grid import Fit, extremes, fit_range, from_groups, restore, second_scale, snap, to_groups


def fake_quantize(
    x: Array, grid: Grid, scale: Array | None = None, zero: Array | None = None
) -> Array:
    """float32 [M, K], quantized and dequantized. No row depends on another.

    `scale` and `zero` are a static grid's stored values, shaped [1] or [M, 1].
    """
    with np.errstate(invalid="ignore", over="ignore"):  # a NaN or infinite row stays so
        if grid.static and not grid.second_scale:
            assert scale is not None
            fit = Fit(scale, zero)
            return restore(snap(x, fit, grid), fit)
        groups = to_groups(x, grid)
        if grid.second_scale and not grid.static:
            scale = second_scale(namespace(x).max(abs(x), axis=1, keepdims=True), grid)
        fit = fit_range(*extremes(groups), grid, scale)
        return from_groups(restore(snap(groups, fit, grid), fit), grid, x.shape)
