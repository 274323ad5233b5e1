"""Fine-tuning a quantized model: Trainer, an adapter's folder, merging, and going back to float."""

import copy
import json

import pytest

import qregistry as qr
from chatting import word_tokenizer
from qregistry.loading.state import quantized_layers
from qregistry.loading.tokenizer import load_tokenizer
from qregistry.numerics.folds import fold_of
from support import MOE_MODELS, error, tiny_model

torch, peft, transformers = map(pytest.importorskip, ("torch", "peft", "transformers"))
IDS = torch.randint(3, 100, (8, 12), generator=torch.Generator().manual_seed(0))
ROWS = [{"input_ids": row, "labels": row} for row in IDS]
pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out")


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    tiny_model().save_pretrained(folder)
    word_tokenizer().save_pretrained(folder)
    return folder


def load(folder, flag=None):
    return qr.load(folder, flag, backend="torch", device="cpu", activations="a16")


def logits(model):
    with torch.no_grad():
        return model.eval()(IDS).logits


def lora(targets="all-linear", **options):
    return peft.LoraConfig(r=4, target_modules=targets, **options)


def adapted(model, config, size=0.02, wrap=True):
    """With an adapter whose every tensor has moved, as after training."""
    torch.manual_seed(0)
    if wrap:
        model = peft.get_peft_model(model, config)
    else:
        model.add_adapter(config)
    for parameter in (each for each in model.parameters() if each.requires_grad):
        parameter.data += size * torch.randn(parameter.shape)
    return model


def calibrated(method="wint8"):
    model = tiny_model()
    for block in model.model.layers:  # loud channels, which calibration evens out
        block.input_layernorm.weight.data[::8] = 9
    original = copy.deepcopy(model)
    qr.quantize(model, method, {"data": [IDS], "scaling": "fold"}, activations="a16")
    assert fold_of(model.model.layers[0].input_layernorm)
    return model, original


def train(base, out, wrap=False, resume=None, config=None, **settings):
    saved = None if transformers.__version__.startswith("5.17.") else ["norm"]  # it loads none
    config = config or lora(lora_dropout=0.1, modules_to_save=saved)
    model = adapted(load(base, "wint4"), config, 0, wrap)
    settings |= {"max_steps": 4, "save_steps": 2, "per_device_train_batch_size": 2}
    arguments = transformers.TrainingArguments(
        out, use_cpu=True, learning_rate=1e-2, report_to=[], **settings
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=ROWS, eval_dataset=ROWS)
    trainer.train(resume and str(resume))
    return model


@pytest.mark.parametrize("wrap", [False, True])
def test_a_resumed_run_equals_an_unbroken_one(wrap, base, tmp_path):
    expected = logits(train(base, tmp_path / "whole", wrap))
    assert error(expected, logits(load(base, "wint4"))) > 0.1
    resumed = train(base, tmp_path / "resumed", wrap, tmp_path / "whole" / "checkpoint-2")
    assert torch.equal(logits(resumed), expected)
    assert torch.equal(logits(load(tmp_path / "whole" / "checkpoint-4", "wint4")), expected)


def test_the_best_checkpoint_is_loaded_at_the_end(base, tmp_path):
    settings = {"eval_strategy": "steps", "eval_steps": 2, "metric_for_best_model": "loss"}
    model = train(base, tmp_path, load_best_model_at_end=True, greater_is_better=True, **settings)
    assert torch.equal(logits(model), logits(load(tmp_path / "checkpoint-2", "wint4")))


@pytest.mark.parametrize("other", [lora(["q_proj"]), peft.LoraConfig(r=2)], ids=["layers", "rank"])
def test_resuming_from_another_adapter_is_refused(other, base, tmp_path):
    adapted(load(base, "wint4"), lora(), wrap=False).save_pretrained(tmp_path)
    with pytest.raises(qr.QuantizationError, match="another adapter"):
        train(base, tmp_path / "out", resume=tmp_path, config=other)


def test_the_commands_take_an_adapters_folder(base, tmp_path, cli):
    adapter, out = tmp_path / "adapter", tmp_path / "out"
    model = adapted(load(base, "wint8"), lora(), 0.1)
    model.save_pretrained(adapter)
    tokenizer = word_tokenizer()
    tokenizer.chat_template = "fine-tuned"
    tokenizer.save_pretrained(adapter)
    loaded = load(adapter, "wint8")
    assert torch.equal(logits(loaded), logits(model))
    assert load_tokenizer(loaded).chat_template == "fine-tuned"
    assert cli("explain", adapter, "-q", "wint8")[0] == 0
    assert cli("quantize", adapter, "-q", "wint8", "-o", out)[0] == 0
    assert torch.equal(logits(load(out)), logits(model))
    assert (out / "chat_template.jinja").read_text() == "fine-tuned"
    prompt = ("-q", "wint8", "--prompt", "w5 w6", "--max-new-tokens", 6)
    tokens = model.generate(input_ids=torch.tensor([[5, 6]]), max_new_tokens=6, do_sample=False)
    assert tokenizer.decode(tokens[0, 2:]) in cli("generate", adapter, *prompt)[1]
    for source in (base, adapter):
        assert cli("quantize", adapter, "-q", "wint8", "-o", source, "--overwrite")[0] == 2


@pytest.mark.parametrize("name", ["llama", "mixtral"])  # the second is stored under other names
def test_a_loaded_adapter_is_saved_again_in_every_way(name, tmp_path):
    tiny_model(name, **MOE_MODELS.get(name, {})).save_pretrained(tmp_path / "base")
    tuned = adapted(load(tmp_path / "base", "wint8"), lora(["q_proj", "v_proj"]), 0.1)
    tuned.save_pretrained(tmp_path / "adapter")
    model = load(tmp_path / "adapter", "wint8")
    qr.save(model, tmp_path / "beside")
    model.save_pretrained(tmp_path / "again")
    for back in (load(tmp_path / "beside"), load(tmp_path / "again", "wint8")):
        assert error(logits(back), logits(tuned)) < 1e-5
    merged = qr.merge_adapters(load(tmp_path / "adapter", "wint8"))
    qr.save(merged, tmp_path / "merged")
    merged.dequantize().save_pretrained(tmp_path / "float")
    for folder in ("merged", "float"):
        assert error(logits(load(tmp_path / folder)), logits(merged)) < 1e-5


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"base_model_name_or_path": None}, "names no base model"),
        ({"base_model_name_or_path": "/no/such/model"}, "base model of .* does not exist"),
        ({"task_type": "SEQ_CLS"}, "AutoModelForSequenceClassification"),
        ({"num_virtual_tokens": 4}, "learnt prompt"),
        ({"r": 2}, "lora_A"),
        ({"target_modules": ["q_proj"]}, "lora_A"),
        ({"target_modules": ["absent"]}, "absent"),
    ],
    ids=str,
)
def test_an_adapter_that_does_not_fit_is_refused(changes, message, base, tmp_path):
    adapted(load(base), lora()).save_pretrained(tmp_path)
    config = tmp_path / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    with pytest.raises(qr.QuantizationError, match=message):
        load(tmp_path, "wint8")


ADAPTERS = {
    "lora": lambda: lora(),
    "dora": lambda: lora(use_dora=True),
    "ia3": lambda: peft.IA3Config(),
    "copies": lambda: lora(modules_to_save=["input_layernorm", "ln_1"]),
}


@pytest.mark.parametrize("kind", ADAPTERS)
@pytest.mark.parametrize("name", ["llama", "gpt2", "calibrated"])
@pytest.mark.parametrize("wrap", [False, True])
def test_a_merged_model_is_the_adapted_one(name, kind, wrap, tmp_path):
    model = calibrated()[0] if name == "calibrated" else qr.quantize(tiny_model(name), "wint8")
    before, layers = logits(model), dict(quantized_layers(model))
    model = adapted(model, ADAPTERS[kind](), 0.3 if kind == "ia3" else 0.05, wrap)
    expected = logits(model)
    merged = qr.merge_adapters(model)
    assert dict(quantized_layers(merged)) == layers
    assert error(logits(merged), expected) < 0.15 * error(before, expected)
    qr.save(merged, tmp_path, "qregistry")
    assert not list(tmp_path.glob("adapter*"))
    assert error(logits(load(tmp_path)), logits(merged)) < 1e-5


@pytest.mark.parametrize("method", ["wint4", "wint3", "nf4", "nvfp4", "mxfp4", "block_wise_fp8"])
def test_a_change_far_smaller_than_a_step_outlasts_merging(method):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(512, 512))
    original = model[0].weight.data.normal_(0, 0.05)
    original[7] = 0
    layer = qr.quantize(model, method)[0]
    before = layer.dequantize()
    model = adapted(model, lora(["0"]), 0.004)
    change = model.base_model.model[0].get_delta_weight("default").detach()
    model.merge_and_unload(safe_merge=True)
    moved = layer.dequantize() - before
    assert change.std() < 0.02 * before.std()
    assert float((moved * change).sum() / (change * change).sum()) == pytest.approx(1, abs=0.1)
    assert moved.std() < (before - original).std() and moved[7].abs().max() < 0.05


def test_a_merge_that_cannot_be_done_changes_nothing():
    model = adapted(qr.quantize(tiny_model(), "wint4"), lora())
    expected = logits(model)
    with pytest.raises(qr.QuantizationError, match="use merge_and_unload"):
        model.merge_adapter()
    last = model.get_base_model().model.layers[1].mlp.down_proj.lora_B.default.weight.data
    kept = last.clone()
    last[0] = torch.nan
    with pytest.raises(qr.QuantizationError, match="down_proj holds NaN"):
        model.merge_and_unload()
    last.copy_(kept)
    assert torch.equal(logits(model), expected)
    with pytest.raises(qr.QuantizationError, match="no adapter to merge"):
        qr.merge_adapters(model.unload())


EVERYTHING = {"quantization": "wint4", "rules": {"embed_tokens": "wint8", "lm_head": "wint8"}}


@pytest.mark.parametrize(
    ("name", "method", "settings"),
    [
        ("llama", EVERYTHING, {}),
        ("llama", EVERYTHING, {"tie_word_embeddings": True}),
        ("gpt2", "nvfp4", {}),
        *((name, "wint4", MOE_MODELS[name]) for name in ("qwen3_moe", "gpt_oss")),
    ],
)
@pytest.mark.parametrize("loaded", [False, True])
def test_a_model_counts_and_dequantizes_as_its_float_self(name, method, settings, loaded, tmp_path):
    original = tiny_model(name, **settings)
    original.save_pretrained(tmp_path / "float")
    if loaded:
        model = load(tmp_path / "float", method)
    else:
        model = qr.quantize(copy.deepcopy(original), method, activations="a16")
    for keywords in ({}, {"exclude_embeddings": True}):
        assert model.num_parameters(**keywords) == original.num_parameters(**keywords)
    floats = sum(parameter.numel() for parameter in model.parameters())
    assert model.num_parameters(only_trainable=True) == floats
    expected = logits(model)
    assert model.dequantize() is model
    assert [type(each) for each in model.modules()] == [type(each) for each in original.modules()]
    assert model.state_dict().keys() == original.state_dict().keys()
    assert model.num_parameters(only_trainable=True) == original.num_parameters()
    assert error(logits(model), expected) < 1e-5
    model.save_pretrained(tmp_path / "out")
    assert qr.resolve(None, tmp_path / "out") is None
    assert error(logits(type(model).from_pretrained(tmp_path / "out")), expected) < 1e-5
    assert model.dtype == torch.float32 and model.half().dtype == torch.float16


@pytest.mark.parametrize("tied", [False, True])
def test_merging_with_a_quantized_table_and_head(tied, tmp_path):
    method = EVERYTHING | {"quantization": "wint8"}
    model = qr.quantize(tiny_model(tie_word_embeddings=tied), method)
    before = logits(model)
    model = adapted(
        model, lora(["q_proj", "v_proj"] if tied else ["embed_tokens", "lm_head"]), 0.05
    )
    expected = logits(model)
    qr.save(model.merge_and_unload(), tmp_path, "qregistry")
    merged = load(tmp_path)
    assert error(logits(merged), expected) < 0.15 * error(before, expected)
    assert merged.config.tie_word_embeddings == tied


def test_a_float_models_adapter_loads_and_merges_under_quick_calibration(base, tmp_path):
    tuned = adapted(load(base), lora(), 0.05)
    tuned.save_pretrained(tmp_path / "adapter")
    effect = error(logits(load(base)), logits(tuned))
    model = qr.load(tmp_path / "adapter", "wint8", calibration={"data": "quick", "scaling": "fold"})
    assert error(logits(model), logits(tuned)) < 0.1 * effect
    qr.save(qr.merge_adapters(model), tmp_path / "merged")
    assert error(logits(load(tmp_path / "merged")), logits(tuned)) < 0.15 * effect
    has_folds = any(map(fold_of, model.modules()))
    assert ("needs qregistry" in (tmp_path / "merged" / "README.md").read_text()) == has_folds


def test_dequantizing_undoes_calibrations_factors_and_keeps_adapters():
    model, original = calibrated()
    model = adapted(model, lora(use_dora=True, modules_to_save=["input_layernorm"]))
    twin = adapted(copy.deepcopy(original), model.peft_config["default"])
    assert model.get_nb_trainable_parameters() == twin.get_nb_trainable_parameters()
    expected = logits(model)
    model.dequantize()
    assert error(logits(model), expected) < 1e-4
    assert model.get_nb_trainable_parameters() == twin.get_nb_trainable_parameters()
    found = model.unload().state_dict()
    for name, tensor in original.state_dict().items():
        assert error(found[name], tensor) < 0.1, name


def test_dequantize_takes_a_type():
    model = qr.quantize(tiny_model(), "wint8").dequantize(torch.bfloat16)
    assert {parameter.dtype for parameter in model.parameters()} == {torch.bfloat16}
