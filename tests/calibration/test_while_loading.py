"""`load(..., calibration=...)`, and calibration on random tokens, with either model library."""

import json

import numpy as np
import pytest

import qregistry as qr
from qregistry.backend import backend_of
from qregistry.calibration.harness import Harness
from qregistry.loading.state import quantized_layers
from support import MOE_MODELS, Framework, error, tiny_model, to_numpy

SMALL = {"tokens": 256, "length": 16}
UNUSUAL = {
    "dbrx": {
        "d_model": 128,
        "attn_config": {"kv_n_heads": 2, "clip_qkv": 8.0, "rope_theta": 1e4},
        "ffn_config": {"ffn_hidden_size": 64, "moe_top_k": 2},
    },
    "jetmoe": {"kv_channels": 32},
    "gemma3_text": {"tie_word_embeddings": True},
}
IDS = np.random.default_rng(1).integers(3, 160, (4, 32))


def differing(model, other):
    ours, theirs = (backend_of(each).state(each) for each in (model, other))
    assert ours.keys() == theirs.keys()
    return [n for n in ours if to_numpy(ours[n]).tobytes() != to_numpy(theirs[n]).tobytes()]


def logits(model):
    with backend_of(model).evaluating(model):
        return Harness(model).logits(IDS)[0]


@pytest.mark.parametrize("spec", ["wint4", "nvfp4"])
@pytest.mark.parametrize("data", ["quick", "text"])
def test_it_gives_what_the_float_model_would(spec, data, library, uneven_model):
    options = {"data": uneven_model / "test.txt" if data == "text" else data, **SMALL}
    whole = qr.quantize(qr.load(uneven_model, backend=library), spec, options)
    streamed = qr.load(uneven_model, spec, library, calibration=options)
    assert differing(streamed, whole) == []


@pytest.mark.parametrize("kind", ["gpt2", "phi3", "qwen3_moe", "gpt_oss"])
def test_transposed_fused_and_stacked_weights_are_read_as_the_model_holds_them(kind, tmp_path):
    tiny_model(kind, **MOE_MODELS.get(kind, {})).save_pretrained(tmp_path)
    whole = qr.quantize(qr.load(tmp_path), "wint4", "quick")
    assert differing(qr.load(tmp_path, "wint4", calibration="quick"), whole) == []


@pytest.mark.parametrize("kind", ["dbrx", "jetmoe", "gemma3_text"])
def test_unusual_stacks_and_tables_are_made_float_too(kind, tmp_path):
    tiny_model(kind, **UNUSUAL[kind]).save_pretrained(tmp_path)
    spec = {"quantization": "wint8", "rules": {"lm_head": "wint8"}}
    options = {"data": "quick", "rounding": "gptq"}
    model, plain = (qr.load(tmp_path, spec, calibration=each) for each in (options, None))
    assert dict(quantized_layers(model)).keys() == dict(quantized_layers(plain)).keys()
    assert differing(model, plain) and error(logits(model), logits(qr.load(tmp_path))) < 0.03


def test_experts_are_calibrated_while_loading(expert_model):
    whole = qr.quantize(qr.load(expert_model), "wint4", IDS)
    assert differing(qr.load(expert_model, "wint4", calibration=IDS), whole) == []


def test_paddles_list_of_experts_becomes_float_and_is_calibrated_again(rng, correlated):
    paddle, weights = Framework("paddle"), rng.normal(size=(3, 32, 64)).astype(np.float32)

    def calibrated(model):
        x = paddle.tensor(inputs)
        return qr.quantize(model, "wint4", lambda m: [each.up_proj(x) for each in m.mlp.experts])

    def build():
        members = [paddle.tree({"up_proj": paddle.linear(weight)}) for weight in weights]
        return paddle.tree({"mlp.experts": paddle.nn.LayerList(members)})

    inputs, model = correlated(256, 64), qr.quantize(build(), "wint8")
    backend_of(model).revert(model, "mlp.experts.up_proj", list(weights))
    assert differing(model, build()) == []
    assert differing(calibrated(model), calibrated(build())) == []


def test_only_one_block_is_ever_in_float(library, uneven_model, monkeypatch):
    backend, floats, models = qr.backend.get_backend(library), set(), []
    evaluating, revert = backend.evaluating, backend.revert

    def watch(*arguments):
        revert(*arguments)
        slots = backend.slots(models[0])
        floats.add(frozenset(s.layers()[0].block for s in slots if s.kind == "linear"))

    monkeypatch.setattr(backend, "evaluating", lambda m: models.append(m) or evaluating(m))
    monkeypatch.setattr(backend, "revert", watch)
    qr.load(uneven_model, "wint4", library, calibration=SMALL)
    assert floats == {frozenset([0]), frozenset([1])}


@pytest.mark.parametrize("data", ["quick", "self"])
def test_no_data_is_needed_to_lower_the_error(data, library, uneven_model):
    expected = logits(qr.load(uneven_model, backend=library))
    plain, tuned = (
        qr.load(uneven_model, "wint4", library, activations="a16", calibration=each)
        for each in (None, {"data": data, **SMALL})
    )
    assert error(logits(tuned), expected) < 0.85 * error(logits(plain), expected)


def test_random_tokens_set_no_static_scale(language_model):
    spec = {"quantization": "tensor_wise_fp8", "kv_cache_quant_type": "int8"}
    quick, own = (qr.load(language_model, spec, calibration=each) for each in ("quick", SMALL))
    for model, is_static in ((quick, False), (own, True)):
        found = {layer.quant_method.scheme.input.static for _, layer in quantized_layers(model)}
        assert found == {is_static} and bool(model.qregistry.cache_scales) == is_static


def test_a_tied_table_is_calibrated_for_the_head_and_stays_shared(library, tied_model, tmp_path):
    spec = {"rules": {"lm_head": "wint4"}}
    original = qr.load(tied_model, backend=library)
    expected, norm = logits(original), to_numpy(original.model.norm.weight)
    hidden = to_numpy(original.model(Harness(original).tensor(IDS))[0])
    plain = qr.load(tied_model, spec, library, activations="a16")
    options = {"data": tied_model / "test.txt"}
    for model in (
        qr.load(tied_model, spec, library, activations="a16", calibration=options),
        qr.quantize(original, spec, options, "a16"),
    ):
        assert model.lm_head.codes is model.model.embed_tokens.codes
        assert error(model.model.norm.weight, norm) == 0  # a fold would change the table's rows
        assert error(logits(model), expected) < 1.05 * error(logits(plain), expected)
        found, rounded = (hidden @ to_numpy(each.lm_head.dequantize()).T for each in (model, plain))
        assert error(found, expected) < 0.9 * error(rounded, expected)
        qr.save(model, tmp_path / "out", "qregistry", overwrite=True)
        again = qr.load(tmp_path / "out", backend=library, activations="a16")
        assert error(logits(again), logits(model)) < 1e-5


def test_an_embedding_that_a_rule_names_is_quantized_too(language_model):
    spec = {"quantization": "wint4", "rules": {"embed_tokens": "wint8"}}
    model = qr.quantize(qr.load(language_model), spec, "quick")
    assert "model.embed_tokens" in dict(quantized_layers(model))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "needs a method"),
        ({"quantization": "wint4", "tensor_parallel_size": 2}, "whole model"),
        ({"quantization": "wint4", "dynamic_load_weight": True}, "whole model"),
    ],
)
def test_what_cannot_be_calibrated_is_refused(options, message, language_model):
    with pytest.raises(qr.QuantizationError, match=message):
        qr.load(language_model, calibration="quick", **options)


def test_the_commands_take_it(uneven_model, cli, tmp_path):
    options = ("-q", "wint4", "--calibration", "quick")
    assert cli("quantize", uneven_model, *options, "-o", tmp_path / "out")[0] == 0
    assert (tmp_path / "out" / "qregistry_folds.npz").exists()
    prompt = ("--prompt", "w5 w6", "--max-new-tokens", "8", "--json")
    live = json.loads(cli("generate", uneven_model, *options, *prompt)[1])
    assert live["text"] == json.loads(cli("generate", tmp_path / "out", *prompt)[1])["text"]
    code, _, err = cli("generate", tmp_path / "out", "--calibration", "quick", *prompt)
    assert code == 2 and "starts from a float model" in err
