import json

import numpy as np
import pytest

import qregistry as qr
from qregistry.api.evaluation import evaluate
from support import SMOLLM, error, external, tiny_model

torch = pytest.importorskip("torch")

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
    header, original, row, _, title, worst, *_ = out.splitlines()
    assert code == 0 and "KL" in header and original.startswith("float") and row.startswith(spec)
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


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--text", "test.txt"], "-q"),
        (["-q", "wint7", "--text", "test.txt"], "Did you mean"),
        (["-q", "wint4", "--text", "absent.txt"], "absent.txt cannot be read"),
        (["-q", "wint4", "--text", "test.txt", "--calibration", "test.txt"], "evaluation text"),
        (["-q", "wint4", "--text", "/dev/null"], "two tokens"),
    ],
)
def test_bad_input(cli, language_model, monkeypatch, arguments, message):
    monkeypatch.chdir(language_model)
    code, out, err = cli("eval", language_model, *arguments)
    assert code == 2 and not out and message in err


@pytest.mark.hub
def test_default_wint4_meets_its_target():
    (score,) = evaluate(SMOLLM, ["wint4"], external("text/wikitext2-test.txt"), device="cpu")
    assert score.kl <= 0.22 and np.isclose(score.bits_per_weight, 4.27, atol=0.01)
