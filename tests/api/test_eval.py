import json

import numpy as np
import pytest

import qregistry as qr
from chatting import word_tokenizer
from qregistry.api.evaluation import evaluate
from support import SMOLLM, error, external, read_tensors, tiny_model

torch, transformers = map(pytest.importorskip, ("torch", "transformers"))

SMALL = ("--windows", 2, "--length", 64)


def test_the_figures_equal_torchs_own(cli, language_model):
    text = language_model / "test.txt"
    code, out, _ = cli(
        "eval", language_model, "-q", "wint4", "-q", "w8a8", "--text", text, *SMALL, "--json"
    )
    records = json.loads(out)
    assert code == 0 and [record["quantization"] for record in records] == ["wint4", "w8a8"]
    ids = torch.tensor([int(word[1:]) for word in text.read_text().split()[:128]]).view(2, 64)
    original, seen = qr.load(language_model), []
    name = "model.layers.1.mlp.down_proj"
    original.get_submodule(name).register_forward_hook(lambda _, x, y: seen.extend((x[0], y)))
    with torch.no_grad():
        expected = original(ids).logits.log_softmax(-1)
        # Of a block's 147,456 weights, 1,024 rows each have one scale under w8a8.
        for record, bits in zip(records, (4 + 20 / 128, 8 + 16 * 1024 / 147456), strict=True):
            model = qr.load(language_model, record["quantization"], activations="native")
            output = model(ids, labels=ids)
            found = output.logits.log_softmax(-1)
            kl = torch.nn.functional.kl_div(found, expected, log_target=True, reduction="sum") / 128
            assert record["kl"] == pytest.approx(float(kl), rel=0.02)
            assert record["perplexity"] == pytest.approx(float(output.loss.exp()), rel=1e-3)
            same = (found.argmax(-1) == expected.argmax(-1)).float().mean()
            assert record["top1_agreement"] == pytest.approx(float(same), abs=0.01)
            assert record["bits_per_weight"] == pytest.approx(bits)
            own = error(model.get_submodule(name)(seen[0][0]), seen[1][0])
            assert record["layers"][name] == pytest.approx(own, rel=0.05)
        loss = original(ids, labels=ids).loss
    assert records[0]["float_perplexity"] == pytest.approx(float(loss.exp()), rel=1e-4)


def test_the_table_names_the_worst_layer(cli, language_model):
    spec = '{"quantization": "wint8", "rules": {"layers.1.mlp.up_proj": "wint4"}}'
    code, out, _ = cli(
        "eval", language_model, "-q", spec, "--text", language_model / "test.txt", *SMALL
    )
    header, original, row, _, inputs, _, title, worst, *_ = out.splitlines()
    assert code == 0 and "KL" in header and original.startswith("float") and row.startswith(spec)
    assert inputs == "Measured on test.txt." and "size" in header and "cosine" not in header
    assert "Largest" in title and worst.endswith("model.layers.1.mlp.up_proj")


def test_a_stored_calibrated_checkpoint_scores_as_it_did_in_memory(language_model, tmp_path):
    original, text = qr.load(language_model), language_model / "test.txt"
    with torch.no_grad():
        original.model.layers[0].input_layernorm.weight[::8] = 9
    original.save_pretrained(tmp_path / "float")
    for path in language_model.glob("tokenizer*"):
        (tmp_path / "float" / path.name).write_bytes(path.read_bytes())
    options, sizes = {"data": language_model / "other.txt"}, {"windows": 1, "length": 64}
    (live,) = evaluate(tmp_path / "float", ["wint4"], text, calibration=options, **sizes)
    qr.save(qr.quantize(qr.load(tmp_path / "float"), "wint4", options), tmp_path / "out")
    (stored,) = evaluate(tmp_path / "out", [], text, reference=tmp_path / "float", **sizes)
    assert (
        stored.kl == pytest.approx(live.kl, rel=1e-3)
        and stored.quantization == "compressed-tensors"
    )
    assert len(stored.layers) == 14 and max(stored.layers.values()) < 0.15  # factors are no error
    with pytest.raises(qr.QuantizationError, match="--reference"):
        evaluate(tmp_path / "out", [], text)


def test_experts_and_the_cache_are_measured(language_model, tmp_path):
    sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    tiny_model("qwen3_moe", **sizes).save_pretrained(tmp_path)
    for path in language_model.glob("tokenizer*"):
        (tmp_path / path.name).write_bytes(path.read_bytes())
    specs = ["wint4", {"kv_cache_quant_type": "int4_zp"}]
    weights, cache = evaluate(tmp_path, specs, language_model / "test.txt", windows=1, length=32)
    assert 0.05 < weights.layers["model.layers.1.mlp.experts.down_proj"] < 0.15
    assert cache.kl > 1e-6 and cache.bits_per_weight is None and not cache.layers


def test_sizes_are_those_of_the_files(cli, tmp_path):
    source, out = tmp_path / "float", tmp_path / "out"
    tiny_model(tie_word_embeddings=True).bfloat16().save_pretrained(source)
    assert cli("quantize", source, "-q", "wint4", "-o", out)[0] == 0
    (live,) = evaluate(source, ["wint4"], windows=1, length=8)
    (stored,) = evaluate(out, [], reference=source, windows=1, length=8)
    files = [read_tensors(folder / "model.safetensors") for folder in (source, out)]
    sizes = [sum(tensor.nbytes for tensor in tensors.values()) for tensors in files]
    assert [live.float_bytes, live.bytes] == [stored.float_bytes, stored.bytes] == sizes


def test_without_text_the_float_model_writes_its_own(tmp_path):
    model = tiny_model()
    model.lm_head.weight.data *= 30  # so that it is sure of its own text, and of no other
    model.save_pretrained(tmp_path)
    four, eight = evaluate(tmp_path, ["wint4", "wint8"], windows=2, length=32)
    assert "own text" in four.inputs and not four.synthetic
    assert four.float_perplexity < 20 and 0 < eight.kl < four.kl / 20


def test_quick_calibration_is_measured(cli, language_model):
    command = ("eval", language_model, "-q", "wint4", "--windows", 4, "--length", 32, "--json")
    plain, quick = (
        json.loads(cli(*command, *more)[1])[0] for more in ((), ("--calibration", "quick"))
    )
    assert quick["float_perplexity"] == plain["float_perplexity"] and quick["kl"] < plain["kl"]


def test_messages_go_through_the_chat_template(tmp_path):
    for part in (tiny_model(), word_tokenizer()):
        part.save_pretrained(tmp_path)
    rows, text = tmp_path / "chat.jsonl", tmp_path / "chat.txt"
    rows.write_text(json.dumps({"messages": [{"role": "user", "content": "w5 w6 w7"}]}))
    text.write_text("user w5 w6 w7 assistant")
    assert evaluate(tmp_path, ["wint4"], rows)[0].kl == evaluate(tmp_path, ["wint4"], text)[0].kl
    with pytest.raises(qr.QuantizationError, match="evaluation text"):
        evaluate(tmp_path, ["wint4"], text, calibration=rows)


def test_an_adapters_folder_is_measured_with_its_adapter(language_model, tmp_path):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    peft.get_peft_model(qr.load(language_model), config).save_pretrained(tmp_path)
    text, sizes = language_model / "test.txt", {"windows": 1, "length": 32}
    (tuned,) = evaluate(tmp_path, ["wint8"], text, **sizes)
    (plain,) = evaluate(language_model, ["wint8"], text, **sizes)
    assert tuned.kl < 1e-3 and tuned.float_perplexity != pytest.approx(plain.float_perplexity)
    assert tuned.layers.keys() == plain.layers.keys() and max(tuned.layers.values()) < 0.02


SIZES = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
TOKENS = {"vocab_size": 160, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
WHISPER = {"d_model": 64, "encoder_ffn_dim": 64, "decoder_ffn_dim": 64, "max_source_positions": 200}
WHISPER |= {"encoder_layers": 1, "encoder_attention_heads": 1, "begin_suppress_tokens": None}
WHISPER |= {"decoder_layers": 1, "decoder_attention_heads": 1, "decoder_start_token_id": 1}
T5 = {"d_model": 64, "d_ff": 64, "num_layers": 1, "num_heads": 1, "decoder_start_token_id": 0}
OTHER_MODELS = {
    "BertModel": SIZES | TOKENS,
    "BertForSequenceClassification": SIZES | TOKENS | {"num_labels": 1},
    "T5ForConditionalGeneration": T5 | TOKENS,
    "T5Model": T5 | TOKENS,
    "ViTForImageClassification": SIZES | {"image_size": 32, "num_labels": 5},
    "WhisperForConditionalGeneration": WHISPER | TOKENS,
    "Wav2Vec2ForCTC": SIZES | TOKENS | {"conv_dim": [32] * 7},
    "CLIPModel": {"text_config": SIZES | TOKENS, "vision_config": SIZES | {"image_size": 32}},
}


def other_model(name, folder):
    torch.manual_seed(0)
    cls = getattr(transformers, name)
    cls(cls.config_class(**OTHER_MODELS[name])).save_pretrained(folder)
    if name.startswith("Whisper"):
        transformers.WhisperFeatureExtractor(chunk_length=4).save_pretrained(folder)
    elif name.startswith("Wav2Vec2"):
        transformers.Wav2Vec2FeatureExtractor().save_pretrained(folder)
    return folder


@pytest.mark.parametrize("name", OTHER_MODELS)
def test_other_models_are_measured_on_synthetic_inputs(name, tmp_path):
    four, eight = evaluate(other_model(name, tmp_path), ["wint4", "wint8"], windows=2, length=16)
    assert four.synthetic and four.perplexity is None and four.layers
    assert 0 < eight.output_error < four.output_error / 3 and four.cosine < eight.cosine <= 1
    assert (four.kl is None) == name.endswith(("Model", "SequenceClassification"))


def test_the_figures_on_given_inputs_equal_torchs_own(cli, tmp_path, rng):
    folder = other_model("ViTForImageClassification", tmp_path)
    pixels = rng.normal(size=(3, 3, 32, 32))
    np.savez(tmp_path / "inputs.npz", pixel_values=pixels)
    command = ("eval", folder, "-q", "wint4")
    (record,) = json.loads(cli(*command, "--inputs", tmp_path / "inputs.npz", "--json")[1])
    models = [qr.load(folder, method, activations="native") for method in (None, "wint4")]
    with torch.no_grad():
        expected, found = (model(torch.tensor(pixels).float()).logits for model in models)
    kl = torch.nn.functional.kl_div(
        found.log_softmax(1), expected.softmax(1), reduction="batchmean"
    )
    assert record["kl"] == pytest.approx(float(kl), rel=0.02) and not record["synthetic"]
    assert record["cosine"] == pytest.approx(float(torch.cosine_similarity(found, expected).mean()))
    assert record["output_error"] == pytest.approx(error(found, expected), rel=1e-3)
    assert "Measured on synthetic inputs (pictures)" in cli(*command, "--windows", 1)[1]
    for arrays, message in [({"pixels": pixels}, "does not run"), ({"a": pixels, "b": 1}, "a row")]:
        with pytest.raises(qr.QuantizationError, match=message):
            evaluate(folder, ["wint4"], inputs=arrays)


def test_an_encoders_windows_have_its_special_tokens(tmp_path):
    folder = other_model("BertModel", tmp_path)
    words = ["[PAD]", "[CLS]", "[SEP]", "[UNK]", "a", "b"]
    transformers.BertTokenizer({word: n for n, word in enumerate(words)}).save_pretrained(folder)
    (folder / "text.txt").write_text("a b b a")
    (on_text,) = evaluate(folder, ["wint4"], folder / "text.txt", length=4)
    (on_ids,) = evaluate(folder, ["wint4"], inputs={"input_ids": [[1, 4, 5, 2], [1, 5, 4, 2]]})
    assert on_text.output_error == on_ids.output_error


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--text", "test.txt"], "-q"),
        (["-q", "wint7", "--text", "test.txt"], "Did you mean"),
        (["-q", "wint4", "--text", "absent.txt"], "absent.txt cannot be read"),
        (["-q", "wint4", "--text", "test.txt", "--calibration", "test.txt"], "evaluation text"),
        (["-q", "wint4", "--text", "/dev/null"], "two tokens"),
        (["-q", "wint4", "--inputs", "test.txt"], "cannot be read as .npz"),
        (["-q", "wint4", "--inputs", "a.npz", "--text", "test.txt"], "not both"),
    ],
)
def test_bad_input(cli, language_model, monkeypatch, arguments, message):
    monkeypatch.chdir(language_model)
    code, out, err = cli("eval", language_model, *arguments)
    assert code == 2 and not out and message in err


@pytest.mark.slow
@pytest.mark.hub
def test_wint4_beats_hqq_and_quick_calibration_halves_its_error():
    hqq, text = 0.246, external("text/wikitext2-test.txt")  # from benchmarks/accuracy_peers.py
    (plain,) = evaluate(SMOLLM, ["wint4"], text, device="cpu")
    (quick,) = evaluate(SMOLLM, ["wint4"], text, device="cpu", calibration="quick")
    assert plain.kl < hqq and np.isclose(plain.bits_per_weight, 4.27, atol=0.01)
    assert quick.kl < hqq / 2
