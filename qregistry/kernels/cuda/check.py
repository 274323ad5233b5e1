"""The first-use check: the binaries that will run against the oracle, on a small random weight.

It uses the driver's memory and a stream of its own. So it needs no framework, and may run while
the caller captures a CUDA graph.
"""

import copy
import hashlib
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
from triton.runtime.cache import get_cache_manager

from ...arrays import FLOATS, Array
from ...elements import encode_scale, round_scale
from ...layout import TILE, Layout
from ..dispatch import KernelFailure, is_rechecking
from ..reference import Problem, Product
from . import driver, launch
from .bare import Bare
from .expansion import Expander, Gradient
from .pipeline import Pipeline


def tolerance(problem: Problem) -> float:
    """The relative error that rounding may cause in one row, with room to spare."""
    if problem.quantize_inputs:  # FP8 sums are short, and a rotated input may round the other way
        return 3e-2
    return {"float32": 1e-4, "float16": 3e-3, "bfloat16": 2e-2}[problem.dtype]


def check_pipeline(pipeline: Pipeline, rows: int) -> Pipeline:
    """Raise `KernelFailure` if the pipeline computes wrong results for about this many rows."""

    def measure() -> float:
        limit = (4 if pipeline.experts else 2) * pipeline.product.block_rows
        problem, *arguments = sample(_shrunk(pipeline.problem), min(max(rows, 8), limit) - 1)
        small = copy.copy(pipeline)
        small.n, small.experts = problem.layout.n, problem.layout.experts
        small.product = pipeline.product.crowded()
        return distance(run(small, *arguments), reference(problem, *arguments))

    _judge(pipeline.problem, pipeline.kernels(), measure)
    return pipeline


def check_helper(helper: Expander | Gradient) -> Product:
    """Raise `KernelFailure` if the helper's one method is wrong."""

    def measure() -> float:
        problem, _, buffers, _, owners = sample(_shrunk(helper.problem), 70)
        small, layout = copy.copy(helper), problem.layout
        with Bare(problem.device) as bare:
            small.layout, small.runtime, oracle = layout, bare, Product(problem, bare)
            blocks = bare.upload_all(buffers)
            if isinstance(small, Expander):
                first = {name: a[0] for name, a in buffers.items()} if layout.experts else buffers
                found = small.expand(blocks, TILE, layout.n)
                return distance(found, oracle.expand(first, TILE, layout.n))
            dy = np.random.default_rng(0).normal(size=(70, layout.n)).astype(FLOATS[problem.dtype])
            found = bare.array(small.input_gradient(bare.upload(dy), blocks, bare.upload(owners)))
            return distance(found.astype(np.float32), oracle.input_gradient(dy, buffers, owners))

    _judge(helper.problem, [helper.kernel], measure)
    return helper


def _judge(problem: Problem, kernels: list[launch.Launcher], measure: Callable[[], float]) -> None:
    # A kernel's identity covers its source, its constants, the target and the compiler.
    key = repr([driver.open_gpu(problem.device).name, *(kernel.identity for kernel in kernels)])
    store = get_cache_manager(hashlib.sha256(key.encode()).hexdigest())
    if not is_rechecking() and (path := store.get_file("verdict")):
        verdict = Path(path).read_text()
    else:
        found = measure()
        wrong = f"its results differ from the reference (by {found:.2g})"
        verdict = "passed" if found <= tolerance(problem) else wrong
        store.put(verdict, "verdict", binary=False)
    if verdict != "passed":
        raise KernelFailure(verdict)


def _shrunk(problem: Problem) -> Problem:
    """A small problem that the same binaries run."""
    layout = problem.layout
    small = replace(layout, n=144 + layout.n % 16, experts=min(layout.experts, 3))
    return replace(problem, layout=small)


def sample(problem: Problem, rows: int, fan: int = 1) -> tuple:
    """A like problem, and random x, buffers, bias and expert numbers (some invalid) for it."""
    rng, dtype = np.random.default_rng(rows), FLOATS[problem.dtype]
    layout, buffers = random_weight(problem.layout, rng)
    x = rng.normal(size=(rows, layout.k)).astype(dtype)
    bias = rng.normal(size=(layout.experts, layout.n) if layout.experts else layout.n).astype(dtype)
    owners = rng.integers(-1, layout.experts + 1, rows * fan, np.int32) if layout.experts else None
    return replace(problem, layout=layout), x, buffers, bias, owners


def run(pipeline: Pipeline, x: Array, buffers: Mapping, bias: Array, owners: Array) -> np.ndarray:
    """A pipeline's result for numpy arrays."""
    with Bare(pipeline.problem.device) as bare:
        blocks = bare.upload_all(buffers)
        y = pipeline(bare, bare.upload(x), blocks, bare.upload(bias), bare.upload(owners))
        return bare.array(y).astype(np.float32)


def reference(problem: Problem, x: Array, buffers: Mapping, bias: Array, owners: Array) -> Array:
    return Product(problem, Bare(problem.device))(x, buffers, bias, owners)


def distance(found: np.ndarray, expected: np.ndarray) -> float:
    """The largest relative error of a row; NaN if there is a NaN."""
    errors, sizes = (np.linalg.norm(a, axis=1) for a in (found - expected, expected))
    return float(np.max(errors / np.maximum(sizes, 1e-30)))


def random_weight(layout: Layout, rng: np.random.Generator) -> tuple[Layout, dict[str, Array]]:
    """Random buffers, and a layout of the same geometry in which any values in them are valid."""
    grid, height = layout.scheme.weight, TILE // layout.scale_rows
    scheme = replace(
        layout.scheme.with_weight(group=(height, layout.chunk)), permuted=layout.gathered
    )
    top = max(grid.number.max, 2.0 ** (layout.bits - 1))
    size = 1 / (top * layout.k**0.5)  # results of about 1
    first = 200 if grid.second_scale else size
    floats = {"second_scale": size / first, "code_map": 60, "input_scale": 0.03, "column_scale": 1}
    order = np.r_[np.arange(layout.k), np.full(layout.width - layout.k, -1)]

    def make(name: str, shape: tuple[int, ...], dtype: str) -> np.ndarray:
        if name == "codes":
            codes = rng.integers(0, 256, math.prod(shape) * np.dtype(dtype).itemsize, np.uint8)
            if grid.element == "e4m3":
                codes[codes & 0x7F == 0x7F] = 0  # NaN
            return codes.view(dtype).reshape(shape)
        if name == "zeros":
            return rng.integers(-8, 8, shape, np.int8)
        if name in ("columns", "groups"):
            values = np.broadcast_to(order if name == "columns" else np.arange(shape[-1]), shape)
            return rng.permuted(values, axis=-1).astype(dtype)
        spread = rng.uniform(0.5, 2, shape).astype(np.float32)
        if name == "scales":
            return encode_scale(round_scale(spread * first, grid.scale), grid.scale)
        return (spread.round() if name == "input_zero" else spread * floats[name]).view(dtype)

    buffers = {name: make(name, *kind) for name, kind in layout.buffers.items()}
    return replace(layout, scheme=scheme), buffers
