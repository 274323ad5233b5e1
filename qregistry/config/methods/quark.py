"""AMD Quark's blocks: a config for all layers, and others for those that match a pattern."""

from functools import cached_property
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, model_validator

from qregistry.base.options import Listed, Options, Size
from qregistry.config.base import QuantConfig
from qregistry.formats.base import WeightFormat
from qregistry.formats.quark import Quark
from qregistry.naming.names import Layer
from qregistry.naming.rules import Rules
from qregistry.numerics.scheme import ROW, TENSOR, CacheScheme, Grid, Scheme

from .fp8 import PER_TOKEN, STATIC

MXFP4_EVEN = Grid("e2m1", (1, 32), "e8m0", fit="mx")
# These leave nothing but ordinary weights behind. Rotations also need work at run time.
OFFLINE_ALGORITHMS = ("awq", "gptq", "gptaq", "qronos", "smooth", "autosmoothquant")


def _absent(value: object) -> None:
    if value:
        raise ValueError("this is not supported")


Unsupported = Annotated[None, BeforeValidator(_absent)]


class TensorSpec(Options):
    dtype: str
    qscheme: str = "per_tensor"
    is_dynamic: bool = False
    symmetric: bool = True
    ch_axis: int | None = None
    group_size: Size | None = None
    scale_format: str | None = None
    scale_calculation_mode: Literal["even", "floor", "ceil"] = "even"

    @model_validator(mode="before")
    @classmethod
    def _has_one_stage(cls, spec: object) -> object:
        if isinstance(spec, list):
            raise ValueError("quantization in stages, as in nvfp4 and int4_fp8, is not supported")
        return spec

    @property
    def is_mxfp4(self) -> bool:
        said = self.dtype, self.group_size, self.scale_format
        return said == ("fp4", 32, "e8m0") and self.ch_axis in (-1, 1)

    @property
    def is_fp8(self) -> bool:
        return self.dtype == "fp8_e4m3" and self.symmetric and self.scale_format != "e8m0"

    def weight_grid(self) -> Grid:
        if self.is_mxfp4:
            return MXFP4_EVEN
        per_channel = self.qscheme == "per_channel" and self.ch_axis == 0
        if self.is_fp8 and (per_channel or self.qscheme == "per_tensor"):
            return Grid("e4m3", ROW if per_channel else TENSOR, "model")
        grouped = self.qscheme == "per_group" and self.ch_axis in (-1, 1)
        group = (1, self.group_size) if grouped and self.group_size else None
        is_int4 = self.dtype == "uint4" or (self.dtype == "int4" and self.symmetric)
        if is_int4 and (per_channel or group):
            return Grid("int4", group or ROW, "model", zero_point=self.dtype == "uint4")
        raise ValueError(f"{self} weights are not supported")

    def input_grid(self) -> Grid:
        if self.is_mxfp4 and self.is_dynamic and self.scale_calculation_mode == "even":
            return MXFP4_EVEN
        if self.is_fp8 and self.qscheme == "per_tensor" and not self.is_dynamic:
            return STATIC
        # One dynamic scale for a whole batch would make its rows depend on each other.
        if self.is_fp8 and self.qscheme in ("per_tensor", "per_channel") and self.is_dynamic:
            return PER_TOKEN
        raise ValueError(
            f"{self} inputs (scale mode {self.scale_calculation_mode}) are not supported"
        )

    def __str__(self) -> str:
        asymmetric = "" if self.symmetric else "asymmetric "
        return f"{asymmetric}{self.dtype:.30} {self.qscheme:.30}"


class LayerSpec(Options):
    """`output_tensors` is how Quark quantizes keys and values. Elsewhere, its scale is refused."""

    weight: TensorSpec | None = None
    input_tensors: TensorSpec | None = None
    output_tensors: TensorSpec | None = None
    bias: Unsupported = None

    @model_validator(mode="after")
    def _is_supported(self) -> Self:
        if self.output_tensors and self.output_tensors.input_grid() != STATIC:
            raise ValueError("output_tensors other than a static FP8 KV cache are not supported")
        if self.input_tensors and not self.weight:
            raise ValueError("quantized inputs to a float weight are not supported")
        _ = self.scheme
        return self

    @cached_property
    def scheme(self) -> Scheme | None:
        inputs = self.input_tensors.input_grid() if self.input_tensors else None
        return Scheme(self.weight.weight_grid(), inputs) if self.weight else None


class Export(Options):
    pack_method: Literal["reorder", "order"] = "reorder"
    weight_format: Literal["real_quantized"] = "real_quantized"


class Algorithm(Options):
    name: str

    @model_validator(mode="after")
    def _is_offline(self) -> Self:
        if self.name not in OFFLINE_ALGORITHMS:
            raise ValueError(f"the algorithm {self.name:.30} is not supported")
        return self


class QuarkConfig(QuantConfig):
    """Stored AMD Quark checkpoints: FP8, MXFP4 and int4."""

    global_quant_config: LayerSpec
    layer_quant_config: dict[str, LayerSpec] = {}
    kv_cache_quant_config: dict[str, LayerSpec] = {}
    exclude: Annotated[list[str], Listed] = []
    export: Export = Export()
    algo_config: list[Algorithm] | Algorithm = []
    layer_type_quant_config: Unsupported = None
    softmax_quant_spec: Unsupported = None

    @model_validator(mode="after")
    def _leaves_outputs_in_float(self) -> Self:
        if self.global_quant_config.output_tensors:
            raise ValueError("output_tensors are supported only for keys and values")
        return self

    def scheme(self, layer: Layer) -> Scheme | None:
        return self._by_pattern.get(layer.name, self.global_quant_config.scheme)

    def default_scheme(self, stored: bool) -> Scheme | None:
        return self.global_quant_config.scheme

    def schemes(self, stored: bool) -> dict[str, Scheme | None]:
        return super().schemes(stored) | self._by_pattern.values

    def skip_patterns(self) -> list[str]:
        return self.skip + self.exclude

    def formats(self) -> tuple[WeightFormat, ...]:
        return (Quark(reordered=self.export.pack_method == "reorder"),)

    def cache_scheme(self) -> CacheScheme | None:
        specs = *self.kv_cache_quant_config.values(), *self.layer_quant_config.values()
        if any(spec.output_tensors for spec in specs):
            return CacheScheme("float8_e4m3fn")
        return super().cache_scheme()

    @cached_property
    def _by_pattern(self) -> Rules[Scheme | None]:
        return Rules({pattern: spec.scheme for pattern, spec in self.layer_quant_config.items()})
