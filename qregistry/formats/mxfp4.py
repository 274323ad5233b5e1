"""gpt-oss's MXFP4 experts, one expert at a time."""

import numpy as np

from qregistry.naming.names import Layer
from qregistry.numerics.scheme import Scheme, Shape

from .base import Headers, StoredTensor, WeightFormat, matrix, scale_tensor
from .checkpoint_format import Block, CheckpointFormat, Inventory, Schemes, require_fit, shape_of
from .codecs import fields, reshaped


class GptOssMXFP4(WeightFormat):
    name = "mxfp4"

    def recognizes(self, headers: Headers, scheme: Scheme) -> bool:
        return bool(headers.keys() & {"blocks", "scales"}) and scheme.weight.element == "e2m1"

    def inspect(self, headers: Headers, scheme: Scheme) -> tuple[Scheme, Shape]:
        n, blocks, _ = matrix(headers, "blocks", rank=3)
        return scheme, (n, 32 * blocks)

    def tensors(self, scheme: Scheme, shape: Shape) -> list[StoredTensor]:
        n, k = shape
        codec = reshaped((n, -1, 16), (n, -1)) | fields(4, np.uint8, k)
        return [
            StoredTensor("blocks", "codes", "uint8", (n, k // 32, 16), codec),
            scale_tensor("scales", scheme, (n, k // 32)),
        ]


class MXFP4Format(CheckpointFormat):
    weight_formats = (GptOssMXFP4(),)
    markers = ("blocks", "gate_up_proj_blocks", "down_proj_blocks")  # an expert's, and stacks
    interleaved_experts = True

    def options(self, schemes: Schemes) -> Block:
        return {"skip": ["self_attn"]}

    def stored(self, layer: Layer, scheme: Scheme) -> Scheme:
        fits = scheme.weight.element == "e2m1" and shape_of(layer)[1] % 32 == 0
        require_fit(fits, layer, scheme, "MXFP4 in whole blocks")
        return scheme

    def block(self, inventory: Inventory) -> Block:
        return {"quant_method": self.name, "modules_to_not_convert": inventory.ignored}
