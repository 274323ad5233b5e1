"""One rank of test_parallel.py. Compares divided models with whole ones in the same process."""

import json
import sys

import numpy as np
import pytest
import torch

import qregistry as qr
from qregistry.loading.state import quantized_layers

size, cases = int(sys.argv[1]), json.loads(sys.argv[2])
ids = torch.arange(3, 27).view(2, 12)
for folder, spec, dynamic in cases:
    options = {"device": "cpu", "dtype": "float32", "activations": "a16", "kv_cache": None}
    whole = qr.load(folder, spec, **options)
    model = qr.load(folder, spec, tensor_parallel_size=size, dynamic_load_weight=dynamic, **options)
    if dynamic:
        qr.update_weights(model, qr.load(folder, **options).state_dict())
    rank, divided = torch.distributed.get_rank(), 0
    for name, layer in quantized_layers(model):
        part, full = layer.dequantize(), whole.get_submodule(name).dequantize()
        if name.endswith("experts.gate_up_proj") and "gpt" not in folder:
            full = torch.cat([half.chunk(size, -2)[rank] for half in full.chunk(2, -2)], -2)
        elif part.shape != full.shape:
            full = full.chunk(size, -1 if part.shape[-1] != full.shape[-1] else -2)[rank]
        divided += part.numel() * size == whole.get_submodule(name).weight.numel()
        np.testing.assert_allclose(part, full, atol=1e-7, err_msg=f"{folder} {name}")
    assert divided or not spec, folder
    logits, expected = model(ids).logits, whole(ids).logits.detach()
    assert (logits - expected).norm() < 1e-5 * expected.norm(), (folder, spec)
    with pytest.raises(qr.QuantizationError, match="for inference"):
        logits.sum().backward()
sys.stdout.write(f"agreed on {len(cases)}\n")  # in one piece, as the ranks share the pipe
