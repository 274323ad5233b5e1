"""The same weight in the terms of another scheme. Codes never change."""

from dataclasses import replace

import numpy as np

from qregistry.base.errors import QuantizationError, warn
from qregistry.numerics.elements import round_scale
from qregistry.numerics.scheme import Scheme
from qregistry.numerics.weight import QuantizedWeight


def convert_scales(weight: QuantizedWeight, scheme: Scheme) -> QuantizedWeight:
    """A numpy weight in a scheme whose groups lie within its own. Scales may be rounded."""
    if weight.scheme.permuted and not scheme.permuted:
        raise QuantizationError(
            'its columns are in activation order although the config denies it; set "desc_act"'
        )
    old, new = weight.scheme.weight, scheme.weight
    height, width = new.group_shape(weight.shape)
    scales, zeros = weight.scales, weight.zeros
    if zeros is None and new.zero_point:
        zeros = np.zeros(scales.shape, np.int8)
    if old.group_shape(weight.shape) != (height, width):
        index = np.ix_(weight.row_groups()[::height], weight.column_groups()[::width])
        scales, zeros = scales[index], None if zeros is None else zeros[index]
    if new.scale not in (old.scale, "float32"):
        scales = _rounded(scales, new.scale)
    return replace(weight, scheme=scheme, scales=scales, zeros=zeros)


def _rounded(scales: np.ndarray, kind: str) -> np.ndarray:
    sizes = abs(scales)
    rounded = np.where(sizes > 0, round_scale(sizes, kind), sizes)
    if abs(rounded - sizes).max() > sizes.max() / 256:
        raise QuantizationError(
            f"its scales, up to {sizes.max():.3g}, are outside the range of {kind}; use the format "
            "compressed-tensors"
        )
    return np.copysign(rounded, scales)


def share_second_scale(weights: list[QuantizedWeight]) -> list[QuantizedWeight]:
    """Give NVFP4 layers that engines fuse the one second scale that they assume.

    Where the scales differ by powers of two, the block scales' exponents make up for it.
    """
    seconds = [weight.arrays()["second_scale"] for weight in weights]
    top = max(second.max() for second in seconds)
    ratios = [second[:, None] / top for second in seconds]
    if all((ratio == 1).all() for ratio in ratios):
        return weights
    if any((np.frexp(ratio)[0] != 0.5).any() for ratio in ratios):
        warn(
            "q, k and v, or gate and up, have different NVFP4 second scales. They are saved as "
            "they are, but engines that fuse those layers assume one; for such an engine, quantize "
            "the float model with qregistry quantize"
        )
        return weights
    shared = []
    for weight, ratio in zip(weights, ratios, strict=True):
        exact = weight.scales * ratio
        scales = np.where(exact > 0, round_scale(exact, "e4m3"), exact)
        second = np.full(len(ratio), top, np.float32)
        shared.append(replace(weight, scales=scales, second_scale=second))
        if (scales != exact).any() and (shared[-1].values() != weight.values()).any():
            warn(
                "to share one NVFP4 second scale over q, k and v, or gate and up, the scales of "
                "blocks 10,000 times smaller than the largest were rounded"
            )
    return shared
