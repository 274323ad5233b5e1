"""A transformers model's names for its layers: in checkpoints, and in its parallel plan."""

import copy
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import reduce

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from qregistry.loading import Plan
from qregistry.loading.mapping import Source, interleaving
from qregistry.loading.matching import Matcher
from qregistry.naming.families import EXPERT_GROUPS, HELD_STACKS
from qregistry.naming.names import (
    EXPERT_KINDS,
    Layer,
    as_stored,
    classify,
    ungrouped,
    without_numbers,
)
from qregistry.parallel import usual_style
from qregistry.writing.contents import natural_order
from qregistry_torch_core.experts import is_transposed

_EXPERT = re.compile(r"^.*\.experts\.\d+")


def is_grouped(name: str) -> bool:
    """Whether a module holds the text or the image experts of a block that has both."""
    return name.endswith(tuple(f".{group}.experts" for group in EXPERT_GROUPS))


def torch_name(plan: Plan, name: str) -> str:
    """What a checkpoint for torch would call a stored module."""
    return as_stored(name) if plan.paddle_layout else name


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
        self._has_own_stacks = any(name.endswith(tuple(HELD_STACKS)) for name in self.state)
        self.grouped = {
            ungrouped(f"{name}.{expert}", module.num_experts): f"{name}.{expert}"
            for name, module in model.named_modules()
            if is_grouped(name)
            for expert in range(module.num_experts)
        }

    def rename(self, plan: Plan, name: str) -> str:
        """A checkpoint module's name in the model, unless transformers rearranges its values."""
        name = torch_name(plan, name)
        renamed, _ = self._key(f"{name}.weight", [])
        if renamed not in self.state and f"{name}.weight" in self.state:
            return name
        if self.is_converted(f"{name}.weight") and classify(name) not in EXPERT_KINDS:
            return f"{name}.rearranged"
        renamed = renamed.removesuffix(".weight")
        return _EXPERT.sub(lambda match: self.grouped.get(match[0], match[0]), renamed)

    def rearranged(self, plan: Plan) -> dict[str, Source]:
        """The model's layers that transformers makes by splitting, joining or reordering rows."""
        matrices = {
            f"{torch_name(plan, name)}.weight": planned
            for name, planned in plan.entries.items()
            if not planned.layer.is_expert and (planned.scheme or planned.layer.kind != "embedding")
        }
        found = {}
        for members in self.conversions(filter(self.is_converted, matrices)).values():
            heights = {member: matrices[member].shape[0] for member in members}
            names = tuple(matrices[member].name for member in members)
            for target, rows in self._rows(heights).items():
                found[target.removesuffix(".weight")] = Source(names, rows, sum(heights.values()))
        return found

    def is_loaded(self, name: str) -> bool:
        """Whether the model has a place for the tensor that is stored under a name."""
        return self._key(name, self.converters)[0] in self.state

    def is_converted(self, name: str) -> bool:
        """Whether transformers does more to a stored tensor than rename it."""
        return bool(self.converters) and self._key(name, self.converters)[1] is not None

    def filled_by(self, names: Iterable[str]) -> set[str]:
        """The model's tensors that transformers would load from stored ones of these names."""
        keys = (self._key(name, self.converters) for name in sorted(names))
        return {target for key, source in keys for target in self._targets(key, source)}

    def conversions(self, names: Iterable[str]) -> dict[tuple[str, ...], list[str]]:
        """These stored tensors, by the model's tensors that transformers makes of them together."""
        found = defaultdict(list)
        for name in sorted(names, key=natural_order):
            key, source = self._key(name, self.converters)
            if key in self.state:
                found[tuple(self._targets(key, source))].append(name)
        return found

    def convert(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The model's tensors, from the stored ones of one conversion."""
        first = next(iter(tensors))
        key, source = self._key(first, self.converters)
        if source is None:
            return {key: tensors[first]}
        converter = copy.deepcopy(self._by_source[source])
        for name, tensor in tensors.items():
            converter.add_tensor(key, name, self._key(name, self.converters)[1], tensor)
        made = converter.convert(key, model=self.model, config=self.model.config)
        return {key: each[0] if isinstance(each, list) else each for key, each in made.items()}

    def _rows(self, heights: Mapping[str, int]) -> dict[str, np.ndarray]:
        """Which rows a conversion gives each target, as it shows on matrices of row numbers.

        None, if it does anything else to them, such as transposing.
        """
        numbers = torch.arange(sum(heights.values()), dtype=torch.float64, device="cpu")
        marked = torch.stack([numbers, numbers + 0.5], dim=1).split(list(heights.values()))
        try:
            made = self.convert(dict(zip(heights, marked, strict=True)))
            wanted = [(len(self.model.get_parameter(target)), 2) for target in made]
        except (AttributeError, KeyError, RuntimeError, ValueError):  # it needs the true width
            return {}
        for each, shape in zip(made.values(), wanted, strict=True):
            if each.shape != shape or not each[:, 1].equal(each[:, 0] + 0.5):
                return {}
        return {target: each[:, 0].long().numpy() for target, each in made.items()}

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
        if self._has_own_stacks:  # their classes have the whole width built in
            return None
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
