"""What was made for the float model still fits once calibration has scaled the channels."""

import copy
import gc
import shutil
import weakref

import pytest
import safetensors.numpy

import qregistry as qr
from qregistry.loading.folds import FOLDS_FILE
from qregistry.loading.state import quantized_layers
from support import MOE_MODELS, error, read_tensors, tiny_model

torch, peft = pytest.importorskip("torch"), pytest.importorskip("peft")
transformers = pytest.importorskip("transformers")

IDS = torch.randint(3, 160, (4, 16), generator=torch.Generator().manual_seed(0))
DATA = {"data": IDS, "rounding": "nearest"}
OPTIONS = {"device": "cpu", "dtype": "float32", "activations": "a16"}
CLOSE = 0.03  # 8-bit weights cost about 0.01 here; an adapter that ignores the factors, over 0.1
NORMS = ["input_layernorm", "post_attention_layernorm"]
pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out")


def float_model(kind="qwen2", seed=0):
    """One block with biases and loud channels."""
    model = tiny_model(kind, num_hidden_layers=1)
    torch.manual_seed(seed)
    for name, tensor in model.named_parameters():
        if tensor.dim() == 1:
            tensor.data.normal_(name.endswith("weight"), 0.1)
            tensor.data[::16] *= 8
        elif "v_proj" in name or "up_proj" in name:
            tensor.data[::16] *= 8
    return model


def calibrated(model, spec="w8a8", activations="native"):
    """Factors are chosen for 8-bit inputs, where they matter most."""
    qr.quantize(model, spec, DATA, activations)
    for _, layer in quantized_layers(model):
        layer.quant_method.activations = "a16"
    return model


@torch.no_grad()
def logits(model):
    return model.eval()(IDS).logits


def trained(model, config):
    """As training might leave it: every tensor of the adapter has moved."""
    model = peft.get_peft_model(model, config)
    torch.manual_seed(1)
    for tensor in model.parameters():
        if tensor.requires_grad:
            tensor.data += 0.03 * torch.randn_like(tensor) * (1 + 10 * (tensor.dim() == 1) * tensor)
    return model


def lora(**options):
    return peft.LoraConfig(**{"r": 8, "lora_alpha": 32, "target_modules": "all-linear"} | options)


@pytest.fixture(scope="module")
def adapter(tmp_path_factory):
    """Its folder, and the float model's logits with it."""
    folder, model = tmp_path_factory.mktemp("adapter"), trained(float_model(), lora())
    model.save_pretrained(folder)
    return folder, logits(model)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("calibrated") / "model"
    qr.save(calibrated(float_model()), folder)
    return folder


def check_fit(model, adapter, close=CLOSE):
    """Both an adapter and new weights give what they give on the float model."""
    folder, expected = adapter
    adapted = peft.PeftModel.from_pretrained(copy.deepcopy(model), folder)
    assert error(logits(adapted), expected) < close
    other = float_model(seed=1)
    for is_norm in (True, False):
        state = {k: tensor for k, tensor in other.state_dict().items() if ("norm" in k) == is_norm}
        twin = float_model() if is_norm else other
        twin.load_state_dict(state, strict=False)
        qr.update_weights(model, state)
        assert error(logits(model), logits(twin)) < close


CONFIGS = {
    "lora": lora,
    "lora with a bias": lambda: lora(lora_bias=True, target_modules=["v_proj"], use_rslora=True),
    "dora": lambda: lora(use_dora=True),
    "saved norms": lambda: lora(modules_to_save=[*NORMS, "lm_head"]),
    "ia3": lambda: peft.IA3Config(
        target_modules=["k_proj", "v_proj", "down_proj"], feedforward_modules=["down_proj"]
    ),
}


@pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)
@pytest.mark.parametrize("skip", [[], ["v_proj", "up_proj"]], ids=["quantized", "partly float"])
def test_an_adapter_means_the_same_on_both_models(config, skip, tmp_path):
    base = calibrated(float_model(), {"quantization": "w8a8", "skip": skip})
    original = trained(float_model(), config())
    original.save_pretrained(tmp_path / "float")
    expected, plain = logits(original), logits(base)
    assert error(plain, expected) > CLOSE
    model = peft.PeftModel.from_pretrained(copy.deepcopy(base), tmp_path / "float")
    assert error(logits(model), expected) < CLOSE
    with model.disable_adapter():
        assert torch.equal(logits(model), plain)
    assert torch.equal(logits(model.unload()), plain)

    model, twin = copy.deepcopy(base), float_model()
    for each in (model, twin):
        each.load_adapter(tmp_path / "float")
    assert error(logits(model), logits(twin)) < CLOSE < error(plain, logits(twin))

    fresh = peft.get_peft_model(copy.deepcopy(base), config())
    assert error(logits(fresh), plain) < 1e-5
    model = trained(base, config())
    model.save_pretrained(tmp_path / "calibrated")
    back = peft.PeftModel.from_pretrained(float_model(), tmp_path / "calibrated")
    assert error(logits(back), logits(model)) < CLOSE


def test_gradients_are_those_of_the_float_model(adapter):
    gradients = []
    for base in (float_model(), calibrated(float_model())):
        model = peft.PeftModel.from_pretrained(base, adapter[0], is_trainable=True)
        with torch.inference_mode():
            model(IDS)
        model(IDS, labels=IDS).loss.backward()
        gradients.append([tensor.grad for tensor in model.parameters() if tensor.requires_grad])
    assert max(map(error, gradients[1], gradients[0])) < 0.1


def test_a_later_adapter_is_fitted_too(adapter):
    model = peft.get_peft_model(calibrated(float_model()), lora(target_modules=["q_proj"]))
    model.load_adapter(adapter[0], "second")
    model.set_adapter("second")
    assert error(logits(model), adapter[1]) < CLOSE
    with pytest.raises(qr.QuantizationError, match="use merge_and_unload"):
        model.merge_adapter()


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (lambda: peft.LoHaConfig(target_modules=["q_proj"]), "type LOHA"),
        (lambda: peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), "PREFIX"),
        (lambda: lora(bias="all"), "bias='all'"),
        (lambda: lora(init_lora_weights="pissa"), "pissa"),
    ],
)
def test_an_adapter_that_cannot_follow_is_refused_and_changes_nothing(config, message):
    model = calibrated(float_model())
    before = [name for name, _ in model.named_modules()]
    with pytest.raises(qr.QuantizationError, match=f'{message}.*"scaling": "none"'):
        peft.get_peft_model(model, config())
    assert [name for name, _ in model.named_modules()] == before
    peft.get_peft_model(float_model(), config())


def test_a_quantized_layer_cannot_be_among_the_modules_to_save():
    config = lora(target_modules=["q_proj"], modules_to_save=["mlp"])
    with pytest.raises(qr.QuantizationError, match="mlp: it is quantized"):
        peft.get_peft_model(qr.quantize(float_model(), "wint8"), config)


@pytest.mark.parametrize("kind", ["qwen2", "gpt2"])
@pytest.mark.parametrize("calibration", [None, DATA], ids=["plain", "calibrated"])
@pytest.mark.parametrize("wrapped", [True, False], ids=["PeftModel", "add_adapter"])
def test_quantizing_a_model_with_adapters_leaves_them_trainable(kind, calibration, wrapped):
    norm, skipped = (
        ("ln_1", "h.0.mlp.c_fc") if kind == "gpt2" else (NORMS[0], "layers.0.mlp.up_proj")
    )
    config = lora(use_dora=True, modules_to_save=[norm])
    model = trained(float_model(kind), config)
    if not wrapped:
        state, model = model.get_base_model().state_dict(), float_model(kind)
        model.add_adapter(config)
        model.load_state_dict(state)
    trainable = {n: t.clone() for n, t in model.named_parameters() if t.requires_grad}
    prefix = "transformer" if kind == "gpt2" else "model"
    spec = {"quantization": "wint8", "skip": f"{prefix}.{skipped}"}
    expected, twin = logits(model), qr.quantize(float_model(kind), spec, calibration)
    assert qr.quantize(model, spec, calibration) is model
    assert error(logits(model), expected) < CLOSE
    layers = zip(quantized_layers(model), quantized_layers(twin), strict=True)
    for (name, layer), (original, same) in layers:
        assert name.endswith(f"{original}.base_layer")
        assert torch.equal(layer.dequantize(), same.dequantize())
    model(IDS, labels=IDS).loss.backward()
    found = {name: tensor for name, tensor in model.named_parameters() if tensor.grad is not None}
    assert found.keys() == trainable.keys()
    assert all(torch.equal(tensor, trainable[name]) for name, tensor in found.items())


def test_experts_under_an_adapter_must_stay_float():
    model = tiny_model("qwen3_moe", num_hidden_layers=1, **MOE_MODELS["qwen3_moe"])
    model = trained(model, lora(target_modules=[], target_parameters=["mlp.experts.down_proj"]))
    expected = logits(model)
    with pytest.raises(qr.QuantizationError, match="experts.down_proj: .*skip it"):
        qr.quantize(model, "wint8")
    assert torch.equal(logits(model), expected)
    qr.quantize(model, {"quantization": "wint8", "skip": "experts"})
    assert error(logits(model), expected) < CLOSE


def test_nothing_is_folded_under_an_adapter_that_cannot_follow():
    model = trained(float_model(), peft.LoHaConfig(target_modules=["q_proj", "v_proj"]))
    expected = logits(model)
    with pytest.warns(qr.QuantizationWarning, match="folds no channel factors.*LOHA"):
        calibrated(model)
    assert error(logits(model), expected) < CLOSE


def test_new_weights_may_be_named_with_the_adapters_or_without(adapter):
    other = peft.PeftModel.from_pretrained(float_model(seed=1), adapter[0])
    for state in (other.state_dict(), float_model(seed=1).state_dict()):
        model = peft.PeftModel.from_pretrained(calibrated(float_model()), adapter[0])
        qr.update_weights(model, state)
        assert error(logits(model), logits(other)) < CLOSE


def test_a_model_with_fitted_adapters_is_freed_at_once():
    model = peft.get_peft_model(calibrated(float_model()), lora(use_dora=True))
    gc.collect()
    gc.disable()
    try:
        layer = weakref.ref(next(quantized_layers(model))[1])
        del model
        assert layer() is None
    finally:
        gc.enable()


def test_a_part_of_a_model_may_be_calibrated(adapter):
    model = float_model()
    calibrated(model.model)
    check_fit(model, adapter)


@pytest.mark.parametrize(
    ("spec", "format", "close"),
    [
        ("w8a8", "compressed-tensors", CLOSE),
        ("w8a8", "qregistry", CLOSE),
        ("w8a8", "float", CLOSE),
        ("wint8", "gptq", CLOSE),
        ("wint8", "fastdeploy", CLOSE),
        ("tensor_wise_fp8", "modelopt", 0.12),
        ("block_wise_fp8", "fp8", 0.12),
        ("wint4", "awq", 0.3),
    ],
)
def test_the_factors_are_kept_in_every_format(spec, format, close, adapter, tmp_path):
    model = calibrated(float_model(), spec)
    qr.save(model, tmp_path / "out", format)
    assert [path.name for path in tmp_path.glob("out/*.safetensors")] == ["model.safetensors"]
    again = qr.load(tmp_path / "out", **OPTIONS)
    live, loaded = (
        peft.PeftModel.from_pretrained(copy.deepcopy(each), adapter[0]) for each in (model, again)
    )
    assert error(logits(loaded), logits(live)) < 1e-3
    check_fit(again, adapter, close)


def test_the_factors_are_kept_by_convert_and_by_saving_again(saved, adapter, cli, tmp_path):
    assert cli("convert", saved, "--format", "qregistry", "-o", tmp_path / "converted")[0] == 0
    qr.save(qr.load(tmp_path / "converted", **OPTIONS), tmp_path / "again", shard_bytes=50_000)
    check_fit(qr.load_weights(float_model(), tmp_path / "again", activations="a16"), adapter)


@pytest.mark.parametrize("kind", ["qwen2", "gpt2", "phi3"])
def test_a_float_export_has_the_float_models_own_channels(kind, cli, tmp_path):
    qr.save(calibrated(float_model(kind)), tmp_path / "quantized", "qregistry")
    options = ("--format", "float", "--dtype", "float32", "-o", tmp_path / "f")
    assert cli("convert", tmp_path / "quantized", *options)[0] == 0
    found = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "f").state_dict()
    for name, tensor in float_model(kind).state_dict().items():
        assert error(found[name], tensor) < (0.05 if tensor.dim() == 2 else 1e-6), name
    assert not (tmp_path / "f" / FOLDS_FILE).exists()


def test_the_factors_are_never_applied_to_other_weights(saved, adapter, tmp_path):
    folder = shutil.copytree(saved, tmp_path / "model")
    qr.save(qr.quantize(float_model(), "w8a8"), folder, overwrite=True)
    assert not (folder / FOLDS_FILE).exists()
    shutil.copy(saved / FOLDS_FILE, folder)
    with pytest.warns(qr.QuantizationWarning, match="made for other weights"):
        check_fit(qr.load(folder, **OPTIONS), adapter)
    (folder / FOLDS_FILE).write_bytes((saved / FOLDS_FILE).read_bytes()[:999])
    with pytest.raises(qr.QuantizationError, match=f"{FOLDS_FILE} is damaged"):
        qr.load(folder, **OPTIONS)


def test_the_factors_outlast_another_program_writing_the_same_tensors(saved, adapter, tmp_path):
    weights = shutil.copytree(saved, tmp_path / "model") / "model.safetensors"
    safetensors.numpy.save_file(read_tensors(weights), weights, {"format": "pt"})
    check_fit(qr.load(weights.parent, **OPTIONS), adapter)


def test_a_model_built_without_weights_gets_no_factors(saved):
    model, other = qr.load(saved, dynamic_load_weight=True, **OPTIONS), float_model(seed=1)
    qr.update_weights(model, other.state_dict())
    assert torch.equal(
        model.model.layers[0].input_layernorm.weight, other.model.layers[0].input_layernorm.weight
    )


def test_the_factors_follow_a_state_dict(adapter, tmp_path):
    def plain():
        return qr.quantize(float_model(), "w8a8", activations="a16")

    torch.save(calibrated(float_model()).state_dict(), tmp_path / "state.pt")
    model = plain()
    model.load_state_dict(torch.load(tmp_path / "state.pt"))
    model.load_state_dict(dict(model.state_dict()))  # as safetensors would give it: tensors alone
    check_fit(model, adapter)
    with pytest.warns(qr.QuantizationWarning, match="factors are dropped"):
        model.load_state_dict(dict(plain().state_dict()))
    check_fit(model, adapter)


def test_a_checkpoint_with_its_adapter_in_the_folder(adapter, tmp_path):
    qr.save(peft.PeftModel.from_pretrained(calibrated(float_model()), adapter[0]), tmp_path / "out")
    assert error(logits(qr.load(tmp_path / "out", **OPTIONS)), adapter[1]) < CLOSE


def test_from_pretrained_reads_the_factors(adapter, tmp_path):
    qr.save(calibrated(float_model()), tmp_path / "out", "qregistry")
    check_fit(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out"), adapter, 0.06)


def test_the_factors_follow_layers_that_a_format_fuses_and_renames(cli, tmp_path):
    def ernie(seed=0):
        return float_model("ernie4_5", seed)

    qr.save(calibrated(ernie(), "wint8"), tmp_path / "fused", "fastdeploy")
    assert any("qkv_proj" in name for name in read_tensors(tmp_path / "fused/model.safetensors"))
    assert cli("convert", tmp_path / "fused", "--format", "gptq", "-o", tmp_path / "apart")[0] == 0
    norms = {name: t for name, t in ernie(seed=1).state_dict().items() if "norm" in name}
    matrices = {name: t for name, t in ernie().state_dict().items() if "v_proj" in name}
    expected = ernie()
    expected.load_state_dict(norms, strict=False)
    for name in ("fused", "apart"):
        model = qr.load(tmp_path / name, **OPTIONS)
        qr.update_weights(model, norms | matrices)
        assert error(logits(model), logits(expected)) < CLOSE


@pytest.mark.gpu
def test_an_adapter_follows_the_model_to_the_gpu(adapter):
    model = peft.PeftModel.from_pretrained(calibrated(float_model()), adapter[0])
    logits(model)
    with torch.no_grad():
        found = model.to("cuda", torch.float16)(IDS[:1, :4].cuda()).logits
    assert error(found, adapter[1][:1, :4]) < CLOSE
