"""`del model` frees a model's memory at once, as it does a float model's."""

import copy
import gc
import pickle
import weakref

import numpy as np
import pytest

import qregistry as qr
from qregistry.backend import backend_of
from qregistry.loading.library import language_library
from support import DATA, MOE_MODELS, tiny_model


@pytest.fixture(autouse=True)
def no_collector():
    gc.disable()
    yield
    gc.enable()


def watch(model):
    """Weak references to every module and tensor, by name."""
    backend = backend_of(model)
    parts = [*backend.modules(model), *backend.state(model).items()]
    return {name: weakref.ref(part) for name, part in parts}


def survivors(watched):
    return [name for name, part in watched.items() if part() is not None]


def saved(folder, model_type="llama"):
    tiny_model(model_type, **MOE_MODELS.get(model_type, {})).save_pretrained(folder)
    return folder


def calibrated():
    ids = pytest.importorskip("torch").randint(3, 160, (4, 128))
    return qr.quantize(tiny_model(), "wint4", calibration=[{"input_ids": ids}])


MODELS = {
    "quantized": lambda _: qr.quantize(tiny_model(), "wint4"),
    "experts": lambda _: qr.quantize(tiny_model("mixtral", **MOE_MODELS["mixtral"]), "wint4"),
    "cache": lambda _: qr.quantize(
        tiny_model(), {"quantization": "wint4", "kv_cache_quant_type": "int8"}
    ),
    "calibrated": lambda _: calibrated(),
    "loaded": lambda folder: qr.load(saved(folder), "wint4", device="cpu"),
    "loaded experts": lambda folder: qr.load(saved(folder, "qwen3_moe"), "wint4", device="cpu"),
    "stored": lambda _: qr.load(DATA / "checkpoints" / "awq-gemm", device="cpu"),
}


@pytest.mark.parametrize("how", MODELS)
def test_a_transformers_model_is_freed_after_generating(how, tmp_path):
    torch = pytest.importorskip("torch")

    def use():
        model = MODELS[how](tmp_path)
        language_library(model).generate(model, [3, 4, 5], 3, lambda token: None)
        model.generate(torch.tensor([[3, 4, 5]]), max_new_tokens=2)
        assert model.model.layers[0].self_attn.q_proj.weight.sum().isfinite()
        return watch(model)

    use()  # compilers and importers may keep the frames of a first call until a collection
    assert not survivors(use())


def test_layers_and_experts_are_freed(framework, rng):
    def use():
        names = [f"experts.{e}.{leaf}_proj" for e in range(2) for leaf in ("gate", "up", "down")]
        layers = {name: framework.linear(rng.random((64, 64), np.float32)) for name in names}
        model = framework.tree(layers | {"fc": framework.linear(np.eye(64, dtype=np.float32))})
        if framework.name == "paddle":
            model.experts = framework.nn.LayerList(model.experts.children())
        qr.quantize(model, "wint4")
        for layer in (model.fc, *layers.values()):
            layer(framework.lib.ones([1, 64]))
        return watch(model)

    use()
    assert not survivors(use())


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
def test_copied_experts_outlive_their_original(clone):
    torch = pytest.importorskip("torch")
    block = MODELS["experts"](None).model.layers[0].mlp
    x = torch.randn(1, 3, 128)
    expected, copied = block(x), clone(block)
    del block
    gc.collect()
    assert torch.equal(copied(x), expected)


def test_a_model_with_experts_still_compiles_to_one_graph():
    torch = pytest.importorskip("torch")
    block = MODELS["experts"](None).model.layers[0].mlp
    x = torch.randn(1, 3, 128)
    with torch.no_grad():
        assert torch.equal(torch.compile(block, fullgraph=True, backend="eager")(x), block(x))
