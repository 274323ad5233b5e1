"""Channel scaling: a weight's column grows by a factor, and its input shrinks by the same.

AWQ uses this to round the columns that matter more finely, and SmoothQuant to tame outliers among
the inputs. Here both propose factors, and one estimate of the output error chooses.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from qregistry.base.arrays import FLOATS
from qregistry.numerics.scheme import Grid, Scheme

from .grid import fit_range, second_scale
from .inputs import fake_quantize
from .loops import PLAIN_LOOPS, Loops
from .weights import quantize_weight

ROWS = 128  # of each weight, for the estimate
LIMITS = 1 / 8, 1024.0  # around the median; a small factor could make a float16 input overflow
WORTHWHILE = 0.98  # of the error without scaling


class Channels(NamedTuple):
    """What is known of each of K input channels, in numpy.

    Attributes:
        price: What a squared error in its weight column costs.
        low, high: Its range, which includes zero.
        sample: Some inputs, [tokens, K].
    """

    price: np.ndarray
    low: np.ndarray
    high: np.ndarray
    sample: np.ndarray


def static_scales(low: np.ndarray, high: np.ndarray, grid: Grid) -> dict[str, np.ndarray]:
    """What a static input grid stores to cover these ranges, by `QuantizedWeight`'s names."""
    low, high = (np.array([end], np.float32) for end in (low.min(), high.max()))
    if grid.second_scale:
        return {"input_scale": second_scale(np.maximum(-low, high), grid)}
    scale, zero, _ = fit_range(low, high, grid)
    return {"input_scale": scale} | ({} if zero is None else {"input_zero": zero})


def choose_factors(
    layers: Sequence[tuple[np.ndarray, Scheme]],
    channels: Channels,
    ties: np.ndarray | None = None,
    loops: Loops = PLAIN_LOOPS,
) -> np.ndarray | None:
    """float32 [K] for layers that read one input, or None if scaling would not help.

    Each layer is given by some rows of its weight. Channels with equal `ties` get one factor.
    """
    # Rows count alike, whatever their size: a small row is not an unimportant one.
    sizes = [_floored(np.mean(rows * rows, axis=1, keepdims=True)) for rows, _ in layers]
    reach = [
        np.sum(rows * rows / size, axis=0) for (rows, _), size in zip(layers, sizes, strict=True)
    ]

    def error(factors: np.ndarray) -> float:
        total, inputs = 0.0, channels.sample / factors
        for (rows, scheme), size, gain in zip(layers, sizes, reach, strict=True):
            rounded = quantize_weight(rows * factors, _plain(scheme), loops=loops).values()
            total += np.sum((rounded / factors - rows) ** 2 / size, axis=0) @ channels.price
            if grid := scheme.input:
                ends = channels.low / factors, channels.high / factors
                stored = static_scales(*ends, grid).values() if grid.static else ()
                miss = (fake_quantize(inputs, grid, *stored) - inputs) * factors
                total += np.mean(miss * miss, axis=0) @ gain
        return total

    weights, price = (
        np.log(_floored(np.sum(reach, axis=0))) / 2,
        np.log(_floored(channels.price)) / 2,
    )
    proposals = [strength * price - 0.5 * weights for strength in (0.2, 0.35, 0.5)]
    if any(scheme.input for _, scheme in layers):
        peak = np.log(_floored(np.maximum(-channels.low, channels.high)))
        proposals += [
            share * peak - (1 - share) * weights for share in (0.35, 0.5, 0.65, 0.8, 0.95)
        ]
    if ties is not None:
        proposals = [(np.bincount(ties, logs) / np.bincount(ties))[ties] for logs in proposals]
    found = [np.exp(logs - np.median(logs)).clip(*LIMITS).astype(np.float32) for logs in proposals]
    errors = [error(factors) for factors in found]
    helps = min(errors) < WORTHWHILE * error(np.ones_like(found[0]))
    return found[int(np.argmin(errors))] if helps else None


def _plain(scheme: Scheme) -> Scheme:
    """A quick stand-in for it. Without a search, the rounding of 16-bit scales would be noise."""
    if scheme.weight.scale in FLOATS:
        scheme = scheme.with_weight(scale="float32")
    return replace(scheme, algorithm="rtn")


def _floored(values: np.ndarray) -> np.ndarray:
    """Dead channels and rows get a small positive value."""
    return np.maximum(values, max(1e-3 * float(np.median(values)), 1e-30))
