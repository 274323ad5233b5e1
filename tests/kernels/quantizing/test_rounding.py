"""The compiled plain rounding gives the bits of the array operations."""

import numpy as np
import pytest

import qregistry as qr
from qregistry.base.arrays import FLOATS
from qregistry.numerics.quantizers import quantize_weight
from support import write_checkpoint

rounding = pytest.importorskip("qregistry.kernels.quantizing.rounding")
GRIDS = [
    qr.Grid("int4", (1, 128), "model", zero_point=True),
    qr.Grid("int5", (1, 24), "float16", zero_point=True),
    qr.Grid("int6", (1, 32), "e8m0"),
    qr.Grid("int8", scale="model"),
]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("grid", GRIDS, ids=lambda grid: grid.element)
def test_codes_scales_and_zero_points(grid, dtype, rng, monkeypatch):
    monkeypatch.setattr(rounding, "BAND", 1000)
    weight = rng.standard_t(4, (300, 11)).astype(FLOATS[dtype]).T
    weight[:4] = [0 * weight[0], abs(weight[1]), -abs(weight[2]), weight[3] * 1e-6]
    expected = quantize_weight(weight, qr.Scheme(grid))
    found = quantize_weight(weight, qr.Scheme(grid), loops=rounding.RoundingLoops())
    np.testing.assert_equal(found.arrays(), expected.arrays())


@pytest.mark.parametrize("value", [np.nan, -np.nan, np.inf, -np.inf])
def test_a_value_that_is_not_finite_is_refused(value, rng):
    weight = rng.standard_normal((4, 256)).astype(FLOATS["bfloat16"])
    weight[2, 200] = value
    with pytest.raises(qr.QuantizationError, match="NaN or infinity"):
        quantize_weight(weight, qr.Scheme(GRIDS[0]), loops=rounding.RoundingLoops())


def test_a_weight_large_enough_to_be_mapped_from_its_file(rng, tmp_path):
    weight = rng.standard_normal((1024, 640), np.float32).astype(FLOATS["bfloat16"])
    write_checkpoint(tmp_path, {}, {"fc.bias": weight[:, 0], "fc.weight": weight})
    expected = quantize_weight(weight, qr.Scheme(GRIDS[0])).values()
    np.testing.assert_array_equal(qr.read_weight(tmp_path, "fc", "wint4"), expected)
