"""Experts in every arrangement that producers store, against transformers on float weights."""

import copy
import json

import pytest

import qregistry as qr
from architectures.catalog import ARCHITECTURES, Architecture
from qregistry.loading.state import quantized_layers
from support import TINY_SIZES, error, tiny_model

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
files = pytest.importorskip("safetensors.torch")

# Inner widths of 64 and 128 make gate and up, or down, square.
TEXT_MODELS = {
    "llama4_text": {"num_local_experts": 4, "intermediate_size": 64, "intermediate_size_mlp": 64},
    "granitemoe": {"num_local_experts": 4, "intermediate_size": 128},
    "granitemoeshared": {"num_local_experts": 4, "shared_intermediate_size": 64},
    "gpt_oss": {"num_local_experts": 4, "intermediate_size": 128, "num_experts_per_tok": 2},
    "aria_text": {"moe_num_experts": 4, "intermediate_size": 64},
}
OWN_STACKS = ("dbrx", "jetmoe")  # their classes hold them under names of their own
BARE_STACKS = ("ergo", "inkling2_text")  # their checkpoints do
VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
VISION_MODELS = {
    "qwen3_vl_moe": (
        {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64},
        {"out_hidden_size": 128, "deepstack_visual_indexes": [], "num_position_embeddings": 16},
    ),
    "ernie4_5_vl_moe": ({"moe_num_experts": 4, "moe_k": 2, "moe_intermediate_size": [64, 32]}, {}),
}
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
FP8 = torch.float8_e4m3fn


def build(model_type, **settings):
    if model_type in (*OWN_STACKS, *BARE_STACKS, "hy_v4"):
        model = ARCHITECTURES[model_type].build()
    elif model_type in TEXT_MODELS:
        model = tiny_model(model_type, **TEXT_MODELS[model_type] | settings)
    else:
        text, vision = VISION_MODELS[model_type]
        rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [6, 6, 4]}
        text = TINY_SIZES | text | {"rope_parameters": rope, "pad_token_id": 0} | settings
        config = transformers.AutoConfig.for_model(
            model_type, text_config=text, vision_config=VISION | vision
        )
        torch.manual_seed(0)
        model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    for name, parameter in model.named_parameters():
        if name in stacks(model) or name.endswith(("proj_bias", "gate.weight", "router.weight")):
            parameter.data.normal_(0, 0.1)
    return model


def stacks(model):
    parameters = ((name, p) for name, p in model.named_parameters() if "conv" not in name)
    return {name: p.data for name, p in parameters if p.dim() == 3 or ".experts.mlp." in name}


def logits(model):
    with torch.no_grad():
        return model(input_ids=torch.arange(3, 27).view(2, 12), use_cache=False).logits


def load(folder, *flag):
    return qr.load(folder, *flag, device="cpu", dtype="float32", activations="a16")


@pytest.fixture
def run(cli):
    def succeed(*arguments):
        code, _, messages = cli(*arguments)
        assert code == 0, messages

    return succeed


AS_FLOAT = ("--format", "float", "--dtype", "float32")


def assert_transformers_loads(folder, expected):
    model, report = type(expected).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    assert error(logits(model), logits(expected)) < 1e-5
    return model


@pytest.mark.parametrize(
    "model_type", [*TEXT_MODELS, *VISION_MODELS, *OWN_STACKS, *BARE_STACKS, "hy_v4"]
)
def test_every_route_packs_the_same_experts_and_gives_their_floats_back(model_type, run, tmp_path):
    model = build(model_type)
    if any(name.endswith("fc1.weight") for name in stacks(model)):
        pytest.skip("in this transformers, Aria's experts are layers of its own")
    model.save_pretrained(tmp_path / "source")
    live = qr.quantize(copy.deepcopy(model), "wint8", activations="a16")
    qr.save(live, tmp_path / "saved", format="qregistry")
    qr.save(live, tmp_path / "saved_float", format="float")
    run(
        "quantize",
        tmp_path / "source",
        "-q",
        "wint8",
        "--format",
        "qregistry",
        "-o",
        tmp_path / "q",
    )
    run("convert", tmp_path / "q", *AS_FLOAT, "-o", tmp_path / "float")
    loaded = load(tmp_path / "source", "wint8")
    qr.save(loaded, tmp_path / "resaved", format="qregistry")
    expected = assert_transformers_loads(tmp_path / "saved_float", live)
    converted = assert_transformers_loads(tmp_path / "float", live)
    for name, stack in stacks(model).items():  # image experts too, which no text reaches
        assert 0 < error(stacks(expected)[name], stack) < 0.02
        assert torch.equal(stacks(converted)[name], stacks(expected)[name])
    for each in (loaded, *(load(tmp_path / name) for name in ("saved", "q", "resaved"))):
        assert not stacks(each)
        assert error(logits(each), logits(expected)) < 1e-5
        packed = dict(quantized_layers(each))
        for name in stacks(model):
            assert torch.equal(packed[name].dequantize(), live.get_submodule(name).dequantize())


@pytest.mark.parametrize(
    ("model_type", "skip"),
    [
        ("llama4_text", "gate_up_proj"),
        ("granitemoe", "down_proj"),
        ("ernie4_5_vl_moe", "vision_moe"),
        ("dbrx", "down_proj"),
        ("ergo", "down_proj"),
        ("inkling2_text", "gate_up_proj"),
        ("jetmoe", "input_linear"),
    ],
)
def test_stacks_that_a_rule_leaves_float_are_saved_beside_the_others(
    model_type, skip, run, tmp_path
):
    spec = {"quantization": "wint8", "skip": skip}
    live = qr.quantize(build(model_type), spec, activations="a16")
    qr.save(live, tmp_path / "saved", format="qregistry")
    run("convert", tmp_path / "saved", *AS_FLOAT, "-o", tmp_path / "float")
    assert_transformers_loads(tmp_path / "float", live)
    loaded = load(tmp_path / "saved")
    assert error(logits(loaded), logits(live)) < 1e-5
    assert stacks(live) and stacks(loaded).keys() == stacks(live).keys()
    assert all(torch.equal(stacks(loaded)[name], each) for name, each in stacks(live).items())


# Each producer takes a stack [experts, out, in], and gives its tensors and their values.


def nvfp4(stack, second=2**-7):
    count, n, k = stack.shape
    codes, scales = torch.randint(16, stack.shape), torch.randint(2, 9, (count, n, k // 16)).float()
    second = torch.as_tensor(second)
    tensors = {
        "": (codes[..., ::2] | codes[..., 1::2] << 4).to(torch.uint8),
        "_weight_scale": scales.to(FP8),
        "_weight_scale_2": second,
        "_input_scale": torch.tensor(0.01),
    }
    return tensors, E2M1[codes] * scales.repeat_interleave(16, 2) * second.view(-1, 1, 1)


def nvfp4_per_expert(stack):
    return nvfp4(stack, torch.arange(1, 5) / 512)


def nvfp4_per_projection(stack):
    """Gate and up each have a second scale of their own."""
    tensors, values = nvfp4(stack, torch.ones(4))
    seconds = torch.arange(1, 9).view(4, 2) / 512
    seconds = seconds if stack.shape[2] == 128 else seconds[:, :1]
    values *= seconds.repeat_interleave(stack.shape[1] // seconds.shape[1], 1)[..., None]
    return tensors | {"_weight_scale_2": seconds.squeeze(1)}, values


def nvfp4_per_interleaved_projection(stack):
    if stack.shape[1] == 128:  # the down projection
        return nvfp4(stack)
    tensors, values = nvfp4(stack, torch.ones(4))
    seconds = torch.arange(1, 9).view(4, 2) / 512
    return tensors | {"_weight_scale_2": seconds}, values * seconds.repeat(1, 128)[..., None]


def fp8_rows(stack):
    scales = stack.abs().amax(-1, keepdim=True) / 448
    codes = (stack / scales).to(FP8)
    return {"": codes, "_scale": scales}, codes.float() * scales


def fp8_blocks(stack):
    scales = (1 + torch.rand(len(stack), stack.shape[1] // 32, stack.shape[2] // 32)) / 512
    spread = scales.repeat_interleave(32, 1).repeat_interleave(32, 2)
    codes = (stack / spread).to(FP8)
    return {"": codes, "_scale_inv": scales}, codes.float() * spread


_ROWS = {"num_bits": 8, "type": "float", "symmetric": True, "strategy": "channel"}
_NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16}
BLOCKS = {
    nvfp4: _NVFP4,
    nvfp4_per_expert: _NVFP4,
    nvfp4_per_projection: _NVFP4,
    nvfp4_per_interleaved_projection: _NVFP4,
    fp8_rows: {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": _ROWS}},
    },
    fp8_blocks: {"quant_method": "fp8", "weight_block_size": [32, 32]},
}


def publish(folder, model, producer, transposed, edit=lambda tensors: None, ignore=()):
    """Store the model's experts as a producer does, and leave in it the values that they hold."""
    model.save_pretrained(folder)
    tensors = files.load_file(folder / "model.safetensors")
    held_transposed = model.config.model_type in ("llama4_text", "gpt_oss")
    floats = dict(tensors)
    for stack in stacks(model).values():
        key = next(key for key, each in floats.items() if each.equal(stack))
        matrices = stack.mT if held_transposed else stack
        stored, values = producer(matrices)
        matrices.copy_(values)
        for suffix, each in stored.items():
            tensors[key + suffix] = (each.mT if transposed and each.dim() == 3 else each).clone()
    edit(tensors)
    tensors = {key: each.contiguous() for key, each in tensors.items()}
    files.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    block = BLOCKS[producer] | {
        "ignore": [*ignore, "lm_head", "re:.*(self_attn|shared_|visual|router).*"]
    }
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": block}))
    return folder


@pytest.mark.parametrize(
    ("model_type", "producer", "transposed"),
    [
        ("llama4_text", nvfp4, True),
        ("llama4_text", nvfp4_per_projection, True),
        ("gpt_oss", nvfp4, True),
        ("gpt_oss", nvfp4_per_interleaved_projection, True),
        ("granitemoeshared", fp8_rows, False),
        ("qwen3_vl_moe", fp8_blocks, True),
        ("qwen3_vl_moe", nvfp4_per_expert, False),
        ("qwen3_vl_moe", nvfp4_per_projection, False),
        ("jetmoe", fp8_rows, False),
    ],
)
def test_quantized_stacks_load_packed_and_convert(model_type, producer, transposed, run, tmp_path):
    model = build(model_type)
    source = publish(tmp_path / "source", model, producer, transposed)
    loaded = load(source)
    assert not stacks(loaded)
    assert error(logits(loaded), logits(model)) < 1e-5
    run("convert", source, *AS_FLOAT, "-o", tmp_path / "float")
    assert_transformers_loads(tmp_path / "float", model)


def publish_inkling(folder, producer):
    """Its rows of gate and up take turns. Gives the float model, as transformers reads that."""
    model = build("inkling2_text")
    model.save_pretrained(folder)
    floats = files.load_file(folder / "model.safetensors")
    tensors = dict(floats)
    for key in [key for key in floats if key.endswith((".w13_weight", ".w2_weight"))]:
        stored, floats[key] = producer(floats[key])
        tensors |= {key + suffix: each for suffix, each in stored.items()}
    files.save_file(floats, folder / "model.safetensors", {"format": "pt"})
    expected = copy.deepcopy(type(model).from_pretrained(folder))
    files.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return expected


def test_inklings_published_nvfp4_loads_packed_and_converts(run, tmp_path):
    def as_published(stack):
        stored, values = nvfp4_per_expert(stack)
        return {
            "": stored[""],
            ".scale": stored["_weight_scale"],
            ".scale2": stored["_weight_scale_2"],
            ".input_amax": torch.tensor([21.0], dtype=torch.bfloat16),
            ".original_shape": torch.tensor(stack.shape),
        }, values

    source = tmp_path / "source"
    model = publish_inkling(source, as_published)
    block = {"quant_algo": "NVFP4", "kv_cache_quant_algo": "none", "modelopt_quant_config": {}}
    (source / "hf_quant_config.json").write_text(json.dumps({"quantization": block}))
    loaded = load(source)
    assert not stacks(loaded)
    assert error(logits(loaded), logits(model)) < 1e-5
    for _, layer in quantized_layers(loaded):
        assert layer.quant_method.weight(layer, 0).input_scale.item() == 21 / (6 * 448)
    run("convert", source, *AS_FLOAT, "-o", tmp_path / "float")
    assert_transformers_loads(tmp_path / "float", model)


def test_blocks_over_rows_that_take_turns_are_refused_by_name(tmp_path):
    publish_inkling(tmp_path, fp8_blocks)
    config = json.loads((tmp_path / "config.json").read_text())
    config["quantization_config"] = BLOCKS[fp8_blocks]
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(qr.QuantizationError, match="w13_weight_scale_inv is not for single rows"):
        load(tmp_path)


def test_tied_stacks_and_layers_are_packed_once(run, tmp_path):
    text = {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 64}
    vision = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
    settings = {"text_config": text, "vision_config": vision | {"position_embedding_size": 16}}
    model = Architecture("DiffusionGemmaForBlockDiffusion", settings).build()
    model.save_pretrained(tmp_path / "source")
    expected = dict(quantized_layers(qr.quantize(model, "wint8")))
    run("quantize", tmp_path / "source", "-q", "wint8", "-o", tmp_path / "q")
    loaded = load(tmp_path / "source", "wint8")
    qr.save(loaded, tmp_path / "saved", format="qregistry")
    for each in (loaded, load(tmp_path / "q"), load(tmp_path / "saved")):
        found = dict(quantized_layers(each))
        assert found.keys() == expected.keys()
        assert all(found[name].dequantize().equal(expected[name].dequantize()) for name in found)
    encoder, decoder = loaded.model.encoder.language_model.layers[0], loaded.model.decoder.layers[0]
    for name in ("experts.down_proj", "self_attn.q_proj"):
        assert encoder.get_submodule(name).codes is decoder.get_submodule(name).codes


def test_dbrxs_flat_stacks_with_a_scale_for_each_expert_load_packed(tmp_path):
    model = build("dbrx")
    model.save_pretrained(tmp_path)
    tensors = files.load_file(tmp_path / "model.safetensors")
    for name, flat in stacks(model).items():
        scales = tensors.pop(name).view(4, -1).abs().amax(1) / 448
        spread = scales.repeat_interleave(len(flat) // 4)[:, None]
        codes = (flat / spread).to(FP8)
        flat.copy_(codes.float() * spread)
        tensors |= {f"{name}_weight": codes, f"{name}_weight_scale": scales}
    files.save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    config = json.loads((tmp_path / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    loaded = load(tmp_path)
    assert not stacks(loaded)
    assert error(logits(loaded), logits(model)) < 1e-5


@pytest.mark.parametrize("model_type", OWN_STACKS)
def test_stacks_with_names_of_their_own_are_calibrated_and_updated(model_type):
    model = build(model_type)
    batches = [{"input_ids": torch.arange(3, 27).view(2, 12)}]
    rounded = qr.quantize(copy.deepcopy(model), "wint4", activations="a16")
    calibrated = qr.quantize(copy.deepcopy(model), "wint4", batches, activations="a16")
    assert not stacks(calibrated)
    assert error(logits(calibrated), logits(model)) < error(logits(rounded), logits(model))
    for stack in stacks(model).values():
        stack.neg_()
    qr.update_weights(rounded, stacks(model))
    assert error(logits(rounded), logits(qr.quantize(model, "wint4", activations="a16"))) < 1e-5


def linearize(tensors):
    """As llm-compressor does: each expert's gate, up and down apart. Block 1 is float."""
    for key in [key for key, each in tensors.items() if each.dim() == 3 and "_scale" not in key]:
        parent, _, leaf = key.rpartition(".")
        found = {"weight": tensors.pop(key).mT, "weight_scale": tensors.pop(f"{key}_scale").mT}
        parts = {"gate_proj": slice(64), "up_proj": slice(64, None)}
        if f"{key}_bias" in tensors:
            found["bias"] = tensors.pop(f"{key}_bias")
            parts = {"gate_proj": slice(0, None, 2), "up_proj": slice(1, None, 2)}
        if "layers.1." in key:
            found["weight"] = found["weight"].float() * found.pop("weight_scale")
        for part, rows in (parts if leaf == "gate_up_proj" else {leaf: slice(None)}).items():
            for suffix, stack in found.items():
                for expert, each in enumerate(stack):
                    tensors[f"{parent}.{expert}.{part}.{suffix}"] = each[rows].clone()


@pytest.mark.parametrize("model_type", ["llama4_text", "gpt_oss"])
def test_experts_one_by_one_fill_a_class_that_loads_only_stacks(model_type, run, tmp_path):
    model = build(model_type)
    source = publish(tmp_path / "source", model, fp8_rows, True, linearize, ignore=["layers.1"])
    loaded = load(source)
    assert all(".1." in name for name in stacks(loaded))
    assert error(logits(loaded), logits(model)) < 1e-5
    run("convert", source, *AS_FLOAT, "-o", tmp_path / "float")
    assert_transformers_loads(tmp_path / "float", model)


def test_a_square_float_stack_is_read_in_its_neighbours_order(run, tmp_path):
    model = build("qwen3_vl_moe")
    model.save_pretrained(tmp_path / "in")
    tensors = files.load_file(tmp_path / "in" / "model.safetensors")
    tensors |= {key: each.mT.contiguous() for key, each in tensors.items() if each.dim() == 3}
    files.save_file(tensors, tmp_path / "in" / "model.safetensors", {"format": "pt"})
    spec = {"quantization": "wint8", "skip": ["gate_up_proj", "visual"]}
    run("quantize", tmp_path / "in", "-q", json.dumps(spec), "-o", tmp_path / "out")
    expected = logits(qr.quantize(model, spec, activations="a16"))
    assert error(logits(load(tmp_path / "in", spec)), expected) < 1e-5
    assert error(logits(load(tmp_path / "out")), expected) < 1e-5


@pytest.mark.filterwarnings("ignore::UserWarning:modelopt")
@pytest.mark.parametrize("model_type", ["llama4_text", "gpt_oss"])
def test_modelopts_nvfp4_stacks_hold_what_its_dequantizer_finds(model_type, tmp_path):
    mtq = pytest.importorskip("modelopt.torch.quantization")
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    model = build(model_type, num_hidden_layers=1)
    model.config.architectures = [type(model).__name__]
    shapes = {name: stack[0].T.shape for name, stack in stacks(model).items()}
    mtq.quantize(model, mtq.NVFP4_DEFAULT_CFG, logits)
    export_hf_checkpoint(model, export_dir=tmp_path)
    tensors = files.load_file(tmp_path / "model.safetensors")
    loaded = load(tmp_path)
    for name, shape in shapes.items():
        expected = NVFP4QTensor(shape, torch.float32, tensors[name][1].T.contiguous()).dequantize(
            scale=tensors[f"{name}_weight_scale"][1].T.contiguous(),
            double_scale=tensors[f"{name}_weight_scale_2"],
            block_sizes={-1: 16},
        )
        assert error(loaded.get_submodule(name).dequantize()[1], expected) < 1e-7


@pytest.mark.parametrize(
    ("suffix", "tensor", "message"),
    [
        ("smoothing", torch.ones(1), "smoothing has no meaning"),
        ("weight_scale", torch.ones(3, 4, 128).to(FP8), "weight_scale .* has 4 experts"),
        ("weight_scale_2", torch.ones(3), r"weight_scale_2 is float32 \[3\]"),
    ],
)
def test_a_stacks_stray_tensor_is_refused_by_name(suffix, tensor, message, tmp_path):
    stray = {f"model.layers.0.feed_forward.experts.down_proj_{suffix}": tensor}
    publish(tmp_path, build("llama4_text"), nvfp4, True, lambda tensors: tensors.update(stray))
    with pytest.raises(qr.QuantizationError, match=message):
        load(tmp_path)
