"""Mixture-of-experts layers, against the float model holding the dequantized weights."""

import copy

import numpy as np
import pytest

import qregistry as qr
from qregistry.config.methods.mixed import CCQ
from qregistry.loading.state import quantized_layers
from qregistry.numerics import elements
from qregistry.numerics.quantizers import quantize_weight
from support import MOE_MODELS, Framework, error, tiny_model, to_numpy

TWO_BITS = {
    "quantization": "wint2",
    "moe_quant_config": {"moe_w4_quant_config": {"quant_end_layer": 0}},
}


def moe(model_type):
    model = tiny_model(model_type, **MOE_MODELS[model_type])
    for name, parameter in model.named_parameters():
        if name.endswith(("proj_bias", "gate.weight")):  # these start at zero
            parameter.data.normal_(0, 0.05)
    return model


def dequantized(float_model, quantized):
    twin = copy.deepcopy(float_model)
    for name, layer in quantized_layers(quantized):
        weight = layer.dequantize()
        if weight.dim() == 2:
            twin.get_submodule(name).weight.data = weight
        else:
            transposed = twin.get_submodule(name.rpartition(".")[0]).is_transposed
            twin.get_parameter(name).data = weight.mT.contiguous() if transposed else weight
    return twin


def logits(model):
    torch = pytest.importorskip("torch")
    with torch.no_grad():
        return model(torch.arange(3, 27).view(2, 12)).logits


@pytest.mark.parametrize(
    ("model_type", "spec"),
    [(model_type, "wint4") for model_type in MOE_MODELS]
    + [("qwen3_moe", s) for s in ("w4afp8", "w4a8", "nvfp4", "block_wise_fp8", "experts_int4")]
    + [("gpt_oss", "mxfp4"), ("mixtral", TWO_BITS), ("qwen3_moe", "wint5")],
    ids=str,
)
def test_experts_are_quantized_in_memory_and_while_loading(model_type, spec, tmp_path):
    model = moe(model_type)
    model.save_pretrained(tmp_path)
    loaded = qr.load(tmp_path, spec, device="cpu", activations="a16")
    in_memory = qr.quantize(copy.deepcopy(model), spec, activations="a16")
    for each in (loaded, in_memory):
        assert not [name for name, p in each.named_parameters() if p.dim() == 3]
        assert [
            name
            for name, _ in each.named_parameters()
            if name.endswith(("gate.weight", "router.weight"))
        ]
        assert error(logits(each), logits(dequantized(model, each))) < 1e-5
    if spec not in ("nvfp4", "block_wise_fp8"):  # stored apart, gate and up share no scale
        assert error(logits(loaded), logits(in_memory)) < 1e-6
    assert error(logits(loaded), logits(model)) < 0.35


def test_the_rewrites_reach_the_layers():
    def schemes(model, spec):
        layers = quantized_layers(qr.quantize(model, spec))
        return {name.removeprefix("model.layers.1."): m.quant_method.scheme for name, m in layers}

    ernie = schemes(moe("ernie4_5_moe"), "wint4")
    assert ernie["mlp.experts.down_proj"].weight.element == "int4"
    assert ernie["mlp.shared_experts.down_proj"].weight.element == "int8"
    rotated = schemes(moe("qwen3_moe"), "w4afp8")
    assert (
        rotated["mlp.experts.down_proj"].hadamard,
        rotated["mlp.experts.gate_up_proj"].hadamard,
    ) == (8, 0)
    assert rotated["self_attn.q_proj"].weight.group == (128, 128)
    with pytest.warns(qr.QuantizationWarning, match='no experts.*"dense_quant_type": "w4afp8"'):
        schemes(tiny_model(), "w4afp8")


def test_image_experts_have_their_own_method():
    block = {"moe_quant_type": "wint4", "image_moe_quant_type": "wint8"}
    config = qr.resolve({"quantization": "mix_quant", **block})
    assert config.scheme_for("layers.1.mlp.text_moe.experts.down_proj").weight.element == "int4"
    assert config.scheme_for("layers.1.mlp.vision_moe.experts.down_proj").weight.element == "int8"


def test_a_rule_may_leave_one_projection_float_but_not_one_expert():
    model = moe("gpt_oss")
    quantized = qr.quantize(
        copy.deepcopy(model),
        {"quantization": "wint4", "skip": "experts.down_proj"},
        activations="a16",
    )
    assert quantized.model.layers[0].mlp.experts.down_proj.dim() == 3
    assert error(logits(quantized), logits(dequantized(model, quantized))) < 1e-5
    with pytest.raises(qr.QuantizationError, match="experts alike"):
        qr.quantize(model, {"quantization": "wint4", "skip": "experts.2"})


def test_a_stack_of_unknown_form_is_reported():
    torch = pytest.importorskip("torch")
    stack = torch.nn.Module()
    stack.w = torch.nn.Parameter(torch.ones(4, 256, 128))
    model = Framework("torch").tree({"experts": stack, "fc": torch.nn.Linear(8, 8)})
    with pytest.warns(qr.QuantizationWarning, match="stay float: experts.w"):
        qr.quantize(model, "wint4")


ROUTES = {
    "spread": [[0, 3], [1, 0], [3, 1]],  # expert 2 gets no token
    "all on one": [[2, 2]] * 70,
    "skipped": [[4, 1], [4, 4]],
    "empty": np.zeros((0, 2), int),
}


def experts_layer(framework, gate_up, down):
    if framework.name == "torch":
        model = tiny_model("qwen3_moe", **MOE_MODELS["qwen3_moe"] | {"num_hidden_layers": 1})
        experts = model.model.layers[0].mlp.experts
        experts.gate_up_proj.data, experts.down_proj.data = map(framework.tensor, (gate_up, down))
        return experts
    pairs = zip(map(framework.linear, gate_up), map(framework.linear, down), strict=True)
    return framework.nn.LayerList(
        [framework.tree({"up_gate_proj": a, "down_proj": b}) for a, b in pairs]
    )


@pytest.mark.parametrize("spec", ["wint4", "mxfp4", "block_wise_fp8", "w4a8", TWO_BITS], ids=str)
def test_any_routing_on_both_backends(framework, spec, rng):
    gate_up, down = (rng.standard_normal(s, np.float32) / 8 for s in ((4, 128, 128), (4, 128, 64)))
    experts = experts_layer(framework, gate_up, down)
    model = qr.quantize(framework.tree({"layers.1.experts": experts}), spec, activations="a16")
    packed_gate_up, packed_down = (to_numpy(m.dequantize()) for _, m in quantized_layers(model))
    assert error(packed_gate_up, gate_up) < 0.35 and error(packed_down, down) < 0.35
    for route in map(np.array, ROUTES.values()):
        x, weights = rng.standard_normal((len(route), 128)), rng.random(route.shape)
        expected = np.zeros_like(x)
        for (token, slot), e in np.ndenumerate(route):
            if e < 4:
                gate, up = np.split(packed_gate_up[e] @ x[token], 2)
                expected[token] += (
                    weights[token, slot] * packed_down[e] @ (gate / (1 + np.exp(-gate)) * up)
                )
        found = experts(
            framework.tensor(x), framework.tensor(route, "int64"), framework.tensor(weights)
        )
        assert error(found, expected) < 1e-5


def test_paddle_experts_can_still_be_called_one_by_one(rng):
    framework = Framework("paddle")
    gate_up, down = rng.standard_normal((3, 64, 32)), rng.standard_normal((3, 32, 32))
    model = qr.quantize(
        framework.tree({"experts": experts_layer(framework, gate_up, down)}), "wint8"
    )
    x = rng.standard_normal((2, 5, 32))
    for each in (model, copy.deepcopy(model)):
        assert error(each.experts[2].down_proj(framework.tensor(x)), x @ down[2].T) < 0.01


def test_ccq_decodes_fastdeploys_worked_example():
    values = elements.CCQ.decode(
        np.array([[200]], np.uint8), np.array([[100.25, 1234.4]], np.float32)
    )
    assert values.tolist() == [[9, -20, 4, 4]]


@pytest.mark.parametrize("degrees", [1000, 8, 4])
def test_ccq_beats_two_bit_grids_with_searched_scales(degrees, rng):
    weight = rng.standard_t(degrees, (64, 1024)).astype(np.float32) / 50
    groups = weight.reshape(-1, 64)
    steps = np.linspace(0.1, 0.8, 50)[:, None, None] * abs(groups).max(1, keepdims=True)

    def searched(lowest):
        nearest = (np.round(groups / steps - lowest).clip(0, 3) + lowest) * steps
        return ((nearest - groups) ** 2).sum(2).min(0)

    grids = np.array([searched(lowest) for lowest in (-1.5, -2, -1)])
    ours = ((quantize_weight(weight, CCQ).dequantize() - weight) ** 2).sum()
    assert ours < grids.sum(1).min()
    if degrees > 4:  # with very heavy tails, a zero point for each group does better than CCQ
        assert ours < grids.min(0).sum()
