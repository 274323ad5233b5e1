"""The CPU kernel with float inputs, where its work is cut into panels and bands."""

import numpy as np
import pytest

import qregistry as qr
from support import error, to_numpy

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


def test_parts_get_equal_work_from_unequal_bands_and_from_few_tiles():
    from qregistry.kernels.matmul.cpu.bands import boundary

    bands = np.array([[0, 0, 294], [0, 294, 388]])  # with a tile's own cost, as 3 to 1
    assert [boundary(bands, 12, part, 2) for part in range(3)] == [(0, 0), (8, 0), (24, 0)]
    assert boundary(np.array([[0, 0, 120]]), 9, 1, 2) == (4, 60)
