"""An encoder for FastDeploy's 2-bit convolutional code.

A row's slope and offset turn each of the 256 bytes into four weights, so encoding is vector
quantization: take the nearest of 256 points, at the best of a few scales for each group.
"""

import numpy as np

from ..arrays import Array, beside, cast, namespace, pad
from ..elements import decode_ccq, round_scale
from ..errors import QuantizationError
from ..scheme import Scheme
from ..weight import QuantizedWeight

# The best of 12,000 random pairs for Gaussian weights. Every word stays within 15 bits and is
# exact in float32, so decoders agree whether or not they fuse the multiply and the add.
CODE_MAP = np.array([[120.9453125, 915.0]], np.float32)
POINTS = decode_ccq(np.arange(256, dtype=np.uint8)[None], CODE_MAP).reshape(256, 4)
STEPS = (0.055, 0.062, 0.069, 0.078, 0.09)  # the steps tried, per unit of a group's RMS
GROUP, MAX_SCALE = 64, 15
CPU_BATCH, GPU_BATCH = 64, 1 << 14  # groups at a time; each has 16 x 256 distances


def encode_ccq(weight: Array, scheme: Scheme) -> QuantizedWeight:
    """Encode a finite float32 [N, K]."""
    xp, (n, k) = namespace(weight), weight.shape
    if k % 4:
        raise QuantizationError(f"2-bit weights have a multiple of 4 inputs, not {k}")
    top = xp.max(abs(weight), axis=1, keepdims=True).clip(2.0**-100, None)
    groups = pad(weight / top, n, k + -k % GROUP).reshape(n, -1, GROUP)
    rms = xp.sqrt(xp.mean(groups * groups, axis=2))
    widest = xp.max(rms, axis=1, keepdims=True) * STEPS[-2] / MAX_SCALE
    second = round_scale(widest * top, "bfloat16")
    unit = second / top
    vectors, rms = (groups / unit[..., None]).reshape(-1, GROUP // 4, 4), (rms / unit).reshape(-1)
    batch = CPU_BATCH if isinstance(weight, np.ndarray) else GPU_BATCH
    found = [
        _nearest(vectors[i : i + batch], rms[i : i + batch]) for i in range(0, len(rms), batch)
    ]
    codes, scales = (xp.concat(parts).reshape(n, -1) for parts in zip(*found, strict=True))
    return QuantizedWeight(
        scheme,
        codes[:, : k // 4],
        scales,
        second_scale=second[:, 0],
        code_map=xp.tile(beside(weight, CODE_MAP), (n, 1)),
    )


def _nearest(vectors: Array, rms: Array) -> tuple[Array, Array]:
    """The bytes [groups, 16] and the whole-number scale of each group."""
    xp, points = namespace(vectors), beside(vectors, POINTS)
    # With a 1 appended to a vector, one product gives its squared distances, less a constant.
    table = xp.concat([-2 * points.T, xp.sum(points * points, axis=1)[None]])
    ones = xp.ones_like(vectors[..., :1])
    codes, scales = xp.zeros_like(vectors[..., 0], dtype=xp.uint8), xp.zeros_like(rms)
    least = xp.sum(vectors * vectors, axis=(1, 2))  # the error of the scale 0
    for step in STEPS:
        scale = xp.round(rms * step).clip(1, MAX_SCALE)
        scaled = xp.concat([vectors / scale[:, None, None], ones], axis=2)
        nearest = xp.argmin(scaled.reshape(-1, 5) @ table, axis=1).reshape(codes.shape)
        miss = points[nearest] * scale[:, None, None] - vectors
        error = xp.sum(miss * miss, axis=(1, 2))
        better, least = error < least, xp.minimum(error, least)
        codes = xp.where(better[:, None], cast(nearest, "uint8"), codes)
        scales = xp.where(better, scale, scales)
    return codes, scales
