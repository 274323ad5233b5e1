"""What calibration keeps of a layer's inputs, and of the keys and values."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np

from qregistry.base.arrays import Array, Tensor, asarray_like, namespace, to_numpy
from qregistry.loading.cache_scales import CacheScales
from qregistry.numerics.hadamard import rotate
from qregistry.numerics.scheme import CacheScheme

from .harness import Harness, intercepted

SAMPLE = 256  # tokens that are kept
LONGEST = 8.0  # a token's length counts up to this many times the median


class InputStatistics:
    """Statistics of inputs [tokens, K], after any rotation. All but the Hessian are numpy.

    Attributes:
        count: The tokens seen.
        spoiled: The tokens left out for holding NaN or infinity.
        floor: This share of the mean channel's energy is added to every channel's.
        sample: A random choice of `kept` of the tokens.
    """

    def __init__(
        self,
        width: int,
        hadamard: int = 0,
        with_hessian: bool = False,
        floor: float = 0.0,
        kept: int = SAMPLE,
    ) -> None:
        self.floor = floor
        self.kept = kept
        self.hadamard = hadamard
        self.with_hessian = with_hessian
        self.count = self.spoiled = 0
        self.low, self.high, self._squares = np.zeros((3, width), np.float32)
        self.sample = np.empty((0, width), np.float32)
        self._draws = np.empty(0)  # the sample is the tokens with the lowest random numbers
        self._sum: Array | None = None  # of x x'
        self._waiting: list[Array] = []  # an expert's few tokens are smaller than their Hessian

    def add(self, rows: Array) -> None:
        xp = namespace(rows)
        finite = xp.all(xp.isfinite(rows), axis=1)
        self.spoiled += int(xp.count_nonzero(~finite))
        rows = rotate(rows[finite], self.hadamard)  # a copy, which the model cannot change
        if not len(rows):
            return
        self.low = np.minimum(self.low, to_numpy(xp.min(rows, axis=0)))
        self.high = np.maximum(self.high, to_numpy(xp.max(rows, axis=0)))
        lengths = to_numpy(xp.linalg.vector_norm(rows, axis=1))
        rows *= asarray_like(rows, self._clipping(lengths)[:, None])
        self._squares += to_numpy(xp.sum(rows * rows, axis=0))
        draws = np.random.default_rng(self.count).random(len(rows))
        drawn = np.argsort(draws)[: self.kept]
        draws = np.concatenate([self._draws, draws[drawn]])
        kept = np.argsort(draws)[: self.kept]
        self.sample = np.concatenate([self.sample, to_numpy(rows[asarray_like(rows, drawn)])])[kept]
        self._draws = draws[kept]
        self.count += len(rows)
        if self.with_hessian:
            self._waiting.append(rows)
            if sum(map(len, self._waiting)) >= rows.shape[1]:
                self._sum = self._gram()
                self._waiting = []

    @property
    def energy(self) -> np.ndarray:
        """Each channel's mean square, damped."""
        energy = self._squares / self.count
        doubt = min(0.05 + 2.5 * len(energy) / self.count, 1.0)
        return energy + doubt * _typical(energy) + self.floor * energy.mean()

    def hessian(self) -> Array:
        """The mean of x x', damped so that it is safely positive definite."""
        hessian = self._gram() / self.count
        diagonal = asarray_like(hessian, np.arange(len(hessian)))
        hessian[diagonal, diagonal] += asarray_like(hessian, self._damping())
        return hessian

    def _clipping(self, lengths: np.ndarray) -> np.ndarray:
        """A text's first token can be 1,000 times longer than the rest, but matters no more.

        At its full weight, GPTQ would spoil every other token's result for its sake.
        """
        known = np.concatenate([lengths, np.linalg.norm(self.sample, axis=1)])
        limit = LONGEST * float(np.median(known[known > 0])) if known.any() else 1.0
        return limit / np.maximum(lengths, limit)

    def _gram(self) -> Array:
        if not self._waiting:
            assert self._sum is not None
            return self._sum
        rows = namespace(self._waiting[0]).concat(self._waiting)
        return rows.T @ rows if self._sum is None else self._sum + rows.T @ rows

    def _damping(self) -> np.ndarray:
        """The fewer tokens per channel, the less their correlations are to be trusted."""
        energy = self._squares / self.count
        doubt = len(energy) / self.count
        even = (0.05 + 1.5 * doubt) * _typical(energy) + self.floor * energy.mean()
        return (0.003 + 0.5 * doubt) * energy + even


def _typical(energy: np.ndarray) -> float:
    """The median channel's, as a few massive ones can make up nearly all of the mean."""
    return float(np.median(energy[energy > 0])) if energy.any() else 1.0


class CacheRanges:
    """The range of each key and value channel that an attention module stores."""

    def __init__(self, harness: Harness) -> None:
        self.harness = harness
        self.ends: dict[str, np.ndarray] = {}  # [2, heads, head size]: the lowest and the highest

    def tap(self, forward: Callable, *args: Any, **kwargs: Any) -> Any:
        """A wrapper of the attention module. Keys reach the cache after rotary embedding."""
        with ExitStack() as undo:
            for value in (*args, *kwargs.values()):
                if hasattr(value, "get_seq_length"):
                    cache = getattr(value, "self_attention_cache", value)
                    undo.enter_context(intercepted(cache, "update", self._update))
            return forward(*args, **kwargs)

    def _update(
        self, update: Callable, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        for prefix, tensor in (("k", keys), ("v", values)):
            states = self.harness.array(tensor)  # [batch, heads, tokens, head size]
            xp = namespace(states)
            states = xp.where(xp.isfinite(states), states, 0.0)
            low, high = (to_numpy(end(states, axis=(0, 2))) for end in (xp.min, xp.max))
            before = self.ends.get(prefix, (0, 0))
            self.ends[prefix] = np.stack([np.minimum(low, before[0]), np.maximum(high, before[1])])
        return update(keys, values, *args, **kwargs)

    def divide_values(self, factors: np.ndarray) -> None:
        """Follow a fold into the attention's value projection."""
        if "v" in self.ends and self.ends["v"][0].size == factors.size:
            self.ends["v"] /= factors.reshape(self.ends["v"].shape[1:])

    def scales(self, scheme: CacheScheme) -> CacheScales:
        """Plain FP8 gets one scale per layer: finer ones gain nothing, and engines want one."""
        number = scheme.number
        found = {}
        whole = number.is_float and not scheme.zero_point
        axes: tuple[int, ...] = (0, 1) if whole else (1,)
        if scheme.per_channel:
            axes = ()
        for prefix, (low, high) in self.ends.items():
            low, high = low.min(axes).reshape(-1), high.max(axes).reshape(-1)
            if scheme.zero_point:
                step = (high - low) / np.float32(number.max - number.min)
            else:
                step = np.maximum(-low, high) / np.float32(number.max)
            step = found[f"{prefix}_scale"] = np.where(step > 0, step, np.float32(1))
            if scheme.zero_point:
                zero = number.min - low / step
                found[f"{prefix}_zero_point"] = zero if number.is_float else np.round(zero)
        return CacheScales(**found)
