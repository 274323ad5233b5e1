"""`qr.save` on live models: what is loaded back computes what was saved."""

import warnings
from dataclasses import replace

import numpy as np
import pytest

import qregistry as qr
from qregistry.loading.cache_scales import CacheScales
from qregistry.loading.state import quantized_layers
from qregistry.numerics.quantizers import quantize_weight
from qregistry.numerics.scheme import NVFP4, TENSOR, CacheScheme
from support import DATA, child, error, tiny_model, to_numpy
from written import assert_same_weights, block_of, plan_of, tensors_of, weights_of

NATIVE = "only qregistry reads"
MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
LOCAL = {"num_local_experts": 4, "num_experts_per_tok": 2}
MODELS = {
    "llama": {},
    "qwen3_moe": MOE,
    "mixtral": LOCAL,
    "gpt_oss": LOCAL,
    "phi3": {},
    "gpt2": {},
}


def save(model, folder, format=None):
    """Returns the warnings as one text."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        qr.save(model, folder, format)
    return " ".join(str(w.message) for w in caught if w.category is qr.QuantizationWarning)


def logits(model):
    torch = pytest.importorskip("torch")
    with torch.no_grad():
        return to_numpy(model(torch.arange(3, 19)[None], use_cache=False).logits)


def reloaded(folder):
    return qr.load(folder, backend="torch", device="cpu", activations="native")


@pytest.mark.parametrize(
    ("kind", "spec", "method", "warning"),
    [
        ("llama", "wint4", "compressed-tensors", ""),
        ("llama", "wint8", "compressed-tensors", ""),
        ("llama", "w8a8", "compressed-tensors", ""),
        ("llama", "w4a8", "compressed-tensors", ""),
        ("llama", "wfp8afp8", "compressed-tensors", ""),
        ("llama", "tensor_wise_fp8", "compressed-tensors", ""),
        ("llama", "block_wise_fp8", "fp8", ""),
        ("llama", "nvfp4", "modelopt", "no calibrated scale"),
        ("llama", "mxfp4", "compressed-tensors", ""),
        ("llama", "wint4_sensitive_int8", "compressed-tensors", ""),
        ("llama", {"quantization": "wint4", "group_size": 48}, "qregistry", NATIVE),
        (
            "llama",
            {"quantization": "tensor_wise_fp8", "hadamard_block_size": 32},
            "qregistry",
            NATIVE,
        ),
        ("qwen3_moe", "wint4", "compressed-tensors", ""),
        ("qwen3_moe", "block_wise_fp8", "fp8", ""),
        ("qwen3_moe", "nvfp4", "modelopt", "no calibrated scale"),
        ("qwen3_moe", "w4afp8", "qregistry", NATIVE),
        ("qwen3_moe", "w4a8", "qregistry", NATIVE),
        ("qwen3_moe", {"quantization": "wint8", "skip": ["experts"]}, "compressed-tensors", ""),
        ("mixtral", "wint8", "compressed-tensors", ""),
        ("gpt_oss", "mxfp4", "mxfp4", ""),
        ("gpt_oss", "wint4", "qregistry", NATIVE),
        ("granitemoe", "wint8", "compressed-tensors", ""),
        ("phi3", "wint4", "compressed-tensors", ""),
        ("gpt2", "wint8", "qregistry", "You may ask for fastdeploy or gptq"),
    ],
    ids=str,
)
def test_a_transformers_model_comes_back_the_same(kind, spec, method, warning, tmp_path):
    settings = MODELS.get(kind, LOCAL)
    if spec == "block_wise_fp8":  # partial blocks are divided, and the inputs' groups with them
        settings = settings | {"num_key_value_heads": 4, "moe_intermediate_size": 128}
    model = qr.quantize(tiny_model(kind, **settings), spec, activations="native")
    said = save(model, tmp_path / "out")
    assert warning in said
    assert bool(said) == bool(warning)
    assert block_of(tmp_path / "out")["quant_method"] == method
    back = reloaded(tmp_path / "out")
    layers = dict(quantized_layers(back))
    assert layers.keys() == dict(quantized_layers(model)).keys()
    for name, layer in quantized_layers(model):
        assert error(layers[name].dequantize(), layer.dequantize()) == 0
    assert error(logits(back), logits(model)) < 1e-5


@pytest.mark.parametrize("kind", MODELS)
def test_names_on_disk_are_those_of_transformers(kind, tmp_path):
    model = tiny_model(kind, **MODELS[kind])
    model.save_pretrained(tmp_path / "theirs")
    qr.quantize(model, "wint8", activations="a16")
    qr.save(model, tmp_path / "ours", "float")
    theirs, ours = (tensors_of(tmp_path / folder) for folder in ("theirs", "ours"))
    assert ours.keys() == theirs.keys()
    for name, tensor in theirs.items():
        assert error(ours[name], tensor) < 0.01, name
    assert error(logits(reloaded(tmp_path / "ours")), logits(model)) < 1e-5


def test_tied_float_weights_are_stored_once(run, tmp_path):
    model = tiny_model(tie_word_embeddings=True)
    model.save_pretrained(tmp_path / "float")
    run("quantize", tmp_path / "float", "-q", "wint4", "-o", tmp_path / "files")
    qr.quantize(model, "wint4", activations="a16").save_pretrained(tmp_path / "live")
    for folder in (tmp_path / "live", tmp_path / "files"):
        assert not any("lm_head" in name for name in tensors_of(folder))
        assert error(logits(reloaded(folder)), logits(model)) < 1e-5


@pytest.mark.parametrize(
    ("name", "format"),
    [
        ("modelopt-nvfp4-qwen3-moe", "modelopt"),
        ("modelopt-fp8-kv", "modelopt"),
        ("modelopt-w4a8-awq", "modelopt"),
        ("gptq-int4-desc-act", "gptq"),
        ("awq-gemm", "awq"),
        ("gptoss-mxfp4", "mxfp4"),
        ("fp8-block-qwen3-moe", "fp8"),
        ("ct-w8a8-int8-static-asym", "compressed-tensors"),
    ],
)
def test_a_loaded_checkpoint_keeps_its_format(name, format, tmp_path):
    pytest.importorskip("torch")
    folder = DATA / "checkpoints" / name
    qr.save(qr.load(folder, backend="torch", device="cpu"), tmp_path / "out")
    assert block_of(tmp_path / "out")["quant_method"] == format
    assert tensors_of(tmp_path / "out").keys() == tensors_of(folder).keys()
    assert_same_weights(weights_of(tmp_path / "out"), weights_of(folder))


def plain(framework, rng, shapes):
    layers = {
        n: framework.linear(rng.normal(size=s), rng.normal(size=s[0])) for n, s in shapes.items()
    }
    return framework.tree(layers)


@pytest.mark.parametrize(
    ("spec", "format"),
    [
        ("wint4", None),
        ("wint4", "gptq"),
        ("wint8", "fastdeploy"),
        ("block_wise_fp8", "fastdeploy"),
        ("wint4", "float"),
    ],
)
def test_a_model_of_ones_own(spec, format, framework, rng, tmp_path):
    shapes = {"a.fc": (64, 128), "b.fc": (32, 192), "kept": (64, 64), "head": (8, 64)}
    model = qr.quantize(
        plain(framework, rng, shapes), {"quantization": spec, "skip": ["kept"]}, activations="a16"
    )
    qr.save(model, tmp_path / "out", format)
    back = qr.load_weights(plain(framework, rng, shapes), tmp_path / "out", activations="a16")
    assert len(list(quantized_layers(back))) == (0 if format == "float" else 2)
    for name, (_, k) in shapes.items():
        x = framework.tensor(rng.normal(size=(3, k)))
        assert error(child(back, name)(x), child(model, name)(x)) < 1e-5


def test_a_single_layer(framework, rng, tmp_path):
    layer = qr.quantize(framework.linear(rng.normal(size=(16, 64)), np.ones(16)), "wint8")
    save(layer, tmp_path / "out")
    back = qr.load_weights(framework.linear(np.zeros((16, 64)), np.zeros(16)), tmp_path / "out")
    assert error(back.dequantize(), layer.dequantize()) == 0


STATIC_ZP = qr.Grid("int8", TENSOR, zero_point=True, static=True)


@pytest.mark.parametrize(
    ("scheme", "k"),
    [
        (qr.Scheme(qr.Grid("int4", (1, 32), "bfloat16", zero_point=True), column_scale=True), 64),
        (qr.Scheme(qr.Grid("int3", (1, 16), "float16"), permuted=True), 80),
        (qr.Scheme(qr.Grid("int2", (1, 32), zero_point=True), STATIC_ZP), 67),
        (qr.Scheme(qr.Grid("int6", (4, 8))), 33),
        (qr.Scheme(NVFP4, NVFP4, column_scale=True, hadamard=16), 48),
        (qr.Scheme(qr.Grid("e4m3", (1, 32), "e8m0"), qr.Grid("e4m3", (1, 32), "e8m0")), 40),
        (qr.Scheme(qr.Grid("ccq", (1, 64), "e4m3", second_scale=True)), 128),
    ],
    ids=str,
)
def test_the_native_format_holds_any_scheme(scheme, k, framework, rng, tmp_path):
    weight = quantize_weight(rng.normal(size=(12, k)).astype(np.float32), scheme)
    static = scheme.input and scheme.input.static
    weight = replace(
        weight,
        scheme=scheme,
        column_scale=rng.uniform(0.5, 2, k).astype(np.float32) if scheme.column_scale else None,
        group_index=rng.permutation(weight.column_groups()).astype(np.int32)
        if scheme.permuted
        else None,
        input_scale=np.float32([0.03]) if static else None,
        input_zero=np.float32([5]) if static else None,
    )
    model = qr.quantize(plain(framework, rng, {"fc": (12, k)}), "wint8", activations="native")
    model.fc.quant_method.store(model.fc, weight)
    assert NATIVE in save(model, tmp_path / "out")
    back = qr.load_weights(
        plain(framework, rng, {"fc": (12, k)}), tmp_path / "out", activations="native"
    )
    assert back.fc.quant_method.scheme == scheme
    x = framework.tensor(rng.normal(size=(3, k)))
    assert error(back.fc(x), model.fc(x)) == 0
    assert error(qr.read_weight(tmp_path / "out", "fc"), weight.dequantize()) == 0


@pytest.mark.parametrize(
    ("cache", "size", "format", "method"),
    [
        (CacheScheme("float8_e4m3fn"), 1, None, "compressed-tensors"),
        (CacheScheme("int8"), 2, None, "compressed-tensors"),
        (CacheScheme("int8"), 0, "gptq", "gptq"),
        (CacheScheme("int8", per_channel=True), 64, "fastdeploy", None),
        (CacheScheme("int4_zp", per_channel=True), 64, "fastdeploy", None),
        (CacheScheme("int4_zp", per_channel=True), 64, None, "qregistry"),
    ],
)
def test_the_cache_and_its_scales(cache, size, format, method, rng, tmp_path):
    model = qr.quantize(tiny_model(), "wint8")
    arrays = rng.uniform(0.01, 0.1, (4 if cache.zero_point else 2, size)).astype(np.float32)
    scales = {f"model.layers.{i}.self_attn": CacheScales(*arrays) for i in range(2 * bool(size))}
    model.qregistry.cache, model.qregistry.cache_scales = cache, scales
    model.qregistry.runtime = {"note": 1}
    save(model, tmp_path / "out", format)
    plan = plan_of(tmp_path / "out")
    assert block_of(tmp_path / "out").get("quant_method") == method
    assert (plan.cache, plan.config.runtime) == (cache, {"note": 1})
    assert plan.cache_scales.keys() == scales.keys()
    for found in plan.cache_scales.values():
        np.testing.assert_allclose([a for a in vars(found).values() if a is not None], arrays, 2e-7)


def test_second_scales_that_cannot_be_shared_are_kept_with_a_warning(tmp_path):
    spec = {"quantization": "nvfp4", "quant_algo": "W4A16_NVFP4", "algorithm": "rtn"}
    model = qr.quantize(tiny_model(), spec)
    assert "different NVFP4 second scales" in save(model, tmp_path / "out")
    for name, layer in quantized_layers(model):
        assert error(qr.read_weight(tmp_path / "out", name), layer.dequantize()) == 0


def test_a_diffusers_model(tmp_path):
    diffusers = pytest.importorskip("diffusers")
    settings = {
        "num_attention_heads": 2,
        "attention_head_dim": 32,
        "num_layers": 1,
        "sample_size": 8,
    }
    model = diffusers.DiTTransformer2DModel(**settings)
    qr.save(qr.quantize(model, "wint8"), tmp_path / "out")
    assert (tmp_path / "out" / "diffusion_pytorch_model.safetensors").exists()
    config = diffusers.DiTTransformer2DModel.load_config(tmp_path / "out")
    config.pop("quantization_config")
    back = qr.load_weights(diffusers.DiTTransformer2DModel.from_config(config), tmp_path / "out")
    assert back.state_dict().keys() == model.state_dict().keys()
    for name, tensor in model.state_dict().items():
        assert back.state_dict()[name].equal(tensor), name


@pytest.mark.parametrize(
    ("spec", "format"),
    [("wint4", None), ("block_wise_fp8", "fp8"), ("wint8", "fastdeploy"), ("nvfp4", None)],
)
def test_a_paddleformers_model(spec, format, llama, tmp_path):
    pytest.importorskip("paddleformers")
    paddle, folder = pytest.importorskip("paddle"), llama()
    model = qr.load(folder, spec, backend="paddle")
    save(model, tmp_path / "out", format)
    assert_same_weights(weights_of(tmp_path / "out"), weights_of(folder, spec))
    assert (tmp_path / "out" / "tokenizer.json").exists()
    ids = paddle.arange(3, 19).unsqueeze(0)
    assert error(qr.load(tmp_path / "out", backend="paddle")(ids)[0], model(ids)[0]) < 1e-5


def test_paddleformers_own_save_of_a_quantized_part(llama, tmp_path):
    pytest.importorskip("paddleformers")
    ids = pytest.importorskip("paddle").arange(3, 19).unsqueeze(0)
    model = qr.load(llama(), backend="paddle")
    qr.quantize(model.model.layers[1], "wint8")
    trainers = {"variant": "", "merge_tensor_parallel": False, "save_to_hf": True}
    model.save_pretrained(str(tmp_path / "out"), max_shard_size="200KB")
    model.save_pretrained(str(tmp_path / "out"), state_dict=model.state_dict(), **trainers)
    assert error(qr.load(tmp_path / "out", backend="paddle")(ids)[0], model(ids)[0]) < 1e-5
    model.save_pretrained(str(tmp_path / "other"), variant="int8")
    assert (tmp_path / "other" / "model.int8.safetensors").exists()
    again = qr.load(tmp_path / "other", backend="paddle", variant="int8")
    assert error(again(ids)[0], model(ids)[0]) < 1e-5
