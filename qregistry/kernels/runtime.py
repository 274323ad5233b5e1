"""What a kernel needs from a framework: memory, a stream and the vendor's own matmul."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from dataclasses import dataclass

import numpy as np

from qregistry.base.arrays import Array, Tensor
from qregistry.base.threads import thread_count


@dataclass(frozen=True)
class Device:
    """`capability` is CUDA's compute capability as one number, such as 90."""

    type: str = "cpu"
    index: int = 0
    capability: int = 0

    def __str__(self) -> str:
        return f"cuda:{self.index} (sm_{self.capability})" if self.type == "cuda" else self.type


class Runtime(ABC):
    """All that a kernel asks of a framework. Of a tensor it uses only what `Tensor` declares.

    A CPU needs the abstract methods alone, and a GPU `stream` too. The rest offer a faster path,
    which a framework may leave out. Dtypes are named as numpy names them, plus `bfloat16`.
    """

    threaded_matmul = True  # whether `matmul` uses all of `threads()` on a CPU

    @abstractmethod
    def device(self, tensor: Tensor) -> Device: ...

    @abstractmethod
    def dtype(self, tensor: Tensor) -> str: ...

    @abstractmethod
    def empty(self, like: Tensor, shape: tuple[int, ...], dtype: str | None = None) -> Tensor:
        """Uninitialized memory on the device of `like`, by default of its dtype."""

    @abstractmethod
    def array(self, tensor: Tensor) -> Array:
        """An array-API view that shares the tensor's memory: numpy on a CPU."""

    @abstractmethod
    def tensor(self, array: Array, like: Tensor, dtype: str | None = None) -> Tensor:
        """A contiguous tensor on the device of `like`, converted if `dtype` is given."""

    @abstractmethod
    def matmul(self, x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> None:
        """`out[:] = x @ weight.T + bias` by the vendor's library. Rows may have gaps between."""

    def to_floats(self, tensor: Tensor) -> np.ndarray:
        """A float32 copy on the host."""
        return np.array(self.array(tensor.cpu()), np.float32)

    def has_scaled_matmul(self, device: Device, blocks: bool) -> bool:
        """Whether `scaled_matmul` is safe to try, with scales per block or else per row."""
        return False

    def scaled_matmul(
        self, x: Tensor, x_scales: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None
    ) -> Tensor | None:
        """The vendor's FP8 matmul as bfloat16 [M, N], or None if it refuses these operands.

        `x` [M, K] and `codes` [N, K] are E4M3 bits. `x_scales` is float32 [C, M], and `scales` the
        weight's float32 buffer [T, C, R]. C is 1, or else K / 128 for blocks of 128 x 128.
        """
        return None

    def stream(self, device: Device) -> int:
        """The handle of the current CUDA stream."""
        raise NotImplementedError("this framework has no CUDA streams")

    def triton_device(self, tensor: Tensor) -> AbstractContextManager:
        """While entered, Triton's own launcher runs kernels on this tensor's device."""
        raise NotImplementedError("Triton's own launcher works only with torch")

    def release_memory(self, device: Device) -> None:  # noqa: B027
        """Return to the driver the memory that the framework keeps for later tensors."""

    def threads(self) -> int:
        """Threads for CPU kernels."""
        return thread_count()
