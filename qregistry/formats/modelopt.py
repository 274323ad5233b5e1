"""NVIDIA ModelOpt: FP8, NVFP4, and INT4 packed along the outputs."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from qregistry.base.arrays import ceil_div
from qregistry.base.errors import QuantizationError
from qregistry.naming.names import Layer, without_numbers
from qregistry.numerics.elements import E4M3
from qregistry.numerics.scheme import MXFP8, ROW, TENSOR, CacheScheme, Scheme, Shape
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
from .checkpoint_format import (
    Block,
    CacheArrays,
    CheckpointFormat,
    Inventory,
    Schemes,
    require_fit,
    scalar_cache,
    shape_of,
    without_dynamic_fp4,
)
from .codecs import SIGNED_NIBBLES, TRANSPOSED, fields

_PRODUCER = {"name": "qregistry"}
_SMOOTHED = "layers_with_pre_quant_scale"
_AFTER_NO_NORM = ("o_proj", "down_proj", "dense_4h_to_h", "fc2")


class ModelOpt(WeightFormat):
    name = "modelopt"

    def recognizes(self, headers: Headers, scheme: Scheme) -> bool:
        return "weight" in headers

    def inspect(self, headers: Headers, scheme: Scheme) -> tuple[Scheme, Shape]:
        rows, columns = matrix(headers, "weight")
        shapes = {"e2m1": (rows, 2 * columns), "int4": (2 * rows, columns)}
        scheme = replace(scheme, column_scale="pre_quant_scale" in headers)
        if "input_scale" not in headers:  # calibration never called this layer
            scheme = replace(scheme, input=scheme.dynamic().input)
        scheme = with_scale_type(scheme, headers, "weight_scale")
        return scheme, shapes.get(scheme.weight.element, (rows, columns))

    def tensors(self, scheme: Scheme, shape: Shape) -> list[StoredTensor]:
        n, k = shape
        grid = scheme.weight
        rows, columns = grid.scale_shape(shape)
        if grid.element == "e2m1":
            codec = fields(4, np.uint8, k)
            codes = StoredTensor("weight", "codes", "uint8", (n, ceil_div(k, 2)), codec)
        elif grid.element == "int4":
            codec = TRANSPOSED | fields(4, np.uint8, n) | SIGNED_NIBBLES | TRANSPOSED
            codes = StoredTensor("weight", "codes", "uint8", (ceil_div(n, 2), k), codec)
        else:
            codes = byte_codes("weight", scheme, shape)
        spread = (rows, columns) if grid.group[0] == 1 else (rows, 1, columns, 1)
        scales = {TENSOR: (), ROW: (n,)}.get(grid.group, spread)
        out = [codes, scale_tensor("weight_scale", scheme, scales)]
        if grid.second_scale:
            out.append(StoredTensor("weight_scale_2", "second_scale", FLOAT, ()))
        elif grid.element == "int4" and scheme.input:  # for kernels that pass through FP8
            out.append(StoredTensor("weight_scale_2", _fp8_scale, FLOAT, ()))
        if scheme.input and scheme.input.static:
            out.append(StoredTensor("input_scale", "input_scale", FLOAT, ()))
        if scheme.column_scale:
            out.append(StoredTensor("pre_quant_scale", "column_scale", FLOAT, (k,)))
        return out

    def check_together(self, schemes: Mapping[Layer, Scheme], block: Block) -> None:
        for layer in _smoothed_layers(schemes, block):
            if not schemes[layer].column_scale:
                raise QuantizationError(
                    f"{layer.name}: its pre_quant_scale is missing, which AWQ needs. If the model "
                    'was calibrated without AWQ, say "pre_quant_scale": false in its config.'
                )


def _fp8_scale(weight: QuantizedWeight) -> float:
    return abs(weight.values()).max() / E4M3.max


def _smoothed_layers(schemes: Mapping[Layer, Scheme], block: Block) -> list[Layer]:
    """The layers that must have a `pre_quant_scale`. The others' were folded into a neighbour."""
    if isinstance(listed := block.get(_SMOOTHED), list):
        names = set(map(str, listed))
        return [layer for layer in schemes if layer.name in names]
    scaled = {without_numbers(layer.name) for layer in schemes if schemes[layer].column_scale}
    if block.get("producer") == _PRODUCER:  # without the list, it promises only that some have one
        return list(schemes) if block.get("pre_quant_scale") and not scaled else []
    table = block.get("quantized_layers")
    found = []
    for layer, scheme in schemes.items():
        listed = table.get(layer.name) if isinstance(table, dict) else None
        own = listed if isinstance(listed, dict) else block
        is_awq = str(own.get("quant_algo")).upper().endswith("AWQ")
        if layer.is_expert or not is_awq or not own.get("pre_quant_scale", bool(scaled)):
            continue
        # For INT4, ModelOpt folds only into norms; for NVFP4, also into linear layers.
        unfolded = scheme.weight.element == "int4" and layer.leaf in _AFTER_NO_NORM
        if unfolded or without_numbers(layer.name) in scaled:
            found.append(layer)
    return found


class ModelOptFormat(CheckpointFormat):
    weight_formats = (ModelOpt(),)
    markers = ("weight_scale", "weight_scale_2")
    other_suffixes = ("input_scale", "pre_quant_scale")
    side_files = ("hf_quant_config.json",)
    default_for = ("modelopt_fp4", "mxfp8")

    def options(self, schemes: Schemes) -> Block:
        return {"symmetric": True}

    def stored(self, layer: Layer, scheme: Scheme) -> Scheme:
        grid = scheme.weight
        shape = shape_of(layer)
        known = grid.element in ("e4m3", "int4") or (grid.element == "e2m1" and grid.second_scale)
        require_fit(known and not grid.zero_point, layer, scheme, "NVFP4, FP8 or symmetric int4")
        spans = zip(shape, grid.group_shape(shape), strict=True)
        whole = all(size % span == 0 for size, span in spans)
        paired = grid.element != "int4" or shape[0] % 2 == 0
        require_fit(whole and paired, layer, scheme, "whole blocks")
        smoothed = not scheme.column_scale or _algorithm(scheme, True).endswith("AWQ")
        require_fit(smoothed, layer, scheme, "column scales only with int4 or calibrated NVFP4")
        is_dynamic = scheme.input and not scheme.input.static
        fits = grid.element != "int4" or not is_dynamic
        require_fit(fits, layer, scheme, "int4 only with float or calibrated inputs")
        if grid.group == TENSOR and is_dynamic:
            scheme = scheme.with_weight(group=ROW)
        return (
            scheme
            if grid.second_scale or _is_mxfp8(scheme)
            else scheme.with_weight(scale="float32")
        )

    def block(self, inventory: Inventory) -> Block:
        smoothed = any(scheme.column_scale for scheme in inventory.schemes.values())
        layers: dict[str, Block] = {}
        for layer, scheme in inventory.schemes.items():
            size = scheme.weight.group[1]
            layers[layer.name] = {"quant_algo": _algorithm(scheme, smoothed)}
            if scheme.weight.number.bits == 4 or size > 0:
                layers[layer.name]["group_size"] = size
        block = dict(next(iter(layers.values())))
        if any(each != block for each in layers.values()):
            block = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
        if str(block["quant_algo"]).endswith("AWQ"):
            block |= {"has_zero_point": False, "pre_quant_scale": smoothed}
        if inventory.cache_size:
            block["kv_cache_scheme"] = {"dynamic": False, "num_bits": 8, "type": "float"}
        if smoothed:
            block[_SMOOTHED] = [k.name for k, s in inventory.schemes.items() if s.column_scale]
        block |= {"ignore": inventory.ignored, "producer": dict(_PRODUCER)}
        return {"quant_method": self.name, **block}

    def cache_tensors(self, arrays: CacheArrays, cache: CacheScheme, heads: int) -> CacheArrays:
        return scalar_cache(arrays, cache)

    def side_documents(self, block: Block) -> dict[str, Block]:
        inner = {k: v for k, v in block.items() if k not in ("quant_method", "producer")}
        inner["exclude_modules"] = inner.pop("ignore")
        inner["kv_cache_quant_algo"] = inner.pop("kv_cache_scheme", None) and "FP8"
        return {self.side_files[0]: {"producer": block["producer"], "quantization": inner}}


def _is_mxfp8(scheme: Scheme) -> bool:
    return replace(scheme.weight, fit="amax") == MXFP8


def _algorithm(scheme: Scheme, smoothed: bool) -> str:
    grid = scheme.weight
    inputs = without_dynamic_fp4(scheme).input
    if grid.element == "e2m1":
        return "W4A16_NVFP4" if not inputs else "NVFP4_AWQ" if smoothed else "NVFP4"
    if grid.element == "int4":
        return "W4A8_AWQ" if inputs else "W4A16_AWQ"
    if _is_mxfp8(scheme):
        return "MXFP8"
    return {TENSOR: "FP8", ROW: "FP8_PER_CHANNEL_PER_TOKEN"}.get(grid.group, "FP8_PB_WO")
