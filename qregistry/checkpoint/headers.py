"""Where a tensor's bytes lie, and safetensors files as lists of such places.

Tensors are read, not mapped, so memory is returned as soon as a layer has been packed.
"""

import json
import math
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from qregistry.base.arrays import numpy_dtype
from qregistry.base.errors import QuantizationError

MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit

DTYPES = {
    "F64": "float64",
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E8M0": "float8_e8m0fnu",
    "BOOL": "bool",
    "C64": "complex64",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
MIN_MAPPED_BYTES = 1 << 20
FP8_TYPES = ("float8_e4m3fn", "float8_e5m2")
ITEM_SIZES = {name: int(re.findall(r"\d+", f"{code} 8")[0]) // 8 for code, name in DTYPES.items()}


class Header(NamedTuple):
    """`name` is as in the file. `source` is that file, the bytes, or None if remote."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    source: Path | bytes | None = None
    offset: int = 0

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ITEM_SIZES[self.dtype]

    def read(self) -> np.ndarray:
        assert self.source is not None
        if isinstance(self.source, bytes):
            raw = np.frombuffer(self.source, np.uint8, self.nbytes, self.offset).copy()
        else:
            raw = np.fromfile(self.source, np.uint8, self.nbytes, offset=self.offset)
        if len(raw) != self.nbytes:
            raise QuantizationError(f"{self.source!s} ends inside {self.name}; download it again")
        return raw.view(numpy_dtype(self.dtype)).reshape(self.shape)

    @property
    def wide_dtype(self) -> str:
        """Nothing computes in FP8, so such values are read as bfloat16, which holds them all."""
        return "bfloat16" if self.dtype in FP8_TYPES else self.dtype

    def read_wide(self) -> np.ndarray:
        return self.read().astype(numpy_dtype(self.wide_dtype), copy=False)

    def map_wide(self) -> np.ndarray:
        """`read_wide` for one pass over the values. A large tensor is mapped rather than copied."""
        as_stored = type(self).read is Header.read and self.dtype == self.wide_dtype
        is_mappable = self.nbytes >= MIN_MAPPED_BYTES and self.offset % ITEM_SIZES[self.dtype] == 0
        if isinstance(self.source, Path) and as_stored and is_mappable:
            with suppress(OSError, ValueError):  # the file system cannot, or the file is too short
                raw = np.memmap(self.source, np.uint8, "c", self.offset, self.nbytes)
                return np.asarray(raw).view(numpy_dtype(self.dtype)).reshape(self.shape)
        return self.read_wide()

    def item(self, index: int) -> "Header":
        """One slice along the first axis."""
        size = self.nbytes // self.shape[0]
        return self._replace(shape=self.shape[1:], offset=self.offset + index * size)

    def derived(
        self,
        change: Callable[[np.ndarray], np.ndarray],
        shape: tuple[int, ...] | None = None,
        dtype: str | None = None,
    ) -> "Header":
        """The tensor that `change` makes of this one, each time that it is read."""
        header = _DerivedHeader(
            *self._replace(shape=shape or self.shape, dtype=dtype or self.dtype)
        )
        header.make = lambda: change(self.read())
        return header


class _DerivedHeader(Header):
    make: Callable[[], np.ndarray]

    def read(self) -> np.ndarray:
        return np.asarray(self.make(), numpy_dtype(self.dtype), order="C")


def check_not_a_pointer(start: bytes) -> None:
    if start.startswith(b"version "):
        raise QuantizationError("this is a Git LFS pointer, not the weights; run git lfs pull")


def read_safetensors(path: Path) -> dict[str, Header]:
    size = path.stat().st_size
    with path.open("rb") as file:
        start = file.read(8)
        length = int.from_bytes(start, "little")
        check_not_a_pointer(start)
        if length > min(size - 8, MAX_HEADER_BYTES):
            raise QuantizationError("truncated, or not a safetensors file; download it again")
        text = file.read(length)
    headers = {}
    try:
        for name, entry in json.loads(text).items():
            if name == "__metadata__":
                continue
            begin, end = entry["data_offsets"]
            shape = tuple(entry["shape"])
            header = Header(name, DTYPES[entry["dtype"]], shape, path, 8 + length + begin)
            if any(type(n) is not int or n < 0 for n in (begin, *shape)):
                raise ValueError(f"{name} has a negative or fractional size")
            if header.nbytes != end - begin:
                raise ValueError(f"the shape of {name} does not match its bytes")
            headers[name] = header
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise QuantizationError(f"its header is damaged or unsupported ({error})") from error
    if any(header.offset + header.nbytes > size for header in headers.values()):
        raise QuantizationError("the file is truncated; download it again")
    return headers
