"""bitsandbytes', Quark's and MXFP8 checkpoints against their producers' own values."""

import json

import numpy as np
import pytest

import qregistry as qr
from qregistry.checkpoint import Checkpoint
from qregistry.loading import Plan
from qregistry.numerics.quantizers import fake_quantize, quantize_weight
from support import DATA, child, error, read_tensors, tiny_model, write_checkpoint

FOLDER = DATA / "small-checkpoints"
NAMES = sorted(path.name for path in FOLDER.iterdir())
KEYS, DOWN = "model.layers.0.self_attn.k_proj", "model.layers.0.mlp.down_proj"


def expected_of(name):
    return read_tensors(FOLDER / name / "expected.safetensors")


def entries(folder):
    return Plan(Checkpoint.of(folder), qr.resolve(None, folder)).entries


def logits_error(folder, expected, device="cpu", dtype="float32"):
    torch = pytest.importorskip("torch")
    model = qr.load(folder, dtype=dtype, device=device, activations="a16", kv_cache=None)
    assert hasattr(child(model, DOWN), "quant_method")
    with torch.no_grad():
        found = model(torch.tensor(expected["input_ids"], device=model.device)).logits
    return error(found, expected["logits"])


def changed(name, folder, edit):
    """A copy, after `edit(block, tensors)`."""
    config = json.loads((FOLDER / name / "config.json").read_text())
    tensors = read_tensors(FOLDER / name / "model.safetensors")
    edit(config["quantization_config"], tensors)
    return write_checkpoint(folder, config, tensors)


@pytest.mark.parametrize("name", NAMES)
def test_weights_on_both_backends(name, framework, rng):
    found = entries(FOLDER / name)
    shapes = {n: entry.shape for n, entry in found.items() if entry.layer.kind == "linear"}
    model = framework.tree({n: framework.linear(np.zeros(shape)) for n, shape in shapes.items()})
    qr.load_weights(model, FOLDER / name, activations="a16", kv_cache=None)
    for module in (KEYS, DOWN):
        layer, weight = child(model, module), expected_of(name)[f"weight.{module}"]
        x = rng.standard_normal((3, weight.shape[1]), np.float32)
        assert layer.quant_method.layout == found[module].layout
        assert error(layer.dequantize(), weight) < 1e-6
        assert error(layer(framework.tensor(x)), x @ weight.T) < 1e-5


@pytest.mark.parametrize("name", NAMES)
def test_logits(name):
    assert logits_error(FOLDER / name, expected_of(name)) < 1e-4


@pytest.mark.gpu
def test_logits_on_a_gpu():
    assert logits_error(FOLDER / "bnb-fp4", expected_of("bnb-fp4"), "cuda", "bfloat16") < 0.03


@pytest.mark.parametrize("name", [name for name in NAMES if f"act_in.{KEYS}" in expected_of(name)])
def test_input_quantization(name):
    expected, weight = expected_of(name), entries(FOLDER / name)[KEYS].weight()
    found = fake_quantize(expected[f"act_in.{KEYS}"], weight.scheme.input, weight.input_scale)
    assert error(found, expected[f"act_out.{KEYS}"]) < 1e-6


@pytest.mark.filterwarnings("ignore::qregistry.QuantizationWarning")
@pytest.mark.parametrize("name", NAMES)
def test_saving_keeps_the_weights(name, tmp_path):
    pytest.importorskip("torch")
    qr.save(qr.load(FOLDER / name, device="cpu"), tmp_path / "out")
    for module in (KEYS, DOWN):
        found = qr.read_weight(tmp_path / "out", module)
        np.testing.assert_array_equal(found, qr.read_weight(FOLDER / name, module))
    if "mxfp8" in name:
        assert qr.resolve(None, tmp_path / "out").name() == qr.resolve(None, FOLDER / name).name()


@pytest.mark.parametrize(
    ("name", "method"), [("bnb-nf4-nested", "nf4"), ("modelopt-mxfp8", "mxfp8")]
)
def test_rounding_to_nearest_gives_the_producers_codes(name, method):
    scheme = qr.resolve({"quantization": method, "algorithm": "rtn"}).scheme_for(KEYS)
    ours = quantize_weight(expected_of(name)[f"source.{KEYS}"], scheme)
    np.testing.assert_array_equal(ours.codes, entries(FOLDER / name)[KEYS].weight().codes)


def test_an_early_bitsandbytes_export_names_no_method(tmp_path):
    folder = changed("bnb-int8", tmp_path, lambda block, _: block.pop("quant_method"))
    assert error(qr.read_weight(folder, DOWN), expected_of("bnb-int8")[f"weight.{DOWN}"]) < 1e-6


def test_mxfp8_is_saved_in_modelopts_format(tmp_path):
    model = qr.quantize(tiny_model(), "mxfp8")
    qr.save(model, tmp_path / "out")
    assert qr.resolve(None, tmp_path / "out").quant_algo == "MXFP8"
    assert error(qr.read_weight(tmp_path / "out", DOWN), child(model, DOWN).dequantize()) == 0


def test_blocks_that_run_across_rows_become_shorter_groups():
    entry = entries(FOLDER / "bnb-nf4-nested")[DOWN]
    assert (entry.shape, entry.scheme.weight.group) == ((64, 160), (1, 32))


def test_keys_that_grow_in_the_rotary_embedding_are_cached_as_quark_has_them():
    torch = pytest.importorskip("torch")
    expected = expected_of("quark-fp8-kv")
    model = qr.load(FOLDER / "quark-fp8-kv", dtype="float32", device="cpu", activations="native")
    with torch.no_grad():
        output = model(torch.tensor(expected["cache.input_ids"]), use_cache=True)
    found, keys = output.past_key_values.layers[0].keys.numpy(), expected["cache.keys"]
    step = read_tensors(FOLDER / "quark-fp8-kv" / "model.safetensors")[f"{KEYS}.output_scale"]
    assert abs(keys).max() > 448 * step and abs(found).max() > 448 * step
    # Quark rounds a pair of channels and then turns it; a cache rounds the turned pair.
    lengths = np.tile(np.hypot(*np.split(keys, 2, axis=-1)), 2)
    assert (abs(found - keys) <= lengths / 8 + 1e-4).all()


def test_scales_that_quark_measured_after_the_rotary_embedding_are_kept(tmp_path):
    folder = changed("quark-fp8-kv", tmp_path, lambda b, _: b.update(kv_cache_post_rope=True))
    scales = Plan(Checkpoint.of(folder), qr.resolve(None, folder)).cache_scales
    stored = read_tensors(folder / "model.safetensors")[f"{KEYS}.output_scale"]
    assert scales["model.layers.0.self_attn"].k_scale == stored


@pytest.mark.parametrize("name", ["bnb-nf4-nested", "bnb-fp4", "bnb-int8", "quark-uint4-order"])
def test_a_missing_tensor_is_refused(name, tmp_path):
    stored = read_tensors(FOLDER / name / "model.safetensors")
    for key in (key for key in stored if key.startswith(DOWN) and "format" not in key):
        folder = changed(name, tmp_path, lambda _, tensors, key=key: tensors.pop(key))
        with pytest.raises(qr.QuantizationError, match="down_proj.*missing"):
            entries(folder)


@pytest.mark.parametrize(
    ("name", "suffix", "message"),
    [
        ("bnb-fp4", "weight.quant_map", "not the table of fp4"),
        ("bnb-fp4", "weight.quant_state.bitsandbytes__fp4", "JSON"),
        ("bnb-int8", "weight_format", "a GPU's tiling"),
        ("quark-int4", "weight_zero_point", "says symmetric"),
    ],
)
def test_a_tensor_with_another_meaning_is_refused(name, suffix, message, tmp_path):
    module = "model.layers.0.mlp.gate_proj"
    folder = changed(name, tmp_path, lambda _, tensors: tensors[f"{module}.{suffix}"].fill(1))
    with pytest.raises(qr.QuantizationError, match=message):
        qr.read_weight(folder, module)


@pytest.mark.parametrize(
    ("path", "value", "named"),
    [
        ("global_quant_config.weight.dtype", "fp6_e3m2", "fp6_e3m2"),
        ("global_quant_config.weight.group_size", 16, "fp4 per_group"),
        ("global_quant_config.weight", [{"dtype": "fp4"}, {"dtype": "fp8_e4m3"}], "stages"),
        ("global_quant_config.input_tensors.dtype", "int8", "int8"),
        ("global_quant_config.input_tensors.scale_calculation_mode", "floor", "floor"),
        ("global_quant_config.output_tensors", {"dtype": "fp8_e4m3"}, "output_tensors"),
        ("global_quant_config.bias", {"dtype": "int8"}, "bias"),
        ("softmax_quant_spec", {"dtype": "fp8_e4m3"}, "softmax_quant_spec"),
        ("layer_type_quant_config", {"Conv2d": {}}, "layer_type_quant_config"),
        ("algo_config", [{"name": "awq"}, {"name": "rotation"}], "rotation"),
        ("export.weight_format", "fake_quantized", "fake_quantized"),
    ],
)
def test_quarks_other_features_are_refused_by_name(path, value, named, tmp_path):
    def edit(block, _):
        *parents, key = path.split(".")
        for parent in parents:
            block = block[parent]
        block[key] = value

    with pytest.raises(qr.QuantizationError, match=named):
        qr.resolve(None, changed("quark-mxfp4", tmp_path, edit))
