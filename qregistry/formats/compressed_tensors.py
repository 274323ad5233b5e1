"""compressed-tensors, as llmcompressor writes it."""

import re
from dataclasses import dataclass, replace

import numpy as np

from qregistry.base.arrays import ceil_div
from qregistry.base.errors import QuantizationError
from qregistry.naming.families import TIED_HEADS
from qregistry.naming.names import WRAPPERS, Layer, canonical
from qregistry.numerics.scheme import (
    MXFP4,
    MXFP8,
    NVFP4,
    ROW,
    TENSOR,
    CacheScheme,
    Grid,
    Scheme,
    Shape,
)
from qregistry.numerics.weight import QuantizedWeight

from .base import (
    FLOAT,
    FP8,
    Headers,
    StoredTensor,
    WeightFormat,
    byte_codes,
    matrix,
    scale_tensor,
    with_column_order,
    with_scale_type,
)
from .checkpoint_format import (
    Block,
    CacheArrays,
    CheckpointFormat,
    Inventory,
    Schemes,
    commonest,
    require_fit,
    shape_of,
    without_dynamic_fp4,
)
from .codecs import RECIPROCAL, TRANSPOSED, fields, signed_words

_WRAPPED = rf"re:(({'|'.join(WRAPPERS)})\.)*"  # the start of a pattern for any model class's name


@dataclass(frozen=True)
class CompressedTensors(WeightFormat):
    """`packed` is the `*pack-quantized` kind; the others hold one code per byte."""

    packed: bool
    name = "compressed-tensors"

    def recognizes(self, headers: Headers, scheme: Scheme) -> bool:
        return ("weight" not in headers) == self.packed

    def inspect(self, headers: Headers, scheme: Scheme) -> tuple[Scheme, Shape]:
        number = scheme.weight.number
        n, k = matrix(headers, "weight_packed" if self.packed else "weight")
        if self.packed:
            k = k * (8 if number.is_float else 32) // number.bits
        scheme = with_column_order(scheme, (n, k), "weight_g_idx" in headers)
        return with_scale_type(scheme, headers, "weight_scale"), (n, k)

    def tensors(self, scheme: Scheme, shape: Shape) -> list[StoredTensor]:
        n, k = shape
        grid = scheme.weight
        groups = (1,) if grid.group == TENSOR else grid.scale_shape(shape)
        out = [scale_tensor("weight_scale", scheme, groups)]
        zeros = StoredTensor("weight_zero_point", "zeros", "int8", groups)
        if not self.packed:
            out.append(byte_codes("weight", scheme, shape))
        elif grid.number.is_float:
            codec = fields(4, np.uint8, k)
            out.append(StoredTensor("weight_packed", "codes", "uint8", (n, k // 2), codec))
        else:
            bits = grid.number.bits
            codec = signed_words(bits, k)
            words = n, ceil_div(k * bits, 32)
            out.append(StoredTensor("weight_packed", "codes", "int32", words, codec))
            out.append(StoredTensor("weight_shape", lambda w: w.shape, ("int64", "int32"), (2,)))
            if grid.group != TENSOR:
                codec = TRANSPOSED | signed_words(bits, n) | TRANSPOSED
                words = ceil_div(n * bits, 32), groups[-1]
                zeros = replace(zeros, dtype="int32", shape=words, codec=codec)
        if grid.zero_point:
            out.append(zeros)
        if scheme.permuted:
            out.append(StoredTensor("weight_g_idx", "group_index", "int32", (k,)))
        if grid.second_scale:
            out.append(StoredTensor("weight_global_scale", "second_scale", FLOAT, (1,), RECIPROCAL))
        inputs = scheme.input
        if inputs and inputs.static and inputs.second_scale:
            out.append(StoredTensor("input_global_scale", "input_scale", FLOAT, (1,), RECIPROCAL))
        elif inputs and inputs.static:
            out.append(StoredTensor("input_scale", "input_scale", FLOAT, (1,)))
        if inputs and inputs.static and inputs.zero_point:
            out.append(StoredTensor("input_zero_point", "input_zero", "int8", (1,)))
        return out

    def check(self, headers: Headers, scheme: Scheme, shape: Shape) -> None:
        idle = _idle_zero_points(headers, scheme)
        kept = {k: v for k, v in headers.items() if k not in idle}
        if (said := kept.get("weight_shape")) and said.shape in ((4,), (6,)):
            kept["weight_shape"] = said._replace(shape=(2,))  # `read` adds its pairs up
        super().check(kept, scheme, shape)

    def read(self, headers: Headers, scheme: Scheme, shape: Shape) -> QuantizedWeight:
        for name in _idle_zero_points(headers, scheme):
            if headers[name].read().view(np.uint8).any():
                raise QuantizationError(f"its config says symmetric, but {name} is not zero")
        if "weight_shape" in headers:
            said = headers["weight_shape"].read()
            rows, columns = said.reshape(-1, 2).T  # transformers joins q, k and v with their shapes
            if rows.sum() != shape[0] or (columns != shape[1]).any():
                raise QuantizationError(
                    f"weight_shape is {said}, but weight_packed holds {list(shape)}; "
                    "words with unused bits are not supported"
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


class CompressedTensorsFormat(CheckpointFormat):
    markers = ("weight_packed", "weight_scale", "weight_global_scale", "weight_zero_point")
    other_suffixes = ("input_scale", "input_global_scale")
    kinds = (*CheckpointFormat.kinds, "embedding")
    cache_alone = True

    def weight_format(self, scheme: Scheme) -> WeightFormat:
        return CompressedTensors(packed="pack" in _storage(scheme))

    def options(self, schemes: Schemes) -> Block:
        return {"hadamard_block_size": 0} if any(s.hadamard for s in schemes.values()) else {}

    def stored(self, layer: Layer, scheme: Scheme) -> Scheme:
        grid = scheme.weight
        k = shape_of(layer)[1]
        if grid.element == "e2m1":
            fits = replace(grid, fit="amax") in (NVFP4, MXFP4) and k % grid.group[1] == 0
            require_fit(fits, layer, scheme, "NVFP4 or MXFP4 in whole blocks")
            return scheme
        known = (grid.number.is_integer or grid.element == "e4m3") and not grid.second_scale
        require_fit(known, layer, scheme, "integers, FP8 or FP4")
        if grid.scale in ("e4m3", "e8m0") and not _is_microscaled(grid):
            scheme = scheme.with_weight(scale="float32")
        if grid.group[0] == 1 and grid.group[1] > k:
            scheme = scheme.with_weight(group=ROW)
        if grid.group == TENSOR and scheme.input and not scheme.input.static:
            scheme = scheme.with_weight(group=ROW)  # vLLM would round fused layers to one scale
        rows, columns = scheme.weight.group
        require_fit(rows != 1 or k % columns == 0, layer, scheme, "whole groups")
        whole = "pack" not in _storage(scheme) or k * grid.number.bits % 32 == 0
        require_fit(whole, layer, scheme, "rows that fill 32-bit words")
        return scheme

    def block(self, inventory: Inventory) -> Block:
        groups = [
            {
                "targets": targets,
                "format": _storage(scheme),
                "weights": _arguments(scheme.weight, for_input=False)
                | ({"actorder": "group"} if scheme.permuted else {}),
                "input_activations": scheme.input and _arguments(scheme.input, for_input=True),
                "output_activations": None,
            }
            for scheme, targets in _targets(inventory).items()
        ]
        storage = {str(group["format"]) for group in groups} or {"dense"}
        cache = None
        if inventory.cache and inventory.cache_size:
            grid = Grid(inventory.cache.number.name, TENSOR, static=True)
            cache = _arguments(grid, for_input=True)
            cache["strategy"] = "attn_head" if inventory.cache_size > 1 else "tensor"
        return {
            "quant_method": self.name,
            "quantization_status": "compressed",
            "format": "mixed-precision" if len(storage) > 1 else storage.pop(),
            "config_groups": {f"group_{i}": group for i, group in enumerate(groups)},
            "ignore": inventory.ignored + _renamed(inventory),
            "kv_cache_scheme": cache,
        }

    def cache_tensors(self, arrays: CacheArrays, cache: CacheScheme, heads: int) -> CacheArrays:
        if cache.type not in ("int8", "float8_e4m3fn") or cache.per_channel:
            raise QuantizationError("its KV scales are symmetric, per layer or per head")
        return {key: a if a.size == 1 else a.reshape(-1, 1, 1) for key, a in arrays.items()}


def _is_microscaled(grid: Grid) -> bool:
    """Only these keep 8-bit scales."""
    return grid.element == "e2m1" or replace(grid, fit="amax") == MXFP8


def _storage(scheme: Scheme) -> str:
    grid = scheme.weight
    if grid.element == "e2m1":
        return f"{'nv' if grid.second_scale else 'mx'}fp4-pack-quantized"
    if _is_microscaled(grid):
        return "mxfp8-quantized"
    if grid.element == "e4m3":
        return "float-quantized" if scheme.input else "naive-quantized"
    return "int-quantized" if scheme.input and grid.number.bits == 8 else "pack-quantized"


def _arguments(grid: Grid, for_input: bool) -> Block:
    rows, columns = grid.group
    span: Block
    if grid.group in (TENSOR, ROW):
        span = {"strategy": "tensor" if rows == -1 else "token" if for_input else "channel"}
    elif rows == 1:
        span = {"strategy": "tensor_group" if grid.second_scale else "group", "group_size": columns}
    else:
        span = {"strategy": "block", "block_structure": [rows, columns]}
    if kind := {"e4m3": "torch.float8_e4m3fn", "e8m0": "torch.uint8"}.get(grid.scale):
        span["scale_dtype"] = kind
    return {
        "num_bits": grid.number.bits,
        "type": "float" if grid.number.is_float else "int",
        "symmetric": not grid.zero_point,
        "dynamic": "local" if grid.static and grid.second_scale else for_input and not grid.static,
        **span,
    }


def _targets(inventory: Inventory) -> dict[Scheme, list[str]]:
    """The commonest scheme is for `Linear`. The others' layers go by their last component where
    that is enough, since it survives the renaming that model libraries do."""

    def said(scheme: Scheme) -> Scheme:
        scale = scheme.weight.scale if _is_microscaled(scheme.weight) else "float32"
        scheme = scheme.with_weight(scale=scale, fit="amax")
        return replace(without_dynamic_fp4(scheme), algorithm="search")

    as_said = {scheme: said(scheme) for scheme in set(inventory.schemes.values())}
    schemes = {layer: as_said[scheme] for layer, scheme in inventory.schemes.items()}
    found: dict[str, set[Scheme]] = {}
    for layer, scheme in schemes.items():
        for ending in _endings(layer):
            found.setdefault(ending, set()).add(scheme)
    linear = [scheme for layer, scheme in schemes.items() if layer.kind != "embedding"]
    usual = commonest(linear) if linear else None
    targets: dict[Scheme, dict[str, None]] = {usual: {"Linear": None}} if usual else {}
    for layer, scheme in schemes.items():
        if scheme != usual or layer.kind in ("embedding", "head"):  # vLLM's head is no Linear
            ending = _endings(layer)[-1]
            names = [rf"re:(.*\.)?{ending}$"]
            if len(found[ending]) > 1:
                names = [layer.name] if "experts" in layer.name else [layer.name, _pattern(layer)]
            targets.setdefault(scheme, {}).update(dict.fromkeys(names))
    return {scheme: list(names) for scheme, names in targets.items()}


def _renamed(inventory: Inventory) -> list[str]:
    """`Linear` would also catch float layers that have another name in memory, or no tensor."""
    quantized = [layer for layer in inventory.schemes if not layer.is_expert]
    towers = {_tower(layer) for layer in inventory.schemes}
    patterns = [
        _pattern(layer) if _tower(layer) in towers else rf"{_WRAPPED}{_tower(layer)}(\.|$)"
        for layer in inventory.floats
        if not layer.is_expert
    ]
    taken = set(map(_pattern, quantized))
    leaves = {layer.leaf for layer in quantized}
    others = [leaf for leaf in ("router", *TIED_HEADS) if leaf not in leaves]
    patterns.append(rf"re:(.*\.)?({'|'.join(others)})$")
    if any(layer.is_expert for layer in inventory.floats) and len(quantized) == len(
        inventory.schemes
    ):
        patterns.append(r"re:.*\.experts(\.|$)")  # vLLM asks for a stack's experts one by one
    return [pattern for pattern in dict.fromkeys(patterns) if pattern not in taken]


def _tower(layer: Layer) -> str:
    return re.escape(canonical(layer.name).partition(".")[0])


def _pattern(layer: Layer) -> str:
    """Model classes add and drop modules around a tower, and between it and its blocks."""
    _, *rest = canonical(layer.name).split(".")
    start = next((i for i, part in enumerate(rest) if part.isdecimal()), len(rest) - 1)
    ending = re.escape("".join(f".{part}" for part in rest[start:]))
    return rf"{_WRAPPED}{_tower(layer)}(\.[a-z_]+)*{ending}$"


def _endings(layer: Layer) -> list[str]:
    """transformers finds the experts' group by the word `experts` in a regular expression."""
    leaf = re.escape(layer.name.rpartition(".")[2])
    return [leaf, rf"experts\.\d+\.{leaf}"] if layer.is_expert else [leaf]
