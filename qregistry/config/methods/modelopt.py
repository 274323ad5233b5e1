"""NVIDIA ModelOpt's blocks, from config.json or hf_quant_config.json."""

from dataclasses import replace
from functools import cached_property
from typing import Annotated, Any, Self

from pydantic import model_validator

from qregistry.base.errors import QuantizationError
from qregistry.base.options import GroupSize, Options, Upper
from qregistry.formats.base import WeightFormat
from qregistry.formats.modelopt import ModelOpt
from qregistry.naming.names import Layer, without_numbers
from qregistry.naming.rules import Rules
from qregistry.numerics.scheme import MXFP8, NVFP4, ROW, TENSOR, CacheScheme, Grid, Scheme

from .base import FastDeployConfig
from .fp8 import PER_TOKEN, STATIC

_W4A4 = Scheme(NVFP4, replace(NVFP4, static=True))
ALGORITHMS = {
    "FP8": Scheme(Grid("e4m3", TENSOR), STATIC),
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme(Grid("e4m3", ROW), PER_TOKEN),
    "FP8_PB_WO": Scheme(Grid("e4m3", (128, 128))),
    "MXFP8": Scheme(MXFP8, MXFP8),
    "NVFP4": _W4A4,
    "NVFP4_AWQ": replace(_W4A4, column_scale=True),
    "W4A16_NVFP4": Scheme(NVFP4),
    "W4A16_AWQ": Scheme(Grid("int4", (1, 128))),
    "W4A8_AWQ": Scheme(Grid("int4", (1, 128)), STATIC),
}
MIXED = "MIXED_PRECISION"


class Algo(Options):
    quant_algo: Annotated[str | None, Upper] = None
    group_size: GroupSize | None = None

    @model_validator(mode="after")
    def _is_supported(self) -> Self:
        if self.quant_algo not in (None, MIXED, *ALGORITHMS):
            raise ValueError(
                f"quant_algo {self.quant_algo!r:.60} is not supported; these are: "
                f"{', '.join(ALGORITHMS)}, {MIXED}"
            )
        return self

    def own_scheme(self) -> Scheme | None:
        scheme = ALGORITHMS.get(self.quant_algo or "")
        if scheme and self.group_size and scheme.weight.number.bits == 4:
            return scheme.with_weight(group=(1, self.group_size))
        return scheme


class ModelOptConfig(FastDeployConfig, Algo):
    """Stored NVIDIA ModelOpt checkpoints: FP8, MXFP8, INT4 AWQ, W4A8 and mixed precision."""

    quantized_layers: dict[str, Algo] = {}
    kv_cache_quant_algo: Annotated[str | None, Upper] = None
    kv_cache_scheme: Any = None
    config_groups: Any = None
    pre_quant_scale: bool = False
    producer: Any = None

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        if self.quant_algo is None and not (self.kv_cache_quant_algo or self.kv_cache_scheme):
            raise ValueError(f"it needs quant_algo, one of {', '.join(ALGORITHMS)}")
        if self.has_zero_point and not self.kv_cache_quant_type:
            raise ValueError("INT4 with zero points is not supported")
        return self

    def scheme(self, layer: Layer) -> Scheme | None:
        algo = self._table.get(layer.name, None) if self.quant_algo == MIXED else self
        scheme = algo.own_scheme() if algo else None
        return replace(scheme, algorithm=self.algorithm) if scheme else None

    def default_scheme(self, stored: bool) -> Scheme | None:
        return self.own_scheme()

    def covers(self, layer: Layer) -> bool:
        return super().covers(layer) or layer.name in self.quantized_layers

    def schemes(self, stored: bool) -> dict[str, Scheme | None]:
        listed = {
            without_numbers(name): algo.own_scheme() for name, algo in self.quantized_layers.items()
        }
        return super().schemes(stored) | listed

    def is_cache_only(self) -> bool:
        return self.quant_algo is None

    def formats(self) -> tuple[WeightFormat, ...]:
        return (ModelOpt(),)

    def cache_scheme(self) -> CacheScheme | None:
        said = self.kv_cache_quant_algo or self.kv_cache_scheme
        if not said or said == "NONE":
            return super().cache_scheme()
        if isinstance(said, dict):
            said = "FP8" if (said.get("type"), said.get("num_bits")) == ("float", 8) else said
        if str(said).strip().upper() != "FP8":
            raise QuantizationError(f"the KV cache format {said!r:.80} is not supported, only FP8")
        return CacheScheme("float8_e4m3fn")

    @cached_property
    def _table(self) -> Rules[Algo | None]:
        return Rules(self.quantized_layers)
