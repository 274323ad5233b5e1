"""What release 0.1.0 wrote still opens, and gives the results that it gave then."""

import numpy as np
import pytest

import qregistry as qr
from qregistry.numerics.quantizers import quantize_weight
from support import DATA, error, read_tensors

RELEASE = DATA / "release-0.1.0"
CHECKPOINTS = sorted((RELEASE / "checkpoints").iterdir())


def logits_of(folder):
    torch = pytest.importorskip("torch")
    return qr.load(folder, dtype="float32", activations="a16")(
        torch.arange(3, 27)[None]
    ).logits.detach()


@pytest.mark.parametrize("folder", CHECKPOINTS, ids=lambda folder: folder.name)
def test_a_checkpoint_gives_the_same_logits(folder):
    expected = read_tensors(RELEASE / "logits.safetensors")[folder.name]
    assert error(logits_of(folder), expected) < 1e-5


@pytest.mark.parametrize("name", ["every-width", "tied-head", "tied-both"])
def test_codes_in_wider_fields_and_tables_in_two_copies_give_the_same_logits(name):
    expected = read_tensors(RELEASE / "widths" / "logits.safetensors")[name]
    assert error(logits_of(RELEASE / "widths" / name), expected) < 1e-5


@pytest.mark.parametrize(
    ("name", "bits"), [("q_proj", 2), ("o_proj", 3), ("gate_proj", 5), ("up_proj", 6)]
)
def test_a_state_dict_with_codes_in_wider_fields_is_refused(name, bits, framework):
    layer = qr.quantize(framework.linear(np.ones((8, 32))), "wint8")
    scheme = qr.Scheme(qr.Grid(f"int{bits}", (1, 32), zero_point=True))
    layer.quant_method.store(layer, quantize_weight(np.ones((8, 32), np.float32), scheme))
    state = {
        key.removeprefix(f"{name}."): framework.tensor(array, str(array.dtype))
        for key, array in read_tensors(RELEASE / "widths" / "state.safetensors").items()
        if key.startswith(name)
    }
    load = layer.load_state_dict if framework.name == "torch" else layer.set_state_dict
    with pytest.raises((RuntimeError, qr.QuantizationError), match="size mismatch for codes"):
        load(state)


def test_a_state_dict_gives_the_same_outputs():
    torch = pytest.importorskip("torch")
    state = {k: torch.tensor(a) for k, a in read_tensors(RELEASE / "state.safetensors").items()}
    x, y = state.pop("x"), state.pop("y")
    layer = qr.quantize(torch.nn.Linear(200, 24), "wint4", activations="a16")
    layer.load_state_dict(state)
    assert error(layer(x).detach(), y) < 1e-5


def test_an_onnx_bundle_agrees_with_its_recorded_outputs():
    pytest.importorskip("onnxruntime")
    bundle = qr.components.Bundle.open(RELEASE / "bundle")
    assert [each.result for each in qr.components.verify(bundle)] == ["pass"]
    logits = bundle.run("llm", {"input_ids": np.array([[5, 6, 7]])})["output_logits"]
    assert logits.shape == (1, 3, 32)
