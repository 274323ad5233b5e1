"""Quantized layers as users hold them, on both backends."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import qregistry as qr
from qregistry.testing.methods import check_method
from support import Framework, error, run_python, to_numpy

METHODS = [
    *("wint4", "wint8", "block_wise_fp8", "wfp8afp8", "tensor_wise_fp8", "w8a8", "w4a8"),
    *("modelopt_fp4", "mxfp4", "wint4_per_channel"),
    {"quantization": "weight_only", "algo": "weight_only_int8", "group_size": 32},
    {"quantization": "block_wise_fp8", "weight_block_size": [24, 40], "scale_fmt": "ue8m0"},
    {"quantization": "mix_quant", "dense_quant_type": "w4afp8"},
    {"quant_method": "gptq", "bits": 4, "group_size": 64},
]


def gaussian(rng, *shape):
    return rng.standard_normal(shape, np.float32)


@pytest.mark.parametrize("spec", METHODS, ids=str)
def test_our_methods_conform(spec):
    check_method(spec)


def test_the_conformance_check_finds_a_lossy_method():
    with pytest.raises(AssertionError, match="the error at"):
        check_method("wint4", max_error=0.01)


@pytest.mark.parametrize("spec", METHODS, ids=str)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_backends_give_identical_codes(spec, dtype, rng):
    weight = gaussian(rng, 70, 200)
    layers = [
        qr.quantize(Framework(n).linear(weight, dtype=dtype), spec) for n in ("torch", "paddle")
    ]
    first, second = (layer.quant_method.weight(layer).arrays() for layer in layers)
    assert first.keys() == second.keys()
    for name in first:
        np.testing.assert_array_equal(first[name], second[name])


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [("float32", 1e-6), ("float16", 4e-4), ("bfloat16", 4e-3)]
)
@pytest.mark.parametrize("rows", [1, 5, 150])
def test_dtypes_bias_strides_and_leading_dimensions(framework, dtype, tolerance, rows, rng):
    layer = qr.quantize(
        framework.linear(gaussian(rng, 33, 130), gaussian(rng, 33), dtype),
        "wint4",
        activations="a16",
    )
    x = framework.tensor(gaussian(rng, 2, rows, 260), dtype)[..., ::2]
    y = layer(x)
    assert y.dtype == x.dtype
    assert error(y, to_numpy(x) @ to_numpy(layer.dequantize()).T + to_numpy(layer.bias)) < tolerance


@pytest.mark.parametrize(("k", "group"), [(4096, 128), (576, 64), (96, 32), (200, 128)])
def test_default_wint4_groups(k, group):
    grid = qr.resolve("wint4").scheme_for("layers.0.mlp.up_proj", (64, k)).weight
    assert (grid.group, grid.zero_point) == ((1, group), True)


@pytest.mark.parametrize("spec", ["wint4", "nvfp4", "block_wise_fp8"])
def test_copies_casts_and_state_dicts_keep_packed_weights(framework, spec, rng):
    def model():
        return qr.quantize(framework.tree({"fc": framework.linear(gaussian(rng, 70, 200))}), spec)

    original, other = model(), model()
    weight, x = to_numpy(original.fc.dequantize()), framework.tensor(gaussian(rng, 2, 200))
    y = to_numpy(original.fc(x))
    load = getattr(other, "set_state_dict", None) or other.load_state_dict
    load(original.state_dict())
    cast = copy.deepcopy(original).to(dtype=framework.lib.bfloat16).to("cpu")
    for each in (other, cast, copy.deepcopy(original)):
        np.testing.assert_array_equal(to_numpy(each.fc.dequantize()), weight)
        np.testing.assert_array_equal(to_numpy(each.fc(x)), y)
    assert not any("weight" in name for name in original.state_dict())


def test_torch_pickling_memory_formats_and_foreign_state_dicts(rng):
    framework = Framework("torch")
    torch, weight = framework.lib, gaussian(rng, 128, 256)
    layer, x = qr.quantize(framework.linear(weight), "wint4"), torch.randn(2, 256)
    y = layer(x)
    assert torch.equal(pickle.loads(pickle.dumps(layer))(x), y)
    assert torch.equal(layer.to(memory_format=torch.channels_last).type(torch.float16)(x), y)
    half = qr.quantize(framework.linear(weight, dtype="float16"), "wint4")
    with pytest.raises(RuntimeError, match="holds_int4_bfloat16"):
        half.load_state_dict(layer.state_dict())


def test_fastdeploys_three_steps_on_a_plain_layer(framework, rng):
    weight, x = gaussian(rng, 64, 128), gaussian(rng, 3, 128)
    layer, config = framework.linear(weight), qr.resolve("wint8")
    assert config.get_quant_method(layer, "lm_head") is None
    assert config.get_quant_method(framework.nn.ReLU(), "act") is None
    method = config.get_quant_method(layer, "layers.0.mlp.up_proj")
    method.create_weights(layer)
    method.process_weights_after_loading(layer)
    assert error(method.apply(layer, framework.tensor(x)), x @ weight.T) < 0.01


def test_bad_inputs(framework, rng):
    layer = qr.quantize(framework.linear(gaussian(rng, 8, 32)), "wint4")
    with pytest.raises(qr.QuantizationError, match=r"width 32, but got the shape \[2, 31\]"):
        layer(framework.tensor(gaussian(rng, 2, 31)))
    with pytest.raises(qr.QuantizationError, match="not float64"):
        layer(framework.tensor(gaussian(rng, 2, 32), "float64"))
    with pytest.raises(qr.QuantizationError, match="torch Module or a Paddle Layer"):
        qr.quantize("model", "wint4")
    with pytest.raises(qr.QuantizationError, match="activations mode 'a8'"):
        qr.quantize(layer, "wint4", activations="a8")


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_damaged_weight_is_named_and_changes_nothing(framework, bad, rng):
    weights = gaussian(rng, 2, 8, 32)
    weights[1, 3, 4] = bad
    model = framework.tree(
        {"fc1": framework.linear(weights[0]), "fc2": framework.linear(weights[1])}
    )
    with pytest.raises(qr.QuantizationError, match="fc2: .*NaN or infinity"):
        qr.quantize(model, "wint4")
    assert type(model.fc1) is framework.nn.Linear


def test_nothing_is_quantized_twice(framework, rng):
    layer = qr.quantize(framework.linear(gaussian(rng, 8, 32)), "wint8")
    with pytest.warns(qr.QuantizationWarning, match="already quantized"):
        qr.quantize(layer, "wint4")
    assert layer.quant_method.scheme.weight.element == "int8"


def test_float16_does_not_overflow_before_the_last_scale(framework):
    layer = qr.quantize(framework.linear(np.ones((16, 4096)), dtype="float16"), "nvfp4")
    codes, scales = np.full((16, 4096), 7, np.uint8), np.full((16, 256), 448, np.float32)
    second = np.full(16, 1e-4, np.float32)
    weight = qr.QuantizedWeight(layer.quant_method.scheme, codes, scales, second_scale=second)
    layer.quant_method.store(layer, weight)
    for rows in (1, 200):
        y = layer(framework.tensor(np.full((rows, 4096), 8), "float16"))
        np.testing.assert_allclose(to_numpy(y), 8 * 6 * 448e-4 * 4096, rtol=1e-3)


@pytest.mark.slow
def test_outputs_past_two_billion_values(rng):
    torch = pytest.importorskip("torch")
    layer = qr.quantize(torch.nn.Linear(16, 65536, bias=False, dtype=torch.float16), "wint8")
    x = torch.randn(32769, 16).half()
    with torch.no_grad():
        last = layer(x)[-2:].clone()
    assert error(last, x[-2:].float() @ layer.dequantize().T) < 1e-3


REPEAT = """
import torch, qregistry as qr
torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
layer = qr.quantize(torch.nn.Linear(4096, 200).to(device, torch.bfloat16), "wint4")
x = torch.randn(20, 4096).to(device, torch.bfloat16)
for _ in range(2):
    print(hash(tuple(layer(x).flatten().tolist())))
"""


@pytest.mark.slow
def test_the_first_call_the_second_and_a_new_process_agree():
    pytest.importorskip("torch")
    results = (run_python("-c", REPEAT) + run_python("-c", REPEAT)).split()
    assert len(results) == 4 and len(set(results)) == 1


def test_one_compiled_graph_serves_every_batch_size():
    torch = pytest.importorskip("torch")
    from torch._dynamo.testing import CompileCounterWithBackend

    model = torch.nn.Sequential(torch.nn.Linear(64, 96), torch.nn.ReLU(), torch.nn.Linear(96, 8))
    qr.quantize(model, "wint4")
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=counter)
    for rows in (2, 7, 65):
        x = torch.randn(rows, 64)
        assert torch.equal(compiled(x), model(x))
    assert counter.frame_count == 1


def test_torch_code_that_reads_a_weight_directly():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    block = torch.nn.TransformerEncoderLayer(64, 4, 128, batch_first=True).eval()
    x = torch.randn(2, 5, 64)
    with torch.no_grad():
        expected = block(x)
        assert 0 < error(qr.quantize(block, "wint8")(x), expected) < 0.01
    with torch.autocast("cpu", torch.bfloat16):
        assert block.linear1(x).dtype == torch.bfloat16


def test_eight_threads_share_one_layer(framework, rng):
    layer = qr.quantize(framework.linear(gaussian(rng, 256, 256)), "wint4")
    inputs = [framework.tensor(gaussian(rng, rows, 256)) for rows in (1, 2, 3, 5, 8, 40, 100, 200)]
    expected = [to_numpy(layer(x)) for x in inputs]
    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(lambda x: to_numpy(layer(x)), inputs * 10))
    for y, wanted in zip(found, expected * 10, strict=True):
        np.testing.assert_array_equal(y, wanted)
