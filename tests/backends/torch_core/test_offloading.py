"""Quantized models under accelerate's CPU and disk offloading."""

from pathlib import Path

import pytest

import qregistry as qr
from qregistry.loading.library import language_library
from qregistry.loading.state import quantized_layers
from support import DATA, MOE_MODELS, error, tiny_model

torch = pytest.importorskip("torch")
accelerate = pytest.importorskip("accelerate")

IDS = torch.tensor([[3, 14, 15, 92, 65]])
SPEC = {"quantization": "wint4", "rules": {"embed_tokens": "wint8"}}
OTHERS = ("model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head")


def float_model(model_type):
    return tiny_model(model_type, **MOE_MODELS.get(model_type, {}))


def logits(model, device="cpu"):
    with torch.no_grad():
        return model(IDS.to(device)).logits.cpu()


def second_block_on(place, main="cpu"):
    return dict.fromkeys(OTHERS, main) | {"model.layers.1": place}


def mapped_from(folder, block):
    """For each packed layer, whether its codes lie in a mapping of a file in the folder."""
    lines = [
        line for line in Path("/proc/self/maps").read_text().splitlines() if str(folder) in line
    ]
    ranges = [range(*(int(end, 16) for end in line.split()[0].split("-"))) for line in lines]
    layers = [layer for _, layer in quantized_layers(block)]
    return {any(layer.codes.data_ptr() in each for each in ranges) for layer in layers}


@pytest.mark.parametrize("offload_buffers", [False, True])
@pytest.mark.parametrize("model_type", ["llama", "gpt_oss"])
def test_load_leaves_packed_weights_on_disk(tmp_path, model_type, offload_buffers):
    float_model(model_type).save_pretrained(tmp_path / "float")
    expected = logits(qr.load(tmp_path / "float", SPEC, device="cpu"))
    options = {"offload_folder": tmp_path / "offload", "offload_buffers": offload_buffers}
    model = qr.load(tmp_path / "float", SPEC, device_map=second_block_on("disk"), **options)
    assert torch.equal(logits(model), expected) and torch.equal(logits(model), expected)
    assert mapped_from(tmp_path / "offload", model.model.layers[0]) == {False}
    assert mapped_from(tmp_path / "offload", model.model.layers[1]) == {True}


def test_a_stored_checkpoint_in_activation_order_runs_wholly_from_disk(tmp_path):
    folder = next((DATA / "checkpoints").glob("gptq*act*"))
    model = qr.load(folder, device_map={"": "disk"}, offload_folder=tmp_path, offload_buffers=True)
    whole = qr.load(folder, device="cpu")
    assert torch.equal(logits(model), logits(whole))
    assert mapped_from(tmp_path, model) == {True}
    found, expected = [], []
    language_library(model).generate(model, [3, 4], 3, found.append)
    language_library(model).generate(whole, [3, 4], 3, expected.append)
    assert found == expected


OFFLOADS = {
    "dispatch": lambda model, folder, **options: accelerate.dispatch_model(
        model, second_block_on("disk"), offload_dir=folder, **options
    ),
    "cpu": lambda model, folder, **options: accelerate.cpu_offload(model, **options),
    "disk": lambda model, folder, **options: accelerate.disk_offload(model, folder, **options),
}


@pytest.mark.parametrize("offload_buffers", [False, True])
@pytest.mark.parametrize("how", OFFLOADS)
def test_accelerate_offloads_a_quantized_model_and_restores_it(tmp_path, how, offload_buffers):
    model = qr.quantize(float_model("mixtral"), SPEC)
    expected = logits(model)
    OFFLOADS[how](model, tmp_path, offload_buffers=offload_buffers)
    assert torch.equal(logits(model), expected)
    assert mapped_from(tmp_path, model.model.layers[1]) == {how != "cpu"}
    accelerate.hooks.remove_hook_from_module(model, recurse=True)
    assert torch.equal(logits(model), expected)


def test_an_offloaded_layer_can_be_updated(tmp_path):
    model = OFFLOADS["disk"](qr.quantize(float_model("llama"), "wint8"), tmp_path)
    weight, x = torch.randn(128, 128), torch.randn(2, 128)
    qr.update_weights(model, {"model.layers.1.self_attn.q_proj.weight": weight})
    layer = model.model.layers[1].self_attn.q_proj
    assert error(layer(x), x @ weight.T) < 0.01
    accelerate.hooks.remove_hook_from_module(model, recurse=True)
    assert error(layer(x), x @ weight.T) < 0.01
