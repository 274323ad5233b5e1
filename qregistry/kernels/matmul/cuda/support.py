"""Which layouts the GPU kernels multiply in 8 bits. Nothing here imports a compiler."""

import math

from qregistry.kernels.cuda.support import cuda_refusal
from qregistry.kernels.runtime import Device
from qregistry.layout import STRIP, Layout

QUARTER = 32  # columns that are decoded and multiplied at a time


def has_8_bit_matmul(layout: Layout, device: Device) -> bool:
    """Whether a kernel multiplies this layer's quantized inputs in hardware on this device."""
    weight, inputs = layout.scheme.weight, layout.scheme.input
    if inputs is None or cuda_refusal(device) or inputs.zero_point or inputs.second_scale:
        return False
    number = weight.number
    if inputs.element == "int8":  # a code less its zero point must fit the operand
        fits = number.is_integer and (layout.bits < 8 or not weight.zero_point)
    else:
        exact = number.packed_as == "e4m3" or (number.is_integer and layout.bits <= 4)
        fits = exact and inputs.element == "e4m3" and device.capability >= 89
    group = input_group(layout)
    # Integer sums can be scaled only between two instructions.
    return fits and math.gcd(layout.chunk, group) % QUARTER == 0 and not (group and layout.gathered)


def dot_warps(dtype: str, device: Device) -> int:
    """Warps for a kernel that uses `tl.dot`.

    Given 4 or 8 on sm_100, Triton 3.6 rounds float32 operands to TF32 in spite of `ieee`.
    """
    return 16 if dtype == "float32" and 100 <= device.capability < 120 else 4


def input_group(layout: Layout) -> int:
    """Columns that share an input scale, or 0 where a whole row does."""
    grid = layout.scheme.input
    if grid is None or (grid.static and not grid.second_scale):
        return 0
    return grid.group[1] if 0 < grid.group[1] < layout.k else 0


def scale_span(layout: Layout) -> int:
    """Columns of a strip over which neither operand's scale changes."""
    return math.gcd(STRIP, layout.chunk, input_group(layout))
