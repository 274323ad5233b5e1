"""AMD Quark: FP8, MXFP4 and int4, which are only read."""

from dataclasses import dataclass

import numpy as np

from qregistry.base.arrays import ceil_div
from qregistry.base.errors import QuantizationError
from qregistry.numerics.scheme import ROW, Scheme, Shape
from qregistry.numerics.weight import QuantizedWeight

from .base import (
    FLOAT,
    Headers,
    StoredTensor,
    WeightFormat,
    byte_codes,
    matrix,
    scale_tensor,
    with_scale_type,
)
from .codecs import SIGNED_NIBBLES, TRANSPOSED, Codec, fields, offset

ZEROS = "weight_zero_point"


@dataclass(frozen=True)
class Quark(WeightFormat):
    """With `reordered`, a word holds its four even int4 codes first, and then the odd ones.

    int4 in groups is stored as [in, out]. It is signed if symmetric, and else unsigned.
    """

    reordered: bool

    def inspect(self, headers: Headers, scheme: Scheme) -> tuple[Scheme, Shape]:
        rows, columns = matrix(headers, "weight")
        grid = scheme.weight
        columns *= {"e2m1": 2, "int4": 8, "e4m3": 1}[grid.element]
        transposed = grid.element == "int4" and grid.group != ROW
        shape = (columns, rows) if transposed else (rows, columns)
        return with_scale_type(scheme, headers, "weight_scale"), shape

    def tensors(self, scheme: Scheme, shape: Shape) -> list[StoredTensor]:
        n, k = shape
        grid = scheme.weight
        scales = scale_tensor("weight_scale", scheme, grid.scale_shape(shape))
        if grid.element == "int4":
            out = self._integers(scheme, shape)
        elif grid.element == "e2m1":
            codec = fields(4, np.uint8, k)
            out = [StoredTensor("weight", "codes", "uint8", (n, k // 2), codec), scales]
        else:
            out = [byte_codes("weight", scheme, shape), scales]
        if scheme.input and scheme.input.static:
            out.append(StoredTensor("input_scale", "input_scale", FLOAT, ()))
        return out

    def read(self, headers: Headers, scheme: Scheme, shape: Shape) -> QuantizedWeight:
        if not scheme.weight.zero_point and ZEROS in headers and headers[ZEROS].read().any():
            raise QuantizationError(f"its config says symmetric, but {ZEROS} is not zero")
        return super().read(headers, scheme, shape)

    def _integers(self, scheme: Scheme, shape: Shape) -> list[StoredTensor]:
        n, k = shape
        grid = scheme.weight
        groups = grid.scale_shape(shape)[1]
        signs = offset(8) if grid.zero_point else SIGNED_NIBBLES
        by_output = self._words(n) | signs | TRANSPOSED
        if grid.group == ROW:
            codes = StoredTensor("weight", "codes", "int32", (n, k // 8), self._words(k) | signs)
        else:
            codes = StoredTensor("weight", "codes", "int32", (k, n // 8), by_output)
        words = groups, ceil_div(n, 8)
        if grid.zero_point:
            zeros = StoredTensor(ZEROS, "zeros", "int32", words, by_output)
        else:
            zeros = StoredTensor(ZEROS, lambda _: np.zeros(words), "int32", words, optional=True)
        return [codes, scale_tensor("weight_scale", scheme, (groups, n), TRANSPOSED), zeros]

    def _words(self, count: int) -> Codec:
        """int32 words to `count` unsigned codes."""
        if not self.reordered:
            return fields(4, np.int32, count)
        if count % 8:
            raise QuantizationError(f"{count} reordered int4 codes do not fill whole words")
        order = np.arange(count).reshape(-1, 2, 4).transpose(0, 2, 1).ravel()
        reorder = Codec(lambda a: a[:, order], lambda a: a[:, np.argsort(order)])
        return fields(4, np.int32, count) | reorder
