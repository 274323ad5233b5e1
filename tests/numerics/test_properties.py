"""Seeded random schemes, shapes and values."""

import contextlib
import json
import warnings
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import qregistry as qr
from qregistry.config.base import METHODS
from qregistry.config.blocks import EXTRA_KEYS
from qregistry.config.methods.mixed import CCQ
from qregistry.layout import Layout
from qregistry.numerics import elements
from qregistry.numerics.quantizers import fake_quantize, quantize_weight
from qregistry.numerics.scheme import MXFP4, NVFP4, Grid, Scheme
from qregistry.numerics.weight import concatenate
from support import DATA, ROOT, run_python, to_numpy


def seeded(count):
    checks = list(HealthCheck)
    return settings(
        max_examples=count,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=checks,
    )


groups = st.tuples(
    st.sampled_from([1, 1, 3, 64, 128, -1]), st.sampled_from([16, 24, 32, 64, 128, 256, -1])
)
scale_types = st.sampled_from(["float32", "bfloat16", "float16"])
grids = st.one_of(
    st.builds(
        Grid,
        st.sampled_from(["int2", "int3", "int4", "int5", "int6", "int8"]),
        groups,
        scale_types,
        zero_point=st.booleans(),
    ),
    st.builds(Grid, st.just("e4m3"), groups, st.sampled_from(["float32", "e8m0"])),
    st.builds(Grid, st.just("nf4"), groups),
    st.sampled_from([NVFP4, MXFP4, CCQ.weight]),
)
inputs = st.sampled_from([None, Grid("int8"), Grid("e4m3", (1, 128)), NVFP4, MXFP4])


@st.composite
def weights(draw, input_grids=st.none()):  # noqa: B008
    rng = np.random.default_rng(draw(st.integers(0, 99)))
    scheme = Scheme(
        draw(grids), draw(input_grids), algorithm=draw(st.sampled_from(["rtn", "search"]))
    )
    n, k, ccq = draw(st.integers(1, 200)), draw(st.integers(1, 300)), scheme.weight.element == "ccq"
    floats = rng.standard_normal((n, k + -k % 4 * ccq), np.float32) * draw(
        st.sampled_from([1, 1e-7, 1e-30])
    )
    floats[rng.random(n) < 0.1] = 0
    floats[0, 0] *= draw(st.sampled_from([1, 3000]))
    weight = quantize_weight(floats, scheme).validate()
    assert not weight.dequantize()[~floats.any(1)].any()  # P22
    if not ccq and draw(st.booleans()):
        order = rng.permutation(weight.column_groups()).astype(np.int32)
        scheme = replace(weight.scheme, permuted=True, column_scale=True)
        weight = replace(
            weight, scheme=scheme, group_index=order, column_scale=rng.random(k, np.float32) + 0.5
        )
    return weight


@seeded(200)
@given(weights(), st.data())
def test_packing_slicing_and_fusing_lose_nothing(weight, data):
    (n, k), dense = weight.shape, weight.effective()

    def repacked(each):
        layout = Layout.of(each)
        buffers = layout.pack(each)
        assert {name: (a.shape, str(a.dtype)) for name, a in buffers.items()} == layout.buffers
        return layout.unpack(buffers).effective()

    np.testing.assert_array_equal(repacked(weight), dense)
    cut = data.draw(st.integers(1, n))
    parts = [weight.rows(rows) for rows in (slice(cut), slice(cut, n)) if rows.start != n]
    np.testing.assert_array_equal(repacked(parts[-1]), dense[-parts[-1].shape[0] :])
    np.testing.assert_array_equal(repacked(concatenate(parts)), dense)
    unit = 64 if weight.code_map is not None else data.draw(st.sampled_from([1, 16]))
    start = data.draw(st.integers(0, k - 1)) // unit * unit
    stop = min(k, start + unit * data.draw(st.integers(1, k)))
    np.testing.assert_array_equal(repacked(weight.columns(start, stop)), dense[:, start:stop])


@seeded(120)
@given(
    weights(inputs),
    st.sampled_from(["float32", "bfloat16", "float16"]),
    st.sampled_from([1, 2, 3, 9, 70, 130]),
)
def test_kernels_agree_with_a_float64_product(framework, weight, dtype, rows):
    (n, k), rng = weight.shape, np.random.default_rng(rows)
    layer = qr.quantize(framework.linear(np.ones((n, k))), "wint8", activations="native")
    layer.quant_method.store(layer, weight)
    values = rng.standard_normal((rows + 1, k, 2))
    values[0], values[1, : k // 2] = np.nan, 0
    x = framework.tensor(values, dtype)[..., 0]
    y, seen = to_numpy(layer(x))[1:], to_numpy(x)[1:]
    if weight.column_scale is not None:
        seen = seen * weight.column_scale
    if weight.scheme.input:
        seen = fake_quantize(seen, weight.scheme.input)
    seen, dense = seen.astype(float), weight.dequantize().astype(float)
    rounding, floor = {
        "float32": (2e-6, 1e-36),
        "bfloat16": (2**-6.5, 1e-36),
        "float16": (2**-10, 2**-24),
    }[dtype]
    assert (abs(y - seen @ dense.T) <= rounding * (abs(seen) @ abs(dense.T)) + floor).all()
    assert np.isnan(to_numpy(layer(x))[0][dense.any(1)]).all()


@pytest.mark.slow
def test_the_avx2_code_and_a_cold_cache_shared_by_processes(tmp_path):
    """Several processes compile at once for a processor without AVX-512."""
    from concurrent.futures import ThreadPoolExecutor

    from qregistry.kernels.cpu.host import features

    if "+avx2" not in features():
        pytest.skip("needs an x86 processor")
    env = {"NUMBA_CACHE_DIR": str(tmp_path), "NUMBA_CPU_NAME": "haswell", "OMP_NUM_THREADS": "1"}
    env["NUMBA_CPU_FEATURES"] = "+avx,+avx2,+fma,+f16c"

    def check(backend):
        test = f"{__file__}::test_kernels_agree_with_a_float64_product[{backend}]"
        return run_python("-m", "pytest", "-q", "-p", "no:cacheprovider", test, env=env, cwd=ROOT)

    with ThreadPoolExecutor(2) as pool:
        assert any("1 passed" in out for out in list(pool.map(check, ["torch", "paddle"])))
    assert list(tmp_path.rglob("*multiply_or_expand*.nbc"))


@pytest.mark.parametrize(
    ("element", "dtype"), [(elements.E4M3, "float8_e4m3fn"), (elements.E2M1, "float4_e2m1fn")]
)
def test_small_floats_round_as_ml_dtypes_does(element, dtype):
    values = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)
    values = values[np.isfinite(values)]
    expected = values.clip(-element.max, element.max).astype(getattr(ml_dtypes, dtype))
    codes = element.encode(element.round(values))
    np.testing.assert_array_equal(codes, expected.view(np.uint8))
    np.testing.assert_array_equal(element.decode(codes), expected.astype(np.float32))


@pytest.mark.parametrize("name", ["wint4", "wint4_per_channel", "nvfp4", "mxfp4", "block_wise_fp8"])
def test_quantizers_run_on_torch_arrays_too(name, rng):
    """This is the code that runs on a GPU."""
    torch = pytest.importorskip("torch")
    floats, scheme = rng.standard_normal((70, 200), np.float32), qr.resolve(name).scheme_for("fc")
    ours, theirs = (
        quantize_weight(floats, scheme),
        quantize_weight(torch.from_numpy(floats), scheme),
    )
    assert (theirs.codes.numpy() != ours.codes).mean() < 0.002  # sums may break a tie differently
    layout = Layout.of(theirs)
    assert torch.equal(layout.unpack(layout.pack(theirs)).dequantize(), theirs.dequantize())


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_rounding_to_nearest_equals_modelopt(dtype, rng):
    torch = pytest.importorskip("torch")
    qtensor = pytest.importorskip("modelopt.torch.quantization.qtensor")
    floats = torch.tensor(rng.standard_t(4, (128, 256))).to(getattr(torch, dtype)).float()

    def ours(name):
        spec = {"quantization": name, "algorithm": "rtn"}
        return quantize_weight(floats.numpy(), qr.resolve(spec).scheme_for("fc"))

    packed, scales, second = qtensor.NVFP4QTensor.quantize(floats, 16)
    nvfp4 = ours("nvfp4")
    np.testing.assert_array_equal(
        nvfp4.codes[:, ::2] | nvfp4.codes[:, 1::2] << 4, packed._quantized_data
    )
    np.testing.assert_array_equal(nvfp4.scales, scales.float())
    assert nvfp4.second_scale[0] == second
    for name, how in (
        ("tensor_wise_fp8", {}),
        ("fp8", {"axis": 0}),
        ("block_wise_fp8", {"block_sizes": {-1: 128, -2: 128}}),
    ):
        packed, _ = qtensor.FP8QTensor.quantize(floats, **how)
        np.testing.assert_array_equal(ours(name).codes, packed._quantized_data.view(torch.uint8))


KEYS = sorted({key for name in METHODS.names() for key in METHODS.get(name).keys()} | EXTRA_KEYS)  # noqa: SIM118
WORDS = [
    *METHODS.names(),
    "fp8",
    "NVFP4",
    "int8",
    "skip",
    "re:(",
    "*",
    "group",
    "float",
    "auto-round",
    "",
]
scalars = (
    st.none()
    | st.booleans()
    | st.sampled_from([-1, 0, 4, 8, 128, 2**70, 0.5])
    | st.sampled_from(WORDS)
)
values = st.recursive(
    scalars,
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(KEYS + WORDS), inner, max_size=2)
    ),
    max_leaves=4,
)
BLOCKS = [
    json.loads(path.read_text()).get("quantization_config", {})
    for path in sorted(DATA.glob("checkpoints/*/config.json"))
]
BLOCKS += [{"quantization": name} for name in METHODS.names()]


@st.composite
def blocks(draw):
    block = json.loads(json.dumps(draw(st.sampled_from(BLOCKS))))
    holder = block
    while (inner := [v for v in holder.values() if isinstance(v, dict)]) and draw(st.booleans()):
        holder = draw(st.sampled_from(inner))
    holder[draw(st.sampled_from(sorted(holder) or KEYS) | st.sampled_from(KEYS))] = draw(values)
    return block


@seeded(1500)
@given(blocks() | st.text(max_size=12) | values, blocks() | values)
def test_parsers_raise_only_our_errors(flag, stored):
    for arguments in (
        (flag, None),
        (None, {"quantization_config": stored}),
        (flag, {"quantization_config": stored}),
    ):
        with contextlib.suppress(qr.QuantizationError), warnings.catch_warnings(action="ignore"):
            if config := qr.resolve(*arguments):
                assert isinstance(
                    config.scheme_for("layers.0.mlp.up_proj", (64, 64)), Scheme | None
                )
                json.dumps(config.to_dict())
