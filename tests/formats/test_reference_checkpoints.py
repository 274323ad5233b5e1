"""Other tools' checkpoints against the values that those tools give; see tests/data/README.md."""

import json

import numpy as np
import pytest

import qregistry as qr
from qregistry.checkpoint import Checkpoint
from qregistry.loading import Plan
from qregistry.loading.state import quantized_layers
from qregistry.numerics.quantizers import fake_quantize, quantize_weight
from support import CHECKPOINTS, DATA, child, error, read_tensors


def reference(name):
    folder = DATA / "checkpoints" / name
    return folder, read_tensors(folder / "expected.safetensors")


def keyed(expected, prefix):
    return {k.removeprefix(prefix): v for k, v in expected.items() if k.startswith(prefix)}


def plan_of(folder):
    return Plan(Checkpoint.of(folder), qr.resolve(None, folder))


WITH_INPUTS = [name for name in CHECKPOINTS if "logits_act" in reference(name)[1]]
DENSE = [name for name in CHECKPOINTS if "moe" not in name and "gptoss" not in name]


def logits(folder, expected, **options):
    torch = pytest.importorskip("torch")
    options = {"dtype": "float32", "device": "cpu", "kv_cache": None} | options
    model = qr.load(folder, attn_implementation="eager", **options)
    with torch.no_grad():
        return model(torch.tensor(expected["input_ids"], device=model.device)).logits


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_weights(name):
    folder, expected = reference(name)
    weights = keyed(expected, "weight.")
    assert weights
    for module, weight in weights.items():
        assert error(qr.read_weight(folder, module), weight) < 1e-6


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_logits_with_float_inputs(name):
    folder, expected = reference(name)
    assert error(logits(folder, expected, activations="a16"), expected["logits"]) < 1e-4


@pytest.mark.parametrize("name", WITH_INPUTS)
def test_logits_with_quantized_inputs(name):
    """One flipped rounding moves a token a long way, so the median token is judged."""
    folder, expected = reference(name)
    found = logits(folder, expected, activations="native").flatten(0, 1)
    tokens = zip(found, expected["logits_act"].reshape(found.shape), strict=True)
    assert np.median([error(*pair) for pair in tokens]) < 1e-4


@pytest.mark.parametrize("name", WITH_INPUTS)
def test_input_quantization(name):
    folder, expected = reference(name)
    for module, x in keyed(expected, "act_in.").items():
        weight = plan_of(folder).entries[module].weight()
        scaled = x if weight.column_scale is None else x * weight.column_scale
        found = fake_quantize(scaled, weight.scheme.input, weight.input_scale, weight.input_zero)
        assert error(found, expected[f"act_out.{module}"]) < 1e-6


@pytest.mark.parametrize("name", DENSE)
def test_load_weights_into_a_model_of_ones_own(name, framework, rng):
    folder, expected = reference(name)
    shapes = {n: e.shape for n, e in plan_of(folder).entries.items() if e.layer.kind == "linear"}
    model = framework.tree({n: framework.linear(np.zeros(shape)) for n, shape in shapes.items()})
    qr.load_weights(model, folder, activations="native", kv_cache=None)
    for module, weight in keyed(expected, "weight.").items():
        assert error(child(model, module).dequantize(), weight) < 1e-6
    for module, x in keyed(expected, "act_in.").items():
        wanted = expected[f"act_out.{module}"] @ qr.read_weight(folder, module).T
        assert error(child(model, module)(framework.tensor(x)), wanted) < 1e-5


@pytest.mark.parametrize("name", [n for n in DENSE if n.startswith("modelopt")])
def test_rounding_to_nearest_gives_modelopts_bytes(name):
    folder, expected = reference(name)
    for module, source in keyed(expected, "source.").items():
        stored = plan_of(folder).entries[module].weight()
        scheme = qr.Scheme(stored.scheme.weight, algorithm="rtn")
        ours = quantize_weight(source, scheme)
        np.testing.assert_array_equal(ours.scales, stored.scales)
        np.testing.assert_array_equal(ours.codes, stored.codes)


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_format_writes_the_bytes_that_it_read(name):
    for entry in plan_of(reference(name)[0]).entries.values():
        for suffix, array in entry.format.write(entry.weight()).items() if entry.format else ():
            stored = entry.module.tensors[suffix].read()
            if suffix.endswith("global_scale"):  # inverted twice
                np.testing.assert_allclose(array, stored, rtol=2e-7)
            elif not (suffix == "weight_scale_2" and "w4a8" in name):  # of the unquantized weight
                assert (array.astype(float).ravel() == stored.astype(float).ravel()).all(), suffix


@pytest.mark.parametrize("name", [n for n in CHECKPOINTS if n.startswith("modelopt")])
def test_plain_from_pretrained_reads_modelopt(name):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    pytest.importorskip("qregistry_torch")
    folder, expected = reference(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for _, layer in quantized_layers(model):
        layer.quant_method.activations = "a16"
    found = model(torch.tensor(expected["input_ids"]), use_cache=False).logits
    assert error(found, expected["logits"]) < 1e-4


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_explain_agrees_with_load(name, cli):
    pytest.importorskip("torch")
    folder, _ = reference(name)
    code, out, _ = cli("explain", folder, "--json")
    model = qr.load(folder, backend="torch", device="cpu", kv_cache=None)
    packed = [m.quant_method.layout.nbytes for m in model.modules() if hasattr(m, "quant_method")]
    assert code == 0
    assert json.loads(out)["totals"]["quantized_bytes"] == pytest.approx(sum(packed), rel=0.02)


@pytest.mark.gpu
@pytest.mark.parametrize("name", CHECKPOINTS)
def test_logits_in_bfloat16_on_a_gpu(name):
    folder, expected = reference(name)
    found = logits(folder, expected, device="cuda", dtype="bfloat16", activations="a16")
    assert error(found, expected["logits"]) < 0.03
