"""Methods that hand each kind of layer to another method."""

from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import model_validator

from qregistry.base.options import GroupSize, HadamardBlock, Integer, Lower, Options, Size
from qregistry.config.base import DENSE, EXPERTS, METHODS, QuantConfig, build_config, method_class
from qregistry.config.blocks import read_block
from qregistry.formats.base import WeightFormat
from qregistry.naming.names import Kind, Layer
from qregistry.numerics.scheme import Grid, Scheme

from .base import FastDeployConfig

Delegate = str | dict[str, Any] | None

# Group scales are the integers 0 to 15, which E4M3 holds exactly.
CCQ = Scheme(Grid("ccq", (1, 64), "e4m3", second_scale=True))

_SHARED_OPTIONS = {
    "algorithm",
    "group_size",
    "symmetric",
    "weight_block_size",
    "hadamard_block_size",
}


def no_experts_message(name: str, dense: object) -> str:
    return (
        f"this model has no experts, so no layer will be 4-bit: {name} here means {dense} for "
        "dense layers. For 4 bits, pass "
        f'{{"quantization": "mix_quant", "dense_quant_type": "{name}"}}.'
    )


class _Delegating(FastDeployConfig):
    """Each delegate receives those of these options that it has, and does not set itself."""

    group_size: GroupSize | None = None
    symmetric: bool | None = None
    weight_block_size: tuple[Size, Size] | None = None
    hadamard_block_size: HadamardBlock = 128

    def delegate_options(self) -> dict[Kind, Delegate]:
        """What the block names for each ordinary kind of layer."""
        raise NotImplementedError

    def delegate(self, layer: Layer) -> QuantConfig | None:
        return self._by_kind[layer.kind if layer.is_expert else "linear"]

    def delegates(self) -> list[QuantConfig]:
        return list(filter(None, self._by_kind.values()))

    def schemes(self, stored: bool) -> dict[str, Scheme | None]:
        delegates = {DENSE: self._by_kind["linear"], EXPERTS: self._by_kind["expert"]}
        return {key: d.schemes(stored)[key] if d else None for key, d in delegates.items()}

    def formats(self) -> tuple[WeightFormat, ...]:
        others = [each for each in self.delegates() if not isinstance(each, FastDeployConfig)]
        return *super().formats(), *(form for each in others for form in each.formats())

    @cached_property
    def _by_kind(self) -> dict[Kind, QuantConfig | None]:
        return {kind: self._build(value) for kind, value in self.delegate_options().items()}

    def _build(self, value: Delegate) -> QuantConfig | None:
        block = read_block(value, METHODS)
        if block is None:
            return None
        method = method_class(block)
        if issubclass(method, _Delegating) and isinstance(self, method):
            raise ValueError(f"{self.name()} cannot hand layers to itself")
        shared = _SHARED_OPTIONS & self.model_fields_set & method.model_fields.keys()
        return build_config({key: getattr(self, key) for key in shared} | block)


class MixQuantConfig(_Delegating):
    """One method each for dense layers, experts, image experts and the KV cache."""

    dense_quant_type: Delegate = None
    moe_quant_type: Delegate = None
    image_moe_quant_type: Delegate = None
    is_moe_quantized: bool = False
    moe_dynamic_quant: bool = False

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        if not (self.delegates() or self.kv_cache_quant_type or self.rules):
            raise ValueError(
                "it needs at least one of dense_quant_type, moe_quant_type and kv_cache_quant_type"
            )
        return self

    def delegate_options(self) -> dict[Kind, Delegate]:
        return {
            "linear": self.dense_quant_type,
            "expert": self.moe_quant_type,
            "image_expert": self.image_moe_quant_type or self.moe_quant_type,
        }

    def is_cache_only(self) -> bool:
        return not self.delegates()

    def warning_without_experts(self) -> str | None:
        if self.moe_quant_type == "w4afp8" and self.source == "flag":
            return no_experts_message("w4afp8", self.dense_quant_type)
        return None


class KvCacheQuantConfig(FastDeployConfig):
    """Only the KV cache, in the type that `kv_cache_quant_type` names."""

    @model_validator(mode="after")
    def _needs_type(self) -> Self:
        if self.kv_cache_quant_type is None:
            raise ValueError('it needs kv_cache_quant_type, such as "int8" or "float8_e4m3fn"')
        return self

    def is_cache_only(self) -> bool:
        return True


class _WideLayers(Options):
    quant_type: str = "wint4"
    quant_end_layer: Integer = 6


class _ExpertRanges(Options):
    quant_type: Annotated[Literal["w4w2"], Lower] = "w4w2"
    moe_w4_quant_config: _WideLayers = _WideLayers()


class WINT2Config(_Delegating):
    """2-bit convolutional codes for experts after layer 6, `wint4` up to it, `wint8` dense."""

    dense_quant_type: Delegate = "wint8"
    dense_quant_granularity: Annotated[Literal["per_channel"], Lower] = "per_channel"
    moe_quant_type: Annotated[Literal["w4w2"], Lower] = "w4w2"
    moe_quant_config: _ExpertRanges = _ExpertRanges()

    @model_validator(mode="after")
    def _check_delegates(self) -> Self:
        self.delegates()
        return self

    def delegate_options(self) -> dict[Kind, Delegate]:
        wide = self.moe_quant_config.moe_w4_quant_config.quant_type
        return {"linear": self.dense_quant_type, "expert": wide, "image_expert": wide}

    def scheme(self, layer: Layer) -> Scheme | None:
        last_wide = self.moe_quant_config.moe_w4_quant_config.quant_end_layer
        if layer.is_expert and (layer.block or 0) > last_wide:
            return CCQ
        return super().scheme(layer)

    def schemes(self, stored: bool) -> dict[str, Scheme | None]:
        return super().schemes(stored) | {EXPERTS: CCQ}

    def warning_without_experts(self) -> str:
        return "this model has no experts, so no layer will be 2-bit; for 4 bits, pass wint4"
