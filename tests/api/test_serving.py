"""`WeightStream` translates the tensors that a serving engine reads by itself."""

import ml_dtypes
import numpy as np
import pytest

import qregistry as qr
from support import DATA, write_checkpoint

torch = pytest.importorskip("torch")
load_file = pytest.importorskip("safetensors.torch").load_file

LAYER = "model.layers.0"


def opened(name, *layers):
    folder = DATA / "checkpoints" / name
    stream = qr.WeightStream(folder, None, torch.empty(0))
    for layer in layers:
        assert stream.claim(f"{LAYER}.{layer}")
    return folder, stream, load_file(folder / "model.safetensors")


def translated(stream, tensors):
    return dict(pair for item in tensors.items() for pair in stream.translate(*item))


@pytest.mark.parametrize("name", ["gptq-int4-desc-act", "fp8-block-qwen3-moe", "gptoss-mxfp4"])
def test_stored_tensors_become_whole_weights(name):
    folder, stream, tensors = opened(name)
    found = translated(stream, tensors).values()
    pending = [each for each in found if isinstance(each, qr.PendingWeight)]
    assert [each.name for each in pending] and {each.name for each in pending} == {
        *stream.unclaimed()
    }
    for each in (pending[0], pending[-1]):
        assert np.array_equal(each.weight.dequantize(), qr.read_weight(folder, each.name))


def test_a_fused_layer_claims_its_parts():
    _, stream, _ = opened("gptq-int4")
    claimed = stream.claim(f"{LAYER}.self_attn.qkv_proj")
    assert claimed.keys() == {f"{LAYER}.self_attn.{part}_proj" for part in "qkv"}
    assert claimed.keys().isdisjoint(stream.unclaimed())


def test_values_come_from_the_tensors_and_not_the_files():
    folder, stream, tensors = opened("gptq-int4", "mlp.down_proj")
    name = f"{LAYER}.mlp.down_proj"
    tensors[f"{name}.scales"] *= 2
    weight = translated(stream, tensors)[f"{name}.weight"].weight
    assert np.array_equal(weight.dequantize(), 2 * qr.read_weight(folder, name))


def test_a_tensor_of_another_shape_is_refused():
    _, stream, tensors = opened("gptq-int4", "mlp.down_proj")
    name = f"{LAYER}.mlp.down_proj"
    tensors[f"{name}.scales"] = tensors[f"{name}.scales"][:, :8]
    with pytest.raises(
        qr.QuantizationError, match="scales is .* in the checkpoint that was opened"
    ):
        translated(stream, tensors)[f"{name}.weight"].read()


def test_a_quantized_convolution_is_refused_rather_than_passed_on_as_codes(tmp_path):
    codes = np.ones((8, 4, 3), ml_dtypes.float8_e4m3fn)
    tensors = {"conv.weight": codes, "conv.weight_scale": np.ones(1, np.float32)}
    write_checkpoint(tmp_path, {"quantization_config": {"quant_method": "fp8"}}, tensors)
    with pytest.raises(qr.QuantizationError, match="no layer can hold conv.weight packed"):
        qr.WeightStream(tmp_path, None, torch.empty(0))
