"""A conformance check for methods, a plugin's or our own."""

import copy
import importlib.util

import numpy as np

from qregistry.api.quantizing import quantize
from qregistry.backend import BACKENDS, Backend, get_backend
from qregistry.base.arrays import Module
from qregistry.config.flags import Spec
from qregistry.config.resolution import resolve
from qregistry.layers.linear import packed_method

SHAPES = ((64, 256), (70, 200))
ROWS = (1, 3, 70)


def check_method(spec: Spec, backend: str | None = None, max_error: float = 0.35) -> None:
    """Raise AssertionError if a method misbehaves on dense layers.

    Args:
        spec: A method's name, or a block with its options.
        backend: By default, every installed one.
        max_error: The relative error that the method may cause on Gaussian weights and inputs.
    """
    config = resolve(spec)
    assert config is not None, f"{spec!r} asks for no method"
    again = resolve(config.to_dict())
    assert again and again.to_dict() == config.to_dict(), (
        "to_dict() must resolve to the same config"
    )
    assert config.scheme_for("lm_head") is None, "a head stays float unless a rule names it"
    names = [backend] if backend else list(filter(importlib.util.find_spec, BACKENDS.names()))
    assert names, "no framework is installed"
    for shape in SHAPES:
        first, *others = (_check_layer(spec, get_backend(n), shape, max_error) for n in names)
        assert all(_error(other, first) < 1e-5 for other in others), "the backends disagree"


def _check_layer(spec: Spec, backend: Backend, shape: tuple[int, int], most: float) -> np.ndarray:
    rng = np.random.default_rng(0)
    n, k = shape
    weight = rng.standard_normal(shape, np.float32) / k**0.5
    weight[1] = 0
    bias = rng.standard_normal(n, np.float32)
    x = rng.standard_normal((max(ROWS), k), np.float32)
    layer = backend.linear(weight, bias)
    like = backend.bias(layer)
    assert like is not None
    quantize(layer, spec, activations="native")
    assert hasattr(layer, "quant_method"), "a plain linear layer must be quantized"

    def run(inputs: np.ndarray, on: Module = layer) -> np.ndarray:
        return np.array(backend.array(on(backend.tensor(inputs, like)).cpu()))

    y = run(x)
    found = _error(y - bias, x @ weight.T)
    assert found < most, f"the error at {shape} is {found:.3f}, above {most}"
    assert np.allclose(y[:, 1], bias[1], atol=1e-6), "a zero row of weights must give zeros"
    assert np.array_equal(run(x), y), "results must repeat"
    assert np.array_equal(run(x, copy.deepcopy(layer)), y), "a deep copy must give the same results"
    for rows in ROWS:
        assert _error(run(x[:rows]), y[:rows]) < 1e-4, "a row must not depend on the batch"
    assert run(x[:6].reshape(2, 3, k)).shape == (2, 3, n), "leading dimensions must be kept"
    assert run(x[:0]).shape == (0, n), "an empty batch must give an empty result"
    assert np.allclose(run(x * 0), bias, atol=1e-6), "zeros in must give the bias out"
    if method := packed_method(layer):
        method.activations = "a16"
        exact = x @ np.array(backend.array(method.dequantize(layer, effective=True).cpu())).T + bias
        assert _error(run(x), exact) < 1e-4, "the kernel must multiply by the dequantized weight"
    return y


def _error(found: np.ndarray, expected: np.ndarray) -> float:
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))
