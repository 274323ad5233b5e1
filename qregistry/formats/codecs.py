"""Invertible steps between a stored array and an array of a `QuantizedWeight`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from qregistry.base.arrays import numpy_dtype

Step = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Codec:
    """`a | b` decodes with a and then b, and encodes in the opposite order."""

    decode: Step
    encode: Step

    def __or__(self, other: "Codec") -> "Codec":
        return Codec(lambda a: other.decode(self.decode(a)), lambda a: self.encode(other.encode(a)))


def involution(step: Step) -> Codec:
    """A step that undoes itself."""
    return Codec(step, step)


AS_IS = involution(lambda a: a)
TRANSPOSED = involution(lambda a: np.ascontiguousarray(a.T))
RECIPROCAL = involution(lambda a: 1 / a.astype(np.float32))


def viewed(stored: str, meant: str) -> Codec:
    """The same bytes under another type."""
    return Codec(
        lambda a: a.view(numpy_dtype(meant)),
        lambda a: np.ascontiguousarray(a, numpy_dtype(meant)).view(numpy_dtype(stored)),
    )


def reshaped(stored: Sequence[int], meant: Sequence[int]) -> Codec:
    return Codec(lambda a: a.reshape(meant), lambda a: a.reshape(stored))


def times(factor: float) -> Codec:
    return Codec(lambda a: a.astype(np.float32) * factor, lambda a: a / factor)


def offset(amount: int) -> Codec:
    """Unsigned bytes that hold a signed value plus `amount`."""
    return Codec(
        lambda a: (a - np.uint8(amount)).view(np.int8),
        lambda a: a.view(np.uint8) + np.uint8(amount),
    )


SIGNED_NIBBLES = Codec(lambda a: (a ^ 8).view(np.int8) - 8, lambda a: a.view(np.uint8) & 15)


def fields(bits: int, word: type, count: int) -> Codec:
    """Little-endian words along the last axis, to `count` unsigned fields, the lowest first."""
    per_byte, per_word = 8 // bits, np.dtype(word).itemsize * 8 // bits

    def decode(words: np.ndarray) -> np.ndarray:
        octets = np.ascontiguousarray(words).view(np.uint8)
        out = np.empty((*octets.shape[:-1], octets.shape[-1] * per_byte), np.uint8)
        for i in range(per_byte):
            out[..., i::per_byte] = (octets >> i * bits) & (1 << bits) - 1
        return out[..., :count]

    def encode(values: np.ndarray) -> np.ndarray:
        values = np.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, -count % per_word)])
        octets = values[..., ::per_byte].copy(order="C")
        for i in range(1, per_byte):
            octets |= values[..., i::per_byte] << i * bits
        return octets.view(word)

    return Codec(decode, encode)


def signed_words(bits: int, count: int) -> Codec:
    """int32 words to `count` signed codes, each stored plus half of their range."""
    return fields(bits, np.int32, count) | offset(1 << bits - 1)


def shuffled(dims: Sequence[int], axes: Sequence[int], shape: Sequence[int]) -> Codec:
    """A stream with the axes `dims`, which transposed by `axes` is a matrix of `shape`.

    Encoding gives the flat stream.
    """
    return Codec(
        lambda a: a.reshape(dims).transpose(axes).reshape(shape),
        lambda a: a.reshape([dims[i] for i in axes]).transpose(np.argsort(axes)).reshape(-1),
    )
