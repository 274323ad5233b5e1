"""New weights into a live model."""

import copy

import numpy as np
import pytest

import qregistry as qr
from qregistry.backend import backend_of
from qregistry.loading.state import quantized_layers
from support import DATA, MOE_MODELS, error, tiny_model, to_numpy


def addresses(model):
    return {name: t.data_ptr() for name, t in backend_of(model).state(model).items()}


def snapshot(model):
    backend = backend_of(model)
    return {name: backend.array(t).tobytes() for name, t in backend.state(model).items()}


def two_layers(framework, rng):
    def linear(n, k):
        return framework.linear(rng.standard_normal((n, k)), rng.standard_normal(n))

    return framework.tree({"fc1": linear(70, 200), "fc2": linear(16, 70), "lm_head": linear(9, 16)})


@pytest.mark.parametrize("spec", ["wint4", "nvfp4", "block_wise_fp8", "tensor_wise_fp8"])
def test_an_update_equals_quantizing_afresh_at_the_same_addresses(framework, spec, rng):
    model, trained = qr.quantize(two_layers(framework, rng), spec), two_layers(framework, rng)
    before = addresses(model)
    qr.update_weights(model, trained.state_dict())
    assert addresses(model) == before
    assert snapshot(model) == snapshot(qr.quantize(trained, spec))


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("fc2.weight", lambda a: a * np.nan, "fc2: .*NaN"),
        ("fc2.weight", lambda a: a[:-1], "fc2: the model needs the shape"),
        ("fc2.weight", lambda a: a.astype(np.int8), "fc2: .*int8"),
        ("lm_head.bias", lambda a: a[1:], "lm_head.bias: the model needs"),
        ("lm_head.weight", lambda a: a * np.inf, "lm_head.weight: .*infinity"),
        ("fc2.codes", lambda a: a, "no weight fc2.codes"),
        ("fc2.weight", lambda a: "text", "fc2.weight: "),
    ],
)
def test_a_bad_tensor_changes_nothing(framework, name, spoil, message, rng):
    model = qr.quantize(two_layers(framework, rng), "wint4")
    update = {key: to_numpy(t) for key, t in two_layers(framework, rng).state_dict().items()}
    update[name] = spoil(update.get(name, np.ones(3)))
    before = snapshot(model)
    with pytest.raises(qr.QuantizationError, match=message):
        qr.update_weights(model, update)
    assert snapshot(model) == before


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "qwen3_moe", "gpt_oss"])
def test_dynamic_load_weight_needs_only_the_config(model_type, tmp_path):
    torch = pytest.importorskip("torch")
    trained = tiny_model(model_type, **MOE_MODELS.get(model_type, {}))
    trained.config.architectures = [type(trained).__name__]
    trained.config.save_pretrained(tmp_path)
    model, ids = (
        qr.load(tmp_path, "wint4", device="cpu", dynamic_load_weight=True),
        torch.arange(9)[None],
    )
    assert not model(ids).logits.any()
    before = addresses(model)
    qr.update_weights(model, iter(trained.state_dict().items()))
    assert addresses(model) == before
    assert torch.equal(model(ids).logits, qr.quantize(trained, "wint4")(ids).logits)


def test_experts_may_come_under_a_checkpoints_names(rng):
    model = qr.quantize(tiny_model("qwen3_moe", **MOE_MODELS["qwen3_moe"]), "wint8")
    stack, prefix = model.model.layers[0].mlp.experts.gate_up_proj, "model.layers.0.mlp.experts.2"
    expected, new = to_numpy(stack.dequantize()), rng.standard_normal((128, 128), np.float32)
    with pytest.raises(qr.QuantizationError, match="must come together"):
        qr.update_weights(model, {f"{prefix}.gate_proj.weight": new[:64]})
    qr.update_weights(
        model, {f"{prefix}.gate_proj.weight": new[:64], f"{prefix}.up_proj.weight": new[64:]}
    )
    found = to_numpy(stack.dequantize())
    assert error(found[2], new) < 0.01
    np.testing.assert_array_equal(found[[0, 1, 3]], expected[[0, 1, 3]])


@pytest.mark.parametrize(
    "name", ["gptq-int4-desc-act", "modelopt-w4a8-awq", "ct-nvfp4", "ct-mxfp4"]
)
def test_a_stored_checkpoint_keeps_its_calibration(name, rng):
    pytest.importorskip("torch")
    model = qr.load(DATA / "checkpoints" / name, backend="torch", device="cpu", dtype="float32")
    layers, before = dict(quantized_layers(model)), addresses(model)
    old = {key: copy.deepcopy(m.quant_method.weight(m)) for key, m in layers.items()}
    new = {key: rng.standard_normal(m.weight.shape, np.float32) / 50 for key, m in layers.items()}
    qr.update_weights(model, {f"{key}.weight": weight for key, weight in new.items()})
    assert addresses(model) == before
    for key, layer in layers.items():
        weight = layer.quant_method.weight(layer)
        assert error(weight.effective(), new[key]) < 0.2
        for kept in ("input_scale", "column_scale", "group_index"):
            np.testing.assert_array_equal(getattr(weight, kept), getattr(old[key], kept))


@pytest.mark.gpu
def test_a_captured_graph_replays_with_new_values():
    torch = pytest.importorskip("torch")
    layer = qr.quantize(torch.nn.Linear(512, 256, bias=False).cuda().bfloat16(), "wint4")
    x, new = torch.randn(4, 512, device="cuda").bfloat16(), torch.randn(256, 512)
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad():
        layer(x)
        with torch.cuda.graph(graph):
            y = layer(x)
    qr.update_weights(layer, {"weight": new})
    graph.replay()
    assert error(y, x.float().cpu() @ new.T) < 0.12
