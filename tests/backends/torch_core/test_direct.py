"""Calls that go straight to a CPU kernel follow every change to their layer."""

import weakref

import pytest

import qregistry as qr
from support import error

torch = pytest.importorskip("torch")
pytest.importorskip("numba")


@pytest.fixture
def layer():
    torch.manual_seed(0)
    return qr.quantize(torch.nn.Linear(200, 70), "wint4").requires_grad_(False)


def distance(layer, x):
    bias = 0 if layer.bias is None else layer.bias
    y = layer(x)
    assert y.shape == (*x.shape[:-1], 70) and y.dtype == x.dtype
    return error(y, x.float() @ layer.dequantize().T + bias)


@pytest.mark.parametrize("shape", [(200,), (3, 200), (2, 3, 200)])
def test_plain_inference_skips_the_general_path(layer, shape, monkeypatch):
    monkeypatch.setattr(layer.quant_method, "run", None)
    assert distance(layer, torch.randn(shape)) < 8e-3


def test_each_call_sees_the_present_bias_buffers_mode_and_type(layer):
    x = torch.randn(3, 200)
    assert distance(layer, x) > 1e-3
    layer.quant_method.activations = "a16"
    assert distance(layer, x) < 1e-6
    layer.bias.data = torch.randn(70)
    assert distance(layer, x) < 1e-6
    layer.bias.data = torch.randn(140)[::2]
    assert distance(layer, x) < 1e-6
    layer.bias = None
    assert distance(layer, x) < 1e-6
    layer.codes = layer.codes.flip(2)
    assert distance(layer, x) < 1e-6
    assert distance(layer, x.half()) < 1e-3
    assert distance(layer, torch.randn(200, 3).T) < 1e-6


def test_a_call_keeps_no_tensor_alive(layer):
    layer(torch.randn(1, 200))
    codes, bias = weakref.ref(layer.codes), weakref.ref(layer.bias)
    layer.codes = layer.bias = None
    assert codes() is None and bias() is None
