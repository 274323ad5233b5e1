"""Per-layer rules and the classifier."""

import numpy as np
import pytest

import qregistry as qr
from qregistry.naming.names import classify

LAYER = "model.layers.0"


def elements(options, *names):
    config = qr.resolve({"quantization": "wint4", **options})
    return [(scheme := config.scheme_for(name)) and scheme.weight.element for name in names]


@pytest.mark.parametrize(
    ("pattern", "skipped", "kept"),
    [
        (f"{LAYER}.mlp.gate", f"{LAYER}.mlp.gate.fc", f"{LAYER}.mlp.gate_up_proj"),
        ("kv_proj", f"{LAYER}.attn.kv_proj", f"{LAYER}.attn.qkv_proj"),
        ("layers.1", "model.layers.1.mlp.up_proj", "model.layers.10.mlp.up_proj"),
        ("model.layers.1.*", "model.layers.1.mlp.up_proj", "model.layers.10.mlp.up_proj"),
        ("*.down_proj", f"{LAYER}.mlp.down_proj", f"{LAYER}.mlp.down_proj_2"),
        ("o_proj.weight", f"{LAYER}.attn.o_proj", f"{LAYER}.attn.q_proj"),
        (r"re:.*\.[0-3]\.mlp", f"{LAYER}.mlp.up_proj", "model.layers.4.mlp.up_proj"),
        ("re:mlp", "mlp.up_proj", f"{LAYER}.mlp.up_proj"),
    ],
)
def test_patterns_match_whole_components(pattern, skipped, kept):
    assert elements({"skip": [pattern]}, skipped, kept) == [None, "int4"]


def test_a_fused_layer_follows_its_parts():
    fused, parts = f"{LAYER}.attn.qkv_proj", [f"{LAYER}.attn.{c}_proj" for c in "qkv"]
    assert elements({"skip": parts}, fused, "model.layers.1.attn.qkv_proj") == [None, "int4"]
    assert elements({"rules": dict.fromkeys(parts, "wint8")}, fused) == ["int8"]
    with pytest.raises(qr.QuantizationError, match="fuses .*q_proj, .*k_proj, .*v_proj"):
        elements({"skip": parts[:2]}, fused)


def test_rules_follow_renames_both_ways():
    long, short = (f"model.{inner}layers.7.self_attn.o_proj" for inner in ("language_model.", ""))
    other = "model.visual.layers.7.self_attn.o_proj"
    assert elements({"rules": {long: "wint8"}}, short, other) == ["int8", "int4"]
    assert elements({"skip": short}, long, other) == [None, "int4"]
    mixtral = f"{LAYER}.block_sparse_moe.experts.3.w1"
    assert elements({"rules": {"mlp.experts.gate_up_proj": "wint8"}}, mixtral) == ["int8"]


def test_a_rule_that_matches_nothing_is_reported(framework):
    model = framework.tree({"mlp.up_proj": framework.linear(np.ones((8, 32)))})
    with pytest.warns(qr.QuantizationWarning, match="match no layer: dwon_proj$"):
        qr.quantize(
            model, {"quantization": "wint4", "rules": {"dwon_proj": "skip", "mlp": "wint8"}}
        )


def test_the_first_rule_wins_and_may_be_any_flag():
    rules = {
        "layers.0": "skip",
        "up_proj": {"quantization": "wint8"},
        "mlp": "mxfp4",
        "o_proj": "none",
    }
    names = ("0.mlp.up_proj", "1.mlp.up_proj", "1.mlp.down_proj", "1.attn.o_proj", "1.attn.q_proj")
    found = elements({"rules": rules}, *(f"model.layers.{name}" for name in names))
    assert found == [None, "int8", "e2m1", None, "int4"]


def test_heads_embeddings_and_routers_stay_float_unless_named():
    names = ("lm_head", "model.embed_tokens", f"{LAYER}.mlp.gate")
    for broad in ({}, {"*": "wint8"}, {"model": "wint8"}, {"re:.*": "wint8"}):
        assert elements({"rules": broad}, *names) == [None] * 3
    named = dict.fromkeys(("lm_head", "*embed*", "mlp.gate"), "wint8")
    assert elements({"rules": named}, *names) == ["int8"] * 3


@pytest.mark.parametrize(
    ("kind", "names"),
    {
        "linear": "h.0.attn.c_attn bert.encoder.layer.0.output.dense block.0.DenseReluDense.wi_0 "
        "layer.0.attention.q_lin layers.0.mlp.gate_proj layers.0.mlp.shared_experts.up_proj "
        "transformer_blocks.0.ff.net.2 single_transformer_blocks.0.proj_out model.embed_proj",
        "embedding": "shared wte model.embed_tokens bert.embeddings.word_embeddings "
        "block.0.layer.0.SelfAttention.relative_attention_bias",
        "head": "lm_head cls.predictions.decoder classifier score embed_out vocab_projector",
        "router": "layers.0.mlp.gate layers.0.mlp.router layers.0.mlp.shared_expert_gate",
        "expert": "layers.0.mlp.experts.7.gate_proj layers.0.block_sparse_moe.experts.0.w2",
        "unknown": "layers.0.mystery",
    }.items(),
)
def test_kinds(kind, names):
    assert {name: classify(name) for name in names.split()} == dict.fromkeys(names.split(), kind)


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("re:(", "bad regular expression"),
        ("re:((a{1000}){1000}){1000}", "limit of 1000"),
        (r"re:(\w|\w\w|\.)*(?<=x)(?=y)", "takes too long"),
        ("x" * 20_000, "10000 characters"),
        (" ", "characters"),
    ],
    ids=range(5),
)
def test_bad_and_runaway_patterns_are_refused(pattern, message):
    with pytest.raises(qr.QuantizationError, match=message):
        elements({"skip": [pattern]}, "a" * 80 + ".up_proj")


def test_many_stars_do_not_backtrack():
    assert elements({"skip": "*a" * 40 + "b"}, "a" * 200 + ".up_proj") == ["int4"]


def test_a_rule_without_a_value_is_not_guessed_at():
    with pytest.raises(qr.QuantizationError, match="rule 'down_proj': it has no value"):
        elements({"rules": {"down_proj": None}})


@pytest.mark.parametrize("outer", ["mix_quant", "wint2"])
def test_a_delegate_keeps_its_skip_rules_and_cache_type(outer):
    delegate = {
        "quantization": "wint4",
        "skip": ["o_proj", "nowhere"],
        "rules": {"down_proj": "wint8", "lm_head": "wint8"},
        "kv_cache_quant_type": "int8",
    }
    options = {"quantization": outer, "dense_quant_type": delegate, "skip": ["layers.1"]}
    names = [f"{LAYER}.attn.o_proj", f"{LAYER}.mlp.down_proj", f"{LAYER}.mlp.up_proj", "lm_head"]
    names.append("model.layers.1.mlp.down_proj")
    assert elements(options, *names) == [None, "int8", "int4", "int8", None]
    assert qr.resolve(options).kv_cache.type == "int8"
    assert qr.resolve(options).unused_rules(names) == ["nowhere"]


def test_a_delegates_rules_reach_only_its_own_layers():
    experts = {"quantization": "wint4", "skip": ["down_proj"]}
    options = {"quantization": "mix_quant", "dense_quant_type": "wint8", "moe_quant_type": experts}
    names = f"{LAYER}.mlp.down_proj", f"{LAYER}.mlp.experts.0.down_proj"
    assert elements(options, *names) == ["int8", None]


@pytest.mark.parametrize("delegate", ["wint4_sensitive_int8", {"quantization": "wint4"}])
def test_shared_options_reach_presets_and_mappings(delegate):
    flag = {"quantization": "mix_quant", "dense_quant_type": delegate, "group_size": 32}
    assert qr.resolve(flag).scheme_for(f"{LAYER}.mlp.up_proj").weight.group == (1, 32)


def test_a_rule_may_name_the_cache_type_but_not_a_second_one():
    rules = {"up_proj": {"quantization": "wint8", "kv_cache_quant_type": "int8"}}
    assert qr.resolve({"quantization": "wint4", "rules": rules}).kv_cache.type == "int8"
    with pytest.raises(qr.QuantizationError, match="one KV cache type"):
        qr.resolve({"quantization": "wint4", "rules": rules, "kv_cache_quant_type": "int4_zp"})
