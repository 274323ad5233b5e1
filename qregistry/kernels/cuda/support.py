"""Which problems the GPU kernels take. Nothing here imports a compiler."""

import importlib.util
import math
from functools import cache

from ...layout import STRIP, Layout
from ..reference import Problem
from ..runtime import Device

PLANE = 32  # columns that are decoded and multiplied at a time


def triton_refusal(problem: Problem) -> str | None:
    return _device_refusal(problem.device)


def gluon_refusal(problem: Problem) -> str | None:
    narrow = None if problem.dtype != "float32" else "takes 16-bit inputs"
    return triton_refusal(problem) or narrow


def has_product(layout: Layout, device: Device) -> bool:
    """Whether a kernel multiplies this layer's quantized inputs in hardware on this device."""
    weight, inputs = layout.scheme.weight, layout.scheme.input
    if inputs is None or _device_refusal(device) or inputs.zero_point or inputs.second_scale:
        return False
    nibbles = layout.bits == 4 and not weight.number.is_float
    if inputs.element == "int8":
        fits = nibbles or (weight.element.startswith("int") and not weight.zero_point)
    else:
        fits = nibbles or weight.element == "e4m3"
        fits &= inputs.element == "e4m3" and device.capability >= 89
    group = input_group(layout)
    # Integer sums can be scaled only between two instructions.
    return fits and math.gcd(layout.chunk, group) % PLANE == 0 and not (group and layout.gathered)


def input_group(layout: Layout) -> int:
    """Columns that share an input scale, or 0 where a whole row does."""
    grid = layout.scheme.input
    if grid is None or (grid.static and not grid.second_scale):
        return 0
    return grid.group[1] if 0 < grid.group[1] < layout.k else 0


def scale_span(layout: Layout) -> int:
    """Columns of a strip over which neither operand's scale changes."""
    return math.gcd(STRIP, layout.chunk, input_group(layout))


def _device_refusal(device: Device) -> str | None:
    fits = device.type == "cuda" and device.capability >= 80
    return _missing() if fits else "needs sm_80 or later"


@cache
def _missing() -> str | None:
    found = all(importlib.util.find_spec(name) for name in ("triton", "cuda"))
    return None if found and importlib.util.find_spec("cuda.bindings") else "needs the cuda extra"
