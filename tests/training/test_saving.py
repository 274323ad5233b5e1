"""A trained model's checkpoint holds the weights of its forward pass."""

import json

import ml_dtypes
import numpy as np
import pytest

import qregistry as qr
from qregistry.training import prepare, trainable_layers
from support import DATA, child, error, read_tensors, tiny_model, to_numpy

VECTORS = read_tensors(DATA / "vectors" / "nvfp4_training.safetensors")


def used_weight(layer, tensor):
    """What the forward pass multiplies by. The inputs, 21 times the identity, have exact codes."""
    x = np.eye(layer.matmuls.k, dtype="f4")
    seen, scale = (
        layer.matmuls.input_amax,
        1 if layer.matmuls.params.x_quantizer.pow_2_scales else 21,
    )
    weight = to_numpy(layer(tensor(x * scale)) - layer(tensor(x * 0))).T / scale
    layer.matmuls.input_amax = seen
    return weight


@pytest.mark.parametrize(("recipe", "setting"), [(6010, "t1x16"), (9003, "t16x16")])
def test_the_bytes_are_the_references(framework, recipe, setting, tmp_path):
    model = prepare(framework.tree({"fc": framework.linear(VECTORS["edge/input"])}), recipe)
    for size in (3, 7, np.inf, 5):
        model.fc(framework.tensor(np.full((2, 64), size, "f4")))
    qr.save(model, tmp_path, format="modelopt")
    saved = read_tensors(tmp_path / "model.safetensors")
    codes, scales, amax = (VECTORS[f"edge/{setting}/row_{n}"] for n in ("codes", "scales", "amax"))
    assert np.array_equal(saved["fc.weight"], codes)
    assert saved["fc.weight_scale"].dtype == ml_dtypes.float8_e4m3fn
    assert np.array_equal(saved["fc.weight_scale"].view("u1"), scales)
    assert saved["fc.weight_scale_2"] == amax / np.float32(2688)
    assert saved["fc.input_scale"] == np.float32(7) / np.float32(2688)
    assert error(qr.read_weight(tmp_path, "fc"), used_weight(model.fc, framework.tensor)) < 1e-7


def trained(recipe, name="llama", **settings):
    torch = pytest.importorskip("torch")
    model = prepare(tiny_model(name, **settings), recipe)
    optimizer, ids = torch.optim.AdamW(model.parameters(), 1e-3), torch.arange(3, 35)[None]

    def step():
        loss = model(ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    step()
    return torch, model, step


def assert_loads_as_trained(torch, model, folder):
    loaded = qr.load(folder, device="cpu", dtype="float32")
    for name, layer in trainable_layers(model):
        assert (
            error(loaded.get_submodule(name).dequantize(), used_weight(layer, torch.tensor)) < 1e-6
        )
    return loaded


def test_a_transformer_saves_and_trains_on(tmp_path):
    torch, model, step = trained({"recipe": "nvfp4", "layers": {-1: "skip"}})
    _, _, undisturbed = trained({"recipe": "nvfp4", "layers": {-1: "skip"}})
    qr.save(model, tmp_path)
    block = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    assert (block["quant_method"], block["quant_algo"]) == ("modelopt", "NVFP4")
    saved = read_tensors(tmp_path / "model.safetensors")
    assert (
        len({saved[f"model.layers.0.self_attn.{p}_proj.weight_scale_2"].item() for p in "qkv"}) == 1
    )
    loaded = assert_loads_as_trained(torch, model, tmp_path)
    assert torch.equal(
        loaded.model.layers[1].mlp.up_proj.weight, model.model.layers[1].mlp.up_proj.weight
    )
    assert [step(), step()] == [undisturbed(), undisturbed()]


def test_modelopt_decodes_the_same_weight(tmp_path):
    qtensor = pytest.importorskip("modelopt.torch.quantization.qtensor")
    load_file = pytest.importorskip("safetensors.torch").load_file
    torch, model, _ = trained(9003, num_hidden_layers=1)
    with pytest.warns(qr.QuantizationWarning, match="different NVFP4 second scales"):
        qr.save(model, tmp_path, format="modelopt")
    saved = load_file(tmp_path / "model.safetensors")
    for name, layer in trainable_layers(model):
        packed = qtensor.NVFP4QTensor(layer.weight.shape, torch.float32, saved[f"{name}.weight"])
        scale, second = saved[f"{name}.weight_scale"], saved[f"{name}.weight_scale_2"]
        found = packed.dequantize(scale=scale, double_scale=second, block_sizes={-1: 16})
        assert error(found, used_weight(layer, torch.tensor)) < 1e-7


@pytest.mark.filterwarnings("ignore:this is saved in the format qregistry")
@pytest.mark.parametrize(
    ("recipe", "name"),
    [
        ("mxfp4", "llama"),
        ("nvfp4", "gpt2"),
        ({"recipe": "nvfp4", "rules": {"lm_head": "nvfp4"}}, "llama"),
    ],
    ids=["mxfp4", "conv1d", "tied head"],
)
def test_other_layers_and_tiles(recipe, name, tmp_path):
    torch, model, _ = trained(recipe, name, num_hidden_layers=1, tie_word_embeddings=True)
    qr.save(model, tmp_path)
    loaded = assert_loads_as_trained(torch, model, tmp_path)
    assert torch.equal(loaded.get_input_embeddings().weight, model.get_input_embeddings().weight)


def test_a_model_that_never_ran_has_no_input_scale(framework, tmp_path):
    model = prepare(framework.tree({"fc": framework.linear(np.zeros((16, 32)))}), 6010)
    with pytest.warns(qr.QuantizationWarning, match="no calibrated scale"):
        qr.save(model, tmp_path, format="modelopt")
    assert not qr.read_weight(tmp_path, "fc").any()


@pytest.mark.parametrize(
    "recipe", ["nvfp4", 6010, {"w_quantizer": {"quant_tile_shape": [1, 32], "pow_2_scales": True}}]
)
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_diverged_model_is_refused(recipe, bad, framework, tmp_path):
    model = prepare(framework.tree({"fc": framework.linear(np.full((16, 32), bad))}), recipe)
    model.fc(framework.tensor(np.ones((1, 32), "f4")))
    with pytest.raises(qr.QuantizationError, match="fc: NaN or infinity"):
        qr.save(model, tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_a_paddleformers_model_trains_and_saves(tmp_path):
    paddle, formers = (
        pytest.importorskip("paddle"),
        pytest.importorskip("paddleformers.transformers"),
    )
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "vocab_size": 64}
    config = formers.LlamaConfig(num_attention_heads=2, num_key_value_heads=1, head_dim=32, **sizes)
    config.fuse_rms_norm = config.fuse_swiglu = False  # those kernels need a GPU
    model, ids = prepare(formers.LlamaForCausalLM(config), "nvfp4"), paddle.arange(32)[None]
    optimizer, losses = paddle.optimizer.AdamW(3e-3, parameters=model.parameters()), []
    for _ in range(5):
        loss = paddle.nn.functional.cross_entropy(model(ids, return_dict=True).logits, ids)
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        losses.append(loss.item())
    assert losses[-1] < losses[0] - 0.5
    qr.save(model, tmp_path, format="modelopt")
    loaded = qr.load(tmp_path, backend="paddle", device="cpu", dtype="float32")
    for name, layer in trainable_layers(model):
        assert error(child(loaded, name).dequantize(), used_weight(layer, paddle.to_tensor)) < 1e-6
