"""Tiny random models of today's architectures. A new one is a row of `ARCHITECTURES`."""

from dataclasses import dataclass, field

import pytest

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")

# Each applies to the configs, and the parts of configs, that have such a setting.
_SIZES = {
    128: "hidden_size d_model n_embd embed_dim word_embed_proj_dim embedding_size out_hidden_size "
    "projection_dim moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "moe_shared_expert_intermediate_size",
    384: "intermediate_size intermediate_size_mlp ffn_dim d_ff encoder_ffn_dim decoder_ffn_dim",
    2: "num_hidden_layers num_layers num_decoder_layers encoder_layers decoder_layers n_layer "
    "num_key_value_heads num_experts_per_tok moe_k",
    4: "num_attention_heads num_heads n_head encoder_attention_heads decoder_attention_heads "
    "num_experts num_local_experts n_routed_experts moe_num_experts",
    32: "head_dim d_kv v_head_dim qk_nope_head_dim qk_rope_head_dim rotary_dim image_size",
    64: "q_lora_rank kv_lora_rank",
    1: "n_group topk_group first_k_dense_replace bos_token_id eos_token_id depth "
    "decoder_start_token_id",
    0: "pad_token_id",
    8: "patch_size",
    160: "vocab_size",
    256: "max_position_embeddings",
}
SIZES = {key: size for size, keys in _SIZES.items() for key in keys.split()}

_IDS = torch.arange(3, 15)[None]
_RANDOM = torch.Generator().manual_seed(0)
TEXT = {"input_ids": _IDS}
TRANSLATION = TEXT | {"decoder_input_ids": _IDS}
IMAGE = {"pixel_values": torch.randn(1, 3, 32, 32, generator=_RANDOM)}
WAVE = {"input_values": torch.randn(1, 800, generator=_RANDOM)}
SPEECH = {"input_features": torch.randn(1, 80, 32, generator=_RANDOM), "decoder_input_ids": _IDS}


@dataclass(frozen=True)
class Architecture:
    """`settings` go on top of `SIZES`."""

    model_class: str
    settings: dict = field(default_factory=dict)
    inputs: dict = field(default_factory=lambda: TEXT)

    @property
    def is_installed(self):
        return hasattr(transformers, self.model_class)

    def build(self):
        if not self.is_installed:
            pytest.skip(f"this release of transformers has no {self.model_class}")
        cls = getattr(transformers, self.model_class)
        config = cls.config_class(**shrunk(cls.config_class(), self.settings))
        torch.manual_seed(0)
        return cls(config).eval()

    @torch.no_grad()
    def run(self, model):
        return model(**self.inputs)[0]


def shrunk(default, own):
    stated = default.to_dict()
    settings = {key: size for key, size in SIZES.items() if key in stated} | own
    for key in default.sub_configs:
        if part := getattr(default, key):
            settings[key] = shrunk(part, own.get(key, {})) | {"model_type": part.model_type}
    return settings


def _rope(*sections):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(sections)}
    return {"text_config": {"rope_parameters": rope}}


_LATENT = {"num_key_value_heads": 4}
_DELTA = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 32, "mamba_d_state": 16, "mamba_chunk_size": 8}
_WAVE = {"conv_dim": [32, 32], "conv_stride": [5, 4], "conv_kernel": [10, 4]}
_WAVE |= {"num_conv_pos_embeddings": 4}
_WHISPER = {"max_source_positions": 16, "begin_suppress_tokens": None}
_DBRX = {
    "n_layers": 2,
    "n_heads": 4,
    "attn_config": {"kv_n_heads": 2, "clip_qkv": 8.0, "rope_theta": 1e4},
}
_DBRX["ffn_config"] = {"ffn_hidden_size": 64, "moe_top_k": 2}
_INKLING = {"swa_num_attention_heads": 4, "swa_num_key_value_heads": 2, "swa_head_dim": 32}
_INKLING_MM = {
    "text_config": _INKLING | {"dense_mlp_idx": 1},
    "audio_config": {"n_mel_bins": 2, "mel_vocab_size": 8},
    "vision_config": {"n_layers": 2},
}
_ERNIE_VL = {"text_config": _rope(6, 6, 4)["text_config"] | {"moe_intermediate_size": [128, 64]}}

ARCHITECTURES = {
    # Dense
    "llama": Architecture("LlamaForCausalLM"),
    "qwen2": Architecture("Qwen2ForCausalLM"),
    "qwen3": Architecture("Qwen3ForCausalLM"),
    "gemma2": Architecture("Gemma2ForCausalLM"),
    "gemma3_text": Architecture("Gemma3ForCausalLM"),
    "phi3": Architecture("Phi3ForCausalLM"),
    "glm4": Architecture("Glm4ForCausalLM"),
    "olmo3": Architecture("Olmo3ForCausalLM"),
    "cohere2": Architecture("Cohere2ForCausalLM"),
    "gpt2": Architecture("GPT2LMHeadModel"),
    "gpt_neox": Architecture("GPTNeoXForCausalLM"),
    "falcon": Architecture("FalconForCausalLM"),
    "bloom": Architecture("BloomForCausalLM"),
    "opt": Architecture("OPTForCausalLM"),
    "dory": Architecture("DoryForCausalLM"),
    # Experts
    "mixtral": Architecture("MixtralForCausalLM"),
    "qwen2_moe": Architecture("Qwen2MoeForCausalLM"),
    "qwen3_moe": Architecture("Qwen3MoeForCausalLM"),
    "gpt_oss": Architecture("GptOssForCausalLM"),
    "granitemoe": Architecture("GraniteMoeForCausalLM"),
    "llama4_text": Architecture("Llama4ForCausalLM"),
    "ernie4_5_moe": Architecture("Ernie4_5_MoeForCausalLM"),
    "glm4_moe": Architecture("Glm4MoeForCausalLM"),
    "phimoe": Architecture("PhimoeForCausalLM"),
    "minimax_m2": Architecture("MiniMaxM2ForCausalLM"),
    "hunyuan_v1_moe": Architecture("HunYuanMoEV1ForCausalLM"),
    "inkling": Architecture("InklingForCausalLM"),
    "inkling2_text": Architecture("Inkling2ForCausalLM", _INKLING | {"unpadded_vocab_size": 160}),
    "ergo": Architecture("ErgoForCausalLM", {"first_dense_intermediate_size": 256}),
    "hy_v4": Architecture("HYV4ForCausalLM", _LATENT),
    "jetmoe": Architecture("JetMoeForCausalLM", {"kv_channels": 32}),
    "dbrx": Architecture("DbrxForCausalLM", _DBRX),
    # Hybrid and recurrent
    "qwen3_next": Architecture("Qwen3NextForCausalLM", _DELTA),
    "qwen3_5_text": Architecture("Qwen3_5ForCausalLM", _DELTA),
    "jamba": Architecture(
        "JambaForCausalLM",
        {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    ),
    "lfm2": Architecture("Lfm2ForCausalLM", {"full_attn_idxs": [1]}),
    "mamba": Architecture("MambaForCausalLM", {"intermediate_size": 256}),
    "rwkv": Architecture("RwkvForCausalLM", {"attention_hidden_size": 128, "rescale_every": 1}),
    "falcon_h1": Architecture("FalconH1ForCausalLM", _MAMBA | {"mamba_d_ssm": 256}),
    "granitemoehybrid": Architecture(
        "GraniteMoeHybridForCausalLM", _MAMBA | {"layer_types": ["mamba", "attention"]}
    ),
    "nemotron_h": Architecture(
        "NemotronHForCausalLM",
        {"layers_block_type": ["mamba", "attention", "moe"], "mamba_num_heads": 8}
        | {"mamba_head_dim": 32, "ssm_state_size": 16, "chunk_size": 8},
    ),
    # Latent attention
    "deepseek_v2": Architecture("DeepseekV2ForCausalLM", _LATENT),
    "deepseek_v3": Architecture("DeepseekV3ForCausalLM", _LATENT),
    "glm4_moe_lite": Architecture("Glm4MoeLiteForCausalLM", _LATENT),
    # Vision, alone and with language
    "vit": Architecture("ViTForImageClassification", {"num_labels": 64}, inputs=IMAGE),
    "dinov2": Architecture("Dinov2Model", inputs=IMAGE),
    "clip": Architecture("CLIPModel", inputs=TEXT | IMAGE),
    "siglip": Architecture("SiglipVisionModel", inputs=IMAGE),
    "llava": Architecture("LlavaForConditionalGeneration"),
    "gemma3": Architecture("Gemma3ForConditionalGeneration", {"mm_tokens_per_image": 4}),
    "mistral3": Architecture("Mistral3ForConditionalGeneration"),
    "qwen2_5_vl": Architecture("Qwen2_5_VLForConditionalGeneration", _rope(4, 6, 6)),
    "qwen3_vl": Architecture("Qwen3VLForConditionalGeneration", _rope(4, 6, 6)),
    "qwen3_vl_moe": Architecture("Qwen3VLMoeForConditionalGeneration", _rope(4, 6, 6)),
    "exaone4_5": Architecture("Exaone4_5_ForConditionalGeneration"),
    "glm4v": Architecture("Glm4vForConditionalGeneration", _rope(4, 6, 6)),
    "ernie4_5_vl_moe": Architecture("Ernie4_5_VLMoeForConditionalGeneration", _ERNIE_VL),
    "inkling_mm_model": Architecture("InklingForConditionalGeneration", _INKLING_MM),
    "kimi_k25": Architecture(
        "Kimi_K25ForConditionalGeneration", {"text_config": _LATENT, "projection_hidden_size": 128}
    ),
    # Audio
    "whisper": Architecture("WhisperForConditionalGeneration", _WHISPER, SPEECH),
    "wav2vec2": Architecture("Wav2Vec2ForCTC", _WAVE, WAVE),
    "wavlm": Architecture("WavLMModel", _WAVE, WAVE),
    "qwen2_audio": Architecture("Qwen2AudioForConditionalGeneration"),
    # Encoders, and encoders with decoders
    "bert": Architecture("BertForMaskedLM"),
    "modernbert": Architecture("ModernBertForMaskedLM", {"cls_token_id": 1, "sep_token_id": 2}),
    "nomic_bert": Architecture("NomicBertModel"),
    "gte": Architecture("GteForMaskedLM"),
    "ultrabert": Architecture("UltrabertForMaskedLM"),
    "ernie": Architecture("ErnieForMaskedLM"),
    "albert": Architecture("AlbertForMaskedLM"),
    "deberta_v2": Architecture("DebertaV2Model"),
    "t5": Architecture("T5ForConditionalGeneration", inputs=TRANSLATION),
    "bart": Architecture("BartForConditionalGeneration", inputs=TRANSLATION),
}
SAMPLE = ("qwen3_moe", "gemma3", "bert")
