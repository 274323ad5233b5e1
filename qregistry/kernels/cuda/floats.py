"""A float32 and its bits, in Triton."""
# mypy: allow-untyped-defs

import triton
import triton.language as tl


@triton.jit
def to_bits(values):
    return values.to(tl.int32, bitcast=True)


@triton.jit
def from_bits(bits):
    return bits.to(tl.float32, bitcast=True)
