"""One worker's view of the model: which of vLLM's layers are ours, and with what method."""

import warnings
from functools import partial
from typing import TYPE_CHECKING

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.models.utils import WeightsMapper

import qregistry as qr

from .experts import ExpertsMethod
from .linear import LinearMethod
from .loading import TranslatingMapper
from .projection import Projection, Schemes

if TYPE_CHECKING:
    from .config import Config


class Model:
    """Made while vLLM builds the model, which is when its settings can be asked for."""

    def __init__(self, config: "Config") -> None:
        engine = get_current_vllm_config()
        self.config = config
        self.like = torch.empty(0)  # vLLM builds the model under its own default device and type
        hub = {
            "revision": engine.model_config.revision,
            "cache_dir": engine.load_config.download_dir,
        }
        self.stream = qr.WeightStream(engine.model_config.model, config.flag, self.like, **hub)
        # By projection, all that a compiled graph takes for granted. vLLM hashes this into the key
        # of its compile cache, which ignores quantization.
        self.layouts = engine.additional_config.setdefault("qregistry_layouts", {})
        self.has_all_layers = engine.parallel_config.pipeline_parallel_size == 1

    def rename(self, mapper: WeightsMapper) -> None:
        # Its patterns are written for the names of tensors, in which a dot follows the module.
        self.stream.rename(lambda name: (mapper.map_name(f"{name}.") or name).removesuffix("."))

    def mapper(self) -> WeightsMapper:
        """Asked for once all layers have been built."""
        if self.has_all_layers and (names := self.stream.unclaimed()):
            _warn(
                f"vLLM has no quantized layer for {len(names)} of the weights, such as {names[0]}; "
                "it holds them in float, if it uses them"
            )
        return TranslatingMapper(self.stream)

    def method_for(self, layer: torch.nn.Module, prefix: str) -> QuantizeMethodBase | None:
        if isinstance(layer, Attention):
            return self._cache_method(prefix.rpartition(".")[0])
        if not isinstance(layer, LinearBase | ParallelLMHead | RoutedExperts):
            return None
        parent, dot, leaf = prefix.rpartition(".")
        schemes: Schemes = {}
        for part in (leaf, *self.config.packed_modules_mapping.get(leaf, ())):
            schemes |= self.stream.claim(parent + dot + part)
        if isinstance(layer, RoutedExperts) and not schemes:
            _warn("vLLM's experts were not found in the checkpoint by name, so they stay float")
        if not any(schemes.values()):
            return UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None
        if isinstance(layer, RoutedExperts):
            return ExpertsMethod(layer, self, prefix, schemes)
        return LinearMethod(partial(Projection, self, prefix, schemes))

    def _cache_method(self, attention: str) -> QuantizeMethodBase | None:
        scales = self.stream.cache_scales(attention)
        if scales is None:
            return None
        cache = self.stream.config and self.stream.config.kv_cache
        if scales.k_scale.size > 1 or (cache and cache.type != "float8_e4m3fn"):
            _warn("the stored KV scales are not used: vLLM takes one FP8 scale for each tensor")
            return None
        return CacheMethod(self.config, scales.k_scale.item(), scales.v_scale.item())


class CacheMethod(BaseKVCacheMethod):
    """Gives `--kv-cache-dtype fp8` the checkpoint's scales, however they were spelled."""

    def __init__(self, config: "Config", k_scale: float, v_scale: float) -> None:
        super().__init__(config)
        self.k_scale = k_scale
        self.v_scale = v_scale

    def create_weights(self, layer: torch.nn.Module) -> None:
        super().create_weights(layer)
        layer.k_scale.data.fill_(self.k_scale)
        layer.v_scale.data.fill_(self.v_scale)


def _warn(message: str) -> None:
    warnings.warn(message, qr.QuantizationWarning, stacklevel=1)  # so that it is shown once
