import asyncio
import copy
import json
import pickle
import threading

import numpy as np
import pytest

import qregistry as qr
from qregistry import steps
from qregistry.steps import StepPolicy, resolve_step_policy
from support import DATA, child, error, to_numpy

CASES = json.loads((DATA / "step_policy.json").read_text())
# Any checkpoint that quantizes inputs is eligible, so these two give their stored policy.
WIDENED = ("policy_on_mixed_precision_checkpoint", "policy_on_non_modelopt_checkpoint")
STORED = CASES[0]["quantization_config"]["runtime"]
NAMES = ("blocks.0.proj", "language_model.proj", "blocks.1.proj")


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_case(case):
    expect = CASES[0]["expect"] if case["name"] in WIDENED else case["expect"]
    if "error" in expect:
        with pytest.raises(qr.QuantizationError):
            resolve_step_policy(case["quantization_config"], case["override"])
        return
    policy, source = resolve_step_policy(case["quantization_config"], case["override"])
    assert expect == {
        "source": source,
        **{key: getattr(policy, key, None) for key in ("first_steps", "last_steps", "reasoner")},
        "modes_for_10_steps": [policy.mode(i, 10) if policy else "native" for i in range(10)],
    }


@pytest.mark.parametrize(
    ("name", "eligible"),
    [
        *((name, True) for name in ("modelopt-mixed", "fp8-block", "ct-w8a8-int8", "ct-nvfp4")),
        *((name, False) for name in ("gptq-int4", "ct-w4a16", "modelopt-int4-awq")),
    ],
)
def test_eligible_checkpoints(name, eligible):
    config = json.loads((DATA / "checkpoints" / name / "config.json").read_text())
    block = config["quantization_config"] | {"runtime": STORED}
    if eligible:
        assert resolve_step_policy(block) == (StepPolicy(), "checkpoint")
    else:
        with pytest.raises(qr.QuantizationError, match="no layer quantizes them"):
            resolve_step_policy(block)


def test_rule():
    assert StepPolicy().to_dict() == STORED["diffusion_step_policy"]
    assert StepPolicy(0, 1).mode(0, 1) == "a16"
    for step, count in ((0, 0), (-1, 5), (5, 5)):
        with pytest.raises(qr.QuantizationError, match="has no step"):
            StepPolicy().mode(step, count)


@pytest.fixture
def make(framework, rng):
    """Gives a quantized model, and a function that tells a layer's mode from its output."""
    weight, x = rng.standard_normal((48, 64)), rng.standard_normal((3, 64)).astype(np.float32)

    def make(flag="fp8", activations="native"):
        model = framework.tree({name: framework.linear(weight) for name in NAMES})
        qr.quantize(model, flag, activations=activations)

        def mode(name=NAMES[0], model=model):
            layer = child(model, name)
            distance = error(layer(framework.tensor(x)), x @ to_numpy(layer.dequantize()).T)
            assert distance < 1e-5 or 5e-3 < distance < 0.2
            return "a16" if distance < 1e-5 else "native"

        return model, mode

    return make


@pytest.mark.parametrize("flag", ["fp8", "nvfp4", "block_wise_fp8"])
def test_hand_written_loop(make, flag):
    model, mode = make(flag)
    buffers = dict(child(model, NAMES[0])._buffers)
    steps.attach(model, {"first_steps": 1, "last_steps": 2})
    seen = [mode()]
    for i in range(5):
        steps.set_step(model, i, 5)
        seen.append(mode())
        assert mode(NAMES[1]) == "a16"
    steps.reset(model)
    assert [*seen, mode()] == ["native", "a16", "native", "native", "a16", "a16", "native"]
    assert mode(NAMES[1]) == "a16"
    assert all(buffers[key] is b for key, b in child(model, NAMES[0])._buffers.items())
    steps.detach(model)
    assert mode(NAMES[1]) == "native"
    with pytest.raises(qr.QuantizationError, match="no step policy"):
        steps.set_step(model, 0, 5)


def test_native_is_the_loaded_mode(make):
    model, mode = make(activations="a16")
    steps.set_step(steps.attach(model), 5, 10)
    assert mode() == "a16"


def test_reasoner_follows_its_own_setting(make):
    model, mode = make()
    steps.set_step(steps.attach(model, StepPolicy(reasoner="native")), 0, 10)
    assert [mode(name) for name in NAMES] == ["a16", "native", "a16"]
    steps.attach(model, reasoner_layers=["blocks.1"])
    assert [mode(name) for name in NAMES] == ["native", "native", "a16"]
    with pytest.raises(qr.QuantizationError, match="no quantized layer matches tower"):
        steps.attach(model, reasoner_layers=["tower"])


def test_threads_and_tasks_have_their_own_step(make):
    model, mode = make()
    steps.attach(model)
    mode()
    seen, both = {}, threading.Barrier(2)

    def work(step):
        steps.set_step(model, step, 10)
        both.wait()
        seen[step] = mode()

    threads = [threading.Thread(target=work, args=(step,)) for step in (0, 5)]
    for action in ("start", "join"):
        for thread in threads:
            getattr(thread, action)()
    assert seen == {0: "a16", 5: "native"}

    async def task(step):
        steps.set_step(model, step, 10)
        await asyncio.sleep(0)
        return mode()

    async def together():
        return await asyncio.gather(task(0), task(5), task(9))

    assert asyncio.run(together()) == ["a16", "native", "a16"]
    assert mode() == "native"


def test_copies_are_independent(make, framework):
    model, mode = make()
    steps.set_step(steps.attach(model), 0, 10)
    twins = [copy.deepcopy(model)]
    twins += [pickle.loads(pickle.dumps(model))] if framework.name == "torch" else []
    for twin in twins:
        assert (mode(), mode(model=twin)) == ("a16", "native")
        steps.set_step(twin, 9, 10)
        assert mode(model=twin) == "a16"


def test_a_saved_policy_attaches_by_itself(make, framework, tmp_path):
    model, mode = make()
    qr.save(steps.attach(model, StepPolicy(2, 0), ["blocks.1"]), tmp_path / "out")
    blank = framework.tree({name: framework.linear(np.zeros((48, 64))) for name in NAMES})
    qr.load_weights(blank, tmp_path / "out", activations="native")
    assert [mode(name, blank) for name in NAMES] == ["native", "native", "a16"]
    steps.set_step(blank, 1, 10)
    assert mode(model=blank) == "a16"
    qr.save(steps.detach(blank), tmp_path / "plain")
    assert "diffusion_step_policy" not in (tmp_path / "plain" / "config.json").read_text()


def test_attach_needs_a_layer_that_quantizes_inputs(make):
    with pytest.raises(qr.QuantizationError, match="no layer quantizes them"):
        steps.attach(make("wint8")[0])


@pytest.mark.parametrize(
    ("value", "message"),
    [(np.nan, "NaN or infinity"), (-1, "not positive"), (0, "not positive"), (None, "the shape")],
)
def test_attach_checks_the_live_weights(make, value, message):
    model, mode = make()
    layer = child(model, NAMES[2])
    if value is None:
        layer._buffers["codes"] = layer._buffers["codes"][:32]
    else:
        scales = np.full(layer._buffers["scales"].shape, value, np.float32)
        layer.quant_method.backend.write(layer._buffers["scales"], scales.view(np.int32))
    with pytest.raises(qr.QuantizationError, match=f"blocks.1.proj: .*{message}"):
        steps.attach(model)
    assert mode(NAMES[1]) == "native"  # nothing has changed


def test_a_compiled_model_follows_the_steps():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    model, x = torch.nn.Sequential(torch.nn.Linear(64, 32)), torch.randn(2, 64)
    steps.attach(qr.quantize(model, "fp8", activations="native"))
    graphs = []
    compiled = torch.compile(model, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    for i in range(10):
        steps.set_step(compiled, i, 10)
        assert torch.equal(compiled(x), model(x))
    assert len(graphs) == 2
