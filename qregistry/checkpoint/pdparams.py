"""Paddle's .pdparams, a pickle of numpy arrays, read without running it or loading its data."""

import pickle
import struct
from pathlib import Path
from typing import IO, Any, ClassVar, NamedTuple

import numpy as np

from .headers import ITEM_SIZES, Header
from .pickles import Restricted, expecting


class _Span(NamedTuple):
    offset: int
    size: int


class _Record:
    """Stands in for an array or a dtype, and only remembers what the pickle gives it."""

    def __init__(self, *arguments: object) -> None:
        self.arguments = arguments

    def __setstate__(self, state: tuple) -> None:
        self.state = state


_STAND_INS = {
    ("numpy", "dtype"): _Record,
    ("numpy", "ndarray"): _Record,
    ("numpy.core.multiarray", "_reconstruct"): _Record,
    ("numpy._core.multiarray", "_reconstruct"): _Record,
    ("collections", "OrderedDict"): dict,
}


class _Unpickler(Restricted, pickle._Unpickler):
    """The pure-Python unpickler, because only it lets large byte strings be skipped."""

    stand_ins = _STAND_INS
    dispatch: ClassVar[Any] = dict(pickle._Unpickler.dispatch)

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self.file = file

    def _skip_bytes(self: Any, length_format: str) -> None:
        (size,) = struct.unpack(length_format, self.read(struct.calcsize(length_format)))
        if self._unframer.current_frame:  # small, and already in memory
            self.append(self.read(size))
        else:
            self.append(_Span(self.file.tell(), size))
            self.file.seek(size, 1)

    dispatch[pickle.BINBYTES[0]] = lambda self: self._skip_bytes("<I")
    dispatch[pickle.BINBYTES8[0]] = lambda self: self._skip_bytes("<Q")


def read_pdparams(path: Path) -> dict[str, Header]:
    with expecting("a dict of arrays saved with pickle protocol 4"), path.open("rb") as file:
        saved = _Unpickler(file).load()
        saved.pop("StructuredToParameterName@@", None)
        return {name: _header(str(name), array, path) for name, array in saved.items()}


def _header(name: str, array: _Record, path: Path) -> Header:
    _, shape, kind, column_major, data = array.state
    dtype = np.dtype(str(kind.arguments[0])).name.replace("uint16", "bfloat16")
    source, offset, size = (path, *data) if isinstance(data, _Span) else (data, 0, len(data))
    header = Header(name, dtype, tuple(map(int, shape)), source, offset)
    if dtype not in ITEM_SIZES or kind.state[1] == ">" or header.nbytes != size:
        raise ValueError(f"{name} is not a little-endian array of numbers")
    if column_major and sum(n > 1 for n in header.shape) > 1:
        data = header._replace(shape=header.shape[::-1]).read().T.tobytes()
        return header._replace(source=data, offset=0)
    return header
