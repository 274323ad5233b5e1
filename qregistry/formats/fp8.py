"""FP8 by block (DeepSeek, Qwen, transformers) or by tensor."""

import math
from dataclasses import replace

from qregistry.base.arrays import ceil_div
from qregistry.naming.names import Layer
from qregistry.numerics.scheme import TENSOR, CacheScheme, Scheme, Shape
from qregistry.numerics.weight import QuantizedWeight

from .base import FLOAT, Headers, StoredTensor, WeightFormat, byte_codes, matrix, with_scale_type
from .checkpoint_format import (
    Block,
    CacheArrays,
    CheckpointFormat,
    Inventory,
    Schemes,
    commonest,
    require_fit,
    scalar_cache,
    shape_of,
)

E8M0 = "float8_e8m0fnu"
SCALES = ("weight_scale_inv", "weight_scale", "scale")  # all are multipliers
SMALLEST_BLOCK = 16  # of a GPU's FP8 matmul


class BlockFP8(WeightFormat):
    name = "fp8"

    def recognizes(self, headers: Headers, scheme: Scheme) -> bool:
        return "weight" in headers and scheme.weight.element == "e4m3"

    def inspect(self, headers: Headers, scheme: Scheme) -> tuple[Scheme, Shape]:
        n, k = matrix(headers, "weight")
        if any(headers[name].dtype in (E8M0, "uint8") for name in headers.keys() & SCALES):
            scheme = scheme.with_weight(scale="e8m0")
        return with_scale_type(scheme, headers, *SCALES), (n, k)

    def tensors(self, scheme: Scheme, shape: Shape) -> list[StoredTensor]:
        grid = scheme.weight
        dtypes = (*FLOAT, E8M0, "uint8") if grid.scale == "e8m0" else FLOAT
        scales = StoredTensor(SCALES, "scales", dtypes, grid.scale_shape(shape))
        if grid.group == TENSOR:
            scales = replace(scales, suffix=("weight_scale", *SCALES), shape=())
        out = [byte_codes("weight", scheme, shape), scales]
        if scheme.input and scheme.input.static:
            out.append(StoredTensor(("input_scale", "activation_scale"), "input_scale", FLOAT, ()))
        return out

    def read(self, headers: Headers, scheme: Scheme, shape: Shape) -> QuantizedWeight:
        exponents = {
            name: headers[name]._replace(dtype=E8M0)
            for name in headers.keys() & SCALES
            if headers[name].dtype == "uint8"
        }
        return super().read({**headers, **exponents}, scheme, shape)


class FP8Format(CheckpointFormat):
    weight_formats = (BlockFP8(),)
    markers = ("weight_scale", "weight_scale_inv")
    other_suffixes = ("input_scale", "activation_scale")
    default_for = ("block_wise_fp8", "fp8_per_tensor")

    def adapt(self, schemes: Schemes) -> Schemes:
        """Where a partial block would be misread, scales repeat over blocks that are all whole."""
        schemes = super().adapt(schemes)
        misread = next((pair for pair in schemes.items() if _is_misread(*pair)), None)
        if misread is None:
            return schemes
        size = math.gcd(*(n for k, s in schemes.items() for n in (*shape_of(k), *s.weight.group)))
        require_fit(size >= SMALLEST_BLOCK, *misread, "blocks that divide every layer")
        return {layer: _in_blocks_of(size, scheme) for layer, scheme in schemes.items()}

    def stored(self, layer: Layer, scheme: Scheme) -> Scheme:
        grid = scheme.weight
        fits = grid.element == "e4m3" and scheme.input and grid.group[0] != 1
        require_fit(fits, layer, scheme, "FP8 weights per block or per tensor, with FP8 inputs")
        return scheme if grid.scale == "e8m0" else scheme.with_weight(scale="float32")

    def block(self, inventory: Inventory) -> Block:
        scheme = commonest(inventory.schemes.values())
        block: Block = {
            "quant_method": self.name,
            "fmt": "e4m3",
            "activation_scheme": "static" if scheme.input and scheme.input.static else "dynamic",
            "modules_to_not_convert": inventory.ignored,
        }
        if scheme.weight.group != TENSOR:
            block["weight_block_size"] = list(scheme.weight.group)
        return block | ({"scale_fmt": "ue8m0"} if scheme.weight.scale == "e8m0" else {})

    def cache_tensors(self, arrays: CacheArrays, cache: CacheScheme, heads: int) -> CacheArrays:
        return scalar_cache(arrays, cache)


def is_misaligned(layer: Layer, scheme: Scheme) -> bool:
    """Whether the layer ends in a partial block, and engines put another's rows after it."""
    rows = scheme.weight.group[0]
    return layer.leaf in ("q_proj", "k_proj", "gate_proj") and shape_of(layer)[0] % rows != 0


def _is_misread(layer: Layer, scheme: Scheme) -> bool:
    """transformers takes a block to be the weight's shape over that of its scales."""
    return is_misaligned(layer, scheme) or any(
        size > span and size % span and size % ceil_div(size, span) == 0
        for size, span in zip(shape_of(layer), scheme.weight.group, strict=True)
    )


def _in_blocks_of(size: int, scheme: Scheme) -> Scheme:
    if scheme.input and not scheme.input.static:
        scheme = replace(scheme, input=replace(scheme.input, group=(1, size)))
    return scheme.with_weight(group=(size, size))
