"""qregistry's own format, which holds every scheme. docs/formats.md specifies it."""

from dataclasses import replace
from typing import get_args

import numpy as np

from qregistry.naming.names import Kind
from qregistry.numerics.scheme import CacheScheme, Scheme, Shape

from .base import Headers, StoredTensor, WeightFormat, matrix, scale_tensor
from .codecs import AS_IS, fields, offset
from .target import Block, CacheArrays, CheckpointFormat, Inventory

VERSION = 1
PACKED, BYTES = "weight_packed", "weight_codes"


def _field_bits(scheme: Scheme) -> int:
    return next(bits for bits in (2, 4, 8) if scheme.weight.number.bits <= bits)


class Native(WeightFormat):
    name = "qregistry"

    def recognizes(self, headers: Headers, scheme: Scheme) -> bool:
        return True

    def inspect(self, headers: Headers, scheme: Scheme) -> tuple[Scheme, Shape]:
        n, octets = matrix(headers, BYTES if BYTES in headers else PACKED)
        return scheme, (n, octets if BYTES in headers else octets * 8 // _field_bits(scheme))

    def tensors(self, scheme: Scheme, shape: Shape) -> list[StoredTensor]:
        (n, k), grid, bits = shape, scheme.weight, _field_bits(scheme)
        name, bits = (BYTES, 8) if k * bits % 8 else (PACKED, bits)
        codec = AS_IS if grid.element == "ccq" or bits == 8 else fields(bits, np.uint8, k)
        if grid.element.startswith("int"):
            codec |= offset(1 << grid.number.bits - 1)
        groups, inputs = grid.scale_shape(shape), scheme.input
        static = inputs and inputs.static
        extras = {
            "weight_zero_point": grid.zero_point and ("zeros", "int8", groups),
            "weight_scale_2": grid.second_scale and ("second_scale", "float32", (n,)),
            "weight_code_map": grid.element == "ccq" and ("code_map", "float32", (n, 2)),
            "weight_g_idx": scheme.permuted and ("group_index", "int32", (k,)),
            "pre_quant_scale": scheme.column_scale and ("column_scale", "float32", (k,)),
            "input_scale": static and ("input_scale", "float32", (1,)),
            "input_zero_point": static
            and (inputs and inputs.zero_point)
            and ("input_zero", "float32", (1,)),
        }
        scales = scale_tensor(("weight_scale",), scheme, groups)
        return [
            StoredTensor((name,), "codes", ("uint8",), (n, k * bits // 8), codec),
            replace(scales, dtypes=scales.dtypes[:1]),
            *(
                StoredTensor((s,), e[0], (e[1],), e[2])
                for s, e in extras.items()
                if isinstance(e, tuple)
            ),
        ]


class NativeFormat(CheckpointFormat):
    weight_formats = (Native(),)
    markers = (PACKED, BYTES, "weight_scale")
    kinds = get_args(Kind)
    for_engines = False
    cache_alone = conv1d = True

    def block(self, inventory: Inventory) -> Block:
        groups: dict[Scheme, list[str]] = {}
        for layer, scheme in inventory.schemes.items():
            groups.setdefault(scheme, []).append(layer.name)
        return {
            "quant_method": self.name,
            "version": VERSION,
            "groups": [{"scheme": s.to_dict(), "layers": names} for s, names in groups.items()],
        }

    def cache_tensors(self, arrays: CacheArrays, cache: CacheScheme, heads: int) -> CacheArrays:
        return arrays
