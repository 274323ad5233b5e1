"""PEFT's LoRA over models from `qregistry.load`."""

import pytest

import qregistry as qr
from qregistry.loading.state import quantized_layers
from support import CHECKPOINTS, DATA, error, tiny_model

torch, peft = pytest.importorskip("torch"), pytest.importorskip("peft")
IDS = torch.randint(3, 100, (2, 12), generator=torch.Generator().manual_seed(0))
OPTIONS = {"backend": "torch", "device": "cpu", "dtype": "float32", "activations": "a16"}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("float")
    for name in ("llama", "gpt2"):
        tiny_model(name, num_hidden_layers=1).save_pretrained(root / name)
    return root


def adapted(model, targets="all-linear", **options):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, target_modules=targets, task_type="CAUSAL_LM", **options)
    return peft.get_peft_model(model, config)


def train(model, steps=4):
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 3e-3)
    losses = []
    for _ in range(steps):
        loss = model(IDS, labels=IDS).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def check_round_trip(load, targets, folder, **options):
    base = load()
    before, layers = base(IDS).logits, dict(quantized_layers(base))
    packed = {name: layer.dequantize() for name, layer in layers.items()}
    model = adapted(base, targets, **options)
    wrapped = {m.base_layer for m in model.modules() if hasattr(m, "base_layer")}
    assert layers and wrapped >= {m for m in layers.values() if isinstance(m, torch.nn.Linear)}
    losses = train(model)
    assert losses[-1] < losses[0] - 0.02
    assert all(torch.equal(layer.dequantize(), packed[name]) for name, layer in layers.items())
    model.save_pretrained(folder)
    trained = model.eval()(IDS).logits
    assert torch.equal(peft.PeftModel.from_pretrained(load(), folder)(IDS).logits, trained)
    if wrapped & set(layers.values()):  # in gpt-oss only the experts are quantized
        with pytest.raises(qr.QuantizationError, match="use merge_and_unload"):
            model.merge_adapter()
    assert torch.equal(model(IDS).logits, trained)
    assert torch.equal(model.unload()(IDS).logits, before)


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_stored_checkpoints(name, tmp_path):
    check_round_trip(
        lambda: qr.load(DATA / "checkpoints" / name, **OPTIONS), "all-linear", tmp_path
    )


@pytest.mark.parametrize("method", ["wint4", "wint8", "fp8", "block_wise_fp8", "nvfp4", "mxfp4"])
@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_online_methods(name, method, folders, tmp_path):
    check_round_trip(lambda: qr.load(folders / name, method, **OPTIONS), "all-linear", tmp_path)


@pytest.mark.parametrize("name", ["llama", "gpt2"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("options", [{}, {"use_dora": True}, {"use_rslora": True}], ids=str)
def test_training_follows_the_dequantized_model(name, dtype, options, folders):
    model = qr.load(folders / name, "wint4", **OPTIONS | {"dtype": dtype})
    twin = qr.load(folders / name, **OPTIONS | {"dtype": dtype})
    for path, layer in quantized_layers(model):
        weight = layer.dequantize()
        twin.get_submodule(path).weight.data.copy_(weight.T if name == "gpt2" else weight)
    found, expected = (train(adapted(each, **options)) for each in (model, twin))
    assert found == pytest.approx(expected, 1e-5 if dtype == "float32" else 1e-2)


@pytest.mark.parametrize("options", [{"init_lora_weights": i} for i in ("pissa", "olora")], ids=str)
def test_initializations_that_rewrite_the_weight_are_refused(options, folders):
    with pytest.raises(qr.QuantizationError, match="cannot be changed in place"):
        adapted(qr.load(folders / "llama", "wint4", **OPTIONS), **options)


def test_trainer_with_checkpointing_and_autocast(folders, tmp_path):
    transformers = pytest.importorskip("transformers")
    base = qr.load(folders / "llama", "nvfp4", **OPTIONS | {"dtype": "bfloat16"})
    model = adapted(peft.prepare_model_for_kbit_training(base))
    before = model(IDS, labels=IDS).loss
    settings = {"use_cpu": True, "bf16": True, "gradient_checkpointing": True, "report_to": []}
    arguments = transformers.TrainingArguments(
        tmp_path, max_steps=4, learning_rate=3e-3, **settings
    )
    rows = [{"input_ids": row, "labels": row} for row in IDS]
    transformers.Trainer(model, arguments, train_dataset=rows).train()
    assert model(IDS, labels=IDS).loss < before - 0.02
    again = qr.load(folders / "llama", "nvfp4", **OPTIONS)
    again.load_adapter(tmp_path / "checkpoint-4")
    assert error(again(IDS).logits, model.eval()(IDS).logits) < 0.02


@pytest.mark.parametrize("name", ["llama", "gpt2"])
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_an_adapter_merges_into_the_dequantized_model(name, folders, tmp_path):
    base = qr.load(folders / name, "wint4", **OPTIONS)
    qr.save(base, tmp_path / "float", format="float")
    model = adapted(base)
    train(model)
    model.save_pretrained(tmp_path / "adapter")
    merged = peft.PeftModel.from_pretrained(
        qr.load(tmp_path / "float", **OPTIONS), tmp_path / "adapter"
    )
    assert error(merged.merge_and_unload()(IDS).logits, model.eval()(IDS).logits) < 1e-5
