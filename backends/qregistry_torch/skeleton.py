"""Comparing a checkpoint with its model on the meta device, to learn which tensors it lacks."""

import re
from collections.abc import Mapping

from torch import nn

from qregistry.loading import Plan
from qregistry.loading.mapping import Sources
from qregistry.naming.families import HELD_STACKS
from qregistry.naming.names import fused_name

# Published checkpoints leave out what only pretraining uses.
OPTIONAL = re.compile(r"pooler|(^|\.)(masked_spec_embed|mask_token)$")


def stored_names(plan: Plan) -> set[str]:
    """The names of a checkpoint's tensors, and those that its quantized layers have in float."""
    stored = {
        f"{name}.{suffix}" for name, module in plan.modules.items() for suffix in module.tensors
    }
    stored |= plan.checkpoint.tensors.keys() | {f"{name}.weight" for name in plan.entries}
    # A stack may lie under other names, such as `down_proj_blocks`, or one expert at a time.
    experts = [planned for planned in plan.entries.values() if planned.layer.is_expert]
    for planned in experts:
        stack = re.sub(r"(?<=\bexperts)\.\d+", "", planned.name)
        suffixes = ("", "_bias") if "bias" in planned.module.tensors else ("",)
        stored |= {name + suffix for name in (stack, fused_name(stack)) for suffix in suffixes}
    for own, usual in HELD_STACKS.items():
        stored |= {name.removesuffix(usual) + own for name in stored if name.endswith(usual)}
    return stored


def unfilled(model: nn.Module, plan: Plan, stored: set[str]) -> list[str]:
    """The tensors that a model needs, and that none of the `stored` ones fills."""
    state = model.state_dict(keep_vars=True)
    filled = {id(tensor) for name, tensor in state.items() if name in stored}  # ties need one name
    optional = [OPTIONAL, *(getattr(model, "_keys_to_ignore_on_load_missing", None) or ())]
    heights = {name.removesuffix(".weight"): len(t) for name, t in state.items() if t.ndim == 2}
    sources = Sources(plan.modules, heights=heights)

    def is_spelled_otherwise(name: str) -> bool:
        owner, _, suffix = name.rpartition(".")
        source = sources.find(owner)
        return source is not None and all(f"{part}.{suffix}" in stored for part in source.names)

    filled |= {id(tensor) for name, tensor in state.items() if is_spelled_otherwise(name)}
    missing = [name for name, tensor in state.items() if id(tensor) not in filled]
    return [name for name in missing if not any(re.search(each, name) for each in optional)]


def float_settings(settings: Mapping) -> dict:
    return {
        key: float_settings(value) if isinstance(value, dict) else value
        for key, value in settings.items()
        if key != "quantization_config"
    }
