"""GPTQ and AWQ: unsigned codes in int32 words, with [groups, outputs] scales and zero points."""

from dataclasses import dataclass, replace

import numpy as np

from ..arrays import ceil_div
from ..errors import QuantizationError, warn
from ..scheme import Scheme, Shape
from ..weight import QuantizedWeight
from .base import FLOAT, Format, Headers, Stored, matrix, with_scale_type
from .codecs import AS_IS, TRANSPOSED, Codec, fields, offset, shuffled


class _Words(Format):
    """Zero points are stored even for a symmetric grid, where they must be the middle code."""

    def recognizes(self, headers: Headers, scheme: Scheme) -> bool:
        return True

    def read(self, headers: Headers, scheme: Scheme, shape: Shape) -> QuantizedWeight:
        weight = super().read(headers, scheme, shape)
        if scheme.weight.zero_point:
            return weight
        found = np.unique(weight.arrays()["zeros"]).tolist()
        if found in ([1], [-1]):  # published files do this; a symmetric grid leaves no doubt
            warn(
                'the stored zero points contradict "checkpoint_format" (gptq against gptq_v2); '
                "the grid is symmetric, so the middle code is taken as zero"
            )
        elif found != [0]:
            raise QuantizationError(
                'its zero points are not the middle code; "sym": true in the config is wrong'
            )
        return replace(weight, zeros=None)

    def write(self, weight: QuantizedWeight) -> dict[str, np.ndarray]:
        if weight.zeros is None:
            weight = replace(weight, zeros=np.zeros(weight.scales.shape, np.int8))
        return super().write(replace(weight, group_index=weight.column_groups()))

    def _group_tensors(self, scheme: Scheme, shape: Shape, words: Codec) -> list[Stored]:
        """`words` turns packed zero points into unsigned [groups, outputs]."""
        bits, (n, groups) = scheme.weight.number.bits, scheme.weight.scale_shape(shape)
        zeros = words | offset(1 << bits - 1) | TRANSPOSED
        return [
            Stored(("scales",), "scales", ("float16", *FLOAT), (groups, n), TRANSPOSED),
            Stored(("qzeros",), "zeros", ("int32",), (groups, ceil_div(n * bits, 32)), zeros),
        ]


@dataclass(frozen=True)
class GPTQ(_Words):
    version: int = 1
    name = "gptq"

    def inspect(self, headers: Headers, scheme: Scheme) -> tuple[Scheme, Shape]:
        words, n = matrix(headers, "qweight")
        scheme = replace(scheme, permuted=scheme.permuted and "g_idx" in headers)
        return with_scale_type(scheme, headers, "scales"), (
            n,
            words * 32 // scheme.weight.number.bits,
        )

    def tensors(self, scheme: Scheme, shape: Shape) -> list[Stored]:
        (n, k), bits = shape, scheme.weight.number.bits
        codes = TRANSPOSED | fields(bits, np.int32, k) | offset(1 << bits - 1)
        # Version 1 subtracts one from each field of the whole word, borrows and all.
        ones = np.int32(0xFFFFFFFF // ((1 << bits) - 1))
        shift = Codec(lambda a: a + ones, lambda a: a - ones) if self.version == 1 else AS_IS
        return [
            Stored(("qweight",), "codes", ("int32",), (ceil_div(k * bits, 32), n), codes),
            Stored(("g_idx",), "group_index", ("int32", "int64"), (k,), optional=True),
            *self._group_tensors(scheme, shape, shift | fields(bits, np.int32, n)),
        ]

    def read(self, headers: Headers, scheme: Scheme, shape: Shape) -> QuantizedWeight:
        weight = super().read(headers, scheme, shape)
        in_order = replace(weight, group_index=None)
        if scheme.permuted:
            return weight
        if np.array_equal(weight.column_groups(), in_order.column_groups()):
            return in_order
        return replace(weight, scheme=replace(scheme, permuted=True))  # whatever desc_act says


class AWQ(_Words):
    name = "awq"

    def inspect(self, headers: Headers, scheme: Scheme) -> tuple[Scheme, Shape]:
        k, words = matrix(headers, "qweight")
        return with_scale_type(scheme, headers, "scales"), (8 * words, k)

    def tensors(self, scheme: Scheme, shape: Shape) -> list[Stored]:
        n, k = shape
        # A word holds its even outputs, then its odd ones.
        order = shuffled((-1, 2, 4), (0, 2, 1), (-1, n))
        words = fields(4, np.int32, n) | Codec(
            order.decode, lambda a: order.encode(a).reshape(-1, n)
        )
        return [
            Stored(("qweight",), "codes", ("int32",), (k, n // 8), words | offset(8) | TRANSPOSED),
            *self._group_tensors(scheme, shape, words),
        ]
