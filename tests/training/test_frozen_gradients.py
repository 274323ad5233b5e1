"""Frozen quantized layers pass gradients, as float twins do under the framework's autograd."""

import numpy as np
import pytest

import qregistry as qr
from qregistry.backend import backend_of
from qregistry.checkpoint import Checkpoint
from qregistry.kernels.matmul import reference
from qregistry.loading import Plan
from support import CHECKPOINTS, DATA, child, error, read_tensors, to_numpy

METHODS = [
    *("wint4", "wint8", "wint4_per_channel", "block_wise_fp8", "wfp8afp8", "tensor_wise_fp8"),
    *("w8a8", "w4a8", "nvfp4", "mxfp4"),
    {"quantization": "wint4", "group_size": 24},  # columns are gathered
]


def gradient(framework, function, x, g, dtype="float32"):
    x = framework.tensor(x, dtype)
    x.requires_grad = True
    function(x).backward(framework.tensor(g, dtype))
    return x.grad


def twin(framework, layer, width):
    """A float layer with the weight that the forward kernel shows."""
    return framework.linear(to_numpy(layer(framework.tensor(np.eye(width, dtype="f4")))).T)


@pytest.mark.parametrize("name", [n for n in CHECKPOINTS if "moe" not in n and "gptoss" not in n])
def test_stored_weights(name, framework, rng):
    """The weights are the producer's. Rounding inputs does not change the gradient."""
    folder = DATA / "checkpoints" / name
    entries = Plan(Checkpoint.of(folder), qr.resolve(None, folder)).entries
    shapes = {n: e.shape for n, e in entries.items() if e.layer.kind == "linear"}
    model = framework.tree({n: framework.linear(np.zeros(shape)) for n, shape in shapes.items()})
    qr.load_weights(model, folder, activations="native", kv_cache=None)
    stored = read_tensors(folder / "model.safetensors")
    weights = read_tensors(folder / "expected.safetensors")
    for module in (key.removeprefix("weight.") for key in weights if key.startswith("weight.")):
        weight = weights[f"weight.{module}"] * stored.get(f"{module}.pre_quant_scale", 1)
        g, x = (rng.standard_normal((2, 3, size), np.float32) for size in weight.shape)
        expected = gradient(framework, framework.linear(weight), x, g)
        assert error(gradient(framework, child(model, module), x, g), expected) < 1e-5


@pytest.mark.parametrize("method", METHODS, ids=str)
def test_online_methods(method, framework, rng, monkeypatch):
    monkeypatch.setattr(reference, "PANEL", 1)  # several panels, the last one short
    weight, bias = rng.standard_normal((150, 208), np.float32), rng.standard_normal(150, np.float32)
    layer = qr.quantize(framework.linear(weight, bias * 0), method, activations="a16")
    g, x = (rng.standard_normal((5, size), np.float32) for size in weight.shape)
    expected = gradient(framework, twin(framework, layer, 208), x, g)
    assert error(expected, g @ weight) < 0.2
    assert error(gradient(framework, layer, x, g), expected) < 1e-5
    assert error(layer.bias.grad, g.sum(0)) < 1e-6
    assert error(gradient(framework, layer, x, g, "bfloat16"), expected) < 0.01


def test_a_broadcast_gradient_and_no_tokens(framework, rng):
    layer = qr.quantize(framework.linear(rng.standard_normal((32, 64))), "wint4")
    for rows in (3, 0):
        x = framework.tensor(np.ones((rows, 64), "f4"))
        x.requires_grad = True
        layer(x).sum().backward()
        assert error(x.grad, np.ones((rows, 32)) @ to_numpy(layer.dequantize())) < 1e-6


def test_no_dense_weight_waits_for_the_backward_pass(framework, rng):
    layer = qr.quantize(framework.linear(rng.standard_normal((256, 256))), "wint4")
    saved, lib = [], framework.lib
    x = framework.tensor(np.ones((4, 256), "f4"))
    x.requires_grad = True
    hooks = lib.autograd.graph if framework.name == "torch" else lib.autograd
    with hooks.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        assert layer(x).requires_grad
    assert {t.data_ptr() for t in saved} <= {t.data_ptr() for t in layer._buffers.values()}


def experts(framework, weights):
    """A model whose experts have this down_proj [E, N, K], and a way to find their stack."""
    if framework.name == "torch":
        module = framework.nn.Module()
        module.down_proj = framework.nn.Parameter(framework.tensor(weights))
        module.has_gate = module.is_transposed = False
        path = "down_proj"
    else:
        members = [framework.tree({"down_proj": framework.linear(each)}) for each in weights]
        module, path = framework.nn.LayerList(members), "0.down_proj.stack"
    name = "layers.9.mlp.experts"
    return framework.tree({name: module}), f"{name}.{path}"


@pytest.mark.parametrize("method", [*METHODS, "wint2", "w4afp8"], ids=str)
def test_stacks_of_experts(method, framework, rng):
    """Two experts a token; number 3 does not exist. w4a8 and w4afp8 rotate, and wint2 is CCQ."""
    weights = rng.standard_normal((3, 40, 128), np.float32)
    model, path = experts(framework, weights)
    stack = child(qr.quantize(model, method, activations="a16"), path)
    numbers = np.int32([0, 2, 2, 1, 3, 0, 2, 2])

    def run(x, numbers):
        return stack(x, framework.tensor(numbers, "int32"))

    twins = [twin(framework, lambda x, e=e: run(x, np.full(128, e)), 128) for e in range(4)]
    x, g = rng.standard_normal((4, 128), np.float32), rng.standard_normal((8, 40), np.float32)

    def by_twins(x):
        return framework.lib.stack([twins[e](x[p // 2]) for p, e in enumerate(numbers)])

    expected = gradient(framework, by_twins, x, g)
    assert error(gradient(framework, lambda x: run(x, numbers), x, g), expected) < 1e-5


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_whole_models_against_finite_differences(name, rng):
    """This covers routers, experts' biases and column scales."""
    torch = pytest.importorskip("torch")
    options = {"dtype": "float32", "device": "cpu", "activations": "a16", "kv_cache": None}
    model = qr.load(DATA / "checkpoints" / name, attn_implementation="eager", **options)
    x = model.get_input_embeddings()(torch.arange(4)[None]).detach().requires_grad_()
    y = model(inputs_embeds=x).logits
    g = torch.tensor(rng.standard_normal(y.shape, np.float32))
    (dx,) = torch.autograd.grad(y, x, g)
    step = dx / dx.norm() * x.detach().norm() * 1e-3
    ahead, behind = (model(inputs_embeds=x + each).logits.double() for each in (step, -step))
    assert ((ahead - behind) * g).sum().item() / 2 == pytest.approx((dx * step).sum().item(), 1e-3)


def test_multiplying_by_the_weight_itself(framework, rng):
    layer = qr.quantize(framework.linear(rng.standard_normal((32, 64))), "wint4")
    g, x = (rng.standard_normal((5, size), np.float32) for size in (32, 64))
    linear = framework.nn.functional.linear
    found = gradient(framework, lambda x: linear(x, layer.weight), x, g)
    assert error(found, g @ to_numpy(layer.dequantize())) < 1e-6
    assert "weight" not in backend_of(layer).state(layer)
