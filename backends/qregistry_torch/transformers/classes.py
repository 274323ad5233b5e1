"""Which of transformers' classes a checkpoint holds, and which of its tensors are not stored."""

import copy
from collections.abc import Iterable

import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedModel

from qregistry.loading import Plan
from qregistry.naming.families import CLASS_SYNONYMS
from qregistry_torch import skeleton

from . import hub_kernels
from .naming import Naming


def class_name(architecture: str) -> str:
    """transformers' name for the class that a config.json names."""
    if hasattr(transformers, architecture):
        return architecture
    for stored, own in CLASS_SYNONYMS.items():
        architecture = architecture.replace(stored, own)
    return architecture


def model_class(config: PreTrainedConfig, plan: Plan, remote: bool) -> type[PreTrainedModel]:
    names = [class_name(name) for name in config.architectures or ()]
    own_code = remote and getattr(config, "auto_map", None)
    if names and not own_code and hasattr(transformers, names[0]):
        return stored_class(getattr(transformers, names[0]), config, plan)
    if config.is_encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM
    causal = any("CausalLM" in name or "LMHead" in name for name in names)
    return transformers.AutoModelForCausalLM if causal else transformers.AutoModel


def stored_class(
    named: type[PreTrainedModel], config: PreTrainedConfig, plan: Plan
) -> type[PreTrainedModel]:
    """The class that config.json names, or its base model if that was saved without the head.

    Many embedders are published so. The names tell them from a checkpoint that has lost its head,
    except in a model of several parts, whose files never had the base model's prefix.
    """
    roots = _roots(plan.checkpoint.tensors)
    if not roots or named.base_model_prefix in roots or config.sub_configs:
        return named
    model = on_meta(named, config)
    if not missing_tensors(model, plan):
        return named
    base = type(model.base_model)
    return base if roots <= _roots(on_meta(base, config).state_dict()) else named


def on_meta(cls: type[PreTrainedModel], config: PreTrainedConfig) -> PreTrainedModel:
    with torch.device("meta"), hub_kernels.only_as_requested({}):
        model = cls._from_config(copy.deepcopy(config))
    model.tie_weights()
    return model


def missing_tensors(model: PreTrainedModel, plan: Plan) -> list[str]:
    stored = skeleton.stored_names(plan)
    return skeleton.unfilled(model, plan, stored | Naming(model).filled_by(stored))


def _roots(names: Iterable[str]) -> set[str]:
    return {name.partition(".")[0] for name in names}
