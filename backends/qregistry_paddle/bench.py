"""`qregistry bench` on Paddle."""

import importlib.util
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager

import paddle
from paddle import nn

from qregistry import bench
from qregistry.backend import Backend
from qregistry.base.arrays import Array
from qregistry.base.errors import QuantizationError, require
from qregistry.base.threads import thread_count
from qregistry.numerics.scheme import Scheme


class Stage(bench.Stage):
    def __init__(self, backend: Backend, device: str | None, dtype: str | None) -> None:
        super().__init__(backend, device, dtype)
        self.on_gpu = self.device.type == "cuda"
        if not self.on_gpu and self.dtype != "float32":
            raise QuantizationError("Paddle computes only in float32 on a CPU; leave out the dtype")
        try:
            paddle.set_device(f"gpu:{self.device.index}" if self.on_gpu else "cpu")
        except ValueError as error:
            raise QuantizationError(
                "this build of Paddle cannot use a GPU; pass --device cpu"
            ) from error
        self.like = paddle.zeros([1], self.dtype)

    def linear(self, weight: Array) -> nn.Linear:
        n, k = weight.shape
        layer = nn.Linear(k, n, nn.initializer.Constant(), bias_attr=False).to(dtype=self.dtype)
        self.backend.write(layer.weight, weight.T)
        return layer

    def inference(self) -> AbstractContextManager:
        return paddle.no_grad()

    def capture(self, calls: Sequence[Callable]) -> Callable[[], float]:
        graph = require("paddle.device.cuda.graphs", "paddle").CUDAGraph()
        graph.capture_begin()
        for call in calls:
            call()
        graph.capture_end()

        def replay(times: int = 8) -> float:
            self.synchronize()
            start = time.perf_counter()
            for _ in range(times):
                graph.replay()
            self.synchronize()
            return (time.perf_counter() - start) / times

        return replay

    def synchronize(self) -> None:
        if self.on_gpu:
            paddle.device.synchronize()

    def gpu_name(self) -> str:
        return paddle.device.cuda.get_device_name()

    def peers(self, weight: Array, scheme: Scheme) -> Iterator[bench.Contestant]:
        """On a CPU, torch's operators and its float layer, which unlike Paddle's is threaded."""
        if self.on_gpu or not importlib.util.find_spec("torch"):
            return
        require("torch", "torch").set_num_threads(thread_count())
        others = require("qregistry_torch_core.bench", "torch")
        yield from others.cpu_peers(weight, scheme)
        yield others.float32_peer(weight)
