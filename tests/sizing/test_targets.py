"""Fitting a size: from the command and from Python, in either framework."""

import itertools
import json
import re

import numpy as np
import pytest

import qregistry as qr
from qregistry.calibration.harness import Harness
from qregistry.loading.state import quantized_layers
from qregistry.sizing.solver import knapsack
from support import error, tiny_model

SMALL = {"tokens": 256, "length": 16}
IDS = np.random.default_rng(1).integers(3, 160, (4, 32))

pytestmark = pytest.mark.filterwarnings("ignore:this is saved in the format qregistry")


def file_bytes(folder):
    return sum(path.stat().st_size for path in folder.glob("*.safetensors"))


def widths(model):
    layers = quantized_layers(model)
    return {name: layer.quant_method.scheme.weight.number.bits for name, layer in layers}


def layouts(model):
    return {name: layer.quant_method.layout for name, layer in quantized_layers(model)}


def logits(model):
    harness = Harness(model)
    with harness.backend.evaluating(model):
        return harness.logits(IDS)[0]


@pytest.mark.slow
def test_the_command_writes_the_size_that_it_plans_and_rules_that_repeat_it(
    library, tied_model, cli, tmp_path
):
    out, again = tmp_path / "out", tmp_path / "again"
    options = ("--calibration", "quick", "--backend", library, "--shard-size", "60kB")
    code, text, err = cli(
        "quantize", tied_model, "--target-size", "200kB", *options, "-o", out, "--json"
    )
    assert code == 0, err
    plan = json.loads(text)["plan"]
    assert 195_000 < plan["file_bytes"] == file_bytes(out) <= 200_000
    assert len({layer["bits"] for layer in plan["layers"]}) > 1
    model = qr.load(out, backend=library)
    assert model.lm_head.codes is model.model.embed_tokens.codes
    rules = out / "qregistry_rules.json"
    assert layouts(qr.load(tied_model, rules, library)) == layouts(model)
    explained = json.loads(cli("explain", out, "--json")[1])["totals"]["bytes"]
    assert 0 <= plan["loaded_bytes"] - explained <= 4 * 15  # each layer also holds a tag
    assert cli("quantize", tied_model, "-q", rules, *options, "-o", again)[0] == 0
    for path in out.glob("*.safetensors"):
        assert path.read_bytes() == (again / path.name).read_bytes()


def test_the_plan_is_printed(language_model, cli, tmp_path):
    options = ("--target-bits", "5", "--calibration", "quick", "-o", tmp_path / "out")
    code, text, _ = cli("quantize", language_model, *options)
    assert code == 0 and re.search(r"layers\.\*\.self_attn\.qkv_proj +int\d", text)
    assert f"take {file_bytes(tmp_path / 'out'):,} of" in text and "Loaded" in text
    parameters = 2 * 160 * 128 + 5 * 128 + 2 * (2 * 128 * 128 + 2 * 64 * 128 + 3 * 256 * 128)
    assert 4.9 < 8 * file_bytes(tmp_path / "out") / parameters <= 5


@pytest.mark.parametrize("streamed", [True, False], ids=["load", "quantize"])
def test_a_mix_beats_one_width_of_the_same_size(streamed, library, uneven_model, tmp_path):
    options = {"data": uneven_model / "other.txt"}
    spec = {"quantization": "wint4", "rules": {"embed_tokens": "wint4", "lm_head": "wint4"}}
    even = qr.load(uneven_model, spec, library, activations="a16", calibration=options)
    qr.save(even, tmp_path / "even")
    size = file_bytes(tmp_path / "even")
    original = qr.load(uneven_model, backend=library)
    expected = logits(original)
    settings = {"target_size": size, "calibration": options, "activations": "a16"}
    if streamed:
        mixed = qr.load(uneven_model, backend=library, **settings)
    else:
        mixed = qr.quantize(original, **settings)
    qr.save(mixed, tmp_path / "mixed")
    assert file_bytes(tmp_path / "mixed") == mixed.qregistry.size_plan["file_bytes"] <= size
    assert error(logits(mixed), expected) < 0.95 * error(logits(even), expected)


def test_the_layer_that_matters_more_gets_more_bits(framework, rng, tmp_path):
    base = framework.nn.Module if framework.name == "torch" else framework.nn.Layer

    class Branches(base):
        def __init__(self):
            super().__init__()
            self.loud_proj, self.faint_proj, self.idle_proj = (
                framework.linear(rng.normal(size=(128, 128))) for _ in range(3)
            )

        def forward(self, x):
            return self.loud_proj(x) + self.faint_proj(x) / 8

    batches = iter([rng.normal(size=(64, 128)).astype(np.float32)])
    with pytest.warns(qr.QuantizationWarning, match="no batch reached.*idle_proj"):
        model = qr.quantize(Branches(), calibration=batches, target_bits=5)
    found = widths(model)
    assert found["loud_proj"] >= found["faint_proj"] + 2  # each bit halves the error
    assert found["idle_proj"] > 2
    qr.save(model, tmp_path / "out")
    assert file_bytes(tmp_path / "out") <= 5 * 3 * 128 * 128 / 8


@pytest.mark.parametrize("streamed", [True, False], ids=["load", "quantize"])
def test_fused_parts_and_experts_share_a_scheme(streamed, expert_model, tmp_path):
    settings = {"target_bits": 4.5, "calibration": "quick"}
    if streamed:
        model = qr.load(expert_model, **settings)
    else:
        model = qr.quantize(qr.load(expert_model), **settings)
    qr.save(model, tmp_path / "out")
    assert file_bytes(tmp_path / "out") == model.qregistry.size_plan["file_bytes"]
    config = qr.resolve(None, tmp_path / "out")
    for block in ("model.layers.0", "model.layers.1"):
        parts = [f"self_attn.{part}_proj" for part in "qkv"]
        experts = [f"mlp.experts.{e}.{p}_proj" for e in range(4) for p in ("gate", "up", "down")]
        for names in (parts, experts):
            (scheme,) = {config.scheme_for(f"{block}.{name}") for name in names}
            assert scheme is not None
        assert config.scheme_for(f"{block}.mlp.gate") is None


@pytest.mark.parametrize("format", ["compressed-tensors", "gptq", "awq"])
@pytest.mark.slow
def test_a_format_limits_the_choice(format, tied_model, tmp_path):
    model = qr.load(tied_model, target_size="260kB", target_format=format, calibration="quick")
    qr.save(model, tmp_path / "out", format)
    assert file_bytes(tmp_path / "out") == model.qregistry.size_plan["file_bytes"] <= 260_000
    assert "model.embed_tokens" not in widths(model)  # none of them holds a quantized table
    assert format != "awq" or set(widths(model).values()) == {4}


@pytest.mark.slow
def test_a_checkpoint_whose_names_change_on_saving_fits_too(tmp_path):
    original = tiny_model("gpt2", n_positions=64)
    original.transformer.save_pretrained(tmp_path)  # without the prefix, as GPT-2 was published
    original.config.architectures = ["GPT2LMHeadModel"]
    original.config.save_pretrained(tmp_path)
    model = qr.load(tmp_path, target_bits=6, calibration=SMALL, dtype="bfloat16")
    qr.save(model, tmp_path / "out")
    assert file_bytes(tmp_path / "out") == model.qregistry.size_plan["file_bytes"]
    assert len(widths(model)) == 2 * 4 + 3


@pytest.mark.slow
def test_the_least_size_that_a_refusal_names_is_possible(tied_model, monkeypatch, tmp_path):
    with monkeypatch.context() as patch, pytest.raises(qr.QuantizationError) as refusal:
        patch.delattr("qregistry.checkpoint.Header.read")
        qr.load(tied_model, target_size="10kB")
    least = int(re.search(r"possible is ([\d,]+) bytes", str(refusal.value))[1].replace(",", ""))
    qr.save(qr.load(tied_model, target_size=least, calibration="quick"), tmp_path / "out")
    assert file_bytes(tmp_path / "out") == least
    with pytest.raises(qr.QuantizationError, match="does not fit"):
        qr.load(tied_model, target_size=least - 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target_size": "1MB", "quantization": "wint4"}, "one or the other"),
        ({"target_size": "1MB", "target_bits": 4}, "not both"),
        ({"target_size": "big"}, "such as 500MB"),
        ({"target_bits": float("nan")}, "such as 4.5"),
        ({"target_bits": 8, "kv_cache": "int8"}, "no KV scales"),
        ({"target_format": "gptq"}, "needs target_size"),
        ({"target_bits": 8, "target_format": "fp8"}, "holds none"),
        ({"target_bits": 8, "target_format": "float"}, "one size"),
    ],
)
def test_a_bad_target_is_refused(options, message, language_model):
    with pytest.raises(qr.QuantizationError, match=message):
        qr.load(language_model, **options)


def test_the_solver_is_near_the_best_of_all_choices(rng):
    bits = np.array([2, 3, 4, 6, 8])
    sizes = rng.integers(50, 100, (6, 1)) * bits.astype(float)
    errors = rng.lognormal(0, 2, (6, 1)) * 4.0**-bits
    rows, every = np.arange(6), np.array([*itertools.product(range(5), repeat=6)])
    for budget in sizes[:, 0].sum() * np.array([1, 1.5, 2, 3]):
        choices = knapsack(sizes, errors, budget)
        best = errors[rows, every].sum(1)[sizes[rows, every].sum(1) <= budget].min()
        assert sizes[rows, choices].sum() <= budget and errors[rows, choices].sum() < 1.2 * best
