"""`qregistry quantize`, from file to file."""

import json

import numpy as np
import pytest

import qregistry as qr
from support import DATA, error, run_python, tiny_model, write_checkpoint
from written import assert_same_weights, block_of, files_of, plan_of, tensors_of, weights_of


@pytest.mark.parametrize(
    "spec", ["wint4", "wint8", "w8a8", "w4a8", "fp8", "block_wise_fp8", "nvfp4", "mxfp4"]
)
def test_the_output_is_what_loading_with_the_flag_gives(spec, llama, run, tmp_path):
    source = llama()
    before = files_of(source)
    assert "written" in run("quantize", source, "-q", spec, "-o", tmp_path / "out")
    assert_same_weights(weights_of(tmp_path / "out"), weights_of(source, spec))
    assert files_of(source) == before
    for name in ("tokenizer.json", "generation_config.json"):
        assert files_of(tmp_path / "out")[name] == before[name]
    assert {path.name for path in tmp_path.iterdir()} == {"float", "out"}


def test_it_needs_no_framework(llama, tmp_path):
    code = """
import sys
sys.modules.update(dict.fromkeys(["torch", "paddle", "transformers", "numba"]))
from qregistry.cli import main
main(sys.argv[1:])"""
    out = run_python(
        "-c", code, "quantize", llama(), "-q", "wint4", "-o", tmp_path / "out", "--json"
    )
    assert json.loads(out)["format"] == "compressed-tensors"
    assert json.loads(out)["layers"] == 14


@pytest.mark.parametrize(
    ("spec", "format", "meant"),
    [
        ("wint4", "awq", {"group_size": 64}),
        ("wint4", "gptq", {"group_size": 64, "symmetric": True}),
        ("wint4", "fastdeploy", {"group_size": -1, "symmetric": True, "algorithm": "rtn"}),
        (
            {"quantization": "wint4", "algorithm": "search"},
            "fastdeploy",
            {"group_size": -1, "symmetric": True},
        ),
        ({"quantization": "wint4", "group_size": 32}, "awq", {"group_size": 32}),
    ],
    ids=str,
)
def test_the_format_settles_open_options(spec, format, meant, llama, run, tmp_path):
    source = llama(intermediate_size=192)
    run("quantize", source, "-q", spec, "--format", format, "-o", tmp_path / "out")
    assert_same_weights(
        weights_of(tmp_path / "out"), weights_of(source, {"quantization": "wint4"} | meant)
    )


def test_rules_are_settled_too(llama, run, tmp_path):
    spec = {"quantization": "wint4", "rules": {"down_proj": "wint8", "layers.0.self_attn": "skip"}}
    source = llama()
    run("quantize", source, "-q", spec, "--format", "gptq", "-o", tmp_path / "out")
    entries = plan_of(tmp_path / "out").entries
    assert str(entries["model.layers.1.mlp.down_proj"].scheme) == "int8 group 128"
    assert entries["model.layers.0.self_attn.q_proj"].scheme is None
    floats = weights_of(source)
    assert all(error(w, floats[name]) < 0.12 for name, w in weights_of(tmp_path / "out").items())


def test_groups_of_a_live_model_are_repeated_to_one_size(tmp_path):
    model = qr.quantize(tiny_model(intermediate_size=192), "wint4")
    qr.save(model, tmp_path / "out", "awq")
    assert block_of(tmp_path / "out")["group_size"] == 64
    name = "model.layers.0.mlp.up_proj"
    assert (
        error(qr.read_weight(tmp_path / "out", name), model.get_submodule(name).dequantize()) == 0
    )


@pytest.mark.parametrize("algorithm", ["search", "rtn"])
def test_layers_that_engines_fuse_share_a_second_scale(algorithm, llama, run, tmp_path):
    spec = {"quantization": "nvfp4", "algorithm": algorithm}
    assert "no calibrated scale" in run("quantize", llama(), "-q", spec, "-o", tmp_path / "out")
    tensors = tensors_of(tmp_path / "out")
    for parts in (["self_attn.q", "self_attn.k", "self_attn.v"], ["mlp.gate", "mlp.up"]):
        assert len({float(tensors[f"model.layers.1.{p}_proj.weight_scale_2"]) for p in parts}) == 1
    assert block_of(tmp_path / "out")["quant_algo"] == "W4A16_NVFP4"
    assert not [name for name in tensors if "input_scale" in name]


def test_stacked_experts_are_written_one_by_one(run, rng, tmp_path):
    shapes = {"gate_up_proj": (3, 128, 64), "down_proj": (3, 64, 64)}  # [experts, out, in]
    tensors = {f"mlp.experts.{k}": rng.normal(size=s).astype(np.float32) for k, s in shapes.items()}
    source = write_checkpoint(tmp_path / "in", {}, tensors)
    run("quantize", source, "-q", "wint8", "-o", tmp_path / "out")
    found = qr.read_weight(tmp_path / "out", "mlp.experts.2.up_proj")
    assert error(found, tensors["mlp.experts.gate_up_proj"][2, 64:]) < 0.01
    assert "mlp.experts.2.up_proj.weight_packed" in tensors_of(tmp_path / "out")


def test_ernie_between_torch_and_paddle(run, tmp_path):
    moe = {
        "moe_num_experts": 4,
        "moe_k": 2,
        "moe_intermediate_size": 64,
        "moe_num_shared_experts": 1,
    }
    model = tiny_model("ernie4_5_moe", **moe)
    model.save_pretrained(tmp_path / "float")
    run(
        "quantize",
        tmp_path / "float",
        "-q",
        "wint4",
        "--format",
        "fastdeploy",
        "-o",
        tmp_path / "fd",
    )
    block, names = block_of(tmp_path / "fd"), tensors_of(tmp_path / "fd")
    assert (block["dense_quant_type"], block["moe_quant_type"]) == ("wint8", "wint4")
    assert names["ernie.layers.1.self_attn.qkv_proj.quant_weight"].shape == (256, 128)
    assert names["ernie.layers.1.mlp.experts.3.up_gate_proj.quant_weight"].shape == (64, 128)
    assert names["ernie.layers.1.mlp.gate.weight"].shape == (128, 4)
    run("convert", tmp_path / "fd", "--format", "compressed-tensors", "-o", tmp_path / "ct")
    meant = block | {"group_size": -1, "symmetric": True, "algorithm": "rtn", "is_quantized": False}
    assert_same_weights(weights_of(tmp_path / "ct"), weights_of(tmp_path / "float", meant))


@pytest.mark.parametrize("format", ["fastdeploy", None])
def test_two_bit_experts(format, run, tmp_path):
    moe = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 128}
    tiny_model("qwen3_moe", **moe).save_pretrained(tmp_path / "float")
    spec = {
        "quantization": "wint2",
        "moe_quant_config": {"moe_w4_quant_config": {"quant_end_layer": 0}},
    }
    run(
        "quantize",
        tmp_path / "float",
        "-q",
        spec,
        "-o",
        tmp_path / "out",
        *["--format", format] * bool(format),
    )
    if format:
        spec |= {"group_size": -1, "symmetric": True, "algorithm": "rtn"}
    run("convert", tmp_path / "out", "--format", "qregistry", "-o", tmp_path / "unfused")
    assert_same_weights(weights_of(tmp_path / "unfused"), weights_of(tmp_path / "float", spec))


def test_a_rule_adds_to_a_quantized_checkpoint(run, tmp_path):
    source, spec = DATA / "checkpoints" / "ct-mixed", {"rules": {"o_proj": "wint8"}}
    run("quantize", source, "-q", spec, "-o", tmp_path / "out")
    assert_same_weights(weights_of(tmp_path / "out"), weights_of(source, spec))
    assert plan_of(tmp_path / "out").entries["model.layers.0.self_attn.o_proj"].format


def test_a_cache_alone(llama, run, tmp_path):
    source = llama()
    run("quantize", source, "-q", {"kv_cache_quant_type": "int8"}, "-o", tmp_path / "out")
    assert qr.resolve(None, tmp_path / "out").kv_cache.type == "int8"
    assert_same_weights(weights_of(tmp_path / "out"), weights_of(source))


@pytest.mark.parametrize(
    ("model", "arguments", "message"),
    [
        ("fp8-block", ["-q", "wint4"], "wint4 is not applied: the checkpoint says block_wise_fp8"),
        ("fp8-block", ["-q", "block_wise_fp8"], "already quantized"),
        ("fp8-block", ["-q", "wint4", "--calibration", "self"], "starts from a float model"),
        (
            None,
            [
                "-q",
                '{"quantization": "wint4", "kv_cache_quant_type": "int8"}',
                "--format",
                "awq",
                "--calibration",
                "self",
            ],
            "no place for calibrated KV scales",
        ),
        (None, [], "say how to quantize"),
        (None, ["-q", "wint4", "--format", "gtpq"], "Did you mean 'gptq'"),
        (
            None,
            ["-q", "wint4", "--format", "fp8", "--calibration", "self"],
            "These can: compressed",
        ),
        (
            None,
            ["-q", '{"quantization": "wint4", "symmetric": false}', "--format", "fastdeploy"],
            "symmetric",
        ),
        (None, ["-q", '{"quantization": "wint4", "skip": ["layers"]}'], "quantizes no layer"),
        (None, ["-q", "wint4", "--shard-size", "big"], "a size such as"),
    ],
)
def test_bad_requests_write_nothing(model, arguments, message, llama, cli, tmp_path):
    source = DATA / "checkpoints" / model if model else llama()
    code, _, err = cli("quantize", source, *arguments, "-o", tmp_path / "out")
    assert code == 2
    assert message in err
    assert not list(tmp_path.glob("out*"))


@pytest.mark.gpu
def test_on_a_gpu(llama, run, tmp_path):
    source = llama()
    run("quantize", source, "-q", "wint4", "--device", "cuda", "-o", tmp_path / "out")
    expected = weights_of(source, "wint4")
    assert all(error(w, expected[name]) < 0.02 for name, w in weights_of(tmp_path / "out").items())


def test_experts_that_the_plan_cannot_see_are_reported(run, tmp_path):
    tensors = {"fc.weight": np.ones((64, 64), "f"), "moe.bank": np.ones((2, 64, 64), "f")}
    source = write_checkpoint(tmp_path / "in", {}, tensors)
    assert "moe.bank" in run("quantize", source, "-q", "wint8", "-o", tmp_path / "out")


@pytest.mark.parametrize(
    ("spec", "format"), [("nvfp4", "modelopt"), ("tensor_wise_fp8", "fastdeploy")]
)
def test_calibration_stores_input_scales(spec, format, run, tmp_path):
    tokenizers, source = pytest.importorskip("tokenizers"), tmp_path / "float"
    tiny_model(num_hidden_layers=1).save_pretrained(source)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(i): i for i in range(160)}, "0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    pytest.importorskip("transformers").PreTrainedTokenizerFast(
        tokenizer_object=words
    ).save_pretrained(source)
    (tmp_path / "text.txt").write_text(" ".join(str(i * i % 157) for i in range(20_000)))
    options = ("--format", format, "--calibration", tmp_path / "text.txt", "-o", tmp_path / "out")
    assert "warning" not in run("quantize", source, "-q", spec, *options)
    weight = plan_of(tmp_path / "out").entries["model.layers.0.mlp.down_proj"].weight()
    assert weight.scheme.input.static
    assert weight.input_scale > 0
    assert files_of(tmp_path / "out")["tokenizer.json"] == files_of(source)["tokenizer.json"]


@pytest.mark.parametrize("option", [("--backend", "torch"), ("--dtype", "float16")])
def test_options_of_calibration_are_refused_without_it(option, llama, cli, tmp_path):
    code, _, err = cli("quantize", llama(), "-q", "wint8", *option, "-o", tmp_path / "out")
    assert code == 2 and f"{option[0]} needs --calibration" in err
    assert not (tmp_path / "out").exists()
