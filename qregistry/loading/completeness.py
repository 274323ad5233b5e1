"""Whether a checkpoint has every tensor of its model, for commands that never build the model."""

import re
from collections import defaultdict
from collections.abc import Iterator

from qregistry.backend import get_backend
from qregistry.base.errors import QuantizationError, abbreviate, warn
from qregistry.checkpoint import Checkpoint
from qregistry.naming.families import family_of
from qregistry.naming.names import canonical, parts_of, without_numbers

from .library import signer_of, usual_library
from .plan import Plan

_ATTENTION = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "self_attn.o_proj")
_BLOCK = (*_ATTENTION, "input_layernorm", "post_attention_layernorm")
_MLP = ("gate_proj", "up_proj", "down_proj")
_EXPERT_COUNTS = ("num_local_experts", "num_experts")
_EXPERT = re.compile(r"(.*\bexperts)\.(\d+)\.(.+)")


def check_complete(plan: Plan) -> None:
    """Refuse a checkpoint that `load` would find a tensor missing from."""
    checkpoint = plan.checkpoint
    stored = _stored_names(plan)
    missing: list[str] | None = None
    if expected := list(_decoder_tensors(checkpoint, stored)):
        missing = [name for name in expected if canonical(name) not in stored]
    else:
        missing = _missing_from_model(plan)
    if lacking := missing or _missing_from_experts(stored):
        raise QuantizationError(f"{checkpoint.folder} has no tensor for {abbreviate(lacking)}")
    if missing is None and (gaps := _missing_from_blocks(stored)):
        warn(
            f"{checkpoint.folder} has no {abbreviate(gaps)}, although its other blocks have "
            "theirs. Its model class is not installed, so whether they are needed cannot be "
            "checked."
        )


def _missing_from_model(plan: Plan) -> list[str] | None:
    """None if no installed library can build the checkpoint's model."""
    config = plan.checkpoint.config
    if plan.paddle_layout or config.get("auto_map"):  # a checkpoint's own code never runs
        return None
    try:
        backend = get_backend("torch")
        library = signer_of(plan.checkpoint) or usual_library(backend)
    except QuantizationError:
        return None
    return library.missing_tensors(plan)


def _stored_names(plan: Plan) -> set[str]:
    """In canonical spelling, as if every layer were float and none were fused."""
    names = set()
    for name, module in plan.modules.items():
        suffixes = set(module.tensors)
        if name in plan.entries and plan.entries[name].format:
            suffixes = {"weight"} | (suffixes & {"bias"})
        for part in parts_of(name) or [name]:
            names |= {canonical(f"{part}.{suffix}") for suffix in suffixes}
    return names


def _decoder_tensors(checkpoint: Checkpoint, stored: set[str]) -> Iterator[str]:
    """The tensors of a causal language model whose family's block is known; else none.

    The commonest families so need no model library, whose import takes longer than a small job.
    """
    config = checkpoint.config
    family = family_of(config)
    known = family.block if config.get("model_type") in family.model_types else None
    blocks = config.get("num_hidden_layers")
    is_causal = "ForCausalLM" in str(config.get("architectures"))
    if known is None or not is_causal or not isinstance(blocks, int) or config.get("auto_map"):
        return
    yield "model.norm.weight"
    tied = config.get("tie_word_embeddings")
    if not tied or "lm_head.weight" not in stored:
        yield "model.embed_tokens.weight"
    if not tied and "norm.weight" not in checkpoint.tensors:  # else an embedder, with no head
        yield "lm_head.weight"
    extras = [f"self_attn.{name}" for name in known.tensors]
    if config.get("attention_bias"):
        extras += [f"self_attn.{name}.bias" for name in known.biased]
    experts = next((config[key] for key in _EXPERT_COUNTS if isinstance(config.get(key), int)), 0)
    sparse = {match[1] for match in map(_EXPERT.fullmatch, stored) if match}
    for block in range(min(blocks, len(stored))):
        mlp = [f"mlp.{leaf}" for leaf in _MLP]
        if f"layers.{block}.mlp.experts" in sparse:
            numbers = range(min(experts, len(stored)))
            mlp = ["mlp.gate", *(f"mlp.experts.{e}.{leaf}" for e in numbers for leaf in _MLP)]
        weights = [f"{name}.weight" for name in (*_BLOCK, *mlp)]
        yield from (f"model.layers.{block}.{name}" for name in (*weights, *extras))


def _missing_from_experts(stored: set[str]) -> list[str]:
    """In any family, the experts of one layer have the same weights."""
    numbers: dict[str, set[int]] = defaultdict(set)
    leaves: dict[str, set[str]] = defaultdict(set)
    for match in map(_EXPERT.fullmatch, stored):
        if match and match[3].endswith(".weight"):
            numbers[match[1]].add(int(match[2]))
            leaves[match[1]].add(match[3])
    expected = (
        f"{stack}.{number}.{leaf}"
        for stack, found in numbers.items()
        for number in range(min(max(found) + 1, len(stored)))
        for leaf in leaves[stack]
    )
    return sorted(name for name in expected if name not in stored)


def _missing_from_blocks(stored: set[str]) -> list[str]:
    """What one block alone lacks. Some families are built so, and so this proves nothing."""
    blocks: dict[str, set[str]] = defaultdict(set)
    for name in stored:
        if match := re.fullmatch(r"(.*?\.\d+)\.(.+)", name):
            blocks[match[1]].add(match[2])
    gaps = []
    for block, own in blocks.items():
        others = [
            blocks[name]
            for name in blocks
            if name != block and without_numbers(name) == without_numbers(block)
        ]
        if others and own < (usual := set.intersection(*others)):
            gaps += [f"{block}.{name}" for name in usual - own]
    return sorted(gaps)
