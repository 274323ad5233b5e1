"""A format declares a layer's tensors. Checking, reading and writing follow from that."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from qregistry.base.arrays import numpy_dtype
from qregistry.base.errors import QuantizationError
from qregistry.checkpoint.headers import Header
from qregistry.naming.names import Layer
from qregistry.numerics.scheme import Scheme, Shape
from qregistry.numerics.weight import QuantizedWeight

from .codecs import AS_IS, Codec, viewed

Headers = Mapping[str, Header]  # one layer's, by suffix

FLOAT = ("float32", "bfloat16", "float16")
FP8 = "float8_e4m3fn"


@dataclass(frozen=True)
class StoredTensor:
    """One tensor of a layer.

    Attributes:
        suffix: The last part of its name; or that, and then other spellings that are read.
        field: The `QuantizedWeight` array that it decodes to; or, for a tensor that adds nothing,
            the function that computes it when writing.
        dtype: The type that is written; or that, and then others that are read.
        shape: As written. When reading, axes of length 1 do not count.
    """

    suffix: str | tuple[str, ...]
    field: str | Callable[[QuantizedWeight], ArrayLike]
    dtype: str | tuple[str, ...]
    shape: tuple[int, ...]
    codec: Codec = AS_IS
    optional: bool = False

    @property
    def names(self) -> tuple[str, ...]:
        return (self.suffix,) if isinstance(self.suffix, str) else self.suffix

    @property
    def dtypes(self) -> tuple[str, ...]:
        return (self.dtype,) if isinstance(self.dtype, str) else self.dtype

    def find(self, headers: Headers) -> str | None:
        return next((name for name in self.names if name in headers), None)


class WeightFormat(ABC):
    """One way to store a layer."""

    name = ""  # of the format in which such a layer is saved again, if not its method's

    def recognizes(self, headers: Headers, scheme: Scheme) -> bool:
        """Whether a quantized layer is in this format, even if some tensor is missing."""
        return True

    @abstractmethod
    def inspect(self, headers: Headers, scheme: Scheme) -> tuple[Scheme, Shape]:
        """The config's scheme with what only the tensors show, and the weight's shape."""

    @abstractmethod
    def tensors(self, scheme: Scheme, shape: Shape) -> list[StoredTensor]: ...

    def check(self, headers: Headers, scheme: Scheme, shape: Shape) -> None:
        check_tensors(self.tensors(scheme, shape), headers, scheme)

    def check_together(self, schemes: Mapping[Layer, Scheme], block: dict[str, Any]) -> None:
        """Refuse what only all of a checkpoint's layers, and its quantization block, can show."""
        return

    def read(self, headers: Headers, scheme: Scheme, shape: Shape) -> QuantizedWeight:
        """A layer that has passed `check`."""
        arrays = {}
        for stored in self.tensors(scheme, shape):
            if isinstance(stored.field, str) and (name := stored.find(headers)):
                with np.errstate(all="ignore"):  # `validate` names the fault
                    array = stored.codec.decode(headers[name].read().reshape(stored.shape))
                arrays[stored.field] = _as_field(stored.field, array, scheme, shape)
        return QuantizedWeight(scheme, **arrays)

    def write(self, weight: QuantizedWeight) -> dict[str, np.ndarray]:
        """The tensors, by suffix, of a numpy weight whose scheme this format holds."""
        out = {}
        for stored in self.tensors(weight.scheme, weight.shape):
            if not isinstance(stored.field, str):
                array = stored.field(weight)
            elif stored.field == "second_scale" and stored.shape in ((), (1,)):
                array = np.unique(weight.arrays()["second_scale"])
                if len(array) > 1:
                    raise QuantizationError(
                        "it fuses parts with different second scales; use the format qregistry"
                    )
            else:
                array = getattr(weight, stored.field)
            encoded = stored.codec.encode(np.asarray(array))
            dtype = numpy_dtype(stored.dtypes[0])
            out[stored.names[0]] = np.ascontiguousarray(encoded, dtype).reshape(stored.shape)
        return out


def check_tensors(declared: list[StoredTensor], headers: Headers, scheme: Scheme) -> None:
    """Refuse a missing, misshapen or unused tensor."""
    unused = headers.keys() - {"bias"}
    for stored in declared:
        name = stored.find(headers)
        if name is None:
            if stored.optional:
                continue
            raise QuantizationError(f"its {stored.names[0]} is missing, which {scheme} needs")
        unused.discard(name)
        found = headers[name]
        fits = _squeezed(found.shape) == _squeezed(stored.shape)
        if not fits or found.dtype not in stored.dtypes:
            raise QuantizationError(
                f"{name} is {found.dtype} {list(found.shape)}, but the config ({scheme}) "
                f"implies {stored.dtypes[0]} {list(stored.shape)}"
            )
    if unused:
        raise QuantizationError(f"{', '.join(sorted(unused))} has no meaning in {scheme}")


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


def _as_field(field: str, array: np.ndarray, scheme: Scheme, shape: Shape) -> np.ndarray:
    if field == "codes":
        return array
    if field == "group_index":
        array = array.clip(-1, np.iinfo(np.int32).max)  # a cast would wrap it into range
    dtype = {"zeros": np.int8, "group_index": np.int32}.get(field, np.float32)
    array = array.astype(dtype, copy=False)
    if field in ("scales", "zeros"):
        return array.reshape(scheme.weight.scale_shape(shape))
    if field == "code_map":
        return array
    return np.resize(array, shape[0]) if field == "second_scale" else array.reshape(-1)


def matrix(headers: Headers, name: str, rank: int = 2) -> tuple[int, ...]:
    """The shape of the tensor that holds a layer's codes."""
    if name not in headers:
        raise QuantizationError(f"its {name} is missing")
    shape = headers[name].shape
    if len(shape) != rank or 0 in shape:
        raise QuantizationError(f"{name} has the shape {list(shape)}; {rank} axes are expected")
    return shape


def with_scale_type(scheme: Scheme, headers: Headers, *names: str) -> Scheme:
    """Float scales keep the type that they are stored in."""
    found = next((headers[name].dtype for name in names if name in headers), None)
    if scheme.weight.scale in ("e4m3", "e8m0") or found not in FLOAT:
        return scheme.for_dtype("float32")
    return scheme.with_weight(scale=found)


def with_column_order(scheme: Scheme, shape: Shape, has_index: bool) -> Scheme:
    """Activation order needs its group index, unless each row is one group."""
    needs_index = scheme.permuted and scheme.weight.scale_shape(shape)[1] > 1
    return replace(scheme, permuted=has_index or needs_index)


def scale_tensor(
    name: str, scheme: Scheme, shape: tuple[int, ...], codec: Codec = AS_IS
) -> StoredTensor:
    """The group scales, in the scheme's scale type."""
    kind = scheme.weight.scale
    if kind == "e8m0":
        exponents = viewed("uint8", "float8_e8m0fnu")
        return StoredTensor(name, "scales", ("uint8", "float8_e8m0fnu"), shape, codec | exponents)
    return StoredTensor(name, "scales", FP8 if kind == "e4m3" else (kind, *FLOAT), shape, codec)


def byte_codes(name: str, scheme: Scheme, shape: Shape) -> StoredTensor:
    """One code per byte, row-major."""
    if scheme.weight.element == "e4m3":
        return StoredTensor(name, "codes", FP8, shape, viewed(FP8, "uint8"))
    return StoredTensor(name, "codes", "int8", shape)
