"""These tests need vLLM's own environment: run them with `make test-vllm`."""

import os
import re

import pytest

from support import MOE_MODELS, tiny_model

ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "-1",  # if it is empty, vLLM expects a GPU to appear later
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_CONFIGURE_LOGGING": "0",
}
KEPT = re.compile("norm|ln_|e_score")  # vLLM's CPU router ignores the last


@pytest.hookimpl(trylast=True)
def pytest_configure():
    os.environ.update(ENVIRONMENT)


@pytest.fixture(scope="session")
def float_model(tmp_path_factory):
    """Gives the folder of a tiny model. Its weights are large enough for any fault to show."""
    import torch

    root = tmp_path_factory.mktemp("float_models")
    saved = {}

    def save(model_type="llama", dtype="float32", seed=0, **settings):
        key = repr((model_type, dtype, seed, settings))
        if key not in saved:
            model = tiny_model(model_type, **MOE_MODELS.get(model_type, {}) | settings)
            torch.manual_seed(seed)
            for name, parameter in model.named_parameters():
                if not KEPT.search(name):  # biases too, which begin as zeros
                    parameter.data.normal_(std=0.08)
            saved[key] = root / str(len(saved))
            model.to(getattr(torch, dtype)).save_pretrained(saved[key])
        return saved[key]

    return save
