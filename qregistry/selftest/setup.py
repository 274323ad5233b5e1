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

from qregistry.api.loading import load
from qregistry.base.arrays import Module
from qregistry.base.errors import QuantizationError
from qregistry.bench import Testbed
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
        """`function(testbed, *arguments)`."""
        testbed = _testbed(self)
        if refusal(testbed):  # here a fallback is no fault
            warnings.simplefilter("ignore")
        with testbed.inference():
            return function(testbed, *arguments)


@cache
def _testbed(setup: Setup) -> Testbed:
    try:
        return Testbed(*setup)
    except QuantizationError as error:
        raise Unavailable(error) from error


def refusal(testbed: Testbed) -> str | None:
    """Why this device has no fast kernels at all, if so."""
    return missing_package("numba") if testbed.on_cpu else cuda_refusal(testbed.device)


def describe(testbed: Testbed) -> Found:
    found = testbed.describe()
    if testbed.device.type == "cuda" and not refusal(testbed):
        from qregistry.kernels.cuda.driver import open_gpu  # imports the bindings

        found["hardware"] = open_gpu(testbed.device).name  # with the driver's version
    return found


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for package in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found


def random_model(testbed: Testbed, sizes: Mapping[str, int]) -> Module:
    """A float Llama, built by the backend's model library."""
    device = f"cuda:{testbed.device.index}" if testbed.device.type == "cuda" else "cpu"
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(LLAMA | dict(sizes)))
        try:
            model = load(
                folder, None, testbed.backend.name, device, testbed.dtype, dynamic_load_weight=True
            )
        except QuantizationError as error:
            if isinstance(error.__cause__, ModuleNotFoundError):
                raise Unavailable(error) from error
            raise
    matrix = cache(lambda shape: testbed.random(*shape) / sizes["hidden_size"] ** 0.5)
    for tensor in testbed.backend.state(model).values():
        shape = tuple(tensor.shape)
        testbed.backend.write(tensor, matrix(shape) if shape[1:] else np.ones(shape, np.float32))
    return model
