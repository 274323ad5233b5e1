"""A weight that several layers share is quantized once. This finds such ties, live and in files."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping

import numpy as np

from qregistry.backend import Slot, backend_of
from qregistry.checkpoint import Checkpoint
from qregistry.config.base import QuantConfig
from qregistry.naming.families import TIED_HEADS
from qregistry.naming.names import Layer

from .weights import PlannedWeight

_CAUSAL = re.compile(r"CausalLM|LMHeadModel|ConditionalGeneration")


def find_ties(
    slots: Iterable[Slot], declared: Mapping[str, str] | None = None
) -> dict[str, tuple[Slot, ...]]:
    """For each layer that shares an embedding's weight, all that do. Embeddings come last.

    `declared` names the source of each weight that a model library will tie only after loading.
    """
    dense = {f"{slot.name}.weight": slot for slot in slots if not (slot.experts or slot.obstacle)}
    holders = defaultdict(list)
    for name, slot in dense.items():
        layer = dense.get((declared or {}).get(name, name), slot).open()
        backend = backend_of(layer)
        if (weight := backend.parameters(layer).get("weight")) is not None:
            holders[id(weight), backend.is_transposed(slot.open())].append(slot)
    ties: dict[str, tuple[Slot, ...]] = {}
    for members in holders.values():
        members.sort(key=lambda slot: slot.kind == "embedding")
        if len(members) > 1 and members[-1].kind == "embedding":
            ties |= dict.fromkeys((slot.name for slot in members), tuple(members))
    return ties


def find_twins(slots: Mapping[str, Slot], declared: Mapping[str, str]) -> dict[str, Slot]:
    """The linear layers and stacks that a model library ties to others, and those others."""
    twins = {}
    for pair in declared.items():
        twin, original = (slots.get(name.removesuffix(".weight")) for name in pair)
        if twin and original and "embedding" not in (twin.kind, original.kind):
            twins[twin.name] = original
    return twins


def find_tied_head(
    entries: Mapping[str, PlannedWeight], checkpoint: Checkpoint, config: QuantConfig | None
) -> tuple[PlannedWeight, Layer] | None:
    """A checkpoint's token table and the head that shares it, which most files leave out."""
    tied, size = checkpoint.setting("tie_word_embeddings"), checkpoint.setting("vocab_size")
    tables = [each for each in entries.values() if each.layer.kind == "embedding"]
    table = next((each for each in tables if each.shape[0] == size), None)
    if table is None or tied is False:
        return None
    heads = [each for each in entries.values() if each.layer.kind == "head"]
    if copy := next((each for each in heads if each.shape == table.shape), None):
        return (table, copy.layer) if tied and not (copy.format or table.format) else None
    parts = {part for name in entries for part in name.split(".")}
    names = [name for name in TIED_HEADS if name not in parts and config and config.names(name)]
    is_causal = _CAUSAL.search(str(checkpoint.config.get("architectures")))
    if is_causal and not heads and not checkpoint.setting("is_encoder_decoder"):
        names.append("lm_head")
    return (table, Layer(names[0], "head", table.shape)) if names else None


def hold_the_same(table: PlannedWeight, head: PlannedWeight) -> bool:
    """A head that was trained apart is often saved under a config that still says tied."""
    if table.module.tensors["weight"].source is None:  # only the headers were downloaded
        return True
    return np.array_equal(table.module.read_weight(), head.module.read_weight())
