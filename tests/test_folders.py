"""Which files of a folder are its weights. transformers and diffusers are the oracles."""

import json
import os

import numpy as np
import pytest
from safetensors.numpy import save_file

import qregistry as qr
from qregistry.checkpoint import Checkpoint

torch = pytest.importorskip("torch")


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("{}")


@pytest.mark.parametrize("zipped", [True, False])
def test_a_torch_pickle_is_read_as_torch_reads_it(zipped, tmp_path):
    whole = torch.randn(6, 8)
    state = torch.nn.Linear(3, 2).state_dict() | {
        "view": whole[2:4],
        "transposed": whole.T,
        "parameter": torch.nn.Parameter(whole.bfloat16()),
        "expanded": torch.arange(4).expand(2, 4),
        "scalar": torch.tensor(True),
        "empty": torch.zeros(0, 3),
    }
    if zipped:
        state["fp8"] = whole.to(torch.float8_e4m3fn)
    torch.save(state, tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    tensors = Checkpoint.of(tmp_path).tensors
    assert tensors.keys() == state.keys()
    for name, tensor in state.items():
        assert f"torch.{tensors[name].dtype}" == str(tensor.dtype)
        assert np.array_equal(tensors[name].read().astype("f4"), tensor.detach().float())


def test_a_torch_pickle_runs_no_code_and_is_not_read_past_its_end(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    path = tmp_path / "pytorch_model.bin"
    torch.save({"weight": MakesAFolder()}, path)
    with pytest.raises(qr.QuantizationError, match="asks to run .*mkdir"):
        Checkpoint.of(tmp_path)
    assert not (tmp_path / "made").exists()
    torch.save({"weight": torch.ones(64, 64)}, path, _use_new_zipfile_serialization=False)
    path.write_bytes(path.read_bytes()[:-4])
    with pytest.raises(qr.QuantizationError, match="truncated"):
        Checkpoint.of(tmp_path)


def test_other_files_are_all_but_the_weights_and_their_copies(tmp_path):
    kept = ["tokenizer.model", "adapter_config.json", "adapter_model.safetensors", "modeling_x.py"]
    kept += ["sparse_linear.pt", "1_Pooling/config.json", "2_Dense/model.safetensors", "LICENSE"]
    copies = ["consolidated.safetensors", "pytorch_model.bin.index.json", "model.fp16.safetensors"]
    copies += ["pytorch_model-00001-of-00002.bin", "model.safetensors.index.fp16.json", "a.gguf"]
    copies += ["original/params.json", "checkpoint-5/rng_state.pth", "int4/tokenizer.json"]
    touch(tmp_path, *kept, *copies, ".git/HEAD", "hf_quant_config.json", "__pycache__/x.pyc")
    for folder in (tmp_path, tmp_path / "int4"):
        (folder / "config.json").write_text(json.dumps({"model_type": "llama"}))
    save_file({"weight": np.ones(1)}, tmp_path / "model.safetensors")
    assert set(Checkpoint.of(tmp_path).other_files()) == {tmp_path / name for name in kept}
