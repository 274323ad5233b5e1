"""The framework and device under test, and a random model on them."""

import json
import platform
import tempfile
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import numpy as np

from qregistry.api.models import load
from qregistry.base.arrays import Module
from qregistry.base.errors import QuantizationError
from qregistry.bench import Stage, open_stage
from qregistry.kernels.cuda.support import cuda_refusal
from qregistry.kernels.dispatch import missing_package

from .checks import Found, Unavailable

PACKAGES = (
    "qregistry", "numpy", "numba", "triton", "cuda-bindings", "torch", "transformers",
    "paddlepaddle", "paddlepaddle-gpu", "paddleformers", "cupy-cuda12x", "cupy-cuda13x",
    "humming-kernels", "onnxruntime",
)  # fmt: skip
LLAMA = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "max_position_embeddings": 1024,
    "eos_token_id": None,
    "tie_word_embeddings": False,
}


class Setup(NamedTuple):
    """As the user gave them. Only a part's own process opens the framework and the device."""

    backend: str | None = None
    device: str | None = None
    dtype: str | None = None

    def call(self, function: Callable[..., Found], *arguments: object) -> Found:
        """`function(stage, *arguments)`."""
        stage = _stage(self)
        if refusal(stage):  # here a fallback is no fault
            warnings.simplefilter("ignore")
        with stage.inference():
            return function(stage, *arguments)


@cache
def _stage(setup: Setup) -> Stage:
    try:
        return open_stage(*setup)
    except QuantizationError as error:
        raise Unavailable(error) from error


def refusal(stage: Stage) -> str | None:
    """Why this device has no fast kernels at all, if so."""
    return missing_package("numba") if stage.device.type == "cpu" else cuda_refusal(stage.device)


def describe(stage: Stage) -> Found:
    found = stage.describe()
    if stage.device.type == "cuda" and not refusal(stage):
        from qregistry.kernels.cuda.driver import open_gpu  # imports the bindings

        found["hardware"] = open_gpu(stage.device).name  # with the driver's version
    return found


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for package in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found


def random_model(stage: Stage, sizes: Mapping[str, int]) -> Module:
    """A float Llama, built by the backend's model library."""
    device = f"cuda:{stage.device.index}" if stage.device.type == "cuda" else "cpu"
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(LLAMA | dict(sizes)))
        try:
            model = load(
                folder, None, stage.backend.name, device, stage.dtype, dynamic_load_weight=True
            )
        except QuantizationError as error:
            if isinstance(error.__cause__, ModuleNotFoundError):
                raise Unavailable(error) from error
            raise
    matrix = cache(lambda shape: stage.random(*shape) / sizes["hidden_size"] ** 0.5)
    for tensor in stage.backend.state(model).values():
        shape = tuple(tensor.shape)
        stage.backend.write(tensor, matrix(shape) if shape[1:] else np.ones(shape, np.float32))
    return model
