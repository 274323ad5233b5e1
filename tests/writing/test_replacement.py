"""Whose files an overwrite removes, and which files of the source come along."""

import errno
import os

import numpy as np
import pytest

import qregistry as qr
from qregistry.checkpoint import Checkpoint
from qregistry.writing import output
from qregistry.writing.from_files import placer
from support import DATA, read_tensors, write_checkpoint
from written import assert_same_weights, tree_of, weights_of

EXTRAS = {
    "modules.json": "[]",
    "1_Pooling/config.json": "{}",
    "2_Dense/model.safetensors": "a part of the model",
    "normalizer.json": "{}",
    "chat_template.jinja": "template",
    "LICENSE": "the model's licence",
    "anything.dat": "data",
}


def put(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def texts(folder, names):
    return {name: (folder / name).read_text() for name in names if (folder / name).exists()}


@pytest.fixture
def overwrite(run, tmp_path):
    def quantize(source, out=tmp_path / "out"):
        return run("quantize", source, "-q", "wint8", "-o", out, "--overwrite")

    return quantize


def test_all_files_but_copies_of_the_weights_come_along(llama, overwrite, tmp_path):
    copies = {"pytorch_model.bin": "float", "onnx/model.onnx": "float"}
    overwrite(put(llama(), EXTRAS | copies))
    assert texts(tmp_path / "out", EXTRAS | copies) == EXTRAS


def test_nothing_of_the_previous_model_survives(llama, overwrite, tmp_path):
    overwrite(put(llama("first"), EXTRAS))
    mine = {"notes.txt": "mine", "training_args.bin": "Trainer's", "runs/log": "Trainer's"}
    put(tmp_path / "out", mine)
    second = llama("second", 1)
    (second / "generation_config.json").unlink()
    overwrite(second)
    overwrite(second, put(tmp_path / "fresh", mine))
    assert tree_of(tmp_path / "out") == tree_of(tmp_path / "fresh")
    assert not (tmp_path / "out" / "1_Pooling").exists()


def test_another_programs_checkpoint_is_known_by_its_names(llama, overwrite, tmp_path):
    stale = ("chat_template.jinja", "vocab.txt", "pytorch_model.bin", "adapter_config.json")
    mine = {"README.md": "mine", "ema_model.safetensors": "mine", "vocabulary_notes.txt": "mine"}
    out = put(llama("out", 1), dict.fromkeys(stale, "{}") | mine)
    assert "keeps its own README.md" in overwrite(put(llama(), {"README.md": "card"}))
    assert texts(out, [*stale, *mine]) == mine


def test_a_tokenizer_of_the_users_stays_unless_it_is_another_models(llama, overwrite, tmp_path):
    source, out = put(llama(), {"vocab.txt": "words"}), tmp_path / "out"
    overwrite(source, put(tmp_path / "first", {"tokenizer.json": "mine"}))
    assert texts(tmp_path / "first", ["tokenizer.json", "vocab.txt"]) == {"tokenizer.json": "mine"}
    overwrite(source)
    mine = {"tokenizer.json": "with more tokens", "added_tokens.json": "more tokens"}
    put(out, mine)
    overwrite(source)
    assert texts(out, mine) == mine
    overwrite(put(llama("other", 1), {"tokenizer.json": "other"}))
    assert texts(out, [*mine, "vocab.txt"]) == {"tokenizer.json": "other"}


@pytest.mark.parametrize(
    "mine",
    [
        {"out/config.json": '{"port": 80}'},
        {"out/config.json": "no JSON"},
        {"out/adapter_config.json": "{}"},
        {"out.partial/ready/notes.txt": "mine"},
    ],
    ids=str,
)
def test_files_of_no_checkpoint_are_never_replaced(mine, llama, cli, tmp_path):
    source = llama()
    before = tree_of(put(tmp_path, mine))
    code, _, err = cli("quantize", source, "-q", "wint8", "-o", tmp_path / "out", "--overwrite")
    assert (code, "is in the way" in err) == (2, True)
    assert tree_of(tmp_path) == before


def test_a_source_of_links_into_the_output_is_refused(llama, cli, overwrite, tmp_path):
    original, links = llama(), tmp_path / "links"
    links.mkdir()
    for path in original.iterdir():
        (links / path.name).symlink_to(f"../float/{path.name}")
    before = tree_of(original)
    assert (
        "is the source" in cli("quantize", links, "-q", "wint8", "-o", original, "--overwrite")[2]
    )
    overwrite(original, links)  # only the links are replaced
    assert tree_of(original) == before


def test_an_output_inside_the_source_is_not_carried_into_itself(llama, overwrite):
    source = llama()
    overwrite(source, put(source / "int8", {"notes.txt": "mine"}))
    assert not (source / "int8" / "int8").exists()


def test_a_tilde_is_the_home_folder(llama, overwrite, framework, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    overwrite(llama(), "~/files")
    qr.save(qr.quantize(framework.linear(np.ones((16, 64))), "wint8"), "~/live")
    assert {path.parent.name for path in tmp_path.glob("home/*/config.json")} == {"files", "live"}


@pytest.mark.gpu
def test_torch_works_on_the_gpu_where_it_can_and_else_cupy(monkeypatch):
    torch, cupy = pytest.importorskip("torch"), pytest.importorskip("cupy")
    assert placer("cuda")(np.ones(4, np.float32)).is_cuda
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert isinstance(placer("cuda")(np.ones(4, np.float32)), cupy.ndarray)


def test_shards_converted_under_another_flag_are_not_reused(run, cli, rng, tmp_path, monkeypatch):
    layer = {
        "quant_weight": rng.integers(-127, 127, (64, 128), dtype=np.int8),
        "weight_scale": np.ones(64, np.float16),
    }
    tensors = {f"layers.{i}.fc.{name}": array for i in range(3) for name, array in layer.items()}
    config = {"quantization_config": {"quantization": "wint8"}}
    source, out = write_checkpoint(tmp_path / "in", config, tensors), tmp_path / "out"
    command = ("convert", source, "--format", "qregistry", "--shard-size", "9kB", "-o", out)

    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(output, "_assemble", full)
        assert "go on from the finished shards" in cli(*command)[2]
    run(*command, "-q", {"arch": 70})
    assert_same_weights(weights_of(out), weights_of(source, {"arch": 70}))


@pytest.mark.parametrize("name", ["ct-w4a16", "fp8-block-qwen3-moe"])
def test_quantized_blocks_past_the_last_are_saved(name, tmp_path):
    pytest.importorskip("torch")
    config = Checkpoint.of(DATA / "checkpoints" / name).config
    tensors = read_tensors(DATA / "checkpoints" / name / "model.safetensors")
    extra = f"layers.{config['num_hidden_layers']}."
    tensors |= {key.replace("layers.0.", extra): t for key, t in tensors.items()}
    source = write_checkpoint(tmp_path / "in", config, tensors)
    qr.save(qr.load(source, backend="torch", device="cpu"), tmp_path / "out")
    assert read_tensors(tmp_path / "out" / "model.safetensors").keys() == tensors.keys()
    assert_same_weights(weights_of(tmp_path / "out"), weights_of(source))
