"""`convert` on other tools' checkpoints."""

import json

import ml_dtypes
import numpy as np
import pytest

import qregistry as qr
from support import CHECKPOINTS, DATA, edited, error, read_tensors
from written import assert_same_weights, block_of, plan_of, tensors_of, weights_of

OWN = {"ct": "compressed-tensors", "gptoss": "mxfp4"}
EXACT = 3e-7  # compressed-tensors stores the reciprocal of a second scale


def source(name):
    return DATA / "checkpoints" / name


def own_format(name):
    prefix = name.partition("-")[0]
    return OWN.get(prefix, prefix)


@pytest.mark.parametrize("name", sorted(set(CHECKPOINTS) - {"fp8-block-ragged"}))
def test_through_the_native_format_and_back(name, run, tmp_path):
    native, back = tmp_path / "native", tmp_path / "back"
    run("convert", source(name), "--format", "qregistry", "-o", native)
    run("convert", native, "--format", own_format(name), "-o", back)
    before = plan_of(source(name))
    for folder in (native, back):
        assert_same_weights(weights_of(folder), weights_of(source(name)), EXACT)
        after = plan_of(folder)
        assert after.cache == before.cache
        assert after.cache_scales.keys() == before.cache_scales.keys()
        for key, scales in before.cache_scales.items():
            assert after.cache_scales[key].k_scale == scales.k_scale
            assert after.cache_scales[key].v_scale == scales.v_scale
        for key, entry in before.entries.items():
            if entry.scheme:
                assert after.entries[key].scheme.input == entry.scheme.input
                if entry.scheme.input and entry.scheme.input.static:
                    found = after.entries[key].weight().input_scale
                    np.testing.assert_allclose(found, entry.weight().input_scale, EXACT)
    theirs, ours = tensors_of(source(name)), tensors_of(back)
    assert ours.keys() == theirs.keys()
    for key, tensor in theirs.items():
        assert ours[key].shape == tensor.shape or tensor.size == 1, key
        if (tensor.dtype.itemsize == 1 and "ue8m0" not in name) or tensor.dtype == np.int32:
            assert ours[key].tobytes() == tensor.tobytes(), key


@pytest.mark.parametrize(
    ("name", "format"),
    [
        ("awq-gemm", "gptq"),
        ("awq-gemm", "compressed-tensors"),
        ("gptq-int4", "awq"),
        ("gptq-int4", "compressed-tensors"),
        ("gptq-int4-desc-act", "compressed-tensors"),
        ("ct-w4a16", "gptq"),
        ("ct-w4a16-asym", "awq"),
        ("ct-w4a16-actorder-legacy", "gptq"),
        ("ct-w4a16-qwen3-moe", "awq"),
        ("ct-nvfp4", "modelopt"),
        ("modelopt-nvfp4", "compressed-tensors"),
        ("modelopt-nvfp4-qwen3-moe", "compressed-tensors"),
        ("modelopt-mixed", "compressed-tensors"),
        ("modelopt-fp8-kv", "fp8"),
        ("ct-fp8-static-kv", "modelopt"),
        ("ct-fp8-block", "fp8"),
        ("fp8-block", "fastdeploy"),
        ("fp8-block-ragged", "fp8"),
    ],
)
def test_between_formats_and_back(name, format, run, tmp_path):
    run("convert", source(name), "--format", format, "-o", tmp_path / "there")
    run("convert", tmp_path / "there", "--format", own_format(name), "-o", tmp_path / "back")
    for folder in ["back"] if format == "fastdeploy" else ["there", "back"]:  # it fuses layers
        assert_same_weights(weights_of(tmp_path / folder), weights_of(source(name)), EXACT)


@pytest.mark.parametrize(
    ("name", "format", "able"),
    [
        ("gptq-int4-desc-act", "awq", "compressed-tensors, gptq, qregistry, float"),
        ("ct-w4a16-asym", "fastdeploy", "compressed-tensors, awq, gptq, qregistry, float"),
        ("gptq-int4", "fastdeploy", "compressed-tensors, modelopt, awq, gptq, qregistry, float"),
        ("ct-fp8-dynamic", "fastdeploy", "compressed-tensors, modelopt, qregistry, float"),
        ("modelopt-nvfp4", "gptq", "compressed-tensors, modelopt, qregistry, float"),
        ("modelopt-int4-awq", "compressed-tensors", "modelopt, qregistry, float"),
        ("ct-w8a8-int8", "gptq", "compressed-tensors, qregistry, float"),
        ("ct-mxfp4", "mxfp4", "compressed-tensors, qregistry, float"),
        ("gptoss-mxfp4", "compressed-tensors", "mxfp4, qregistry, float"),
        ("fp8-block", "modelopt", "compressed-tensors, fastdeploy, fp8, qregistry, float"),
    ],
)
def test_a_refusal_names_the_formats_that_can(name, format, able, cli, tmp_path):
    code, _, err = cli("convert", source(name), "--format", format, "-o", tmp_path / "out")
    assert code == 2
    assert f"the format {format} cannot hold" in err
    assert f"These can: {able}." in err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_to_float(name, run, tmp_path):
    run("convert", source(name), "--format", "float", "-o", tmp_path / "out")
    assert block_of(tmp_path / "out") is None
    assert {t.dtype for t in tensors_of(tmp_path / "out").values()} == {
        np.dtype(ml_dtypes.bfloat16)
    }
    assert_same_weights(weights_of(tmp_path / "out"), weights_of(source(name)), 2**-8 + 1e-3)


@pytest.mark.parametrize("name", ["gptoss-mxfp4", "modelopt-int4-awq", "ct-w4a16-qwen3-moe"])
def test_transformers_gives_the_producers_logits_from_float(name, run, tmp_path):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    run("convert", source(name), "--format", "float", "--dtype", "fp32", "-o", tmp_path / "out")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "out", attn_implementation="eager"
    )
    expected = read_tensors(source(name) / "expected.safetensors")
    assert error(model(torch.tensor(expected["input_ids"])).logits, expected["logits"]) < 1e-4


def test_scales_beyond_float16_are_refused(cli, tmp_path):
    def enlarge(config, tensors):
        tensors["model.layers.0.mlp.up_proj.weight_scale"][0] = 1e6

    folder = edited("ct-w4a16", tmp_path / "in", enlarge)
    code, _, err = cli("convert", folder, "--format", "awq", "-o", tmp_path / "out")
    assert code == 2
    assert "mlp.up_proj: its scales" in err
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


def test_an_activation_order_that_the_config_denies_is_not_dropped(cli, tmp_path):
    def deny(config, tensors):
        config["quantization_config"]["desc_act"] = False

    folder = edited("gptq-int4-desc-act", tmp_path / "in", deny)
    code, _, err = cli("convert", folder, "--format", "awq", "-o", tmp_path / "out")
    assert code == 2
    assert "desc_act" in err


@pytest.mark.parametrize("format", ["compressed-tensors", "modelopt", "qregistry"])
def test_runtime_policies_come_along(format, run, tmp_path):
    policies = {"diffusion_step_policy": {"schema_version": 1}}

    def add(config, tensors):
        config["quantization_config"]["runtime"] = policies

    run(
        "convert",
        edited("ct-nvfp4", tmp_path / "in", add),
        "--format",
        format,
        "-o",
        tmp_path / "o",
    )
    assert qr.resolve(None, tmp_path / "o").runtime == policies


def test_a_newer_native_version_is_refused_by_name(run, tmp_path):
    run("convert", source("ct-mixed"), "--format", "qregistry", "-o", tmp_path / "out")
    config = json.loads((tmp_path / "out" / "config.json").read_text())
    block = config["quantization_config"]
    with pytest.raises(qr.QuantizationError, match="version 9 of the qregistry format.*upgrade"):
        qr.resolve(None, {"quantization_config": block | {"version": 9, "groups": "new"}})
    for scheme in (None, [], {"weight": None}, {"weight": {"element": "int4", "group": [1.5, 1]}}):
        with pytest.raises(qr.QuantizationError, match="groups"):
            qr.resolve(
                None,
                {"quantization_config": block | {"groups": [{"scheme": scheme, "layers": []}]}},
            )
    block["groups"][0]["scheme"]["sparsity"] = "2:4"
    with pytest.raises(qr.QuantizationError, match="sparsity"):
        qr.resolve(None, config)
