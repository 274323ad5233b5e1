"""A frozen torch layer's `weight` can be read in any way, and written in none."""

import copy
import pickle

import numpy as np
import pytest

import qregistry as qr

torch = pytest.importorskip("torch")
WRITES = {
    "add": lambda w: w.data.add_(1),
    "assign": lambda w: setattr(w, "data", torch.zeros(w.shape)),
    "item": lambda w: w.__setitem__(0, 1),
    "detached": lambda w: w.detach().copy_(torch.zeros(w.shape)),
    "row": lambda w: w.data[0].zero_(),
    "transposed": lambda w: w.T[1:].mul_(2),
    "chunk": lambda w: w.chunk(2)[1].zero_(),
    "out": lambda w: torch.add(torch.ones(w.shape), 1, out=w),
    "foreach": lambda w: torch._foreach_add_([w], 1),
    "init": lambda w: torch.nn.init.normal_(w),
}
READS = {
    "product": lambda w: torch.ones(3, 64) @ w.T,
    "views": lambda w: torch.cat([w[1:3].reshape(-1), w.chunk(2)[1][0], w.T.flatten()]),
    "copies": lambda w: w[:2].clone().add_(w[2:4]) + w.detach().double().mul_(2)[:2],
    "reshaped copy": lambda w: w.T.contiguous().add_(1),
    "numpy": lambda w: torch.tensor(np.asarray(w.detach().cpu()[3:]) + w.numpy()[3:]),
    "item": lambda w: torch.tensor([w[1, 2].item(), *w[0].tolist()]),
    "pickled": lambda w: pickle.loads(pickle.dumps(w[2:])) + copy.deepcopy(w)[2:],
    "dlpack": lambda w: torch.from_dlpack(w.detach()),
}


@pytest.fixture(params=[torch.enable_grad, torch.inference_mode], ids=["grad", "inference"])
def layer(request):
    layer = qr.quantize(torch.nn.Linear(64, 32), "wint4")
    with request.param():
        yield layer


@pytest.mark.parametrize("write", WRITES)
def test_writing_is_refused(write, layer):
    with pytest.raises(qr.QuantizationError, match="cannot be changed in place"):
        WRITES[write](layer.weight)


@pytest.mark.parametrize("read", READS)
def test_reading_gives_the_dequantized_weight(read, layer):
    assert torch.equal(READS[read](layer.weight), READS[read](layer.dequantize()))


def test_a_view_can_be_saved(layer):
    files = pytest.importorskip("safetensors.torch")
    assert torch.equal(
        files.load(files.save({"w": layer.weight.detach()}))["w"], layer.dequantize()
    )
