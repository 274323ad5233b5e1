"""Checkpoints that are damaged, contradict themselves, or are laid out in unusual ways."""

import json

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import qregistry as qr
from qregistry.backend import get_backend
from qregistry.checkpoint import Header
from support import (
    DATA,
    edited,
    error,
    read_tensors,
    tiny_model,
    to_numpy,
    write_checkpoint,
)

L = "model.layers.0"
DOWN = f"{L}.mlp.down_proj"
UP, STORED = f"{L}.mlp.up_proj", DATA / "checkpoints"


def change(name, how):
    return lambda config, tensors: tensors.update({name: how(tensors.get(name))})


def drop(name):
    return lambda config, tensors: tensors.pop(name)


def drop_all(suffix):
    return lambda config, tensors: [tensors.pop(k) for k in list(tensors) if k.endswith(suffix)]


def negated(array):
    return (-array.astype("f")).astype(array.dtype)


def setting(**options):
    return lambda config, tensors: config["quantization_config"].update(options)


def unquantize_one(config, tensors):
    tensors[f"{UP}.weight"] = tensors[f"{UP}.weight"].astype(ml_dtypes.bfloat16)
    del tensors[f"{UP}.weight_scale_inv"]


def group_size(config, tensors):
    config["quantization_config"]["config_groups"]["group_0"]["weights"]["group_size"] = 64


FROM_HEADERS = [
    ("fp8-block", drop(f"{UP}.weight_scale_inv"), "up_proj: its weight_scale_inv is missing"),
    ("fp8-block", setting(weight_block_size=[64, 64]), r"\[2, 2\], but the config .* \[4, 4\]"),
    ("fp8-block", lambda c, t: c.pop("quantization_config"), "does not cover it"),
    (
        "fp8-block",
        change(f"{UP}.input_scale", lambda _: np.ones(1, "f")),
        "input_scale has no meaning",
    ),
    ("fp8-block", setting(fmt="e5m2"), "fmt.*e5m2"),
    ("modelopt-nvfp4", drop(f"{UP}.weight_scale_2"), "up_proj: its weight_scale_2 is missing"),
    ("modelopt-nvfp4", setting(quant_algo="FP8"), "weight is uint8"),
    ("modelopt-nvfp4", setting(quant_algo="MXFP6"), "MXFP6.*not supported"),
    ("ct-fp8-static-kv", drop(f"{UP}.input_scale"), "up_proj: its input_scale is missing"),
    ("modelopt-fp8", drop(f"{UP}.weight"), "up_proj: .*no known way to store"),
    ("modelopt-fp8-kv", drop(f"{L}.self_attn.v_proj.v_scale"), "v_scale is missing"),
    (
        "modelopt-fp8-kv",
        change(f"{L}.self_attn.o_proj.weight_scale", lambda _: np.ones((), "f")),
        "o_proj",
    ),
    (
        "modelopt-fp8-kv",
        change(f"{L}.self_attn.o_proj.output_scale", lambda _: np.ones((), "f")),
        "output_scale",
    ),
    ("ct-w4a16", group_size, "weight_scale is bfloat16"),
    ("ct-w4a16", setting(transform_config={"config_groups": {"u": {}}}), "rotations"),
    ("ct-w4a16", setting(sparsity_config={"format": "sparse-24-bitmask"}), "sparsity"),
    ("ct-w4a16-asym", drop(f"{UP}.weight_zero_point"), "weight_zero_point is missing"),
    ("gptq-int4", setting(bits=8), "but the config"),
    ("gptq-int4", setting(bits=5), "bits.*got 5"),
    ("gptq-int4", setting(checkpoint_format="marlin"), "marlin"),
    ("awq-gemm", setting(version="GEMV"), "gemv"),
    ("gptq-int4-desc-act", drop(f"{UP}.g_idx"), "up_proj: its g_idx is missing"),
    ("ct-w4a16-actorder-legacy", drop(f"{UP}.weight_g_idx"), "up_proj: its weight_g_idx is miss"),
    ("modelopt-int4-awq", drop(f"{DOWN}.pre_quant_scale"), "down_proj: its pre_quant_scale is"),
    ("modelopt-w4a8-awq", drop_all("pre_quant_scale"), "proj: its pre_quant_scale is missing"),
    ("awq-gemm", change(f"{UP}.lora_A.weight", lambda _: np.ones((2, 8), "f")), "lora_A.* no mean"),
    ("awq-gemm", change(f"{L}.attn.act.scales", lambda _: np.ones(8, "f")), "follows .*attn.act"),
    ("gptoss-mxfp4", drop(f"{L}.mlp.experts.down_proj_scales"), "down_proj: its scales is missing"),
]


@pytest.mark.parametrize(("name", "edit", "message"), FROM_HEADERS, ids=range(len(FROM_HEADERS)))
def test_faults_in_headers_are_found_before_any_tensor_is_read(
    name, edit, message, tmp_path, monkeypatch, cli
):
    folder = edited(name, tmp_path, edit)
    monkeypatch.setattr(Header, "read", None)
    with pytest.raises(qr.QuantizationError, match=message):
        qr.load(folder)
    assert cli("explain", folder)[0] == 2


@pytest.mark.parametrize(
    ("name", "edit", "message"),
    [
        (
            "fp8-block",
            change(f"{UP}.weight_scale_inv", lambda a: a * np.nan),
            "NaN or infinity in its scales",
        ),
        ("fp8-block", unquantize_one, "weight_scale_inv is missing"),
        ("fp8-block", setting(scale_fmt="ue8m0"), "not e8m0 values"),
        (
            "fp8-block",
            change(f"{UP}.weight", lambda a: (a.astype("f") * np.nan).astype(a.dtype)),
            "NaN in its FP8",
        ),
        ("ct-mxfp4", change(f"{UP}.weight_scale", lambda a: a | 255), "NaN or infinity"),
        ("ct-nvfp4", change(f"{UP}.weight_global_scale", np.zeros_like), "second scale"),
        ("modelopt-fp8", change(f"{UP}.input_scale", np.zeros_like), "input scale is not positive"),
        ("gptq-int4-desc-act", change(f"{UP}.g_idx", lambda a: a + 1), "group index is outside"),
        ("gptq-int4-desc-act", setting(sym=True), '"sym": true'),
        ("gptq-int4-desc-act", change(f"{UP}.g_idx", np.zeros_like), "groups of scales unused"),
        ("gptq-int4-desc-act", change(f"{UP}.g_idx", lambda a: a + np.int64(2**32)), "outside"),
        ("ct-nvfp4", change(f"{UP}.weight_global_scale", lambda a: a * np.inf), "infinite global"),
        ("ct-nvfp4", change(f"{UP}.weight_global_scale", negated), "negative .* second scale"),
        ("ct-mxfp4", change(f"{UP}.weight_scale", np.zeros_like), "scales are all zero"),
        ("ct-w4a16", change(f"{UP}.weight_scale", np.zeros_like), "scales are all zero"),
        ("awq-gemm", change(f"{UP}.scales", np.zeros_like), "scales are all zero"),
        ("fp8-block", change(f"{UP}.weight_scale_inv", np.zeros_like), "scales are all zero"),
        ("modelopt-nvfp4", change(f"{UP}.weight_scale_2", np.zeros_like), "second scale is zero"),
        (
            "modelopt-nvfp4",
            change(f"{UP}.weight_scale_2", lambda a: a + np.float32(1e37)),
            "overflow",
        ),
        ("modelopt-fp8", change(f"{UP}.weight_scale", negated), "negative number in its scales"),
    ],
    ids=range(20),
)
def test_faults_in_values_name_the_layer(name, edit, message, tmp_path, cli):
    folder = edited(name, tmp_path / "in", edit)
    with pytest.raises(qr.QuantizationError, match=f"up_proj: .*{message}"):
        qr.read_weight(folder, UP)
    assert cli("convert", folder, "--format", "qregistry", "-o", tmp_path / "out")[0] == 2
    assert not (tmp_path / "out").exists()


def test_negative_scales_of_integers_are_read_as_autoround_writes_them(tmp_path):
    folder = edited("gptq-int4", tmp_path, change(f"{UP}.scales", negated))
    assert np.array_equal(qr.read_weight(folder, UP), -qr.read_weight(STORED / "gptq-int4", UP))


@pytest.mark.parametrize("code", [0, 127])  # Paddle writes junk codes for a weight of zeros
def test_a_weight_of_zeros_may_have_zero_scales(code, tmp_path):
    def edit(config, tensors):
        tensors[f"{UP}.weight"][:] = code
        tensors[f"{UP}.weight_scale"][:] = 0

    assert not qr.read_weight(edited("ct-w8a8-int8", tmp_path, edit), UP).any()


def test_a_dead_expert_whose_float16_scales_underflowed_draws_a_warning(tmp_path):
    expert = f"{L}.mlp.experts.1.up_proj"
    edit = change(f"{expert}.weight_scale", lambda a: (a.astype("f") * 1e-9).astype("f2"))
    with pytest.warns(qr.QuantizationWarning, match="experts.1.up_proj: its scales are all zero"):
        assert not qr.read_weight(edited("ct-w4a16-qwen3-moe", tmp_path, edit), expert).any()


def test_modelopt_int4_without_awq_needs_no_pre_quant_scale(tmp_path):
    folder = edited("modelopt-int4-awq", tmp_path, drop_all("pre_quant_scale"))
    side = json.loads((folder / "hf_quant_config.json").read_text())
    side["quantization"]["pre_quant_scale"] = False
    (folder / "hf_quant_config.json").write_text(json.dumps(side))
    expected = qr.read_weight(STORED / "modelopt-int4-awq", DOWN)
    assert np.array_equal(qr.read_weight(folder, DOWN), expected)


def test_our_own_modelopt_files_promise_each_pre_quant_scale(tmp_path, cli):
    out = tmp_path / "out"
    assert cli("convert", STORED / "modelopt-int4-awq", "--format", "modelopt", "-o", out)[0] == 0
    tensors = read_tensors(out / "model.safetensors")
    del tensors[f"{DOWN}.pre_quant_scale"]
    write_checkpoint(out, json.loads((out / "config.json").read_text()), tensors)
    with pytest.raises(qr.QuantizationError, match="down_proj: its pre_quant_scale is missing"):
        qr.read_weight(out, DOWN)


def test_awq_activation_scales_divide_the_input_of_the_next_layer(tmp_path, rng):
    torch = pytest.importorskip("torch")
    divisor = rng.uniform(0.5, 3, 256).astype("f2")
    folder = edited(
        "awq-gemm", tmp_path / "in", change(f"{L}.mlp.act_fn.scales", lambda _: divisor)
    )
    x = torch.randn(3, 256)
    expected = (x.numpy() / divisor) @ qr.read_weight(STORED / "awq-gemm", DOWN).T
    model = qr.load(folder, dtype="float32", activations="a16")
    assert error(model.get_submodule(DOWN)(x).detach(), expected) < 1e-5
    qr.save(model, tmp_path / "out", "qregistry")
    again = qr.load(tmp_path / "out", dtype="float32", activations="a16")
    assert error(again.get_submodule(DOWN)(x).detach(), expected) < 1e-3


@pytest.mark.parametrize("name", ["input_layernorm.bias", "input_layernorm.smooth_scale"])
def test_a_tensor_that_a_quantizer_added_to_a_norm_is_not_dropped(name, tmp_path):
    pytest.importorskip("torch")
    folder = edited("awq-gemm", tmp_path, change(f"{L}.{name}", lambda _: np.ones(256, "f2")))
    with pytest.raises(qr.QuantizationError, match=f"{name}, which the model's LlamaRMSNorm"):
        qr.load(folder)


def test_a_vision_tower_does_not_decide_the_layout(tmp_path, rng):
    name, weight = "model.visual.blocks.0.mlp.down_proj", rng.normal(size=(64, 128)).astype("f")
    write_checkpoint(tmp_path, {"text_config": {"hidden_size": 128}}, {f"{name}.weight": weight})
    assert np.array_equal(qr.read_weight(tmp_path, name), weight)


def test_a_block_beside_float_weights(tmp_path):
    config = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
    write_checkpoint(tmp_path, config, {f"{UP}.weight": np.ones((8, 8), ml_dtypes.bfloat16)})
    with pytest.raises(qr.QuantizationError, match="up_proj: .*weight_scale_inv is missing"):
        qr.load(tmp_path)


def test_a_missing_float_tensor_is_an_error(tmp_path):
    pytest.importorskip("torch")
    with pytest.raises(qr.QuantizationError, match="no tensor for model.norm.weight"):
        qr.load(edited("awq-gemm", tmp_path, drop("model.norm.weight")))


def test_ragged_blocks_with_bfloat16_scales_are_used_as_stored(tmp_path, framework, rng):
    codes = rng.standard_normal((576, 1368)).astype(ml_dtypes.float8_e4m3fn)
    scales = (0.3 + rng.random((5, 11))).astype(ml_dtypes.bfloat16)
    config = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
    write_checkpoint(tmp_path, config, {"fc.weight": codes, "fc.weight_scale_inv": scales})
    expected = codes.astype("f") * np.kron(scales.astype("f"), np.ones((128, 128)))[:576, :1368]
    model = qr.load_weights(
        framework.tree({"fc": framework.linear(expected * 0)}), tmp_path, activations="a16"
    )
    x = rng.standard_normal((3, 1368))
    np.testing.assert_array_equal(to_numpy(model.fc.dequantize()), expected)
    assert error(model.fc(framework.tensor(x)), x @ expected.T) < 1e-6


@pytest.mark.parametrize(
    "name", ["modelopt-fp8", "modelopt-nvfp4", "fp8-block-ragged", "gptq-int4-desc-act"]
)
def test_fusing_keeps_each_parts_scales(name, tmp_path, framework):
    def double(config, tensors):
        if f"{UP}.weight_scale_2" in tensors:
            tensors[f"{UP}.weight_scale_2"] = tensors[f"{UP}.weight_scale_2"] * np.float32(2)

    folder = edited(name, tmp_path, double)
    parts = {
        "self_attn.qkv_proj": [f"self_attn.{c}_proj" for c in "qkv"],
        "mlp.up_gate_proj": ["mlp.gate_proj", "mlp.up_proj"],
        "self_attn.o_proj": ["self_attn.o_proj"],
        "mlp.down_proj": ["mlp.down_proj"],
    }
    weights = {
        f"{L}.{fused}": np.concatenate([qr.read_weight(folder, f"{L}.{part}") for part in names])
        for fused, names in parts.items()
    }
    layers = {key: framework.linear(weight * 0) for key, weight in weights.items()}
    qr.load_weights(framework.tree(layers), folder)
    for key, layer in layers.items():
        np.testing.assert_array_equal(to_numpy(layer.dequantize()), weights[key])


def gptq(folder, stored_zero, bits=4, **block):
    """Every code is the middle one, so the right weight is zero."""
    per_word, ones = 32 // bits, 0xFFFFFFFF // ((1 << bits) - 1)
    tensors = {
        "fc.qweight": np.full((128 // per_word, 16), ones << bits - 1, np.uint32).view(np.int32),
        "fc.qzeros": np.full((1, 16 // per_word), ones * stored_zero, np.uint32).view(np.int32),
        "fc.scales": np.ones((1, 16), np.float16),
    }
    block = {"quant_method": "gptq", "bits": bits, "group_size": 128, **block}
    return qr.read_weight(write_checkpoint(folder, {"quantization_config": block}, tensors), "fc")


@pytest.mark.parametrize("sym", [True, False])
def test_gptq_zero_points_in_both_versions(tmp_path, sym):
    assert not gptq(tmp_path, 7, sym=sym).any()
    assert not gptq(tmp_path, 127, bits=8, sym=sym).any()
    assert not gptq(tmp_path, 8, sym=sym, checkpoint_format="gptq_v2").any()
    exported = {"quant_method": "auto-round", "sym": sym}
    assert not gptq(tmp_path, 7, packing_format="auto_round:auto_gptq", **exported).any()
    assert not gptq(tmp_path, 8, packing_format="auto_round", **exported).any()


@pytest.mark.parametrize(("zero", "tag"), [(8, "gptq"), (7, "gptq_v2")])
def test_a_tag_that_contradicts_the_zeros_is_detected(tmp_path, zero, tag):
    with pytest.warns(qr.QuantizationWarning, match="contradict"):
        assert not gptq(tmp_path, zero, checkpoint_format=tag).any()


def test_per_tensor_fp8_and_auto_rounds_awq_export(tmp_path):
    def as_fp8(config, tensors):
        config["quantization_config"] = {"quant_method": "fp8", "activation_scheme": "static"}

    as_awq = setting(quant_method="auto-round", packing_format="auto_round:auto_awq")
    for name, edit in (("modelopt-fp8", as_fp8), ("awq-gemm", as_awq)):
        found = qr.read_weight(edited(name, tmp_path / name, edit), UP)
        np.testing.assert_array_equal(found, qr.read_weight(STORED / name, UP))


@pytest.fixture
def sharded(tmp_path):
    """Alternate tensors go to each of two shards, so every module spans both."""
    folder = edited("ct-nvfp4", tmp_path / "model", lambda *_: None)
    tensors = read_tensors(folder / "model.safetensors")
    places = {name: f"model-{i % 2}-of-2.safetensors" for i, name in enumerate(sorted(tensors))}
    for shard in set(places.values()):
        safetensors.numpy.save_file(
            {k: v for k, v in tensors.items() if places[k] == shard},
            folder / shard,
            {"format": "pt"},
        )
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(
        json.dumps({"metadata": {}, "weight_map": places})
    )
    return folder


def test_a_module_may_span_shards(sharded):
    torch = pytest.importorskip("torch")
    whole, parts = (
        qr.load(f, device="cpu")(torch.arange(9)[None]).logits
        for f in (STORED / "ct-nvfp4", sharded)
    )
    assert torch.equal(whole, parts)


def repoint(folder, target):
    index = folder / "model.safetensors.index.json"
    (folder / "model-0-of-2.safetensors").rename(folder.parent / "outside.safetensors")
    index.write_text(index.read_text().replace("model-0-of-2.safetensors", target))


def rewrite(folder, how):
    shard = folder / "model-0-of-2.safetensors"
    shard.write_bytes(how(shard.read_bytes()))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: (f / "model-1-of-2.safetensors").unlink(), "lacks the shard model-1-of-2"),
        (lambda f: (f / "model.safetensors.index.json").unlink(), "index.json is missing"),
        (lambda f: repoint(f, "../outside.safetensors"), "points outside its folder"),
        (lambda f: repoint(f, str(f.parent / "outside.safetensors")), "points outside its folder"),
        (lambda f: rewrite(f, lambda data: data[:-1]), "model-0-of-2.*truncated"),
        (lambda f: rewrite(f, lambda data: data[:20]), "truncated"),
        (lambda f: rewrite(f, lambda data: b""), "truncated"),
        (lambda f: rewrite(f, lambda data: data.replace(b"[128,", b"[129,")), "header is damaged"),
        (lambda f: rewrite(f, lambda data: b"version https://git-lfs"), "git lfs pull"),
    ],
    ids=range(9),
)
def test_damaged_files(sharded, damage, message):
    damage(sharded)
    with pytest.raises(qr.QuantizationError, match=message):
        qr.load(sharded)


def test_load_weights_changes_nothing_if_the_model_does_not_fit(framework):
    layers = {UP: framework.linear(np.ones((255, 128)))}
    with pytest.raises(
        qr.QuantizationError, match=r"up_proj: the model needs the shape \[255, 128\]"
    ):
        qr.load_weights(framework.tree(layers), STORED / "awq-gemm")
    layers = {UP: framework.linear(np.ones((256, 128)))}
    with pytest.raises(qr.QuantizationError, match="no layer that can take .*down_proj"):
        qr.load_weights(framework.tree(layers), STORED / "awq-gemm")
    assert to_numpy(layers[UP].weight).all()


def test_rules_reach_layers_that_a_checkpoint_left_float():
    pytest.importorskip("torch")
    model = qr.load(
        STORED / "ct-mixed", {"rules": {"o_proj": "wint8", "lm_head": "wint4"}}, device="cpu"
    )
    layers = (
        model.model.layers[0].self_attn.o_proj,
        model.lm_head,
        model.model.layers[0].self_attn.q_proj,
    )
    assert [m.quant_method.scheme.weight.element for m in layers] == ["int8", "int4", "e4m3"]


def test_a_fastdeploy_block_over_float_weights_quantizes_them(tmp_path):
    model = tiny_model()
    model.save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    config["quantization_config"] = {"quantization": "wint8"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert not qr.resolve(None, tmp_path).is_quantized
    found = qr.load(tmp_path, device="cpu").get_submodule(UP).dequantize()
    assert 0 < error(found, model.get_submodule(UP).weight) < 0.01


def test_quantized_weights_in_a_pickle_are_read_with_their_scales(tmp_path):
    torch, load_file = (
        pytest.importorskip("torch"),
        pytest.importorskip("safetensors.torch").load_file,
    )
    folder = edited("modelopt-fp8", tmp_path, lambda *_: None)
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    expected = qr.read_weight(STORED / "modelopt-fp8", UP)
    (folder / "model.safetensors").write_text("not read")
    layer = qr.load(folder, use_safetensors=False).get_submodule(UP)
    assert np.array_equal(layer.dequantize(), expected)
    (folder / "model.safetensors").unlink()
    (folder / "pytorch_model.bin").unlink()
    with pytest.raises(qr.QuantizationError, match="holds no weights"):
        qr.load(folder)


def test_a_stored_bias_is_not_dropped_unless_it_is_zero(tmp_path):
    pytest.importorskip("torch")
    zeros, ones = (change(f"{UP}.bias", lambda _, v=v: np.full(256, v, "f2")) for v in (0, 1))
    assert qr.load(edited("gptq-int4", tmp_path, zeros)).get_submodule(UP).bias is None
    with pytest.raises(qr.QuantizationError, match="up_proj: the checkpoint has a bias"):
        qr.load(edited("gptq-int4", tmp_path, ones))


def test_subfolder():
    pytest.importorskip("torch")
    found = qr.load(STORED, subfolder="awq-gemm", device="cpu").get_submodule(UP).dequantize()
    np.testing.assert_array_equal(found, qr.read_weight(STORED / "awq-gemm", UP))


@pytest.mark.parametrize("fused_on_disk", [False, True])
@pytest.mark.parametrize("flag", [None, "wint8"])
def test_each_rank_gets_its_own_heads_of_a_fused_qkv(fused_on_disk, flag, tmp_path, monkeypatch):
    torch = pytest.importorskip("torch")
    rows = np.arange(256, dtype="f")[:, None].repeat(128, 1)  # each holds its own number
    parts = dict(zip(("q_proj", "k_proj", "v_proj"), np.split(rows, [128, 192]), strict=True))
    stored = {"qkv_proj": rows} if fused_on_disk else parts
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    write_checkpoint(tmp_path, heads, {f"attn.{name}.weight": w for name, w in stored.items()})
    layer = torch.nn.Linear(128, 256, bias=False)
    model = torch.nn.ModuleDict({"attn": torch.nn.ModuleDict({"qkv_proj": layer})})
    monkeypatch.setattr(type(get_backend("torch")), "rank", lambda *_: 1)
    qr.load_weights(model, tmp_path, flag, tensor_parallel_size=2)
    weight = to_numpy(layer.dequantize() if flag else layer.weight.detach())
    assert error(weight, rows[np.r_[64:128, 160:192, 224:256]]) < 0.005
