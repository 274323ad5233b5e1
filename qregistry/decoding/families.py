"""The architectures that the fused step computes, and how each differs from Llama.

A numerical check on a short text would miss a clamp, or a scale that starts far into the text. So
a model gets the step only if its code is that of a family named here.
"""

from collections.abc import Mapping
from typing import NamedTuple


class NormNames(NamedTuple):
    attention: str = "input_layernorm"
    after_attention: str | None = None
    mlp: str = "post_attention_layernorm"
    after_mlp: str | None = None


class Family(NamedTuple):
    """What cannot be seen from a model's modules, as head norms and fused projections can.

    Attributes:
        slides: It heeds its config's `sliding_window`.
        norm_offset: Added to the weight of each norm.
        expects: Keys of its config with which it computes something else, unless they are absent
            or have these values. None stands for any that is false.
        reuses: Another family whose modules it is built of.
        plain_qkv: In every library, its `qkv_proj` gives all queries, then keys, then values.
        rereads: A `longrope` text is read anew once it outgrows the original context.
        correction: Within its router or an MLP of experts, the bias by which they are chosen.
        routes_in_float32: Whatever the model's type.
    """

    slides: bool = False
    norms: NormNames = NormNames()
    norm_offset: float = 0.0
    expects: Mapping[str, object] = {}
    reuses: str | None = None
    plain_qkv: bool = False
    rereads: bool = False
    correction: str | None = None
    routes_in_float32: bool = False


_GEMMA3 = Family(
    slides=True,
    norms=NormNames(
        after_attention="post_attention_layernorm",
        mlp="pre_feedforward_layernorm",
        after_mlp="post_feedforward_layernorm",
    ),
    norm_offset=1.0,
    expects=dict.fromkeys(
        ("attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention")
    ),
)
_ERNIE_EXPERTS = Family(
    expects={
        "scoring_func": "softmax",
        "moe_norm_gate_logits": True,
        **dict.fromkeys(("moe_group_experts", "multimodel_experts", "moe_use_token_type_bias")),
        **dict.fromkeys(("moe_dropout_prob", "moe_all_to_all_dropout", "apply_rope_fusion")),
    },
    reuses="ernie4_5",
    correction="moe_statics.e_score_correction_bias",
    routes_in_float32=True,
)

# By the name of the library's package that holds the model's code.
FAMILIES = {
    "llama": Family(),
    "helium": Family(),
    "mistral": Family(slides=True),
    "ministral": Family(slides=True),
    "qwen2": Family(slides=True),
    "qwen3": Family(slides=True),
    "qwen3_moe": Family(slides=True),
    "gemma3": _GEMMA3,
    "gemma3_text": _GEMMA3,
    "phi3": Family(slides=True, plain_qkv=True, rereads=True),
    "ernie4_5": Family(expects={"apply_rope_fusion": None}),
    "ernie4_5_moe": _ERNIE_EXPERTS,
}

# By the name of their class, in either library.
ACTIVATIONS = {
    **dict.fromkeys(("SiLU", "Silu", "SiLUActivation"), "silu"),
    **dict.fromkeys(("GELUTanh", "PaddleGELUTanh", "NewGELUActivation"), "gelu_tanh"),
}
FIXED_ROTATIONS = ("default", "linear", "llama3", "yarn")  # others change with the text's length
