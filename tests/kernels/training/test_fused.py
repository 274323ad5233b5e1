"""The fused kernels of quantized training, against reference vectors and the plain path."""

import numpy as np
import pytest

import qregistry as qr
from gpu_fixtures import on
from qregistry.backend import backend_of
from qregistry.kernels.runtime import Device
from qregistry.kernels.training import codec, operands
from qregistry.training import Quantizer, matmuls, prepare
from support import DATA, Framework, error, read_tensors, to_numpy

pytest.importorskip("triton")
pytest.importorskip("cuda.bindings")
from qregistry.kernels.training.fused import FusedOperands, Launches

pytestmark = pytest.mark.gpu

VECTORS = read_tensors(DATA / "vectors" / "nvfp4_training.safetensors")
CASES = sorted(key.removesuffix("/row_amax") for key in VECTORS if key.endswith("/row_amax"))
MXFP4 = {"quant_tile_shape": (1, 32), "pow_2_scales": True}
SETTINGS = {
    "t1x16": Quantizer(),
    "t1x16_rht": Quantizer(with_rht=True),
    "t16x16": Quantizer(quant_tile_shape=(16, 16)),
    "unsigned": Quantizer(with_rht=True, with_random_sign_mask=False, pow_2_second_scale=True),
    "stochastic": Quantizer(with_rht=True, stochastic_rounding=True),
    "mxfp4": Quantizer(**MXFP4),
    "mxfp4_stochastic": Quantizer(**MXFP4, with_rht=True, stochastic_rounding=True),
}


class Place:
    """A framework's tensors on a device. Paddle's are on its current one."""

    def __init__(self, framework, name="cuda"):
        self.framework, self.name = framework, name
        sample = self.tensor(np.ones(1, "f4"))
        self.runtime = backend_of(sample)
        self.device = self.runtime.device(sample)

    def put(self, thing):
        return thing.to(self.name) if self.framework.name == "torch" else thing

    def tensor(self, array, dtype="float32"):
        return self.put(self.framework.tensor(array, dtype))


@pytest.fixture
def place(gpu):
    return Place(Framework("torch"))


@pytest.mark.parametrize("case", CASES)
def test_the_reference_vectors(case, place):
    name, setting = case.split("/")
    values = VECTORS[f"{name}/input"]
    x = place.tensor(
        values.reshape(-1, values.shape[-1]), "bfloat16" * (name == "bf16") or "float32"
    )
    fused = Launches(place.runtime, "bfloat16", place.device)
    copies = fused.quantize(x, SETTINGS[setting], ["packed"] * 2, [0, 0])
    for side, packed in zip(("row", "col"), copies, strict=True):
        for field, found in packed._asdict().items():
            np.testing.assert_array_equal(to_numpy(found), VECTORS[f"{case}/{side}_{field}"])


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize(("shape", "dtype"), [((71, 131), "bfloat16"), ((1, 17), "float16")])
def test_every_form_has_the_plain_paths_bits(setting, shape, dtype, place, rng):
    quantizer, keys = SETTINGS[setting], codec.keys(5)
    values = np.ldexp(rng.integers(-100, 100, shape), rng.integers(-20, 5, shape[1])).astype("f4")
    x, fused = place.tensor(values, dtype), Launches(place.runtime, "bfloat16", place.device)
    expected = codec.quantize(place.runtime.array(x.cpu()), quantizer, 5)
    packed, direct = (fused.quantize(x, quantizer, [f] * 2, keys) for f in ("packed", "operand"))
    for wanted, found, operand in zip(expected, packed, direct, strict=True):
        assert all(np.array_equal(to_numpy(a), b) for a, b in zip(found, wanted, strict=True))
        columns = operand.values.shape[1]
        for each in (operand, fused.expand(found, quantizer, columns)):
            assert np.array_equal(to_numpy(each.values), codec.expand(wanted, quantizer, columns))


@on(90, 100)
def test_the_transform_keeps_all_bits_of_float32(place):
    values = np.zeros((64, 64), "f4")
    values[3, 5] = 1 + 2**-20  # each entry of the transform is a quarter, with some sign
    fused = Launches(place.runtime, "float32", place.device)
    _, column = fused.quantize(place.tensor(values), SETTINGS["t1x16_rht"], ["packed"] * 2, [0, 0])
    assert to_numpy(column.amax).item() == (1 + 2**-20) / 4


@pytest.mark.parametrize("setting", ["t1x16_rht", "unsigned", "stochastic", "mxfp4"])
@pytest.mark.parametrize("bad", [np.inf, np.nan])
def test_overflow_stays_visible(setting, bad, place):
    values = np.ones((16, 32), "f4")
    values[3, 5] = bad
    fused, quantizer = Launches(place.runtime, "bfloat16", place.device), SETTINGS[setting]
    row, column = fused.quantize(place.tensor(values), quantizer, ["operand", "packed"], [0, 0])
    for operand in (row, fused.expand(column, quantizer, 16)):
        assert not np.isfinite(to_numpy(fused.multiply(operand, operand, None, "float32"))).all()


def fuse(monkeypatch, place, carrier):
    fused = FusedOperands(place.runtime, carrier, place.device)
    monkeypatch.setattr(matmuls, "operands_for", lambda *_: fused)
    return fused


def run(place, recipe, dtype="float32"):
    x, w, g = (VECTORS[f"linear/{name}"] for name in "xwg")
    layer = prepare(place.put(place.framework.linear(w, w[:, 0], dtype)), recipe)
    x = place.tensor(x, dtype)
    x.requires_grad = True
    y = layer(x)
    y.backward(place.tensor(g, dtype))
    dw = to_numpy(layer.weight.grad)
    return to_numpy(y) - w[:, 0], to_numpy(x.grad), dw.T if layer.matmuls.transposed else dw


def test_a_layer_passes_its_checks_and_matches_the_reference(framework, gpu, request, monkeypatch):
    if framework.name == "paddle":
        request.getfixturevalue("paddle_gpu")
    place, recipe = Place(framework), "nvfp4_ref_rht_and_2d_quantization"
    fused = fuse(monkeypatch, place, "float32")
    for name, found in zip(("y", "dx", "dw"), run(place, recipe), strict=True):
        assert error(found, VECTORS[f"linear/{recipe}/{name}"]) < 1e-5
    assert set(fused.steps.chosen.values()) == {fused.fused}


@on(90, 80, 100, 120)
def test_bfloat16_differs_by_rounding_alone(place, monkeypatch):
    expected = run(Place(place.framework, "cpu"), "nvfp4", "bfloat16")
    fuse(monkeypatch, place, "bfloat16")
    for found, wanted in zip(run(place, "nvfp4", "bfloat16"), expected, strict=True):
        assert error(found, wanted) < 2**-7


@pytest.mark.parametrize("fault", ["results differ", "no compiler"])
def test_a_faulty_kernel_is_replaced(fault, place, monkeypatch):
    def faulty(self, sums, *_):
        if "compiler" in fault:
            raise RuntimeError("no compiler")
        return sums

    fuse(monkeypatch, place, "float32")
    monkeypatch.setattr(Launches, "finish", faulty)
    with pytest.warns(qr.QuantizationWarning, match=f"finish kernel .*{fault}"):
        y, _, _ = run(place, 6010)
    assert error(y, VECTORS["linear/nvfp4_ref/y"]) < 1e-5


def test_only_gpus_from_ampere_on_are_fused(place):
    assert isinstance(operands.operands_for(place.runtime, place.device, "float16"), FusedOperands)
    with pytest.warns(qr.QuantizationWarning, match="sm_80"):
        older = operands.operands_for(place.runtime, Device("cuda", 0, 75), "float16")
    assert type(older) is operands.Operands
