"""A checkpoint that disagrees with its config.json is refused in our own words."""

import json

import pytest

import qregistry as qr
from support import tiny_model

torch = pytest.importorskip("torch")


@pytest.mark.parametrize(("stored", "flag"), [(None, None), (None, "wint8"), ("wint8", None)])
def test_a_misshapen_bias_is_named(tmp_path, stored, flag):
    from safetensors.torch import load, save_file

    qr.quantize(tiny_model("qwen2"), stored).save_pretrained(tmp_path)
    file = tmp_path / "model.safetensors"
    bias = {"model.layers.0.self_attn.q_proj.bias": torch.ones(1)}
    save_file(load(file.read_bytes()) | bias, file, {"format": "pt"})
    with pytest.raises(qr.QuantizationError, match=r"0.self_attn.q_proj.bias .*\[1\].*\[128\]"):
        qr.load(tmp_path, flag)


@pytest.mark.parametrize("key", ["num_hidden_layers", "rms_norm_eps", "initializer_range"])
def test_a_number_in_quotes_is_named(tmp_path, key):
    tiny_model().save_pretrained(tmp_path)
    file = tmp_path / "config.json"
    config = json.loads(file.read_text())
    file.write_text(json.dumps(config | {key: str(config[key])}))
    with pytest.raises(qr.QuantizationError, match=f"config.json.*{key}"):
        qr.load(tmp_path, "wint8")
