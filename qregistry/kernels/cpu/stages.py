"""Many kernels in a row for one call from Python and one waking of the threads: a CPU's graph.

Threads claim parts of stages in order, and wait only for parts that others have begun. So a
program ends however many of them the pool really runs.
"""

import platform
import struct
import sys
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from llvmlite import ir
from numba import cfunc, njit, prange, types
from numba.core.base import BaseContext
from numba.core.ccallback import CFunc
from numba.extending import intrinsic

from . import pool
from .compiling import FAST, compile_cached, kernel, source_digest
from .memory import address_of, keep
from .vectors import I32, I64, Vectors

SPINS = 2000  # before a waiting thread offers its core, which the one it waits for may need
_PAUSES = platform.machine().lower() in ("x86_64", "amd64")
_YIELD = "SwitchToThread" if sys.platform == "win32" else "sched_yield"


class ByAddress:
    """A function of integers that is compiled when its address is first wanted.

    A stage's takes (arguments, part, parts). One for `generated.call` takes the arguments alone.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        function.__qualname__ += f"_{source_digest()}"
        self.function = function

    @cached_property
    def compiled(self) -> CFunc:
        signature = types.void(*[types.int64] * self.function.__code__.co_argcount)
        options = {name: FAST[name] for name in ("error_model", "fastmath")}
        return compile_cached(partial(cfunc, signature, **options), self.function)

    @cached_property
    def address(self) -> int:
        return self.compiled.address


class Stage(NamedTuple):
    """Work in `parts` that are independent of each other.

    Attributes:
        arguments: Integers and floats in nested named tuples, for the function to `unpack`.
        waits: False if it may run beside the stage before it.
    """

    function: ByAddress
    arguments: tuple
    parts: int = 1
    waits: bool = True


def _numba_type(annotation: type) -> types.Type:
    if annotation in (int, float):
        return types.int64 if annotation is int else types.float64
    fields = [_numba_type(each) for each in annotation.__annotations__.values()]
    return types.BaseTuple.from_types(fields, annotation)


@intrinsic
def unpack(typer: object, kind: types.NamedTupleClass, address: types.Type) -> tuple:
    """A stage's arguments, as a named tuple of `int`, `float` and other such tuples."""
    result = _numba_type(kind.instance_class)

    def lower(context: BaseContext, b: ir.IRBuilder, signature: object, values: list) -> ir.Value:
        return Vectors(b).load(context.get_value_type(result), values[1])

    return result(kind, types.int64), lower


class Program:
    """Stages in order. It keeps none of the memory that they name, and serves one thread."""

    def __init__(self, stages: Sequence[Stage]) -> None:
        words: list[int] = []
        starts: dict[int, int] = {}  # stages in a row often share their arguments
        rows = []
        first = needed = 0
        for each in stages:
            needed = first if each.waits else needed
            if id(each.arguments) not in starts:
                starts[id(each.arguments)] = 8 * len(words)
                _flatten(each.arguments, words)
            start = starts[id(each.arguments)]
            rows.append((each.function.address, start, first, first + each.parts, needed))
            first += each.parts
        self.arguments = np.array(words, np.int64)
        self.table = np.array(rows, np.int64)
        self.table[:, 1] += self.arguments.ctypes.data
        self.guard = pool.pool_guard()

    def __call__(self, threads: int) -> None:
        with self.guard:
            _run(self.table, pool.use_threads(threads))


def _flatten(arguments: tuple, words: list[int]) -> None:
    for each in arguments:
        if isinstance(each, tuple):
            _flatten(each, words)
        elif isinstance(each, float):
            words += struct.unpack("q", struct.pack("d", each))
        else:
            words.append(each)


def _lowering(emit: Callable[..., ir.Value | None]) -> Callable:
    return lambda context, builder, signature, values: emit(builder, *values)


def _emit_increment(b: ir.IRBuilder, counter: ir.Value) -> ir.Value:
    return b.atomic_rmw("add", b.inttoptr(counter, I64.as_pointer()), I64(1), "acq_rel")


def _emit_await(b: ir.IRBuilder, counter: ir.Value, needed: ir.Value) -> None:
    v = Vectors(b)
    spins = v.variable(I64(0))
    look, wait, done = (b.append_basic_block(name) for name in ("look", "wait", "done"))
    b.branch(look)
    b.position_at_end(look)
    seen = b.load_atomic(b.inttoptr(counter, I64.as_pointer()), "acquire", 8, typ=I64)
    b.cbranch(b.icmp_signed("<", seen, needed), wait, done)
    b.position_at_end(wait)
    b.store(v.add(b.load(spins), 1), spins)
    if _PAUSES:
        v.call("llvm.x86.sse2.pause", ir.VoidType())
    with v.when(b.load(spins), ">", SPINS):
        v.call(_YIELD, I32)
    b.branch(look)
    b.position_at_end(done)


def _emit_call(b: ir.IRBuilder, function: ir.Value, *arguments: ir.Value) -> None:
    b.call(b.inttoptr(function, ir.FunctionType(ir.VoidType(), [I64] * 3).as_pointer()), arguments)


@intrinsic
def _increment(typer: object, counter: types.Type) -> tuple:
    return types.int64(types.int64), _lowering(_emit_increment)


@intrinsic
def _await(typer: object, counter: types.Type, needed: types.Type) -> tuple:
    return types.void(types.int64, types.int64), _lowering(_emit_await)


@intrinsic
def _call(
    typer: object, function: types.Type, arguments: types.Type, part: types.Type, parts: types.Type
) -> tuple:
    return types.void(*[types.int64] * 4), _lowering(_emit_call)


@njit
def _work(table: np.ndarray, claimed: int, finished: int) -> None:
    index = 0
    task = _increment(claimed)
    while task < table[-1, 3]:
        while table[index, 3] <= task:
            index += 1
        function, arguments, first, stop, needed = table[index]
        _await(finished, needed)
        _call(function, arguments, task - first, stop - first)
        _increment(finished)
        task = _increment(claimed)


@njit
def _counters() -> np.ndarray:
    """Two, on different cache lines. A parallel kernel would wake its threads to zero them."""
    return np.zeros((2, 16), np.int64)


@kernel(parallel=True)
def _run(table: np.ndarray, threads: int) -> None:
    counters = _counters()
    claimed, finished = address_of(counters[0]), address_of(counters[1])
    for _ in prange(threads):
        _work(table, claimed, finished)
    keep(counters)
