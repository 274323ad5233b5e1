import shutil

import numpy as np
import pytest

from support import MOE_MODELS, TINY_SIZES, read_tensors, write_checkpoint

WORDS = [f"w{number}" for number in range(160)]
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    **TINY_SIZES,
    "tie_word_embeddings": False,
}
BLOCK = {
    **dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (128,)),
    **dict.fromkeys(("self_attn.q_proj", "self_attn.o_proj"), (128, 128)),
    **dict.fromkeys(("self_attn.k_proj", "self_attn.v_proj"), (64, 128)),
    **dict.fromkeys(("mlp.gate_proj", "mlp.up_proj"), (256, 128)),
    "mlp.down_proj": (128, 256),
}


@pytest.fixture(scope="session")
def language_model(tmp_path_factory):
    """A folder with a tiny float Llama, a tokenizer in which w17 is token 17, and two texts."""
    transformers, tokenizers = map(pytest.importorskip, ("transformers", "tokenizers"))
    folder = tmp_path_factory.mktemp("language_model")
    rng, tensors = np.random.default_rng(0), {}
    shapes = {"model.embed_tokens": (160, 128), "model.norm": (128,), "lm_head": (160, 128)}
    shapes |= {f"model.layers.{n}.{name}": shape for n in (0, 1) for name, shape in BLOCK.items()}
    for name, shape in shapes.items():
        tensors[f"{name}.weight"] = rng.normal(len(shape) == 1, 0.05, shape).astype(np.float32)
    write_checkpoint(folder, CONFIG, tensors)
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, unk_token="w0")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    for seed, name in enumerate(("test.txt", "other.txt")):
        (folder / name).write_text(" ".join(np.random.default_rng(seed).choice(WORDS[3:], 600)))
    return folder


@pytest.fixture
def correlated(rng):
    """Makes inputs [tokens, width] with a few strong directions and a few loud channels."""

    def make(tokens, width):
        fixed = np.random.default_rng(width)
        loud = np.where(fixed.random(width) < 0.05, 20, 1)
        shared = rng.normal(size=(tokens, 12)) @ fixed.normal(size=(12, width))
        return ((shared / 2 + rng.normal(size=(tokens, width))) * loud).astype(np.float32)

    return make


@pytest.fixture(params=["torch", "paddle"])
def library(request):
    """The name of a backend whose model library is installed."""
    pytest.importorskip({"torch": "transformers", "paddle": "paddleformers"}[request.param])
    return pytest.importorskip(request.param).__name__


def _edited(source, folder, edit):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    config, tensors = dict(CONFIG), read_tensors(source / "model.safetensors")
    edit(config, tensors)
    return write_checkpoint(folder, config, tensors)


@pytest.fixture(scope="session")
def uneven_model(language_model, tmp_path_factory):
    """`language_model` with a few loud channels after each norm, as trained models have."""

    def edit(config, tensors):
        for name in (name for name in tensors if "norm" in name):
            tensors[name] *= np.where(np.arange(128) % 16, 0.3, 3).astype(np.float32)

    return _edited(language_model, tmp_path_factory.mktemp("uneven_model"), edit)


@pytest.fixture(scope="session")
def tied_model(uneven_model, tmp_path_factory):
    def edit(config, tensors):
        config["tie_word_embeddings"] = True
        del tensors["lm_head.weight"]
        tensors["model.norm.weight"][::16] *= 4

    return _edited(uneven_model, tmp_path_factory.mktemp("tied_model"), edit)


@pytest.fixture(scope="session")
def expert_model(language_model, tmp_path_factory):
    """Qwen3 with four experts in each block."""
    pytest.importorskip("torch")

    def edit(config, tensors):
        rng = np.random.default_rng(0)
        config |= {"architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe"}
        config |= MOE_MODELS["qwen3_moe"] | {"moe_intermediate_size": 256}
        for name in [name for name in tensors if ".mlp." in name]:
            shape = tensors.pop(name).shape
            for expert in range(4):
                own = name.replace(".mlp.", f".mlp.experts.{expert}.")
                tensors[own] = rng.normal(0, 0.05, shape).astype(np.float32)
        for block in ("model.layers.0", "model.layers.1"):
            tensors[f"{block}.mlp.gate.weight"] = rng.normal(0, 0.1, (4, 128)).astype(np.float32)
            for leaf in ("q_norm", "k_norm"):
                tensors[f"{block}.self_attn.{leaf}.weight"] = np.ones(32, np.float32)

    return _edited(language_model, tmp_path_factory.mktemp("expert_model"), edit)
