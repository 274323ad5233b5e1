"""Quantizing on a GPU: its kernels against numpy, and how many launches it takes."""

from dataclasses import replace

import numpy as np
import pytest

import qregistry as qr
from qregistry.backend import get_backend
from qregistry.base.arrays import to_numpy
from qregistry.calibration.shared_inputs import SharedInputGroup
from qregistry.kernels import dispatch, quantizing
from qregistry.kernels.quantizing import loops_for
from qregistry.layers.linear import PackedLinearMethod
from qregistry.layers.shard import STYLES, Shard
from qregistry.layers.updating import requantize
from qregistry.numerics.quantizers import quantize_stack, quantize_weight
from qregistry.numerics.quantizers.gptq import Compensator
from qregistry.numerics.quantizers.loops import PLAIN_LOOPS, Loops
from qregistry.numerics.scheme import MXFP4, NVFP4, ROW, TENSOR, Grid, Scheme
from qregistry.numerics.weight import QuantizedWeight
from simulator.machine import machine
from simulator.process import is_simulated
from support import MOE_MODELS, error, tiny_model

torch = pytest.importorskip("torch")
pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error::qregistry.QuantizationWarning")]

INT4 = Scheme(Grid("int4", (1, 128), "bfloat16", zero_point=True))
GRIDS = {
    "int4 groups": INT4.weight,
    "int4 ragged": Grid("int4", (1, 48), "float16", fit="range"),
    "int5 groups": Grid("int5", (1, 64), zero_point=True),
    "int3 rows": Grid("int3", ROW),
    "int4 blocks": Grid("int4", (4, 32), zero_point=True),
    "nvfp4": NVFP4,
    "mxfp4": MXFP4,
    "mxfp4 by exponent": Grid("e2m1", (1, 32), "e8m0", fit="mx"),
}


@pytest.fixture(autouse=True)
def kernels_for_small_weights(monkeypatch):
    monkeypatch.setattr(quantizing, "MIN_VALUES", 0)
    dispatch.forget()
    yield
    dispatch.forget()


@pytest.fixture
def weight(rng):
    weight = rng.standard_t(6, (10, 256)).astype(np.float32) / 50
    weight[3], weight[5], weight[6] = 0, weight[5] * 1e-30, abs(weight[6])
    return weight


@pytest.fixture
def inputs(rng):
    return rng.normal(size=(1024, 256)).astype(np.float32).cumsum(axis=1)


def moments(x):
    return x.T @ x / len(x) + np.eye(x.shape[1], dtype=np.float32)


def on_gpu(array):
    return torch.tensor(array, device="cuda")


def launches(work):
    if not is_simulated():
        pytest.skip("only the simulated GPU counts launches")
    work()  # the first use also checks the kernels
    with machine.counting() as counts:
        work()
    return sum(counts.launches.values())


@pytest.mark.parametrize("name", GRIDS)
def test_the_search_gives_the_bits_of_a_cpu(name, weight, rng):
    scheme, placed = Scheme(GRIDS[name]), on_gpu(weight)
    for energy in (None, rng.uniform(0.01, 1, 256).astype(np.float32)):
        given = None if energy is None else on_gpu(energy)
        found = quantize_weight(placed, scheme, given, loops_for(placed)).map(to_numpy)
        np.testing.assert_equal(found.arrays(), quantize_weight(weight, scheme, energy).arrays())


def test_each_expert_of_a_batch_keeps_its_second_scale(weight):
    scheme, experts = Scheme(NVFP4), [weight, weight * 77]
    placed = [on_gpu(expert) for expert in experts]
    batch = quantize_stack(placed, scheme, loops_for(placed[0]))
    for found, expert in zip(batch, experts, strict=True):
        expected = quantize_weight(expert, scheme)
        np.testing.assert_equal(found.map(to_numpy).arrays(), expected.arrays())


def test_each_expert_of_a_batch_is_searched_with_its_own_energies(weight, rng):
    energies = rng.uniform(0.01, 1, (2, 256)).astype(np.float32) ** 4
    placed = [on_gpu(weight)] * 2
    batch = quantize_stack(placed, INT4, loops_for(placed[0]), on_gpu(energies))
    for found, energy in zip(batch, energies, strict=True):
        expected = quantize_weight(weight, INT4, energy)
        np.testing.assert_equal(found.map(to_numpy).arrays(), expected.arrays())


@pytest.mark.parametrize("library", ["torch", "cupy"])
@pytest.mark.parametrize("grid", [INT4.weight, NVFP4, Grid("e4m3")], ids=lambda grid: grid.element)
def test_gptq_is_as_good_as_on_a_cpu(grid, library, weight, inputs):
    place = on_gpu if library == "torch" else pytest.importorskip("cupy").asarray
    scheme, hessian = Scheme(grid), place(moments(inputs))
    expected = Compensator(moments(inputs))(weight, scheme)
    with dispatch.rechecking() as verdicts:
        found = Compensator(hessian, loops_for(hessian))(place(weight), scheme).map(to_numpy)
    assert ("quantizing", "GPTQ", None) in verdicts
    assert (found.codes == expected.codes).mean() > 0.8  # one near tie changes a row's rest
    ours, theirs = (error(inputs @ w.values().T, inputs @ weight.T) for w in (found, expected))
    assert ours == pytest.approx(theirs, rel=0.05)


def test_a_wrong_kernel_warns_and_is_not_used(weight, monkeypatch):
    from qregistry.kernels.quantizing.fused import FusedLoops

    def without_weights(self, groups, grid, second, importance):
        return Loops().search(groups, grid, second, groups * 0 + 1)

    monkeypatch.setattr(FusedLoops, "search", without_weights)
    placed, scheme = on_gpu(weight), INT4.with_weight(element="int3")
    with pytest.warns(qr.QuantizationWarning, match="scale search kernel .* differ"):
        found = quantize_weight(placed, scheme, loops=loops_for(placed))
    assert torch.equal(found.values(), quantize_weight(placed, scheme).values())


def test_only_large_weights_on_a_gpu_get_the_kernels(monkeypatch):
    monkeypatch.undo()
    assert loops_for(torch.empty(1024, 1024, device="cuda")) is not PLAIN_LOOPS
    assert loops_for(torch.empty(128, 128, device="cuda")) is PLAIN_LOOPS
    assert loops_for(torch.empty(1024, 1024, device="cpu")) is PLAIN_LOOPS


@pytest.mark.parametrize("method", ["wint3", "wint4"])
def test_a_layer_takes_few_launches(method):
    """The plain search alone takes over 400, whatever the size."""
    assert launches(lambda: qr.quantize(torch.nn.Linear(128, 16).cuda(), method)) < 80


def test_gptq_takes_few_launches_for_each_group(weight, inputs):
    """The plain loops take 1,900 for each of the two."""
    hessian, placed = on_gpu(moments(inputs)), on_gpu(weight)
    compensator = Compensator(hessian, loops_for(hessian))
    assert launches(lambda: compensator(placed, INT4)) < 70


@pytest.mark.parametrize("method", ["wint8", "tensor_wise_fp8"])
def test_experts_that_load_in_a_batch_are_those_of_a_cpu(method, tmp_path):
    tiny_model("qwen3_moe", **MOE_MODELS["qwen3_moe"]).save_pretrained(tmp_path)
    found, expected = (qr.load(tmp_path, method, device=d).state_dict() for d in ("cuda", "cpu"))
    torch.testing.assert_close(found, expected, rtol=0, atol=0, check_device=False)


def test_a_damaged_expert_of_a_batch_is_named(tmp_path):
    model = tiny_model("qwen3_moe", **MOE_MODELS["qwen3_moe"])
    model.model.layers[1].mlp.experts.down_proj.data[2, 0, 0] = torch.nan
    model.save_pretrained(tmp_path)
    with pytest.raises(qr.QuantizationError, match=r"^[^,]*1\.mlp\.experts\.2\.down_proj: .* NaN"):
        qr.load(tmp_path, "wint8", device="cuda")


@pytest.mark.parametrize("method", ["wint8", "tensor_wise_fp8"])
def test_some_experts_are_updated_in_batches_as_on_a_cpu(method):
    settings = MOE_MODELS["qwen3_moe"] | {"num_experts": 6, "num_hidden_layers": 1}
    states = []
    for device in ("cuda", "cpu"):
        model = tiny_model("qwen3_moe", **settings).to(device)
        shape = model.model.layers[0].mlp.experts.down_proj.shape[1:]
        new = {
            f"model.layers.0.mlp.experts.{expert}.down_proj.weight": torch.tensor(
                np.random.default_rng(expert).standard_normal(shape, np.float32)
            )
            for expert in (0, 1, 3, 4, 5)
        }
        qr.update_weights(qr.quantize(model, method), new)
        states.append(model.state_dict())
    torch.testing.assert_close(*states, rtol=0, atol=0, check_device=False)


def test_a_packed_stack_is_refilled_in_a_batch_and_keeps_its_input_scales(rng):
    scheme = Scheme(Grid("int8"), Grid("int8", TENSOR, static=True), column_scale=True)
    floats = rng.normal(size=(3, 40, 136)).astype(np.float32)
    old = [
        replace(
            QuantizedWeight.zero(scheme, (40, 136)),
            column_scale=np.float32(2.0 ** rng.integers(-3, 3, 136)),
            input_scale=rng.random(1, np.float32),
        )
        for _ in floats
    ]
    on_cuda, on_cpu = (qr.pack_weight(old, like=torch.zeros(1, device=d)) for d in ("cuda", "cpu"))
    on_cuda.update(floats)
    on_cpu.update(floats)
    torch.testing.assert_close(on_cuda.buffers, on_cpu.buffers, rtol=0, atol=0, check_device=False)


@pytest.mark.parametrize("way", ["quantize", "load", "update"])
def test_more_experts_take_hardly_more_launches(way, tmp_path, monkeypatch):
    monkeypatch.undo()

    def count(experts):
        settings = MOE_MODELS["qwen3_moe"] | {"num_experts": experts, "num_hidden_layers": 1}
        model, folder = tiny_model("qwen3_moe", **settings), tmp_path / str(experts)
        model.save_pretrained(folder)
        if way == "load":
            return launches(lambda: qr.load(folder, "wint4", device="cuda"))
        if way == "update":
            floats = {name: tensor.cuda() for name, tensor in model.state_dict().items()}
            qr.quantize(model.cuda(), "wint4")
            return launches(lambda: qr.update_weights(model, floats))
        return launches(lambda: qr.quantize(tiny_model("qwen3_moe", **settings).cuda(), "wint4"))

    assert count(10) - count(2) < 8 * 20  # alone, an expert takes over 100


@pytest.mark.parametrize("style", ["packed_colwise", "rowwise"])
def test_a_rank_stores_and_updates_more_experts_in_as_many_launches(style, monkeypatch):
    monkeypatch.undo()
    backend = get_backend("torch")

    def count(experts):
        settings = MOE_MODELS["qwen3_moe"] | {"num_experts": experts, "num_hidden_layers": 1}
        model = tiny_model("qwen3_moe", **settings).cuda()
        slot = next(slot for slot in backend.slots(model) if slot.experts)
        floats = list(torch.randn(experts, *slot.shape, device="cuda"))
        weights = quantize_stack(floats, INT4)
        method = PackedLinearMethod(INT4, backend, shard=Shard(STYLES[style], rank=1, size=2))
        layer = method.install_empty(slot)
        stored = launches(lambda: method.store(layer, *weights))
        before = method.dequantize(layer)
        updated = launches(lambda: requantize(method, layer, floats))
        for tensor, array in requantize(method, layer, floats[::-1]):
            backend.write(tensor, array)
        assert torch.equal(method.dequantize(layer), before.flip(0))
        return stored, updated

    assert count(10) == count(2)


def test_calibration_rounds_more_experts_in_hardly_more_launches(monkeypatch):
    """Running the experts, and their statistics, are not counted."""
    monkeypatch.undo()
    counts, quantize = [], SharedInputGroup.quantize

    def counted(group):
        with machine.counting() as made:
            quantize(group)
        counts[-1] += sum(made.launches.values())

    if not is_simulated():
        pytest.skip("only the simulated GPU counts launches")
    monkeypatch.setattr(SharedInputGroup, "quantize", counted)
    for experts in (2, 6):
        counts.append(0)
        settings = MOE_MODELS["qwen3_moe"] | {"num_experts": experts, "num_hidden_layers": 1}
        qr.quantize(tiny_model("qwen3_moe", **settings).cuda(), "wint4", "quick")
    assert counts[1] - counts[0] < 4 * 20
