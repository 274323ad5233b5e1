"""One GPU through the driver: its context, its limits, modules, and a little memory."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
from cuda.bindings import driver as cuda

from qregistry.kernels.runtime import Device


class DriverError(RuntimeError):
    """The CUDA driver refused a call."""


def checked(result: tuple) -> Any:
    """The value of a driver call that succeeded."""
    if result[0]:
        raise DriverError(f"the CUDA driver answered {cuda.CUresult(result[0]).name}")
    return result[-1]


class Gpu:
    """A device's primary context, which is the one that frameworks use.

    Its memory calls run on a stream of its own, so they may be made while a graph is captured.
    """

    def __init__(self, index: int) -> None:
        checked(cuda.cuInit(0))
        device = checked(cuda.cuDeviceGet(index))
        self.context = checked(cuda.cuDevicePrimaryCtxRetain(device))
        self.handle = int(self.context)
        self.kernels: dict[str, Any] = {}  # launch.py's, which it loaded here
        self._counters: dict[tuple[int, int], int] = {}
        self.processors, self.shared_memory = (
            checked(cuda.cuDeviceGetAttribute(attribute, device))
            for attribute in (
                cuda.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
                cuda.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN,
            )
        )
        name = checked(cuda.cuDeviceGetName(100, device)).split(b"\0")[0].decode()
        self.version = checked(cuda.cuDriverGetVersion())  # 12040 for CUDA 12.4
        self.name = f"{name}, driver {self.version}"
        with self._aside():
            flags = cuda.CUstream_flags.CU_STREAM_NON_BLOCKING
            self.stream = int(checked(cuda.cuStreamCreate(flags)))

    @contextmanager
    def current(self) -> Iterator[None]:
        checked(cuda.cuCtxPushCurrent(self.context))
        try:
            yield
        finally:
            cuda.cuCtxPopCurrent()

    @contextmanager
    def _aside(self) -> Iterator[None]:
        """Work that is no part of any capture in progress, and must not invalidate it."""
        relaxed = cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        with self.current():
            mode = checked(cuda.cuThreadExchangeStreamCaptureMode(relaxed))
            try:
                yield
            finally:
                cuda.cuThreadExchangeStreamCaptureMode(mode)

    def load(self, cubin: bytes, name: str, shared: int) -> cuda.CUfunction:
        """A function that may use `shared` bytes of dynamic shared memory."""
        if shared > self.shared_memory:
            raise DriverError(f"{name} needs {shared} bytes of shared memory")
        limit = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        with self._aside():
            module = checked(cuda.cuModuleLoadData(cubin))
            function = checked(cuda.cuModuleGetFunction(module, name.encode()))
            checked(cuda.cuFuncSetAttribute(function, limit, shared))
        return function

    def allocate(self, size: int, fill: int = 0) -> int:
        """The address of `size` bytes that all hold `fill`."""
        with self._aside():
            address = int(checked(cuda.cuMemAllocAsync(size, self.stream)))
            checked(cuda.cuMemsetD8Async(address, fill, size, self.stream))
            checked(cuda.cuStreamSynchronize(self.stream))
        return address

    def free(self, address: int) -> None:
        with self._aside():
            checked(cuda.cuMemFreeAsync(address, self.stream))
            checked(cuda.cuStreamSynchronize(self.stream))

    def write(self, address: int, array: np.ndarray) -> None:
        with self._aside():
            checked(cuda.cuMemcpyHtoDAsync(address, array.ctypes.data, array.nbytes, self.stream))
            checked(cuda.cuStreamSynchronize(self.stream))

    def read(self, address: int, array: np.ndarray) -> None:
        with self._aside():
            checked(cuda.cuMemcpyDtoHAsync(array.ctypes.data, address, array.nbytes, self.stream))
            checked(cuda.cuStreamSynchronize(self.stream))

    def capture(self, stream: int) -> int:
        """The number of the graph capture that a stream is part of, or 0."""
        if not stream:  # the default stream cannot be captured
            return 0
        result = cuda.cuStreamGetCaptureInfo(stream)
        checked(result)
        return int(result[2]) if result[1] else 0

    def counters(self, stream: int) -> int:
        """Int32 zeros, four per multiprocessor, that each kernel which uses them sets back.

        Kernels that may run at once never share them: each stream and each graph has its own.
        """
        key = stream, self.capture(stream)
        if key not in self._counters:
            self._counters[key] = self.allocate(16 * self.processors)
        return self._counters[key]


@cache
def open_gpu(device: Device) -> Gpu:
    return Gpu(device.index)
