"""Invertible steps between a stored array and an array of a `QuantizedWeight`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from qregistry.base.arrays import ceil_div, numpy_dtype, pad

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
    """Little-endian words along the last axis, to `count` unsigned fields, the lowest first.

    Fields leave no gaps, so those of 3, 5, 6 or 7 bits may straddle two bytes.
    """
    run_bits = math.lcm(bits, 8)  # after which a field starts a byte again
    run_fields, run_bytes = run_bits // bits, run_bits // 8
    runs = ceil_div(count, run_fields)
    starts = [divmod(i * bits, 8) for i in range(run_fields)]
    word_size = np.dtype(word).itemsize

    def decode(words: np.ndarray) -> np.ndarray:
        octets = _with_length(np.ascontiguousarray(words).view(np.uint8), runs * run_bytes)
        values = np.empty((*octets.shape[:-1], runs * run_fields), np.uint8)
        for i, (byte, shift) in enumerate(starts):
            field = octets[..., byte::run_bytes] >> shift
            if shift + bits > 8:
                field |= octets[..., byte + 1 :: run_bytes] << 8 - shift
            values[..., i::run_fields] = field & (1 << bits) - 1
        return values[..., :count]

    def encode(values: np.ndarray) -> np.ndarray:
        values = _with_length(values, runs * run_fields)
        if bits == 4:  # the usual width, several times as fast without strides
            pairs = np.ascontiguousarray(values).view(np.uint16)
            octets = (pairs | pairs >> 4).astype(np.uint8)
        else:
            octets = np.zeros((*values.shape[:-1], runs * run_bytes), np.uint8)
            for i, (byte, shift) in enumerate(starts):
                octets[..., byte::run_bytes] |= values[..., i::run_fields] << shift
                if shift + bits > 8:
                    octets[..., byte + 1 :: run_bytes] |= values[..., i::run_fields] >> 8 - shift
        size = ceil_div(count * bits, 8 * word_size) * word_size
        return np.ascontiguousarray(_with_length(octets, size)).view(word)

    return Codec(decode, encode)


def by_bands(codec: Codec) -> Codec:
    """Encodes a matrix a few rows at a time, so that what lies between its steps stays in cache."""

    def encode(matrix: np.ndarray) -> np.ndarray:
        bands = np.array_split(matrix, min(len(matrix), ceil_div(matrix.size, 1 << 18)))
        return np.concatenate([codec.encode(band) for band in bands])

    return Codec(codec.decode, encode)


def _with_length(array: np.ndarray, length: int) -> np.ndarray:
    """Its last axis cut, or extended with zeros."""
    return pad(array[..., :length], *array.shape[:-1], length)


def signed_words(bits: int, count: int) -> Codec:
    """int32 words to `count` signed codes, each stored plus half of their range."""
    return by_bands(fields(bits, np.int32, count) | offset(1 << bits - 1))


def shuffled(dims: Sequence[int], axes: Sequence[int], shape: Sequence[int]) -> Codec:
    """A stream with the axes `dims`, which transposed by `axes` is a matrix of `shape`.

    Encoding gives the flat stream.
    """
    return Codec(
        lambda a: a.reshape(dims).transpose(axes).reshape(shape),
        lambda a: a.reshape([dims[i] for i in axes]).transpose(np.argsort(axes)).reshape(-1),
    )
