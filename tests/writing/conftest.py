import json

import ml_dtypes
import numpy as np
import pytest

from support import write_checkpoint

SETTINGS = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "bfloat16",
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 160,
    "tie_word_embeddings": False,
}


@pytest.fixture
def llama(tmp_path):
    """Writes a float Llama with no framework; keywords change its config."""

    def make(name="float", seed=0, **changes):
        settings, rng = SETTINGS | changes, np.random.default_rng(seed)
        hidden, inner = settings["hidden_size"], settings["intermediate_size"]
        block = {
            "input_layernorm": (hidden,),
            "post_attention_layernorm": (hidden,),
            **{f"self_attn.{x}_proj": (hidden, hidden) for x in "qo"},
            **{f"self_attn.{x}_proj": (hidden // 2, hidden) for x in "kv"},
            **{f"mlp.{x}_proj": (inner, hidden) for x in ("gate", "up")},
            "mlp.down_proj": (hidden, inner),
        }
        shapes = {"model.embed_tokens": (160, hidden), "model.norm": (hidden,)}
        shapes |= {} if settings["tie_word_embeddings"] else {"lm_head": (160, hidden)}
        for i in range(settings["num_hidden_layers"]):
            shapes |= {f"model.layers.{i}.{leaf}": shape for leaf, shape in block.items()}
        tensors = {}
        for layer, shape in shapes.items():
            size = 0.2 if "k_proj" in layer or "gate" in layer else 0.03  # so that scales differ
            values = (len(shape) == 1) + rng.normal(0, size, shape)
            tensors[f"{layer}.weight"] = values.astype(ml_dtypes.bfloat16)
        folder = write_checkpoint(tmp_path / name, settings, tensors)
        (folder / "generation_config.json").write_text(json.dumps({"max_length": 77}))
        (folder / "tokenizer.json").write_text("{}")
        return folder

    return make


@pytest.fixture
def run(cli):
    """Runs a command that must succeed, and returns its stderr."""

    def succeed(*arguments):
        code, _, err = cli(*(json.dumps(a) if isinstance(a, dict) else a for a in arguments))
        assert code == 0, err
        return err

    return succeed
