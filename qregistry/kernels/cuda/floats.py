"""Floats and their bits in Triton: rounding to small types, and reading them back.

Each function gives the bits of its twin in `qregistry.numerics`.
"""
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from qregistry.numerics.elements import EXPONENT_FIELD

EXPONENT = tl.constexpr(EXPONENT_FIELD)
INTEGER_MAGIC = tl.constexpr(1.5 * 2.0**23)  # near it, a float32 holds only integers


@triton.jit
def to_bits(values):
    return values.to(tl.int32, bitcast=True)


@triton.jit
def from_bits(bits):
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def clip(values, low, high):
    """NaN stays NaN."""
    return tl.minimum(tl.maximum(values, low, tl.PropagateNan.ALL), high, tl.PropagateNan.ALL)


@triton.jit
def copy_sign(magnitudes, values):
    return from_bits(to_bits(magnitudes) | (to_bits(values) & -0x80000000))


@triton.jit
def binade(magnitudes, MIN_EXPONENT: tl.constexpr):
    """The bits of the power of two below each magnitude, or of the smallest normal number."""
    return tl.maximum(to_bits(magnitudes) & EXPONENT, (127 + MIN_EXPONENT) << 23)


@triton.jit
def round_magnitude(magnitudes, MANTISSA: tl.constexpr, MIN_EXPONENT: tl.constexpr):
    """The nearest small floats, and their codes, for magnitudes within range.

    It adds and takes away the power of two whose float32 spacing is the small float's.
    """
    power = binade(magnitudes, MIN_EXPONENT)
    magic = power + ((23 - MANTISSA) << 23)
    total = magnitudes + from_bits(magic)
    codes_below = (power >> (23 - MANTISSA)) - ((127 + MIN_EXPONENT) << MANTISSA)
    return total - from_bits(magic), to_bits(total) - magic + codes_below


@triton.jit
def round_scale(scales, TYPE: tl.constexpr):
    if TYPE == "e4m3":
        scales, _ = round_magnitude(tl.minimum(tl.maximum(scales, 2.0**-9), 448.0), 3, -6)
    elif TYPE == "float16":
        scales = tl.minimum(tl.maximum(scales, 2.0**-24), 65504.0).to(tl.float16).to(tl.float32)
    else:
        scales = tl.maximum(scales, 2.0**-126)
        if TYPE == "bfloat16":
            scales = scales.to(tl.bfloat16).to(tl.float32)
        elif TYPE == "e8m0":
            scales = from_bits((to_bits(scales) + 0x7FFFFF) & EXPONENT)
    return scales


@triton.jit
def decode_e4m3(codes):
    """From int8. Placed in a float16, a code's bits are its value over 256."""
    bits = (codes.to(tl.int16) << 7) & -0x4080
    return bits.to(tl.float16, bitcast=True).to(tl.float32) * 256.0


@triton.jit
def decode_e8m0(codes):
    """From unsigned codes, of which 0 is a subnormal."""
    return from_bits(tl.maximum(codes.to(tl.int32) << 23, 1 << 22))
