"""Running kernels with no framework, on the driver's own memory and stream."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from qregistry.base.arrays import FLOATS, Array, dtype_name
from qregistry.kernels.runtime import Device, Runtime

from . import driver


class DeviceMemory:
    """Device memory with a shape."""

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
        self.place, self.gpu = device, driver.open_gpu(device)
        self.addresses: list[int] = []

    def __enter__(self) -> "DriverRuntime":
        return self

    def __exit__(self, *error: object) -> None:
        for address in self.addresses:
            self.gpu.free(address)

    def device(self, tensor: Any) -> Device:
        return self.place

    def dtype(self, tensor: Any) -> str:
        return dtype_name(tensor)

    def empty(self, like: Any, shape: tuple[int, ...], dtype: str | None = None) -> DeviceMemory:
        dtype = dtype or self.dtype(like)
        size = math.prod(shape) * np.dtype(FLOATS.get(dtype, dtype)).itemsize
        self.addresses.append(self.gpu.allocate(size, 0xFF))  # NaN, if it is never written
        return DeviceMemory(self.addresses[-1], shape, dtype)

    def upload(self, array: np.ndarray | None) -> DeviceMemory | None:
        if array is None:
            return None
        block = self.empty(array, array.shape)
        self.gpu.write(block.address, np.ascontiguousarray(array))
        return block

    def upload_all(self, arrays: Mapping[str, np.ndarray]) -> dict[str, Any]:
        return {name: self.upload(array) for name, array in arrays.items()}

    def array(self, tensor: Any) -> Array:
        """A block is copied."""
        if not isinstance(tensor, DeviceMemory):
            return tensor
        array = np.empty(tensor.shape, FLOATS.get(tensor.dtype, tensor.dtype))
        self.gpu.read(tensor.address, array)
        return array

    def tensor(self, array: Array, like: Any, dtype: str | None = None) -> Array:
        return array

    def matmul(self, x: Any, weight: Any, bias: Any, out: Any) -> None:
        """On the host: there is no vendor's library without a framework."""
        y = self.array(x).astype(np.float32) @ self.array(weight).astype(np.float32).T
        if bias is not None:
            y += self.array(bias).astype(np.float32)
        self.gpu.write(out.address, y.astype(FLOATS[out.dtype]))

    def stream(self, device: Device) -> int:
        return self.gpu.stream
