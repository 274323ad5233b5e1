import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest

import qregistry as qr
from qregistry import components
from qregistry.components import OptimizationArtifacts, format_quantization_summary
from qregistry.components.artifacts import artifact_name
from qregistry.config.flags import read_flag
from qregistry.loading.state import quantized_layers
from support import run_python, tiny_model

FP8, FP4 = "e4m3", "e2m1"
# Each layer's element type under fp8 and under mixed_nvfp4.
LAYERS = {
    "backbone.visual.blocks.0.attn.qkv": (FP8, FP8),
    "backbone.language_model.layers.0.self_attn.q_proj": (FP8, FP4),
    "backbone.language_model.layers.0.self_attn.o_proj": (FP8, FP8),
    "backbone.language_model.layers.0.mlp.gate_proj": (FP8, FP4),
    "backbone.language_model.layers.0.mlp.down_proj": (FP8, FP8),
    "backbone.language_model.lm_head": (None, None),
    "action_head.model.transformer_blocks.0.attn1.to_q": (FP8, FP8),
    "action_head.model.transformer_blocks.0.norm1.linear": (FP8, FP8),
    "action_head.model.transformer_blocks.0.ff.net.0.proj": (FP8, FP4),
    "action_head.model.transformer_blocks.0.ff.net.2": (FP8, FP4),
    "action_head.model.proj_out_2": (FP8, FP8),
    "action_head.vl_self_attention.transformer_blocks.0.attn1.to_q": (None, None),
    "action_head.vl_self_attention.transformer_blocks.0.ff.net.0.proj": (FP8, FP8),
    "action_head.vl_self_attention.transformer_blocks.0.ff.net.2": (FP8, FP8),
    "action_head.state_encoder.layer1": (None, None),
    "between": (None, None),
}


def elements(model):
    return {n: layer.quant_method.scheme.weight.element for n, layer in quantized_layers(model)}


def tree(framework, names):
    return framework.tree({name: framework.linear(np.eye(32)) for name in names})


def test_precisions():
    rows = {name: components.component_precisions(name) for name in ("none", "fp8", "mixed_nvfp4")}
    assert rows == {
        "none": {"vit": "fp32", "llm": "bf16", "dit": "bf16", "aux": "bf16"},
        "fp8": {"vit": "fp8", "llm": "fp8", "dit": "fp8", "aux": "fp16"},
        "mixed_nvfp4": {"vit": "fp8", "llm": "nvfp4", "dit": "nvfp4", "aux": "fp16"},
    }
    rows["fp8"]["vit"] = "changed"
    assert components.component_precisions("fp8")["vit"] == "fp8"


def test_tags():
    tags = ("fp32", "bf16", "fp16", "fp8", "nvfp4")
    dtypes = ["float32", "bfloat16", "float16", "float16", "float16"]
    assert list(map(components.resolve_dtype, tags)) == dtypes
    boundaries = ["fp32", "bf16", "fp16", "fp16", "fp16", "odd"]
    assert list(map(components.trt_boundary_precision, (*tags, "odd"))) == boundaries
    with pytest.raises(qr.QuantizationError, match="fp32, bf16, fp16, fp8, nvfp4"):
        components.resolve_dtype("int8")


def test_summary():
    for nothing in (None, {}, {"vit_precision": "fp8"}):
        assert format_quantization_summary(nothing) == (
            "Quantization: none (no quantization metadata)"
        )
    metadata = {"quantization": "none", "vit_precision": "fp8", "calibration": {}}
    assert format_quantization_summary(metadata) == "Quantization: none"
    metadata["quantization"] = "fp8"
    two = "Quantization: fp8\n  vit=fp8, llm=?, dit=?, aux=?"
    assert format_quantization_summary(metadata) == two
    assert format_quantization_summary(metadata | {"calibration": {"samples": 10}}) == (
        f"{two}\n  Calibration: dataset=None, embodiment=None, samples=10"
    )


def test_artifact_names():
    read = OptimizationArtifacts.from_metadata
    assert read("r", {}, "onnx") is read("r", {"optimized_action_head": False}, "onnx") is None
    metadata = {"optimized_action_head": True, "action_head_format_version": None}
    constants = Path("r/action_head_constants.pt")
    found = read("r", metadata, "onnx")
    assert found == OptimizationArtifacts(Path("r/dit_cross_kv_bf16.onnx"), constants, 0)
    metadata |= {"dit_precision": "nvfp4", "action_head_format_version": "1"}
    assert read("r", metadata, "engine") == (
        OptimizationArtifacts(Path("r/dit_cross_kv_nvfp4.engine"), constants, 1)
    )
    with pytest.raises(dataclasses.FrozenInstanceError):
        found.format_version = 1
    assert artifact_name("vit", "vit", "fp32", "onnx") == "vit_fp32.onnx"
    assert artifact_name("vit", "vit", "fp32", "engine") == "vit.engine"


@pytest.mark.parametrize(
    ("column", "flag"), [(0, {"quantization": "fp8", "components": {}}), (1, "mixed_nvfp4")]
)
def test_layers_under_each_policy(framework, column, flag):
    model = qr.quantize(tree(framework, LAYERS), flag)
    assert elements(model) == {name: row[column] for name, row in LAYERS.items() if row[column]}


def test_fp8_alone_is_the_method():
    assert qr.resolve("fp8").name() == "wfp8afp8"
    for flag in (None, {"rules": {"fc": "wint8"}}):
        assert (
            qr.resolve(flag) is None or qr.resolve(flag).resolution.asked == read_flag(flag).block
        )


def test_a_users_policy(framework, tmp_path):
    (tmp_path / "mine.yaml").write_text(
        "quantization: mixed_nvfp4\n"
        "skip: [eyes.last]\n"
        "components:\n"
        "  vit: {modules: [eyes]}\n"
        "  llm: bf16\n"
        "  ears: {modules: [llm.audio], precision: fp16, recipe: wint8}\n"
    )
    names = ("eyes.fc", "eyes.last", "visual.fc", "llm.fc", "llm.audio.fc")
    model = qr.quantize(tree(framework, names), tmp_path / "mine.yaml")
    assert elements(model) == {"eyes.fc": FP8, "llm.audio.fc": "int8"}


def test_a_model_with_one_component(tmp_path, cli):
    model = tiny_model()
    model.save_pretrained(tmp_path)
    found = elements(qr.quantize(model, "mixed_nvfp4"))
    assert len(found) == 14
    assert all(e == (FP8 if n.endswith(("o_proj", "down_proj")) else FP4) for n, e in found.items())
    assert elements(qr.load(tmp_path, "mixed_nvfp4")) == found
    code, out, _ = cli("explain", tmp_path, "-q", "mixed_nvfp4", "--json")
    schemes = [(group["scheme"] or "")[:4] for group in json.loads(out)["layers"]]
    assert (code, schemes.count(FP4), schemes.count(FP8)) == (0, 5, 2)


def test_a_language_model_at_the_top_of_its_config():
    config = qr.resolve("mixed_nvfp4", {"vocab_size": 9, "vision_config": {}})
    assert config.scheme_for("visual.blocks.0.mlp.up_proj").weight.element == FP8
    assert config.scheme_for("model.layers.0.mlp.up_proj").weight.element == FP4


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        ({"components": {"vit": "nvfp4"}}, "component vit: there is no nvfp4 recipe"),
        ({"components": {"vit": "fp9"}}, "unknown precision 'fp9'"),
        ({"components": {"lmm": "fp8"}}, "Did you mean 'llm'"),
        ({"components": {"llm": {"module": "a"}}}, "Did you mean 'modules'"),
        ({"components": {"llm": {"recipe": "wint9"}}}, "component llm: unknown quantization"),
        ({"components": {"llm": {"modules": "brain"}}}, "modules brain do not exist"),
        ({"components": ["llm"]}, "must map names"),
        ({"components": {}, "quantization": "wint4"}, "unknown component policy"),
        ({"components": {}, "skips": []}, "Did you mean 'skip'"),
        ("mixed_nvfp4", "no component .* among the modules fc"),
    ],
)
def test_bad_policies(framework, policy, message):
    with pytest.raises(qr.QuantizationError, match=message):
        qr.quantize(tree(framework, ["fc"]), policy)


def test_policies_import_no_framework():
    script = (
        "import sys, qregistry as qr, qregistry.cli; qr.steps; qr.resolve('mixed_nvfp4');"
        "print({'torch', 'paddle', 'onnx', 'onnxruntime'} & set(sys.modules))"
    )
    assert run_python("-c", script).strip() == "set()"
