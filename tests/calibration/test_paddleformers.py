"""A language model on Paddle calibrates itself, and is evaluated, with no torch."""

import pytest

import qregistry as qr
from qregistry.loading.state import quantized_layers
from support import error

paddle = pytest.importorskip("paddle")
pytest.importorskip("paddleformers")


def test_self_calibration_sets_every_scale(language_model, rng):
    original, model = (qr.load(language_model, backend="paddle") for _ in range(2))
    spec = {"quantization": "tensor_wise_fp8", "kv_cache_quant_type": "int8"}
    qr.quantize(model, spec, {"tokens": 1024, "length": 16}, "native")
    assert all(layer.quant_method.scheme.input.static for _, layer in quantized_layers(model))
    assert [own.k_scale.shape for own in model.qregistry.cache_scales.values()] == [(2,), (2,)]
    ids = paddle.to_tensor(rng.integers(3, 160, (2, 16)))
    assert error(model(ids, use_cache=True)[0], original(ids)[0]) < 0.15


def test_eval_shows_the_gain(language_model):
    plain, tuned = (
        qr.evaluate(
            language_model,
            ["wint4"],
            language_model / "test.txt",
            calibration=data,
            length=64,
            backend="paddle",
        )[0]
        for data in (None, language_model / "other.txt")
    )
    assert tuned.kl < 0.8 * plain.kl and len(tuned.layers) >= 8
