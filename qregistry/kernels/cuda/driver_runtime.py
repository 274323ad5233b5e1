"""Running kernels with no framework, on the driver's own memory and stream."""

import math
from collections.abc import Mapping
from typing import cast, overload

import numpy as np

from qregistry.base.arrays import Array, Tensor, numpy_dtype
from qregistry.kernels.runtime import Device, Runtime

from . import driver


class DeviceMemory:
    """Device memory with a shape: as much of a `Tensor` as a launch needs."""

    def __init__(self, address: int, shape: tuple[int, ...], dtype: str) -> None:
        self.address, self.shape, self.dtype = address, shape, dtype

    def data_ptr(self) -> int:
        return self.address

    def __getitem__(self, rows: slice) -> "DeviceMemory":
        """Its first rows."""
        assert not rows.start
        return DeviceMemory(self.address, (rows.stop, *self.shape[1:]), self.dtype)


class DriverRuntime(Runtime):
    """The runtime of no framework: blocks for the kernels, and numpy arrays for the oracle."""

    def __init__(self, device: Device) -> None:
        self.place = device
        self.gpu = driver.open_gpu(device)
        self.addresses: list[int] = []

    def __enter__(self) -> "DriverRuntime":
        return self

    def __exit__(self, *error: object) -> None:
        for address in self.addresses:
            self.gpu.free(address)

    def device(self, tensor: Tensor) -> Device:
        return self.place

    def dtype(self, tensor: Tensor | Array) -> str:
        return str(tensor.dtype)

    def empty(
        self, like: Tensor | Array, shape: tuple[int, ...], dtype: str | None = None
    ) -> Tensor:
        dtype = dtype or self.dtype(like)
        size = math.prod(shape) * numpy_dtype(dtype).itemsize
        self.addresses.append(self.gpu.allocate(size, 0xFF))  # NaN, if it is never written
        return cast(Tensor, DeviceMemory(self.addresses[-1], shape, dtype))

    @overload
    def upload(self, array: Array) -> Tensor: ...
    @overload
    def upload(self, array: None) -> None: ...
    def upload(self, array: Array | None) -> Tensor | None:
        if array is None:
            return None
        block = self.empty(array, array.shape)
        self.gpu.write(block.data_ptr(), np.ascontiguousarray(array))
        return block

    def upload_all(self, arrays: Mapping[str, Array]) -> dict[str, Tensor]:
        return {name: self.upload(array) for name, array in arrays.items()}

    def array(self, tensor: Tensor) -> Array:
        """A block is copied."""
        if isinstance(tensor, np.ndarray):
            return tensor
        array = np.empty(tensor.shape, numpy_dtype(self.dtype(tensor)))
        self.gpu.read(tensor.data_ptr(), array)
        return array

    def tensor(self, array: Array, like: Tensor, dtype: str | None = None) -> Tensor:
        """It stays on the host, and is not rounded."""
        return cast(Tensor, array)

    def matmul(self, x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> None:
        """On the host: there is no vendor's library without a framework."""
        y = self.array(x).astype(np.float32) @ self.array(weight).astype(np.float32).T
        if bias is not None:
            y += self.array(bias).astype(np.float32)
        self.gpu.write(out.data_ptr(), y.astype(numpy_dtype(self.dtype(out))))

    def stream(self, device: Device) -> int:
        return self.gpu.stream
