"""Trainable layers on both backends."""

import copy
import pickle

import numpy as np
import pytest

import qregistry as qr
from qregistry.backend import backend_of
from qregistry.training import QuantizeRecipe, prepare, read_recipe, trainable_layers
from support import DATA, Framework, child, error, read_tensors, tiny_model, to_numpy

VECTORS = read_tensors(DATA / "vectors" / "nvfp4_training.safetensors")
X, W, G = (VECTORS[f"linear/{name}"] for name in "xwg")
RECIPES = [recipe.value for recipe in QuantizeRecipe][1:]


def learn(tensor, on=True):
    tensor.requires_grad = on  # Paddle has this spelling too
    return tensor


def passes(framework, layer, x, g, dtype="float32", call=None):
    """y, dx and dw as numpy, with dw as [out, in]."""
    x = learn(framework.tensor(x, dtype))
    y = (call or layer)(x)
    y.backward(framework.tensor(g, backend_of(y).dtype(y)))
    dw = to_numpy(layer.weight.grad)
    return to_numpy(y), to_numpy(x.grad), dw.T if backend_of(layer).is_transposed(layer) else dw


def assert_reference(found, recipe):
    for name, array in zip(("y", "dx", "dw"), found, strict=True):
        expected = VECTORS[f"linear/{recipe}/{name}"]
        assert abs(array - expected).max() <= 1e-5 * abs(expected).max(), name


@pytest.mark.parametrize("recipe", RECIPES)
def test_products_match_the_reference(framework, recipe):
    assert_reference(passes(framework, prepare(framework.linear(W), recipe), X, G), recipe)


def test_conv1d_matches_the_reference():
    framework, utils = Framework("torch"), pytest.importorskip("transformers.pytorch_utils")
    layer = utils.Conv1D(*W.shape)
    layer.weight.data = framework.tensor(W.T.copy())
    assert_reference(passes(framework, prepare(layer, 960109), X, G), "nvfp4_ref_rht_only")


def test_bias_and_leading_axes(framework, rng):
    bias = rng.standard_normal(32, np.float32)
    layer = prepare(framework.linear(W, bias), 9003)
    y, dx, dw = passes(framework, layer, X.reshape(4, 16, 96), G.reshape(4, 16, 32))
    assert_reference((y.reshape(64, 32) - bias, dx.reshape(64, 96), dw), RECIPES[-1])
    assert error(layer.bias.grad, G.sum(0)) < 1e-6


@pytest.mark.parametrize("recipe", [*RECIPES, {"recipe": "mxfp4", "g_quantizer": {"with_rht": 1}}])
@pytest.mark.parametrize(("m", "n", "k"), [(1, 1, 1), (7, 19, 33), (50, 32, 41)])
def test_any_shape_is_the_zero_padded_layer(framework, recipe, m, n, k):
    def run(*arrays):
        return passes(framework, prepare(framework.linear(arrays[0]), recipe), *arrays[1:])

    small = W[:n, :k], X[:m, :k], G[:m, :n]
    padded = [np.pad(a, [(0, 64 - side) for side in a.shape]) for a in small]
    for found, whole in zip(run(*small), run(*padded), strict=True):
        assert error(found, whole[: found.shape[0], : found.shape[1]]) < 1e-6


def test_mxfp4_products_are_near_float(framework, rng):
    x, g = (rng.standard_normal(a.shape, np.float32) for a in (X, G))
    found = passes(framework, prepare(framework.linear(W), "mxfp4"), x, g)
    for array, exact in zip(found, (x @ W.T, g @ W, g.T @ x), strict=True):
        assert 0.05 < error(array, exact) < 0.25


def test_no_tokens(framework):
    layer = prepare(framework.linear(W, W[:, 0]), "nvfp4")
    y, dx, dw = passes(framework, layer, X[:0], G[:0])
    assert y.shape == (0, 32) and dx.shape == (0, 96) and not dw.any()


def test_operands_without_a_quantizer_stay_float(framework):
    layer = prepare(framework.linear(W), {"w_quantizer": {"quant_tile_shape": [16, 16]}})
    weight = to_numpy(layer(framework.tensor(np.eye(96, dtype=np.float32)))).T
    assert 0.05 < error(weight, W) < 0.15
    found = passes(framework, layer, X, G)
    for array, exact in zip(found, (X @ weight.T, G @ weight, G.T @ X), strict=True):
        assert error(array, exact) < 1e-6
    layer = prepare(framework.linear(W), {"g_quantizer": {}})
    assert error(passes(framework, layer, X, G)[0], X @ W.T) < 1e-6


def test_frozen_inputs_weights_and_biases(framework):
    for frozen in ("x", "weight", "bias"):
        layer = prepare(framework.linear(W, W[:, 0]), 6010)
        tensors = {"x": learn(framework.tensor(X)), "weight": layer.weight, "bias": layer.bias}
        learn(tensors[frozen], False)
        layer(tensors["x"]).backward(framework.tensor(G))
        assert [name for name, tensor in tensors.items() if tensor.grad is None] == [frozen]


def test_output_types(framework):
    recipe = {"recipe": 6010, "mm_fprop": {"out_dtype": framework.lib.float16}}
    layer = prepare(framework.linear(W), recipe | {"mm_wgrad": {"out_dtype": "float16"}})
    y, _, dw = passes(framework, layer, X, G)
    assert np.array_equal(y, y.astype("f2")) and np.array_equal(dw, dw.astype("f2"))
    assert error(y, VECTORS["linear/nvfp4_ref/y"]) < 1e-3


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_rounds_once(framework, dtype):
    x, w, g = (to_numpy(framework.tensor(a, dtype)) for a in (X, W, G))
    wide = passes(framework, prepare(framework.linear(w), 9002), x, g)
    found = passes(framework, prepare(framework.linear(w, dtype=dtype), 9002), x, g, dtype)
    for array, exact in zip(found, wide, strict=True):
        assert np.array_equal(array, to_numpy(framework.tensor(exact, dtype)))


def test_autocast_casts_the_input_and_keeps_the_weight(framework, monkeypatch):
    layer, lib = prepare(framework.linear(W), 9003), framework.lib
    expected = passes(framework, copy.deepcopy(layer), X, G, "bfloat16")
    if framework.name == "paddle":  # its autocast does not start without a GPU
        monkeypatch.setattr(lib.amp, "is_autocast_enabled", lambda: True)
        monkeypatch.setattr(lib.amp, "get_autocast_dtype", lambda: "bfloat16")
        found = passes(framework, layer, X, G)
    else:
        with lib.autocast("cpu", lib.bfloat16):
            found = passes(framework, layer, X, G)
    assert all(map(np.array_equal, found, expected))
    assert layer.weight.grad.dtype == lib.float32


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_no_bit(framework, reentrant):
    if framework.name == "torch":
        from torch.utils.checkpoint import checkpoint
    else:
        from paddle.distributed.fleet.utils import recompute as checkpoint
    plain, again = (prepare(framework.linear(W, W[:, 0]), "nvfp4") for _ in range(2))
    options = {"use_reentrant": reentrant, "preserve_rng_state": False}
    found = passes(framework, again, X, G, call=lambda x: checkpoint(again, x, **options))
    assert all(map(np.array_equal, found, passes(framework, plain, X, G)))


def test_only_packed_copies_are_saved(framework):
    sizes, lib = [], framework.lib

    def note(tensor):
        sizes.append(backend_of(tensor).array(tensor).nbytes)
        return tensor

    hooks = lib.autograd.graph if framework.name == "torch" else lib.autograd
    layer, x = prepare(framework.linear(W), "nvfp4"), learn(framework.tensor(X))
    with hooks.saved_tensors_hooks(note, lambda tensor: tensor):
        layer(x)
    assert sum(sizes) == (X.size + W.size) * 4.5 / 8 + 2 * 4


def test_stochastic_gradients_follow_the_seed_and_average_out(framework):
    def dx(layer):
        return passes(framework, layer, X, G)[1]

    recipe = {"g_quantizer": {"stochastic_rounding": True}}
    layer, same, other = (prepare(framework.linear(W), recipe, seed) for seed in (1, 1, 2))
    draws = [dx(layer) for _ in range(100)]
    assert np.array_equal(draws[0], dx(same)) and not np.array_equal(draws[0], dx(other))
    assert error(np.mean(draws, axis=0), G @ W) < 1.3 * error(draws[0], G @ W) / 100**0.5


def test_overflow_reaches_the_gradients(framework):
    g = G.copy()
    g[0, 0] = np.inf
    for recipe in ("nvfp4", "mxfp4"):
        _, dx, dw = passes(framework, prepare(framework.linear(W), recipe), X, g)
        assert not np.isfinite(dx).all() and not np.isfinite(dw).all()


def blocks(framework):
    names = [f"{side}.{i}.{leaf}" for side, i in ("a0", "a1", "a2", "b0") for leaf in ("q", "fc")]
    return framework.tree({name: framework.linear(W) for name in (*names, "lm_head", "a.0.gate")})


def prepared(model):
    return {name: layer.matmuls.params for name, layer in trainable_layers(model)}


def test_overrides_by_number_and_name(framework):
    recipe = {"recipe": 6010, "layers": {-1: "skip", 1: 9003}, "rules": {"a.1.fc": "mxfp4"}}
    found = prepared(prepare(blocks(framework), recipe))
    assert list(found) == ["a.0.q", "a.0.fc", "a.1.q", "a.1.fc"]
    assert (found["a.1.q"], found["a.1.fc"]) == (read_recipe(9003), read_recipe("mxfp4"))
    found = prepared(prepare(blocks(framework), {"rules": {"lm_head": 6010, "a.0": 6010}}))
    assert set(found) == {"lm_head", "a.0.q", "a.0.fc"}
    with pytest.warns(qr.QuantizationWarning, match="match no layer: up_proj, block 3"):
        prepare(
            blocks(framework), {"recipe": 6010, "layers": {3: 9002}, "rules": {"up_proj": None}}
        )


def test_parameters_stay_and_float_comes_back(framework):
    model = blocks(framework)
    layer, state = child(model, "a.0.q"), dict(backend_of(model).state(model))
    prepare(prepare(model, 6010), 9003)
    after = backend_of(model).state(model)
    assert list(after) == list(state) and all(after[name] is state[name] for name in state)
    assert isinstance(layer, framework.nn.Linear) and "w NVFP4 16x16" in repr(layer)
    assert_reference(passes(framework, copy.deepcopy(layer), X, G), RECIPES[-1])
    prepare(model, "non_quantize")
    assert type(layer) is framework.nn.Linear and error(layer(framework.tensor(X)), X @ W.T) < 1e-6


def test_errors_change_nothing(framework):
    model = prepare(framework.tree({n: framework.linear(W) for n in ("fc", "qkv_proj")}), 6010)
    before = prepared(model)
    with pytest.raises(qr.QuantizationError, match="qkv_proj fuses"):
        prepare(model, {"recipe": 9003, "rules": {"q_proj": "skip"}})
    with pytest.raises(qr.QuantizationError, match="a seed"):
        prepare(model, 9003, seed=-1)
    assert prepared(model) == before
    with pytest.raises(qr.QuantizationError, match="width 96"):
        model.fc(framework.tensor(G))
    with pytest.raises(qr.QuantizationError, match="input is float64"):
        model.fc(framework.tensor(X, "float64"))


def test_layers_that_cannot_train_are_reported(framework):
    with pytest.warns(qr.QuantizationWarning, match="no float linear layer"):
        prepare(qr.quantize(framework.linear(W), "wint8"), 6010)


def test_stacked_experts_are_reported():
    model = tiny_model("qwen3_moe", num_experts=2, num_experts_per_tok=1, moe_intermediate_size=32)
    with pytest.warns(qr.QuantizationWarning, match="train in float: .*experts.gate_up_proj"):
        prepare(model, 6010)
    prepare(model, {"recipe": 6010, "rules": {"experts": "skip"}})
    assert len(prepared(model)) == 8


def test_an_optimizer_lowers_the_loss(framework):
    layer, lib = prepare(framework.linear(W * 0, W[:, 0]), "nvfp4"), framework.lib
    if framework.name == "torch":
        optimizer = lib.optim.Adam(layer.parameters(), 0.05)
        clear = optimizer.zero_grad
    else:
        optimizer = lib.optimizer.Adam(0.05, parameters=layer.parameters())
        clear = optimizer.clear_grad
    x, losses = np.clip(X, -3, 3), []
    for _ in range(40):
        loss = (
            (layer(framework.tensor(x)) - framework.tensor(x @ (W / W.std()).T / 4)) ** 2
        ).mean()
        loss.backward()
        optimizer.step()
        clear()
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 10


def test_a_transformer_pickles_and_compiles():
    torch = pytest.importorskip("torch")
    model, ids = prepare(tiny_model(num_hidden_layers=1), "nvfp4"), torch.arange(3, 20)[None]
    logits = model(ids).logits
    assert torch.equal(pickle.loads(pickle.dumps(model))(ids).logits, logits)
    mlp, x = model.model.layers[0].mlp, torch.randn(5, 128)
    assert torch.equal(torch.compile(mlp, backend="aot_eager")(x), mlp(x))


def test_torchs_own_encoder_evaluates_as_it_trains():
    torch = pytest.importorskip("torch")
    block = torch.nn.TransformerEncoderLayer(32, 2, 64, dropout=0, batch_first=True)
    model, x = torch.nn.TransformerEncoder(block, 1), torch.randn(2, 5, 32)
    padding = torch.arange(5) >= torch.tensor([[5], [3]])
    with pytest.warns(qr.QuantizationWarning, match="out_proj .its parent never calls it"):
        prepare(model, 6010)
    trained = model(x, src_key_padding_mask=padding)
    with torch.no_grad():
        assert error(model.eval()(x, src_key_padding_mask=padding), trained) < 1e-5
