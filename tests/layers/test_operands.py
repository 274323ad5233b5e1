"""Nothing that a user does to a layer's tensors reaches a kernel with wrong sizes."""

from dataclasses import replace

import numpy as np
import pytest

import qregistry as qr
from support import MOE_MODELS, Framework, error, tiny_model, to_numpy

EMBEDDING = {"quantization": "wint4", "rules": {"embed_tokens": "wint4"}}


def used_layer(framework, rng, spec="wint4"):
    """It has run once, so its buffers have passed the check before they are changed."""
    weight = rng.standard_normal((128, 256), np.float32)
    layer = qr.quantize(
        framework.linear(weight, rng.standard_normal(128, np.float32)), spec, activations="a16"
    )
    x = framework.tensor(rng.standard_normal((2, 256), np.float32))
    layer(x)
    return layer, x


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def used(torch, rng):
    return used_layer(Framework("torch"), rng)


def strided(tensor):
    return tensor.mT.contiguous().mT


DAMAGE = {
    "assigned": (lambda layer: setattr(layer, "codes", layer.codes[:1]), "shape"),
    "data": (lambda layer: setattr(layer.codes, "data", layer.codes[:1]), "shape"),
    "resized": (lambda layer: layer.codes.resize_(0), "shape"),
    "freed": (lambda layer: layer.codes.untyped_storage().resize_(0), "no values"),
    "shrunk": (lambda layer: layer.codes.untyped_storage().resize_(64), "no values"),
    "cast": (lambda layer: setattr(layer.codes, "data", layer.codes.half()), "float16, not int16"),
    "strided": (lambda layer: setattr(layer, "codes", strided(layer.codes)), "contiguous"),
    "meta": (lambda layer: setattr(layer, "scales", layer.scales.to("meta")), "meta"),
    "none": (lambda layer: setattr(layer, "zeros", None), "missing"),
    "no codes": (lambda layer: setattr(layer, "codes", None), "missing"),
}


@pytest.mark.parametrize("how", DAMAGE)
def test_damaged_torch_buffers_are_refused_on_every_path(torch, used, how):
    from qregistry_torch_core.fusion import PROJECTIONS

    layer, x = used
    layer.codes = layer.codes.clone()  # so that its storage can be resized
    layer(x)
    damage, message = DAMAGE[how]
    damage(layer)
    calls = [
        torch.no_grad()(lambda: layer(x)),
        layer.dequantize,
        lambda: PROJECTIONS.matmuls([layer], x),
    ]
    if message != "missing":
        calls.append(lambda: layer(x))  # with gradients, by the operator
    for call in calls:
        with pytest.raises(qr.QuantizationError, match=message):
            call()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda layer: setattr(layer, "codes", layer.codes[:1]), "shape"),
        (lambda layer: layer.codes._clear_data(), "no values"),
        (lambda layer: layer.scales._clear(), "shape"),
        (lambda layer: setattr(layer, "scales", layer.scales.astype("float32")), "not int16"),
        (lambda layer: setattr(layer, "codes", strided(layer.codes)), "contiguous"),
        (lambda layer: layer.bias._clear_data(), "bias"),
    ],
)
def test_damaged_paddle_buffers_are_refused(rng, damage, message):
    layer, x = used_layer(Framework("paddle"), rng)
    damage(layer)
    with pytest.raises(qr.QuantizationError, match=message):
        layer(x)


@pytest.mark.parametrize("learning", [False, True])
@pytest.mark.parametrize("shape", [(5,), (129,), (128, 1)])
def test_a_bias_of_another_shape_is_refused(framework, rng, shape, learning):
    layer, x = used_layer(framework, rng)
    layer.bias = framework.nn.Parameter(framework.lib.ones(shape))
    with (
        framework.lib.set_grad_enabled(learning),
        pytest.raises(qr.QuantizationError, match=r"bias of the shape \[128\]"),
    ):
        layer(x)


def test_a_strided_bias_or_one_that_is_no_parameter_is_added(framework, rng):
    layer, x = used_layer(framework, rng)
    del layer.bias
    layer.bias = framework.tensor(np.arange(256))[::2]
    assert (
        error(layer(x), to_numpy(x) @ to_numpy(layer.dequantize()).T + np.arange(256)[::2]) < 1e-6
    )


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.half(), "float16, not int16"),
        (lambda t: t.long(), "int64, not int16"),
        (lambda t: t.to("meta"), "meta"),
    ],
)
def test_a_damaged_state_dict_is_refused_and_changes_nothing(torch, used, change, message, assign):
    layer, x = used
    y, state = layer(x), {name: t.clone().zero_() for name, t in layer.state_dict().items()}
    with pytest.raises(qr.QuantizationError, match=f"scales .*{message}"):
        layer.load_state_dict(state | {"scales": change(state["scales"])}, assign=assign)
    assert torch.equal(layer(x), y)


def test_a_strided_state_dict_loads_rightly(framework, rng):
    (layer, x), (other, _) = used_layer(framework, rng), used_layer(framework, rng)
    state = {k: strided(t) if t.ndim > 1 else t for k, t in other.state_dict().items()}
    layer.load_state_dict(state, assign=True)
    np.testing.assert_array_equal(to_numpy(layer(x)), to_numpy(other(x)))


def test_another_scheme_is_refused_even_when_loading_is_not_strict(framework, rng):
    layer, x = used_layer(framework, rng, "wint8")
    other, _ = used_layer(framework, rng, "wfp8afp8")
    y = to_numpy(layer(x))
    with pytest.raises((RuntimeError, qr.QuantizationError), match="scheme mismatch"):
        layer.load_state_dict(other.state_dict(), strict=False)
    np.testing.assert_array_equal(to_numpy(layer(x)), y)


def test_paddle_checks_a_whole_state_dict_before_it_changes_a_layer(rng, tmp_path):
    framework = Framework("paddle")
    (layer, x), (other, _) = used_layer(framework, rng), used_layer(framework, rng)
    model, y = framework.tree({"fc": layer}), to_numpy(layer(x))
    path = str(tmp_path / "model.pdparams")
    framework.lib.save(framework.tree({"fc": other}).state_dict(), path)
    state = framework.lib.load(path, return_numpy=True)
    scales = state["fc.scales"]
    for damaged, message in (
        (scales.astype("float32"), "not int16"),
        (scales[:1], "size mismatch"),
    ):
        with pytest.raises(qr.QuantizationError, match=message):
            model.set_state_dict(state | {"fc.scales": damaged})
    np.testing.assert_array_equal(to_numpy(layer(x)), y)
    model.set_state_dict(state)
    np.testing.assert_array_equal(to_numpy(layer(x)), to_numpy(other(x)))


def test_column_numbers_stay_inside_the_input(torch, rng):
    spec = {"quantization": "block_wise_fp8", "weight_block_size": [24, 40]}
    layer, x = used_layer(Framework("torch"), rng, spec)
    y, state = layer(x), layer.state_dict()
    with pytest.raises(qr.QuantizationError, match="columns outside"):
        layer.load_state_dict(state | {"columns": state["columns"] + 256})
    assert torch.equal(layer.to_empty(device="cpu").columns, state["columns"])
    assert not layer.to("meta").to_empty(device="cpu").columns.any()
    layer.load_state_dict(state)
    assert torch.equal(layer(x), y)


def test_functional_call_and_compiled_graphs_check_their_tensors(torch, used):
    layer, x = used
    with pytest.raises(qr.QuantizationError, match="shape"):
        torch.func.functional_call(layer, {"scales": layer.scales[:1]}, x)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(x), layer(x))
    layer.codes = layer.codes[:1]
    with pytest.raises(qr.QuantizationError, match="shape"):
        compiled(x)


def test_the_operators_check_their_arguments(torch, used):
    layer, x = used
    ops, buffers, spec = torch.ops.qregistry, layer.packed(), layer.quant_method.spec
    for call in (
        lambda: ops.linear(x[:, :9], buffers, None, None, spec, "a16"),
        lambda: ops.linear(x, buffers[1:], None, None, spec, "a16"),
        lambda: ops.linear(x, buffers, x[0], None, spec, "a16"),
        lambda: ops.linear(x, buffers, None, torch.zeros(2, dtype=torch.int32), spec, "a16"),
        lambda: ops.input_gradient(x, buffers, None, spec),
        lambda: ops.rows(torch.tensor([1]), [buffers[0][:1], *buffers[1:]], spec),
    ):
        with pytest.raises(qr.QuantizationError):
            call()
    found = ops.linear(x, buffers, layer.bias.double(), None, spec, "a16")
    assert torch.equal(found, layer(x))


def test_experts_check_their_biases_and_numbers(torch):
    model = qr.quantize(tiny_model("gpt_oss", **MOE_MODELS["gpt_oss"]), "wint4")
    experts, x = model.model.layers[0].mlp.experts, torch.ones(2, 128)
    with pytest.raises(qr.QuantizationError, match="expert numbers"):
        experts.down_proj(x, None)
    experts.down_proj_bias.data = experts.down_proj_bias[:2]
    with torch.no_grad(), pytest.raises(qr.QuantizationError, match=r"shape \[4, 128\]"):
        model(torch.tensor([[3, 4]]))


def test_fused_layers_check_each_bias(torch, used):
    from qregistry_torch_core.fusion import PROJECTIONS

    layer, x = used
    layer.bias.data = layer.bias[:5]
    with pytest.raises(qr.QuantizationError, match="bias"):
        PROJECTIONS.matmuls([layer], x)


@pytest.mark.parametrize(
    ("ids", "dtype", "message"),
    [([64], "int64", "outside"), ([3, -1], "int32", "outside"), ([1.5], "float32", "integer")],
)
def test_an_embedding_refuses_bad_ids(framework, ids, dtype, message):
    model = qr.quantize(framework.tree({"embed_tokens": framework.nn.Embedding(64, 32)}), EMBEDDING)
    with pytest.raises(qr.QuantizationError, match=message):
        model.embed_tokens(framework.tensor(ids, dtype))


@pytest.mark.parametrize(
    "spec",
    [
        *("wint4", "wint8", "nvfp4", "mxfp4", "tensor_wise_fp8", "block_wise_fp8", "w4a8"),
        {"quantization": "block_wise_fp8", "weight_block_size": [24, 40]},
    ],
    ids=str,
)
def test_looked_up_rows_are_the_dequantized_ones(torch, rng, spec):
    layer, _ = used_layer(Framework("torch"), rng, spec)
    ids = torch.tensor([127, 0, 65, 0])
    rows = torch.ops.qregistry.rows(ids, layer.packed(), layer.quant_method.spec)
    assert torch.equal(rows, layer.dequantize()[ids])


def test_looked_up_rows_follow_activation_order_rotation_and_column_scales(torch, rng):
    layer, _ = used_layer(Framework("torch"), rng)
    method = layer.quant_method
    scheme = replace(method.scheme, permuted=True, hadamard=32, column_scale=True)
    weight = replace(
        method.weight(layer),
        scheme=scheme,
        group_index=rng.integers(0, 2, 256, np.int32),
        column_scale=rng.random(256, np.float32),
    )
    method.store(layer, weight)
    rows = torch.ops.qregistry.rows(torch.arange(128), layer.packed(), method.spec)
    assert error(rows, weight.effective()) < 1e-6
