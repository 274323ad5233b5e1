"""A quantized architecture counts its parameters as the float one, and turns back into it."""

import pytest

import qregistry as qr
from support import error

WITH_TABLES = {"quantization": "wint8", "rules": {"embed_tokens": "wint8"}}


@pytest.mark.filterwarnings("ignore::qregistry.QuantizationWarning")  # of models with no such table
@pytest.mark.parametrize("method", ["wint8", WITH_TABLES], ids=["layers", "tables"])
def test_dequantizing_gives_an_ordinary_model(method, architecture, source, tmp_path):
    original = architecture.build()
    model = qr.load(source, method, backend="torch", device="cpu", activations="a16")
    assert model.num_parameters() == original.num_parameters()
    expected = architecture.run(model)
    model.dequantize()
    shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
    assert shapes == {name: tensor.shape for name, tensor in original.state_dict().items()}
    assert model.num_parameters() == original.num_parameters()
    assert error(architecture.run(model), expected) < 1e-4
    model.save_pretrained(tmp_path)
    assert error(architecture.run(type(model).from_pretrained(tmp_path)), expected) < 1e-4
