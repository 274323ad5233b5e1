"""Greedy texts by our decoding and by transformers' own."""

import pytest

from support import tiny_model

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

from qregistry_torch.transformers import decoding  # noqa: E402

PROMPT = [5, 17, 99, 3, 42]
WINDOWS = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
ERNIE = {"moe_num_experts": 6, "moe_k": 3, "moe_intermediate_size": 64, "moe_layer_start_index": 1}
FAMILIES = {
    "llama": ("llama", {"num_key_value_heads": 4, "head_dim": 80}),
    "helium": ("helium", {"head_dim": 32}),
    "mistral": ("mistral", {"sliding_window": 150}),
    "ministral": ("ministral", WINDOWS | {"head_dim": 32}),
    "qwen2": ("qwen2", WINDOWS | {"use_sliding_window": True}),
    "qwen3": ("qwen3", {"head_dim": 24, "num_attention_heads": 6}),
    "gemma3": ("gemma3_text", WINDOWS | {"head_dim": 32, "query_pre_attn_scalar": 20}),
    "phi3": ("phi3", {"partial_rotary_factor": 0.5, "sliding_window": 70}),
    "qwen3_moe": ("qwen3_moe", EXPERTS | {"norm_topk_prob": True}),
    "qwen3_moe, unnormalized": ("qwen3_moe", EXPERTS | {"mlp_only_layers": [1]}),
    "ernie4_5_moe": ("ernie4_5_moe", ERNIE | {"num_hidden_layers": 3}),
}


def lively(kind="llama", **settings):
    """A model whose norms, biases and attention all matter, and that never ends its text."""
    model = tiny_model(kind, **{"initializer_range": 0.1, "eos_token_id": None} | settings)
    for parameter in model.parameters():
        if parameter.squeeze().dim() == 1:
            parameter.data += 0.3 * torch.randn_like(parameter)
    return model


def ours(model, count=12, prompt=PROMPT):
    tokens = []
    decoding.generate(model, prompt, count, tokens.append)
    return tokens


def theirs(model, count=12, prompt=PROMPT, **options):
    ids = torch.tensor([prompt], device=model.device)
    options |= {"attention_mask": torch.ones_like(ids), "max_new_tokens": count, "do_sample": False}
    return model.generate(ids, **options)[0, len(prompt) :].tolist()
