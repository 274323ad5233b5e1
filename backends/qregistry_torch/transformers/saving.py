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
from qregistry.naming.names import canonical, expert_names, parts_of, usual_stack
from qregistry.numerics.scheme import Shape
from qregistry_torch_core.experts import is_transposed

from .naming import Naming, is_grouped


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
        layout = layer.quant_method.layout
        if not layout.experts:
            names[name] = _names(model, name, (layout.n, layout.k))
        elif (usual := usual_stack(name)) != name:
            names[name] = parts_of(usual) or [usual]
            stacked = True
        elif found := _expert_names(model, name, (layout.n, layout.k)):
            names[name] = found
        else:
            names[name] = _unstacked_names(model, name)
            stacked |= not is_grouped(name.rpartition(".")[0])
    uses = Counter(each for found in names.values() for each in found)
    names = {name: found if uses[found[0]] == 1 else [name] for name, found in names.items()}
    heads = [key.removesuffix(".weight") for key in tied if key.endswith(".weight")]
    naming = Naming(model, [*floats, *layers, *(f"{name}.weight" for name in layers)])
    # transformers saves text and image experts only together, and one group may be quantized.
    grouped = {key: kept.pop(key) for key in list(kept) if is_grouped(key.rpartition(".")[0])}
    stored = revert_weight_conversion(model, kept)
    for key, stack in grouped.items():
        parts = _unstacked_names(model, key)
        for part, rows in zip(parts, stack.chunk(len(parts), dim=1), strict=True):
            members = expert_names(part, len(stack))
            stored |= {f"{name}.weight": each for name, each in zip(members, rows, strict=True)}
    return OnDisk(stored, names, naming.is_loaded, heads, stacked, keeps_transposed=True)


def _names(model: PreTrainedModel, name: str, shape: Shape) -> list[str]:
    """Where transformers would also rearrange the values, the layer keeps the name it has here."""
    blank = torch.empty(shape, device="meta")
    try:
        saved = revert_weight_conversion(model, {f"{name}.weight": blank})
    except (KeyError, ValueError, RuntimeError):  # it is one of several that are saved as one
        return [name]
    return [key.removesuffix(".weight") for key, each in saved.items() if each is blank] or [name]


def _expert_names(model: PreTrainedModel, stack: str, shape: Shape) -> list[str]:
    """Gate before up; none if transformers does not save this stack's experts one by one."""
    blank = torch.empty(1, *shape, device="meta")
    blank = blank.mT if is_transposed(_experts(model, stack)) else blank
    try:
        saved = revert_weight_conversion(model, {stack: blank})
    except (AttributeError, ValueError):  # it looks for the float parameter, or for another stack
        return []
    keys = [key for key in saved if "experts.0." in key]
    found = [key.removesuffix(".weight").replace("experts.0.", "experts.") for key in keys]
    return sorted(found, key=canonical)


def _unstacked_names(model: PreTrainedModel, stack: str) -> list[str]:
    """The usual names of a stack's parts, in the block as checkpoints call it."""
    # transformers would take a projection's own name for a part of the stack.
    member = _names(model, f"{stack.rpartition('.')[0]}.member", (1, 1))[0]
    name = member.removesuffix("member") + stack.rpartition(".")[2]
    is_halved = getattr(_experts(model, stack), "is_concatenated", True)
    return (parts_of(name) if is_halved else None) or [name]


def _experts(model: PreTrainedModel, stack: str) -> nn.Module:
    return model.get_submodule(stack.rpartition(".")[0])
