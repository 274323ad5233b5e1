"""The codec against Transformer Engine's own codes, scales and magnitudes."""

import ml_dtypes
import numpy as np
import pytest

import qregistry as qr
from qregistry.kernels.training import codec
from qregistry.training import Quantizer, quantize
from support import DATA, error, read_tensors

VECTORS = read_tensors(DATA / "vectors" / "nvfp4_training.safetensors")
SETTINGS = {
    "t1x16": Quantizer(),
    "t1x16_rht": Quantizer(with_rht=True),
    "t16x16": Quantizer(quant_tile_shape=(16, 16)),
}
MXFP4 = Quantizer(quant_tile_shape=(1, 32), pow_2_scales=True)
CASES = sorted(key.removesuffix("/row_amax") for key in VECTORS if key.endswith("/row_amax"))


def decoded(packed, quantizer, columns):
    return codec.unpack(packed, quantizer, columns).dequantize()


@pytest.mark.parametrize("library", ["numpy", "torch"])  # torch arrays are the plain GPU path
@pytest.mark.parametrize("case", CASES)
def test_codes_and_scales_are_exact(case, library):
    name, setting = case.split("/")
    values = VECTORS[f"{name}/input"]
    if library == "torch":
        torch = pytest.importorskip("torch")
        values = torch.tensor(values, dtype=torch.bfloat16 if name == "bf16" else None)
    elif name == "bf16":
        values = values.astype(ml_dtypes.bfloat16)
    for side, packed in zip(("row", "col"), quantize(values, SETTINGS[setting]), strict=True):
        for field, found in packed._asdict().items():
            expected = VECTORS[f"{case}/{side}_{field}"]
            np.testing.assert_array_equal(np.asarray(found), expected, strict=True)


def test_the_transform_is_the_reference_matrix():
    identity = np.eye(16, dtype=np.float32)
    assert np.array_equal(codec.transform(identity, Quantizer()), VECTORS["rht_matrix"])
    unsigned = codec.transform(identity, Quantizer(with_random_sign_mask=False))
    assert np.array_equal(unsigned, VECTORS["rht_matrix"] * np.sign(VECTORS["rht_matrix"][:, :1]))


@pytest.mark.parametrize("name", ["normal", "edge", "zeros"])
def test_mxfp4_is_exact(name):
    packed, _ = quantize(VECTORS[f"{name}/input"], MXFP4)
    assert np.array_equal(packed.codes, VECTORS[f"{name}/pow2_1x32/row_codes"])
    scales = packed.scales.view(ml_dtypes.float8_e8m0fnu).astype(np.float32)
    assert np.array_equal(scales, VECTORS[f"{name}/pow2_1x32/row_scales"])


def test_square_tiles_make_both_copies_agree(rng):
    values, quantizer = rng.standard_normal((37, 51), np.float32), SETTINGS["t16x16"]
    row, column = quantize(values, quantizer)
    assert np.array_equal(decoded(row, quantizer, 51), decoded(column, quantizer, 37).T)


def test_an_odd_last_column_is_kept():
    values = np.float32([[6, 1, -3]])
    row, column = quantize(values, Quantizer(columnwise=False))
    assert column is None and row.codes.tolist() == [[0x27, 0x0D]]


@pytest.mark.parametrize("quantizer", [*SETTINGS.values(), MXFP4], ids=str)
@pytest.mark.parametrize("bad", [np.inf, np.nan])
def test_overflow_stays_visible(quantizer, bad, rng):
    values = rng.standard_normal((32, 32), np.float32)
    values[3, 5] = bad
    for packed in quantize(values, quantizer):
        with np.errstate(invalid="ignore"):
            assert not np.isfinite(decoded(packed, quantizer, 32)).all()


def test_nan_gives_nan_scales_and_zero_codes():
    packed, _ = quantize(np.float32([[np.nan, *range(31)]]), Quantizer())
    assert np.isnan(packed.scales.view(ml_dtypes.float8_e4m3fn)).all() and not packed.codes.any()


@pytest.mark.parametrize("base", [SETTINGS["t1x16"], SETTINGS["t16x16"], MXFP4], ids=str)
def test_stochastic_rounding_has_no_bias(base, rng):
    """Block maxima and rows too small for a scale are where clipping and flushing would show."""
    values = rng.standard_normal((16, 64), np.float32)
    values[:4] *= 2e-6
    quantizer, draws = Quantizer(**base.model_dump() | {"stochastic_rounding": True}), 600
    copies = [quantize(values, quantizer, seed) for seed in range(draws)]
    for side, truth in enumerate((values, values.T)):
        found = np.stack([decoded(c[side], quantizer, truth.shape[1]) for c in copies], dtype=float)
        spread = found.std(0)
        moving = (found != found[0]).mean(0).clip(0, (found == found[0]).mean(0)) > 0.05
        z = (found.mean(0) - truth)[moving] / spread[moving] * draws**0.5
        assert moving.mean() > 0.5 and abs(z).max() < 5 and abs(z.mean()) < 0.15
        assert 0.85 < z.std() < 1.15
        nearest = decoded(quantize(values, base)[side], base, truth.shape[1])
        assert error(found.mean(0), truth) < error(nearest, truth) / 10


def test_noise_is_independent_between_neighbours_and_repeats_by_seed():
    values = np.full((256, 256), 2.5, np.float32)
    values[:, ::16] = 6
    quantizer = Quantizer(stochastic_rounding=True, columnwise=False)
    first, again, other = (
        decoded(quantize(values, quantizer, seed)[0], quantizer, 256)[:, values[0] < 6].round()
        for seed in (1, 1, 2)
    )
    assert np.array_equal(first, again) and set(np.unique(first)) == {2, 3}
    for a, b in ((first, other), (first[1:], first[:-1]), (first[:, 1:], first[:, :-1])):
        assert abs(np.corrcoef(a.ravel(), b.ravel())[0, 1]) < 0.02


@pytest.mark.parametrize("values", [np.ones(16, "f4"), np.ones((2, 16)), np.ones((0, 16), "f4")])
def test_bad_arrays_are_refused(values):
    with pytest.raises(qr.QuantizationError, match="two or more axes"):
        quantize(values, Quantizer())
