"""Methods that hand each kind of layer to another method."""

from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import model_validator

from ..config import QuantConfig
from ..flags import build, method_class, read_flag
from ..formats.base import Format
from ..names import Layer
from ..options import GroupSize, HadamardBlock, Integer, Lower, Options, Size
from ..scheme import Grid, Scheme
from .base import FastDeployConfig

Delegate = str | dict[str, Any] | None

# Group scales are the integers 0 to 15, which E4M3 holds exactly.
CCQ = Scheme(Grid("ccq", (1, 64), "e4m3", second_scale=True))


class _Delegating(FastDeployConfig):
    """Each delegate receives those of these options that it has."""

    group_size: GroupSize | None = None
    symmetric: bool | None = None
    weight_block_size: tuple[Size, Size] | None = None
    hadamard_block_size: HadamardBlock = 128

    def _build_delegate(self, spec: Delegate) -> QuantConfig | None:
        block = read_flag({"quantization": spec or "none"} if isinstance(spec, str) else spec)
        if block is None:
            return None
        method = method_class(block)
        if issubclass(method, _Delegating) and isinstance(self, method):
            raise ValueError(f"{self.name()} cannot hand layers to itself")
        shared = {"algorithm", *_Delegating.__annotations__} & self.model_fields_set
        options = {key: getattr(self, key) for key in shared if key in method.model_fields}
        return build(options | block)


class MixQuantConfig(_Delegating):
    """One method each for dense layers, experts, image experts and the KV cache."""

    dense_quant_type: Delegate = None
    moe_quant_type: Delegate = None
    image_moe_quant_type: Delegate = None
    is_moe_quantized: bool = False
    moe_dynamic_quant: bool = False

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        if not (any(self._by_kind.values()) or self.kv_cache_quant_type or self.rules):
            raise ValueError(
                "it needs at least one of dense_quant_type, moe_quant_type and kv_cache_quant_type"
            )
        return self

    def delegate(self, layer: Layer) -> QuantConfig | None:
        return self._by_kind[layer.kind if layer.is_expert else "linear"]

    def delegates(self) -> list[QuantConfig]:
        return list(filter(None, self._by_kind.values()))

    def formats(self) -> tuple[Format, ...]:
        delegates = [d for d in self.delegates() if not isinstance(d, FastDeployConfig)]
        return *super().formats(), *(each for d in delegates for each in d.formats())

    @cached_property
    def _by_kind(self) -> dict[str, QuantConfig | None]:
        return {
            "linear": self._build_delegate(self.dense_quant_type),
            "expert": self._build_delegate(self.moe_quant_type),
            "image_expert": self._build_delegate(self.image_moe_quant_type or self.moe_quant_type),
        }


class KvCacheQuantConfig(FastDeployConfig):
    """Only the KV cache, in the type that `kv_cache_quant_type` names."""

    @model_validator(mode="after")
    def _needs_type(self) -> Self:
        if self.kv_cache_quant_type is None:
            raise ValueError('it needs kv_cache_quant_type, such as "int8" or "float8_e4m3fn"')
        return self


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
        _ = self._delegates
        return self

    def scheme(self, layer: Layer) -> Scheme | None:
        last_wide = self.moe_quant_config.moe_w4_quant_config.quant_end_layer
        if layer.is_expert and (layer.block or 0) > last_wide:
            return CCQ
        return super().scheme(layer)

    def delegate(self, layer: Layer) -> QuantConfig | None:
        return self._delegates[layer.is_expert]

    def delegates(self) -> list[QuantConfig]:
        return list(filter(None, self._delegates))

    @cached_property
    def _delegates(self) -> list[QuantConfig | None]:
        wide = self.moe_quant_config.moe_w4_quant_config.quant_type
        return [self._build_delegate(self.dense_quant_type), self._build_delegate(wide)]
