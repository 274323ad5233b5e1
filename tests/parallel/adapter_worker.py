"""One rank of test_adapters.py. Compares a divided model with the whole one."""

import sys

import peft
import pytest
import torch

import qregistry as qr

calibrated, adapter, other = sys.argv[1:]
ids = torch.arange(3, 27).view(2, 12)
options = {"device": "cpu", "dtype": "float32", "activations": "a16"}
logits = []
for ranks in (1, 2):
    model = qr.load(calibrated, tensor_parallel_size=ranks, **options)
    model.load_adapter(adapter)
    before = model(ids).logits
    qr.update_weights(model, qr.load(other, **options).state_dict())
    logits.append(torch.stack([before, model(ids).logits]))
assert (logits[1] - logits[0]).norm() < 1e-5 * logits[0].norm()
with pytest.raises(qr.QuantizationError, match="cannot be divided among ranks"):
    model.add_adapter(peft.LoraConfig(target_modules=["q_proj"], use_dora=True), "dora")
sys.stdout.write("agreed\n")
