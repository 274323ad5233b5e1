"""The first-use check: a pipeline's own binaries against the oracle, on a small random weight.

It uses the driver's memory and a stream of its own. So it needs no framework, and may run while
the caller captures a CUDA graph.
"""

import copy
import hashlib
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from triton.runtime.cache import get_cache_manager

from ...arrays import FLOATS, Array, dtype_name
from ...elements import encode_scale, round_scale
from ...layout import TILE, Layout
from .. import KernelFailure
from ..reference import Problem, Product
from ..runtime import Device, Runtime
from . import driver
from .pipeline import Pipeline


def tolerance(problem: Problem) -> float:
    """The relative error that rounding may cause in one row, with room to spare."""
    if problem.quantize_inputs:  # FP8 sums are short, and a rotated input may round the other way
        return 3e-2
    return {"float32": 1e-4, "float16": 3e-3, "bfloat16": 2e-2}[problem.dtype]


class Block:
    """Device memory with a shape."""

    def __init__(self, address: int, shape: tuple[int, ...], dtype: str) -> None:
        self.address, self.shape, self.dtype = address, shape, dtype

    def data_ptr(self) -> int:
        return self.address


class Bare(Runtime):
    """The runtime of no framework: blocks for the kernels, and numpy arrays for the oracle."""

    def __init__(self, device: Device) -> None:
        self.place, self.gpu = device, driver.open_gpu(device)
        self.addresses: list[int] = []

    def __enter__(self) -> "Bare":
        return self

    def __exit__(self, *error: object) -> None:
        for address in self.addresses:
            self.gpu.free(address)

    def device(self, tensor: Any) -> Device:
        return self.place

    def dtype(self, tensor: Any) -> str:
        return dtype_name(tensor)

    def empty(self, like: Any, shape: tuple[int, ...], dtype: str | None = None) -> Block:
        dtype = dtype or self.dtype(like)
        size = math.prod(shape) * np.dtype(FLOATS.get(dtype, dtype)).itemsize
        self.addresses.append(self.gpu.allocate(size, 0xFF))  # NaN, if it is never written
        return Block(self.addresses[-1], shape, dtype)

    def upload(self, array: np.ndarray | None) -> Block | None:
        if array is None:
            return None
        block = self.empty(array, array.shape)
        self.gpu.write(block.address, np.ascontiguousarray(array))
        return block

    def array(self, tensor: Any) -> Array:
        """A block is copied."""
        if not isinstance(tensor, Block):
            return tensor
        array = np.empty(tensor.shape, FLOATS.get(tensor.dtype, tensor.dtype))
        self.gpu.read(tensor.address, array)
        return array

    def tensor(self, array: Array, like: Any, dtype: str | None = None) -> Array:
        return array

    def matmul(self, x: Any, weight: Any, bias: Any, out: Any) -> None:
        raise NotImplementedError("there is no vendor's library without a framework")

    def stream(self, device: Device) -> int:
        return self.gpu.stream


def check(pipeline: Pipeline, rows: int) -> None:
    """Raise `KernelFailure` if the pipeline computes wrong results for about this many rows."""
    gpu, identities = driver.open_gpu(pipeline.problem.device), pipeline.kernels()
    # A kernel's identity covers its source, its constants, the target and the compiler.
    key = repr([gpu.name, *(kernel.identity for kernel in identities)])
    store = get_cache_manager(hashlib.sha256(key.encode()).hexdigest())
    if path := store.get_file("verdict"):
        with open(path) as file:
            verdict = file.read()
    else:
        found = _distance(pipeline, rows)
        fine = found <= tolerance(pipeline.problem)
        verdict = "passed" if fine else f"its result is {found:.2g} away from the reference"
        store.put(verdict, "verdict", binary=False)
    if verdict != "passed":
        raise KernelFailure(verdict)


def _distance(pipeline: Pipeline, rows: int) -> float:
    problem, layout, rng = pipeline.problem, pipeline.problem.layout, np.random.default_rng(0)
    small = copy.copy(pipeline)
    small.n, small.experts = 144 + layout.n % 16, min(layout.experts, 3)
    small.product = pipeline.product.crowded()
    layout, buffers = random_weight(replace(layout, n=small.n, experts=small.experts), rng)
    rows = min(max(rows, 8), (4 if layout.experts else 2) * pipeline.product.block_rows) - 1
    owners = rng.integers(-1, layout.experts, rows, np.int32) if layout.experts else None
    x, bias = (
        rng.standard_normal(shape).astype(FLOATS[problem.dtype])
        for shape in ((rows, layout.k), (layout.experts, layout.n)[not layout.experts :])
    )
    found = run(small, x, buffers, bias, owners)
    return distance(found, reference(replace(problem, layout=layout), x, buffers, bias, owners))


def run(pipeline: Pipeline, x: Array, buffers: Mapping, bias: Array, owners: Array) -> np.ndarray:
    """A pipeline's result for numpy arrays."""
    with Bare(pipeline.problem.device) as bare:
        blocks = {name: bare.upload(array) for name, array in buffers.items()}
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
    scheme = replace(layout.scheme.with_weight(group=(height, layout.chunk)), permuted=layout.gathered)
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
