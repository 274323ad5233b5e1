"""Which files of a folder are its weights. transformers and diffusers are the oracles."""

import json
import os
import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file

import qregistry as qr
from qregistry.checkpoint import Checkpoint
from qregistry.loading import Plan, completeness
from qregistry.naming.families import FAMILIES
from support import CHECKPOINTS, DATA, MOE_MODELS, error, read_tensors, tiny_model, write_checkpoint

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

DECODERS = [name for family in FAMILIES if family.block for name in family.model_types]

UP = "model.layers.0.mlp.up_proj"


def logits(model):
    with torch.no_grad():
        return model(torch.arange(3, 11)[None]).logits


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """A float model with a tokenizer."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    folder = tmp_path_factory.mktemp("original")
    tiny_model().save_pretrained(folder)
    words = Tokenizer(models.WordLevel({f"é{i}": i for i in range(160)}, "é0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    return folder


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("{}")


@pytest.mark.parametrize("zipped", [True, False])
def test_a_torch_pickle_is_read_as_torch_reads_it(zipped, tmp_path):
    whole = torch.randn(6, 8)
    state = torch.nn.Linear(3, 2).state_dict() | {
        "view": whole[2:4],
        "transposed": whole.T,
        "parameter": torch.nn.Parameter(whole.bfloat16()),
        "expanded": torch.arange(4).expand(2, 4),
        "scalar": torch.tensor(True),
        "empty": torch.zeros(0, 3),
    }
    if zipped:
        state["fp8"] = whole.to(torch.float8_e4m3fn)
    torch.save(state, tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    tensors = Checkpoint.of(tmp_path).tensors
    assert tensors.keys() == state.keys()
    for name, tensor in state.items():
        assert f"torch.{tensors[name].dtype}" == str(tensor.dtype)
        assert np.array_equal(tensors[name].read().astype("f4"), tensor.detach().float())


def test_a_torch_pickle_runs_no_code_and_is_not_read_past_its_end(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    path = tmp_path / "pytorch_model.bin"
    torch.save({"weight": MakesAFolder()}, path)
    with pytest.raises(qr.QuantizationError, match="asks to run .*mkdir"):
        Checkpoint.of(tmp_path)
    assert not (tmp_path / "made").exists()
    torch.save({"weight": torch.ones(64, 64)}, path, _use_new_zipfile_serialization=False)
    path.write_bytes(path.read_bytes()[:-4])
    with pytest.raises(qr.QuantizationError, match="truncated"):
        Checkpoint.of(tmp_path)


def test_other_files_are_all_but_the_weights_and_their_copies(tmp_path):
    kept = ["tokenizer.model", "adapter_config.json", "adapter_model.safetensors", "modeling_x.py"]
    kept += ["sparse_linear.pt", "1_Pooling/config.json", "2_Dense/model.safetensors", "LICENSE"]
    copies = ["consolidated.safetensors", "pytorch_model.bin.index.json", "model.fp16.safetensors"]
    copies += ["pytorch_model-00001-of-00002.bin", "model.safetensors.index.fp16.json", "a.gguf"]
    copies += ["original/params.json", "checkpoint-5/rng_state.pth", "int4/tokenizer.json"]
    touch(tmp_path, *kept, *copies, ".git/HEAD", "hf_quant_config.json", "__pycache__/x.pyc")
    for folder in (tmp_path, tmp_path / "int4"):
        (folder / "config.json").write_text(json.dumps({"model_type": "llama"}))
    save_file({"weight": np.ones(1)}, tmp_path / "model.safetensors")
    assert set(Checkpoint.of(tmp_path).other_files()) == {tmp_path / name for name in kept}


def quantize(cli, folder):
    out = folder.parent / "out"
    code, _, message = cli("quantize", folder, "-q", "wint8", "-o", out)
    assert code == 0, message
    return out


@pytest.mark.parametrize("stray", ["ema_model.safetensors", "model.fp16.safetensors"])
def test_every_command_reads_the_weights_that_transformers_reads(stray, folder, cli):
    (folder / "model.safetensors").rename(folder / stray)
    state = {name: 2 * tensor for name, tensor in tiny_model().state_dict().items()}
    torch.save(state, folder / "pytorch_model.bin")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder)
    assert np.array_equal(qr.read_weight(folder, UP), theirs.get_submodule(UP).weight.detach())
    expected, out = logits(qr.quantize(theirs, "wint8")), quantize(cli, folder)
    assert error(logits(qr.load(folder, "wint8")), expected) < 1e-5
    assert error(logits(qr.load(out)), expected) < 1e-5
    assert not (out / stray).exists()


def test_a_variant_is_read_when_it_is_asked_for_or_is_alone(folder):
    other = tiny_model(initializer_range=0.05)
    other.save_pretrained(folder, variant="ema", max_shard_size="500KB")
    expected = logits(qr.quantize(other, "wint8"))
    assert error(logits(qr.load(folder, "wint8", variant="ema")), expected) < 1e-5
    (folder / "model.safetensors").unlink()
    assert error(logits(qr.load(folder, "wint8")), expected) < 1e-5


def test_an_adapter_in_the_folder_is_applied_or_refused(folder, cli):
    peft = pytest.importorskip("peft")
    settings = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(tiny_model(), settings)
    adapted.save_pretrained(folder)
    assert error(logits(tiny_model()), logits(adapted)) > 0.2
    for model in (qr.load(folder, "wint8"), qr.load(quantize(cli, folder))):
        assert error(logits(model), logits(adapted)) < 0.03
    with pytest.raises(qr.QuantizationError, match="holds an adapter"):
        qr.load_weights(tiny_model(), folder)


def without(folder, *names):
    tensors = read_tensors(folder / "model.safetensors")
    left = {name: array for name, array in tensors.items() if not name.startswith(names)}
    assert len(left) < len(tensors)
    return write_checkpoint(folder, json.loads((folder / "config.json").read_text()), left)


def check_complete(folder):
    completeness.check_complete(Plan(Checkpoint.of(folder), None))


@pytest.mark.parametrize("family", [*DECODERS, "gemma2", "gpt_oss"])
def test_each_missing_tensor_is_found(family, tmp_path, monkeypatch):
    model = tiny_model(family, attention_bias=True, **MOE_MODELS.get(family, {}))
    model.save_pretrained(tmp_path)
    check_complete(tmp_path)
    whole = Checkpoint.of(tmp_path)
    names = sorted(whole.tensors)
    if family in DECODERS:
        monkeypatch.setattr(completeness, "_missing_from_model", lambda _: None)  # no framework
    else:
        names = names[::7]  # each builds the model
    for name in names:
        checkpoint = Checkpoint.of(tmp_path)
        checkpoint.tensors = {key: h for key, h in whole.tensors.items() if key != name}
        with pytest.raises(qr.QuantizationError, match="has no tensor for"):
            completeness.check_complete(Plan(checkpoint, None))


def test_the_reference_checkpoints_lack_nothing():
    for name in CHECKPOINTS:
        checkpoint = Checkpoint.of(DATA / "checkpoints" / name)
        completeness.check_complete(Plan(checkpoint, qr.resolve(None, checkpoint)))


def test_without_a_framework_an_odd_block_of_another_family_draws_a_warning(tmp_path, monkeypatch):
    tiny_model("gemma2").save_pretrained(tmp_path)
    monkeypatch.setattr(completeness, "_missing_from_model", lambda _: None)
    with pytest.warns(qr.QuantizationWarning, match="layers.0.mlp.up_proj.weight, although"):
        check_complete(without(tmp_path, UP))


def test_quantize_refuses_a_source_with_a_missing_weight(folder, tmp_path, cli):
    code, _, message = cli("quantize", without(folder, UP), "-q", "wint8", "-o", tmp_path / "out")
    assert code == 2 and f"{UP}.weight" in message


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_windows_editors_save_it_gives_the_same_text(encoding, folder, original, cli):
    expected = qr.generate(original, "é5 é6", 4, quantization="wint8")
    for path in folder.glob("*.json"):
        path.write_text(path.read_text("utf-8"), encoding, newline="\r\n")
    assert cli("explain", folder)[0] == 0
    assert qr.generate(folder, "é5 é6", 4, quantization="wint8") == expected
    assert qr.generate(quantize(cli, folder), "é5 é6", 4) == expected


@pytest.mark.parametrize("name", ["config", "generation_config", "tokenizer_config", "tokenizer"])
def test_a_damaged_json_file_is_named(name, folder):
    (folder / f"{name}.json").write_text('{"a": 1,}')
    with pytest.raises(qr.QuantizationError, match=f"/{name}.json: the JSON does not parse"):
        qr.generate(folder, "é5", 1)


def test_home_and_relative_paths_outlive_a_change_of_folder(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "flag.yaml").write_text("quantization: wint8")
    model = qr.load("model", "~/flag.yaml")
    monkeypatch.chdir("/")
    expected = qr.generate(model, "é5", 2)
    assert qr.generate("~/model", "é5", 2, quantization="wint8", tokenizer="~/model") == expected


def test_generate_refuses_keywords_that_a_loaded_model_cannot_use(original):
    with pytest.raises(qr.QuantizationError, match="num_beams, quantization"):
        qr.generate(qr.load(original), "é5", num_beams=2, quantization="wint4")
