"""The backend contract is enough for a third party, and our cores keep to themselves."""

import os

import numpy as np
import pytest

import qregistry as qr
import tinyflow
from qregistry.backend import BACKENDS
from support import ROOT, error, run_python
from tinyflow import BACKEND, tensor


@pytest.fixture
def weights(rng):
    BACKENDS.register("tinyflow")(BACKEND)
    yield rng.standard_normal((2, 128, 128), np.float32) / 128**0.5
    BACKENDS.remove("tinyflow")


def mlp(weights):
    up, down = weights
    return tinyflow.Mlp(up_proj=BACKEND.linear(up, np.ones(128)), down_proj=BACKEND.linear(down))


def float_output(weights, x):
    return np.maximum(x @ weights[0].T + 1, 0) @ weights[1].T


def output(model, x):
    return np.asarray(model(tensor(x)))


def test_an_installed_backend_conforms_with_no_other_framework_imported(tmp_path):
    info = tmp_path / "tinyflow-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: tinyflow\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[qregistry.backends]\ntinyflow = tinyflow:BACKEND\n")
    path = [str(tmp_path), str(ROOT / "tests"), os.environ.get("PYTHONPATH", "")]
    program = """
import sys, qregistry as qr
for method in ("wint4", "block_wise_fp8"):
    qr.testing.check_method(method, "tinyflow")
assert not {"torch", "paddle"} & sys.modules.keys()
"""
    run_python("-c", program, env={"PYTHONPATH": os.pathsep.join(path)})


def test_a_third_backend_quantizes_saves_loads_and_updates(weights, rng, tmp_path):
    x = rng.standard_normal((5, 128), np.float32)
    model = qr.quantize(mlp(weights), "wint8")
    assert 0 < error(output(model, x), float_output(weights, x)) < 0.02
    qr.save(model, tmp_path / "saved")
    loaded = qr.load_weights(mlp(weights * 0), tmp_path / "saved")
    assert np.array_equal(output(loaded, x), output(model, x))
    qr.update_weights(loaded, {"up_proj.weight": weights[1], "down_proj.weight": weights[0]})
    assert error(output(loaded, x), float_output(weights[::-1], x)) < 0.02


def test_a_third_backend_calibrates(weights, rng):
    x = rng.standard_normal((1024, 128), np.float32).cumsum(axis=1)  # GPTQ gains on such inputs
    plain, calibrated = (
        output(qr.quantize(mlp(weights), "wint4", data, "a16"), x) for data in (None, [x])
    )
    expected = float_output(weights, x)
    assert error(calibrated, expected) < 0.7 * error(plain, expected)


def test_what_a_backend_leaves_out_is_refused_by_name(weights):
    layer = qr.quantize(BACKEND.linear(weights[0]), "wint8")
    with pytest.raises(qr.QuantizationError, match="tinyflow backend has no tensor parallelism"):
        qr.parallel.shard_layer(layer, "colwise", 2)
    with pytest.raises(qr.QuantizationError, match="tinyflow backend has no quantized training"):
        BACKEND.trainable_linear()


def test_a_core_patches_nothing_and_imports_no_model_library_until_a_layer_is_quantized(framework):
    program = f"""
import sys, numpy as np, {framework.name} as lib

def snapshot():
    classes = lib.nn.Linear.__mro__ + lib.nn.Embedding.__mro__ + (lib.Tensor,)
    found = [dict(vars(each)) for each in (*classes, lib.nn.functional)]
    if lib.__name__ == "torch":
        found += [dict(v) for k, v in vars(lib.nn.modules.module).items() if k.endswith("_hooks")]
    return found

before = snapshot()
import qregistry as qr
from qregistry.backend import get_backend
backend = get_backend(lib.__name__)
weight = qr.pack_weight(lib.ones([64, 64]), "wint8")
qr.multiply(lib.ones([1, 64]), weight)
assert snapshot() == before
libraries = "transformers", "diffusers", "peft", "accelerate", "paddleformers", "qregistry_torch"
assert not sys.modules.keys() & set(libraries)
qr.quantize(backend.linear(np.ones((64, 64))), "wint8")
assert snapshot() != before
"""
    run_python("-c", program)
