"""Compiling with numba, and keeping the result on disk wherever that is possible."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import TypeVar

import numba

from qregistry.base.cache_folder import fallback_cache_folder

Compiled = TypeVar("Compiled")
FAST = {"nogil": True, "error_model": "numpy", "fastmath": {"reassoc", "contract"}}


@cache
def source_digest() -> str:
    """numba notices changes only in a cached function's own file, so names carry this instead."""
    paths = sorted(Path(__file__).parents[1].glob("**/cpu/*.py"))
    sources = b"".join(path.read_bytes() for path in paths)
    return hashlib.sha256(sources).hexdigest()[:8]


def kernel(**options: object) -> Callable[[Callable], Callable]:
    """`njit` for a function that Python calls. It may inline code from any `cpu` folder here."""

    def decorate(function: Callable) -> Callable:
        function.__qualname__ += f"_{source_digest()}"
        compiler = partial(numba.njit, **{"nogil": True, "error_model": "numpy"} | options)
        return compile_cached(compiler, function)

    return decorate


def compile_cached(
    compiler: Callable[..., Callable[[Callable], Compiled]], function: Callable
) -> Compiled:
    """Cache in numba's own folders, else in ours, else not at all."""
    with suppress(RuntimeError):  # numba can write to none of its folders
        return compiler(cache=True)(function)
    if folder := fallback_cache_folder():
        usual = numba.config.CACHE_DIR
        numba.config.CACHE_DIR = str(folder / "numba")
        try:
            with suppress(RuntimeError):
                return compiler(cache=True)(function)
        finally:
            numba.config.CACHE_DIR = usual
    return compiler(cache=False)(function)
