"""Every way of quantizing an architecture gives the same model, and `explain` foretells it."""

import json
from collections import Counter

import pytest

import qregistry as qr
from qregistry.loading.state import quantized_layers
from support import error

METHOD = "wint8"
LARGE = 128 * 128


def load(folder, *flag):
    return qr.load(folder, *flag, backend="torch", device="cpu", activations="a16")


def packed_rows(model):
    """By their length. Fusing, splitting and renaming layers leave this as it is."""
    rows = Counter()
    for _, layer in quantized_layers(model):
        weight = layer.dequantize().flatten(0, -2)
        rows[weight.shape[1]] += len(weight)
    return rows


@pytest.fixture(scope="module")
def loaded(source):
    return load(source, METHOD)


@pytest.fixture
def report(source, cli):
    code, out, err = cli("explain", source, "-q", METHOD, "--json")
    assert code == 0, err
    return json.loads(out)


def test_explain_agrees_with_the_loaded_model(report, loaded):
    rows = Counter()
    for group in report["layers"]:
        if group["scheme"]:
            rows[group["shape"][1]] += group["count"] * group["shape"][0]
    assert rows == packed_rows(loaded)
    buffers = [each for _, layer in quantized_layers(loaded) for each in layer.packed()]
    packed = sum(each.nbytes for each in buffers if not each.is_floating_point())  # not the tags
    assert report["totals"]["quantized_bytes"] == packed


def test_what_stays_float_is_reported_and_is_no_ordinary_layer(report, loaded):
    floats = [group for group in report["layers"] if not group["scheme"]]
    assert {group["kind"] for group in floats} <= {"embedding", "head", "router"}
    reported = sum(group["bytes"] for group in floats) + sum(report["other_matrices"].values())
    large = {name: each for name, each in loaded.named_parameters() if each.numel() >= LARGE}
    assert sum(each.nbytes for each in large.values()) <= reported
    assert not [name for name in large if ".experts." in name]


def test_quantizing_in_memory_equals_loading_and_stays_near_the_float_model(architecture, loaded):
    model = architecture.build()
    exact = architecture.run(model)
    qr.quantize(model, METHOD, activations="a16")
    assert packed_rows(model) == packed_rows(loaded)
    assert error(architecture.run(model), architecture.run(loaded)) < 1e-5
    assert 0 < error(architecture.run(model), exact) < 0.05


# These two speak of other readers.
@pytest.mark.filterwarnings("ignore:this is saved in the format qregistry")
@pytest.mark.filterwarnings("ignore:the experts were stacked")
@pytest.mark.parametrize("writer", ["save", "command"])
def test_a_written_model_loads_the_same(writer, architecture, source, loaded, tmp_path, cli):
    if writer == "save":
        qr.save(loaded, tmp_path / "out")
    else:
        code, _, err = cli("quantize", source, "-q", METHOD, "-o", tmp_path / "out")
        assert code == 0, err
    again = load(tmp_path / "out")
    assert packed_rows(again) == packed_rows(loaded)
    assert error(architecture.run(again), architecture.run(loaded)) < 1e-5
    floats = dict(again.named_parameters())
    assert [name for name, each in loaded.named_parameters() if not each.equal(floats[name])] == []
