"""An encoder for FastDeploy's 2-bit convolutional code.

A row's slope and offset turn each of the 256 bytes into four weights, so encoding is vector
quantization: take the nearest of 256 points, at the best of a few scales for each group.
"""

from functools import cache

import numpy as np

from qregistry.base.arrays import Array, asarray_like, cast, namespace, pad
from qregistry.base.errors import QuantizationError
from qregistry.numerics.elements import CCQ, round_scale
from qregistry.numerics.scheme import Scheme
from qregistry.numerics.weight import QuantizedWeight

# The best of 12,000 random pairs for Gaussian weights. Every word stays within 15 bits and is
# exact in float32, so decoders agree whether or not they fuse the multiply and the add.
CODE_MAP = np.array([[120.9453125, 915.0]], np.float32)
STEPS = (0.056, 0.063, 0.071, 0.08, 0.092, 0.11)  # the steps tried, per unit of a group's RMS
GROUP, MAX_SCALE = 64, 15
CPU_BATCH, GPU_BATCH = 256, 1 << 14  # groups at a time; each has 16 x 256 distances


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
    shortcuts = asarray_like(weight, _shortcuts())
    found = [
        _encode_groups(vectors[i : i + batch], rms[i : i + batch], shortcuts)
        for i in range(0, len(rms), batch)
    ]
    codes, scales = (xp.concat(parts).reshape(n, -1) for parts in zip(*found, strict=True))
    return QuantizedWeight(
        scheme,
        codes[:, : k // 4],
        scales,
        second_scale=second[:, 0],
        code_map=xp.tile(asarray_like(weight, CODE_MAP), (n, 1)),
    )


def _encode_groups(vectors: Array, rms: Array, shortcuts: Array) -> tuple[Array, Array]:
    """The bytes [groups, 16] and the whole-number scale of each group."""
    xp, points = namespace(vectors), asarray_like(vectors, _points())
    scales, least = xp.zeros_like(rms), xp.sum(vectors * vectors, axis=(1, 2))
    for step in STEPS:
        scale = xp.round(rms * step).clip(1, MAX_SCALE)
        cell = xp.floor(vectors / (2 * scale[:, None, None]) + 16).clip(0, 31)
        near = shortcuts[
            cast(cell @ asarray_like(cell, [32.0**3, 32.0**2, 32, 1], "float32"), "int32")
        ]
        miss = xp.take(points, cast(near, "int64").reshape(-1), axis=0).reshape(vectors.shape)
        miss = miss * scale[:, None, None] - vectors
        error = xp.sum(miss * miss, axis=(1, 2))
        scales, least = xp.where(error < least, scale, scales), xp.minimum(error, least)
    codes = _nearest((vectors / scales.clip(1, None)[:, None, None]).reshape(-1, 4))
    return codes.reshape(len(rms), -1), scales


def _nearest(vectors: Array) -> Array:
    points = asarray_like(vectors, _points())
    distances = vectors @ (-2 * points.T)  # less each vector's own square
    distances += (points * points).sum(1)
    return cast(namespace(vectors).argmin(distances, axis=1), "uint8")


@cache
def _shortcuts() -> np.ndarray:
    """The nearest point to each cell of side 2: close enough for comparing scales."""
    cells = np.indices((32,) * 4, np.float32).reshape(4, 256, -1).transpose(1, 2, 0) * 2 - 31
    return np.concatenate([_nearest(part) for part in cells])


@cache
def _points() -> np.ndarray:
    """The four weights that each byte stands for."""
    return CCQ.decode(np.arange(256, dtype=np.uint8)[None], CODE_MAP).reshape(256, 4)
