"""A tied token table and head hold one quantized weight."""

import copy
import json
import pickle

import numpy as np
import pytest

import qregistry as qr
from qregistry.backend import backend_of
from qregistry.numerics.quantizers import quantize_weight
from support import error, read_tensors, tiny_model, to_numpy, write_checkpoint
from written import tensors_of

ONE_COPY = "only qregistry reads"
TABLE = "model.embed_tokens"


def flag(name="lm_head", method="wint8"):
    return {"quantization": "wint4", "rules": {name: method}}


def tied_model(model_type="llama"):
    return tiny_model(model_type, tie_word_embeddings=True, num_hidden_layers=1)


def tied_layers(framework, table):
    """On Paddle the head is paddleformers' kind, whose weight is [out, in] like a table's."""
    embedding = framework.nn.Embedding(*table.shape)
    if framework.name == "torch":
        head = framework.linear(table)
    else:
        head = type("LMHead", (framework.nn.Layer,), {})()
    head.weight = embedding.weight
    backend_of(embedding).write(embedding.weight, table)
    return framework.tree({"embed_tokens": embedding, "lm_head": head})


def logits(model):
    torch = pytest.importorskip("torch")
    with torch.no_grad():
        return model(torch.arange(3, 19)[None], use_cache=False).logits


def is_shared(model):
    return model.get_input_embeddings().codes is model.get_output_embeddings().codes


def held_bytes(model):
    """Without the one number by which each quantized layer names its scheme."""
    state = model.state_dict(keep_vars=True)
    return sum(t.nbytes for t in {t for name, t in state.items() if ".holds_" not in name})


@pytest.mark.parametrize("named", ["lm_head", "embed_tokens"])
def test_a_rule_on_either_side_gives_one_weight_that_stays_one(named, framework, rng, tmp_path):
    table, new = rng.standard_normal((2, 70, 128), np.float32)
    x, ids = rng.standard_normal((3, 128), np.float32), framework.tensor([69, 0], "int64")
    scheme = qr.resolve("wint6").scheme_for("fc", table.shape)

    def check(model, floats):
        expected = quantize_weight(floats, scheme).dequantize()
        assert model.lm_head.codes is model.embed_tokens.codes
        assert error(model.embed_tokens(ids), expected[[69, 0]]) == 0
        assert error(model.lm_head(framework.tensor(x)), x @ expected.T) < 1e-5

    model = qr.quantize(tied_layers(framework, table), flag(named, "wint6"), activations="a16")
    check(model, table)
    twin = copy.deepcopy(model)
    twin.to(dtype=framework.lib.float16).to(dtype=framework.lib.float32)
    qr.update_weights(twin, {f"{named}.weight": new})
    check(twin, new)
    check(model, table)
    with pytest.warns(qr.QuantizationWarning, match=ONE_COPY):
        qr.save(twin, tmp_path / "out")
    assert not [name for name in tensors_of(tmp_path / "out") if "lm_head" in name]
    blank = tied_layers(framework, table)
    check(qr.load_weights(blank, tmp_path / "out", activations="a16"), new)


@pytest.mark.parametrize(
    "spec",
    [
        {"rules": {"lm_head": "wint8", "embed_tokens": "wint4"}},
        {"quantization": "wint4", "skip": ["embed_tokens"], "rules": {"lm_head": "wint8"}},
    ],
)
def test_rules_that_disagree_are_refused(spec, tmp_path):
    model = tied_model()
    model.save_pretrained(tmp_path)
    for attempt in (lambda: qr.quantize(model, spec), lambda: qr.load(tmp_path, spec)):
        with pytest.raises(qr.QuantizationError, match="share one weight.*Keep one of the rules"):
            attempt()
    assert not any(hasattr(module, "quant_method") for module in model.modules())


def test_a_rule_for_all_layers_does_not_disagree():
    assert is_shared(qr.quantize(tied_model(), {"rules": {"lm_head": "wint8", "*": "skip"}}))


@pytest.mark.parametrize(
    ("model_type", "named"),
    [("llama", "lm_head"), ("llama", "embed_tokens"), ("gemma3_text", "lm_head"), ("gpt2", "wte")],
)
def test_every_way_to_a_model_gives_the_same_one(model_type, named, cli, tmp_path):
    source, spec = tmp_path / "float", flag(named)
    model = tied_model(model_type)
    model.save_pretrained(source)
    live = qr.quantize(copy.deepcopy(model), spec)
    for name, layer in live.named_modules():
        if hasattr(layer, "quant_method"):
            own, values = model.get_submodule(name), layer.dequantize()
            own.weight.data = values.T if hasattr(own, "nf") else values
    expected = logits(model)
    with pytest.warns(qr.QuantizationWarning, match=ONE_COPY):
        live.save_pretrained(tmp_path / "live")
    assert cli("quantize", source, "-q", json.dumps(spec), "-o", tmp_path / "files")[0] == 0
    assert tensors_of(tmp_path / "files").keys() == tensors_of(tmp_path / "live").keys()
    for folder, asked in ((source, spec), (tmp_path / "live", None), (tmp_path / "files", None)):
        loaded = qr.load(folder, asked, device="cpu", activations="a16")
        loaded.tie_weights()
        assert is_shared(loaded) and loaded.config.tie_word_embeddings
        assert error(logits(loaded), expected) < 1e-5
        report = json.loads(cli("explain", folder, "-q", json.dumps(asked), "--json")[1])
        assert report["totals"]["bytes"] == held_bytes(loaded)


def test_a_head_with_values_of_its_own_keeps_them(tmp_path):
    model = tiny_model(num_hidden_layers=1, tie_word_embeddings=False)
    model.save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text()) | {"tie_word_embeddings": True}
    (tmp_path / "config.json").write_text(json.dumps(config))
    loaded = qr.load(tmp_path, flag("embed_tokens"), device="cpu")
    assert error(loaded.lm_head.weight.detach(), model.lm_head.weight.detach()) == 0


def test_it_stays_one_in_a_pickle_on_another_device_and_without_weights(tmp_path):
    tied_model().save_pretrained(tmp_path)
    model = qr.load(tmp_path, flag(), device="cpu", dynamic_load_weight=True)
    assert is_shared(model) and is_shared(pickle.loads(pickle.dumps(model)))
    assert is_shared(model.to("meta").to_empty(device="cpu"))


def test_an_offloaded_head_has_the_tables_weight(tmp_path):
    tied_model().save_pretrained(tmp_path / "float")
    where = {"device_map": {"model": "cpu", "lm_head": "disk"}, "offload_folder": tmp_path}
    expected = logits(qr.load(tmp_path / "float", flag(), device="cpu"))
    assert error(logits(qr.load(tmp_path / "float", flag(), **where)), expected) == 0


@pytest.mark.parametrize("change", [0, 1], ids=["a copy", "trained apart"])
def test_a_head_that_is_stored_under_a_tied_config(change, cli, tmp_path):
    tied_model().save_pretrained(tmp_path)
    tensors = read_tensors(tmp_path / "model.safetensors")
    table = tensors[f"{TABLE}.weight"]
    tensors["lm_head.weight"] = head = table.copy()
    head[77] += change
    write_checkpoint(tmp_path, json.loads((tmp_path / "config.json").read_text()), tensors)
    cli("quantize", tmp_path, "-q", json.dumps(flag()), "-o", tmp_path / "out")
    for folder, asked in ((tmp_path, flag()), (tmp_path / "out", None)):
        model = qr.load(folder, asked, device="cpu")
        assert error(model.lm_head.dequantize(), head) < 0.01
        assert error(model.model.embed_tokens.weight, table) == 0 if change else is_shared(model)
        report = json.loads(cli("explain", folder, "-q", json.dumps(asked), "--json")[1])
        assert report["totals"]["bytes"] == held_bytes(model)


@pytest.mark.filterwarnings("ignore:a zero point is the lowest")
@pytest.mark.parametrize("format", ["compressed-tensors", "gptq"])
def test_other_formats_get_the_tables_values_in_float(format, tmp_path):
    model = qr.quantize(tied_model(), flag(method="wint4"), activations="a16")
    qr.save(model, tmp_path / "out", format)
    stored = tensors_of(tmp_path / "out")[f"{TABLE}.weight"]
    np.testing.assert_array_equal(stored, to_numpy(model.lm_head.dequantize()))
    loaded = qr.load(tmp_path / "out", device="cpu", activations="a16")
    assert not loaded.config.tie_word_embeddings
    assert error(logits(loaded), logits(model)) < 1e-3  # GPTQ's scales are float16


@pytest.mark.filterwarnings(f"ignore:.*{ONE_COPY}")
@pytest.mark.parametrize(
    ("kind", "auto", "named"),
    [
        ("t5", "Seq2SeqLM", "lm_head"),
        ("bart", "Seq2SeqLM", "shared"),
        ("bert", "MaskedLM", "decoder"),
    ],
)
@pytest.mark.filterwarnings("ignore:these rules match no layer")
def test_tables_that_more_layers_share_or_whose_head_has_another_name(kind, auto, named, tmp_path):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    sizes = {"vocab_size": 96, "hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= dict.fromkeys(("d_ff", "encoder_ffn_dim", "decoder_ffn_dim", "intermediate_size"), 32)
    sizes |= {"decoder_layers": 1, "num_decoder_layers": 1, "scale_embedding": True}
    config = transformers.AutoConfig.for_model(kind, **sizes)
    model = getattr(transformers, f"AutoModelFor{auto}").from_config(config).eval()
    model.save_pretrained(tmp_path / "float")
    ids, spec = torch.arange(3, 9)[None], {"rules": {named: "wint8"}}
    inputs = {"input_ids": ids} | ({} if kind == "bert" else {"decoder_input_ids": ids})
    live = qr.quantize(copy.deepcopy(model), spec)
    qr.save(live, tmp_path / "out")
    model.get_input_embeddings().weight.data = live.get_input_embeddings().dequantize()
    for each in (live, qr.load(tmp_path / "float", spec), qr.load(tmp_path / "out")):
        assert is_shared(each)
        assert error(each(**inputs).logits.detach(), model(**inputs).logits.detach()) < 1e-5


@pytest.mark.parametrize(
    ("kind", "auto", "named"),
    [
        ("biogpt", "CausalLM", "embed_tokens"),
        ("biogpt", "CausalLM", "lm_head"),
        ("bert", "MaskedLM", "decoder"),
    ],
)
def test_transformers_finds_a_head_of_another_name(kind, auto, named, tmp_path, cli):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    pytest.importorskip("compressed_tensors")
    sizes = {"vocab_size": 96, "hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    cls = getattr(transformers, f"AutoModelFor{auto}")
    model = cls.from_config(transformers.AutoConfig.for_model(kind, intermediate_size=64, **sizes))
    model.eval().save_pretrained(tmp_path / "float")
    spec = json.dumps({"quantization": "wint8", "rules": {named: "wint8"}})
    out = tmp_path / "out"
    cli("quantize", tmp_path / "float", "-q", spec, "--format", "compressed-tensors", "-o", out)
    ids = torch.arange(3, 9)[None]
    for loaded in (cls.from_pretrained(out), qr.load(out)):
        assert error(loaded(ids).logits.detach(), model(ids).logits.detach()) < 0.02


def test_paddleformers_shares_it_too(tmp_path):
    paddle = pytest.importorskip("paddle")
    pytest.importorskip("paddleformers")
    from paddleformers.transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
    config = LlamaConfig(**sizes, num_attention_heads=2, tie_word_embeddings=True)
    config.fuse_rms_norm = False
    model, ids = LlamaForCausalLM(config), paddle.arange(3, 9)[None]
    model.eval()
    qr.save(model, tmp_path / "float")
    qr.quantize(model, flag())
    with pytest.warns(qr.QuantizationWarning, match=ONE_COPY):
        qr.save(model, tmp_path / "out")
    for folder, asked in ((tmp_path / "float", flag()), (tmp_path / "out", None)):
        loaded = qr.load(folder, asked, backend="paddle")
        assert is_shared(loaded)
        assert error(loaded(ids)[0], model(ids)[0]) < 1e-5
