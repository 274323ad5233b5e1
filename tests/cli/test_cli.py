"""`methods`, `explain`, `generate`, and the files that configure them."""

import json

import numpy as np
import pytest

import qregistry as qr
from qregistry.config.blocks import presets
from support import DATA, SMOLLM, write_checkpoint

UP = "model.layers.0.mlp.up_proj"


@pytest.fixture
def folder(tmp_path):
    shapes = {
        f"model.layers.{i}.mlp.{p}_proj.weight": (128, 256) for i in (0, 1) for p in ("up", "down")
    }
    shapes |= {"model.embed_tokens.weight": (10, 128), "model.layers.0.mystery.weight": (4, 4)}
    shapes |= {"model.layers.0.conv.weight": (4, 4, 3)}
    tensors = {name: np.ones(shape, np.float16) for name, shape in shapes.items()}
    return write_checkpoint(tmp_path / "model", {"architectures": ["LlamaForCausalLM"]}, tensors)


def explained(cli, *arguments):
    code, out, message = cli("explain", *arguments, "--json")
    assert code == 0, message
    return json.loads(out)


def test_methods_lists_everything_with_a_description(cli):
    rows = json.loads(cli("methods", "--json")[1])
    assert {*qr.QUANTIZATION_METHODS, "fp8", "experts_int4"} <= {row["name"] for row in rows}
    assert all(row["description"] and "Broken" not in row["description"] for row in rows)


@pytest.mark.parametrize("name", presets())
def test_presets_resolve(name):
    assert qr.resolve(name).scheme_for(UP)


def test_explain_groups_layers_and_adds_up_bytes(folder, cli):
    spec = '{"quantization": "wint4", "rules": {"layers.1.mlp.down_proj": "wint8", "typo": "skip"}}'
    report = explained(cli, folder, "-q", spec, "--device", "cpu")
    groups = {group["name"]: group for group in report["layers"]}
    up = groups["model.layers.*.mlp.up_proj"]
    assert (up["count"], up["rule"], up["kernel"]) == (2, "wint4", "cpu")
    assert up["bytes"] == 2 * (128 * 256 // 2 + 128 * 2 * 3)  # codes; then scales and zero points
    assert groups["model.layers.1.mlp.down_proj"]["rule"] == "rule layers.1.mlp.down_proj"
    assert groups["model.layers.0.mystery"]["rule"] == "not classified"
    assert report["other_matrices"] == {"model.layers.*.conv.weight": 96}
    assert report["unmatched_rules"] == ["typo"]
    assert report["totals"]["float_bytes"] == 2 * (1280 + 16 + 48)
    text = cli("explain", folder, "-q", spec)[1]
    assert all(part in text for part in ("Total:", "Stays float:", "matched nothing: typo"))


def test_explain_without_headers_prints_the_rules(folder, cli):
    (folder / "model.safetensors").unlink()
    code, out, _ = cli("explain", folder, "-q", "wint4_sensitive_int8")
    assert code == 0 and "rules alone" in out and "v_proj" in out and "int4 group 128" in out


def test_explain_shows_experts_the_cache_and_what_each_device_does(cli):
    def inputs(name, device):
        report = explained(cli, DATA / "checkpoints" / name, "--device", device)
        return {group["inputs"] for group in report["layers"]} - {None}

    assert inputs("ct-fp8-dynamic", "cpu") == inputs("ct-fp8-dynamic", "sm_80") == {"float"}
    assert inputs("ct-nvfp4", "sm_90") == {"float"}
    flag = '{"kv_cache_quant_type": "int8"}'
    out = cli("explain", DATA / "checkpoints" / "ct-w4a16-qwen3-moe", "-q", flag)[1]
    assert "Experts: " in out and "KV cache: int8 per head, dynamic scales" in out


def test_priority_is_checkpoint_then_flag_then_file(folder, cli, tmp_path):
    file = tmp_path / "server.yaml"
    file.write_text("quantization: wint8\nmax_model_len: 32768\ntensor_parallel_size: '2'\n")
    report = explained(cli, folder, "--config", file)
    assert (report["method"], report["tensor_parallel"]["size"]) == ("wint8", 2)
    assert explained(cli, folder, "--config", file, "-q", "wint4")["method"] == "wint4"
    assert explained(cli, folder, "--config", file, "-q", "none")["method"] is None
    code, out, message = cli("explain", DATA / "checkpoints" / "fp8-block", "-q", "wint4", "--json")
    assert (code, json.loads(out)["method"]) == (0, "block_wise_fp8")
    assert message.count("warning: --quantization wint4 is not applied") == 1


CLEAN = "quantization:\n  quantization: wint4\n  group_size: 32\n  rules:\n    down_proj: skip\n"


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "  \r\n").encode(),
        CLEAN.replace("wint4", "' WINT4 '")
        .replace("group_size", "Group_Size")
        .replace("skip", "Skip")
        .encode(),
        CLEAN.replace("quantization", "Quantization").replace("32", "'32'").encode(),
        (CLEAN + "  symmetric: null\n  skip:\n").encode(),
    ],
    ids=range(6),
)
@pytest.mark.parametrize("option", ["-q", "--config"])
def test_yaml_as_people_save_it(folder, cli, tmp_path, data, option):
    (tmp_path / "clean.yaml").write_text(CLEAN)
    (tmp_path / "saved.YML").write_bytes(data)
    expected = explained(cli, folder, "-q", tmp_path / "clean.yaml")
    assert "group 32" in str(expected["layers"])
    assert explained(cli, folder, option, tmp_path / "saved.YML") == expected


def test_config_json_as_people_save_it(tmp_path):
    block = {"Quant_Method": " GPTQ", "bits": 4, "desc_act": None, "checkpoint_format": "GPTQ_V2 "}
    text = json.dumps({"quantization_config": block}, indent=1).replace("\n", "\r\n")
    for encoding in ("utf-8-sig", "utf-16"):
        (tmp_path / "config.json").write_bytes(text.encode(encoding))
        config = qr.resolve(None, tmp_path)
        assert (config.name(), config.formats()[0].version) == ("gptq", 2)


BOMB = "a0: &a0 {x: 1}\n" + "".join(
    f"a{i + 1}: &a{i + 1} {{<<: [{', '.join([f'*a{i}'] * 9)}]}}\n" for i in range(12)
)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("quantization: [wint4", "YAML does not parse"),
        ("- wint4", "must hold a mapping"),
        ("", "must hold a mapping"),
        ("quantization: !!python/object/apply:os.getcwd []", "YAML does not parse"),
        ("quantization: wint4\nquantization: wint8", "given twice"),
        ("quantization: wint4\nQuantization: wint8", "given twice"),
        ("quantisation: wint4", "quantization"),
        (BOMB, "limit of 100,000 values"),
        ("a: &a [*a]", "nested deeper"),
        ("a: " + "[" * 5000 + "]" * 5000, "does not parse|nested deeper"),
        ("# " + "x" * 300_000, "limit of 256 KiB"),
    ],
    ids=range(11),
)
@pytest.mark.parametrize("option", ["-q", "--config"])
def test_bad_yaml(folder, cli, tmp_path, text, message, option):
    (tmp_path / "bad.yaml").write_text(text)
    code, out, said = cli("explain", folder, option, tmp_path / "bad.yaml")
    assert (code, out) == (2, "")
    assert any(part in said for part in message.split("|")), said


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("/no/such/folder",), "does not exist"),
        (("{folder}/config.json",), "is a file"),
        (("{folder}/..",), "no config.json"),
        (("{folder}", "-q", "wint7"), "Did you mean"),
        (("{folder}", "-q", "{{'quantization': 'wint4'}}"), "JSON does not parse"),
        (("{folder}", "-q", "[" * 100_000), "JSON does not parse"),
        (("{folder}", "-q", "absent.yaml"), "absent.yaml: cannot be read"),
        (("{folder}", "--device", "tpu"), "unknown device"),
        (("{folder}", "--dtype", "int3"), "unknown dtype"),
        (("{folder}", "--activations", "a8"), "activations mode"),
    ],
    ids=range(10),
)
@pytest.mark.parametrize("command", [("explain",), ("generate", "--prompt", "x")])
def test_bad_input_gets_one_message(folder, cli, command, arguments, message):
    code, out, said = cli(*command, *(part.format(folder=folder) for part in arguments))
    assert (code, out, said.count("\n")) == (2, "", 1)
    assert message in said or (command[0] == "generate" and "tpu" in said)


def test_names_from_a_checkpoint_print_as_text(tmp_path, cli):
    name = "[bold]x\x1b[2J\nTotal\u202e.up_proj"
    write_checkpoint(tmp_path, {}, {f"{name}.weight": np.ones((8, 8), np.float32)})
    assert r"[bold]x\x1b[2J\nTotal\u202e.up_proj" in cli("explain", tmp_path, "-q", "wint4")[1]
    write_checkpoint(tmp_path, {}, {f"{name}.weight": np.ones((8, 8), np.int8)})
    assert "\x1b" not in cli("explain", tmp_path)[2]


@pytest.mark.hub
@pytest.mark.parametrize("backend", ["torch", "paddle"])
def test_the_main_job(cli, backend):
    pytest.importorskip({"torch": "torch", "paddle": "paddleformers"}[backend])
    folder = qr.checkpoint.Checkpoint.of(SMOLLM, weights=True).folder
    before = sorted(folder.iterdir())
    options = (
        "--quantization",
        "wint4",
        "--backend",
        backend,
        "--max-new-tokens",
        12,
        "--chat",
        "--json",
    )
    code, out, _ = cli("generate", SMOLLM, "--prompt", "What is the capital of France?", *options)
    assert code == 0 and "Paris" in json.loads(out)["text"]
    assert sorted(folder.iterdir()) == before
