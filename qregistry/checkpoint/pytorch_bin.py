"""What `torch.save` writes for a state dict, read without torch and without running any of it."""

import math
import pickle
import struct
import zipfile
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from .headers import ITEM_SIZES, Header, check_not_a_pointer
from .pickles import Restricted, expecting

_STORAGE_TYPES = {
    "DoubleStorage": "float64",
    "FloatStorage": "float32",
    "HalfStorage": "float16",
    "BFloat16Storage": "bfloat16",
    "LongStorage": "int64",
    "IntStorage": "int32",
    "ShortStorage": "int16",
    "CharStorage": "int8",
    "ByteStorage": "uint8",
    "UntypedStorage": "uint8",
    "BoolStorage": "bool",
    "ComplexFloatStorage": "complex64",
}


class _Storage(NamedTuple):
    key: str
    dtype: str
    nbytes: int


class _Tensor(NamedTuple):
    """`start` and `strides` count elements."""

    storage: _Storage
    start: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str


class _StateDict(dict):
    """Unlike a plain dict, it takes the `_metadata` attribute that torch sets."""


def _rebuild(
    storage: _Storage,
    start: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    requires_grad: bool,
    hooks: object,
    dtype: object = None,
    *metadata: object,
) -> _Tensor:
    """Only version 3 of torch's function has a `dtype`; version 2 may have metadata there."""
    dtype = dtype if isinstance(dtype, str) else storage.dtype
    return _Tensor(storage, start, shape, strides, dtype)


# Stand-ins for torch's functions. The tensors that they return only say where the data lies.
_STAND_INS = {
    ("collections", "OrderedDict"): _StateDict,
    ("torch._utils", "_rebuild_tensor_v2"): _rebuild,
    ("torch._utils", "_rebuild_tensor_v3"): _rebuild,
    ("torch._utils", "_rebuild_parameter"): lambda tensor, *_: tensor,
    ("torch._utils", "_rebuild_parameter_with_state"): lambda tensor, *_: tensor,
    ("torch.storage", "UntypedStorage"): "uint8",
    **{("torch", name): dtype for name, dtype in _STORAGE_TYPES.items()},
    **{("torch", dtype): dtype for dtype in ITEM_SIZES},
}


class _Unpickler(Restricted, pickle.Unpickler):
    stand_ins = _STAND_INS

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self.storages: dict[str, _Storage] = {}

    def persistent_load(self, reference: tuple) -> _Storage:
        _, dtype, key, _, count = reference[:5]
        return self.storages.setdefault(key, _Storage(key, dtype, count * ITEM_SIZES[dtype]))


def read_pytorch_bin(path: Path) -> dict[str, Header]:
    with path.open("rb") as file:
        start = file.read(8)
        check_not_a_pointer(start)
        file.seek(0)
        with expecting("a dict of tensors written by torch.save"):
            tensors, offsets = (_read_zip if start.startswith(b"PK") else _read_sequence)(file)
            return {
                str(name): _header(str(name), tensor, path, offsets[tensor.storage.key])
                for name, tensor in tensors.items()
            }


def _read_zip(file: IO[bytes]) -> tuple[dict[str, _Tensor], dict[str, int]]:
    """The tensors, and where each storage starts in the file."""
    archive = zipfile.ZipFile(file)
    members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
    if any(member.compress_type != zipfile.ZIP_STORED for member in members.values()):
        raise ValueError("its archive was compressed")
    if "byteorder" in members and archive.read(members["byteorder"]) != b"little":
        raise ValueError("it is big-endian")
    unpickler = _Unpickler(archive.open(members["data.pkl"]))
    tensors = unpickler.load()
    offsets = {}
    for key in unpickler.storages:
        # A member's data follows 30 bytes, which end with the lengths of its name and padding.
        file.seek(members[f"data/{key}"].header_offset + 26)
        lengths = struct.unpack("<HH", file.read(4))
        offsets[key] = file.tell() + sum(lengths)
    return tensors, offsets


def _read_sequence(file: IO[bytes]) -> tuple[dict[str, _Tensor], dict[str, int]]:
    """The form before torch 1.6: five pickles, then each storage after its 8-byte length."""
    for _ in ("magic number", "version", "platform"):
        _Unpickler(file).load()
    unpickler = _Unpickler(file)
    tensors = unpickler.load()
    offsets = {}
    for key in _Unpickler(file).load():
        offsets[key] = file.seek(8, 1)
        file.seek(unpickler.storages[key].nbytes, 1)
    return tensors, offsets


def _header(name: str, tensor: _Tensor, path: Path, offset: int) -> Header:
    shape, strides = tuple(tensor.shape), tensor.strides
    size = ITEM_SIZES[tensor.dtype]
    header = Header(name, tensor.dtype, shape, path, offset + tensor.start * size)
    if 0 in shape:
        return header
    span = 1 + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
    end = (tensor.start + span) * size
    room = min(tensor.storage.nbytes, path.stat().st_size - offset)
    if min(tensor.start, *shape, *strides, 0) < 0 or end > room:
        raise ValueError(f"{name} lies outside its data")
    if all(n == 1 or strides[i] == math.prod(shape[i + 1 :]) for i, n in enumerate(shape)):
        return header
    flat = header._replace(shape=(span,)).read().view(f"u{size}")
    view = np.lib.stride_tricks.as_strided(flat, shape, [stride * size for stride in strides])
    return header._replace(source=view.tobytes(), offset=0)
