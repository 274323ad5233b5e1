"""Helpers that work alike on numpy, torch and CuPy arrays."""

import ctypes
import platform
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any, Protocol, TypeAlias

import array_api_compat
import numpy as np

from .errors import unknown_choice

# A numpy, torch or CuPy array. Code that keeps to the array API reads the same for all three, so
# numpy's type stands for them.
Array: TypeAlias = np.ndarray


class Tensor(Protocol):
    """A framework's own tensor, as far as the core and the kernels use it."""

    shape: Sequence[int]
    dtype: object
    itemsize: int
    requires_grad: bool
    T: "Tensor"
    mT: "Tensor"

    def data_ptr(self) -> int: ...
    def is_contiguous(self) -> bool: ...
    def contiguous(self) -> "Tensor": ...
    def reshape(self, shape: Sequence[int], /) -> "Tensor": ...
    def cpu(self) -> "Tensor": ...
    def detach(self) -> "Tensor": ...
    def clone(self) -> "Tensor": ...
    def fill_(self, value: float, /) -> "Tensor": ...
    def fmax(self, other: "Tensor", /) -> "Tensor": ...
    def item(self) -> float: ...
    def __getitem__(self, index: object, /) -> "Tensor": ...
    def __iter__(self) -> Iterator["Tensor"]: ...
    def __add__(self, other: "Tensor", /) -> "Tensor": ...
    def __sub__(self, other: "Tensor", /) -> "Tensor": ...
    def __matmul__(self, other: "Tensor", /) -> "Tensor": ...


class Module(Protocol):
    """A framework's layer or model. Only its backend knows what lies inside."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...


@cache
def numpy_dtype(name: str) -> np.dtype:
    import ml_dtypes  # slow to import, and `explain` never needs it

    return np.dtype(getattr(ml_dtypes, name, name))


class _Floats(Mapping[str, np.dtype]):
    """The types of float weights and inputs."""

    names = ("float32", "float16", "bfloat16")

    def __getitem__(self, name: str) -> np.dtype:
        if name not in self.names:
            raise KeyError(name)
        return numpy_dtype(name)

    def __contains__(self, name: object) -> bool:
        return name in self.names

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)


FLOATS = _Floats()
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_SHORT = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


def float_name(dtype: object) -> str | None:
    """A float type as a user or a framework spells it; None for no choice."""
    name = str(dtype).strip().lower().rpartition(".")[2]
    if name not in (*FLOATS, *_SHORT, "none", "auto"):
        raise unknown_choice("dtype", name, FLOATS)
    return name if name in FLOATS else _SHORT.get(name)


def namespace(array: Array) -> Any:
    return array_api_compat.array_namespace(array)


def dtype_name(array: Array) -> str:
    return str(array.dtype).rpartition(".")[2]


def cast(array: Array, dtype: str) -> Array:
    """Convert by value; an array that already has the type is not copied."""
    xp = namespace(array)
    return xp.astype(array, getattr(xp, dtype), copy=False)


def bitcast(array: Array, dtype: str) -> Array:
    return array.view(getattr(namespace(array), dtype))


def asarray_like(array: Array, values: Any, dtype: str | None = None) -> Array:
    """`values` in the library and on the device of `array`."""
    xp = namespace(array)
    options = {"dtype": dtype and getattr(xp, dtype), "device": array_api_compat.device(array)}
    if isinstance(values, int | float):  # filled on the device: a graph cannot capture an upload
        return xp.full((), values, **options)
    return xp.asarray(values, **options)


def to_numpy(array: Array) -> np.ndarray:
    return np.asarray(array_api_compat.to_device(array, "cpu"))


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def pad(array: Array, *shape: int) -> Array:
    """Extend with zeros to `shape`."""
    if tuple(array.shape) == shape:
        return array
    out = namespace(array).zeros(shape, dtype=array.dtype, device=array_api_compat.device(array))
    out[tuple(slice(size) for size in array.shape)] = array
    return out


def all_finite(array: Array) -> bool:
    xp = namespace(array)
    return bool(xp.all(xp.isfinite(array)))


def reuse_heap() -> None:
    """Have glibc keep up to 128 MB of freed memory, so that each tensor faults in no new pages."""
    if _GLIBC:
        trim_threshold, mmap_threshold = -1, -3
        _GLIBC.mallopt(mmap_threshold, 32 << 20)
        _GLIBC.mallopt(trim_threshold, 128 << 20)


def trim_heap() -> None:
    """glibc keeps freed blocks of up to 32 MB, which would add to the peak of the next layer."""
    if _GLIBC:
        _GLIBC.malloc_trim(0)
