"""A default output is read rightly by plain transformers, or makes it raise."""

import json
import warnings
from pathlib import Path

import pytest

import qregistry as qr
from qregistry.api import conversion
from qregistry.writing.destination import Destination
from qregistry.writing.output import write
from support import DATA, TINY_SIZES, error, run_python, write_checkpoint
from written import assert_same_weights, block_of, plan_of, require_logits, tensors_of, weights_of

TEXT = TINY_SIZES | {"num_hidden_layers": 1}
TOP = {"num_experts_per_tok": 2}
MOE = {"num_experts": 2, "moe_intermediate_size": 64, **TOP}
VISION = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
VISION |= {"num_attention_heads": 2, "image_size": 8, "patch_size": 8}
ENCODER = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1}
ENCODER |= {"num_attention_heads": 2, "vocab_size": 160}
WHISPER = {"d_model": 64, "vocab_size": 160, "num_mel_bins": 4, "max_source_positions": 4}
WHISPER |= dict.fromkeys(("pad_token_id", "bos_token_id", "decoder_start_token_id"), 0)
for side in ("encoder", "decoder"):
    WHISPER |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 64}

MODELS = {
    "dense": ("llama", TEXT),
    "tied": ("llama", TEXT | {"tie_word_embeddings": True}),
    "narrow": ("llama", TEXT | {"hidden_size": 192, "intermediate_size": 320}),
    "experts": ("qwen3_moe", TEXT | MOE),
    "wide_experts": ("qwen3_moe", TEXT | MOE | {"moe_intermediate_size": 128}),
    "mixtral": ("mixtral", TEXT | TOP | {"num_local_experts": 2}),
    "gpt_oss": ("gpt_oss", TEXT | TOP | {"num_local_experts": 2}),
    "granite": ("granitemoe", TEXT | TOP | {"num_local_experts": 2}),
    "llama4": ("llama4_text", TEXT | TOP | {"num_local_experts": 2, "intermediate_size_mlp": 128}),
    "gemma4": (
        "gemma4_text",
        TEXT
        | {"enable_moe_block": True, "num_experts": 2, "top_k_experts": 2}
        | {"moe_intermediate_size": 64, "vocab_size_per_layer_input": 160, "global_head_dim": 32},
    ),
    "qwen3_vl": (
        "qwen3_vl_moe",
        {
            "text_config": TEXT | MOE,
            "vision_config": {"depth": 1, "hidden_size": 32, "intermediate_size": 32}
            | {"num_heads": 2, "out_hidden_size": 128, "patch_size": 2},
        },
    ),
    "llava": (
        "llava",
        {"text_config": TEXT, "vision_config": VISION, "image_token_index": 159}
        | {"vision_feature_layer": -1},
    ),
    "llava_vit": (  # transformers renames the layers of this tower
        "llava",
        {"text_config": TEXT, "vision_config": VISION | {"model_type": "vit"}}
        | {"image_token_index": 159, "vision_feature_layer": -1},
    ),
    "whisper": ("whisper", WHISPER),
    "nomic_bert": ("nomic_bert", ENCODER),
    "gte": ("gte", ENCODER),
}
METHODS = "wint4 wint8 w8a8 w4a8 wfp8afp8 tensor_wise_fp8 block_wise_fp8 nvfp4 mxfp4".split()  # noqa: SIM905
QWEN = {"architectures": ["Qwen3ForCausalLM"]}
WINT2 = {
    "quantization": "wint2",
    "moe_quant_config": {"moe_w4_quant_config": {"quant_end_layer": -1}},
}


def skipping(method, *patterns):
    return json.dumps({"quantization": method, "skip": patterns})


LOADED = [
    *(("dense", method) for method in METHODS if method != "nvfp4"),
    *(("experts", method) for method in METHODS if method not in ("w8a8", "w4a8", "nvfp4")),
    ("dense", "wint4_sensitive_int8"),
    ("dense", "wint4_per_channel"),
    *(("dense", f"wint{bits}") for bits in (3, 5, 6)),
    *(("experts", f"wint{bits}") for bits in (3, 5)),
    ("narrow", "block_wise_fp8"),
    ("narrow", "wint4"),
    ("dense", '{"quantization": "wint8", "rules": {"lm_head": "wint8", "embed_tokens": "wint8"}}'),
    ("experts", "wint4_sensitive_int8"),
    ("experts", "experts_int4"),
    ("experts", skipping("wfp8afp8", "experts")),
    ("mixtral", "wint4"),
    ("gpt_oss", "mxfp4"),
    ("llama4", "wint4"),
    ("gemma4", skipping("wint8", "experts")),
    ("granite", skipping("wint8", "experts")),
    ("llava", "wint8"),
    ("llava", skipping("wint8", "vision_tower", "multi_modal_projector")),
    ("llava", skipping("w8a8", "fc1", "o_proj")),
    ("llava", skipping("block_wise_fp8", "vision_tower")),
    ("llava_vit", "wint4"),
    ("llava_vit", skipping("block_wise_fp8", "query")),
    ("whisper", "wint8"),
    ("whisper", skipping("wint4", "encoder")),
]
REFUSED = [
    *(("dense", method) for method in ("nvfp4", "mxfp8", "nf4")),
    ("dense", '{"quantization": "wint4", "group_size": 48}'),
    ("dense", '{"quantization": "modelopt", "quant_algo": "FP8"}'),
    *(("experts", method) for method in ("w8a8", "w4a8", "w4afp8", "nvfp4")),
    ("experts", '{"quantization": "wint4", "symmetric": false}'),
    ("experts", skipping("wint8", "experts")),
    ("wide_experts", json.dumps(WINT2)),
    ("tied", '{"quantization": "wint4", "rules": {"lm_head": "wint8"}}'),
    ("dense", '{"quantization": "wint4", "rules": {"embed_tokens": "wint8"}}'),
    ("gpt_oss", "wint4"),
    ("granite", "wint8"),
    ("llama4", skipping("wint8", "experts")),
    ("gemma4", "wint8"),
    ("qwen3_vl", "wint8"),
    ("qwen3_vl", "block_wise_fp8"),
    ("llava_vit", json.dumps({"quantization": "wint8", "rules": {"query": "wint4"}})),
    *(("llava_vit", skipping(method, "query")) for method in ("wint4", "w8a8")),
    ("nomic_bert", "wint8"),
    ("gte", "wint4"),
]


def save_float(name, folder):
    """Returns inputs for it."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    kind, settings = MODELS[name]
    config = transformers.AutoConfig.for_model(kind, **settings)
    tokens = torch.arange(3, 35).view(4, 8)
    inputs, auto = {"input_ids": tokens}, transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    if "vision_config" in settings:
        auto = transformers.AutoModelForImageTextToText
    if settings is ENCODER:
        auto = transformers.AutoModelForMaskedLM
    if kind == "llava":
        tokens[:, 0] = config.image_token_index
        inputs["pixel_values"] = torch.randn(4, 3, 8, 8)
    if kind == "whisper":
        auto = transformers.AutoModelForSpeechSeq2Seq
        inputs = {"decoder_input_ids": tokens, "input_features": torch.randn(4, 4, 8)}
    auto.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    return inputs


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    """By case: its folder, the verdict on transformers, and its inputs."""
    torch = pytest.importorskip("torch")
    pytest.importorskip("compressed_tensors")
    sources, root = tmp_path_factory.mktemp("float"), tmp_path_factory.mktemp("outputs")
    kinds = pytest.importorskip("transformers").CONFIG_MAPPING
    inputs = {name: save_float(name, sources / name) for name in MODELS if MODELS[name][0] in kinds}
    found = {}
    for number, (name, spec) in enumerate(case for case in LOADED + REFUSED if case[0] in inputs):
        to = Destination.at(root / str(number), False, "1GB")
        with warnings.catch_warnings(action="ignore", category=qr.QuantizationWarning):
            draft = conversion.quantized(str(sources / name), to, None, spec, "cpu")
        write(draft, to)
        torch.save(inputs[name], to.folder / "inputs.pt")
        found[name, spec] = to.folder, draft.verdicts["transformers"], inputs[name]
    script = Path(__file__).with_name("plain_transformers.py")
    run_python(script, root, env={"USE_HUB_KERNELS": "NO"})  # it then decodes MXFP4 by itself
    return found


def logits(model, inputs):
    with pytest.importorskip("torch").no_grad():
        return model(**inputs, use_cache=False).logits


def our_logits(folder, inputs):
    return logits(qr.load(folder, dtype="float32", device="cpu", activations="a16"), inputs)


@pytest.mark.slow
class TestPlainTransformers:
    @pytest.fixture(autouse=True)
    def _needs_the_model(self, case, outputs):
        if case not in outputs:
            pytest.skip("this release of transformers has no such model")

    @pytest.mark.parametrize("case", LOADED, ids="-".join)
    def test_loads_what_we_say_that_it_loads(self, case, outputs):
        folder, verdict, inputs = outputs[case]
        found = pytest.importorskip("torch").load(folder / "found.pt")
        require_logits(found)
        assert error(found, our_logits(folder, inputs)) < 2**-7  # it may decode to bfloat16
        assert verdict.loads

    @pytest.mark.parametrize("case", REFUSED, ids="-".join)
    def test_raises_on_the_rest(self, case, outputs):
        folder, verdict, _ = outputs[case]
        found = pytest.importorskip("torch").load(folder / "found.pt")
        assert not verdict.loads
        assert isinstance(found, str)
        assert (verdict.reason in found) == verdict.silent

    @pytest.mark.parametrize(
        "case", [*REFUSED[2:5], ("gemma4", "wint8"), ("nomic_bert", "wint8")], ids="-".join
    )
    def test_loads_those_once_qregistry_is_imported(self, case, outputs):
        transformers = pytest.importorskip("transformers")
        import qregistry_torch  # noqa: F401

        folder, _, inputs = outputs[case]
        expected = qr.load(folder, device="cpu")
        model = getattr(transformers, type(expected).__name__).from_pretrained(folder)
        assert error(logits(model, inputs), logits(expected, inputs)) == 0


@pytest.mark.parametrize(
    ("spec", "changes", "format", "loading"),
    [
        ("wint4", {}, "compressed-tensors", {"transformers", "vLLM"}),
        (skipping("wint4", "v_proj"), {}, "compressed-tensors", {"transformers"}),
        ("nvfp4", {}, "modelopt", {"vLLM"}),
        ("block_wise_fp8", QWEN, "fp8", {"transformers", "vLLM"}),  # in blocks of 64
        (
            "block_wise_fp8",
            QWEN | {"hidden_size": 256},
            "fp8",
            {"transformers", "vLLM", "FastDeploy"},
        ),
        ('{"quantization": "wint4", "group_size": 48}', {}, "qregistry", set()),
    ],
)
def test_quantize_and_explain_say_who_loads_it(
    spec, changes, format, loading, llama, cli, tmp_path
):
    source, out = llama(**changes), tmp_path / "out"
    said = json.loads(cli("quantize", source, "-q", spec, "-o", out, "--json")[1])
    assert said["format"] == format
    assert {name for name, verdict in said["readers"].items() if verdict["loads"]} == loading
    expected = {"format": format, "readers": said["readers"]}
    assert json.loads(cli("explain", source, "-q", spec, "--json")[1])["output"] == expected
    assert json.loads(cli("explain", out, "--json")[1])["output"] == expected
    for name in said["readers"].keys() - loading:
        line = f"{name} does not load it: {said['readers'][name]['reason']}"
        assert line in cli("explain", out)[1]


def test_vllm_is_promised_only_for_architectures_that_it_has(llama, cli, tmp_path):
    assert "  vLLM loads it\n" in cli("explain", llama(), "-q", "wint8")[1]
    save_float("whisper", tmp_path / "whisper")
    said = cli("explain", tmp_path / "whisper", "-q", "wint8")[1]
    assert "  vLLM loads it if it can run the float model\n" in said


def test_no_reader_is_named_for_a_network_of_the_users_own(cli, tmp_path):
    torch = pytest.importorskip("torch")
    qr.save(qr.quantize(torch.nn.Sequential(torch.nn.Linear(128, 64)), "wint8"), tmp_path)
    assert "loads it" not in (tmp_path / "README.md").read_text("utf-8")
    said = json.loads(cli("explain", tmp_path, "--json")[1])["output"]
    assert said == {"format": "compressed-tensors", "readers": {}}


def test_explain_claims_nothing_of_a_format_that_is_only_read(cli):
    folder = DATA / "small-checkpoints" / "quark-fp8"
    assert json.loads(cli("explain", folder, "--json")[1])["output"] is None


def test_partial_blocks_are_divided_and_keep_their_weights(llama, run, tmp_path):
    source = llama(hidden_size=192, intermediate_size=384)  # k has 96 rows
    run("quantize", source, "-q", "block_wise_fp8", "-o", tmp_path / "out")
    assert block_of(tmp_path / "out")["weight_block_size"] == [32, 32]
    assert_same_weights(weights_of(tmp_path / "out"), weights_of(source, "block_wise_fp8"))


def test_only_experts_lose_their_zero_points(run, tmp_path):
    save_float("experts", tmp_path / "float")
    run("quantize", tmp_path / "float", "-q", "wint4", "-o", tmp_path / "out")
    entries = plan_of(tmp_path / "out").entries.values()
    assert {(each.layer.kind, str(each.scheme)) for each in entries if each.scheme} == {
        ("linear", "int4 group 128 zero points"),
        ("expert", "int4 group 64"),
    }


def test_fastdeploy_gets_the_keys_and_names_that_it_reads(llama, run, tmp_path):
    rope = {"rope_parameters": {"rope_theta": 5e5}}
    source = llama(model_type="qwen2", transformers_version="5.0.0", **rope)
    tensors = tensors_of(source)
    for name in [
        name
        for name in tensors
        if name.endswith(("q_proj.weight", "k_proj.weight", "v_proj.weight"))
    ]:
        tensors[name.replace("weight", "bias")] = tensors[name][:, 0].copy()
    source = write_checkpoint(
        tmp_path / "biased", json.loads((source / "config.json").read_text()), tensors
    )
    out = tmp_path / "out"
    run("quantize", source, "-q", skipping("wint8", "o_proj"), "--format", "fastdeploy", "-o", out)
    config = json.loads((out / "config.json").read_text())
    assert not {"transformers_version", "torch_dtype"} & config.keys()
    assert (config["dtype"], config["rope_theta"]) == ("bfloat16", 5e5)
    assert "model.layers.1.self_attn.o_proj" in block_of(out)["modules_to_not_convert"]
    assert tensors_of(out)["model.layers.1.self_attn.qkv_proj.quant_weight"].shape == (256, 128)
    assert tensors_of(out)["model.layers.1.mlp.up_gate_proj.quant_weight"].shape == (512, 128)
    run("convert", out, "--format", "compressed-tensors", "-o", tmp_path / "back")
    meant = {"quantization": "wint8", "algorithm": "rtn", "skip": ["o_proj"]}
    assert_same_weights(weights_of(tmp_path / "back"), weights_of(source, meant))
