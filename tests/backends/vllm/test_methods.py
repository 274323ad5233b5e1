"""Quantizing while loading gives the model that `qr.load` gives, on any number of ranks."""

import weakref

import numpy as np
import pytest
import torch

import qregistry as qr
from support import TINY_SIZES

from .cpu_operators import install_data_parallel
from .engine import (
    METHODS,
    Refused,
    assert_same,
    expected,
    in_vllm,
    logprobs,
    logprobs_of,
    model_of,
    options,
)

VLLM_HAS = {"mxfp4", "mxfp8"}
MIXED = {"rules": {"k_proj": "wint8", "v_proj": "skip", "up_proj": "nvfp4"}}


def check(folder, method, ranks=1, block=None, **settings):
    flag = {"quantization": method, **(block or {})}
    wanted = expected(folder, flag)
    if method in VLLM_HAS:
        settings |= {"quantization": "qregistry", **options(**flag)}
    else:
        settings |= {"quantization": method, **options(**block or {})}
    assert_same(in_vllm(folder, ranks=ranks, **settings), wanted)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("method", [*METHODS, "my_int3"])
def test_every_method_on_dense_layers_and_experts(float_model, method, ranks):
    """Its first block is dense, and it may have more ranks than KV heads."""
    blocks = 8 if method == "wint2" else 2
    folder = float_model(
        "qwen3_moe",
        num_hidden_layers=blocks,
        mlp_only_layers=list(range(blocks - 1)),
        moe_intermediate_size=256,
        num_key_value_heads=1,
    )
    check(folder, method, ranks)


@pytest.mark.parametrize("model", ["mixtral", "ernie4_5_moe", "gpt_oss"])
@pytest.mark.parametrize("by_expert", [False, True], ids=["tensor_parallel", "expert_parallel"])
def test_experts_of_each_family_on_two_ranks(float_model, model, by_expert):
    """They differ in names, stacking, shared experts, biases and activations."""
    check(float_model(model), "wint4", 2, enable_expert_parallel=by_expert)


@pytest.mark.parametrize("by_expert", [False, True], ids=["tensor_parallel", "expert_parallel"])
def test_data_parallel_ranks_share_the_experts(float_model, by_expert):
    parallel = {"tensor_parallel_size": 1, "data_parallel_size": 2}
    parallel |= {"enable_expert_parallel": by_expert, "prepare": install_data_parallel}
    check(float_model("qwen3_moe"), "wint4", 2, **parallel)


def test_experts_that_are_stored_under_other_names(float_model):
    check(float_model("granitemoe", num_local_experts=4), "wint4")


def test_experts_with_gelu(float_model):
    experts = {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 64}
    sizes = {"global_head_dim": 32, "hidden_size_per_layer_input": 0}
    check(float_model("gemma4_text", enable_moe_block=True, **experts, **sizes), "wint4")


@pytest.mark.parametrize("model", ["gpt2", "phi3"])
def test_weights_that_are_stored_transposed_or_fused(float_model, model):
    check(float_model(model), "wint4", 2)


def test_a_model_that_reorders_rows_as_it_loads(float_model, monkeypatch):
    monkeypatch.delitem(TINY_SIZES, "head_dim")  # Falcon computes it
    check(float_model("falcon", new_decoder_architecture=True, num_kv_heads=2), "wint4", 2)


def test_a_model_that_vllm_takes_from_transformers(float_model):
    check(float_model(), "wint4", 2, model_impl="transformers")


@pytest.mark.parametrize("ranks", [1, 2])
def test_parts_of_a_fused_layer_may_differ(float_model, ranks):
    check(float_model("qwen2"), "wint4", ranks, MIXED)


def test_gate_and_up_of_experts_may_differ(float_model):
    rules = {"rules": {"experts.*.up_proj": "wint8"}}
    folder = float_model("qwen3_moe")
    found = in_vllm(
        folder, ranks=2, enable_expert_parallel=True, quantization="wint4", **options(**rules)
    )
    # transformers has one stack for both, so the expected model is a float one of these values.
    reader = qr.WeightReader(folder, {"quantization": "wint4", **rules})
    assert_same(found, dequantized_logprobs(qr.load(folder), reader))


def dequantized_logprobs(model, reader):
    def values(name):
        return torch.from_numpy(reader.read(name).effective())

    for name, parameter in model.named_parameters():
        owner, _, leaf = name.rpartition(".")
        if reader.schemes().get(owner):
            parameter.data = values(owner)
        elif owner.endswith("experts"):
            parts = ["gate_proj", "up_proj"] if leaf == "gate_up_proj" else [leaf]
            for e, expert in enumerate(parameter.data):
                expert.copy_(torch.cat([values(f"{owner}.{e}.{part}") for part in parts]))
    return logprobs_of(model)


@pytest.mark.filterwarnings("ignore:vLLM has no quantized layer for 1 ")
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("layer", ["lm_head", "embed_tokens"])
def test_a_rule_may_name_the_head_or_the_table(float_model, layer, tied):
    check(float_model(tie_word_embeddings=tied), "wint8", 2, {"rules": {layer: "wint4"}})


def test_rules_use_the_checkpoints_names(float_model):
    """vLLM calls this model's `self_attn` `attn`."""
    check(float_model("gpt_oss"), "wint4", 1, {"skip": ["self_attn"]})


def test_inputs_are_rounded_on_request(float_model):
    folder = float_model(num_hidden_layers=1)
    found = in_vllm(folder, quantization="w4a8", **options("native"))
    errors = [np.abs(found - expected(folder, "w4a8", mode)) for mode in ("native", "a16")]
    assert np.median(errors[0]) < np.median(errors[1]) / 10  # a few inputs round the other way


def test_a_file_may_hold_the_options(float_model, tmp_path):
    path = tmp_path / "options.yaml"
    path.write_text("quantization: wint8\nskip: [down_proj]\n")
    folder = float_model()
    found = in_vllm(folder, quantization="qregistry", hf_overrides={"qregistry": str(path)})
    assert_same(found, expected(folder, path))


def test_float_weights_are_let_go_once_quantized(float_model):
    held = weakref.WeakSet()
    counts = []

    def watch():
        quantize = qr.WeightStream.quantize

        def counted(self, module, floats):
            held.add(floats)
            counts.append(len(held))
            return quantize(self, module, floats)

        qr.WeightStream.quantize = counted

    def work(llm):
        layers = model_of(llm).model.layers
        return max(counts), max(parameter.numel() for parameter in layers.parameters())

    at_once, largest = in_vllm(float_model(), work, prepare=watch, quantization="wint4")
    assert at_once <= 2  # the last one is let go as the next arrives
    assert largest == 128  # a norm


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (options(group_sise=32), "group_size"),
        (options("a8"), "auto, native, a16"),
        (options(quantization="wint8"), "says wint4, but"),
        (options(kv_cache_quant_type="int8"), "--kv-cache-dtype"),
        (options(skip=["experts.*.down_proj"]), "all of a layer's experts"),
        (options(rules={"embed_tokens": "wint8"}), "no quantized layer for 1 .*embed_tokens"),
        ({"enable_lora": True}, "no LoRA kernel for experts.*--lora-target-modules"),
        ({"load_format": "dummy"}, "dummies"),
    ],
)
def test_what_cannot_be_honoured_is_said(float_model, settings, message):
    with pytest.raises(Refused, match=f"(Quantization(Error|Warning):|Value error,) .*{message}"):
        in_vllm(float_model("qwen3_moe"), logprobs, quantization="wint4", **settings)
