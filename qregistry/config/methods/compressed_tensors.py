"""compressed-tensors' blocks: groups of targets, each with a weight grid and an input grid."""

from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import model_validator

from qregistry.base.errors import QuantizationError
from qregistry.base.options import GroupSize, Integer, Listed, Lower, Options, Size
from qregistry.config.base import QuantConfig
from qregistry.formats.base import WeightFormat
from qregistry.formats.compressed_tensors import CompressedTensors
from qregistry.naming.names import Layer, without_numbers
from qregistry.naming.rules import Rules
from qregistry.numerics.scheme import MXFP8, ROW, TENSOR, CacheScheme, Grid, Scheme

StorageFormat = Annotated[
    Literal[
        "float-quantized",
        "int-quantized",
        "naive-quantized",
        "pack-quantized",
        "nvfp4-pack-quantized",
        "mxfp4-pack-quantized",
        "mxfp8-quantized",
        "mixed-precision",
        "dense",
    ]
    | None,
    Lower,
]
Strategy = Literal["tensor", "channel", "token", "group", "tensor_group", "block", "attn_head"]


class Arguments(Options):
    num_bits: Integer = 8
    type: Annotated[Literal["int", "float"], Lower] = "int"
    symmetric: bool = True
    strategy: Annotated[Strategy | None, Lower] = None
    group_size: GroupSize | None = None
    block_structure: tuple[Size, Size] | None = None
    dynamic: Annotated[bool | Literal["local"], Lower] = False
    actorder: Annotated[bool | str | None, Lower] = None
    scale_dtype: str | None = None

    def grid(self, for_input: bool) -> Grid:
        bits = self.num_bits
        floats = {4: "e2m1", 8: "e4m3"}
        element = f"int{bits}" if self.type == "int" else floats.get(bits, f"float{bits}")
        strategy = self.strategy or ("group" if self.group_size else "tensor")
        spans = {"tensor": TENSOR, "channel": ROW, "token": ROW, "block": self.block_structure}
        group = spans.get(strategy, self.group_size and (1, self.group_size))
        if not group:
            raise QuantizationError(f"the strategy {strategy} lacks its size, or is not supported")
        static = for_input and self.dynamic is not True
        if strategy == "tensor_group":
            return Grid(element, group, "e4m3", second_scale=True, static=static)
        if static and group != TENSOR:
            raise QuantizationError(f"static input scales per {strategy} are not supported")
        if element == "e2m1" or "uint8" in (self.scale_dtype or ""):
            is_mx = element == "e2m1" or (element, group) == ("e4m3", MXFP8.group)
            return Grid(element, group, "e8m0", fit="mx" if is_mx else "amax")
        if for_input and not static:  # one scale for a whole batch would make rows depend on it
            group = (1, group[1])
        scale = "float32" if for_input else "model"
        return Grid(
            element, group, scale, zero_point=not self.symmetric, static=static, fit="range"
        )


class Group(Options):
    targets: Annotated[list[str], Listed] = ["Linear"]
    weights: Arguments | None = None
    input_activations: Arguments | None = None
    output_activations: Any = None
    format: StorageFormat = None

    @cached_property
    def scheme(self) -> Scheme | None:
        if self.output_activations or (self.input_activations and not self.weights):
            raise QuantizationError("quantized outputs and attention inputs are not supported")
        inputs = self.input_activations.grid(for_input=True) if self.input_activations else None
        if self.weights is None:
            return None
        permuted = self.weights.actorder in (True, "group", "dynamic")  # "weight" keeps the order
        return Scheme(self.weights.grid(for_input=False), inputs, permuted=permuted)


class CompressedTensorsConfig(QuantConfig):
    """Stored compressed-tensors (llmcompressor) checkpoints."""

    config_groups: dict[str, Group] = {}
    format: StorageFormat = None
    quantization_status: str | None = None
    kv_cache_scheme: Arguments | None = None
    sparsity_config: dict[str, Any] = {}
    transform_config: dict[str, Any] = {}
    global_compression_ratio: Any = None
    version: Any = None

    @model_validator(mode="after")
    def _is_supported(self) -> Self:
        if self.transform_config:
            raise ValueError("rotations (transform_config) are not supported")
        if (sparsity := self.sparsity_config.get("format") or "dense") != "dense":
            raise ValueError(f"sparsity (sparsity_config {sparsity!r:.40}) is not supported")
        if not self.config_groups and not self.kv_cache_scheme:
            raise ValueError("it needs config_groups or kv_cache_scheme")
        for group in self.config_groups.values():
            if group.scheme and (group.format or self.format) == "dense":
                raise ValueError("the format dense, which is not compressed yet, is not supported")
        return self

    def scheme(self, layer: Layer) -> Scheme | None:
        by_class = self._targets.values.get("Embedding" if layer.kind == "embedding" else "Linear")
        return self._targets.get(layer.name, by_class)

    def covers(self, layer: Layer) -> bool:
        return super().covers(layer) or layer.kind == "head"

    def default_scheme(self, stored: bool) -> Scheme | None:
        return self._targets.values.get("Linear")

    def schemes(self, stored: bool) -> dict[str, Scheme | None]:
        listed = {without_numbers(t): s for t, s in self._targets.values.items() if t != "Linear"}
        return super().schemes(stored) | listed

    def is_cache_only(self) -> bool:
        return not self.config_groups

    def formats(self) -> tuple[WeightFormat, ...]:
        return CompressedTensors(packed=True), CompressedTensors(packed=False)

    def cache_scheme(self) -> CacheScheme | None:
        if self.kv_cache_scheme is None:
            return super().cache_scheme()
        if self.kv_cache_scheme.num_bits != 8 or not self.kv_cache_scheme.symmetric:
            raise QuantizationError("only symmetric 8-bit KV caches are supported in this format")
        return CacheScheme("int8" if self.kv_cache_scheme.type == "int" else "float8_e4m3fn")

    @cached_property
    def _targets(self) -> Rules[Scheme | None]:
        """Exact names come before regular expressions; class names match no layer."""
        targets = {t: group.scheme for group in self.config_groups.values() for t in group.targets}
        return Rules(dict(sorted(targets.items(), key=lambda item: item[0].startswith("re:"))))
