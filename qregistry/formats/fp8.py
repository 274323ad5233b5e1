"""FP8 by block (DeepSeek, Qwen, transformers) or by tensor."""

from dataclasses import replace

from ..scheme import TENSOR, Scheme, Shape
from ..weight import QuantizedWeight
from .base import FLOAT, Format, Headers, Stored, byte_codes, matrix, with_scale_type

E8M0 = "float8_e8m0fnu"
SCALES = ("weight_scale_inv", "weight_scale", "scale")  # all are multipliers


class BlockFP8(Format):
    name = "fp8"

    def recognizes(self, headers: Headers, scheme: Scheme) -> bool:
        return "weight" in headers and scheme.weight.element == "e4m3"

    def inspect(self, headers: Headers, scheme: Scheme) -> tuple[Scheme, Shape]:
        n, k = matrix(headers, "weight")
        if any(headers[name].dtype in (E8M0, "uint8") for name in headers.keys() & SCALES):
            scheme = scheme.with_weight(scale="e8m0")
        return with_scale_type(scheme, headers, *SCALES), (n, k)

    def tensors(self, scheme: Scheme, shape: Shape) -> list[Stored]:
        grid = scheme.weight
        dtypes = (*FLOAT, E8M0, "uint8") if grid.scale == "e8m0" else FLOAT
        scales = Stored(SCALES, "scales", dtypes, grid.scale_shape(shape))
        if grid.group == TENSOR:
            scales = replace(scales, names=("weight_scale", *SCALES), shape=())
        out = [byte_codes("weight", scheme, shape), scales]
        if scheme.input and scheme.input.static:
            out.append(Stored(("input_scale", "activation_scale"), "input_scale", FLOAT, ()))
        return out

    def read(self, headers: Headers, scheme: Scheme, shape: Shape) -> QuantizedWeight:
        exponents = {
            name: headers[name]._replace(dtype=E8M0)
            for name in headers.keys() & SCALES
            if headers[name].dtype == "uint8"
        }
        return super().read({**headers, **exponents}, scheme, shape)
