"""ERNIE 4.5 VL as Baidu publishes it for Paddle, against transformers' class on its own files."""

import copy
import json
import re

import numpy as np
import pytest

import qregistry as qr
from architectures.catalog import ARCHITECTURES
from qregistry.loading.state import quantized_layers
from support import error, read_tensors, write_checkpoint

torch = pytest.importorskip("torch")

IMAGE_TOKEN = 159
CONFIG = {
    "architectures": ["Ernie4_5_VLMoeForConditionalGeneration"],
    "model_type": "ernie4_5_moe_vl",
    "torch_dtype": "float32",
    "vocab_size": 160,
    "hidden_size": 128,
    "intermediate_size": 384,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000,
    "freq_allocation": 4,
    "tie_word_embeddings": True,
    "im_patch_id": IMAGE_TOKEN,
    "moe_num_experts": [4, 4],
    "moe_intermediate_size": [128, 64],
    "moe_k": 2,
    "moe_num_shared_experts": 2,
    "moe_layer_start_index": [1, 1],
    "moe_layer_end_index": [3, 2],
    "moe_layer_interval": 1,
    "spatial_conv_size": 2,
    "temporal_conv_size": 2,
    "vision_config": {"depth": 1, "hidden_size": 128, "mlp_ratio": 3}
    | {"num_heads": 4, "patch_size": 8},
}
FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "up_gate_proj": ("gate_proj", "up_proj")}


def in_paddles_layout(tensors):
    """The routers and the token table lie alike in both."""
    for fused, parts in FUSED.items():
        for name in [name for name in tensors if name.endswith(f".{parts[0]}.weight")]:
            weights = [tensors.pop(name.replace(parts[0], part)) for part in parts]
            tensors[name.replace(parts[0], fused)] = np.concatenate(weights)
    is_linear = re.compile(r"(?<!gate)(?<!embed_tokens)\.weight$").search
    return {
        re.sub(r"^model\.", "ernie.", name): each.T.copy() if is_linear(name) else each
        for name, each in tensors.items()
    }


@pytest.fixture(scope="module")
def model():
    model = ARCHITECTURES["ernie4_5_vl_moe"].build()
    model.config.image_token_id = IMAGE_TOKEN
    for name, parameter in model.named_parameters():
        if "moe" in name:
            parameter.data.normal_(0, 0.1)
    return model


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("paddle")
    model.save_pretrained(folder)
    tensors = in_paddles_layout(read_tensors(folder / "model.safetensors"))
    assert tensors["ernie.layers.1.mlp.experts.7.up_gate_proj.weight"].shape == (128, 128)
    assert tensors["ernie.layers.1.mlp.gate.weight_1"].shape == (128, 4)
    return write_checkpoint(folder, CONFIG, tensors)


@torch.no_grad()
def logits(model):
    ids = torch.tensor([[3, 4, *[IMAGE_TOKEN] * 4, 5, 6]])
    kinds = (ids == IMAGE_TOKEN).int()
    return model(
        input_ids=ids,
        pixel_values=torch.randn(16, 3 * 8 * 8, generator=torch.Generator().manual_seed(0)),
        image_grid_thw=torch.tensor([[1, 4, 4]]),
        mm_token_type_ids=kinds,
        moe_mm_token_type_ids=kinds,
    ).logits


def load(folder, *flag):
    return qr.load(folder, *flag, backend="torch", device="cpu", activations="a16")


def test_float_weights_give_the_same_logits_for_an_image(model, folder):
    assert error(logits(load(folder)), logits(model)) < 1e-5


@pytest.mark.parametrize(
    ("format", "skip"), [("fastdeploy", ["experts"]), ("compressed-tensors", [])]
)
def test_every_route_gives_the_same_quantized_model(format, skip, model, folder, cli, tmp_path):
    spec = {"quantization": "wint8", "algorithm": "rtn", "skip": skip}
    live = qr.quantize(copy.deepcopy(model), spec, activations="a16")
    loaded = load(folder, spec)
    qr.save(loaded, tmp_path / "saved", format=format)
    options = "-q", json.dumps(spec), "--format", format
    code, _, messages = cli("quantize", folder, *options, "-o", tmp_path / "written")
    assert code == 0, messages
    for each in (loaded, load(tmp_path / "saved"), load(tmp_path / "written")):
        assert dict(quantized_layers(each)).keys() == dict(quantized_layers(live)).keys()
        assert error(logits(each), logits(live)) < 1e-5
