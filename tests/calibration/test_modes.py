"""Quantizing gives the same bits whatever modes the caller has left on."""

import copy
from contextlib import contextmanager, nullcontext
from functools import partial

import numpy as np
import pytest

import qregistry as qr
from qregistry.backend import backend_of
from support import Framework, tiny_model, to_numpy

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")

IDS = torch.randint(3, 160, (2, 16), generator=torch.Generator().manual_seed(0))
SIZES = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 16, "num_hidden_layers": 1}
ROTATED = {"quantization": "w4a8", "hadamard_block_size": 32}
SPEC = {"quantization": "wint4", "rules": {"o_proj": ROTATED, "up_proj": "nvfp4"}}


@contextmanager
def setting(change, value, usual):
    change(value)
    try:
        yield
    finally:
        change(usual)


MODES = {
    "autocast": lambda device: torch.autocast(device, torch.bfloat16),
    "inference": lambda _: torch.inference_mode(),
    "default dtype": lambda _: setting(torch.set_default_dtype, torch.float64, torch.float32),
    "fast matmul": lambda _: setting(torch.set_float32_matmul_precision, "medium", "highest"),
}


def snapshot(model):
    state = backend_of(model).state(model)
    return {name: (str(t.dtype), to_numpy(t).tobytes()) for name, t in state.items()}


def in_memory(folder, device, mode):
    """The results of each way to quantize a live model."""
    original, ids = tiny_model(**SIZES).to(device), IDS.to(device)
    plain, tuned, updated = (copy.deepcopy(original) for _ in range(3))
    new = {name: 2 * tensor for name, tensor in original.state_dict().items()}
    with mode(device):
        qr.quantize(plain, SPEC)
        qr.quantize(tuned, SPEC, ids)
        qr.update_weights(qr.quantize(updated, SPEC), new)
        rotated = plain.model.layers[0].self_attn.o_proj.dequantize()
    assert not any(tensor.is_inference() for tensor in tuned.state_dict().values())
    models = {"quantize": plain, "calibrate": tuned, "update": updated}
    return {name: snapshot(m) for name, m in models.items()} | {"dequantize": rotated.tolist()}


def from_files(folder, device, mode):
    from qregistry_torch import QRegistryConfig

    options = {"quantization_config": QRegistryConfig(SPEC), "device_map": device}
    with mode(device):
        loaded = qr.load(folder, SPEC, device=device)
        theirs = transformers.LlamaForCausalLM.from_pretrained(folder, use_kernels=False, **options)
    return {"load": snapshot(loaded), "from_pretrained": snapshot(theirs)}


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def changed_by(request, tmp_path_factory):
    """Gives the names of the results that differ under a mode."""
    folder, device = tmp_path_factory.mktemp("modes"), request.param
    tiny_model(**SIZES).save_pretrained(folder)
    usual = in_memory(folder, device, nullcontext) | from_files(folder, device, nullcontext)

    def compare(mode, *ways):
        found = [result for way in ways for result in way(folder, device, mode).items()]
        return [name for name, result in found if result != usual[name]]

    return compare


@pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
def test_torchs_modes_change_nothing(mode, changed_by):
    assert changed_by(mode, in_memory, from_files) == []


def test_the_default_device_changes_nothing(changed_by):
    def elsewhere(device):
        return torch.device("meta" if device == "cpu" else "cpu")

    assert changed_by(elsewhere, in_memory) == []


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_batch_that_runs_under_autocast_is_measured_in_float32(device):
    torch.manual_seed(0)
    layer, x = torch.nn.Linear(64, 32).to(device), torch.randn(256, 64).to(device)
    run = torch.autocast(device, torch.bfloat16)(lambda model: model(x))
    found, expected = (qr.quantize(copy.deepcopy(layer), "wint4", data) for data in (run, x))
    assert snapshot(found) == snapshot(expected)


def test_the_callers_matmul_precision_is_restored():
    matmul = torch.backends.cuda.matmul
    with setting(torch.set_float32_matmul_precision, "high", "highest"):
        qr.quantize(torch.nn.Linear(64, 32), "wint4")
        assert torch.get_float32_matmul_precision() == "high"
    with setting(partial(setattr, matmul, "fp32_precision"), "tf32", "ieee"):
        qr.quantize(torch.nn.Linear(64, 32), "wint4")
        assert matmul.fp32_precision == "tf32"


def test_paddles_mixed_precision_is_suspended(correlated):
    """Paddle casts only on a real GPU, so this sets and watches the level that it would obey."""
    framework, seen = Framework("paddle"), []
    base = framework.lib.base
    tracer, levels = base.framework._dygraph_tracer(), base.core.AmpLevel

    def run(model):
        seen.append(tracer._amp_level)
        model(framework.tensor(correlated(256, 64)))

    with setting(partial(setattr, tracer, "_amp_level"), levels.O2, levels.O0):
        qr.quantize(framework.linear(np.ones((32, 64))), "nvfp4", run)
        assert seen == [levels.O0] and tracer._amp_level == levels.O2
