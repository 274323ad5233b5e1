import argparse
import copy
import dataclasses
import json
import pickle
import re
import warnings
from pathlib import Path
from types import SimpleNamespace

import pytest

import qregistry as qr
from support import DATA, external, tiny_model

CASES = json.loads((DATA / "resolution.json").read_text())

# Where FastDeploy's record is a bug, or a refusal of a format that qregistry reads.
ERRORS = {
    "cli_malformed_json": "JSON does not parse",
    "cli_empty_json_object": "no method is named",
    "cli_json_number": "method name or a JSON object",
    "cli_mix_quant_bare": "at least one of dense_quant_type",
    "cli_weight_only_bare": "algo.*weight_only_int8.*weight_only_int4",
    "cli_kvcache": "needs kv_cache_quant_type",
    "cli_w4afp8_indivisible_tp": "768 is not a multiple of tensor_parallel_size 5",
    "ckpt_paddle_missing_method_key": "no method is named",
}
FLOAT = {"is_quantized": False}
W4AFP8 = {"dense_quant_type": "block_wise_fp8", "moe_quant_type": "w4afp8", **FLOAT}
CORRECTED = {
    "cli_unknown_name": ("wint4", FLOAT),  # int4 is an alias
    # The blocks of an eighth of 3584, 2048 and 512 columns, whatever the number of ranks.
    "cli_w4afp8_block_from_shard": ("mix_quant", W4AFP8 | {"hadamard_block_size": 64}),
    "cli_w4afp8_block_capped_at_512": ("mix_quant", W4AFP8 | {"hadamard_block_size": 256}),
    "cli_w4afp8_list_of_moe_sizes": ("mix_quant", W4AFP8 | {"hadamard_block_size": 64}),
    "cli_hf_style_fp8_torch": ("block_wise_fp8", {"weight_block_size": [128, 128], **FLOAT}),
    "cli_hf_style_fp8_paddle": ("block_wise_fp8", {"weight_block_size": [128, 128], **FLOAT}),
    "ckpt_torch_fp8_without_blocks": ("fp8_per_tensor", {"is_quantized": True}),
    "ckpt_torch_modelopt_fp8": ("modelopt", {"is_quantized": True}),
    "ckpt_torch_gptq": ("gptq", {"is_quantized": True}),
}
NOT_QUANTIZED = {"cli_full_mix_torch", "cli_full_mix_paddle", "cli_full_mix_torch_explicit_false"}
ALSO_WARNS = {"cli_wint4_dense_ernie", "ckpt_torch_name_flag_ignored"}


def resolved(*arguments, **options):
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        config = qr.resolve(*arguments, **options)
    return config, [str(w.message) for w in seen if w.category is qr.QuantizationWarning]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_fastdeploy_case(case):
    name, record = case["name"], case["fastdeploy"]
    keys = ("cli", "config_json", "tensor_parallel_size", "dynamic_load_weight")
    arguments = [copy.deepcopy(case[key]) for key in keys]
    if name in ERRORS:
        with pytest.raises(qr.QuantizationError, match=ERRORS[name]):
            qr.resolve(*arguments)
        return
    config, warned = resolved(*arguments)
    assert arguments[1] == case["config_json"]
    assert len(warned) == (record.get("warns", False) or name in ALSO_WARNS)
    if name in CORRECTED:
        method, options = CORRECTED[name]
        assert config.name() == method
        assert options.items() <= config.to_dict().items()
    elif record["method"] is None:
        assert config is None
    else:
        options = record["options"] | (FLOAT if name in NOT_QUANTIZED else {})
        assert (config.name(), config.to_dict()) == (record["method"], options)
        assert config.is_quantized == options["is_quantized"]
        assert config.source == ("checkpoint" if name.startswith("ckpt") else "flag")


@pytest.mark.parametrize("method", ["w4afp8", "w4a8", "wint4", "wint2", "mxfp4"])
@pytest.mark.parametrize("size", [768, 1408, 3584])
def test_the_number_of_ranks_changes_no_option(method, size):
    model = {"architectures": ["Ernie4_5_MoeForCausalLM"], "moe_intermediate_size": size}
    first, *others = (qr.resolve(method, model, ranks).to_dict() for ranks in (1, 2, 4, 8))
    assert others == [first] * 3


FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128}
NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
CACHE_ONLY = {"quantization": "mix_quant", "kv_cache_quant_type": "float8_e4m3fn"}


def stored(block):
    return {"quantization_config": block}


@pytest.mark.parametrize(
    ("flag", "block", "warns"),
    [
        ("fp8", FP8, False),
        ("block_wise_fp8", FP8, False),
        ("wfp8afp8", FP8, True),
        ("wint4", FP8, True),
        ({"quantization": "block_wise_fp8", "weight_block_size": [64, 64]}, FP8, True),
        ("auto-round", GPTQ, False),
        ("gptq_marlin", GPTQ, False),
        ("wint4", GPTQ, False),
        ("wint8", GPTQ, True),
        ({"quantization": "wint4", "group_size": 32}, GPTQ, True),
        ("modelopt", NVFP4, False),
        ("nvfp4", NVFP4, False),
        ("mxfp4", NVFP4, True),
        ("awq", GPTQ, True),
        ("modelopt_fp4", {"quant_method": "modelopt", "quant_algo": "FP8"}, True),
    ],
)
def test_flags_are_compared_by_format(flag, block, warns):
    config, warned = resolved(flag, stored(block))
    assert config.to_dict() == block | {"is_quantized": True}
    assert len(warned) == warns
    assert all(config.name() in message and "--quantization" in message for message in warned)


@pytest.mark.parametrize("flag", ["None", "none", " NONE ", "null", "", None, '"none"'])
def test_none_is_no_flag(flag):
    assert qr.resolve(flag) is None


def test_a_cache_only_block_leaves_weights_alone():
    config = qr.resolve(None, stored(CACHE_ONLY))
    assert config.scheme_for("model.layers.0.mlp.up_proj") is None
    assert config.kv_cache.type == "float8_e4m3fn"


def test_the_checkpoint_wins_only_for_what_it_speaks_of():
    over_cache = qr.resolve("wint4", stored(CACHE_ONLY))
    assert over_cache.scheme_for("layers.0.mlp.up_proj").weight.element == "int4"
    assert (over_cache.kv_cache.type, over_cache.is_quantized) == ("float8_e4m3fn", False)

    flag = {"quantization": "kvcache", "kv_cache_quant_type": "int8"}
    over_weights = qr.resolve(flag, stored(FP8))
    assert (over_weights.name(), over_weights.kv_cache.type) == ("block_wise_fp8", "int8")

    rules = qr.resolve({"rules": {"lm_head": "wint8", "up_proj": "wint4"}}, stored(FP8))
    assert rules.scheme_for("lm_head").weight.element == "int8"
    assert rules.scheme_for("layers.0.mlp.up_proj").weight.element == "e4m3"


def test_a_nested_block_covers_the_language_model():
    config = qr.resolve(None, {"text_config": stored(FP8)})
    assert config.scheme_for("language_model.model.layers.0.mlp.up_proj")
    assert config.scheme_for("vision_tower.blocks.0.mlp.fc1") is None


@pytest.mark.parametrize(
    ("flag", "name"),
    [
        ("WINT4", "wint4"),
        (" Block-Wise-FP8 ", "block_wise_fp8"),
        ("fp8", "wfp8afp8"),
        ("NVFP4", "modelopt_fp4"),
    ],
)
def test_spellings(flag, name):
    assert qr.resolve(flag).name() == name


@pytest.mark.parametrize("alias", ["int4", "INT8"])
def test_an_integer_type_names_its_weight_only_method(alias):
    assert qr.resolve(alias).to_dict() == qr.resolve(f"w{alias.lower()}").to_dict()
    with pytest.raises(qr.QuantizationError, match="'wint44'. Did you mean 'wint4'"):
        qr.resolve("wint44")


@pytest.mark.parametrize("method", ["nvfp4", "torchao", "fbgemm_fp8"])
def test_other_formats_are_refused_by_name(method):
    with pytest.raises(qr.QuantizationError, match=f"{method}.*not supported"):
        qr.resolve("wint4", stored({"quant_method": method}))


def test_unknown_keys_are_errors_only_in_what_a_user_types():
    with pytest.raises(qr.QuantizationError, match="'groupsize'. Did you mean 'group_size'"):
        qr.resolve({"quantization": "wint4", "groupsize": 64})
    assert qr.resolve(None, stored(GPTQ | {"damp_percent": 0.1})).name() == "gptq"


@pytest.mark.parametrize(
    "options",
    [
        {"quantization": "wint4", "group_size": 0},
        {"quantization": "wint4", "group_size": True},
        {"quantization": "wint8", "algorithm": "best"},
        {"quantization": "wint8", "algo": "weight_only_int4"},
        {"quantization": "block_wise_fp8", "weight_block_size": [128]},
        {"quantization": "w4a8", "hadamard_block_size": 48},
        {"quantization": "modelopt_fp4", "group_size": 32},
        {"quantization": "kvcache", "kv_cache_quant_type": "int3"},
        {"quantization": "mix_quant", "dense_quant_type": "wint7"},
        {"quantization": "wint2", "dense_quant_type": "wint7"},
    ],
)
def test_bad_options_name_the_key_or_value(options):
    key, value = list(options.items())[1]
    with pytest.raises(qr.QuantizationError, match=f"{key}|{value}"):
        qr.resolve(options)


def test_fastdeploys_entry_points():
    assert len(qr.QUANTIZATION_METHODS) >= 14
    assert qr.get_quantization_config("wint8").from_config({"other": 1}).name() == "wint8"
    assert qr.parse_quantization("wint4") == {"quantization": "wint4"}
    parser = argparse.ArgumentParser()
    qr.add_argument(parser)
    args, model_config = parser.parse_args(["--quantization", "wint4"]), SimpleNamespace()
    model_config.moe_intermediate_size = 1536
    before = copy.deepcopy((args, model_config))
    assert qr.parse_quant_config(args, model_config, True, True).name() == "mix_quant"
    assert qr.parse_quant_config(args, model_config, False, True).name() == "wint4"
    assert (args, model_config) == before


REFUSED = ("DeepSeek-V4-Flash",)
WORDS = {"e4m3": "fp8_e4m3", "e2m1": "fp4_e2m1", "ccq": "2-bit"}


def in_words(grid, row):
    rows, columns = grid.group
    span = {(-1, -1): "per tensor", (1, -1): f"per {row}"}.get(grid.group)
    return [
        WORDS.get(grid.element, grid.element),
        span or (f"group {columns}" if rows == 1 else f"block {rows}x{columns}"),
    ]


def test_published_configs(tmp_path, cli):
    for number, case in enumerate(json.loads(external("cases/published_configs.json").read_text())):
        folder, means = tmp_path / str(number), case["means"]
        folder.mkdir()
        for name, content in case["files"].items():
            (folder / name).write_text(json.dumps(content))
        code, _, message = cli("explain", folder)
        assert code == 2 * any(word in case["name"] for word in REFUSED), (case["name"], message)
        if code:
            continue
        config = qr.resolve(None, folder)
        assert bool(config.kv_cache) == bool(means["kv_cache"]), case["name"]
        for layer in means["skips_examples"]:
            assert config.scheme_for(layer) is None, (case["name"], layer)
        for layer in means["quantizes_examples"]:
            scheme = config.scheme_for(layer)
            detail = 1 if re.search("FastDeploy mix|bnb", case["name"]) else 2  # only the element
            inputs = None if "bitsandbytes" in case["name"] else means["activations"]  # kept float
            for grid, row, said in (
                (scheme.weight, "channel", means["weights"]),
                (scheme.input, "token", inputs),
            ):
                assert grid or not said or "none" in said, (case["name"], layer)
                for word in in_words(grid, row)[:detail] if grid else ():
                    assert word in said, (case["name"], layer, word)


def test_the_resolution_says_what_was_stored_asked_for_and_overruled():
    flag = {"quantization": "wint4", "rules": {"lm_head": "wint8"}}
    with pytest.warns(qr.QuantizationWarning, match="--quantization wint4 is not applied"):
        config = qr.resolve(flag, stored(FP8))
    resolution = config.resolution
    assert (resolution.stored, resolution.asked) == (FP8, flag)
    assert resolution.overruled == {"quantization": "wint4"}
    assert resolution.additions == {"rules": {"lm_head": "wint8"}}
    assert qr.resolve("fp8", stored(FP8)).resolution.overruled is None


def test_a_resolved_config_is_read_only_and_leaves_its_flag_alone():
    flag = qr.get_quantization_config("wint4")(group_size=32)
    config = qr.resolve(flag, None, dynamic_load_weight=True)
    assert (config.is_quantized, flag.is_quantized, config.group_size) == (True, False, 32)
    with pytest.raises(qr.QuantizationError, match="read-only"):
        config.group_size = 64
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.resolution.source = "checkpoint"
    assert pickle.loads(pickle.dumps(config)).to_dict() == config.to_dict()


@pytest.mark.parametrize("text", ["quantization: wint8", "components: {llm: fp8}"])
def test_a_flag_file_is_read_once(text, tmp_path, monkeypatch, cli):
    tiny_model().save_pretrained(tmp_path / "model")
    (flag := tmp_path / "plan.yaml").write_text(text)
    opened, real_open = [], Path.open
    monkeypatch.setattr(Path, "open", lambda p, *a, **k: opened.append(p) or real_open(p, *a, **k))
    qr.load(tmp_path / "model", flag)
    qr.quantize(tiny_model(), flag)
    assert cli("explain", tmp_path / "model", "-q", flag)[0] == 0
    assert cli("quantize", tmp_path / "model", "-q", flag, "-o", tmp_path / "out")[0] == 0
    assert opened.count(flag) == 4
