"""qregistry's own format, which holds every scheme. docs/formats.md specifies it."""

from dataclasses import dataclass, replace
from typing import get_args

import numpy as np

from qregistry.naming.names import Kind
from qregistry.numerics.scheme import CacheScheme, Scheme, Shape

from .base import Headers, StoredTensor, WeightFormat, matrix, scale_tensor
from .checkpoint_format import Block, CacheArrays, CheckpointFormat, Inventory
from .codecs import AS_IS, by_bands, fields, offset

VERSION = 2
PACKED, BYTES = "weight_packed", "weight_codes"


@dataclass(frozen=True)
class Native(WeightFormat):
    version: int = VERSION
    name = "qregistry"

    def field_bits(self, scheme: Scheme) -> int:
        """Version 1 rounds the width up to a power of two."""
        bits = scheme.weight.number.storage_bits
        return 1 << (bits - 1).bit_length() if self.version == 1 else bits

    def inspect(self, headers: Headers, scheme: Scheme) -> tuple[Scheme, Shape]:
        n, octets = matrix(headers, BYTES if BYTES in headers else PACKED)
        return scheme, (n, octets if BYTES in headers else octets * 8 // self.field_bits(scheme))

    def tensors(self, scheme: Scheme, shape: Shape) -> list[StoredTensor]:
        n, k = shape
        grid = scheme.weight
        name, bits = PACKED, self.field_bits(scheme)
        if k * bits % 8:
            name, bits = BYTES, 8
        codec = AS_IS if grid.number.values_per_code > 1 or bits == 8 else fields(bits, np.uint8, k)
        if grid.number.is_integer:
            codec = by_bands(codec | offset(1 << grid.number.bits - 1))
        groups = grid.scale_shape(shape)
        scales = scale_tensor("weight_scale", scheme, groups)
        out = [
            StoredTensor(name, "codes", "uint8", (n, k * bits // 8), codec),
            replace(scales, dtype=scales.dtypes[0]),
        ]
        if grid.zero_point:
            out.append(StoredTensor("weight_zero_point", "zeros", "int8", groups))
        if grid.second_scale:
            out.append(StoredTensor("weight_scale_2", "second_scale", "float32", (n,)))
        if grid.number.has_code_map:
            out.append(StoredTensor("weight_code_map", "code_map", "float32", (n, 2)))
        if scheme.permuted:
            out.append(StoredTensor("weight_g_idx", "group_index", "int32", (k,)))
        if scheme.column_scale:
            out.append(StoredTensor("pre_quant_scale", "column_scale", "float32", (k,)))
        if scheme.input and scheme.input.static:
            out.append(StoredTensor("input_scale", "input_scale", "float32", (1,)))
            if scheme.input.zero_point:
                out.append(StoredTensor("input_zero_point", "input_zero", "float32", (1,)))
        return out


class NativeFormat(CheckpointFormat):
    weight_formats = (Native(),)
    markers = (PACKED, BYTES, "weight_scale")
    kinds = get_args(Kind)
    for_engines = False
    cache_alone = transposed_layers = shared_tables = True

    def block(self, inventory: Inventory) -> Block:
        groups: dict[Scheme, list[str]] = {}
        for layer, scheme in inventory.schemes.items():
            groups.setdefault(scheme, []).append(layer.name)
        # The lowest version that holds the model, so that older releases read what they can.
        fits_first = all(Native(1).field_bits(s) == Native().field_bits(s) for s in groups)
        return {
            "quant_method": self.name,
            "version": 1 if fits_first else VERSION,
            "groups": [{"scheme": s.to_dict(), "layers": names} for s, names in groups.items()],
        }

    def cache_tensors(self, arrays: CacheArrays, cache: CacheScheme, heads: int) -> CacheArrays:
        return arrays
