"""All that is particular to a model family, as data. A new family is one row of `FAMILIES`."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

_ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj")
_GATE_UP, _DOWN = "experts.gate_up_proj", "experts.down_proj"
USUAL_STACKS = {name: name for name in (_GATE_UP, "experts.gate_proj", "experts.up_proj", _DOWN)}
_FUSED_STACKS = {_GATE_UP: _GATE_UP, _DOWN: _DOWN}
_UNGATED = ("up_proj", "down_proj")
_PADDLE_FUSED = ("qkv_proj", "up_gate_proj")
_DBRX_STACKS = {
    "experts.mlp.w1": "experts.gate_proj",
    "experts.mlp.v1": "experts.up_proj",
    "experts.mlp.w2": _DOWN,
}


@dataclass(frozen=True)
class Block:
    """What a Llama-like decoder block holds besides the usual weights, in `self_attn`.

    Attributes:
        tensors: Those that it always has.
        biased: The projections that have a bias if config.json sets `attention_bias`.
    """

    tensors: tuple[str, ...] = ()
    biased: tuple[str, ...] = ()


@dataclass(frozen=True)
class Family:
    """Models that depart from the usual names and layouts in the same way.

    Attributes:
        model_types: Values of config.json's `model_type` that belong to it.
        architectures: Beginnings of the class names that belong to it.
        bare_names: The flag that a method's name, given with no option, stands for.
        block: Its decoder block, which lets a checkpoint be checked with no model library.
        transposed_layers: The layers whose float weight is [in, out] in a torch checkpoint.
        stacks: If its class loads float experts only stacked: how the names of those stacks end,
            and the usual ending for each.
        bare_stacks: Those with names of their own are bare parameters, not a module's `weight`.
        transposed_stacks: Its class loads them as [experts, in, out].
        interleaved_stacks: Those of them whose gate and up rows take turns, but only on disk.
        bare_layers: How the names end of linear layers that are stored as bare parameters
            [in, out], and the ending that its class has for each.
        fused_on_disk: Its torch checkpoints hold q, k and v, and gate and up, as one tensor each.
        paddle_root: What its Paddle checkpoints call `model`.
        paddle_fused: The fused layers of its Paddle checkpoints.
        paddle_layers: The layers that its torch checkpoints keep as Paddle has them, and that its
            class transposes as it loads.
        extra_tensors: What its layers hold beside their weight and bias, quantized or not.
        reasoner_layers: Patterns of the language tower inside a denoiser.

    The other attributes hold in any model that shows them, as a layer may come with no config:
        synonyms: Its own words for components of names, and the usual ones.
        stored_as: Ends of module names in the model, and what checkpoints have instead.
        class_synonyms: Parts of class names in its checkpoints, and what transformers has instead.
        image_experts: The modules that hold experts for image tokens.
        expert_groups: A block's modules of text and of image experts, whose checkpoints number all
            the experts in one row.
        expert_counts: Keys of config.json that hold, or list first, the number of text experts.
        batched_experts: Classes of experts [in, out] that take all the tokens once for each expert.
        sorted_experts: Classes whose `weight` is one of `stacks`, and that take their tokens sorted
            by expert.
        flat_stacks: Those of `stacks` that are a matrix with one expert below the other, and
            whether each expert is [in, out].
        interleaving_markers: Tensors that only go with stacks whose gate and up rows take turns.
        activations: Its names for an MLP's activation, whose output AWQ may scale.
        activation_readers: Its names for the layer that reads that output.
        plain_classes: Linear layers with a forward pass of their own that is the plain matmul.
        transposed_classes: The same, for those that hold their weight as [in, out].
    """

    model_types: tuple[str, ...] = ()
    architectures: tuple[str, ...] = ()
    bare_names: Mapping[str, Mapping[str, object]] = field(default_factory=dict)
    block: Block | None = None
    transposed_layers: tuple[str, ...] = ()
    stacks: Mapping[str, str] = field(default_factory=dict)
    bare_stacks: bool = False
    transposed_stacks: bool = False
    interleaved_stacks: tuple[str, ...] = ()
    bare_layers: Mapping[str, str] = field(default_factory=dict)
    fused_on_disk: bool = False
    paddle_root: str | None = None
    paddle_fused: tuple[str, ...] = ()
    paddle_layers: tuple[str, ...] = ()
    extra_tensors: tuple[str, ...] = ()
    reasoner_layers: tuple[str, ...] = ()

    synonyms: Mapping[str, str] = field(default_factory=dict)
    stored_as: Mapping[str, str] = field(default_factory=dict)
    class_synonyms: Mapping[str, str] = field(default_factory=dict)
    image_experts: tuple[str, ...] = ()
    expert_groups: tuple[str, ...] = ()
    expert_counts: tuple[str, ...] = ()
    batched_experts: tuple[str, ...] = ()
    sorted_experts: tuple[str, ...] = ()
    flat_stacks: Mapping[str, bool] = field(default_factory=dict)
    interleaving_markers: tuple[str, ...] = ()
    activations: tuple[str, ...] = ()
    activation_readers: tuple[str, ...] = ()
    plain_classes: tuple[str, ...] = ()
    transposed_classes: tuple[str, ...] = ()

    def stack_tensors(self) -> dict[str, str]:
        """`stacks`, by how the names of their float tensors end."""
        return {
            own if self.bare_stacks or own in USUAL_STACKS else f"{own}.weight": usual
            for own, usual in self.stacks.items()
        }


_ERNIE = Family(
    architectures=("Ernie4",),
    bare_names={
        "wint4": {
            "quantization": "mix_quant",
            "dense_quant_type": "wint8",
            "moe_quant_type": "wint4",
        }
    },
    paddle_root="ernie",
    paddle_fused=_PADDLE_FUSED,
    synonyms={"up_gate_proj": "gate_up_proj"},  # despite the name, the gate comes first
    stored_as={"gate.moe_statics": "moe_statics"},
    class_synonyms={"4_5_For": "4_5For"},
    expert_counts=("moe_num_experts",),
)

FAMILIES = (
    replace(
        _ERNIE,
        architectures=("Ernie4_5_VL",),
        paddle_layers=("gate",),
        extra_tensors=("weight_1",),  # the router of image tokens
        image_experts=("vision_moe", "image_fused_moe"),
        expert_groups=("text_moe", "vision_moe"),
    ),
    _ERNIE,
    Family(
        ("gpt_oss",),
        # Its format, and its training, cover only the experts.
        bare_names={"mxfp4": {"quantization": "mxfp4", "skip": ["self_attn"]}},
        stacks=_FUSED_STACKS,
        transposed_stacks=True,
        interleaving_markers=("experts.gate_up_proj_bias",),
    ),
    Family(
        ("gpt2", "openai-gpt", "imagegpt", "decision_transformer", "clvp"),
        transposed_layers=("c_attn", "q_attn", "c_proj", "c_fc"),
        activation_readers=("c_proj",),
        transposed_classes=("Conv1D",),
    ),
    Family(
        ("mixtral",),
        block=Block(),
        synonyms={"block_sparse_moe": "mlp", "w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"},
    ),
    Family(("llama",), block=Block(biased=_ATTENTION)),
    Family(
        ("llama4", "llama4_text"),
        stacks=_FUSED_STACKS,
        transposed_stacks=True,
        batched_experts=("Llama4TextExperts",),
    ),
    Family(
        ("granitemoe", "granitemoeshared", "granitemoehybrid"),
        stacks={"input_linear": _GATE_UP, "output_linear": _DOWN},
    ),
    Family(
        ("jetmoe",),
        stacks={
            "mlp.input_linear": f"mlp.{_GATE_UP}",
            "mlp.output_linear": f"mlp.{_DOWN}",
            "experts.input_linear": "experts.input_linear",  # these two are in its attention
            "experts.output_linear": "experts.output_linear",
        },
        sorted_experts=("JetMoeParallelExperts",),
    ),
    Family(
        ("dbrx",),
        stacks=_DBRX_STACKS,
        bare_stacks=True,
        flat_stacks={own: usual == _DOWN for own, usual in _DBRX_STACKS.items()},
    ),
    Family(
        ("aria_text",),
        stacks={"experts.fc1": _GATE_UP, "experts.fc2": _DOWN},
        transposed_stacks=True,
    ),
    Family(
        ("step3p7", "step3p5"),
        stacks={f"moe.{leaf}_proj": f"mlp.experts.{leaf}_proj" for leaf in ("gate", "up", "down")},
    ),
    Family(
        ("inkling_mm_model", "inkling2_text", "inkling2_loop_text"),
        stacks={"experts.w13_weight": _GATE_UP, "experts.w2_weight": _DOWN},
        bare_stacks=True,
        interleaved_stacks=("experts.w13_weight",),
    ),
    Family(
        ("ergo",),
        stacks={f"feed_forward.{leaf}": f"mlp.experts.{leaf}" for leaf in _UNGATED},
        bare_stacks=True,
        transposed_stacks=True,
        bare_layers={
            f"feed_forward.shared_{leaf}": f"mlp.shared_experts.{leaf}" for leaf in _UNGATED
        },
    ),
    Family(
        ("nemo_speechlm",),
        stacks={"experts.gate_and_up_projs": "experts.up_proj", "experts.down_projs": _DOWN},
        bare_stacks=True,
        transposed_stacks=True,
    ),
    Family(("openai_privacy_filter",), stacks=_FUSED_STACKS, transposed_stacks=True),
    # Qwen3-VL is published as [in, out], but its class turns a stack only if that is not square.
    Family(("qwen3_vl_moe", "qwen3_vl_moe_text"), stacks=_FUSED_STACKS),
    Family(("gemma4_text", "diffusion_gemma_text", "granitemoe_swa"), stacks=_FUSED_STACKS),
    Family(("mistral4", "muse_spark_text", "zaya"), stacks=_FUSED_STACKS),
    Family(("hy_v4", "hy_v4_vl_text", "inkling_text", "lara_mini"), stacks=_FUSED_STACKS),
    Family(("glm4v_moe", "minimax_m3_vl")),  # these load experts one by one, unlike their parts
    Family(("glm4v_moe_text", "minimax_m3_vl_text"), stacks=_FUSED_STACKS),
    Family(("mistral",), block=Block()),
    Family(
        ("qwen2",),
        block=Block(("q_proj.bias", "k_proj.bias", "v_proj.bias")),
        paddle_fused=_PADDLE_FUSED,
    ),
    Family(
        ("qwen3", "qwen3_moe"),
        block=Block(("q_norm.weight", "k_norm.weight"), _ATTENTION),
        paddle_fused=_PADDLE_FUSED,
    ),
    Family(("glm4_moe",), paddle_fused=_PADDLE_FUSED),
    Family(("phi3",), block=Block(), fused_on_disk=True),
    Family(("glm", "glm4"), fused_on_disk=True),
    Family(("falcon",), activation_readers=("dense_4h_to_h",), plain_classes=("FalconLinear",)),
    Family(("bloom",), activations=("gelu_impl",), activation_readers=("dense_4h_to_h",)),
    Family(
        ("ibert",),
        extra_tensors=(
            "weight_integer",
            "bias_integer",
            "fc_scaling_factor",
            "weight_scaling_factor",
        ),
    ),
    Family(("gptj",), activation_readers=("fc_out",)),
    Family(
        architectures=("Cosmos3OmniTransformer",),
        reasoner_layers=("mlp", "to_q", "to_k", "to_v", "to_out"),
    ),
)
USUAL = Family()

PADDLE_ROOTS = tuple({family.paddle_root: None for family in FAMILIES if family.paddle_root})
SYNONYMS = {own: usual for family in FAMILIES for own, usual in family.synonyms.items()}
STORED_AS = {own: stored for family in FAMILIES for own, stored in family.stored_as.items()}
CLASS_SYNONYMS = {own: usual for family in FAMILIES for own, usual in family.class_synonyms.items()}
IMAGE_EXPERTS = tuple(name for family in FAMILIES for name in family.image_experts)
EXPERT_GROUPS = tuple(name for family in FAMILIES for name in family.expert_groups)
BATCHED_EXPERTS = tuple(name for family in FAMILIES for name in family.batched_experts)
SORTED_EXPERTS = tuple(name for family in FAMILIES for name in family.sorted_experts)
FLAT_STACKS = {own: turned for family in FAMILIES for own, turned in family.flat_stacks.items()}
# How the names end of the stacks that a live model does not have under their usual names.
HELD_STACKS = {
    own: usual
    for family in FAMILIES
    for own, usual in family.stack_tensors().items()
    if family.flat_stacks or family.sorted_experts
}
EXPERT_COUNTS = tuple(key for family in FAMILIES for key in family.expert_counts)
INTERLEAVING_MARKERS = tuple(name for family in FAMILIES for name in family.interleaving_markers)
# Heads that may share the token table, and so have no tensor to be known by.
TIED_HEADS = ("lm_head", "decoder", "proj_out", "output_projection", "vocab_projector", "embed_out")
ACTIVATIONS = {"act", "act_fn", "activation_fn"}.union(*(each.activations for each in FAMILIES))
ACTIVATION_READERS = {"down_proj", "fc2"}.union(*(each.activation_readers for each in FAMILIES))
PLAIN_CLASSES = tuple(name for family in FAMILIES for name in family.plain_classes)
TRANSPOSED_CLASSES = tuple(name for family in FAMILIES for name in family.transposed_classes)


def family_of(config: Mapping[str, object]) -> Family:
    """The family of the model that a config.json describes, or of its language model."""
    text_config = config.get("text_config")
    parts = [config, text_config] if isinstance(text_config, Mapping) else [config]
    classes = config.get("architectures")
    classes = [str(name) for name in classes] if isinstance(classes, list) else []
    for family in FAMILIES:
        by_type = any(part.get("model_type") in family.model_types for part in parts)
        if by_type or any(name.startswith(family.architectures) for name in classes):
            return family
    return USUAL
