"""compressed-tensors, as llmcompressor writes it."""

from dataclasses import dataclass, replace

import numpy as np

from ..arrays import ceil_div
from ..errors import QuantizationError
from ..scheme import TENSOR, Scheme, Shape
from ..weight import QuantizedWeight
from .base import (
    FLOAT,
    FP8,
    Format,
    Headers,
    Stored,
    byte_codes,
    matrix,
    scale_tensor,
    with_scale_type,
)
from .codecs import RECIPROCAL, TRANSPOSED, fields, offset


@dataclass(frozen=True)
class CompressedTensors(Format):
    """`packed` is the `*pack-quantized` family; the others hold one code per byte."""

    packed: bool
    name = "compressed-tensors"

    def recognizes(self, headers: Headers, scheme: Scheme) -> bool:
        return ("weight" not in headers) == self.packed

    def inspect(self, headers: Headers, scheme: Scheme) -> tuple[Scheme, Shape]:
        number = scheme.weight.number
        n, k = matrix(headers, "weight_packed" if self.packed else "weight")
        if self.packed and 8 % number.bits:
            raise QuantizationError(f"packed {number.bits}-bit weights are not supported")
        if self.packed:
            k *= 2 if number.is_float else 32 // number.bits
        scheme = replace(scheme, permuted="weight_g_idx" in headers)
        return with_scale_type(scheme, headers, "weight_scale"), (n, k)

    def tensors(self, scheme: Scheme, shape: Shape) -> list[Stored]:
        (n, k), grid = shape, scheme.weight
        scales = (1,) if grid.group == TENSOR else grid.scale_shape(shape)
        out = [scale_tensor(("weight_scale",), scheme, scales)]
        zeros = Stored(("weight_zero_point",), "zeros", ("int8",), scales)
        if not self.packed:
            out.append(byte_codes("weight", scheme, shape))
        elif grid.number.is_float:
            codec = fields(4, np.uint8, k)
            out.append(Stored(("weight_packed",), "codes", ("uint8",), (n, k // 2), codec))
        else:
            bits = grid.number.bits
            signed, words = offset(1 << bits - 1), (n, ceil_div(k * bits, 32))
            out += [
                Stored(
                    ("weight_packed",),
                    "codes",
                    ("int32",),
                    words,
                    fields(bits, np.int32, k) | signed,
                ),
                Stored(("weight_shape",), lambda w: w.shape, ("int64", "int32"), (2,)),
            ]
            if grid.group != TENSOR:
                codec = TRANSPOSED | fields(bits, np.int32, n) | signed | TRANSPOSED
                words = (ceil_div(n * bits, 32), scales[-1])
                zeros = replace(zeros, dtypes=("int32",), shape=words, codec=codec)
        out += [zeros] * grid.zero_point
        if scheme.permuted:
            out.append(Stored(("weight_g_idx",), "group_index", ("int32",), (k,)))
        if grid.second_scale:
            out.append(Stored(("weight_global_scale",), "second_scale", FLOAT, (1,), RECIPROCAL))
        if scheme.input and scheme.input.static:
            if scheme.input.second_scale:
                out.append(Stored(("input_global_scale",), "input_scale", FLOAT, (1,), RECIPROCAL))
            else:
                out.append(Stored(("input_scale",), "input_scale", FLOAT, (1,)))
            if scheme.input.zero_point:
                out.append(Stored(("input_zero_point",), "input_zero", ("int8",), (1,)))
        return out

    def check(self, headers: Headers, scheme: Scheme, shape: Shape) -> None:
        idle = _idle_zero_points(headers, scheme)
        super().check({k: v for k, v in headers.items() if k not in idle}, scheme, shape)

    def read(self, headers: Headers, scheme: Scheme, shape: Shape) -> QuantizedWeight:
        for name in _idle_zero_points(headers, scheme):
            if headers[name].read().view(np.uint8).any():
                raise QuantizationError(f"its config says symmetric, but {name} is not zero")
        if "weight_shape" in headers and (said := tuple(headers["weight_shape"].read())) != shape:
            raise QuantizationError(
                f"weight_shape is {np.array(said)}, but weight_packed holds {list(shape)}; "
                "a partly filled last word is not supported"
            )
        return super().read(headers, scheme, shape)


def _idle_zero_points(headers: Headers, scheme: Scheme) -> list[str]:
    """Early releases also saved the all-zero zero points of symmetric grids."""
    grids = {"weight_zero_point": scheme.weight, "input_zero_point": scheme.input}
    return [
        name
        for name, grid in grids.items()
        if grid and not grid.zero_point and name in headers and headers[name].dtype in ("int8", FP8)
    ]
