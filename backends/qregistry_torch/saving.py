"""The names that a transformers model's tensors have in a checkpoint."""

from collections import Counter
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from qregistry.names import canonical, parts_of


def on_disk(
    model: Any, floats: dict[str, Tensor], layers: dict[str, Any]
) -> tuple[dict[str, Tensor], dict[str, list[str]], list[str]]:
    """The float tensors as transformers saves them, the names of each quantized layer, and the
    layers that are left out because they are tied.

    A stack's names have no expert number; one that fuses gate and up has two.
    """
    ties = model.all_tied_weights_keys if getattr(model.config, "tie_word_embeddings", 1) else {}
    tied = [
        key for key, source in ties.items() if key in floats and floats[key] is floats.get(source)
    ]
    unsaved = {*tied, *(model._keys_to_ignore_on_save or ())}
    kept = {key: tensor.detach() for key, tensor in floats.items() if key not in unsaved}
    names = {
        name: (_stack_names if layer.quant_method.layout.experts else _names)(model, name, layer)
        for name, layer in layers.items()
    }
    uses = Counter(each for found in names.values() for each in found)
    names = {name: found if uses[found[0]] == 1 else [name] for name, found in names.items()}
    heads = [key.removesuffix(".weight") for key in tied if key.endswith(".weight")]
    return revert_weight_conversion(model, kept), names, heads


def _names(model: Any, name: str, layer: Any) -> list[str]:
    """Where transformers would also rearrange the values, the layer keeps the name it has here."""
    layout = layer.quant_method.layout
    blank = torch.empty(layout.n, layout.k, device="meta")
    try:
        saved = revert_weight_conversion(model, {f"{name}.weight": blank})
    except (KeyError, ValueError, RuntimeError):  # it is one of several that are saved as one
        return [name]
    return [key.removesuffix(".weight") for key, each in saved.items() if each is blank] or [name]


def _stack_names(model: Any, name: str, layer: Any) -> list[str]:
    layout, experts = layer.quant_method.layout, model.get_submodule(name.rpartition(".")[0])
    blank = torch.empty(1, layout.n, layout.k, device="meta")
    saved = revert_weight_conversion(model, {name: blank.mT if experts.is_transposed else blank})
    found = [key.removesuffix(".weight").replace("experts.0.", "experts.") for key in saved]
    if len(found) == 1 and getattr(experts, "is_concatenated", True):
        return parts_of(found[0]) or found
    return sorted(found, key=canonical)  # gate before up
