"""The fused step on Paddle, against paddleformers' own logits and `generate`."""

import json

import numpy as np
import pytest

import qregistry as qr
from qregistry.base import performance
from qregistry.kernels.decoding import step
from stepping import stepped, words
from support import TINY_SIZES, error, write_checkpoint

formers = pytest.importorskip("paddleformers.transformers")
paddle = pytest.importorskip("paddle")

from paddleformers.nn.moe.moe_allgather_layer import MOEAllGatherLayerV2  # noqa: E402

from qregistry_paddle.paddleformers import decoding, loading  # noqa: E402
from qregistry_paddle.paddleformers.step import STEP  # noqa: E402

WINDOWS = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
MODELS = {
    "LlamaForCausalLM": {"attention_bias": True},
    "Ernie4_5ForCausalLM": {},
    "Qwen2ForCausalLM": {},
    "Qwen3ForCausalLM": WINDOWS | {"use_sliding_window": True},
    "Qwen3MoeForCausalLM": {
        "num_experts": 6,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 64,
        "mlp_only_layers": [0],
        "norm_topk_prob": True,
    },
    "Gemma3ForCausalLM": WINDOWS | {"query_pre_attn_scalar": 20},
    "Phi3ForCausalLM": {"sliding_window": 6, "partial_rotary_factor": 0.5},
    "Ernie4_5_MoeForCausalLM": {
        "moe_num_experts": 6,
        "moe_k": 3,
        "moe_intermediate_size": 64,
        "moe_layer_start_index": 1,
        "moe_num_shared_experts": 1,
        "moe_capacity": [6, 6, 6],
        "num_nextn_predict_layers": 0,
    },
}
CONFIGS = {"Gemma3ForCausalLM": "Gemma3TextConfig"}
ENDS = [9, 10, 11, 90, 91, 92]


@pytest.fixture(autouse=True)
def _dispatch_to_experts_on_a_cpu(monkeypatch):
    """Paddle has the operators that move tokens to ERNIE's experts only for a GPU."""

    def forward(block, x):
        rows = x.reshape([-1, x.shape[-1]])
        shares = block.gate.act(block.gate(rows)[0])
        chosen = (shares + block.moe_statics.e_score_correction_bias[0]).topk(block.k)[1]
        kept = shares * paddle.nn.functional.one_hot(chosen, len(block.experts)).sum(1)
        kept /= kept.sum(-1, keepdim=True)
        y = sum(kept[:, i : i + 1] * expert(rows) for i, expert in enumerate(block.experts))
        return (y + block.shared_experts(rows)).reshape(x.shape), None, None, None

    forward.__module__ = MOEAllGatherLayerV2.__module__
    monkeypatch.setattr(MOEAllGatherLayerV2, "forward", forward)


def lively(name="LlamaForCausalLM", **settings):
    paddle.seed(0)
    usual = {"fuse_rms_norm": False, "eos_token_id": 159, "pad_token_id": 159, "head_dim": 32}
    config_class = getattr(formers, CONFIGS.get(name, name.replace("ForCausalLM", "Config")))
    config = config_class(**TINY_SIZES | usual | MODELS[name] | settings, architectures=[name])
    model = loading.model_class(config)(config)
    for parameter in model.parameters():
        noise = paddle.randn(parameter.shape)
        parameter.set_value(0.1 * noise if parameter.ndim == 2 else parameter + 0.3 * noise)
    model.eval()
    return model


def own_logits(model, text):
    ids = paddle.to_tensor([text])
    with paddle.no_grad():
        output = model(ids, attention_mask=paddle.ones_like(ids), use_cache=True, return_dict=True)
    return output.logits.numpy()[0]


def ours(model, count=12):
    tokens = []
    decoding.generate(model, words(5), count, tokens.append)
    return tokens


def theirs(model, count=12, use_cache=False):
    """With no cache, since paddleformers misplaces the mask on one that has dropped tokens."""
    ids = paddle.to_tensor([words(5)])
    options = {"max_new_tokens": count, "decode_strategy": "greedy_search", "use_cache": use_cache}
    options |= {"generation_config": model.generation_config}
    return model.generate(ids, attention_mask=paddle.ones_like(ids), **options)[0][0].tolist()


@pytest.mark.parametrize(
    ("name", "spec"), [("LlamaForCausalLM", None), *((name, "wint8") for name in MODELS)]
)
def test_logits_and_tokens_are_those_of_paddleformers(fast, monkeypatch, name, spec):
    monkeypatch.setattr(step, "ROOM", 2)
    model, text = qr.quantize(lively(name), spec), words(ENDS[-1])
    expected = own_logits(model, text)[np.array(ENDS) - 1]
    assert error(stepped(model, STEP, text, ENDS), expected) < 1e-4
    assert ours(model) == theirs(model) and fast


def test_a_quantized_cache_and_table(fast):
    spec = {"quantization": "wint8", "rules": {"lm_head": "wint8"}, "kv_cache_quant_type": "int8"}
    model = qr.quantize(lively(tie_word_embeddings=True, pad_token_id=40), spec)
    text = [40, 7, 40]  # Paddle's embedding gives zeros for padding
    assert error(stepped(model, STEP, text, [1, 2, 3]), own_logits(model, text)) < 0.01
    assert ours(model) == theirs(model, use_cache=True) and fast


@pytest.mark.parametrize(
    "change",
    [
        lambda free: {"eos_token_id": [[159], [free[3]]]},
        lambda free: {"eos_token_id": free[1], "min_new_tokens": 6},
        lambda free: {"repetition_penalty": 0.3, "forced_eos_token_id": 2},
    ],
)
def test_the_generation_config_is_honoured(fast, change):
    model = lively()
    free = theirs(model)  # which gives the model a generation config
    model.generation_config.update(**change(free))
    assert ours(model) == theirs(model) != free and fast


def test_it_steps_aside_for_a_hook_and_says_why(fast):
    model = lively()
    before = ours(model)
    model.model.layers[1].mlp.register_forward_post_hook(lambda layer, x, y: -y)
    performance.warn_once.cache_clear()
    with pytest.warns(performance.PerformanceWarning, match="through paddleformers.*has hooks"):
        assert ours(model) == theirs(model) != before
    assert len(fast) == 1


@pytest.mark.parametrize("name", ["LlamaForCausalLM", "Phi3ForCausalLM"])
def test_a_checkpoint_with_q_k_and_v_apart_gives_its_models_tokens(fast, tmp_path, name):
    model = lively(name)
    tensors = {
        key: value.numpy().T if "_proj" in key else value.numpy()
        for key, value in model.state_dict().items()
    }
    for key in [key for key in tensors if "qkv_proj" in key]:  # Phi-3's are not by key head
        parts = zip("qkv", np.split(tensors.pop(key), [128, 192]), strict=True)
        tensors |= {key.replace("qkv", letter): part for letter, part in parts}
    config = json.loads(model.config.to_json_string()) | {"architectures": [name]}
    write_checkpoint(tmp_path, config, tensors)
    assert ours(qr.load(tmp_path, backend="paddle")) == theirs(model) and fast
