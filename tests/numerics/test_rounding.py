"""The scale search, GPTQ and the choice of channel factors, on single weights."""

from dataclasses import replace

import numpy as np
import pytest

import qregistry as qr
from qregistry.base.arrays import to_numpy
from qregistry.numerics.quantizers import fake_quantize, quantize_weight
from qregistry.numerics.quantizers.channels import Channels, choose_factors
from qregistry.numerics.quantizers.gptq import Compensator, inverse_diagonal
from qregistry.numerics.scheme import MXFP4, NVFP4, ROW, TENSOR, Grid, Scheme
from support import error

NARROW = {
    "int4 groups": Grid("int4", (1, 64), "bfloat16", zero_point=True),
    "int4 ragged": Grid("int4", (1, 128), "float16"),
    "int4 rows": Grid("int4", ROW, zero_point=True),
    "int4 blocks": Grid("int4", (16, 32), zero_point=True),
    "int3": Grid("int3", (1, 32), zero_point=True),
    "nvfp4": NVFP4,
    "mxfp4": MXFP4,
}
GRIDS = NARROW | {
    "int8": Grid("int8"),
    "fp8 tensor": Grid("e4m3", TENSOR),
    "fp8 blocks": Grid("e4m3", (32, 128), "e8m0"),
}


@pytest.fixture
def weight(rng):
    return rng.standard_t(6, (72, 320)).astype(np.float32) / 50


def moments(x):
    found = x.T @ x / len(x)
    return found + 0.05 * np.eye(len(found), dtype=np.float32)


@pytest.mark.parametrize(
    "grid", [NARROW["int4 groups"], NARROW["int4 blocks"], Grid("int5", (1, 64), zero_point=True)]
)
def test_fine_grids_are_searched_only_with_data(grid, weight):
    plain = quantize_weight(weight, Scheme(grid, algorithm="rtn")).values()
    np.testing.assert_array_equal(quantize_weight(weight, Scheme(grid)).values(), plain)
    if grid.group[0] == 1:
        informed = quantize_weight(weight, Scheme(grid), np.ones(320, np.float32)).values()
        assert error(informed, weight) < 0.985 * error(plain, weight)


@pytest.mark.parametrize("name", ["int4 ragged", "int4 rows", "int3", "nvfp4", "mxfp4"])
def test_the_search_beats_the_extremes(name, weight):
    searched, plain = (
        quantize_weight(weight, Scheme(NARROW[name], algorithm=algorithm)).validate().values()
        for algorithm in ("search", "rtn")
    )
    assert error(searched, weight) < 0.985 * error(plain, weight)


@pytest.mark.parametrize("size", [1e-30, 1e30])
@pytest.mark.parametrize("name", ["int4 groups", "int3", "int4 rows", "nvfp4", "mxfp4"])
def test_the_search_does_not_mind_the_weights_size(name, size, weight):
    weight[3], weight[:, :64] = 0, 0
    scheme = Scheme(NARROW[name])
    found = quantize_weight(weight * size, scheme).validate().values()
    assert not found[3].any() and not found[:, :64].any()
    usual = error(quantize_weight(weight, scheme).values(), weight)
    assert error(found / size, weight) == pytest.approx(usual, rel=0.1)


def test_a_weight_on_the_grid_is_kept_and_rows_are_independent(rng, weight):
    scheme, codes = Scheme(NARROW["int4 groups"]), rng.integers(-3, 13, (8, 128))
    codes[:, ::64], codes[:, 1::64] = -3, 12
    exact = (codes * 0.625).astype(np.float32)
    np.testing.assert_array_equal(quantize_weight(exact, scheme).values(), exact)
    whole, part = quantize_weight(weight, scheme), quantize_weight(weight[5:30], scheme)
    np.testing.assert_array_equal(whole.values()[5:30], part.values())


def test_input_energy_steers_the_search(weight, correlated):
    x, scheme = correlated(512, 320), Scheme(NARROW["int4 groups"])
    blind, informed = (quantize_weight(weight, scheme, e) for e in (None, (x * x).mean(0)))
    assert error(x @ informed.values().T, x @ weight.T) < 0.9 * error(
        x @ blind.values().T, x @ weight.T
    )


def test_gptq_equals_the_papers_recursion(weight, correlated):
    """Optimal brain quantization in float64, with the inverse updated after each column."""
    hessian = moments(correlated(2048, 320))
    found = Compensator(hessian)(weight, Scheme(Grid("int4"), algorithm="rtn"))
    step, left = np.abs(weight).max(1) / 7, weight.astype(np.float64)
    inverse, codes = np.linalg.inv(hessian.astype(np.float64)), np.zeros(weight.shape)
    for j in np.argsort(-np.diag(hessian)):
        codes[:, j] = np.round(left[:, j] / step).clip(-8, 7)
        left -= np.outer(left[:, j] - codes[:, j] * step, inverse[j] / inverse[j, j])
        inverse -= np.outer(inverse[:, j], inverse[j] / inverse[j, j])
    np.testing.assert_allclose(found.scales[:, 0], step, rtol=1e-6)
    assert (found.codes == codes).all(axis=1).mean() > 0.95  # one near tie changes a row's rest


@pytest.mark.parametrize("name", GRIDS)
def test_gptq_lowers_the_error_on_unseen_inputs(name, weight, correlated):
    scheme, x = Scheme(GRIDS[name]), correlated(512, 320)
    found = Compensator(moments(correlated(4096, 320)))(weight, scheme).validate()
    plain = quantize_weight(weight, scheme)
    assert found.scheme == plain.scheme and found.scales.shape == plain.scales.shape
    assert error(x @ found.values().T, x @ weight.T) < 0.7 * error(
        x @ plain.values().T, x @ weight.T
    )


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", ["int4 groups", "nvfp4", "fp8 blocks"])
def test_gptq_runs_on_torch_arrays(name, device, weight, correlated):
    torch = pytest.importorskip("torch")
    x, scheme = correlated(1024, 320), Scheme(GRIDS[name])
    expected = Compensator(moments(x))(weight, scheme).values()
    hessian, tensor = (torch.tensor(array, device=device) for array in (moments(x), weight))
    found = to_numpy(Compensator(hessian)(tensor, scheme).values())
    assert error(x @ found.T, x @ weight.T) == pytest.approx(
        error(x @ expected.T, x @ weight.T), rel=0.05
    )


@pytest.mark.parametrize(
    "scheme",
    [
        Scheme(NARROW["int4 groups"]),
        Scheme(Grid("int8"), Grid("int8")),
        Scheme(Grid("int8"), Grid("int8", TENSOR, static=True)),
    ],
    ids=["awq", "smoothquant", "smoothquant static"],
)
def test_channel_factors_lower_the_error(scheme, weight, correlated):
    seen, x = correlated(1024, 320), correlated(512, 320)
    channels = Channels((seen * seen).mean(0), seen.min(0), seen.max(0), seen[:256])

    def output_error(factors):
        inputs = x / factors
        if scheme.input:
            step = np.abs(seen / factors).max().reshape(1) / 127
            inputs = fake_quantize(inputs, scheme.input, step if scheme.input.static else None)
        rounded = quantize_weight(weight * factors, replace(scheme, input=None)).values()
        return error(inputs @ rounded.T, x @ weight.T)

    assert output_error(choose_factors([(weight, scheme)], channels)) < 0.7 * output_error(1.0)
    tied = choose_factors([(weight, scheme)], channels, np.arange(320) // 2)
    np.testing.assert_array_equal(tied[::2], tied[1::2])


def test_even_channels_get_no_factors(rng):
    x, weight = rng.normal(size=(2, 512, 128)).astype(np.float32)
    channels = Channels((x * x).mean(0), x.min(0), x.max(0), x)
    assert choose_factors([(weight, Scheme(NARROW["int4 groups"]))], channels) is None


@pytest.mark.parametrize("zero", [-9, 9])
def test_a_zero_point_outside_the_codes_range_is_refused(zero):
    weight = qr.QuantizedWeight.zero(qr.Scheme(qr.Grid("int4", zero_point=True)), (2, 8))
    weight.zeros[1] = zero
    with pytest.raises(qr.QuantizationError, match="zero points lie outside"):
        weight.validate()


@pytest.mark.parametrize("width", [40, 64, 200])
def test_the_inverses_diagonal_is_that_of_float64(width, rng):
    x = rng.standard_normal((3 * width, width)) @ rng.standard_normal((width, width))
    x[:, ::7] *= 300  # as massive activations do
    moments = x.T @ x
    moments += 0.003 * np.diag(np.diag(moments))
    expected = np.diag(np.linalg.inv(moments))
    np.testing.assert_allclose(inverse_diagonal(moments.astype(np.float32)), expected, rtol=1e-4)
