"""What we write, read by the code of those who define the formats."""

import ml_dtypes
import numpy as np
import pytest

import qregistry as qr
from qregistry.loading.cache_scales import CacheScales
from qregistry.loading.state import quantized_layers
from qregistry.numerics.scheme import CacheScheme
from support import DATA, error, read_tensors, tiny_model, to_numpy
from written import block_of, plan_of, tensors_of

LAYER = "model.layers.0.self_attn.k_proj"
MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}


def compare_with_transformers(folder, activations="a16", **options):
    """The median error of short sequences, since one flipped rounding moves all later tokens."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    theirs, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder,
        dtype=torch.float32,
        attn_implementation="eager",
        output_loading_info=True,
        **options,
    )
    assert not report["missing_keys"]
    assert not report["unexpected_keys"]
    ours = qr.load(folder, dtype="float32", device="cpu", activations=activations, kv_cache=None)
    if "fp4" in str(block_of(folder)):  # compressed-tensors decodes FP4 to bfloat16
        theirs.hf_quantizer.compressor.decompress_model(theirs)
        for name, layer in list(quantized_layers(ours)):
            exact = layer.dequantize()
            assert error(theirs.get_submodule(name).weight.detach(), exact) < 2**-8
            theirs.get_submodule(name).weight.data = exact
    with torch.no_grad():
        found, expected = (
            m(torch.arange(128).view(64, 2), use_cache=False).logits for m in (ours, theirs)
        )
    return np.median([error(*pair) for pair in zip(found, expected, strict=True)])


@pytest.mark.parametrize(
    "spec",
    [
        "wint4",
        "wint8",
        {"quantization": "wint4", "group_size": -1},
        {"quantization": "wint4", "rules": {"layers.1.mlp": "wint8", "o_proj": "skip"}},
        "w8a8",
        "w4a8",
        "wfp8afp8",
        "tensor_wise_fp8",
        "block_wise_fp8",
        "mxfp4",
        "nvfp4",
    ],
    ids=str,
)
def test_transformers_with_compressed_tensors(spec, llama, run, tmp_path):
    pytest.importorskip("compressed_tensors")
    source = llama(
        intermediate_size=384 if spec == "block_wise_fp8" else 192, tie_word_embeddings=True
    )
    run("quantize", source, "-q", spec, "--format", "compressed-tensors", "-o", tmp_path / "out")
    activations = "a16" if spec == "nvfp4" else "native"
    assert compare_with_transformers(tmp_path / "out", activations) < 1e-4


@pytest.mark.parametrize(
    "name", ["awq-gemm", "gptq-int4", "modelopt-nvfp4", "modelopt-fp8", "modelopt-mixed"]
)
def test_conversions_to_compressed_tensors(name, run, tmp_path):
    pytest.importorskip("compressed_tensors")
    run(
        "convert",
        DATA / "checkpoints" / name,
        "--format",
        "compressed-tensors",
        "-o",
        tmp_path / "o",
    )
    assert compare_with_transformers(tmp_path / "o", "native") < 1e-4


@pytest.mark.parametrize("dense", ["wint4", "wint8"])
def test_experts_in_compressed_tensors(dense, run, tmp_path):
    pytest.importorskip("compressed_tensors")
    tiny_model("qwen3_moe", **MOE).save_pretrained(tmp_path / "float")
    # Rounding to nearest keeps float32 scales, and transformers decodes in the scales' type.
    spec = {"quantization": "mix_quant", "moe_quant_type": "wint4", "algorithm": "rtn"}
    spec["dense_quant_type"] = dense
    run(
        "quantize",
        tmp_path / "float",
        "-q",
        spec,
        "--format",
        "compressed-tensors",
        "-o",
        tmp_path / "out",
    )
    assert compare_with_transformers(tmp_path / "out") < 1e-4


@pytest.mark.parametrize(("kind", "settings"), [("llama", {}), ("qwen3_moe", MOE)])
def test_transformers_reads_block_fp8(kind, settings, run, tmp_path):
    tiny_model(kind, **settings).save_pretrained(tmp_path / "float")
    run("quantize", tmp_path / "float", "-q", "block_wise_fp8", "-o", tmp_path / "out")
    assert compare_with_transformers(tmp_path / "out") < 1e-4


def test_transformers_reads_mxfp4(run, tmp_path):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    model = tiny_model("gpt_oss", num_local_experts=4, num_experts_per_tok=2)
    model.save_pretrained(tmp_path / "float")
    run("quantize", tmp_path / "float", "-q", "mxfp4", "-o", tmp_path / "out")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "out",
        dtype=torch.bfloat16,
        quantization_config=transformers.Mxfp4Config(dequantize=True),  # or it fetches kernels
    )
    ours = qr.load(tmp_path / "float", "mxfp4", device="cpu")
    for leaf in ("gate_up_proj", "down_proj"):
        found, expected = (getattr(m.model.layers[1].mlp.experts, leaf) for m in (theirs, ours))
        assert error(found.mT.contiguous(), expected.dequantize()) == 0


def as_torch(array):
    torch = pytest.importorskip("torch")
    if array.dtype == ml_dtypes.float8_e4m3fn:
        return torch.from_numpy(array.view(np.uint8)).view(torch.float8_e4m3fn)
    return torch.from_numpy(array)


@pytest.mark.parametrize("spec", ["nvfp4", "wfp8afp8"])
def test_modelopt_dequantizes(spec, llama, run, tmp_path):
    qtensor, source = pytest.importorskip("modelopt.torch.quantization.qtensor"), llama()
    torch = pytest.importorskip("torch")
    run("quantize", source, "-q", spec, "--format", "modelopt", "-o", tmp_path / "out")
    tensors = tensors_of(tmp_path / "out")
    for name, entry in plan_of(source, spec).entries.items():
        if entry.scheme:
            codes, scale = (as_torch(tensors[f"{name}.{s}"]) for s in ("weight", "weight_scale"))
            if spec == "nvfp4":
                second = as_torch(tensors[f"{name}.weight_scale_2"])
                found = qtensor.NVFP4QTensor(
                    torch.Size(entry.shape), torch.float32, codes
                ).dequantize(torch.float32, scale=scale, double_scale=second, block_sizes={-1: 16})
            else:
                packed = qtensor.FP8QTensor(torch.Size(entry.shape), torch.float32, codes)
                found = packed.dequantize(torch.float32, scale=scale[:, None])
            assert error(found, entry.weight().dequantize()) < 1e-7


def test_rounding_to_nearest_gives_modelopts_shared_scales(llama, run, tmp_path):
    qtensor, source = pytest.importorskip("modelopt.torch.quantization.qtensor"), llama()
    run(
        "quantize",
        source,
        "-q",
        {"quantization": "nvfp4", "algorithm": "rtn"},
        "-o",
        tmp_path / "o",
    )
    floats, ours = tensors_of(source), tensors_of(tmp_path / "o")
    names = [f"model.layers.0.self_attn.{x}_proj.weight" for x in "qkv"]
    weights = [as_torch(floats[name].astype(np.float32)) for name in names]
    second = max(weight.abs().max() for weight in weights) / (6 * 448)
    for name, weight in zip(names, weights, strict=True):
        packed, scales, _ = qtensor.NVFP4QTensor.quantize(
            weight, 16, weights_scaling_factor_2=second
        )
        assert ours[f"{name}_scale_2"] == second.item()
        np.testing.assert_array_equal(
            ours[f"{name}_scale"].astype(np.float32), to_numpy(scales.float())
        )
        np.testing.assert_array_equal(ours[name], packed._quantized_data.numpy())


@pytest.mark.parametrize("bits", [8, 4])
def test_paddle_gives_the_same_bytes(bits, llama, run, tmp_path):
    paddle, source = pytest.importorskip("paddle"), llama()
    run("quantize", source, "-q", f"wint{bits}", "--format", "fastdeploy", "-o", tmp_path / "out")
    floats, ours = read_tensors(source / "model.safetensors"), tensors_of(tmp_path / "out")
    for name in (LAYER, "model.layers.1.mlp.down_proj"):
        weight = paddle.to_tensor(floats[f"{name}.weight"].T.copy().view(np.uint16))
        codes, scales = paddle.nn.quant.weight_quantize(weight, f"weight_only_int{bits}", 80, -1)
        np.testing.assert_array_equal(ours[f"{name}.quant_weight"], codes.numpy(), strict=True)
        np.testing.assert_array_equal(
            ours[f"{name}.weight_scale"].view(np.uint16), scales.numpy(), strict=True
        )
    np.testing.assert_array_equal(ours["lm_head.weight"], floats["lm_head.weight"].T)


@pytest.mark.parametrize("heads", [1, 2])
def test_transformers_finds_the_cache_scales(heads, tmp_path):
    pytest.importorskip("compressed_tensors")
    transformers, model = pytest.importorskip("transformers"), qr.quantize(tiny_model(), "wint8")
    scales = CacheScales(np.float32([0.25, 0.5][:heads]), np.float32([1, 2][:heads]))
    model.qregistry.cache = CacheScheme("float8_e4m3fn")
    model.qregistry.cache_scales = {f"model.layers.{i}.self_attn": scales for i in range(2)}
    qr.save(model, tmp_path / "out")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert theirs.model.layers[1].self_attn.k_scale.flatten().tolist() == [0.25, 0.5][:heads]
