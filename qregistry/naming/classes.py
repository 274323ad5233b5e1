"""What transformers' model classes do with their layers, by model type, without importing them.

A model has the traits of all its parts' types. The tests compare these with the installed classes.
"""

from collections.abc import Collection, Mapping

from .names import Layer


def _types(text: str) -> frozenset[str]:
    return frozenset(text.split())


# By the last component of a stored layer's name: the types in which it has its own forward pass.
OWN_FORWARD = {
    "embed_tokens": _types("idefics inkling_text muse_glimmer_text muse_spark_text"),
    "embed": _types("inkling_mm_model inkling2_text inkling2_loop_text"),
    "embed_positions": _types("""
        bart bigbird_pegasus biogpt blenderbot blenderbot-small fsmt led marian mbart mvp opt
        pegasus plbart pp_formulanet roformer trocr whisper
    """),
    "position_embeddings": _types("prophetnet"),
    "visual_embeddings_table": _types("ovis2"),
    "vte": _types("ovis2_5"),
    "layer": _types("granitemoe granitemoehybrid granitemoeshared"),
    "gate": _types("hy_v3"),
    "wo_a": _types("deepseek_v4"),
    "lm_head": _types("dory idefics"),
    "output": _types("ergo"),
}

# Their blocks and tables are made of classes of their own, and not of the framework's layers.
OWN_LAYERS = _types("ibert")

# How the names end of the routers that are linear layers. The others hold a bare weight.
LINEAR_ROUTERS = ("shared_expert_gate", "gate.wg", "router.gate", "router.layer", "router.proj")

# Their causal class ties the token table to a head that is not called `lm_head`.
OTHER_HEADS = _types("""
    bert bert-generation big_bird biogpt blip blt camembert data2vec-text electra ernie git
    gpt_neox_japanese kosmos-2 megatron-bert modernbert-decoder roberta roberta-prelayernorm
    roc_bert roformer rwkv t5gemma2 trocr whisper xlm xlm-roberta xlm-roberta-xl xlnet xmod
""")

# The stored layers that transformers splits, joins or reorders as it loads.
REARRANGED = {
    "weights_in": _types("dinov2 dinov2_with_registers"),
    "in_proj": _types("gradium_phonon_tts lara_mini"),
    "qkv_proj": _types("gte unlimited_ocr"),
    "up_gate_proj": _types("gte"),
    "gqkv_proj": _types("hrm_text"),
    "gate_up_proj": _types("hrm_text"),
    "w13_dn": _types("inkling_mm_model"),
    "lm_head": _types("inkling2_text inkling2_loop_text"),
    "Wqkv": _types("jina_embeddings_v3 nomic_bert"),
    "wqkv": _types("kimi_k25"),
    "gate_proj": _types("minimax_m3_vl"),
    "up_proj": _types("minimax_m3_vl"),
    "wq": _types("mistral_large4"),
    "wk": _types("mistral_large4"),
    "att_proj": _types("molmo2_text molmo3_text"),
    "ff_proj": _types("molmo2_text molmo3_text"),
    "w_qkv": _types("nemo_speechlm"),
    "vte": _types("ovis2_5"),
    "query_key_value": _types("param2moe sarvam_moe"),
    "qkv": _types("qianfan_ocr radio tipsv2_vision_model"),
    "w12": _types("sapiens2 tipsv2_vision_model"),
}

# transformers' quantizers fail on a rule that splits a `weight`, even if no layer falls under it.
SPLITTING_RULES = _types("""
    dinov2 dinov2_with_registers gradium_phonon_tts hrm_text inkling_mm_model molmo2_text
    molmo3_text nemo_speechlm qianfan_ocr sapiens2 tipsv2_vision_model unlimited_ocr
""")

# Some linear layers get other names as they are loaded, by more than the modules around a tower.
RENAMED = _types("""
    audio-spectrogram-transformer axk2 bailing_hybrid beit cohere_asr cohere_asr_v2 cosmos3_edge
    cosmos3_omni d_fine deepseek_v4 deit dinov2 dinov2_with_registers dory dots3_note ergo
    ernie4_5_vl_moe glm5_next_text gradium_phonon_tts gte hrm_text hunyuan_vl hy_v3 hy_v4
    hy_v4_vl_text hyperclovax_vision_v2 ijepa inkling2_loop_text inkling2_text inkling_mm_model
    jina_embeddings_v3 kimi_k25 kimi_linear laguna lara_mini lfm3_vl_vision liquid_codec
    llava_onevision1_5_vision lw_detr
    maskformer mimi minicpm5_moe minimax_m3_vl mistral_large4_text molmo2_text molmo3_text
    nemotron_h nomic_bert ovis2_5 paddleocr_vl pi0 pi05 pixio pp_doclayout_v3 pp_doclayout_v4
    qianfan_ocr radio rf_detr rt_detr rt_detr_v2 sam3_tracker sam3_tracker_video sapiens2 segformer
    step3p7 swin timesfm2_5 tipsv2_text_model tipsv2_vision_model unlimited_ocr vit vit_mae vit_msn
    vivit
""")

# After loading, their initializer asks linear layers for `weight`, which a packed one lacks.
OWN_INITIALIZERS = _types("""
    align altclip apertus1p5 blt bridgetower chinese_clip_vision_model clap clipseg clvp cvt
    d_fine data2vec-audio deimv2 dinov2 dinov2_with_registers dinov3_vit falcon falcon_mamba
    fastspeech2_conformer gpt_bigcode grounding-dino groupvit hiera ijepa kosmos-2
    longt5 lw_detr mamba mamba2 mask2former mgp-str mlcd_vision_model mm-grounding-dino modernbert
    modernbert-decoder mt5 nanochat neomme oneformer owlv2 owlvit phi4_multimodal pix2struct
    pp_doclayout_v3 pp_doclayout_v4 pvt pvt_v2 radio recurrent_gemma rf_detr rt_detr rt_detr_v2 rwkv
    sam3_lite_text_text_model sapiens2 seggpt siglip2_vision_model siglip_vision_model swiftformer
    swin2sr switch_transformers t5 timesformer tipsv2_vision_model udop umt5 unispeech unispeech-sat
    videoprism_vision_model vitdet vjepa2 wav2vec2 wav2vec2-bert wav2vec2-conformer wavlm xclip
    xcodec xlstm
""")


def model_types(config: Mapping[str, object]) -> set[str]:
    """Of the model that a config.json describes, and of its parts."""
    parts = (model_types(part) for part in config.values() if isinstance(part, Mapping))
    own = config.get("model_type")
    return ({own} if isinstance(own, str) else set()).union(*parts)


def is_among(layer: Layer, table: Mapping[str, frozenset[str]], types: Collection[str]) -> bool:
    """Whether a table of layers has this one, for a model of these types."""
    return not table.get(layer.name.rpartition(".")[2], frozenset()).isdisjoint(types)


def holds_only_floats(layer: Layer, types: Collection[str], has_experts: bool) -> bool:
    """Whether the module of a stored matrix cannot be turned into a quantized layer."""
    if is_among(layer, OWN_FORWARD, types):
        return True
    if not OWN_LAYERS.isdisjoint(types):
        return layer.block is not None or layer.kind == "embedding"
    is_router = layer.kind == "router" and has_experts and bool(types)
    return is_router and not layer.name.endswith(LINEAR_ROUTERS)
