"""Finding a model's library, and when other packages are patched."""

import pickle

import numpy as np
import pytest

import qregistry as qr
from qregistry.loading.library import LIBRARIES, ModelLibrary
from support import error, run_python, tiny_model, write_checkpoint

torch = pytest.importorskip("torch")


def test_a_plugin_loads_the_checkpoints_that_it_signed(tmp_path, monkeypatch):
    class Library(ModelLibrary):
        def load(self, loader, device, dtype):
            model = torch.nn.ModuleDict({"up_proj": torch.nn.Linear(64, 16, bias=False)})
            loader.load_into(model)
            return model

    (tmp_path / "tiny_library.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    weight = np.random.default_rng(0).standard_normal((16, 64), np.float32)
    write_checkpoint(tmp_path / "model", {"_tiny_library_version": "1"}, {"up_proj.weight": weight})
    LIBRARIES.register("tiny_library")(Library())
    try:
        model = qr.load(tmp_path / "model", "wint8", backend="torch")
    finally:
        LIBRARIES.remove("tiny_library")
    assert 0 < error(model.up_proj.dequantize(), weight) < 0.01


LATE_IMPORTS = """
import sys, torch, qregistry as qr, qregistry_torch_core.backend
assert not torch.nn.modules.module._global_module_registration_hooks
layer = qr.quantize(torch.nn.Linear(128, 256, bias=False), {"quantization": "wint8"})
qr.save(torch.nn.Sequential(layer), sys.argv[1] + "/plain")
assert not {"transformers", "diffusers", "peft", "qregistry_torch"} & set(sys.modules)

import transformers
config = transformers.AutoConfig.from_pretrained(sys.argv[1] + "/float")
model = transformers.AutoModelForCausalLM.from_config(config)
model.model.layers[0].mlp.up_proj = layer
model.save_pretrained(sys.argv[1] + "/out")
assert not {"diffusers", "peft"} & set(sys.modules)
"""


def test_a_library_is_patched_even_if_it_is_imported_after_quantizing(tmp_path):
    tiny_model().config.save_pretrained(tmp_path / "float")
    run_python("-c", LATE_IMPORTS, tmp_path)
    assert qr.resolve(None, tmp_path / "out").is_quantized


UNPICKLING = """
import pickle, sys, qregistry as qr
model = pickle.load(open(sys.argv[1] + "/model.pickle", "rb"))
model.save_pretrained(sys.argv[1] + "/out")

import peft
try:
    peft.get_peft_model(model, peft.LoHaConfig(target_modules=["up_proj"]))
except qr.QuantizationError as error:
    print(error)
"""


def test_an_unpickled_model_is_saved_and_guarded_in_a_fresh_process(tmp_path):
    pytest.importorskip("peft")
    model, ids = tiny_model(), torch.arange(3, 67)[None]
    qr.quantize(model, "wint4", {"data": [ids], "scaling": "fold", "rounding": "nearest"})
    (tmp_path / "model.pickle").write_bytes(pickle.dumps(model))
    assert "cannot follow the channel factors" in run_python("-c", UNPICKLING, tmp_path)
    back = qr.load(tmp_path / "out", backend="torch")
    with torch.no_grad():
        assert error(back(ids).logits, model(ids).logits) < 1e-5


def test_a_layer_that_was_quantized_by_hand_is_saved_or_refused(tmp_path):
    model, name = tiny_model(), "model.layers.0.mlp.up_proj"
    layer = model.get_submodule(name)
    method = qr.resolve("wint8").get_quant_method(layer, name)
    method.create_weights(layer)
    method.process_weights_after_loading(layer)
    with pytest.raises(qr.QuantizationError, match=f"{name} holds a packed weight"):
        model.save_pretrained(tmp_path)
    layer.quant_method = method
    model.save_pretrained(tmp_path)
    assert error(qr.read_weight(tmp_path, name), method.dequantize(layer)) == 0
