"""Element types: what a code means, how it is stored, and how values are rounded to it.

Rounding is float32 arithmetic rather than a dtype cast, so it saturates, and gives the same bits
in every array library, including those that lack the type.
"""

import math
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from qregistry.base.arrays import Array, asarray_like, bitcast, cast, namespace
from qregistry.base.errors import QuantizationError

EXPONENT_FIELD = 0x7F800000  # of a float32


@dataclass(frozen=True)
class Element:
    """A signed integer, and the base of the other types.

    In a `QuantizedWeight`, each code has a byte to itself. `Layout` packs them.

    Attributes:
        bits: Of information in each value.
        max: The largest value.
        mantissa, min_exponent: Of a float type; the exponent is its smallest normal number's.
        levels: Of a table, the value of each code.
    """

    name: str
    bits: int
    max: float
    mantissa: int = 0
    min_exponent: int = 0
    levels: tuple[float, ...] = ()

    is_integer = True
    is_float = False
    code_dtype = "int8"
    values_per_code = 1
    has_code_map = False  # each row brings its own meaning of the codes
    column_multiple = 1  # a weight can be cut only at multiples of this

    @property
    def min(self) -> float:
        return -self.max - 1

    @property
    def top_binade(self) -> float:
        """The largest power of two that is not above `max`."""
        return 2.0 ** math.floor(math.log2(self.max))

    @property
    def storage_bits(self) -> int:
        """The room that each value takes in a packed layer."""
        return 8 if self.bits == 7 else self.bits

    @property
    def packed_as(self) -> str:
        """The element type whose decoder, in a kernel, also serves this one."""
        return f"int{self.storage_bits}" if self.is_integer else self.name

    def round(self, values: Array) -> Array:
        """The nearest value of this type, ties to even, saturating. NaN stays NaN."""
        return namespace(values).round(values.clip(self.min, self.max))

    def encode(self, values: Array) -> Array:
        """The codes of values that this type holds exactly."""
        return cast(values, self.code_dtype)

    def decode(self, codes: Array, code_map: Array | None = None) -> Array:
        """The float32 values of codes."""
        return cast(codes, "float32")


class SmallFloat(Element):
    """A float whose code is its bit pattern."""

    is_integer = False
    is_float = True
    code_dtype = "uint8"

    @property
    def min(self) -> float:
        return -self.max

    @cached_property
    def table(self) -> np.ndarray:
        """The value of each code. Codes beyond `max` are NaN."""
        exponent, fraction = np.divmod(np.arange(1 << (self.bits - 1)), 1 << self.mantissa)
        significand = (exponent > 0) + fraction / (1 << self.mantissa)
        values = significand * 2.0 ** (np.maximum(exponent, 1) - 1 + self.min_exponent)
        values[values > self.max] = np.nan
        return np.concatenate([values, -values]).astype(np.float32)

    def round(self, values: Array) -> Array:
        values = values.clip(self.min, self.max)
        magic = self._magic(values)
        return namespace(values).copysign(abs(values) + magic - magic, values)

    def encode(self, values: Array) -> Array:
        magic = self._magic(values)
        steps = bitcast(abs(values) + magic, "int32") - bitcast(magic, "int32")
        binade = (bitcast(magic, "int32") >> 23) - (150 - self.mantissa + self.min_exponent)
        sign = (bitcast(values, "int32") >> 31) & (1 << (self.bits - 1))
        return cast((steps + (binade << self.mantissa)) | sign, self.code_dtype)

    def decode(self, codes: Array, code_map: Array | None = None) -> Array:
        return asarray_like(codes, self.table)[cast(codes, "int32")]

    def _magic(self, values: Array) -> Array:
        """The power of two whose float32 spacing is this type's spacing at each value."""
        exponent = bitcast(values, "int32") & EXPONENT_FIELD
        exponent = exponent.clip((127 + self.min_exponent) << 23, 200 << 23)
        return bitcast(exponent + ((23 - self.mantissa) << 23), "float32")


class Table(Element):
    """A 4-bit code that picks one of 16 values, which may be in any order."""

    is_integer = False
    code_dtype = "uint8"

    @property
    def min(self) -> float:
        return -self.max

    @property
    def packed_as(self) -> str:
        return "table"

    @cached_property
    def table(self) -> np.ndarray:
        return np.array(self.levels, np.float32)

    def round(self, values: Array) -> Array:
        """The nearest value, and the lower of two that are as near."""
        return asarray_like(values, np.sort(self.table))[self._rank(values)]

    def encode(self, values: Array) -> Array:
        codes = np.argsort(self.table, kind="stable").astype(self.code_dtype)
        return asarray_like(values, codes)[self._rank(values)]

    def decode(self, codes: Array, code_map: Array | None = None) -> Array:
        return asarray_like(codes, self.table)[cast(codes, "int32")]

    def _rank(self, values: Array) -> Array:
        """The place of the nearest value in the sorted table. Counting is faster than bisecting."""
        ordered = np.sort(self.table)
        first, *others = (ordered[:-1] / 2 + ordered[1:] / 2).tolist()
        rank = cast(values > first, "uint8")
        for middle in others:
            rank += values > middle
        return cast(rank, "int32")


@cache
def table_of(name: str, values: tuple[float, ...]) -> Table:
    table = np.array(values, np.float32)
    if table.shape != (16,) or not np.isfinite(table).all() or table.min() == table.max():
        raise QuantizationError(f"the table of {name} needs 16 finite values, not all the same")
    return Table(name, 4, float(abs(table).max()), levels=tuple(table.tolist()))


class ConvolutionalCode(Element):
    """FastDeploy's 2-bit code: a byte stands for four overlapping 6-bit integers.

    A row's code map, a slope and an offset, turns the byte into the word that holds them.
    """

    is_integer = False
    code_dtype = "uint8"
    values_per_code = 4
    has_code_map = True
    column_multiple = 64

    def decode(self, codes: Array, code_map: Array | None = None) -> Array:
        """Bytes [N, K/4] and a code map [N, 2] to [N, K]."""
        assert code_map is not None
        xp = namespace(codes)
        slope, offset = code_map[:, :1], code_map[:, 1:]
        word = cast(xp.floor(cast(codes, "float32") * slope + offset + 0.5), "int32")
        windows = xp.stack([(word >> shift) & 63 for shift in (9, 6, 3, 0)], axis=-1)
        return cast(windows - 32, "float32").reshape(codes.shape[0], -1)


E2M1 = SmallFloat("e2m1", 4, 6.0, mantissa=1, min_exponent=0)
E4M3 = SmallFloat("e4m3", 8, 448.0, mantissa=3, min_exponent=-6)
CCQ = ConvolutionalCode("ccq", 2, 31.0)
# QLoRA's NormalFloat: quantiles of a normal distribution, with an exact zero.
NF4 = table_of("nf4", (
    -1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0,
    0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0,
))  # fmt: skip
_HALF = SmallFloat("float16", 16, 65504.0, mantissa=10, min_exponent=-14)
_INTEGERS = [Element(f"int{bits}", bits, 2.0 ** (bits - 1) - 1) for bits in range(2, 9)]

ELEMENTS = {element.name: element for element in (*_INTEGERS, E2M1, E4M3, NF4, CCQ)}

# The integer type that carries each scale type's bits.
SCALE_CARRIERS = {
    "float32": "int32",
    "bfloat16": "int16",
    "float16": "int16",
    "e4m3": "uint8",
    "e8m0": "uint8",
}
_TINY = 2.0**-126


def round_scale(scales: Array, kind: str) -> Array:
    """Positive scales as a scale type holds them, never zero. E8M0 rounds up, so nothing clips."""
    if kind in ("e4m3", "float16"):
        element, smallest = (E4M3, 2.0**-9) if kind == "e4m3" else (_HALF, 2.0**-24)
        return element.round(scales.clip(smallest, None))
    bits = bitcast(scales.clip(_TINY, None), "int32")
    if kind == "bfloat16":
        bits = (bits + 0x7FFF + ((bits >> 16) & 1)) & -0x10000
    elif kind == "e8m0":
        bits = (bits + 0x7FFFFF) & EXPONENT_FIELD
    return bitcast(bits, "float32")


def encode_scale(scales: Array, kind: str) -> Array:
    """The bits of float32 scales that the type holds exactly."""
    if kind == "e4m3":
        return E4M3.encode(scales)
    if kind == "float16":
        return bitcast(cast(scales, "float16"), "int16")
    shift = {"float32": 0, "bfloat16": 16, "e8m0": 23}[kind]
    return cast(bitcast(scales, "int32") >> shift, SCALE_CARRIERS[kind])


def decode_scale(bits: Array, kind: str) -> Array:
    if kind == "e4m3":
        return E4M3.decode(bits)
    if kind == "float16":
        return cast(bitcast(bits, "float16"), "float32")
    wide = cast(bits, "int32")
    if kind == "e8m0":
        return bitcast((wide << 23).clip(1 << 22, None), "float32")  # byte 0 is a subnormal
    return bitcast(wide << 16 if kind == "bfloat16" else wide, "float32")
