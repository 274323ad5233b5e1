"""`quantize(..., calibration=...)` on models that users build, in both frameworks."""

import numpy as np
import pytest

import qregistry as qr
from qregistry.backend import backend_of, get_backend
from qregistry.loading.state import quantized_layers
from support import Framework, child, error, to_numpy

WIDTH = 64
PLAIN_FP8 = {"quantization": "tensor_wise_fp8", "algorithm": "rtn"}


def network(framework, style="plain", depth=3):
    """Residual blocks whose norms make a few loud channels. `style` names a trap."""
    rng, nn = np.random.default_rng(1), framework.nn
    base, listed = (
        (nn.Module, nn.ModuleList) if framework.name == "torch" else (nn.Layer, nn.LayerList)
    )

    def linear(n, k):
        return framework.linear(rng.normal(size=(n, k)) / k**0.5, rng.normal(size=n) / 9)

    class Block(base):
        def __init__(self):
            super().__init__()
            self.norm, self.fc1, self.fc2 = (
                nn.LayerNorm(WIDTH),
                linear(96, WIDTH),
                linear(WIDTH, 96),
            )
            backend_of(self).write(self.norm.weight, np.where(np.arange(WIDTH) % 16, 0.2, 5.0))
            backend_of(self).write(self.norm.bias, rng.normal(size=WIDTH) / 9)

        def forward(self, x):
            normed = self.norm(x)
            branch = self.fc2(nn.functional.relu(self.fc1(normed)))
            return (normed if style == "post-norm" else x) + branch

    class Network(base):
        def __init__(self):
            super().__init__()
            self.blocks, self.fc = listed([Block() for _ in range(depth)]), linear(32, WIDTH)

        def forward(self, x, gain=1.0, attention_mask=None):
            x = first = self.blocks[0](x * gain)
            for block in [*self.blocks][1:] * (2 if style == "loop" else 1):
                x = block(x + first if style == "skip" else x)
            return self.fc(x)

    return Network()


def stored(layer):
    return layer.quant_method.weight(layer)


def snapshot(model):
    return {name: to_numpy(t).tobytes() for name, t in backend_of(model).state(model).items()}


@pytest.fixture
def batches(framework, correlated):
    return [framework.tensor(correlated(256, WIDTH).reshape(4, 64, WIDTH)) for _ in range(3)]


@pytest.mark.parametrize(
    ("spec", "largest"),
    [("tensor_wise_fp8", 448), ("nvfp4", 6 * 448)],
)
def test_a_static_scale_is_the_largest_input_over_the_largest_code(framework, rng, spec, largest):
    x, weight = rng.normal(size=(3, 8, WIDTH)).astype(np.float32), rng.normal(size=(32, WIDTH))
    flag = {"quantization": spec, "algorithm": "rtn"}
    layer = qr.quantize(framework.linear(weight), flag, list(x))
    plain = qr.quantize(framework.linear(weight), flag)
    np.testing.assert_array_equal(stored(layer).values(), stored(plain).values())
    assert layer.quant_method.scheme.input.static
    assert stored(layer).input_scale == pytest.approx(np.abs(x).max() / largest, rel=1e-6)


def test_calibration_that_can_change_nothing_says_so(framework, batches):
    spec = {"quantization": "wint4", "algorithm": "rtn"}
    with pytest.warns(qr.QuantizationWarning, match="changes nothing"):
        model = qr.quantize(network(framework), spec, batches)
    assert snapshot(model) == snapshot(qr.quantize(network(framework), spec))


def test_moments_that_do_not_fit_are_gathered_in_several_passes(framework, batches, monkeypatch):
    runs = []

    def run(model):
        runs.append(model(batches[0]))

    whole = qr.quantize(network(framework), "wint4", run)
    monkeypatch.setattr("qregistry.calibration.run.HESSIAN_BYTES", 4 * (96**2 + WIDTH**2))
    assert snapshot(qr.quantize(network(framework), "wint4", run)) == snapshot(whole)
    assert len(runs) == 1 + 4


def test_nothing_is_folded_that_a_block_or_an_idle_layer_also_reads(framework, rng, batches):
    model = network(framework)
    model.norm, model.side_proj = network(framework).blocks[0].norm, network(framework).fc
    model.blocks[0].image_proj = framework.linear(rng.normal(size=(8, WIDTH)))
    inner, norms = model.forward, (model.norm, model.blocks[0].norm, model.blocks[1].norm)
    model.forward = lambda x: model.side_proj(normed := model.norm(x)) + inner(normed)
    before = [to_numpy(norm.weight) for norm in norms]
    qr.quantize(model, {"quantization": "w8a8", "skip": "image_proj"}, batches)
    changed = [error(norm.weight, old) > 0 for norm, old in zip(norms, before, strict=True)]
    assert changed == [False, False, True]


@pytest.mark.parametrize("style", ["plain", "skip", "loop"])
def test_every_layer_sees_the_float_models_inputs(framework, batches, style):
    model, twin, peaks = network(framework, style), network(framework, style), {}
    for slot in backend_of(twin).slots(twin):

        def note(_, args, name=slot.name):
            peaks[name] = max(peaks.get(name, 0), np.abs(to_numpy(args[0])).max())

        slot.open().register_forward_pre_hook(note)
    for batch in batches:
        twin(batch)
    qr.quantize(model, "tensor_wise_fp8", {"data": batches, "scaling": "none"})
    found = {name: stored(layer).input_scale[0] * 448 for name, layer in quantized_layers(model)}
    assert found == pytest.approx(peaks, rel=1e-5)


def test_batches_come_in_any_form(framework, batches):
    x = batches[0]
    forms = [
        [(x, 3.0)],
        [[x, 3.0]],
        {"x": x, "gain": 3.0},
        iter([{"x": to_numpy(x), "gain": 3.0}]),
        [lambda model: model(x, 3.0)],
        x * 3.0,
    ]
    first, *others = (snapshot(qr.quantize(network(framework), PLAIN_FP8, f)) for f in forms)
    assert all(other == first for other in others)
    assert first != snapshot(qr.quantize(network(framework), PLAIN_FP8, x))


def test_padding_is_left_out(framework, batches):
    x = to_numpy(batches[0])
    padded = np.concatenate([x, 9 * x[..., ::-1]], axis=1)
    mask = np.arange(128)[None].repeat(4, 0) < 64
    masked = qr.quantize(network(framework), PLAIN_FP8, {"x": padded, "attention_mask": mask})
    assert stored(masked.fc).input_scale == pytest.approx(
        stored(qr.quantize(network(framework), PLAIN_FP8, x).fc).input_scale
    )


@pytest.mark.parametrize(
    "spec",
    [
        "wint4",
        "w8a8",
        "w4a8",
        "nvfp4",
        "mxfp4",
        {"quantization": "w8a8", "activation_scheme": "static"},
    ],
    ids=str,
)
@pytest.mark.parametrize("style", ["plain", "post-norm"])
def test_calibration_lowers_the_error(framework, batches, spec, style):
    *seen, x = batches
    expected = network(framework, style)(x)
    plain = qr.quantize(network(framework, style), spec, activations="a16")
    tuned = qr.quantize(network(framework, style), spec, seen, activations="a16")
    assert error(tuned(x), expected) < 0.8 * error(plain(x), expected)
    for _, layer in quantized_layers(tuned):
        assert not layer.quant_method.scheme.column_scale and not layer.quant_method.scheme.permuted


@pytest.mark.parametrize("style", ["plain", "post-norm"])
def test_factors_are_folded_only_where_that_is_exact(framework, batches, style):
    *seen, x = batches
    original, errors = network(framework, style), {}
    spec = {"quantization": "w8a8", "skip": "fc"}  # it reads the residual sum, which has no source
    for scaling in ("none", "fold", "all"):
        options = {"data": seen, "scaling": scaling, "rounding": "nearest"}
        model = qr.quantize(network(framework, style), spec, options, activations="native")
        folded = error(model.blocks[0].norm.weight, original.blocks[0].norm.weight) > 0
        assert folded == (style == "plain" and scaling != "none")
        kept = model.blocks[0].fc1.quant_method.scheme.column_scale
        assert kept == (style == "post-norm" and scaling == "all")
        errors[scaling] = error(model(x), original(x))
    assert errors["all"] < 0.7 * errors["none"] < 0.05
    assert errors["fold"] < (0.7 if style == "plain" else 1.05) * errors["none"]


def test_a_plain_sequence_of_layers_is_folded_too(framework, batches):
    block = network(framework).blocks[0]
    model = framework.nn.Sequential(block.norm, block.fc1, framework.nn.ReLU(), block.fc2)
    expected, before = model(batches[0]), to_numpy(block.norm.weight)
    qr.quantize(model, "w8a8", batches[1:], "native")
    assert error(block.norm.weight, before) > 0.1 and error(model(batches[0]), expected) < 0.01


@pytest.mark.parametrize("reloaded", [False, True], ids=["live", "reloaded"])
def test_new_weights_are_folded_like_the_old(framework, batches, reloaded, tmp_path):
    *seen, x = batches
    original, spec = network(framework), {"quantization": "w8a8", "activation_scheme": "static"}
    model, state = qr.quantize(network(framework), spec, seen, "native"), original.state_dict()
    before = error(model(x), original(x))
    if reloaded:
        qr.save(model, tmp_path / "out")
        model = qr.load_weights(network(framework), tmp_path / "out", activations="native")
    for part in ("norm", "fc1", "fc2"):
        qr.update_weights(model, {name: t for name, t in state.items() if part in name})
        assert error(model(x), original(x)) < 1.3 * before


def test_both_backends_agree(correlated):
    x, found = correlated(512, WIDTH), []
    for framework in map(Framework, ("torch", "paddle")):
        model = qr.quantize(network(framework, depth=1), "wint4", x)
        found.append(stored(model.blocks[0].fc1).codes)
    assert (found[0] == found[1]).mean() > 0.98  # their float products differ in the last bits


def test_one_block_at_a_time_is_on_the_device(framework, batches, monkeypatch):
    model, events = network(framework), []
    backend = get_backend(framework.name)
    device, move = backend.on_device("cpu"), backend.move

    def watch(thing, like):
        if not backend.is_tensor(thing):
            number = [*model.blocks].index(thing)
            events.append((number, like is device, any(quantized_layers(thing))))
        return move(thing, like)

    monkeypatch.setattr(backend, "on_device", lambda name: device)
    monkeypatch.setattr(backend, "move", watch)
    qr.quantize(model, "wint4", {"data": batches, "device": "cpu"})
    assert events == [(n, *state) for n in range(3) for state in ((True, False), (False, True))]
    assert snapshot(model) == snapshot(qr.quantize(network(framework), "wint4", batches))


@pytest.mark.gpu
def test_a_model_on_the_cpu_is_calibrated_on_the_gpu(correlated):
    framework = Framework("torch")
    seen, x = (framework.tensor(correlated(1024, WIDTH)) for _ in range(2))
    there, here, original = (network(framework, depth=1) for _ in range(3))
    qr.quantize(there, "wint4", {"data": seen, "device": "cuda"})
    qr.quantize(here, "wint4", seen)
    expected = original(x)
    assert error(there(x), expected) == pytest.approx(error(here(x), expected), rel=0.15)


def test_a_rotated_layer_is_calibrated_on_rotated_inputs(framework, rng, correlated):
    weight, seen, x = rng.normal(size=(32, WIDTH)), correlated(1024, WIDTH), correlated(64, WIDTH)
    spec = {"quantization": "tensor_wise_fp8", "hadamard_block_size": 32}
    layer, plain = (qr.quantize(framework.linear(weight), spec, data) for data in (seen, None))
    signs = np.array([[(-1) ** (i & j).bit_count() for i in range(32)] for j in range(32)])
    peak = np.abs(seen.reshape(-1, 32) @ signs / 32**0.5).max()
    assert stored(layer).input_scale == pytest.approx(peak / 448, rel=1e-5)
    tensor, expected = framework.tensor(x), x @ weight.T
    assert error(layer(tensor), expected) < 0.7 * error(plain(tensor), expected)


def test_massive_first_tokens_do_not_spoil_the_others(framework, rng, correlated):
    weight, seen, x = rng.normal(size=(32, 256)), correlated(2048, 256), correlated(256, 256)
    massive = seen.copy()
    massive[::256, 5::40] = 3e4 * rng.normal(size=7) + 3e3 * rng.normal(size=(8, 7))
    calm, loud = (
        qr.quantize(framework.linear(weight), "mxfp4", {"data": data, "scaling": "all"})
        for data in (seen, massive)
    )
    tensor, expected = framework.tensor(x), x @ weight.T
    assert error(loud(tensor), expected) < 1.15 * error(calm(tensor), expected)


def test_a_layer_that_no_batch_reaches_is_reported(framework, rng, batches):
    model = network(framework)
    model.spare_proj = framework.linear(rng.normal(size=(8, WIDTH)))
    with pytest.warns(qr.QuantizationWarning, match="no batch reached.*spare_proj"):
        qr.quantize(model, "tensor_wise_fp8", batches)
    assert not model.spare_proj.quant_method.scheme.input.static
    assert model.fc.quant_method.scheme.input.static and model.training and model.fc.training


def test_inputs_that_are_all_zero_give_finite_weights(framework, rng):
    weight, x = rng.normal(size=(32, WIDTH)), rng.normal(size=(4, WIDTH))
    options = {"data": np.zeros((3, WIDTH), np.float32), "scaling": "all"}
    layer = qr.quantize(framework.linear(weight), "nvfp4", options)
    assert error(layer(framework.tensor(x)), x @ weight.T) < 0.15


@pytest.mark.parametrize(
    ("calibration", "message"),
    [
        ([], "no batches"),
        ([np.ones((0, WIDTH), np.float32)], "batches are empty"),
        ("self", "takes no text"),
        ({"data": "self", "token": 3}, "Did you mean 'tokens'"),
        ({"rounding": "awq"}, "rounding"),
        ({"data": np.ones((1, WIDTH), np.float32), "device": "nowhere"}, "device nowhere"),
        ([np.ones((2, WIDTH), np.float32), np.ones((2, 7), np.float32)], "batch 1: .*does not run"),
        ([np.ones((2, WIDTH), np.float32), np.full((2, WIDTH), np.nan, np.float32)], "NaN"),
        ([{"y": 1}], "batch 0: .*does not run"),
    ],
)
def test_bad_calibration_is_refused_and_changes_nothing(framework, calibration, message):
    model = network(framework)
    before = snapshot(model)
    with pytest.raises(qr.QuantizationError, match=message):
        qr.quantize(model, "wint4", calibration)
    assert snapshot(model) == before and model.training
    assert not any("forward" in vars(module) for _, module in backend_of(model).modules(model))


def test_a_list_of_experts_shares_one_input_range(framework, rng, correlated):
    nn, weights = framework.nn, rng.normal(size=(3, 32, WIDTH))
    listed = nn.ModuleList if framework.name == "torch" else nn.LayerList
    members = [framework.tree({"up_proj": framework.linear(weight)}) for weight in weights]
    model, x = framework.tree({"mlp.experts": listed(members)}), correlated(256, WIDTH)

    def run(_):
        members[0].up_proj(framework.tensor(x))
        members[2].up_proj(framework.tensor(2 * x))

    if framework.name == "torch":  # there each expert is a layer of its own
        with pytest.warns(qr.QuantizationWarning, match="experts.1.up_proj"):
            qr.quantize(model, "nvfp4", run)
    else:
        stack = child(qr.quantize(model, "nvfp4", run), "mlp.experts.0.up_proj.stack")
        scales = [stack.quant_method.weight(stack, e).input_scale[0] for e in range(3)]
        assert scales == pytest.approx([2 * np.abs(x).max() / 2688] * 3)
    errors = [
        error(m.up_proj(framework.tensor(x)), x @ w.T)
        for m, w in zip(members, weights, strict=True)
    ]
    assert max(errors[0], errors[2]) < 0.7 * errors[1] < 0.1


@pytest.mark.gpu
def test_paddle_calibrates_and_updates_on_the_gpu(correlated, request):
    framework, x = Framework("paddle"), correlated(256, WIDTH)
    expected = qr.quantize(network(framework, depth=1), "wint4", x)
    request.getfixturevalue("paddle_gpu")
    model, original = (network(framework, depth=1) for _ in range(2))
    qr.quantize(model, "wint4", x)
    assert error(model.fc.dequantize(), expected.fc.dequantize()) < 0.05
    qr.update_weights(model, original.state_dict())
    assert error(model.blocks[0].norm.weight, expected.blocks[0].norm.weight) < 1e-3
