"""Functions written in LLVM IR: compiled once, kept on disk, and called from numba by address."""

import itertools
from collections.abc import Callable, Hashable, Iterator
from functools import cache, partial
from hashlib import sha256

from llvmlite import ir
from numba import cfunc, types
from numba.core import cgutils
from numba.core.ccallback import CFunc
from numba.extending import intrinsic

from .compiling import compile_cached, source_digest
from .vectors import I64, Vectors

_bodies: dict[str, Callable[[ir.IRBuilder, ir.Value], None]] = {}


@cache
def generate(emit: Callable[..., None], arguments: type, variant: Hashable, count: int) -> CFunc:
    """Compile `emit(vectors, variant, arguments)`, for vectors of `count` lanes.

    `arguments` is a named tuple of int64 values, or of such tuples. `call` takes the result's
    `address`, and the values in one flat tuple.
    """
    identity = repr((emit.__module__, variant, count, source_digest()))
    name = f"{emit.__name__}_{sha256(identity.encode()).hexdigest()[:24]}"

    def body(builder: ir.IRBuilder, address: ir.Value) -> None:
        # Without this, LLVM splits 512-bit vectors on processors that prefer narrower ones.
        set.add(builder.function.attributes, '"min-legal-vector-width"="512"')
        v = Vectors(builder, count)
        values = (v.load(I64, v.add(address, offset)) for offset in itertools.count(0, 8))
        emit(v, variant, _read(arguments, values))

    def function(address: int) -> None:
        _inline(name, address)

    _bodies[name] = body
    # One cache file per variant: processes that compile different ones then cannot mix them up.
    function.__qualname__ = name
    return compile_cached(partial(cfunc, types.void(types.int64)), function)


def _read(arguments: type, values: Iterator[ir.Value]) -> tuple:
    kinds = arguments.__annotations__.values()
    return arguments(*(next(values) if kind is ir.Value else _read(kind, values) for kind in kinds))


@intrinsic
def _inline(typer: object, name: types.Type, address: types.Type) -> tuple | None:
    if not isinstance(name, types.StringLiteral):
        return None

    def lower(context: object, builder: ir.IRBuilder, signature: object, values: list) -> None:
        _bodies[name.literal_value](builder, values[1])

    return types.void(name, types.int64), lower


@intrinsic
def call(typer: object, address: types.Type, arguments: types.BaseTuple) -> tuple:
    """Call a generated function with a tuple of integers, in the order of its arguments."""

    def lower(context: object, builder: ir.IRBuilder, signature: object, values: list) -> None:
        function = builder.inttoptr(values[0], ir.FunctionType(ir.VoidType(), [I64]).as_pointer())
        stored = cgutils.alloca_once_value(builder, values[1])
        builder.call(function, [builder.ptrtoint(stored, I64)])

    return types.void(types.int64, types.UniTuple(types.int64, len(arguments))), lower
