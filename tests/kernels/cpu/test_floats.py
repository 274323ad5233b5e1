"""The CPU kernel with float inputs, where its work is cut into panels and bands."""

import ml_dtypes
import numpy as np
import pytest

import qregistry as qr
from qregistry.backend import get_backend
from qregistry.kernels import MatmulSpec
from qregistry.kernels.cpu import host
from qregistry.kernels.runtime import Device
from qregistry.layout import Layout
from qregistry.numerics.scheme import ROW, Grid, Scheme
from qregistry.numerics.weight import QuantizedWeight
from support import Framework, error, to_numpy

pytest.importorskip("numba")


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-6), ("bfloat16", 4e-3)])
@pytest.mark.parametrize("method", ["wint4", "wint8", "nvfp4"])
def test_wide_layers_and_uneven_experts(method, dtype, tolerance, framework, rng):
    """The inputs span two panels. The experts get two bands, an odd panel, and few rows."""
    packed = qr.pack_weight(framework.tensor(rng.normal(size=(3, 70, 1104)), dtype), method)
    experts = rng.permutation(np.repeat([0, 1, 2], [199, 23, 5]))
    x, bias = (framework.tensor(rng.normal(size=size), dtype) for size in ((227, 1104), (3, 70)))
    y = qr.multiply(x, packed, bias, framework.tensor(experts, "int32"), activations="a16")
    weights = to_numpy(packed.dequantize()).astype(np.float64)
    for expert, (weight, offsets) in enumerate(zip(weights, to_numpy(bias), strict=True)):
        own = experts == expert
        assert error(to_numpy(y)[own], to_numpy(x)[own] @ weight.T + offsets) < tolerance


@pytest.mark.parametrize(
    ("grid", "dtype", "without"),
    [
        (Grid("int2", (1, 32), zero_point=True), "bfloat16", None),
        (Grid("int3", (1, 16)), "float32", None),
        (Grid("int3", (1, 64), zero_point=True), "float32", "+avx512"),
        (Grid("int5", (1, 16), zero_point=True), "float32", None),
        (Grid("int6", (1, 64), zero_point=True), "bfloat16", None),
        (Grid("int5", (1, 32)), "bfloat16", None),
        (Grid("int6", ROW), "float32", "+avx512"),
        (Grid("e2m1", (1, 16)), "float32", None),
        (Grid("e2m1", (1, 16)), "float32", "+avx512"),
        (Grid("e2m1", (1, 32)), "float32", "+avx"),
        (Grid("nf4", (1, 16)), "float32", "+avx512"),
        (Grid("nf4", (1, 64)), "float32", "+avx"),
    ],
    ids=str,
)
def test_every_code_decodes_exactly_in_every_column(grid, dtype, without, monkeypatch, rng):
    """`without` hides the instructions that start so, as another processor would lack them."""
    from qregistry.kernels.matmul.cpu.kernel import CpuMatmul

    kept = [flag for flag in host.features() if not (without and flag.startswith(without))]
    monkeypatch.setattr(host, "features", lambda: kept)
    shape, number = (70, 256), grid.number
    if number.is_integer:
        levels = codes = np.arange(number.min, number.max + 1).astype(np.int8)
    else:
        codes = np.arange(16, dtype=np.uint8)
        levels = np.array(number.levels) if number.levels else codes.view(ml_dtypes.float4_e2m1fn)
    picks = rng.permuted((np.arange(70)[:, None] + np.zeros(256, int)) % len(codes), axis=0)
    scales = np.exp2(rng.integers(-9, 5, grid.scale_shape(shape))).astype(np.float32)
    zeros = rng.choice(codes, scales.shape) if grid.zero_point else None
    expected = levels[picks].astype(np.float32).reshape(*scales.shape, -1)
    expected = (
        (expected - (0 if zeros is None else zeros[..., None])) * scales[..., None]
    ).reshape(shape)

    weight, torch = QuantizedWeight(Scheme(grid), codes[picks], scales, zeros), Framework("torch")
    layout, x = Layout.of(weight), torch.tensor(np.eye(256), dtype)
    kernel = CpuMatmul(MatmulSpec(layout, Device(), dtype, False), get_backend("torch"))
    buffers = {name: kernel.runtime.tensor(each, x) for name, each in layout.pack(weight).items()}
    np.testing.assert_array_equal(kernel.expand(buffers, 0, 70), expected)
    for rows in (1, 2, 4, 64):
        found = np.vstack([to_numpy(kernel(each, buffers, None)) for each in x.split(rows)])
        np.testing.assert_array_equal(found.T, expected)


def test_parts_get_equal_work_from_unequal_bands_and_from_few_tiles():
    from qregistry.kernels.matmul.cpu.bands import boundary

    bands = np.array([[0, 0, 294], [0, 294, 388]])  # with a tile's own cost, as 3 to 1
    assert [boundary(bands, 12, part, 2) for part in range(3)] == [(0, 0), (8, 0), (24, 0)]
    assert boundary(np.array([[0, 0, 120]]), 9, 1, 2) == (4, 60)
