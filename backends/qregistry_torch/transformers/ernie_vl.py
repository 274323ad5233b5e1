"""ERNIE 4.5 VL's config.json as Baidu publishes it, which transformers' own class cannot read."""

from collections.abc import Mapping
from typing import Any

import transformers
from transformers import PreTrainedConfig

BAIDUS_TYPE = "ernie4_5_moe_vl"

_TEXT_KEYS = """vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads
    num_key_value_heads max_position_embeddings rms_norm_eps use_bias tie_word_embeddings moe_k
    moe_intermediate_size moe_num_shared_experts pad_token_id bos_token_id eos_token_id"""
_VISION_KEYS = "depth hidden_size hidden_act num_heads in_channels patch_size"
_TOP_KEYS = """architectures tie_word_embeddings image_start_token_id image_end_token_id
    video_start_token_id video_end_token_id"""


def read_config(
    settings: Mapping[str, Any], options: Mapping[str, Any]
) -> tuple[PreTrainedConfig, dict[str, Any]]:
    """The config, and the options that are not settings of it."""
    nested = _picked(settings, _TOP_KEYS) | {
        "text_config": _text(settings),
        "vision_config": _vision(settings),
        "image_token_id": settings["im_patch_id"],
        "dtype": settings.get("dtype") or settings.get("torch_dtype"),
    }
    cls = transformers.Ernie4_5_VLMoeConfig
    return cls.from_dict(nested, return_unused_kwargs=True, **options)


def _text(settings: Mapping[str, Any]) -> dict[str, Any]:
    blocks = settings["num_hidden_layers"]
    first = min(_for_both(settings.get("moe_layer_start_index", 0)))
    last = max(_for_both(settings.get("moe_layer_end_index", -1)))
    last = blocks if last == -1 else last
    interval = settings.get("moe_layer_interval", 1)
    sparse = [block for block in range(first, last + 1) if (block + 1) % interval == 0]
    # Of a head's pairs of channels, `freq_allocation` turn with time, and the rest with place.
    pairs = settings["hidden_size"] // settings["num_attention_heads"] // 2
    for_time = settings.get("freq_allocation", 20)
    for_place = (pairs - for_time) // 2
    return (
        {"moe_num_shared_experts": 0}
        | _picked(settings, _TEXT_KEYS)
        | {
            "moe_num_experts": _for_both(settings["moe_num_experts"])[0],
            "mlp_layer_types": [
                "sparse" if block in sparse else "dense" for block in range(blocks)
            ],
            "rope_parameters": {
                "rope_type": "default",
                "rope_theta": settings["rope_theta"],
                "mrope_section": [for_place, for_place, for_time],
            },
        }
    )


def _vision(settings: Mapping[str, Any]) -> dict[str, Any]:
    own = settings["vision_config"]
    return _picked(own, _VISION_KEYS) | {
        "intermediate_size": int(own["hidden_size"] * own.get("mlp_ratio", 4)),
        "spatial_merge_size": settings.get("spatial_conv_size", 2),
        "temporal_merge_size": settings.get("temporal_conv_size", 2),
    }


def _picked(settings: Mapping[str, Any], keys: str) -> dict[str, Any]:
    return {key: settings[key] for key in keys.split() if settings.get(key) is not None}


def _for_both(value: int | list[int]) -> list[int]:
    """A setting of the text experts and of the image experts."""
    return value if isinstance(value, list) else [value, value]
