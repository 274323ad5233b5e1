"""The framework, device and type that a benchmark runs on."""

import platform
import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from qregistry.backend import get_backend
from qregistry.base.arrays import FLOATS, Array, Module, Tensor
from qregistry.base.errors import QuantizationError, unknown_choice
from qregistry.base.threads import thread_count
from qregistry.kernels.devices import find_device
from qregistry.loading.library import language_library

Emit = Callable[[int], None]
Generate = Callable[[list[int], int, Emit], None]  # as `ModelLibrary.generate`


class Testbed:
    """`like` is a tensor of its type, on its device."""

    __test__ = False  # pytest would collect it by its name

    def __init__(
        self, backend: str | None = None, device: str | None = None, dtype: str | None = None
    ) -> None:
        self.backend = get_backend(backend)
        self.device = find_device(device)
        self.on_cpu = self.device.type == "cpu"
        self.dtype = dtype or ("float32" if self.on_cpu else "bfloat16")
        name = self.backend.name
        if self.dtype not in FLOATS:
            raise unknown_choice("dtype", dtype, FLOATS)
        if self.on_cpu and self.dtype not in self.backend.cpu_floats:
            raise QuantizationError(f"{name} has no {dtype} on a CPU; leave out the dtype")
        if not (self.on_cpu or self.backend.has_gpu()):
            raise QuantizationError(f"this build of {name} cannot use a GPU; pass --device cpu")
        there = self.backend.on_device("cpu" if self.on_cpu else f"cuda:{self.device.index}")
        self.like = self.backend.empty(there, (1,), self.dtype)

    def linear(self, weight: Array) -> Module:
        return self.backend.linear(weight, like=self.like)

    def tensor(self, array: Array) -> Tensor:
        return self.backend.tensor(array, self.like, self.dtype)

    def random(self, *shape: int) -> Array:
        """Normal float32 values on the device, the same in every run."""
        values = np.random.default_rng(shape).standard_normal(shape, np.float32)
        return self.backend.array(self.backend.tensor(values, self.like))

    def inference(self) -> AbstractContextManager[None]:
        return self.backend.inference(self.like)

    def synchronize(self) -> None:
        if not self.on_cpu:
            self.backend.synchronize()

    def describe(self) -> dict[str, str]:
        return {
            "backend": self.backend.name,
            "device": str(self.device),
            "hardware": _describe_cpu() if self.on_cpu else self.backend.gpu_name(self.like),
            "dtype": self.dtype,
        }

    def decoding_peers(self, model: Module) -> dict[str, Generate]:
        """The model library's own way to decode, where ours is another."""
        if not language_library(model).has_fused_step:
            return {}
        return {str(self.backend.library): partial(self._library_generate, model)}

    def _library_generate(self, model: Any, prompt: list[int], count: int, emit: Emit) -> None:
        streamer = SimpleNamespace(put=lambda ids: emit(int(ids.flatten()[-1])), end=lambda: None)
        ids = self.backend.tensor(np.array([prompt]), self.like)
        model.generate(ids, max_new_tokens=count, do_sample=False, streamer=streamer)


def _describe_cpu() -> str:
    info = Path("/proc/cpuinfo")
    found = info.exists() and re.search(r"model name\s*: (.*)", info.read_text())
    return f"{found[1] if found else platform.machine()}, threads: {thread_count()}"
