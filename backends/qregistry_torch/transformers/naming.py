"""A transformers model's names for its layers: in checkpoints, and in its parallel plan."""

import copy
import re
from collections.abc import Iterable, Iterator
from functools import reduce

import numpy as np
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from qregistry.base.errors import QuantizationError
from qregistry.loading import Plan
from qregistry.loading.mapping import interleaving
from qregistry.loading.matching import Matcher
from qregistry.naming.families import EXPERT_GROUPS
from qregistry.naming.names import Layer, fused_name, parts_of, ungrouped, without_numbers
from qregistry.parallel import usual_style
from qregistry_torch_core.experts import is_transposed

_JOINS = {"Chunk", "Concatenate", "MergeModulelist"}  # what `Sources` does by itself
_EXPERT = re.compile(r"^.*\.experts\.\d+")


def is_grouped(name: str) -> bool:
    """Whether a module holds the text or the image experts of a block that has both."""
    return name.endswith(tuple(f".{group}.experts" for group in EXPERT_GROUPS))


def row_order(model: nn.Module, name: str) -> np.ndarray | None:
    """Some classes of experts interleave gate and up, which producers may store apart."""
    match = re.fullmatch(r"(.*\bexperts)\.\d+\.gate_up_proj", name)
    if not match:
        return None
    # A model that is nothing but experts has none under that name.
    experts = reduce(lambda module, part: getattr(module, part, module), match[1].split("."), model)
    if getattr(experts, "is_concatenated", True):
        return None
    return interleaving(2 * experts.intermediate_size)


class Naming:
    """`tensors` are the model's as they are named in float; by default, its present ones."""

    def __init__(self, model: PreTrainedModel, tensors: Iterable[str] | None = None) -> None:
        transforms = get_model_conversion_mapping(model)
        self.model = model
        self.state = dict.fromkeys(tensors or model.state_dict(), True)
        self.renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        self.converters = [each for each in transforms if isinstance(each, WeightConverter)]
        self._by_source = {key: each for each in self.converters for key in each.source_patterns}
        self.opaque = [
            each
            for each in self.converters
            if not {type(operation).__name__ for operation in each.operations} <= _JOINS
        ]
        self.grouped = {
            ungrouped(f"{name}.{expert}", module.num_experts): f"{name}.{expert}"
            for name, module in model.named_modules()
            if is_grouped(name)
            for expert in range(module.num_experts)
        }

    def rename(self, plan: Plan, name: str) -> str:
        """A checkpoint module's name in the model, unless transformers rearranges its values."""
        renamed, _ = self._key(f"{name}.weight", [])
        if renamed not in self.state and f"{name}.weight" in self.state:
            return name
        is_expert = name in plan.entries and plan.entries[name].layer.is_expert
        if self._key(f"{name}.weight", self.opaque)[1] and not is_expert:
            return f"{name}.rearranged"
        key, source = self._key(f"{name}.weight", self.converters)
        if source and not is_expert and len(self._by_source[source].target_patterns) > 1:
            fused = fused_name(key.removesuffix(".weight"))
            parts = [f"{part}.weight" for part in parts_of(fused)]
            return fused if self._targets(key, source) == parts else f"{name}.rearranged"
        renamed = renamed.removesuffix(".weight")
        return _EXPERT.sub(lambda match: self.grouped.get(match[0], match[0]), renamed)

    def is_loaded(self, name: str) -> bool:
        """Whether the model has a place for the tensor that is stored under a name."""
        return self._key(name, self.converters)[0] in self.state

    def filled_by(self, names: Iterable[str]) -> set[str]:
        """The model's tensors that transformers would load from stored ones of these names."""
        keys = (self._key(name, self.converters) for name in names)
        return {target for key, source in keys for target in self._targets(key, source)}

    def convert(self, name: str, tensor: Tensor) -> dict[str, Tensor]:
        """The model's tensors that transformers makes of one stored tensor."""
        key, source = self._key(name, self.converters)
        if source is None:
            return {key: tensor}
        converter = copy.deepcopy(self._by_source[source])
        if len(converter.source_patterns) > 1 or "*" in source:
            raise QuantizationError(
                f"it is stored quantized, but {type(self.model).__name__} joins it with others in "
                "a way of its own; convert the checkpoint with --format float"
            )
        converter.add_tensor(key, name, source, tensor)
        made = converter.convert(key, model=self.model, config=self.model.config)
        return {key: each[0] if isinstance(each, list) else each for key, each in made.items()}

    def misread_stacks(self, matcher: Matcher) -> Iterator[str]:
        """The float stacks of weights or biases that transformers would skip or misread."""
        packed = {placement.slot.name for placement in matcher.placements}
        has_packed_group = any(is_grouped(name.rpartition(".")[0]) for name in packed)
        for name, slot in matcher.slots.items():
            parts = matcher.planned(slot.layers()[0].name) if slot.experts else []
            if not parts or slot.obstacle:
                continue
            owner = name.rpartition(".")[0]
            module = parts[0].module
            bias = module.tensors.get("bias")
            if bias and f"{name}_bias" in self.state and not self.is_loaded(bias.name):
                yield f"{name}_bias"
            if name in packed or parts[0].format:
                continue
            if module.stacked:  # transformers tells the order by the shape
                is_turned = module.transposed_stack != is_transposed(matcher.modules.get(owner))
                if is_turned and slot.shape[0] == slot.shape[1]:
                    yield name
            elif is_grouped(owner):  # it loads text and image experts only together
                if has_packed_group:
                    yield name
            elif not self.is_loaded(module.tensors["weight"].name):
                yield name

    def style(self, layer: Layer) -> str | None:
        """How tensor parallelism divides a layer. Experts are divided by their inner width."""
        if not layer.is_expert:
            return self.model.tp_plan.get(without_numbers(layer.name))
        experts = self.model.get_submodule(layer.name.rsplit(".", 2)[0])
        if getattr(experts, "has_post_expert_norm", False):  # it needs each expert's whole output
            return None
        interleaved = layer.leaf == "gate_up_proj" and not getattr(experts, "is_concatenated", True)
        return "colwise" if interleaved else usual_style(layer)

    def _targets(self, key: str, source: str | None) -> list[str]:
        """`key`, and the others that a conversion splits its source into, in order."""
        targets = self._by_source[source].target_patterns if source else [key]
        return [key.replace(targets[0], target) for target in targets]

    def _key(self, name: str, converters: list[WeightConverter]) -> tuple[str, str | None]:
        prefix = self.model.base_model_prefix
        return rename_source_key(name, self.renamings, converters, prefix, self.state)
