"""The tensors say what is quantized, whatever a config lists and whichever module holds them."""

import copy
import json
import warnings

import ml_dtypes
import numpy as np
import pytest

import qregistry as qr
from architectures.catalog import ARCHITECTURES, Architecture
from qregistry.loading.state import quantized_layers
from support import MOE_MODELS, error, read_tensors, tiny_model, to_numpy, write_checkpoint

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")

IDS = torch.arange(3, 15)[None]
FP8 = ml_dtypes.float8_e4m3fn
GPTQ_BLOCK = {"quant_method": "gptq", "bits": 4, "group_size": -1}
FP8_BLOCK = {"quant_method": "fp8"}


def as_gptq(weight):
    """The tensors of a layer, and the weight that they stand for."""
    scales = (abs(weight).max(1) / 7).astype("f2")[None]
    codes = np.rint(weight.T / scales).astype(np.int64) + 8
    words = (codes.reshape(-1, 8, len(weight)) << 4 * np.arange(8)[:, None]).sum(1)
    zeros = np.full((1, len(weight) // 8), 0x77777777, np.int32)
    tensors = {"qweight": words.astype(np.int32), "scales": scales, "qzeros": zeros}
    return tensors, ((codes - 8) * scales.astype("f")).T.astype("f")


def as_fp8(weight):
    scale = abs(weight).max() / np.float32(448)
    codes = (weight / scale).astype(FP8)
    return {"weight": codes, "weight_scale": scale}, codes.astype("f") * scale


def export(model, folder, block, store, *parts):
    """Quantize the matrices with any of `parts` in their names. Gives the logits to expect."""
    model.save_pretrained(folder)
    floats = read_tensors(folder / "model.safetensors")
    tensors = dict(floats)
    for name in [n for n in floats if floats[n].ndim == 2 and any(part in n for part in parts)]:
        stored, floats[name] = store(tensors.pop(name))
        tensors |= {name.removesuffix("weight") + suffix: each for suffix, each in stored.items()}
    config = model.config.to_dict()
    reference = type(model).from_pretrained(write_checkpoint(folder, config, floats))
    write_checkpoint(folder, config | {"quantization_config": block}, tensors)
    return logits(reference)


def load(folder, *flag, **options):
    return qr.load(folder, *flag, backend="torch", device="cpu", activations="a16", **options)


@torch.no_grad()
def logits(model):
    return model(IDS).logits


def packed(model):
    return {name.rpartition(".")[2] for name, _ in quantized_layers(model)}


@pytest.mark.parametrize(("block", "store"), [(GPTQ_BLOCK, as_gptq), (FP8_BLOCK, as_fp8)])
def test_float_layers_need_not_be_listed(block, store, tmp_path):
    expected = export(tiny_model(), tmp_path, block, store, "layers.0.mlp")
    model = load(tmp_path)
    assert len(list(quantized_layers(model))) == 3
    assert error(logits(model), expected) < 1e-5


@pytest.mark.parametrize(("block", "store"), [(GPTQ_BLOCK, as_gptq), (FP8_BLOCK, as_fp8)])
def test_a_quantized_router_is_dequantized_and_saved(block, store, tmp_path):
    source = tiny_model("qwen3_moe", **MOE_MODELS["qwen3_moe"] | {"num_experts": 8})
    expected = export(source, tmp_path / "in", block, store, "layers")
    with pytest.warns(qr.QuantizationWarning, match=r"dequantized: model.layers.0.mlp.gate.weight"):
        model = load(tmp_path / "in")
    assert {"q_proj", "gate_up_proj"} <= packed(model)
    assert error(logits(model), expected) < 1e-5
    qr.save(model, tmp_path / "out")
    assert error(logits(load(tmp_path / "out")), expected) < 1e-5


def test_a_stored_embedding_is_shared_with_the_head(tmp_path):
    expected = export(tiny_model("gemma3_text"), tmp_path, FP8_BLOCK, as_fp8, "embed", "mlp")
    model = load(tmp_path)
    assert model.lm_head.codes is model.model.embed_tokens.codes
    assert error(logits(model), expected) < 1e-5


def test_a_stack_with_some_float_experts_is_dequantized(tmp_path):
    source = tiny_model("qwen3_moe", **MOE_MODELS["qwen3_moe"])
    expected = export(source, tmp_path, FP8_BLOCK, as_fp8, "experts.1.up_proj", "down_proj")
    with pytest.warns(qr.QuantizationWarning, match="dequantized: .*experts.gate_up_proj"):
        model = load(tmp_path)
    assert packed(model) == {"down_proj"}
    assert error(logits(model), expected) < 1e-5


@pytest.mark.parametrize("model_class", ["GteForMaskedLM", "LaraMiniForCausalLM"])
def test_a_layer_that_transformers_splits_its_own_way(model_class, tmp_path, cli):
    """GTE's `up_gate_proj` has up first, unlike ERNIE's."""
    architecture = Architecture(model_class)
    source = architecture.build()
    source.save_pretrained(tmp_path / "in")
    expected = architecture.run(qr.quantize(source, "wint8", activations="a16"))
    assert error(architecture.run(load(tmp_path / "in", "wint8")), expected) < 1e-5
    assert cli("quantize", tmp_path / "in", "-q", "wint8", "-o", tmp_path / "out")[0] == 0
    model = load(tmp_path / "out")
    assert packed(model) == packed(source)
    assert error(architecture.run(model), expected) < 1e-5


def test_a_dequantized_module_runs_in_an_offloaded_block(tmp_path):
    source = tiny_model("qwen3_moe", **MOE_MODELS["qwen3_moe"])
    expected = export(source, tmp_path / "in", FP8_BLOCK, as_fp8, "mlp.gate.", "q_proj")
    places = {"model.embed_tokens": "cpu", "model.layers.0": "cpu", "model.layers.1": "disk"}
    places |= dict.fromkeys(["model.norm", "model.rotary_emb", "lm_head"], "cpu")
    with pytest.warns(qr.QuantizationWarning, match="dequantized"):
        model = load(tmp_path / "in", device_map=places, offload_folder=tmp_path / "offloaded")
    assert error(logits(model), expected) < 1e-5


def test_a_subclass_keeps_its_own_forward_pass(framework, tmp_path, rng):
    class Doubled(framework.nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    stored, weight = as_gptq(rng.normal(size=(16, 32)).astype("f"))
    tensors = {f"fc.{suffix}": each for suffix, each in stored.items()}
    write_checkpoint(tmp_path, {"quantization_config": GPTQ_BLOCK}, tensors)
    layer = framework.linear(weight * 0)
    layer.__class__ = Doubled
    with pytest.warns(qr.QuantizationWarning, match="dequantized: fc.weight"):
        qr.load_weights(framework.tree({"fc": layer}), tmp_path)
    x = rng.normal(size=(3, 32))
    assert error(to_numpy(layer(framework.tensor(x)).detach()), 2 * x @ weight.T) < 1e-5


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_a_model_that_was_cast_to_fp8_loads_and_saves(dtype, tmp_path, cli):
    source = tiny_model().to(dtype)
    source.save_pretrained(tmp_path / "in")
    expected = logits(source.float())
    model = load(tmp_path / "in", dtype="float32")
    assert bool(packed(model)) == (dtype == torch.float8_e4m3fn)
    assert error(logits(model), expected) < 1e-2  # the rotary frequencies were cast too
    assert load(tmp_path / "in").dtype == torch.bfloat16
    qr.save(model, tmp_path / "out")
    assert error(logits(load(tmp_path / "out")), logits(model)) < 1e-5
    assert cli("quantize", tmp_path / "in", "-q", "wint8", "-o", tmp_path / "int8")[0] == 0
    requantized = load(tmp_path / "in", "wint8", dtype="float32")
    assert 1e-4 < error(logits(requantized), logits(model)) < 0.02
    assert error(logits(load(tmp_path / "int8", dtype="float32")), logits(requantized)) < 1e-5


def test_a_denoiser_that_was_cast_to_fp8_equals_diffusers_own(tmp_path):
    cls = pytest.importorskip("diffusers").FluxTransformer2DModel
    sizes = {"num_layers": 1, "num_single_layers": 1, "attention_head_dim": 32}
    sizes |= {"num_attention_heads": 2, "joint_attention_dim": 64, "pooled_projection_dim": 64}
    cls(**sizes, axes_dims_rope=(8, 12, 12)).to(torch.float8_e4m3fn).save_pretrained(tmp_path)
    model = load(tmp_path, dtype="float32")
    assert "context_embedder" in packed(model)
    found = dict(model.named_parameters())
    found |= {f"{name}.weight": layer.dequantize() for name, layer in quantized_layers(model)}
    expected = cls.from_pretrained(tmp_path, dtype=torch.float32).state_dict()
    assert [name for name in expected if not torch.equal(found[name], expected[name])] == []


@pytest.mark.parametrize(
    ("config", "scale"),
    [({"quantization_config": FP8_BLOCK}, None), ({}, "scale_weight"), ({}, "scale")],
)
def test_fp8_with_promised_or_unknown_scales_is_not_taken_as_cast(config, scale, tmp_path):
    tensors = {"fc.weight": np.ones((8, 8), FP8)}
    if scale:
        tensors[f"fc.{scale}"] = np.float32(0.5)
    with pytest.raises(qr.QuantizationError, match="fc: .*scale"):
        qr.read_weight(write_checkpoint(tmp_path, config, tensors), "fc")


def test_only_what_pretraining_alone_uses_may_be_missing(tmp_path, cli):
    wav2vec2, folder = ARCHITECTURES["wav2vec2"], tmp_path / "in"
    source = wav2vec2.build()
    source.save_pretrained(folder)
    tensors = read_tensors(folder / "model.safetensors")
    del tensors["wav2vec2.masked_spec_embed"]
    write_checkpoint(folder, source.config.to_dict(), tensors)
    assert error(wav2vec2.run(load(folder)), wav2vec2.run(source)) < 1e-6
    assert cli("quantize", folder, "-q", "wint8", "-o", tmp_path / "out")[0] == 0
    del tensors["lm_head.bias"]
    with pytest.raises(qr.QuantizationError, match=r"no tensor for lm_head\.bias"):
        load(write_checkpoint(folder, source.config.to_dict(), tensors))


def test_a_drafting_block_and_the_pooling_files_come_along(tmp_path, cli):
    source = tiny_model(architectures=["LlamaForCausalLM"])
    tensors = {name: each.numpy() for name, each in source.state_dict().items()}
    draft = {name.replace(".1.", ".2."): each for name, each in tensors.items() if ".1." in name}
    draft["model.layers.2.eh_proj.weight"] = np.ones((128, 256), "f")
    folder = write_checkpoint(tmp_path / "in", source.config.to_dict(), tensors | draft)
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text("{}")
    qr.save(load(folder, "wint8"), tmp_path / "saved")
    assert cli("quantize", folder, "-q", "wint8", "-o", tmp_path / "written")[0] == 0
    for out in (tmp_path / "saved", tmp_path / "written"):
        modules = {name.rpartition(".")[0] for name in read_tensors(out / "model.safetensors")}
        assert modules >= {name.rpartition(".")[0] for name in draft}
        assert (out / "1_Pooling/config.json").exists()


def test_a_stack_that_computes_its_own_way_is_dequantized(tmp_path, rng):
    stored, weight = as_fp8(rng.normal(size=(4, 16, 32)).astype("f"))
    tensors = {f"experts.down_proj.{suffix}": each for suffix, each in stored.items()}
    write_checkpoint(tmp_path, {"quantization_config": FP8_BLOCK}, tensors)
    experts = torch.nn.Module()
    experts.down_proj = torch.nn.Parameter(torch.zeros(4, 16, 32))
    with pytest.warns(qr.QuantizationWarning, match="dequantized: experts.down_proj"):
        qr.load_weights(torch.nn.ModuleDict({"experts": experts}), tmp_path)
    assert np.array_equal(experts.down_proj.detach(), weight)


def as_fp8_along(weight, axis):
    scale = abs(weight).max(axis, keepdims=True) / np.float32(448)
    codes = (weight / scale).astype(FP8)
    return codes, scale, codes.astype("f") * scale


@pytest.mark.parametrize(
    ("codes", "scale", "axis"),
    [
        ("moe.bank.weight", "moe.bank.weight_scale", 2),
        ("moe.w_in", "moe.w_in_scale", 1),
        ("experts.w_in", "experts.w_in.weight_scale", 2),
        ("conv.weight", "conv.weight_scale", (1, 2)),
    ],
)
def test_three_axes_under_an_unknown_name_are_dequantized(codes, scale, axis, tmp_path, rng, cli):
    stored, scales, weight = as_fp8_along(rng.normal(size=(4, 16, 16)).astype("f"), axis)
    block = {"quant_method": "modelopt", "quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}
    config = {"quantization_config": block, "dtype": "float32"}
    source = write_checkpoint(tmp_path / "in", config, {codes: stored, scale: scales})
    model = owner = torch.nn.Module()
    *path, leaf = codes.split(".")
    for part in path:
        owner.add_module(part, torch.nn.Module())
        owner = getattr(owner, part)
    owner.register_parameter(leaf, torch.nn.Parameter(torch.zeros(4, 16, 16)))
    with pytest.warns(qr.QuantizationWarning, match=f"dequantized: {codes}"):
        qr.load_weights(model, source)
    assert np.array_equal(model.get_parameter(codes).detach(), weight)
    options = "--format", "float", "--dtype", "float32"
    assert cli("convert", source, *options, "-o", tmp_path / "out")[0] == 0
    written = read_tensors(tmp_path / "out" / "model.safetensors")
    assert written.keys() == {codes} and np.array_equal(written[codes], weight)


@pytest.mark.parametrize(
    ("architecture", "parts"),
    [
        (ARCHITECTURES["mamba"], ("conv1d.weight", "in_proj.weight")),
        # transformers joins these three convolutions into one.
        (Architecture("OlmoHybridForCausalLM"), ("q_conv1d", "v_conv1d", "down_proj")),
        (ARCHITECTURES["ernie4_5_vl_moe"], ("mlp.gate.weight", "o_proj")),
    ],
    ids=["convolution", "joined", "transposed"],
)
def test_what_no_layer_can_pack_is_dequantized(architecture, parts, tmp_path, cli):
    source = architecture.build()
    source.save_pretrained(tmp_path / "in")
    floats = read_tensors(tmp_path / "in" / "model.safetensors")
    tensors = dict(floats)
    for name in [n for n in floats if n.endswith("weight") and any(part in n for part in parts)]:
        if not floats[name].any():
            floats[name] += np.arange(floats[name].shape[-1])
        stored, floats[name] = as_fp8(floats[name])
        tensors |= {name: stored["weight"], f"{name}_scale": stored["weight_scale"]}
    config = json.loads((tmp_path / "in" / "config.json").read_text())
    expected = type(source).from_pretrained(write_checkpoint(tmp_path / "in", config, floats))
    write_checkpoint(tmp_path / "in", config | {"quantization_config": FP8_BLOCK}, tensors)
    with pytest.warns(qr.QuantizationWarning, match="dequantized"):
        model = load(tmp_path / "in")
    assert packed(model)
    qr.save(model, tmp_path / "saved", format="qregistry")
    code, _, messages = cli(
        "convert", tmp_path / "in", "--format", "qregistry", "-o", tmp_path / "out"
    )
    assert code == 0, messages
    with warnings.catch_warnings(action="ignore", category=qr.QuantizationWarning):
        others = load(tmp_path / "saved"), load(tmp_path / "out")
    for each in (model, *others):
        assert all(p.equal(expected.get_parameter(name)) for name, p in each.named_parameters())
        assert error(architecture.run(each), architecture.run(expected)) < 1e-5


@pytest.mark.parametrize(
    ("name", "parts"),
    [
        ("qwen2_moe", ("layers",)),
        ("qwen3_moe", ("experts.1.up_proj", "down_proj")),
        ("opt", ("embed_positions", "fc1")),
    ],
)
def test_explain_counts_what_is_dequantized_as_float(name, parts, tmp_path, cli):
    export(ARCHITECTURES[name].build(), tmp_path, FP8_BLOCK, as_fp8, *parts)
    totals = json.loads(cli("explain", tmp_path, "--json")[1])["totals"]
    with pytest.warns(qr.QuantizationWarning, match="dequantized"):
        model = load(tmp_path)
    buffers = [each for _, layer in quantized_layers(model) for each in layer.packed()]
    assert totals["quantized_bytes"] == sum(b.nbytes for b in buffers if not b.is_floating_point())
    assert totals["float_bytes"] == sum(each.nbytes for each in model.parameters())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_rwkv_that_has_run_is_quantized_and_saved_with_its_weights_undivided(dtype, tmp_path):
    rwkv = ARCHITECTURES["rwkv"]
    fresh, used = rwkv.build().to(dtype), rwkv.build().to(dtype)
    exact = rwkv.run(used).float()
    for model in (fresh, used):
        qr.quantize(model, "wint8", activations="a16")
    qr.save(used, tmp_path / "out")
    for model in (fresh, used, load(tmp_path / "out"), copy.deepcopy(fresh).train()):
        assert error(rwkv.run(model).float(), exact) < 0.02


def test_a_model_with_layers_all_its_own_is_written_and_loaded(tmp_path, cli):
    ibert = Architecture("IBertForMaskedLM")
    source = ibert.build()
    source.save_pretrained(tmp_path / "in")
    code, _, messages = cli("quantize", tmp_path / "in", "-q", "wint8", "-o", tmp_path / "out")
    assert code == 0, messages
    with pytest.warns(qr.QuantizationWarning, match="dequantized"):
        model = load(tmp_path / "out")
    assert 0 < error(ibert.run(model), ibert.run(source)) < 0.02


def test_a_linear_layer_with_its_own_forward_pass_stays_float_by_every_route(tmp_path, cli):
    deepseek = Architecture("DeepseekV4ForCausalLM")
    deepseek.build().save_pretrained(tmp_path / "in")
    assert cli("quantize", tmp_path / "in", "-q", "wint8", "-o", tmp_path / "out")[0] == 0
    loaded, written = load(tmp_path / "in", "wint8"), load(tmp_path / "out")
    assert error(deepseek.run(written), deepseek.run(loaded)) < 1e-5


def test_a_rule_for_a_router_that_is_no_layer_is_not_dropped_in_silence(tmp_path):
    tiny_model("qwen3_moe", **MOE_MODELS["qwen3_moe"]).save_pretrained(tmp_path)
    with pytest.warns(qr.QuantizationWarning, match=r"stay float.*layers.0.mlp.gate"):
        load(tmp_path, {"quantization": "wint8", "rules": {"mlp.gate": "wint8"}})
