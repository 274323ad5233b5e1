"""How one token's key or value, in one head, becomes codes.

With a checkpoint's static scales, a code is `round(x / step + zero)`.

Without them each token has its own scale, which its largest channel would decide. So the channels
are first balanced, mixed by a Hadamard rotation, and reflected so that the head's mean becomes the
same number in every channel, which the token's offset then absorbs. The balance and the mirror are
constants of the model: nothing depends on any other token.
"""

from dataclasses import dataclass

import numpy as np

from qregistry.base.arrays import Array, asarray_like, cast, namespace
from qregistry.base.errors import QuantizationError
from qregistry.numerics.elements import Element, decode_scale, encode_scale, round_scale
from qregistry.numerics.hadamard import rotate
from qregistry.numerics.scheme import CacheScheme


@dataclass(frozen=True)
class CacheCodec:
    """Its methods take a table, float32 [heads, 2, size]: steps, then zero points or the mirror.

    Attributes:
        fields: The bfloat16 numbers beside each token: none, a scale, or a scale and an offset.
    """

    scheme: CacheScheme
    size: int
    fields: int

    @property
    def number(self) -> Element:
        return self.scheme.number

    @property
    def width(self) -> int:
        """Bytes of codes. Of two 4-bit neighbours, the first is the low half of their byte."""
        return self.size * self.number.bits // 8

    @property
    def block(self) -> int:
        """The size of the Hadamard matrix."""
        return _block(self.size) if self.fields else 1

    @property
    def lowest(self) -> float:
        return self.number.min if self.scheme.zero_point else -self.number.max

    def encode(self, values: Array, table: Array) -> tuple[Array, Array]:
        """float32 [batch, heads, tokens, size] to uint8 [..., width] and int16 [..., fields]."""
        xp, number = namespace(values), self.number
        values = values / table[:, :1]
        if not self.fields:
            values = values + table[:, 1:]
            fields = values[..., :0]
        else:
            values = _reflect(rotate(values, self.block), table[:, 1:])
            low, high = (end(values, axis=-1, keepdims=True) for end in (xp.min, xp.max))
            bottom, top = (asarray_like(low, end, "float32") for end in (self.lowest, number.max))
            offset = xp.zeros_like(low)
            if self.fields == 2:
                offset = low - bottom * ((high - low) / (top - bottom))
                offset = xp.copysign(round_scale(abs(offset), "bfloat16"), offset)
            scale = xp.maximum((high - offset) / top, (low - offset) / bottom)
            scale = round_scale(scale, "bfloat16")
            values = (values - offset) / scale
            fields = xp.concat([scale, offset][: self.fields], axis=-1)
        codes = cast(number.encode(number.round(values.clip(self.lowest, None))), "uint8")
        if number.bits == 4:
            codes = codes[..., ::2] & 15 | codes[..., 1::2] << 4
        return codes, encode_scale(fields, "bfloat16")

    def decode(self, codes: Array, fields: Array | None, table: Array) -> Array:
        if not self.number.is_float:
            codes = cast(codes, "int8")
        if self.number.bits == 4:
            pairs = namespace(codes).stack([codes << 4 >> 4, codes >> 4], axis=-1)
            codes = pairs.reshape(*codes.shape[:-1], self.size)
        values = self.number.decode(codes)
        if fields is None or not self.fields:
            return (values - table[:, 1:]) * table[:, :1]
        fields = decode_scale(fields, "bfloat16")
        values = values * fields[..., :1] + (fields[..., 1:] if self.fields == 2 else 0)
        return rotate(_reflect(values, table[:, 1:]), self.block) * table[:, :1]


def static_table(scale: np.ndarray, zero: np.ndarray | None, heads: int, size: int) -> np.ndarray:
    """From one value, one per head or one per channel."""
    table = np.zeros((heads, 2, size), np.float32)
    for row, (what, values) in enumerate({"scale": scale, "zero_point": zero}.items()):
        if values is None:
            continue
        if values.size not in (1, heads, heads * size):
            raise QuantizationError(
                f"its {what} has {values.size} values, but {heads} heads of size {size} take 1, "
                f"{heads} or {heads * size}; kv_cache=None keeps a float cache"
            )
        table[:, row] = values.reshape(min(values.size, heads), -1)
    return table


def dynamic_table(samples: np.ndarray, queries: np.ndarray | None = None) -> np.ndarray:
    """From some tokens [heads, tokens, size], and the queries that meet them if they are keys.

    An error in a key counts as much as the query that multiplies it. After the rotation, the
    dot product's error is least when keys and queries have the same energy in each channel.
    """
    samples = _finite(samples)
    steps = (_energy(samples) / (1 if queries is None else _energy(_finite(queries)))) ** 0.25
    size = samples.shape[-1]
    mean = _unit(rotate(samples.mean(1) / steps, _block(size)))
    # Of the two signs, the one further from the mean gives a well-conditioned mirror.
    flat = np.copysign(size**-0.5, mean.sum(-1, keepdims=True))
    return np.stack([steps, 2**0.5 * _unit(mean + flat)], axis=1).astype(np.float32)


def _block(size: int) -> int:
    return size & -size


def _reflect(values: Array, mirror: Array) -> Array:
    return values - namespace(values).sum(values * mirror, axis=-1, keepdims=True) * mirror


def _energy(samples: np.ndarray) -> np.ndarray:
    """Relative to the head's median, with a floor, since a channel may be quiet only by chance."""
    energy = np.square(samples).mean(1) + 1e-30
    return (energy / np.median(energy, axis=-1, keepdims=True) + 0.01).clip(None, 1e8)


def _finite(samples: np.ndarray) -> np.ndarray:
    """A model whose weights arrive later may compute anything."""
    return np.nan_to_num(samples.astype(np.float64), nan=0, posinf=0, neginf=0)


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / (np.linalg.norm(vectors, axis=-1, keepdims=True) + 1e-30)
