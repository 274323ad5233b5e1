"""Each matrix kernel with its host code, against the reference."""

from dataclasses import replace
from itertools import cycle

import ml_dtypes
import numpy as np
import pytest
from cuda.bindings.driver import cuMemAllocAsync

from gpu_fixtures import on
from matmul_cases import EIGHT_BIT, EMULATED, ROUNDING, SCHEMES, case, tolerance
from qregistry.base.arrays import FLOATS
from qregistry.kernels.cuda.driver import checked
from qregistry.kernels.cuda.driver_runtime import DeviceMemory, DriverRuntime
from qregistry.kernels.dispatch import distance
from qregistry.kernels.matmul.cuda.check import reference, run
from qregistry.kernels.matmul.cuda.expansion import Gradient
from qregistry.kernels.matmul.cuda.few_rows import FewRows
from qregistry.kernels.matmul.cuda.inputs import Inputs
from qregistry.kernels.matmul.cuda.many_rows import ManyRows
from qregistry.kernels.matmul.cuda.pipeline import Pipeline
from qregistry.kernels.matmul.cuda.portable import Portable
from qregistry.kernels.matmul.cuda.variant import SizeClass
from qregistry.kernels.matmul.reference import MatmulKernel, MatmulSpec
from qregistry.layout import Layout
from qregistry.numerics.quantizers import quantize_weight
from qregistry.numerics.scheme import NVFP4, Grid, Scheme
from qregistry.numerics.weight import QuantizedWeight

pytestmark = pytest.mark.gpu

ROWS = {FewRows: 5, ManyRows: 20, Portable: 20}
HALVES = ("bfloat16", "float16")


def pipeline(spec, variant, rows, processors=4):
    size = SizeClass.of(spec.layout, 1 << (rows - 1).bit_length(), processors)
    if variant is ManyRows and spec.device.capability != 90:
        pytest.skip("this kernel is for Hopper")
    assert variant.takes(spec, size)
    return Pipeline(spec, variant, size)


def assert_right(variant, spec, x, buffers, bias, owners, processors=4):
    built = pipeline(spec, variant, len(x if owners is None else owners), processors)
    found = run(built, x, buffers, bias, owners)
    assert distance(found, reference(spec, x, buffers, bias, owners)) < tolerance(spec)
    return built.variant


def every_scheme():
    """Each scheme in each variant, with the types taking turns."""
    for turn, variant in enumerate(ROWS):
        types = cycle(FLOATS if variant is Portable else HALVES[:: -1 if turn else 1])
        for name, dtype in zip(SCHEMES, types, strict=False):
            if (variant, name) != (ManyRows, "ccq"):
                yield variant, name, dtype


@pytest.mark.parametrize(("variant", "name", "dtype"), list(every_scheme()))
def test_every_scheme_on_ragged_shapes(gpu, variant, name, dtype):
    assert_right(variant, *case(name, gpu, dtype, ROWS[variant]))


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("variant", [FewRows, ManyRows])
@pytest.mark.parametrize(
    ("element", "kind", "codes"),
    [
        ("int4", np.int8, np.arange(-8, 8)),
        ("int8", np.int8, np.arange(-128, 128)),
        ("e2m1", ml_dtypes.float4_e2m1fn, np.arange(16)),
        ("e4m3", ml_dtypes.float8_e4m3fn, np.r_[:127, 128:255]),
    ],
)
def test_every_code_decodes_exactly_in_every_quarter(gpu, variant, dtype, element, kind, codes):
    table = np.resize(codes, (16, 16)).astype(np.int8 if kind is np.int8 else np.uint8)
    weight = QuantizedWeight(Scheme(Grid(element)), np.tile(table, 8), np.ones((16, 1), np.float32))
    layout, x = Layout.of(weight), np.zeros((4, 16, 128), FLOATS[dtype])
    for quarter in range(4):
        x[quarter, :, 32 * quarter : 32 * quarter + 16] = np.eye(16)
    built = pipeline(
        MatmulSpec(layout, gpu, dtype, False), variant, 16 if variant is FewRows else 32
    )
    for rows in x:
        found = run(built, rows, layout.pack(weight), None, None)
        np.testing.assert_array_equal(found.T, table.view(kind).astype(np.float32))


@pytest.mark.parametrize(
    ("variant", "dtype"), [(FewRows, "float16"), (ManyRows, "bfloat16"), (Portable, "float32")]
)
def test_every_level_of_a_table_decodes_exactly_in_every_quarter(gpu, rng, variant, dtype):
    levels = rng.uniform(-300, 300, 16).astype(FLOATS[dtype]).astype(np.float32)
    codes = rng.permuted(np.tile(np.arange(16, dtype=np.uint8)[:, None], 128), axis=0)
    scheme = Scheme(Grid("mine", table=levels))
    weight = QuantizedWeight(scheme, codes, np.ones((16, 1), np.float32))
    layout = Layout.of(weight)
    built = pipeline(
        MatmulSpec(layout, gpu, dtype, False), variant, 16 if variant is FewRows else 32
    )
    for columns in np.arange(128).reshape(8, 16):
        found = run(
            built, np.eye(128, dtype=FLOATS[dtype])[columns], layout.pack(weight), None, None
        )
        np.testing.assert_array_equal(found.T, levels[codes[:, columns]])


@on(80)
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(
    "name", ["int4 g64", "int8 g32", "fp8 block", "nvfp4", "mxfp4", "ccq", "int3"]
)
def test_sixteen_rows_and_more_steps_than_are_prefetched(gpu, name, dtype):
    assert_right(FewRows, *case(name, gpu, dtype, 16, (20, 17 * 128)))


@pytest.mark.parametrize("variant", ROWS)
@pytest.mark.parametrize("shape", [(1, 1), (130, 131)])
def test_odd_shapes_without_bias(gpu, variant, shape):
    spec, x, buffers, _, _ = case("int4", gpu, "float16", ROWS[variant], shape)
    assert_right(variant, spec, x, buffers, None, None)


@pytest.mark.parametrize("name", ["int4", "fp8 block a8", "w8a8"])
def test_split_k_repeats_and_sets_its_counters_back(gpu, name):
    spec, *arguments = case(name, gpu, "bfloat16", 30, (130, 19 * 128))
    assert assert_right(ManyRows, spec, *arguments).split == 3
    built = pipeline(spec, ManyRows, 30)
    first = run(built, *arguments)
    built.variant = built.variant.crowded()  # another order of arrival
    assert np.array_equal(run(built, *arguments), first)


@pytest.mark.parametrize(("variant", "tile"), [(ManyRows, 256), (Portable, 128)])
def test_more_than_one_band_of_tall_tiles(gpu, variant, tile):
    arguments = case("int4", gpu, "bfloat16", 8 * tile + 3, (136, 128))
    assert assert_right(variant, *arguments).block_rows == tile


@pytest.mark.parametrize(
    "name", ["int4 ordered", "int5", "nvfp4", "fp8 block a8", "w8a8 static", "ccq"]
)
@pytest.mark.parametrize(
    ("variant", "tokens"), [(FewRows, 2), (FewRows, 14), (ManyRows, 40), (Portable, 14)]
)
def test_experts(gpu, variant, tokens, name):
    if (variant, name) != (ManyRows, "ccq"):
        assert_right(variant, *case(name, gpu, "bfloat16", tokens, (72, 136), experts=5))


@pytest.mark.parametrize(("variant", "tokens"), [(FewRows, 15), (ManyRows, 50), (Portable, 300)])
@pytest.mark.parametrize("owner", [3, -1, 2**31 - 1])
def test_all_tokens_on_one_expert_or_on_none(gpu, variant, tokens, owner):
    spec, x, buffers, bias, owners = case("int4", gpu, "float16", tokens, (8, 128), experts=6)
    assert_right(variant, spec, x, buffers, bias, np.full_like(owners, owner))


@pytest.mark.parametrize("name", [*EIGHT_BIT, *EMULATED])
def test_the_input_kernel_rounds_exactly_as_the_oracle(gpu, name):
    spec, x, buffers, _, _ = case(name, gpu, "bfloat16", 3)
    spec, x = replace(spec, dtype="float32"), x.astype(np.float32)
    x[1], x[2, :128] = 0, 0
    with DriverRuntime(gpu) as runtime:
        inputs = Inputs(spec, "float32", spec.layout.width, sort=False, aligned=True)
        found = runtime.array(
            inputs(runtime, 0, runtime.upload(x), runtime.upload_all(buffers), 3)[0]
        )[:3]
        expected = MatmulKernel(spec, runtime).transform(x, buffers, None)
    columns = buffers.get("columns", np.r_[: x.shape[1], [-1] * (found.shape[1] - x.shape[1])])
    np.testing.assert_array_equal(found, np.where(columns < 0, 0, expected[:, columns.astype(int)]))


@pytest.mark.parametrize("block", [2, 128, 2048])
def test_hadamard_blocks(gpu, block):
    spec, *arguments = case("int8", gpu, "float32", 1, (1, 2048))
    layout = replace(spec.layout, scheme=replace(spec.layout.scheme, hadamard=block))
    assert_right(Portable, replace(spec, layout=layout), *arguments)


@pytest.mark.parametrize("variant", ROWS)
@pytest.mark.parametrize("name", ["w8a8 static", "fp8 block a8"])
def test_zeros_stay_exact_and_nan_stays_in_its_row(gpu, variant, name):
    spec, x, _, _, _ = case(name, gpu, "float16", ROWS[variant], (8, 256))
    weight = np.random.default_rng(0).normal(size=(8, 256)).astype(np.float32)
    weight[3], x[0], x[1, :128], x[2, 5] = 0, 0, 0, np.nan
    quantized = replace(quantize_weight(weight, SCHEMES[name].dynamic()), scheme=SCHEMES[name])
    layout = Layout.of(quantized)
    buffers = layout.pack(replace(quantized, input_scale=np.float32([0.05])))
    y = run(pipeline(replace(spec, layout=layout), variant, len(x)), x, buffers, None, None)
    assert np.isnan(y[2]).all()
    y = np.delete(y, 2, axis=0)
    assert np.isfinite(y).all() and not y[0].any() and not y[:, 3].any()


@pytest.mark.parametrize("variant", ROWS)
def test_float16_does_not_overflow_before_the_last_scale(gpu, variant):
    codes, scales = np.full((1, 4096), 7, np.uint8), np.full((1, 256), 448, np.float32)
    weight = QuantizedWeight(Scheme(NVFP4), codes, scales, second_scale=np.float32([1e-4]))
    layout, x = Layout.of(weight), np.full((ROWS[variant], 4096), 8, np.float16)
    built = pipeline(MatmulSpec(layout, gpu, "float16", False), variant, len(x))
    assert (run(built, x, layout.pack(weight), None, None) == 8808).all()


@pytest.mark.parametrize("variant", ROWS)
@pytest.mark.parametrize("name", ["int4", "int8"])
def test_offsets_beyond_32_bits(gpu, variant, name):
    """The last of a stack of over 2^32 codes, in memory that is mostly never touched."""
    spec, x, buffers, bias, owners = case(name, gpu, "float16", 20, (64, 128), 1, fan=1)
    rows, count = ROWS[variant], (1 << 20) + 3
    x, owners = x[:rows], np.zeros(rows, np.int32)
    built, blocks = pipeline(spec, variant, rows), {}
    built.experts = count
    with DriverRuntime(gpu) as runtime:
        for key, array in buffers.items():
            with runtime.gpu.current():
                start = int(checked(cuMemAllocAsync(count * array.nbytes, runtime.gpu.stream)))
            runtime.addresses.append(start)
            runtime.gpu.write(start + (count - 1) * array.nbytes, array)
            blocks[key] = DeviceMemory(start, (count, *array.shape[1:]), str(array.dtype))
        if built.sorter:  # one block; sorting for this many experts would take long
            routes = runtime.upload(np.int32([count - 1, 0, rows, *range(rows)])).address
            built.sorter = lambda *_: (None, routes, routes + 12, 1)
        y = runtime.array(
            built(runtime, runtime.upload(x), blocks, None, runtime.upload(owners + count - 1))
        )
    expected = reference(spec, x, buffers, bias * 0, owners)
    assert distance(y.astype(np.float32), expected) < ROUNDING["float16"]


@pytest.mark.parametrize(
    "name", ["int4 ordered", "int3 g24", "int6", "fp8 block", "nvfp4", "int8", "ccq"]
)
@pytest.mark.parametrize("experts", [0, 3])
def test_the_input_gradient(gpu, name, experts):
    spec, _, buffers, _, owners = case(name, gpu, "bfloat16", 35, (72, 136), experts)
    dy = np.random.default_rng(0).normal(size=(70, 72)).astype(FLOATS["bfloat16"])
    with DriverRuntime(gpu) as runtime:
        oracle, blocks = MatmulKernel(spec, runtime), runtime.upload_all(buffers)
        dx = Gradient(spec, runtime).input_gradient(
            runtime.upload(dy), blocks, runtime.upload(owners)
        )
        expected = oracle.input_gradient(dy, buffers, owners)
        assert distance(runtime.array(dx).astype(np.float32), expected) < ROUNDING["bfloat16"]
