"""transformers as a model library."""

import json
from collections.abc import Callable, Mapping
from typing import Any

import torch
import transformers
from torch import nn

from qregistry.loading import Plan
from qregistry.loading.generation import GREEDY, Emit, PrefixCache, Sampling
from qregistry.loading.library import ModelLibrary, OnDisk
from qregistry.loading.state import QuantizationState
from qregistry_torch import skeleton
from qregistry_torch_core.fusion import arrange

from . import classes, hub_kernels, loading, rwkv, saving
from .adapters import forget_adapter_names
from .naming import row_order
from .quantizer import untie


class Transformers(ModelLibrary):
    name = "transformers"
    backend = "torch"
    model_class = transformers.PreTrainedModel
    has_language_models = True
    has_fused_step = True

    load = staticmethod(loading.load)
    row_order = staticmethod(row_order)

    def on_disk(
        self, model: nn.Module, floats: dict[str, torch.Tensor], layers: Mapping[str, nn.Module]
    ) -> OnDisk:
        forget_adapter_names(model)
        return saving.on_disk(model, floats, layers)

    def missing_tensors(self, plan: Plan) -> list[str] | None:
        settings = skeleton.float_settings(plan.checkpoint.config)
        try:
            cls = getattr(transformers, classes.class_name(settings["architectures"][0]))
            config = cls.config_class.from_dict(settings)
            hub_kernels.drop_stored_choices(config, {})
            model = classes.on_meta(classes.stored_class(cls, config, plan), config)
        except Exception:  # an unknown class, or a config for another release: the headers must do
            return None
        return classes.missing_tensors(model, plan)

    def finish(self, model: nn.Module) -> None:
        rwkv.keep_weights(model)
        if hasattr(model, "all_tied_weights_keys"):
            untie(model)
            arrange(model)

    def attach_cache(self, model: nn.Module, trial: QuantizationState | None = None) -> None:
        from qregistry.cache.attach import attach

        from . import cache  # importing it changes an attention function

        attach(model, self, cache.QuantCacheLayer, trial)

    def generate(
        self,
        model: nn.Module,
        prompt: list[int],
        max_new_tokens: int,
        emit: Emit,
        sampling: Sampling = GREEDY,
        prefix: PrefixCache | None = None,
    ) -> None:
        from . import decoding  # slow to import

        decoding.generate(model, prompt, max_new_tokens, emit, sampling, prefix)

    def check_step(self, model: nn.Module) -> None:
        from . import decoding

        decoding.check_step(model)

    def settings(self, model: nn.Module) -> dict[str, Any]:
        return json.loads(model.config.to_json_string())

    def adapter_saver(self, model: nn.Module) -> Callable[..., None] | None:
        return model.save_pretrained if getattr(model, "_hf_peft_config_loaded", False) else None


LIBRARY = Transformers()
