"""torch's memory, streams and matmuls, for the kernels."""

import sys
from contextlib import AbstractContextManager
from functools import cache

import ml_dtypes
import numpy as np
import torch
from torch.torch_version import TorchVersion

from qregistry.base.arrays import Array
from qregistry.base.threads import paddle_set_omp, thread_count
from qregistry.kernels.dispatch import is_out_of_memory
from qregistry.kernels.runtime import Device, Runtime
from qregistry.layout import TILE


@cache
def _device(device: torch.device) -> Device:
    if device.type != "cuda" or torch.version.hip:
        return Device("rocm" if device.type == "cuda" else device.type, device.index or 0)
    major, minor = torch.cuda.get_device_capability(device)
    return Device("cuda", device.index, 10 * major + minor)


@cache
def _paddle_came_first() -> bool:
    """Then torch mistook Paddle's `OMP_NUM_THREADS=1` for the user's setting."""
    order = list(sys.modules)
    return paddle_set_omp() and order.index("paddle") < order.index("torch")


def from_array(array: Array) -> torch.Tensor:
    if not isinstance(array, np.ndarray):
        return torch.as_tensor(array)
    if not array.flags.writeable or any(stride < 0 for stride in array.strides):
        array = array.copy()
    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


class TorchRuntime(Runtime):
    def device(self, tensor: torch.Tensor) -> Device:
        return _device(tensor.device)

    def dtype(self, tensor: torch.Tensor) -> str:
        return str(tensor.dtype).removeprefix("torch.")

    def empty(
        self, like: torch.Tensor, shape: tuple[int, ...], dtype: str | None = None
    ) -> torch.Tensor:
        if dtype is None and shape:
            return like.new_empty(*shape)  # torch parses bare sizes soonest
        return like.new_empty(shape, dtype=getattr(torch, dtype) if dtype else None)

    def array(self, tensor: torch.Tensor) -> Array:
        tensor = tensor.detach()
        if not tensor.is_cpu:
            return tensor
        if tensor.dtype == torch.bfloat16:
            return tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
        return tensor.numpy()

    def tensor(self, array: Array, like: torch.Tensor, dtype: str | None = None) -> torch.Tensor:
        tensor = from_array(array)
        return tensor.to(like.device, getattr(torch, dtype) if dtype else tensor.dtype).contiguous()

    def matmul(
        self, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, out: torch.Tensor
    ) -> None:
        if x.is_cpu and x.dtype != torch.float32:  # oneDNN is slow on a strided result
            out.copy_(torch.nn.functional.linear(x, weight, bias))
        elif bias is None:
            torch.mm(x, weight.T, out=out)
        else:
            torch.addmm(bias.detach(), x, weight.T, out=out)

    def has_scaled_matmul(self, device: Device, blocks: bool) -> bool:
        if blocks:
            return device.capability == 90 and TorchVersion(torch.version.cuda or "0") >= (12, 9)
        # Until 2.12, torch clears the workspace of its sm_89 row-wise kernel on the default stream.
        return device.capability != 89 or TorchVersion(torch.__version__) >= (2, 12)

    def scaled_matmul(
        self,
        x: torch.Tensor,
        x_scales: torch.Tensor,
        codes: torch.Tensor,
        scales: torch.Tensor,
        bias: torch.Tensor | None,
    ) -> torch.Tensor | None:
        x, codes = x.view(torch.float8_e4m3fn), codes.view(torch.float8_e4m3fn)
        scales = scales.view(torch.float32)
        if len(x_scales) == 1:
            x_scales = x_scales.view(-1, 1)
            scales = scales.expand(-1, 1, TILE).reshape(1, -1)[:, : len(codes)].contiguous()
        else:
            x_scales, scales = x_scales.T, scales[::2, :, 0].contiguous().T
        try:
            y = torch._scaled_mm(x, codes.T, x_scales, scales, out_dtype=torch.bfloat16)
        except (RuntimeError, ValueError) as error:  # what it takes depends on the GPU and cuBLAS
            if is_out_of_memory(error):
                raise
            return None
        return y if bias is None else y.add_(bias.detach())

    def stream(self, device: Device) -> int:
        return torch._C._cuda_getCurrentRawStream(device.index)

    def triton_device(self, tensor: torch.Tensor) -> AbstractContextManager:
        return torch.cuda.device_of(tensor)

    def release_memory(self, device: Device) -> None:
        # Freeing memory would invalidate a capture.
        if device.type in ("cuda", "rocm") and not torch.cuda.is_current_stream_capturing():
            torch.cuda.empty_cache()

    def threads(self) -> int:
        count = torch.get_num_threads()
        return thread_count() if count == 1 and _paddle_came_first() else count


RUNTIME = TorchRuntime()
