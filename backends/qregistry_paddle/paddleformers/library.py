"""paddleformers as a model library."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from paddle import Tensor, nn
from paddleformers.transformers.model_utils import PretrainedModel

from qregistry.decoding.families import FAMILIES, Family
from qregistry.loading.library import ModelLibrary, OnDisk
from qregistry.loading.state import QuantizationState

from . import decoding, loading


class PaddleFormers(ModelLibrary):
    name = "paddleformers"
    backend = "paddle"
    model_class = PretrainedModel
    has_language_models = True
    has_fused_step = True

    load = staticmethod(loading.load)
    generate = staticmethod(decoding.generate)
    check_step = staticmethod(decoding.check_step)

    def row_order(self, model: nn.Layer, name: str) -> np.ndarray | None:
        """Most fused qkv_proj are arranged by key head: its queries, its key, its value."""
        parent, _, leaf = name.rpartition(".")
        if leaf != "qkv_proj":
            return None
        attention = dict(model.named_sublayers(include_self=True)).get(parent)
        if attention is None or not type(attention).__module__.startswith("paddleformers"):
            return None
        if FAMILIES.get(type(attention).__module__.split(".")[-2], Family()).plain_qkv:
            return None
        heads = attention.num_key_value_heads
        ends = np.cumsum([attention.num_heads, heads, heads]) * attention.head_dim
        parts = np.split(np.arange(ends[-1]), ends[:-1])
        return np.concatenate([part.reshape(heads, -1) for part in parts], axis=1).reshape(-1)

    def attach_cache(self, model: nn.Layer, trial: QuantizationState | None = None) -> None:
        from qregistry.cache.attach import attach

        from . import cache  # importing it changes the attention functions

        attach(model, self, cache.QuantCacheLayer, trial)

    def settings(self, model: PretrainedModel) -> dict[str, Any]:
        return json.loads(model.config.to_json_string())

    def on_disk(
        self, model: PretrainedModel, floats: dict[str, Tensor], layers: Mapping[str, nn.Layer]
    ) -> OnDisk:
        return replace(super().on_disk(model, floats, layers), from_paddle=True)


LIBRARY = PaddleFormers()
