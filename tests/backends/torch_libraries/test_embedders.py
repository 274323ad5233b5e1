"""sentence-transformers' embedders and rerankers."""

import copy
import json

import numpy as np
import pytest

import qregistry as qr
from chatting import word_tokenizer
from qregistry.loading.state import quantized_layers
from support import error, read_tensors, tiny_model, write_checkpoint

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
library = pytest.importorskip("sentence_transformers")
from qregistry_torch import QRegistryConfig  # noqa: E402

SENTENCES = [
    "Paris is the capital of France.",
    "The Seine flows through the French capital on its way to the sea.",
    "Berlin has about 3.7 million inhabitants.",
    "Preheat the oven, then bake the loaf for forty minutes.",
    "how to reverse a list in python",
]


def packed(cls, folder, method=None):
    keywords = {"quantization_config": QRegistryConfig(method)}
    return cls(str(folder), device="cpu", model_kwargs=keywords)


def embeddings(model):
    return model.encode(SENTENCES, normalize_embeddings=True)


def scores(model):
    found = model.predict([("What is the capital of France?", each) for each in SENTENCES])
    return (found / np.linalg.norm(found))[None]


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.parametrize(
    ("cls", "name", "run"),
    [
        (library.SentenceTransformer, "sentence-transformers/all-MiniLM-L6-v2", embeddings),
        (library.CrossEncoder, "cross-encoder/ms-marco-MiniLM-L6-v2", scores),
    ],
    ids=["embedder", "reranker"],
)
def test_minilm_at_wint8(cls, name, run, cli, tmp_path):
    model = cls(name, device="cpu")
    expected = run(model)
    qr.quantize(model, "wint8").save(str(tmp_path / "saved"))
    assert cli("quantize", name, "-q", "wint8", "-o", tmp_path / "written")[0] == 0
    models = [model]
    for folder in (tmp_path / "saved", tmp_path / "written"):
        models += [packed(cls, folder), cls(str(folder), device="cpu")]
        card = (folder / "README.md").read_text("utf-8")
        assert f"base_model: {name}" in card and "license: apache-2.0" in card
        assert "Method: `wint8`" in card
    assert [len(list(quantized_layers(each))) for each in models] == [37, 37, 0, 37, 0]
    for each in models:
        assert (run(each) * expected).sum(axis=1).min() > 0.999
        assert error(run(each), expected) < 0.045  # the same bound, which also holds scores' order


@pytest.fixture(params=["MPNetForMaskedLM", "RobertaForMaskedLM", "Qwen3ForCausalLM"])
def headless(request, tmp_path):
    """Like all-mpnet-base-v2, a base model whose config.json names a class with a head."""
    named = getattr(transformers, request.param)
    sizes = {"hidden_size": 128, "intermediate_size": 256, "vocab_size": 160}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 4}
    config = named.config_class(num_hidden_layers=2, **sizes, **heads)
    model = transformers.AutoModel.from_config(config).eval()
    model.save_pretrained(tmp_path / "float")
    config.architectures = [request.param]
    config.save_pretrained(tmp_path / "float")
    return model, named


def test_a_model_saved_without_its_head_loads_as_the_base_model(headless, cli, tmp_path):
    source, out = tmp_path / "float", tmp_path / "out"
    model, _ = headless
    assert cli("quantize", source, "-q", "wint8", "-o", out)[0] == 0
    loaded = [qr.load(source, "wint8"), qr.load(out), qr.load(source, "wint8", calibration="quick")]
    qr.save(loaded[-1], tmp_path / "saved")
    loaded.append(qr.load(tmp_path / "saved"))
    ids = torch.arange(4, 40)[None]
    for each in loaded:
        assert type(each) is type(model) and list(quantized_layers(each))
        assert error(each(ids)[0], model(ids)[0]) < 0.02


@pytest.mark.parametrize("is_whole_model", [False, True])
def test_a_lost_tensor_is_still_an_error(headless, is_whole_model, cli, tmp_path):
    model, named = headless
    folder = tmp_path / "float"
    if is_whole_model:
        named(model.config).save_pretrained(folder)
    tensors = read_tensors(folder / "model.safetensors")
    lost = "lm_head" if is_whole_model else ".1."
    left = {name: array for name, array in tensors.items() if lost not in name}
    write_checkpoint(folder, json.loads((folder / "config.json").read_text()), left)
    with pytest.raises(qr.QuantizationError, match=f"has no tensor for .*{lost}"):
        qr.load(folder, "wint8")
    code, _, message = cli("quantize", folder, "-q", "wint8", "-o", tmp_path / "out")
    assert code == 2 and lost in message


@pytest.fixture
def embedder(tmp_path):
    parts = pytest.importorskip("sentence_transformers.sentence_transformer.modules")
    tokenizer = word_tokenizer()
    tokenizer.pad_token, tokenizer.chat_template = "w3", None
    for each in (tiny_model(), tokenizer):
        each.save_pretrained(tmp_path / "float")
    modules = [parts.Transformer(str(tmp_path / "float")), parts.Pooling(128), parts.Dense(128, 64)]
    return library.SentenceTransformer(modules=modules, device="cpu")


def test_save_writes_what_the_library_loads(embedder, tmp_path):
    out, texts = tmp_path / "out", ["w4 w5 w6", "w9 w8"]
    qr.quantize(embedder, "wint4")
    for format in ("awq", "qregistry"):
        qr.save(embedder, out, format, overwrite=True)
        assert qr.resolve(None, out).name() == format
        back = packed(library.SentenceTransformer, out)
        assert len(list(quantized_layers(back))) == 14
        assert error(back.encode(texts), embedder.encode(texts)) < 0.01
    with pytest.raises(qr.QuantizationError, match="is the source"):
        qr.save(embedder, tmp_path / "float", overwrite=True)


def test_the_encoder_is_calibrated_on_text(embedder, tmp_path):
    texts = [" ".join(f"w{(7 * i + n) % 150 + 4}" for i in range(40)) for n in range(8)]
    expected = embedder.encode(texts)
    plain = qr.quantize(copy.deepcopy(embedder.transformers_model), "wint4")
    qr.quantize(embedder.transformers_model, "wint4", {"data": texts, "tokens": 512})
    embedder.save(str(tmp_path / "out"))
    calibrated = packed(library.SentenceTransformer, tmp_path / "out").encode(texts)
    embedder[0].model = plain
    assert error(calibrated, expected) < 0.8 * error(embedder.encode(texts), expected)


def test_the_card_of_a_trained_model_gets_our_section_once(embedder, tmp_path):
    embedder.model_card_data.add_tags("generated_from_trainer")
    qr.quantize(embedder, "wint8")
    for _ in range(2):
        embedder.save(str(tmp_path / "out"))
    card = (tmp_path / "out" / "README.md").read_text("utf-8")
    assert card.count("Method: `wint8`") == 1 and "SentenceTransformer" in card
