"""The Hadamard transform in Triton."""
# mypy: allow-untyped-defs

import triton
import triton.language as tl


@triton.jit
def hadamard(x, LEVELS: tl.constexpr, EXACT: tl.constexpr):
    """Blocks of `2 ** LEVELS` neighbours times Sylvester's matrix, which is not normalized.

    Unless `EXACT`, `a - b` is derived from `a + b`: half the reductions, for one more rounding.
    """
    for level in tl.static_range(LEVELS):
        x = _butterfly(x, 1 << level, EXACT)
    return x


@triton.jit
def _butterfly(x, DISTANCE: tl.constexpr, EXACT: tl.constexpr):
    pairs = x.reshape(x.numel // (2 * DISTANCE), 2, DISTANCE)
    first = tl.arange(0, 2)[None, :, None] == 0
    sums = tl.sum(pairs, 1, keep_dims=True)
    if EXACT:
        differences = tl.sum(tl.where(first, pairs, -pairs), 1, keep_dims=True)
    else:
        differences = sums - 2 * pairs
    return tl.where(first, sums, differences).reshape(x.shape)
