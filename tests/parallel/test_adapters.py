"""Adapters and new weights on a calibrated model that is divided among processes."""

import pytest

import qregistry as qr
from parallel.test_parallel import HERE, saved, torchrun
from support import tiny_model

torch, peft = pytest.importorskip("torch"), pytest.importorskip("peft")


def test_two_ranks_agree_with_one(tmp_path):
    settings = {"num_hidden_layers": 1, "attention_bias": True, "mlp_bias": True}
    other, model = saved(tmp_path / "other", **settings), tiny_model(**settings)
    for name, tensor in model.named_parameters():
        if "norm" in name or "v_proj" in name or "up_proj" in name:
            tensor.data[::16] *= 8
    spec = {"quantization": "w8a8", "skip": "up_proj"}
    qr.save(qr.quantize(model, spec, torch.arange(128).view(4, 32)), tmp_path / "calibrated")
    assert (tmp_path / "calibrated" / "qregistry_folds.npz").exists()
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    peft.get_peft_model(tiny_model(**settings), config).save_pretrained(tmp_path / "adapter")
    folders = tmp_path / "calibrated", tmp_path / "adapter", other
    assert torchrun(2, HERE / "adapter_worker.py", *folders).count("agreed") == 2
