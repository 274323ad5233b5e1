"""FastDeploy's Paddle checkpoints. Expected values are Paddle's own, or from formulas."""

import json
import os
import pickle

import ml_dtypes
import numpy as np
import pytest
import scipy.linalg

import qregistry as qr
from qregistry.checkpoint import Checkpoint
from qregistry.loading import Plan
from qregistry.numerics.quantizers import quantize_weight
from support import DATA, Framework, error, read_tensors, tiny_model, to_numpy, write_checkpoint

VECTORS = read_tensors(DATA / "vectors" / "paddle_weight_only.safetensors")
DENSE, EXPERT = "ernie.layers.9.mlp.down_proj", "ernie.layers.9.mlp.experts.0.down_proj"
FP8 = ml_dtypes.float8_e4m3fn


def read(folder, block, name, tensors, flag=None):
    write_checkpoint(
        folder, {"quantization_config": block}, {f"{name}.{k}": v for k, v in tensors.items()}
    )
    return Plan(Checkpoint.of(folder), qr.resolve(flag, folder)).entries[name].weight()


@pytest.mark.parametrize("arch", [70, 80])
@pytest.mark.parametrize("group", ["channel", "g64", "g128"])
@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("dtype", ["f16", "bf16"])
def test_paddles_weight_only_layouts(dtype, bits, group, arch, tmp_path):
    key, source = f"{dtype}.int{bits}.{group}", VECTORS[f"{dtype}.weight"]
    tensors = {"quant_weight": VECTORS[f"{key}.sm{arch}"], "weight_scale": VECTORS[f"{key}.scale"]}
    stored = read(
        tmp_path,
        {"quantization": f"wint{bits}"},
        DENSE,
        tensors,
        {"arch": 70} if arch == 70 else None,
    )
    scales = np.atleast_2d(tensors["weight_scale"]).astype("f")
    scales = scales.repeat(256 // len(scales), axis=0)
    ratio, top = (source.astype("f") / scales).astype(float), 2 ** (bits - 1) - 1
    codes = (np.sign(ratio) * np.floor(abs(ratio) + 0.5)).clip(-top, top)
    np.testing.assert_array_equal(stored.dequantize(), (codes * scales).T)
    size = -1 if group == "channel" else int(group[1:])
    flag = {
        "quantization": f"wint{bits}",
        "group_size": size,
        "symmetric": True,
        "algorithm": "rtn",
    }
    ours = quantize_weight(source.T, qr.resolve(flag).scheme_for(DENSE))
    np.testing.assert_array_equal(ours.codes, stored.codes)
    np.testing.assert_array_equal(ours.scales, stored.scales)


@pytest.mark.parametrize(
    "block",
    [{"quantization": "block_wise_fp8"}, {"quant_method": "fp8", "weight_block_size": [128, 128]}],
)
def test_block_fp8_in_either_dialect_and_either_layout(block, tmp_path, rng):
    codes, scales = rng.standard_normal((200, 384)).astype(FP8), rng.random((2, 3), np.float32)
    expected = codes.astype("f") * np.kron(scales, np.ones((128, 128), "f"))[:200]
    for tensors in (
        {"quant_weight": codes.T.view(np.int8), "weight_scale": scales.T},
        {"weight": codes, "weight_scale_inv": scales},
    ):
        np.testing.assert_array_equal(read(tmp_path, block, DENSE, tensors).dequantize(), expected)


def test_tensor_wise_fp8_rotates_its_inputs(tmp_path, framework, rng):
    codes, x = rng.standard_normal((64, 16)).astype(FP8), rng.standard_normal((3, 64), np.float32)
    tensors = {
        "quant_weight": codes.view(np.uint8),
        "weight_scale": np.float32([0.02]),
        "activation_scale": np.float32([0.05]),
    }
    read(tmp_path, {"quantization": "tensor_wise_fp8"}, "fc", tensors)
    rotation = np.kron(np.eye(2), scipy.linalg.hadamard(32))
    expected = (
        (x @ rotation / 0.05).clip(-448, 448).astype(FP8).astype("f")
        @ codes.astype("f")
        * 0.05
        * 0.02
    )
    model = qr.load_weights(
        framework.tree({"fc": framework.linear(np.zeros((16, 64)))}), tmp_path, activations="native"
    )
    assert error(model.fc(framework.tensor(x)), expected) < 1e-5
    assert error(model.fc.dequantize(), (rotation @ codes.astype("f") * 0.02).T) < 1e-6


def test_two_bit_experts_and_their_layer_ranges(tmp_path, rng):
    tensors = {
        "quant_weight": rng.integers(0, 256, (64, 16), np.uint8),
        "weight_scale": rng.integers(0, 256, (2, 16), np.uint8),
        "super_scales": rng.random(16).astype(ml_dtypes.bfloat16),
        "code_scale": rng.integers(200, 500, 16).astype("f") / 4,
        "code_zp": rng.integers(0, 4000, 16).astype("f") / 4,
    }
    expected = np.zeros((16, 256))
    for n, k in np.ndindex(16, 256):
        word = int(
            int(tensors["quant_weight"][k // 4, n]) * tensors["code_scale"][n]
            + tensors["code_zp"][n]
            + 0.5
        )
        scale = int(tensors["weight_scale"][k // 128, n]) >> (0 if k // 64 % 2 else 4) & 15
        expected[n, k] = (
            ((word >> 9 - 3 * (k % 4) & 63) - 32) * scale * float(tensors["super_scales"][n])
        )
    assert (
        error(read(tmp_path, {"quantization": "wint2"}, EXPERT, tensors).dequantize(), expected)
        < 1e-7
    )
    config = qr.resolve("wint2")
    names = (DENSE, EXPERT.replace("9", "6"), EXPERT.replace("9", "7"))
    assert [config.scheme_for(name).weight.element for name in names] == ["int8", "int4", "ccq"]


def kernel_form(method, codes, amax, a):
    (size_k, size_n), (k, n) = codes.shape, np.indices(codes.shape)
    nibbles = np.zeros(codes.size, np.uint8)
    if method == "w4a8":
        at = (
            n // 4 * 4 * size_k
            + k // 64 * 256
            + n % 4 * 64
            + k % 64 // 32 * 32
            + 2 * (k % 16)
            + k % 32 // 16
        )
        nibbles[at], scales = codes & 15, amax * a / (127 * 112)
    else:
        at = 2 * (n * size_k // 2 + k // 64 * 32 + k % 32) + (k % 64 < 32)
        nibbles[at] = abs(codes) + 8 * (codes <= 0)
        order = [half * 8 + i for i in range(8) for half in (0, 1)]
        scales = (amax * a * 512 / (448 * 7)).reshape(-1, 16)[:, order].ravel()
    packed = (nibbles[::2] | nibbles[1::2] << 4).reshape(size_k // 2, size_n)
    return {"quant_weight": packed.view(np.int8), "weight_scale": scales, "activation_scale": 1 / a}


@pytest.mark.parametrize("normalized", [True, False])
@pytest.mark.parametrize("layout", ["plain", "kernel"])
@pytest.mark.parametrize(("method", "top"), [("w4a8", 127), ("w4afp8", 448)])
def test_four_bit_experts_with_stated_conventions(method, top, layout, normalized, tmp_path, rng):
    codes, amax, a = rng.integers(-7, 8, (128, 32)), rng.random(32, np.float32), np.float32([3.0])
    packed = (codes[::2] & 15 | codes[1::2] << 4).astype(np.int8)
    tensors = {"quant_weight": packed, "weight_scale": amax, "activation_scale": a}
    tensors = tensors if layout == "plain" else kernel_form(method, codes, amax, a)
    block = {"quantization": "mix_quant", "moe_quant_type": method, "hadamard_block_size": 64}
    with pytest.raises(qr.QuantizationError, match="do not record expert_layout"):
        read(tmp_path, block, EXPERT, tensors)
    with pytest.raises(qr.QuantizationError, match="do not record hadamard_normalized"):
        read(tmp_path, block, EXPERT, tensors, {"expert_layout": layout})
    weight = read(
        tmp_path,
        block,
        EXPERT,
        tensors,
        {"expert_layout": layout, "hadamard_normalized": normalized},
    )
    rotation = np.kron(np.eye(2), scipy.linalg.hadamard(64)) / (8 if normalized else 1)
    assert error(weight.dequantize(), (rotation @ (codes * amax / 7)).T) < 1e-6
    np.testing.assert_allclose(weight.input_scale, 3 / top / (1 if normalized else 8), rtol=1e-6)


def test_the_bare_flag_never_gives_stored_experts_its_own_rotation(tmp_path):
    """Its block is chosen for float weights, and may not be the one that a file was made with."""
    tensors = {"quant_weight": np.zeros((64, 32), np.int8), "weight_scale": np.ones(32, np.float32)}
    named = {f"{EXPERT}.{suffix}": array for suffix, array in tensors.items()}
    write_checkpoint(tmp_path, {"moe_intermediate_size": 128}, named)
    with pytest.raises(qr.QuantizationError, match="do not record expert_layout"):
        qr.WeightReader(tmp_path, "w4afp8").read(EXPERT)
    stated = {"quantization": "w4afp8", "expert_layout": "plain", "hadamard_normalized": True}
    weight = qr.WeightReader(tmp_path, stated | {"hadamard_block_size": 64}).read(EXPERT)
    assert weight.scheme.hadamard == 64


def ernie_in_paddle_form(model):
    """FastDeploy's names and fused [in, out] weights; q, k and v stay bfloat16."""
    paddle = Framework("paddle").lib
    state = {
        k.replace("model.", "ernie."): v.bfloat16().float().numpy()
        for k, v in model.state_dict().items()
    }
    for block in range(2):
        for parent, fused, parts in (
            ("self_attn", "qkv", "qkv"),
            ("mlp", "up_gate", ("gate", "up")),
        ):
            pieces = [
                state.pop(f"ernie.layers.{block}.{parent}.{part}_proj.weight") for part in parts
            ]
            state[f"ernie.layers.{block}.{parent}.{fused}_proj.weight"] = np.concatenate(pieces)
    tensors = {}
    for name, array in state.items():
        tensor = paddle.to_tensor(array if "embed" in name else array.T.copy()).astype("bfloat16")
        if "_proj" in name and "layers.0.self_attn.qkv" not in name:
            codes, scales = paddle.nn.quant.weight_quantize(tensor, "weight_only_int8", arch=80)
            tensors |= {name.replace("weight", "quant_weight"): codes, f"{name}_scale": scales}
        else:
            tensors[name] = tensor
    return tensors


@pytest.mark.parametrize("file", ["model_state.pdparams", "model.safetensors"])
def test_a_whole_paddle_checkpoint_runs_on_torch(file, tmp_path):
    torch, paddle = pytest.importorskip("torch"), pytest.importorskip("paddle")
    model = tiny_model("ernie4_5", tie_word_embeddings=False)
    tensors = ernie_in_paddle_form(model)
    config = model.config.to_dict() | {"architectures": ["Ernie4_5_ForCausalLM"]}
    (tmp_path / "config.json").write_text(
        json.dumps(config | {"quantization_config": {"quantization": "wint8"}})
    )
    if file.endswith("pdparams"):
        paddle.save(tensors, str(tmp_path / file))
    else:
        pytest.importorskip("safetensors.paddle").save_file(tensors, str(tmp_path / file))
    loaded, ids = qr.load(tmp_path, backend="torch", device="cpu"), torch.arange(3, 20)[None]
    assert error(loaded(ids).logits, model(ids).logits) < 0.02
    assert to_numpy(loaded.model.layers[1].self_attn.k_proj.dequantize()).shape == (64, 128)


def test_a_pickle_runs_no_code_and_a_cut_one_is_refused(tmp_path):
    class Call:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    whole = pickle.dumps({"fc.weight": np.ones((200, 200), "f")}, 4)
    for data, message in (
        (pickle.dumps({"fc.weight": Call()}, 4), "asks to run .*mkdir"),
        (whole[:9000], "truncated"),
    ):
        (tmp_path / "model_state.pdparams").write_bytes(data)
        with pytest.raises(qr.QuantizationError, match=message):
            qr.read_weight(tmp_path, "fc")
    assert not (tmp_path / "ran").exists()
