"""What a layer's name says: its kind, its other spellings, and the parts it fuses."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from qregistry.numerics.scheme import Shape

from .families import (
    EXPERT_COUNTS,
    EXPERT_GROUPS,
    HELD_STACKS,
    IMAGE_EXPERTS,
    PADDLE_ROOTS,
    STORED_AS,
    SYNONYMS,
)

Kind = Literal["linear", "expert", "image_expert", "head", "embedding", "router", "unknown"]
EXPERT_KINDS = ("expert", "image_expert")
ORDINARY = ("linear", *EXPERT_KINDS)  # the kinds that a method quantizes unasked

FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
FUSED_INTO = {part: fused for fused, parts in FUSED.items() for part in parts}

WRAPPERS = ("model", "language_model", *PADDLE_ROOTS)

# Tried in order on the whole name.
_KINDS: dict[Kind, re.Pattern[str]] = {
    "head": re.compile(
        r"(^|\.)(\w*(lm|mlm|class|classification)_head|classifier|score|qa_outputs|cls|"
        r"vocab_projector|embed_out|unembed|output_layer|shared_head)(\.|$)"
        r"|^(\w+\.)?(head|output|proj_out|output_projection|head\.decoder)$"
    ),
    "router": re.compile(
        r"(^|\.)(gate|\w*router|shared_expert_gate|gate\.(wg|linear))$|\.router\."
    ),
    "embedding": re.compile(
        r"(^|\.)(embed(?!\w*(proj|er$))\w*|\w*_emb(ed|eds|edding|eddings)?|wte|wpe|shared|"
        r"relative_attention_bias|audio\.encoder)(\.\d+)?$"
    ),
    "image_expert": re.compile(rf"({'|'.join(IMAGE_EXPERTS)})\.experts(\.|$)"),
    "expert": re.compile(rf"(^|\.)experts(\.|$)|({'|'.join(map(re.escape, HELD_STACKS))})$"),
    "linear": re.compile(
        r"proj|dense|linear|fc|(^|\.)(query|key|value|qkv|[qkvo]|w[iqkvo123]|wi_\d|to_\w+)($|\.)"
        r"|(^|\.)((x|context)_embedder|reduction)$"
        r"|(attn|attention|mlp|ffn|ff|feed_forward)\w*(\.|$)",
        re.IGNORECASE,
    ),
}
_GROUPED_EXPERT = re.compile(rf"({'|'.join(EXPERT_GROUPS)})\.experts\.(\d+)")
_NOT_TEXT = re.compile(r"(^|\.)(vision_(?!moe)|visual|audio_|mm_proj|multi_modal_proj|vit\.)")


@dataclass(frozen=True)
class Layer:
    """What a method may know about a layer.

    Attributes:
        shape: (outputs, inputs), if known.
        stored: Whether a checkpoint holds it quantized; None when there are no headers to tell.
    """

    name: str
    kind: Kind = "linear"
    shape: Shape | None = None
    stored: bool | None = False

    @property
    def is_expert(self) -> bool:
        return self.kind in EXPERT_KINDS

    @property
    def leaf(self) -> str:
        """The last component, in its usual spelling."""
        return canonical(self.name).rpartition(".")[2]

    @property
    def block(self) -> int | None:
        """The number of the transformer block that it lies in."""
        return next((int(part) for part in self.name.split(".") if part.isdecimal()), None)


def classify(name: str, default: Kind = "unknown") -> Kind:
    return next((kind for kind, pattern in _KINDS.items() if pattern.search(name)), default)


def in_language_model(name: str) -> bool:
    return not _NOT_TEXT.search(name)


def canonical(name: str) -> str:
    """The spelling that a layer's names in checkpoints and in models have in common."""
    parts = name.split(".")
    while len(parts) > 1 and parts[0] in WRAPPERS:
        del parts[0]
    return ".".join([SYNONYMS.get(part, part) for part in parts])


def spellings(name: str) -> list[str]:
    """The names by which a rule may call a layer."""
    usual = f"model.{canonical(name)}"
    found = [name, usual]
    stack, count = re.subn(r"(?<=\.experts)\.\d+\.(\w+)$", r".\1", usual)
    if count:
        found += [stack, fused_name(stack)]
    return list(dict.fromkeys(found))


def parts_of(name: str) -> list[str]:
    """The layers that a fused layer stands for, in order; none for any other."""
    parent, dot, leaf = name.rpartition(".")
    return [parent + dot + part for part in FUSED.get(SYNONYMS.get(leaf, leaf), ())]


def fused_name(name: str) -> str:
    """The name that q, k and v have in common, as do gate and up; any other layer's own."""
    parent, dot, leaf = name.rpartition(".")
    return parent + dot + FUSED_INTO.get(SYNONYMS.get(leaf, leaf), leaf)


def usual_stack(stack: str) -> str:
    """A live model's stack as `<experts>.<projection>`, which is what most call it anyway."""
    own = next(filter(stack.endswith, HELD_STACKS), None)
    return stack.removesuffix(own) + HELD_STACKS[own] if own else stack


def expert_names(stack: str, count: int) -> list[str]:
    """What checkpoints call the experts of a stack."""
    parent, _, leaf = usual_stack(stack).rpartition(".")
    return [f"{parent}.{expert}.{leaf}" for expert in range(count)]


def text_expert_count(setting: Callable[[str], object]) -> int:
    """By a config's settings; 0 if they do not say. Experts past that number are for images."""
    count = next(filter(None, map(setting, EXPERT_COUNTS)), 0)
    count = count[0] if isinstance(count, list) else count
    return count if isinstance(count, int) else 0


def ungrouped(name: str, count: int) -> str:
    """Checkpoints number a block's groups of `count` text and image experts in one row."""

    def in_row(match: re.Match[str]) -> str:
        return f"experts.{EXPERT_GROUPS.index(match[1]) * count + int(match[2])}"

    return _GROUPED_EXPERT.sub(in_row, name)


def as_stored(name: str) -> str:
    """What torch checkpoints call a model's module or tensor."""
    root, dot, rest = name.partition(".")
    if dot and root in PADDLE_ROOTS:
        name = f"model.{rest}"
    for own, stored in STORED_AS.items():
        name = name.replace(own, stored)
    return name


def without_numbers(name: str) -> str:
    """The name with its numbers replaced by `*`."""
    return ".".join(["*" if part.isdecimal() else part for part in name.split(".")])
