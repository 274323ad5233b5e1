"""Stored scales that are finite, and still cannot be what their producer wrote."""

import numpy as np

from qregistry.base.errors import QuantizationError, warn
from qregistry.naming.names import Layer
from qregistry.numerics.weight import QuantizedWeight

_E8M0_ZERO_BYTE = 2.0**-127
_DAMAGED = "the checkpoint is damaged"


def check_scales(weight: QuantizedWeight, layer: Layer) -> None:
    """For a numpy weight that has just been read."""
    _check_signs(weight)
    _check_not_zero(weight, layer)
    if weight.second_scale is not None:
        largest = float(abs(weight.scales).max()) * float(abs(weight.second_scale).max())
        if np.isfinite(largest) and largest > float(np.finfo(np.float32).max):
            raise QuantizationError(f"its scales times its second scale overflow; {_DAMAGED}")


def _check_signs(weight: QuantizedWeight) -> None:
    """AutoRound negates the scales of integer groups to use their lowest code, so those pass."""
    positive = {"pre_quant_scale": weight.column_scale}
    if weight.code_map is None and weight.scheme.weight.number.is_float:
        positive |= {"scales": weight.scales, "second scale": weight.second_scale}
    for name, array in positive.items():
        if array is not None and (array < 0).any():
            raise QuantizationError(f"a negative number in its {name}; {_DAMAGED}")


def _check_not_zero(weight: QuantizedWeight, layer: Layer) -> None:
    grid = weight.scheme.weight
    floor = _E8M0_ZERO_BYTE if grid.scale == "e8m0" else 0
    if (abs(weight.scales) <= floor).all():
        fault = "its scales are all zero"
    elif weight.second_scale is not None and not weight.second_scale.any():
        fault = "its second scale is zero, as from an infinite global scale"
    elif weight.column_scale is not None and not weight.column_scale.any():
        fault = "its pre_quant_scale is all zero"
    else:
        return
    # For a weight of zeros, producers write zero scales and one code throughout: 0, or junk.
    codes = weight.codes if grid.number.has_code_map else grid.number.decode(weight.codes)
    if codes.min() == codes.max():
        return
    if layer.is_expert and grid.scale == "float16":  # a dead expert's scales underflow
        warn(f"{layer.name}: {fault}, so this expert gives zeros")
        return
    raise QuantizationError(f"{fault}, although its codes hold a weight; {_DAMAGED}")
