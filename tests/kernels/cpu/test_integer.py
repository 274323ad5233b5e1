"""Integer matmuls on a CPU, against integer arithmetic in numpy."""

from dataclasses import replace

import numpy as np
import pytest

import qregistry as qr
from qregistry.backend import get_backend
from qregistry.kernels import MatmulSpec, problem_for
from qregistry.kernels.cpu import host
from qregistry.kernels.runtime import Device
from qregistry.layout import Layout
from qregistry.numerics.scheme import NVFP4, ROW, TENSOR, Grid, Scheme
from qregistry.numerics.weight import QuantizedWeight
from support import Framework, error, to_numpy

pytest.importorskip("numba")
pytestmark = pytest.mark.skipif("+avx2" not in host.features(), reason="needs an x86 processor")

N, K = 70, 328
TOKENS = Grid("int8", fit="range")
WINT4 = Scheme(Grid("int4", (1, 128), "bfloat16", zero_point=True))
W8A8 = Scheme(Grid("int8", ROW, "bfloat16"), TOKENS)
SCHEMES = {
    "wint4": WINT4,
    "w8a8": W8A8,
    "w4a8": Scheme(Grid("int4", (1, 64), "bfloat16"), TOKENS),
    "int2": Scheme(Grid("int2", (1, 64), "bfloat16", zero_point=True)),
    "int3": Scheme(Grid("int3", (1, 16))),
    "w6a8": Scheme(Grid("int6", ROW, zero_point=True), TOKENS),
    "int5": Scheme(Grid("int5", (1, 32), "float16", zero_point=True), column_scale=True),
    "static": Scheme(Grid("int8", TENSOR), Grid("int8", TENSOR, static=True)),
    "input groups": Scheme(Grid("int4", ROW, zero_point=True), Grid("int8", (1, 64))),
}
PROCESSORS = {"AVX2": ["+avx2"], "AVX-VNNI": ["+avxvnni"], "AVX-512": ["+avx512bw"]}


def random_weight(scheme, rng, shape=(N, K)):
    """Its scales are powers of two, which every scale type holds."""
    grid = scheme.weight
    low, high, groups = int(grid.number.min), int(grid.number.max), grid.scale_shape(shape)
    arrays = {"scales": np.exp2(rng.integers(-9, -5, groups)).astype(np.float32)}
    if grid.zero_point:
        arrays["zeros"] = rng.integers(low, high + 2, groups, np.int8)  # GPTQ can store high + 1
    if scheme.column_scale:
        arrays["column_scale"] = rng.uniform(0.5, 2, shape[1]).astype(np.float32)
    if scheme.input and scheme.input.static:
        arrays["input_scale"] = rng.uniform(0.01, 0.02, 1).astype(np.float32)
    return QuantizedWeight(scheme, rng.integers(low, high + 1, shape, np.int8), **arrays)


def rounded(x, weight):
    """The input's codes, and the scale of each."""
    grid = weight.scheme.input or Grid(
        "int8", (1, 16 if weight.scheme.weight.element == "int5" else 32)
    )
    if weight.column_scale is not None:
        x = x * weight.column_scale
    scales = np.empty_like(x)
    size = x.shape[1] if grid.group[1] == -1 else grid.group[1]
    for start in range(0, x.shape[1], size):
        largest = abs(x[:, start : start + size]).max(axis=1, keepdims=True)
        scales[:, start : start + size] = largest / (127.5 if grid.fit == "range" else 127)
    if grid.static:
        scales[:] = weight.input_scale
    return np.rint(x / scales).clip(-128, 127).astype(np.int64), scales


def emulated(x, weight):
    codes, scales = rounded(x, weight)
    return (codes * scales.astype(np.float64)) @ weight.values().astype(np.float64).T


def matmul_of(weights, framework, dtype="float32", features=None):
    """A function of numpy arrays. Several weights make a stack."""
    from qregistry.kernels.matmul.cpu.integer.kernel import IntegerMatmul

    layout = Layout.of(weights[0]).stacked(len(weights) if len(weights) > 1 else 0)
    spec = problem_for(layout, Device(), dtype, "auto")
    matmul = IntegerMatmul(spec, get_backend(framework.name), features)
    packed = [layout.pack(weight) for weight in weights]
    like = framework.tensor(np.zeros(1))
    buffers = {
        name: matmul.runtime.tensor(np.stack([each[name] for each in packed]).reshape(shape), like)
        for name, (shape, _) in layout.buffers.items()
    }

    def multiply(x, bias=None, experts=None):
        bias = None if bias is None else framework.tensor(bias, dtype)
        experts = None if experts is None else framework.tensor(experts, "int32")
        return to_numpy(matmul(framework.tensor(x, dtype), buffers, bias, experts))

    return multiply


@pytest.fixture
def torch():
    return Framework("torch")


@pytest.mark.parametrize("name", SCHEMES)
def test_rows_match_the_emulation_and_do_not_depend_on_the_batch(name, framework, rng):
    weight = random_weight(SCHEMES[name], rng)
    multiply = matmul_of([weight], framework)
    x, bias = rng.normal(size=(529, K)).astype(np.float32), rng.normal(size=N).astype(np.float32)
    y = multiply(x, bias)
    assert error(y, emulated(x, weight) + bias) < 1e-6
    for rows in (1, 2, 3, 4, 5, 7, 9, 12):
        np.testing.assert_array_equal(multiply(x[-rows:], bias), y[-rows:])


def test_w8a8_sums_are_exact(torch, rng):
    weight = random_weight(W8A8, rng, (N, 4100))
    x = rng.normal(size=(9, 4100)).astype(np.float32)
    codes, scales = rounded(x, weight)
    sums = codes @ weight.codes.astype(np.int64).T
    expected = sums.astype(np.float32) * weight.scales.T * scales[:, :1]
    np.testing.assert_array_equal(matmul_of([weight], torch)(x), expected)


@pytest.mark.parametrize(
    ("processor", "name"),
    [
        ("AVX2", "wint4"),
        ("AVX2", "w4a8"),
        ("AVX2", "w8a8"),
        ("AVX2", "int3"),
        ("AVX2", "w6a8"),
        ("AVX-VNNI", "wint4"),
        ("AVX-VNNI", "w8a8"),
        ("AVX-512", "wint4"),
    ],
)
@pytest.mark.slow
def test_other_instructions_give_the_same_bits_and_never_saturate(processor, name, torch, rng):
    if not set(PROCESSORS[processor]) <= set(host.features()):
        pytest.skip(f"needs {processor}")
    weight = random_weight(SCHEMES[name], rng)
    number = weight.scheme.weight.number
    weight.codes[:2] = [[number.min], [number.max]]
    if weight.zeros is not None:
        weight.zeros[:2] = [[number.max + 1], [number.min]]
    x = rng.normal(size=(11, K)).astype(np.float32)
    x[:2] = [[-1], [1]]
    expected = matmul_of([weight], torch)(x)
    assert error(expected, emulated(x, weight)) < 1e-6
    multiply = matmul_of([weight], torch, features=PROCESSORS[processor])
    for rows in (1, 2, 4, 8, 10, 11):
        np.testing.assert_array_equal(multiply(x[:rows]), expected[:rows])


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_16_bit_results_are_rounded_once(dtype, torch, rng):
    weight = random_weight(WINT4, rng)
    x, bias = (to_numpy(torch.tensor(rng.normal(size=size), dtype)) for size in ((7, K), N))
    expected = torch.tensor(matmul_of([weight], torch)(x, bias), dtype)
    np.testing.assert_array_equal(matmul_of([weight], torch, dtype)(x, bias), to_numpy(expected))


@pytest.mark.parametrize("name", ["wint4", "int5", "static"])
def test_each_row_meets_its_own_expert(name, framework, rng):
    weights = [random_weight(SCHEMES[name], rng) for _ in range(3)]
    x, bias = rng.normal(size=(10, K)).astype(np.float32), rng.normal(size=(3, N))
    experts = rng.permutation([-1, 3, 0, 0, *[2] * 16])
    multiply = matmul_of(weights, framework)
    for row, (expert, y) in enumerate(zip(experts, multiply(x, bias, experts), strict=True)):
        if 0 <= expert < 3:
            assert error(y, emulated(x[[row // 2]], weights[expert])[0] + bias[expert]) < 1e-6
        else:
            assert not y.any()
    assert not multiply(x, bias, np.full(10, -1)).any()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("name", ["wint4", "w8a8", "static"])
def test_nan_and_infinity_reach_their_own_rows_alone(name, dtype, torch, rng):
    multiply = matmul_of([random_weight(SCHEMES[name], rng)], torch, dtype)
    x = rng.normal(size=(6, K)).astype(np.float32)
    x[0, 5], x[1, -1], x[2, 130], x[3] = np.nan, np.inf, -np.inf, 0
    for y in (multiply(x), multiply(x[:4])):
        assert not np.isfinite(y[:3]).any()
        assert np.isfinite(y[3:]).all() and not y[3].any()


@pytest.mark.parametrize("permuted", [False, True])
def test_rotated_and_reordered_inputs_are_rounded_as_they_are_stored(permuted, torch, rng):
    scheme = replace(WINT4, permuted=permuted, hadamard=0 if permuted else 8)
    weight = random_weight(scheme, rng, (N, 256))
    x = rng.normal(size=(5, 256)).astype(np.float32)
    if permuted:
        weight = replace(weight, group_index=rng.permutation(256).astype(np.int32) // 128)
        order = np.argsort(weight.group_index, kind="stable")
        codes, scales = rounded(x[:, order], weight)
        expected = (codes * scales) @ weight.values()[:, order].T
    else:
        hadamard = pytest.importorskip("scipy.linalg").hadamard(8) / 8**0.5
        expected = emulated((x.reshape(-1, 8) @ hadamard).reshape(x.shape).astype("f"), weight)
    assert error(matmul_of([weight], torch)(x), expected) < 1e-6


def test_auto_rounds_the_inputs_of_narrow_integer_weights_and_of_int8_schemes():
    schemes = SCHEMES | {
        "wint8": Scheme(W8A8.weight),
        "int6": Scheme(Grid("int6", (1, 32))),
        "nvfp4": Scheme(NVFP4),
        "fp8": Scheme(Grid("e4m3"), Grid("e4m3")),
        "input zero points": Scheme(W8A8.weight, replace(TOKENS, zero_point=True)),
    }

    def rounding(activations):
        layouts = {name: Layout.plan(scheme, (N, K)) for name, scheme in schemes.items()}
        specs = {
            n: problem_for(each, Device(), "float32", activations) for n, each in layouts.items()
        }
        return {name for name, spec in specs.items() if spec.quantize_inputs}

    assert rounding("auto") == SCHEMES.keys()
    assert rounding("native") == {name for name, scheme in schemes.items() if scheme.input}
    assert not rounding("a16")


def test_other_processors_keep_float_inputs(monkeypatch):
    monkeypatch.setattr(host, "features", lambda: ["+neon"])
    layout = Layout.plan(WINT4, (3, 5))  # a shape of its own, as choices are remembered
    assert problem_for(layout, Device(), "float32", "auto") == MatmulSpec(
        layout, Device(), "float32", quantize_inputs=False
    )


def test_a_layer_rounds_its_inputs_unless_told_not_to(framework, rng):
    weight, x = rng.normal(size=(N, 256)).astype("f"), rng.normal(size=(3, 256)).astype("f")
    errors = {}
    for mode in ("auto", "a16"):
        model = framework.tree({"proj": framework.linear(weight)})
        qr.quantize(model, "wint4", activations=mode)
        errors[mode] = error(
            model.proj(framework.tensor(x)), x @ to_numpy(model.proj.dequantize()).T
        )
    assert errors["a16"] < 1e-6 and 3e-3 < errors["auto"] < 7e-3
