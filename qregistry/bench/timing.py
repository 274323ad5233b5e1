"""How calls are timed: with cold caches, in interleaved rounds, by the median."""

import platform
import re
import statistics
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from qregistry.backend import Backend, get_backend
from qregistry.base.arrays import FLOATS, Array, Tensor
from qregistry.base.errors import require, unknown_choice
from qregistry.base.threads import thread_count, unpin
from qregistry.kernels.devices import find_device
from qregistry.numerics.scheme import Scheme

Call = Callable[[], Any]
Generate = Callable[[list[int], int, Callable[[int], None]], None]  # as `Backend.generate`

ROUNDS = 9
ROUND_SECONDS = 0.02  # a round leaves out copies that would take it beyond this
COLD_BYTES = {"cpu": 128 << 20, "cuda": 300 << 20}  # several times the last-level cache
MAX_COPIES = {"cpu": 6, "cuda": 2048}  # a CPU's caches are also swept before each round


@dataclass
class Contestant:
    """One way to multiply by a weight.

    Attributes:
        build: Makes a layer with its own copy of the weight.
        nbytes: About what one copy holds.
        tolerance: The relative error beyond which its result is wrong.
        take: Turns a float32 array into the layer's input, outside the timing.
        weight: The float32 matrix that the tolerance refers to, if not the unquantized one.
    """

    name: str
    build: Callable[[], Callable]
    nbytes: int
    tolerance: float
    take: Callable[[Array], Any]
    weight: Array | None = None


class Stage(ABC):
    """A framework on one device. A backend's module `bench` has a subclass of the same name."""

    like: Tensor  # any tensor on the device
    has_fused_step = False

    def __init__(self, backend: Backend, device: str | None, dtype: str | None) -> None:
        self.backend, self.device = backend, find_device(device)
        self.dtype = dtype or ("float32" if self.device.type == "cpu" else "bfloat16")
        if self.dtype not in FLOATS:
            raise unknown_choice("dtype", dtype, FLOATS)

    @abstractmethod
    def linear(self, weight: Array) -> Any:
        """The framework's float layer, with a copy of this [N, K] weight."""

    @abstractmethod
    def inference(self) -> AbstractContextManager:
        """Selects the device and switches gradients off."""

    @abstractmethod
    def capture(self, calls: Sequence[Call]) -> Callable[[], float]:
        """Records a CUDA graph. The result replays it, and returns the device's seconds."""

    @abstractmethod
    def synchronize(self) -> None: ...

    @abstractmethod
    def gpu_name(self) -> str: ...

    def peers(self, weight: Array, scheme: Scheme) -> Iterable[Contestant]:
        """The kernels within this framework's reach that compete with a scheme."""
        return ()

    def check_step(self, model: Any) -> None:
        """Raise, with the reason, unless the model gets a right fused decoding step."""
        raise NotImplementedError

    def decoding_peers(self, model: Any) -> dict[str, Generate]:
        """Other libraries' ways to decode a float model, by name."""
        return {}

    def tensor(self, array: Array) -> Tensor:
        return self.backend.tensor(array, self.like, self.dtype)

    def random(self, *shape: int) -> Array:
        """Normal float32 values on the device, the same in every run."""
        values = np.random.default_rng(shape).standard_normal(shape, np.float32)
        return self.backend.array(self.backend.tensor(values, self.like))

    def copies(self, nbytes: int) -> int:
        """How many copies of a weight keep each read cold."""
        return min(COLD_BYTES[self.device.type] // nbytes + 2, MAX_COPIES[self.device.type])

    def describe(self) -> dict[str, Any]:
        on_cpu = self.device.type == "cpu"
        return {
            "backend": self.backend.name,
            "device": str(self.device),
            "hardware": f"{_cpu_name()}, threads: {thread_count()}" if on_cpu else self.gpu_name(),
            "dtype": self.dtype,
        }


def open_stage(
    backend: str | None = None, device: str | None = None, dtype: str | None = None
) -> Stage:
    chosen = get_backend(backend)
    package = type(chosen).__module__.partition(".")[0]
    return require(f"{package}.bench", chosen.name).Stage(chosen, device, dtype)


def race(
    stage: Stage, calls: Mapping[str, Sequence[Call]], eager: Iterable[str] = ()
) -> dict[str, dict[str, float]]:
    """Microseconds per call (`us`) for each contestant, given a call on each copy of its weight.

    On a GPU that is the time in a replayed graph, and `host_us` is what an eager call costs the
    host. Those named in `eager` cannot be captured, and are timed by the clock.
    """
    on_cpu = stage.device.type == "cpu"
    rounds: dict[tuple[str, str], tuple[Callable[[], float], int]] = {}
    for name, each in calls.items():
        each[0]()  # compiles
        once = _clock(each[:1], stage.synchronize)
        each = each[: max(2, int(ROUND_SECONDS / once)) if on_cpu or once > 1e-3 else None]
        if on_cpu:
            rounds[name, "us"] = partial(_cold, each), len(each) - 1
        elif name in eager:
            rounds[name, "us"] = partial(_clock, each, stage.synchronize), len(each)
        else:
            rounds[name, "us"] = stage.capture(each), len(each)
            few = [each[0]] * 16  # too few to fill the launch queue, and so to wait for the GPU
            rounds[name, "host_us"] = partial(_host, few, stage.synchronize), len(few)
    samples = [{key: run() / n for key, (run, n) in rounds.items()} for _ in range(ROUNDS)]
    result: dict[str, dict[str, float]] = {name: {} for name in calls}
    for name, unit in rounds:
        result[name][unit] = 1e6 * statistics.median(sample[name, unit] for sample in samples)
    return result


def _clock(calls: Sequence[Call], wait: Call = lambda: None) -> float:
    wait()
    start = time.perf_counter()
    for call in calls:
        call()
    wait()
    return time.perf_counter() - start


def _host(calls: Sequence[Call], wait: Call) -> float:
    wait()
    return _clock(calls)


def _cold(calls: Sequence[Call]) -> float:
    """The sweep also outlasts the spinning of the previous contestant's idle threads."""
    with ThreadPoolExecutor(thread_count(), initializer=unpin) as pool:
        list(pool.map(np.max, [_ballast()] * thread_count()))
    calls[0]()  # wakes this one's threads, and brings its code back
    return _clock(calls[1:])


@cache
def _ballast() -> np.ndarray:
    return np.ones(COLD_BYTES["cpu"], np.uint8)


def _cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    found = info.exists() and re.search(r"model name\s*: (.*)", info.read_text())
    return found[1] if found else platform.machine()
