"""gpt-oss's MXFP4 experts, one expert at a time."""

import numpy as np

from ..scheme import Scheme, Shape
from .base import Format, Headers, Stored, matrix, scale_tensor
from .codecs import fields, reshaped


class GptOssMXFP4(Format):
    name = "mxfp4"

    def recognizes(self, headers: Headers, scheme: Scheme) -> bool:
        return bool(headers.keys() & {"blocks", "scales"}) and scheme.weight.element == "e2m1"

    def inspect(self, headers: Headers, scheme: Scheme) -> tuple[Scheme, Shape]:
        n, blocks, _ = matrix(headers, "blocks", rank=3)
        return scheme, (n, 32 * blocks)

    def tensors(self, scheme: Scheme, shape: Shape) -> list[Stored]:
        n, k = shape
        codec = reshaped((n, -1, 16), (n, -1)) | fields(4, np.uint8, k)
        return [
            Stored(("blocks",), "codes", ("uint8",), (n, k // 32, 16), codec),
            scale_tensor(("scales",), scheme, (n, k // 32)),
        ]
