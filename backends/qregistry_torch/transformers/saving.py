"""The names that a transformers model's tensors have in a checkpoint."""

from collections import Counter
from collections.abc import Mapping

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import (
    revert_weight_conversion,
)

from qregistry.loading.library import OnDisk
from qregistry.naming.names import canonical, parts_of

from .naming import Naming


def on_disk(
    model: PreTrainedModel, floats: dict[str, Tensor], layers: Mapping[str, nn.Module]
) -> OnDisk:
    ties = model.all_tied_weights_keys if getattr(model.config, "tie_word_embeddings", True) else {}
    tied = [
        key for key, source in ties.items() if key in floats and floats[key] is floats.get(source)
    ]
    unsaved = {*tied, *(model._keys_to_ignore_on_save or ())}
    kept = {key: tensor.detach() for key, tensor in floats.items() if key not in unsaved}
    names = {}
    stacked = False
    for name, layer in layers.items():
        if not layer.quant_method.layout.experts:
            names[name] = _names(model, name, layer)
        elif not (found := _expert_names(model, name, layer)):
            is_halved = getattr(_experts(model, name), "is_concatenated", True)
            halves = parts_of(name) if is_halved else None
            names[name] = halves or [name]
            stacked = True
        else:
            names[name] = found
    uses = Counter(each for found in names.values() for each in found)
    names = {name: found if uses[found[0]] == 1 else [name] for name, found in names.items()}
    heads = [key.removesuffix(".weight") for key in tied if key.endswith(".weight")]
    naming = Naming(model, [*floats, *layers, *(f"{name}.weight" for name in layers)])
    stored = revert_weight_conversion(model, kept)
    return OnDisk(stored, names, naming.is_loaded, heads, stacked, keeps_transposed=True)


def _names(model: PreTrainedModel, name: str, layer: nn.Module) -> list[str]:
    """Where transformers would also rearrange the values, the layer keeps the name it has here."""
    layout = layer.quant_method.layout
    blank = torch.empty(layout.n, layout.k, device="meta")
    try:
        saved = revert_weight_conversion(model, {f"{name}.weight": blank})
    except (KeyError, ValueError, RuntimeError):  # it is one of several that are saved as one
        return [name]
    return [key.removesuffix(".weight") for key, each in saved.items() if each is blank] or [name]


def _expert_names(model: PreTrainedModel, name: str, layer: nn.Module) -> list[str]:
    """Gate before up; none if transformers does not save the experts one by one."""
    blank = torch.empty(1, layer.quant_method.layout.n, layer.quant_method.layout.k, device="meta")
    blank = blank.mT if _experts(model, name).is_transposed else blank
    keys = [key for key in revert_weight_conversion(model, {name: blank}) if "experts.0." in key]
    found = [key.removesuffix(".weight").replace("experts.0.", "experts.") for key in keys]
    return sorted(found, key=canonical)


def _experts(model: PreTrainedModel, stack: str) -> nn.Module:
    return model.get_submodule(stack.rpartition(".")[0])
