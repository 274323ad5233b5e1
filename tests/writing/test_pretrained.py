"""Quantized models in the hands of model libraries: their saves, trainers and wrappers."""

import copy
import gc
import pickle
import re
import shutil
import weakref
from unittest import mock

import numpy as np
import pytest

import qregistry as qr
from qregistry.loading.state import quantized_layers
from support import MOE_MODELS, error, tiny_model, write_checkpoint
from written import tensors_of, tree_of

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")


def logits(model):
    with torch.no_grad():
        return model.eval()(torch.arange(3, 19)[None], use_cache=False).logits


def load(folder, flag=None):
    return qr.load(folder, flag, backend="torch", device="cpu")


def assert_comes_back(model, folder):
    assert error(logits(load(folder)), logits(model)) < 1e-5


def tokenizer():
    tokenizers = pytest.importorskip("tokenizers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(i): i for i in range(150)}, "0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0")


@pytest.fixture
def source(tmp_path):
    tiny_model(tie_word_embeddings=True).save_pretrained(tmp_path / "float")
    tokenizer().save_pretrained(tmp_path / "float")
    return tmp_path / "float"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.mark.parametrize("ours", [True, False])
def test_the_float_original_is_never_replaced(ours, source):
    before = tree_of(source)
    read = load if ours else transformers.AutoModelForCausalLM.from_pretrained
    model = qr.quantize(read(source), "wint4")
    with pytest.raises(qr.QuantizationError, match="is the source"):
        qr.save(model, source, overwrite=True)
    with pytest.raises(qr.QuantizationError, match="is the source"):
        model.save_pretrained(source)
    assert tree_of(source) == before


def test_a_quantized_checkpoint_may_be_saved_over_itself(source, out):
    load(source, "wint8").save_pretrained(out)
    model = load(out)
    model.model.norm.weight.data += 1
    model.save_pretrained(out)
    assert_comes_back(model, out)
    assert tree_of(out)["tokenizer.json"] == tree_of(source)["tokenizer.json"]


@pytest.mark.parametrize("ours", [True, False])
def test_unbuilt_tensors_and_files_come_along_after_a_chdir(ours, source, out, monkeypatch):
    tensors = tensors_of(source)
    extra = {k.replace("layers.1.", "layers.2."): t for k, t in tensors.items() if "layers.1." in k}
    extra |= {"mtp.fc.weight": np.eye(128, dtype="f"), "model.mask_token": np.ones(4, "f")}
    write_checkpoint(source, load(source).config.to_dict(), tensors | extra)
    monkeypatch.chdir(source.parent)
    if ours:
        model = load("float", "wint8")
    else:
        model = qr.quantize(transformers.AutoModelForCausalLM.from_pretrained("float"), "wint8")
    monkeypatch.chdir(source)
    qr.save(model, out)
    saved = tensors_of(out)
    for name, tensor in extra.items():
        np.testing.assert_array_equal(saved[name], tensor)
    assert (out / "tokenizer.json").exists()
    assert_comes_back(model, out)


@pytest.mark.parametrize("kind", [*MOE_MODELS, "gpt2", "phi3", "gpt_neox"])
def test_a_tensor_that_is_built_is_not_carried_as_well(kind, tmp_path, recwarn):
    model = tiny_model(kind, **MOE_MODELS.get(kind, {}))
    model.save_pretrained(tmp_path / "float")
    qr.save(load(tmp_path / "float", "wint8"), tmp_path / "loaded", "qregistry")
    qr.save(qr.quantize(model, "wint8"), tmp_path / "sourceless", "qregistry")
    assert tensors_of(tmp_path / "loaded").keys() == tensors_of(tmp_path / "sourceless").keys()


def test_a_source_that_is_gone_draws_a_warning(source, out):
    model = load(source, "wint8")
    shutil.rmtree(source)
    with pytest.warns(qr.QuantizationWarning, match="source can no longer be read"):
        qr.save(model, out)
    assert_comes_back(model, out)


@pytest.mark.parametrize("part", ["model", "model.layers.1", "model.layers.0.mlp.down_proj"])
def test_the_owner_of_a_quantized_part_saves_a_checkpoint(part, out):
    model = tiny_model()
    qr.quantize(model.get_submodule(part), "wint8")
    transformers.PreTrainedModel.save_pretrained(model, out)
    assert dict(quantized_layers(load(out))).keys() == dict(quantized_layers(model)).keys()
    assert_comes_back(model, out)


def test_a_sentence_transformer_saves_what_it_loads(source, out):
    library = pytest.importorskip("sentence_transformers")
    parts = pytest.importorskip("sentence_transformers.sentence_transformer.modules")
    modules = [parts.Transformer(str(source)), parts.Pooling(128), parts.Dense(128, 64)]
    model = library.SentenceTransformer(modules=modules, device="cpu")
    rounded = copy.deepcopy(model)
    qr.quantize(model, "wint8", activations="a16")
    for name, layer in quantized_layers(model):
        weight = layer.dequantize() if name.startswith("2.") else layer.dequantize().bfloat16()
        rounded.get_submodule(name).weight.data.copy_(weight)
    for _ in range(2):
        model.save_pretrained(str(out), create_model_card=False)
    back, sentences = library.SentenceTransformer(str(out), device="cpu"), ["3 4 5", "9 8"]
    assert qr.resolve(None, out).is_quantized
    # transformers 5.17 decompresses in the model's type, and 5.27 in the scales'.
    found = back.encode(sentences)
    assert min(error(found, each.encode(sentences)) for each in (model, rounded)) < 1e-5


def test_a_trainer_saves_twice_into_one_folder(source, out):
    model, words = qr.quantize(load(source), "wint8"), tokenizer()
    words.add_tokens(["new"])
    arguments = transformers.TrainingArguments(str(out), use_cpu=True, report_to=[])
    trainer = transformers.Trainer(model, arguments, processing_class=words)
    trainer.save_model()
    trainer.save_state()
    model.model.norm.weight.data += 1
    trainer.save_model()
    assert_comes_back(model, out)
    model.save_pretrained(out)
    assert "new" in transformers.AutoTokenizer.from_pretrained(out).get_vocab()
    assert {"training_args.bin", "trainer_state.json"} <= tree_of(out).keys()


def test_a_tokenizer_saved_first_stays(source, out):
    words = tokenizer()
    words.add_tokens(["new"])
    words.save_pretrained(out)
    before = tree_of(out)
    load(source, "wint8").save_pretrained(out)
    assert before.items() <= tree_of(out).items()


def test_keywords_are_honoured(source, out):
    model = load(source, "wint8")
    model.save_pretrained(out, False)
    assert not out.exists()
    model.save_pretrained(save_directory=out, max_shard_size="100KiB", safe_serialization=True)
    assert len(list(out.glob("model-*-of-*.safetensors"))) > 2
    state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    state["model.norm.weight"] += 1
    model.save_pretrained(out, state_dict=state | {"value_head.bias": torch.ones(1)})
    assert [path.name for path in out.glob("model*")] == ["model.safetensors"]
    saved = tensors_of(out)
    assert ("value_head.bias" in saved, "lm_head.weight" in saved) == (True, False)
    model.load_state_dict(state)
    assert_comes_back(model, out)


def test_keywords_that_cannot_be_honoured_are_refused(out):
    model = qr.quantize(tiny_model(), "wint8")
    state, codes = model.state_dict(), "model.layers.0.mlp.up_proj.codes"
    for keywords, message in [
        ({"variant": "../int8"}, "a variant is a word"),
        ({"safe_serialization": False}, "always written as safetensors"),
        ({"max_shard_size": 0}, "a size such as"),
        ({"shard_sise": 5}, "shard_sise"),
        ({"state_dict": {codes: state[codes]}}, "state_dict lacks"),
        ({"state_dict": state | {codes: state[codes] + 1}}, "call load_state_dict"),
    ]:
        with pytest.raises(qr.QuantizationError, match=message):
            model.save_pretrained(out, **keywords)
    assert not out.exists()


@pytest.mark.filterwarnings("ignore:this is saved in the format qregistry")
@pytest.mark.parametrize("size", ["1GB", "100KB"])
def test_variants_are_named_and_read_as_by_transformers(size, source, out, tmp_path):
    import qregistry_torch  # noqa: F401

    models = {variant: load(source, "nf4") for variant in (None, "ema", "v1.5")}
    for factor, (variant, model) in enumerate(models.items(), 1):
        model.save_pretrained(out, variant=variant, max_shard_size="50KB")
        model.model.norm.weight.data *= factor
        model.save_pretrained(out, variant=variant, max_shard_size=size)
        tiny_model().save_pretrained(tmp_path / "theirs", variant=variant, max_shard_size=size)

    def names(folder):
        return {re.sub(r"\d{5}", "N", path.name) for path in folder.glob("model*")}

    assert names(out) == names(tmp_path / "theirs")
    for variant, model in models.items():
        ours = qr.load(out, backend="torch", device="cpu", variant=variant)
        theirs = transformers.AutoModelForCausalLM.from_pretrained(out, variant=variant)
        assert error(logits(ours), logits(model)) < 1e-5
        assert error(logits(theirs), logits(model)) < 1e-5


@pytest.mark.parametrize(
    ("flag", "first", "second"), [(None, None, "int8"), ("wint4", "a", "b"), ("wint4", "a", None)]
)
def test_a_variant_that_would_make_another_unreadable_is_refused(flag, first, second, source, out):
    load(source, flag).save_pretrained(out, variant=first)
    before = tree_of(out)
    with pytest.raises(qr.QuantizationError, match="variants share one config.json"):
        load(source, "wint8").save_pretrained(out, variant=second)
    assert tree_of(out) == before


def test_unbuilt_tensors_come_from_the_variant_that_was_loaded(source, out):
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    state = model.state_dict() | {"mtp.gain": torch.ones(4)}
    model.save_pretrained(source, variant="ema", state_dict=state)
    qr.save(qr.load(source, "wint8", backend="torch", device="cpu", variant="ema"), out)
    assert tensors_of(out)["mtp.gain"].tolist() == [1, 1, 1, 1]


@pytest.fixture
def hub(monkeypatch):
    library = pytest.importorskip("huggingface_hub")
    api = mock.create_autospec(library.HfApi)
    api.return_value.create_repo.return_value.repo_id = "someone/out"
    monkeypatch.setattr(library, "HfApi", api)
    return api


@pytest.mark.parametrize("has_card", [False, True])
def test_a_save_uploads_only_its_own_files(has_card, hub, source, out, tmp_path):
    api = hub.return_value
    api.file_exists.return_value = has_card
    (source / "README.md").write_text("A card")
    out.mkdir()
    (out / "notes.txt").write_text("private")
    model = load(source, "wint8")
    model.save_pretrained(out, push_to_hub=True, private=True, token="t", commit_message="Hello")
    hub.assert_called_once_with(token="t")
    api.create_repo.assert_called_once_with("out", private=True, exist_ok=True)
    (repo, files), options = api.create_commit.call_args
    assert (repo, options["commit_message"]) == ("someone/out", "Hello")
    (uploaded := tmp_path / "uploaded").mkdir()
    for file in files:
        shutil.copy(file.path_or_fileobj, uploaded / file.path_in_repo)
    assert_comes_back(model, uploaded)
    left_out = {"notes.txt", ".qregistry-files.json", *(["README.md"] if has_card else [])}
    assert tree_of(out).keys() - tree_of(uploaded).keys() == left_out


def test_a_failed_upload_leaves_the_checkpoint(hub, out):
    hub.return_value.create_repo.side_effect = OSError("401 Unauthorized")
    model = qr.quantize(tiny_model(), "wint8")
    with pytest.raises(qr.QuantizationError, match="written, but not uploaded: 401"):
        model.save_pretrained(out, push_to_hub=True, repo_id="someone/model")
    assert_comes_back(model, out)


def test_push_to_hub_uploads_a_checkpoint(out, monkeypatch):
    model = qr.quantize(tiny_model(), "wint8")
    for name in ("hf_api", "create_and_tag_model_card"):
        monkeypatch.setattr(transformers.utils.hub, name, mock.Mock())
    model._upload_modified_files = lambda folder, *_, **__: shutil.copytree(folder, out)
    model.push_to_hub("someone/model")
    assert_comes_back(model, out)


def test_a_save_whose_reader_would_skip_the_layers_is_refused(out):
    class Net(torch.nn.Sequential, pytest.importorskip("huggingface_hub").PyTorchModelHubMixin):
        pass

    with pytest.raises(qr.QuantizationError, match="save with qregistry.save"):
        qr.quantize(Net(torch.nn.Linear(64, 16)), "wint8").save_pretrained(out)


def lora():
    peft = pytest.importorskip("peft")
    return peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)


def test_with_an_adapter_save_pretrained_writes_what_transformers_does(source, out, tmp_path):
    model, plain = load(source, "wint8"), load(source)
    for each, folder in ((model, out), (plain, tmp_path / "plain")):
        each.add_adapter(lora())
        each.save_pretrained(folder)
    assert tree_of(out).keys() == tree_of(tmp_path / "plain").keys()
    back = load(source, "wint8")
    back.load_adapter(str(out))
    assert error(logits(back), logits(model)) < 1e-5


@pytest.mark.parametrize("wrapped", [False, True])
def test_save_writes_a_model_with_its_adapter(wrapped, source, out):
    model = load(source, "wint8")
    if wrapped:
        model = pytest.importorskip("peft").get_peft_model(model, lora())
    else:
        model.add_adapter(lora())
    qr.save(model, out)
    assert_comes_back(model, out)


def test_an_adapter_that_nothing_would_load_is_refused(out):
    model = qr.quantize(tiny_model(), "wint8")
    pytest.importorskip("peft").inject_adapter_in_model(lora(), model)
    with pytest.raises(qr.QuantizationError, match="holds an adapter"):
        model.save_pretrained(out)


def test_a_copy_saves_itself_and_a_deleted_model_is_freed_at_once(source, out):
    model = qr.quantize(tiny_model(), "wint8")
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        twin.model.norm.weight.data += 1
        twin.save_pretrained(out)
        assert_comes_back(twin, out)
    gc.disable()
    try:
        model.save_pretrained(out)
        alive = [weakref.ref(model), weakref.ref(model.model.layers[0].mlp.up_proj)]
        del model
        assert [each() for each in alive] == [None, None]
    finally:
        gc.enable()
