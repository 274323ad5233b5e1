"""Paddle's GPU branches: CuPy for the quantizers, and the same kernels as torch."""

import sys

import numpy as np
import pytest

import qregistry as qr
from support import error

pytestmark = pytest.mark.gpu

N, K = 64, 256


@pytest.fixture
def weight(rng):
    return rng.normal(size=(N, K)).astype(np.float32)


def on_cpu(framework, weight, spec, data=None):
    """The same weight as numpy quantizes it."""
    framework.lib.set_device("cpu")
    data = None if data is None else framework.tensor(data)
    found = qr.quantize(framework.linear(weight), spec, data).dequantize().numpy()
    framework.lib.set_device("gpu")
    return found


@pytest.mark.parametrize("spec", ["wint4", "wint8", "nvfp4", "mxfp4", "block_wise_fp8"])
def test_cupy_quantizes_as_numpy_does(paddle_gpu, weight, spec):
    layer = qr.quantize(paddle_gpu.linear(weight), spec)
    assert layer.codes.place.is_gpu_place()
    assert error(layer.dequantize(), on_cpu(paddle_gpu, weight, spec)) < 0.01


@pytest.mark.parametrize(("dtype", "bound"), [("float16", 3e-3), ("bfloat16", 2e-2)])
def test_a_layer_multiplies_by_the_gpus_kernels(paddle_gpu, weight, rng, dtype, bound):
    from qregistry.kernels.matmul.cuda.kernel import GluonMatmul
    from qregistry.layers.packed import kernel_for_input

    bias, x = rng.normal(size=N), paddle_gpu.tensor(rng.normal(size=(3, K)), dtype)
    layer = qr.quantize(paddle_gpu.linear(weight, bias, dtype), "wint4")
    expected = x.astype("float32").numpy() @ layer.dequantize().numpy().T + bias
    assert error(layer(x), expected) < bound
    method = layer.quant_method
    assert type(kernel_for_input(method.spec, "auto", method.backend, x)) is GluonMatmul


def test_gradients_reach_the_input(paddle_gpu, weight, rng):
    layer = qr.quantize(paddle_gpu.linear(weight), "wint8")
    x = paddle_gpu.tensor(rng.normal(size=(3, K)))
    x.stop_gradient = False
    layer(x).sum().backward()
    assert error(x.grad, np.ones((3, N)) @ layer.dequantize().numpy()) < 1e-4


def test_an_embedding_gives_rows_of_its_weight(paddle_gpu):
    model = paddle_gpu.tree({"embed_tokens": paddle_gpu.nn.Embedding(N, K)})
    qr.quantize(model, {"quantization": "wint8", "rules": {"embed_tokens": "wint8"}})
    found = model.embed_tokens(paddle_gpu.tensor([[5, 0]], "int64"))
    assert error(found[0], model.embed_tokens.dequantize().numpy()[[5, 0]]) < 1e-6


def test_calibration_gains_what_it_does_on_the_cpu(paddle_gpu, weight, rng):
    x = (rng.normal(size=(128, 16)) @ rng.normal(size=(16, K))).astype(np.float32)
    found = qr.quantize(paddle_gpu.linear(weight), "wint4", paddle_gpu.tensor(x)).dequantize()
    calibrated, rounded = (on_cpu(paddle_gpu, weight, "wint4", data) for data in (x, None))
    there, here, plain = (
        error(x @ each.T, x @ weight.T) for each in (found.numpy(), calibrated, rounded)
    )
    assert there == pytest.approx(here, rel=0.1) and there < plain


def test_updating_saving_and_loading_keep_the_weight(paddle_gpu, weight, tmp_path):
    def model():
        return paddle_gpu.tree({"proj": paddle_gpu.linear(np.ones_like(weight))})

    updated = qr.quantize(model(), "wint4")
    address = updated.proj.codes.data_ptr()
    qr.update_weights(updated, {"proj.weight": paddle_gpu.tensor(weight.T)})
    assert updated.proj.codes.data_ptr() == address
    assert error(updated.proj.dequantize(), on_cpu(paddle_gpu, weight, "wint4")) < 0.01
    qr.save(updated, tmp_path / "saved")
    loaded = qr.load_weights(model(), tmp_path / "saved")
    assert error(loaded.proj.dequantize(), updated.proj.dequantize()) == 0


def test_cupy_keeps_no_memory_afterwards(paddle_gpu, weight):
    import cupy

    layer = qr.quantize(paddle_gpu.linear(weight), "wint4")
    assert layer.quant_method and cupy.get_default_memory_pool().free_bytes() == 0


@pytest.mark.parametrize(("version", "found"), [(None, "not installed"), ("13.6.0", "CuPy 13.6")])
def test_a_missing_or_old_cupy_is_named(paddle_gpu, weight, monkeypatch, version, found):
    layer = paddle_gpu.linear(weight)
    if version:
        monkeypatch.setattr("cupy.__version__", version)
    else:
        monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(qr.QuantizationError, match=rf"{found}.*'cupy-cuda1\dx>=14'"):
        qr.quantize(layer, "wint4")
    assert error(layer.weight.numpy(), weight.T) == 0
