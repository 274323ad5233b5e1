"""The names that a transformers model's tensors have in a checkpoint."""

from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    rename_source_key,
    revert_weight_conversion,
)

from qregistry.naming.names import canonical, parts_of


class OnDisk(NamedTuple):
    """A model as transformers would save it.

    Attributes:
        names: Each quantized layer's. A stack's have no expert number, and gate and up are two.
        tied: The layers that are left out because they share another's weight.
        stacked: Whether its checkpoints keep a layer's experts in one tensor.
        is_loaded: Whether the model has a place for the tensor that is stored under a name.
    """

    floats: dict[str, Tensor]
    names: dict[str, list[str]]
    tied: list[str]
    stacked: bool
    is_loaded: Callable[[str], bool]


def on_disk(model: Any, floats: dict[str, Tensor], layers: dict[str, Any]) -> OnDisk:
    ties = model.all_tied_weights_keys if getattr(model.config, "tie_word_embeddings", 1) else {}
    tied = [
        key for key, source in ties.items() if key in floats and floats[key] is floats.get(source)
    ]
    unsaved = {*tied, *(model._keys_to_ignore_on_save or ())}
    kept = {key: tensor.detach() for key, tensor in floats.items() if key not in unsaved}
    names, stacked = {}, False
    for name, layer in layers.items():
        if not layer.quant_method.layout.experts:
            names[name] = _names(model, name, layer)
        elif not (found := _expert_names(model, name, layer)):
            is_halved = getattr(_experts(model, name), "is_concatenated", True)
            names[name], stacked = (is_halved and parts_of(name)) or [name], True
        else:
            names[name] = found
    uses = Counter(each for found in names.values() for each in found)
    names = {name: found if uses[found[0]] == 1 else [name] for name, found in names.items()}
    heads = [key.removesuffix(".weight") for key in tied if key.endswith(".weight")]
    live = dict.fromkeys([*floats, *layers, *(f"{name}.weight" for name in layers)], True)
    is_loaded = _loads_into(model, live)
    return OnDisk(revert_weight_conversion(model, kept), names, heads, stacked, is_loaded)


def _loads_into(model: Any, live: dict[str, bool]) -> Callable[[str], bool]:
    transforms = get_model_conversion_mapping(model)
    renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, WeightConverter)]
    prefix = model.base_model_prefix
    return lambda name: rename_source_key(name, renamings, converters, prefix, live)[0] in live


def _names(model: Any, name: str, layer: Any) -> list[str]:
    """Where transformers would also rearrange the values, the layer keeps the name it has here."""
    layout = layer.quant_method.layout
    blank = torch.empty(layout.n, layout.k, device="meta")
    try:
        saved = revert_weight_conversion(model, {f"{name}.weight": blank})
    except (KeyError, ValueError, RuntimeError):  # it is one of several that are saved as one
        return [name]
    return [key.removesuffix(".weight") for key, each in saved.items() if each is blank] or [name]


def _expert_names(model: Any, name: str, layer: Any) -> list[str]:
    """Gate before up; none if transformers does not save the experts one by one."""
    blank = torch.empty(1, layer.quant_method.layout.n, layer.quant_method.layout.k, device="meta")
    blank = blank.mT if _experts(model, name).is_transposed else blank
    keys = [key for key in revert_weight_conversion(model, {name: blank}) if "experts.0." in key]
    found = [key.removesuffix(".weight").replace("experts.0.", "experts.") for key in keys]
    return sorted(found, key=canonical)


def _experts(model: Any, stack: str) -> Any:
    return model.get_submodule(stack.rpartition(".")[0])
