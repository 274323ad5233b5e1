"""Helpers that many test modules share."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from qregistry.backend import backend_of, get_backend
from qregistry.checkpoint.headers import read_safetensors

ROOT = Path(__file__).parents[1]
DATA = ROOT / "tests" / "data"
CHECKPOINTS = sorted(path.name for path in (DATA / "checkpoints").iterdir() if path.is_dir())
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"

# Settings for `tiny_model`.
TINY_SIZES = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "vocab_size": 160,
}
_TOP = {"num_experts_per_tok": 2}
_LATENT = {"q_lora_rank": 64, "kv_lora_rank": 32, "qk_rope_head_dim": 32, "qk_nope_head_dim": 16}
MOE_MODELS = {
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 64, **_TOP},
    "mixtral": {"num_local_experts": 4, **_TOP},
    "ernie4_5_moe": {"moe_num_experts": 4, "moe_k": 2, "moe_intermediate_size": 128},
    "gpt_oss": {"num_local_experts": 4, "intermediate_size": 128, **_TOP},
    "deepseek_v3": {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "v_head_dim": 32}
    | {"first_k_dense_replace": 1, "moe_intermediate_size": 64, "num_key_value_heads": 4}
    | _LATENT
    | _TOP,
}


def external(name):
    """A file that may not be shipped with the project; the test is skipped without it."""
    path = Path(os.environ.get("QREGISTRY_TEST_DATA", "/nonexistent")) / name
    if not path.exists():
        pytest.skip(f"QREGISTRY_TEST_DATA does not hold {name}")
    return path


def error(found, expected):
    """The relative distance."""
    found, expected = (np.asarray(to_numpy(a), np.float64) for a in (found, expected))
    assert found.shape == expected.shape
    return np.linalg.norm(found - expected) / (np.linalg.norm(expected) or 1)


def to_numpy(tensor):
    if isinstance(tensor, np.ndarray):
        return tensor
    backend = backend_of(tensor)
    return np.array(backend.array(tensor.cpu())).astype(np.float32)


def read_tensors(path):
    return {name: header.read() for name, header in read_safetensors(Path(path)).items()}


def write_checkpoint(folder, config, tensors):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    dense = {name: np.require(array, requirements="C") for name, array in tensors.items()}
    safetensors.numpy.save_file(dense, folder / "model.safetensors", {"format": "pt"})
    return folder


def edited(name, folder, edit):
    """A copy of a reference checkpoint, after `edit(config, tensors)` has changed them in place."""
    shutil.copytree(DATA / "checkpoints" / name, folder, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    tensors = read_tensors(folder / "model.safetensors")
    edit(config, tensors)
    return write_checkpoint(folder, config, tensors)


def run_python(*arguments, env=None, cwd=None):
    """A fresh process, which must succeed; returns its stdout."""
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        capture_output=True,
        text=True,
        env=os.environ | (env or {}),
        cwd=cwd,
        timeout=600,  # a rank whose peer has failed would wait for ever
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


class Framework:
    """Builds like models on torch and on Paddle. Weights are numpy [out, in]."""

    def __init__(self, name):
        self.name, self.lib = name, pytest.importorskip(name)
        self.nn = self.lib.nn

    def tensor(self, array, dtype="float32"):
        if self.name == "torch":
            return self.lib.tensor(array).to(getattr(self.lib, dtype))
        return self.lib.to_tensor(np.asarray(array)).astype(dtype)

    def linear(self, weight, bias=None, dtype="float32"):
        layer = get_backend(self.name).linear(weight, bias)
        return layer.to(dtype=getattr(self.lib, dtype))

    def tree(self, layers):
        """A model with these layers under these dotted names."""
        base = self.nn.Module if self.name == "torch" else self.nn.Layer
        root = base()
        for name, layer in layers.items():
            *parents, leaf = name.split(".")
            node = root
            for part in parents:
                if not hasattr(node, part):
                    setattr(node, part, base())
                node = getattr(node, part)
            setattr(node, leaf, layer)
        return root


def child(model, name):
    return dict(backend_of(model).modules(model))[name]


def tiny_model(model_type="llama", **settings):
    """A seeded two-layer transformers model in float32."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    sizes = TINY_SIZES | {
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    config = transformers.AutoConfig.for_model(model_type, **sizes | settings)
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
