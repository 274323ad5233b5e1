"""The model card of an output."""

import shlex
import shutil
from unittest import mock

import pytest
from huggingface_hub import ModelCard, RepoCard

import qregistry as qr
from qregistry.checkpoint import Checkpoint
from support import tiny_model

TEXT = "# A model\n\nIt says {{ 7 * 7 }}, \\1 and héllo.\n\n---\n\nLicensed to all.\n"
CARD = f"---\nlicense: apache-2.0\nbase_model: maker/parent\ntags:\n- chat\n---\n\n{TEXT}"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def source(llama):
    """Where the Hub's client would have put maker/tiny."""
    folder = llama("cache/models--maker--tiny/snapshots/0123abc")
    (folder / "README.md").write_text(CARD, "utf-8")
    return folder


def card_of(folder):
    return ModelCard.load(folder / "README.md")


def commands(card):
    return [line.strip() for line in card.text.splitlines() if line.startswith("    qregistry")]


def test_a_card_that_the_cache_lacks_is_fetched(llama, tmp_path, out):
    commit = "0123abcd" * 5
    model = qr.load(llama(f"cache/models--maker--tiny/snapshots/{commit}"), "wint8")
    (card := tmp_path / "fetched.md").write_text(CARD, "utf-8")
    with mock.patch("huggingface_hub.hf_hub_download", return_value=card) as download:
        qr.save(model, out)
    cache = tmp_path / "cache"
    download.assert_called_once_with("maker/tiny", "README.md", revision=commit, cache_dir=cache)
    assert card_of(out).data.license == "apache-2.0" and card_of(out).text.endswith(TEXT)
    offline = mock.patch("huggingface_hub.hf_hub_download", side_effect=ConnectionError)
    with offline, pytest.warns(qr.QuantizationWarning, match="add its licence"):
        qr.save(model, tmp_path / "offline")
    assert card_of(tmp_path / "offline").data.base_model == "maker/tiny"


def test_the_card_says_what_the_output_is(source, run, out):
    run("quantize", source, "-q", "wint4", "-o", out, "--json")
    card = card_of(out)
    assert card.data.to_dict() == {
        "license": "apache-2.0",
        "base_model": "maker/tiny",
        "base_model_relation": "quantized",
        "tags": ["chat", "qregistry"],
    }
    assert card.text.endswith(TEXT)
    size = sum(header.nbytes for header in Checkpoint.of(out).tensors.values())
    facts = ("[maker/tiny]", "Method: `wint4`", "14 in int4", f"Size: {size / 1e6:.1f} MB")
    for fact in (*facts, "- transformers loads it.", "- FastDeploy does not load it: "):
        assert fact in card.text
    assert commands(card) == ["qregistry quantize maker/tiny --quantization wint4 --output OUT"]
    assert "adapter" not in card.text


def test_no_path_or_token_is_told_and_names_stay_text(llama, run, out, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    source = llama("alice/my `model`\n# <b>")
    (tmp_path / "alice" / "rules.yaml").write_text("quantization: wint8")
    run("quantize", source, f"--quantization={tmp_path}/alice/rules.yaml", "-o", out)
    card = card_of(out)
    assert not any(word in str(card) for word in ("alice", tmp_path.name, "hf_secret", "\n# <b>"))
    assert "- Base model: `my 'model' # <b>`" in card.text and card.data.base_model is None
    assert shlex.split(commands(card)[0])[3:5] == ["--quantization", "rules.yaml"]


def test_converting_and_requantizing_replace_the_section(source, run, tmp_path):
    first, second, floats, last = (tmp_path / name for name in ("a", "b", "c", "d"))
    run("quantize", source, "-q", "wint4", "-o", first)
    run("convert", first, "--format", "awq", "-o", second)
    run("convert", second, "--format", "float", "-o", floats)
    run("quantize", floats, "-q", "wint8", "-o", last)
    stages = [(second, "wint4", "awq"), (floats, "wint4", "float"), (last, "wint8", "compressed")]
    for count, (folder, method, format) in enumerate(stages, 2):
        card = card_of(folder)
        assert card.text.count("## Quantized") == 1 and card.text.endswith(TEXT)
        assert f"Method: `{method}`" in card.text and f"Format: `{format}" in card.text
        assert card.data.base_model == "maker/tiny" and "[maker/tiny]" in card.text
        assert card.data.tags == ["chat"] if folder == floats else ["chat", "qregistry"]
        assert len(commands(card)) == count


def test_our_card_is_replaced_and_the_users_is_not(source, run, out):
    for method in ("wint4", "wint8"):
        run("quantize", source, "-q", method, "-o", out, "--overwrite")
    assert "wint4" not in card_of(out).text
    edited = (out / "README.md").read_text("utf-8") + "My own words."
    (out / "README.md").write_text(edited, "utf-8")
    assert "keeps its own README" in run(
        "quantize", source, "-q", "wint4", "-o", out, "--overwrite"
    )
    assert (out / "README.md").read_text("utf-8") == edited


@pytest.mark.parametrize(
    ("content", "kept"),
    [
        (CARD.replace("\n", "\r\n").encode("utf-8-sig"), b"---\nlicense: apache-2.0\n"),
        (b"---\nlicense: [mit\n---\nText", b"---\nlicense: [mit\n---\nText"),
        (b"---\nmodel-index: odd\ntags: one\n---\n", b"---\nmodel-index: odd\ntags:\n- one\n"),
        (b"caf\xe9", b"---\ntags:"),
    ],
    ids=["windows", "broken metadata", "odd metadata", "latin-1"],
)
def test_any_card_comes_along(content, kept, source, run, out):
    (source / "README.md").write_bytes(content)
    run("quantize", source, "-q", "wint8", "-o", out)
    written = (out / "README.md").read_bytes()
    assert written.startswith(kept) and b"Method: `wint8`" in written
    assert (b"caf\xe9" in written) == (b"caf\xe9" in content)


def test_calibrated_norms_are_mentioned_until_they_are_undone(out, tmp_path):
    torch = pytest.importorskip("torch")
    model = tiny_model()
    model.model.layers[0].input_layernorm.weight.data[::8] = 9
    qr.quantize(model, "wint4", {"data": [torch.arange(3, 99)[None]], "scaling": "fold"})
    qr.save(model, out)
    assert "trained on the float model therefore needs qregistry" in card_of(out).text
    qr.save(model, tmp_path / "float", "float")
    assert "adapter" not in card_of(tmp_path / "float").text
    qr.save(qr.load(out, backend="torch").dequantize(), tmp_path / "plain")
    assert "qregistry" not in str(card_of(tmp_path / "plain"))


def test_a_float_models_card_is_copied(source, out):
    pytest.importorskip("transformers")
    pytest.importorskip("torch")
    model = qr.load(source, backend="torch")
    qr.save(model, out)
    assert (out / "README.md").read_text("utf-8") == CARD
    assert model.name_or_path == "maker/tiny"  # which an adapter records as its base model


@pytest.mark.parametrize("existing", [None, "---\nlicense: mit\n---\nMine"])
def test_push_to_hub_gives_only_a_new_repository_our_card(existing, source, out, monkeypatch):
    pytest.importorskip("torch")
    hub = pytest.importorskip("transformers.utils.hub")
    model = qr.load(source, "wint8", backend="torch")
    found = [ModelCard(existing)] if existing else hub.EntryNotFoundError("no card")
    monkeypatch.setattr(hub, "hf_api", mock.Mock())
    monkeypatch.setattr(ModelCard, "load", mock.Mock(side_effect=found))
    model._upload_modified_files = lambda folder, *_, **__: shutil.copytree(folder, out)
    model.push_to_hub("someone/model", tags=["mine"])
    card = RepoCard.load(out / "README.md")
    assert "mine" in card.data["tags"]
    assert card.text == "Mine" if existing else "Method: `wint8`" in card.text
