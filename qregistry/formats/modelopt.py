"""NVIDIA ModelOpt: FP8, NVFP4, and INT4 packed along the outputs."""

from dataclasses import replace

import numpy as np

from ..arrays import ceil_div
from ..elements import E4M3
from ..scheme import ROW, TENSOR, Scheme, Shape
from .base import FLOAT, Format, Headers, Stored, byte_codes, matrix, scale_tensor, with_scale_type
from .codecs import SIGNED_NIBBLES, TRANSPOSED, fields


class ModelOpt(Format):
    name = "modelopt"

    def recognizes(self, headers: Headers, scheme: Scheme) -> bool:
        return "weight" in headers

    def inspect(self, headers: Headers, scheme: Scheme) -> tuple[Scheme, Shape]:
        rows, columns = matrix(headers, "weight")
        shapes = {"e2m1": (rows, 2 * columns), "int4": (2 * rows, columns)}
        scheme = replace(scheme, column_scale="pre_quant_scale" in headers)
        scheme = with_scale_type(scheme, headers, "weight_scale")
        return scheme, shapes.get(scheme.weight.element, (rows, columns))

    def tensors(self, scheme: Scheme, shape: Shape) -> list[Stored]:
        (n, k), grid = shape, scheme.weight
        rows, columns = grid.scale_shape(shape)
        if grid.element == "e2m1":
            codec = fields(4, np.uint8, k)
            codes = Stored(("weight",), "codes", ("uint8",), (n, ceil_div(k, 2)), codec)
        elif grid.element == "int4":
            codec = TRANSPOSED | fields(4, np.uint8, n) | SIGNED_NIBBLES | TRANSPOSED
            codes = Stored(("weight",), "codes", ("uint8",), (ceil_div(n, 2), k), codec)
        else:
            codes = byte_codes("weight", scheme, shape)
        spread = (rows, columns) if grid.group[0] == 1 else (rows, 1, columns, 1)
        scales = {TENSOR: (), ROW: (n,)}.get(grid.group, spread)
        out = [codes, scale_tensor(("weight_scale",), scheme, scales)]
        if grid.second_scale:
            out.append(Stored(("weight_scale_2",), "second_scale", FLOAT, ()))
        elif grid.element == "int4" and scheme.input:  # for kernels that pass through FP8
            out.append(
                Stored(("weight_scale_2",), lambda w: abs(w.values()).max() / E4M3.max, FLOAT, ())
            )
        if scheme.input and scheme.input.static:
            out.append(Stored(("input_scale",), "input_scale", FLOAT, ()))
        if scheme.column_scale:
            out.append(Stored(("pre_quant_scale",), "column_scale", FLOAT, (k,)))
        return out
