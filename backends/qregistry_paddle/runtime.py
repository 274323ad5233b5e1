"""Paddle's memory, streams and matmuls, for the kernels."""

import sys
from types import ModuleType

import ml_dtypes
import numpy as np
import paddle
from paddle import Tensor

from qregistry.base.arrays import Array, numpy_dtype
from qregistry.base.errors import QuantizationError
from qregistry.kernels.runtime import Device, Runtime

OLDEST_CUPY = 14  # the first that has bfloat16


def _cupy() -> ModuleType:
    """Paddle has no array API, so the quantizers work on CuPy's views of its GPU tensors."""
    try:
        import cupy
    except ImportError as error:
        found = "it is not installed" if error.name == "cupy" else f"it does not load ({error})"
    else:
        if int(cupy.__version__.partition(".")[0]) >= OLDEST_CUPY:
            return cupy
        found = f"this is CuPy {cupy.__version__}"
    cuda = paddle.version.cuda().partition(".")[0]
    raise QuantizationError(
        f"Paddle on a GPU needs CuPy {OLDEST_CUPY} or later for its own CUDA, but {found}. Remove "
        f"any other CuPy, and run: pip install 'cupy-cuda{cuda}x>={OLDEST_CUPY}'"
    )


class _Memory:
    """A CPU tensor as numpy sees it. Unlike DLPack under numpy 1, the view is writable."""

    def __init__(self, tensor: Tensor, dtype: np.dtype) -> None:
        self.tensor = tensor
        self.__array_interface__ = {
            "version": 3,
            "shape": tuple(tensor.shape),
            "strides": tuple(stride * dtype.itemsize for stride in tensor.strides),
            "typestr": f"|V{dtype.itemsize}",
            "data": (tensor.data_ptr(), False),
        }


class PaddleRuntime(Runtime):
    threaded_matmul = False  # importing Paddle limits its own matmuls to one thread

    def device(self, tensor: Tensor) -> Device:
        place = tensor.place
        if not place.is_gpu_place():
            return Device("cpu" if place.is_cpu_place() else str(place))
        major, minor = paddle.device.cuda.get_device_capability(place.gpu_device_id())
        return Device("cuda", place.gpu_device_id(), 10 * major + minor)

    def dtype(self, tensor: Tensor) -> str:
        return str(tensor.dtype).removeprefix("paddle.")

    def empty(self, like: Tensor, shape: tuple[int, ...], dtype: str | None = None) -> Tensor:
        kind = getattr(paddle, dtype) if dtype else like.dtype
        return paddle._C_ops.empty(list(shape), kind, like.place)

    def array(self, tensor: Tensor) -> Array:
        if tensor.place.is_gpu_place():
            return _cupy().from_dlpack(tensor.detach())
        dtype = numpy_dtype(self.dtype(tensor))
        if 0 in tensor.shape:
            return np.empty(tensor.shape, dtype)
        return np.asarray(_Memory(tensor, dtype)).view(dtype)

    def tensor(self, array: Array, like: Tensor, dtype: str | None = None) -> Tensor:
        if not isinstance(array, np.ndarray):
            tensor = paddle.from_dlpack(array).contiguous()
        else:
            bits = array.view(np.uint16) if array.dtype == ml_dtypes.bfloat16 else array
            tensor = paddle.to_tensor(np.require(bits, requirements="C"), place=like.place)
        return tensor.astype(dtype) if dtype and dtype != self.dtype(tensor) else tensor

    def matmul(self, x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> None:
        y = paddle.matmul(x, weight, transpose_y=True)
        out[:] = y if bias is None else y + bias

    def stream(self, device: Device) -> int:
        return paddle.device.current_stream(f"gpu:{device.index}").stream_base.cuda_stream

    def release_memory(self, device: Device) -> None:
        if device.type != "cuda":
            return
        if cupy := sys.modules.get("cupy"):  # Paddle cannot use what CuPy's pool keeps
            with cupy.cuda.Device(device.index):
                cupy.get_default_memory_pool().free_all_blocks()
        paddle.device.cuda.empty_cache()


RUNTIME = PaddleRuntime()
