"""Typed access to raw addresses from numba code, for types that numba does not have."""

from collections.abc import Callable

import numpy as np
from llvmlite import ir
from numba import carray, njit, types
from numba.extending import intrinsic

from .vectors import F16, F32, I16, I32, Vectors

TYPES = ("float32", "bfloat16", "float16", "e4m3", "e8m0", "int8")
FLOAT32, BFLOAT16, FLOAT16, E4M3, E8M0, INT8 = range(len(TYPES))
ITEM_SIZES = (4, 2, 2, 1, 1, 1)


def _conversion(result: types.Type, argument: types.Type, emit: Callable) -> Callable:
    def typed(typer: object, value: types.Type) -> tuple:
        def generate(
            context: object, builder: ir.IRBuilder, signature: object, values: tuple
        ) -> ir.Value:
            return emit(builder, values[0])

        return result(argument), generate

    return intrinsic(typed)


_pointer = _conversion(
    types.voidptr, types.int64, lambda b, x: b.inttoptr(x, ir.IntType(8).as_pointer())
)
from_bits = _conversion(types.float32, types.int32, lambda b, x: b.bitcast(x, F32))
_to_bits = _conversion(types.int32, types.float32, lambda b, x: b.bitcast(x, I32))
from_half = _conversion(types.float32, types.int16, lambda b, x: b.fpext(b.bitcast(x, F16), F32))
_to_half = _conversion(types.int16, types.float32, lambda b, x: b.bitcast(b.fptrunc(x, F16), I16))
_prefetch = _conversion(types.void, types.int64, lambda b, x: Vectors(b).prefetch(x))


@njit(inline="always")
def prefetch(address: int, size: int) -> None:
    for line in range(address, address + size, 64):
        _prefetch(line)


@njit(inline="always")
def view(address: int, count: int, dtype: type) -> np.ndarray:
    return carray(_pointer(address), count, dtype)


@njit
def widen(base: int, start: int, kind: int, out: np.ndarray) -> None:
    """Fill `out` with float32 values, from item `start` of an array of type `kind`."""
    count, address = len(out), base + start * ITEM_SIZES[kind]
    words, octets = view(address, count, np.int16), view(address, count, np.int8)
    if kind == FLOAT32:
        floats = view(address, count, np.float32)
        for i in range(count):
            out[i] = floats[i]
    elif kind == BFLOAT16:
        for i in range(count):
            out[i] = from_bits(words[i] << 16)
    elif kind == FLOAT16:
        for i in range(count):
            out[i] = from_half(words[i])
    elif kind == E4M3:
        for i in range(count):
            out[i] = from_half(octets[i] << 7 & 0xBFFF) * np.float32(256)
    elif kind == E8M0:
        for i in range(count):
            out[i] = from_bits((octets[i] & 255) << 23)
    else:
        for i in range(count):
            out[i] = octets[i]


@njit
def narrow(values: np.ndarray, base: int, start: int, kind: int) -> None:
    """Store float32 values from item `start` of a float array, rounding to nearest even."""
    count, address = len(values), base + start * ITEM_SIZES[kind]
    floats, words = view(address, count, np.float32), view(address, count, np.int16)
    if kind == FLOAT32:
        for i in range(count):
            floats[i] = values[i]
    elif kind == BFLOAT16:
        for i in range(count):
            bits = _to_bits(values[i])
            rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
            words[i] = rounded if values[i] == values[i] else 0x7FC0
    else:
        for i in range(count):
            words[i] = _to_half(values[i])


@njit
def aligned(count: int) -> np.ndarray:
    """Uninitialized float32 memory that starts on a cache line."""
    memory = np.empty(count + 16, np.float32)
    skip = -np.int64(memory.ctypes.data) % 64 // 4
    return memory[skip : skip + count]


@njit(inline="always")
def address_of(array: np.ndarray) -> int:
    return np.int64(array.ctypes.data)  # type: ignore[return-value]


@njit
def keep(array: np.ndarray) -> None:
    """Hold memory up to here: numba frees an array after its last use, and an address is none."""
    if array.size:
        array.flat[0] = 0
