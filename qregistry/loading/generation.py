"""What every model library's `generate` is given: how to sample, a cache, and a streamer."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import takewhile
from numbers import Integral, Real
from typing import Any, TypeAlias

from qregistry.base.arrays import Tensor
from qregistry.base.errors import QuantizationError

Emit: TypeAlias = Callable[[int], bool | None]  # takes each new token; true ends the text

_RANGES: dict[str, tuple[type[Any], Callable[[Any], bool], str]] = {
    "temperature": (Real, lambda x: 0 <= x < math.inf, "a number of 0 or more"),
    "top_p": (Real, lambda x: 0 < x <= 1, "a number above 0 and at most 1"),
    "top_k": (Integral, lambda x: x >= 0, "a whole number of 0 or more"),
    "repetition_penalty": (Real, lambda x: 0 < x < math.inf, "a number above 0"),
    "seed": (Integral, lambda x: 0 <= x < 2**63, "a whole number from 0 to 2**63 - 1"),
}


@dataclass
class Sampling:
    """Greedy unless one of the first three is given. The generation config supplies the rest."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    repetition_penalty: float | None = None
    seed: int | None = None

    def __post_init__(self) -> None:
        for name, (kind, is_in_range, expected) in _RANGES.items():
            if (value := getattr(self, name)) is None:
                continue
            if not (isinstance(value, kind) and is_in_range(value)):
                raise QuantizationError(f"{name} is {expected}, not {value!r:.60}")
            setattr(self, name, float(value) if kind is Real else int(value))  # libraries insist

    @property
    def is_greedy(self) -> bool:
        if self.temperature is None:
            return self.top_p is None and self.top_k is None
        return self.temperature == 0

    def options(self) -> dict[str, float]:
        """As keywords of a library's `generate`."""
        names = ["repetition_penalty"]
        if not self.is_greedy:
            names += ["temperature", "top_p", "top_k"]
        return {name: value for name in names if (value := getattr(self, name)) is not None}


GREEDY = Sampling()


@dataclass
class PrefixCache:
    """The KV cache of the last text, for a next prompt that begins in the same way."""

    tokens: list[int] = field(default_factory=list)
    cache: Any = None  # the fused step's, or the library's own

    def take(self, prompt: list[int], crop: Callable[[Any, int], bool]) -> Any:
        """The cache of as much of the prompt as is known, short of its last token; or None.

        It is handed over, so that a generation that is interrupted leaves no half-written cache.
        `crop` cuts a cache to at most some length, and says whether it could.
        """
        cache, self.cache = self.cache, None
        shared = sum(takewhile(bool, map(operator.eq, self.tokens, prompt[:-1])))
        return cache if cache is not None and shared and crop(cache, shared) else None

    def put(self, tokens: list[int], cache: object) -> None:
        self.tokens = tokens
        self.cache = cache


def crop_library_cache(plain_layer: type, cache: Any, length: int) -> bool:
    """Only a `plain_layer` can be cropped: others have dropped or merged their earlier tokens."""
    if not hasattr(cache, "layers"):
        return False
    if (surplus := cache.get_seq_length() - length) > 0:
        if any(type(layer) is not plain_layer for layer in cache.layers):
            return False
        cache.crop(-surplus)
    return True


class TokenStreamer:
    """The `streamer` of a library's `generate`. It calls `emit` with each token past the prompt."""

    def __init__(self, emit: Emit) -> None:
        self.emit = emit
        self.past_prompt = False
        self.stopped = False
        self.tokens: list[int] = []

    def put(self, tokens: Tensor) -> None:
        if self.past_prompt:
            for token in tokens.reshape([-1]).tolist():  # type: ignore[attr-defined]
                self.add(token)
        self.past_prompt = True

    def add(self, token: int) -> None:
        if not self.stopped:  # a library may run a step ahead
            self.tokens.append(token)
            self.stopped = bool(self.emit(token))

    def end(self) -> None:
        pass

    def stopping_criterion(self) -> Callable[..., bool]:
        """A function, since paddleformers would copy a method with its object."""
        return lambda *_, **__: self.stopped
