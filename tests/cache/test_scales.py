"""A checkpoint's static KV scales, in every spelling."""

import numpy as np
import pytest

import qregistry as qr
from qregistry.cache.layer import PackedLayer
from qregistry.loading.library import language_library
from qregistry.parallel import STYLES, Shard
from support import DATA, MOE_MODELS, error, read_tensors, tiny_model, write_checkpoint

torch = pytest.importorskip("torch")

IDS = torch.arange(3, 13)[None]
K, V = "cachek_matmul.activation_", "cachev_matmul.activation_"
INT8 = {"quantization": "mix_quant", "kv_cache_quant_type": "int8"}
INT4 = {"quantization": "mix_quant", "kv_cache_quant_type": "int4_zp"}
CHANNELS = np.linspace(0.05, 0.1, 64)


def checkpoint(folder, scales, block=None, layers=(0, 1)):
    model = tiny_model()
    tensors = {name: tensor.numpy() for name, tensor in model.state_dict().items()}
    for layer in layers:
        tensors |= {f"model.layers.{layer}.self_attn.{k}": np.float32(v) for k, v in scales.items()}
    config = model.config.to_dict() | {"architectures": ["LlamaForCausalLM"]}
    return write_checkpoint(
        folder, config | ({"quantization_config": block} if block else {}), tensors
    )


def load(folder, *flag, **options):
    return qr.load(folder, *flag, backend="torch", device="cpu", dtype="float32", **options)


@torch.no_grad()
def first_layer(model):
    output = model(IDS, use_cache=True)
    return next(each for each in output.values() if hasattr(each, "layers")).layers[0]


def fp8(x, step):
    return (x / step).clip(-448, 448).to(torch.float8_e4m3fn).float() * step


@pytest.mark.parametrize(
    ("scales", "v_step"),
    [
        ({"k_proj.k_scale": 0.04, "v_proj.v_scale": 0.001}, 0.001),
        ({"qkv_proj.k_scale": 0.04, "qkv_proj.v_scale": 0.001}, 0.001),
        ({"k_scale": [0.04], "v_scale": [0.001]}, 0.001),
        ({"attn.k_scale": 0.04, "attn.v_scale": 0.001}, 0.001),
        ({"k_proj.output_scale": 0.02, "v_proj.output_scale": 0.001}, 0.001),
        ({"kv_scale": 0.04}, 0.04),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_every_spelling_is_used(tmp_path, scales, v_step):
    ours, floats = first_layer(load(checkpoint(tmp_path, scales))), first_layer(tiny_model())
    assert torch.equal(ours.keys, fp8(floats.keys, 0.04))
    assert torch.equal(ours.values, fp8(floats.values, v_step))


def test_fastdeploy_stores_the_largest_magnitude(tmp_path):
    folder = checkpoint(tmp_path, {f"{K}scale": [0.5, 2], f"{V}scale": [1, 1]}, INT8)
    step = torch.tensor([0.5, 2]).view(2, 1, 1) / 127
    expected = (first_layer(tiny_model()).keys / step).round().clip(-127, 127) * step
    assert torch.equal(first_layer(load(folder)).keys, expected)


def test_fastdeploy_stores_steps_beside_zero_points(tmp_path):
    zero = np.arange(64) % 5 - 2
    scales = {f"{s}scale": CHANNELS for s in (K, V)} | {f"{s}zero_point": zero for s in (K, V)}
    step, zero = (torch.tensor(each).float().view(2, 1, 32) for each in (CHANNELS, zero))
    codes = (first_layer(tiny_model()).values / step + zero).round().clip(-8, 7)
    found = first_layer(load(checkpoint(tmp_path, scales, INT4))).values
    assert torch.equal(found, (codes - zero) * step)


@pytest.mark.parametrize(
    ("name", "key"), [("ct-fp8-static-kv", "k_scale"), ("modelopt-fp8-kv", "k_proj.k_scale")]
)
def test_producers_checkpoints(name, key):
    folder = DATA / "checkpoints" / name
    step = read_tensors(folder / "model.safetensors")[f"model.layers.0.self_attn.{key}"]
    floats = first_layer(load(folder, kv_cache=None))
    assert not isinstance(floats, PackedLayer)
    expected = fp8(floats.keys, step.astype(np.float32).item())
    assert torch.equal(first_layer(load(folder)).keys, expected)


BOTH = {"k_scale": 0.04, "v_scale": 0.04}


@pytest.mark.parametrize(
    ("scales", "block", "layers", "message"),
    [
        (
            BOTH | {"k_scale": [1, 1, 1]},
            None,
            (0, 1),
            "layers.0.self_attn: .* 3 values.* 1, 2 or 64",
        ),
        (BOTH | {"v_scale": []}, None, (0, 1), "layers.0.self_attn: .* 0 values"),
        (BOTH | {"v_scale": 0}, None, (0, 1), "layers.0.self_attn: its v_scale is not"),
        (BOTH | {"k_scale": np.nan}, None, (0, 1), "layers.0.self_attn: its k_scale is not"),
        ({"k_scale": 0.04}, None, (0, 1), "layers.0.self_attn: its v_scale is missing"),
        (BOTH, None, (0, 1, 2), "scales for model.layers.2.self_attn, but"),
        (BOTH | {"kv_scale": 1}, None, (0, 1), "layers.0.self_attn has KV scales in two"),
        (BOTH | {"k_proj.k_bias": 1}, None, (0, 1), "k_proj: nothing uses its k_bias"),
        (BOTH | {"k_zero_point": 1}, None, (0, 1), "layers.0.self_attn: it has a k_zero_point"),
        (BOTH, INT4, (0, 1), "layers.0.self_attn: its k_zero_point is missing"),
        (BOTH, INT8 | {"kv_cache_quant_type": "block_wise_fp8"}, (0, 1), "computes its own"),
        ({f"{K}scale": 1, f"{V}scale": 1}, None, (0, 1), "no kv_cache_quant_type"),
    ],
)
def test_bad_scales_are_errors(tmp_path, scales, block, layers, message):
    with pytest.raises(qr.QuantizationError, match=message):
        load(checkpoint(tmp_path, scales, block, layers))


def test_fp8_scales_never_serve_another_type(tmp_path):
    folder = checkpoint(tmp_path, BOTH)
    with pytest.warns(qr.QuantizationWarning, match="overrules int8"):
        assert load(folder, INT8).qregistry.cache.type == "float8_e4m3fn"
    expected = first_layer(qr.quantize(tiny_model(), INT8)).keys
    assert torch.equal(first_layer(load(folder, kv_cache="int8")).keys, expected)
    for kv_cache in (None, "auto"):
        model = qr.quantize(load(folder, kv_cache=kv_cache), INT8)
        assert torch.equal(first_layer(model).keys, expected)


def test_a_rank_takes_the_scales_of_its_own_heads(tmp_path):
    """The model stands for the second of two ranks: it has two of the four heads."""
    model = load(checkpoint(tmp_path, dict.fromkeys(BOTH, (1, 2, 0.01, 0.03))), kv_cache=None)
    floats, state = first_layer(model).keys, model.qregistry
    state.cache = qr.resolve(INT8 | {"kv_cache_quant_type": "float8_e4m3fn"}).kv_cache
    state.shards = {f"{name}.k_proj": Shard(STYLES["colwise"], 1, 2) for name in state.cache_scales}
    language_library(model).attach_cache(model)
    assert torch.equal(first_layer(model).keys, fp8(floats, torch.tensor([[[0.01]], [[0.03]]])))


@torch.no_grad()
def test_a_latent_cache_says_once_that_it_ignores_stored_scales_and_saves_them(tmp_path):
    original = tiny_model("deepseek_v3", **MOE_MODELS["deepseek_v3"])
    original.save_pretrained(tmp_path / "float")
    names = [f"model.layers.{i}.self_attn.{s}_proj.{s}_scale" for i in (0, 1) for s in "kv"]
    # The normalized latents reach far beyond the 0.5 that these allow.
    scales = {name: np.float32(0.5 / 448 / (1 + i)) for i, name in enumerate(names)}
    block = {"quant_method": "modelopt", "kv_cache_quant_algo": "FP8"}
    config = original.config.to_dict() | {"quantization_config": block}
    write_checkpoint(tmp_path, config, read_tensors(tmp_path / "float/model.safetensors") | scales)
    with pytest.warns(qr.QuantizationWarning, match="caches latents") as said:
        model = load(tmp_path)
        assert 0 < error(model(IDS, use_cache=True).logits, original(IDS).logits) < 0.03
        qr.quantize(model, "wfp8afp8")
        qr.save(model, tmp_path / "saved")
    assert len(said) == 1
    saved = read_tensors(tmp_path / "saved/model.safetensors")
    found = [saved[name].item() for name in sorted(saved) if name.endswith(("k_scale", "v_scale"))]
    assert found == list(scales.values())


@torch.no_grad()
@pytest.mark.parametrize("excluded", [0, 1])
def test_a_layer_that_modelopt_excluded_keeps_a_float_cache(excluded, tmp_path):
    mtq = pytest.importorskip("modelopt.torch.quantization")
    export = pytest.importorskip("modelopt.torch.export")
    rules = [*mtq.FP8_DEFAULT_CFG["quant_cfg"], *mtq.FP8_KV_CFG["quant_cfg"]]
    rules.append({"quantizer_name": f"*layers.{excluded}.*", "enable": False})
    source = tiny_model(architectures=["LlamaForCausalLM"])
    mtq.quantize(source, mtq.FP8_DEFAULT_CFG | {"quant_cfg": rules}, lambda model: model(IDS))
    export.export_hf_checkpoint(source, export_dir=tmp_path / "in")
    model = load(tmp_path / "in")
    qr.save(model, tmp_path / "out")
    for each in (model, load(tmp_path / "out")):
        output = each.generate(IDS, max_new_tokens=3, return_dict_in_generate=True)
        layers = output.past_key_values.layers
        assert not isinstance(layers[excluded], PackedLayer)
        assert isinstance(layers[1 - excluded], PackedLayer)


def test_a_drafting_blocks_scales_are_left_alone(tmp_path):
    checkpoint(tmp_path, BOTH | {"k_proj.weight": np.ones((64, 128))}, layers=(0, 1, 2))
    assert isinstance(first_layer(load(tmp_path)), PackedLayer)


def test_scales_from_before_the_norm_of_the_keys_are_not_applied_after_it(tmp_path):
    source = tiny_model("qwen3", architectures=["Qwen3ForCausalLM"])
    tensors = {name: tensor.numpy() for name, tensor in source.state_dict().items()}
    names = [f"model.layers.{i}.self_attn.{s}_proj.output_scale" for i in (0, 1) for s in "kv"]
    # The projections stay within 1, and the normalized keys reach 3.
    scales = dict.fromkeys(names, np.float32(1 / 448))
    write_checkpoint(tmp_path, source.config.to_dict(), tensors | scales)
    with pytest.warns(qr.QuantizationWarning, match="before the norm"):
        model = load(tmp_path)
    assert 0 < error(first_layer(model).keys, first_layer(source).keys) < 0.05
