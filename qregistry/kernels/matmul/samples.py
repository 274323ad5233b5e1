"""Small random problems for the first-use checks, and how near their results must be."""

import math
from dataclasses import replace

import numpy as np

from qregistry.base.arrays import FLOATS, Array
from qregistry.layout import TILE, Layout
from qregistry.numerics.elements import encode_scale, round_scale

from .reference import MatmulSpec


def tolerance(problem: MatmulSpec) -> float:
    """The relative error that rounding may cause in one row, with room to spare."""
    if problem.quantize_inputs:  # FP8 sums are short, and a rotated input may round the other way
        return 3e-2
    return {"float32": 1e-4, "float16": 3e-3, "bfloat16": 2e-2}[problem.dtype]


def mismatch(problem: MatmulSpec, error: float) -> str | None:
    """A kernel's failure, if this `distance` from the reference is more than rounding."""
    if error <= tolerance(problem):
        return None
    return f"its results differ from the reference (by {error:.2g})"


def shrunk(problem: MatmulSpec) -> MatmulSpec:
    """A small problem that the same binaries run."""
    layout = problem.layout
    small = replace(layout, n=144 + layout.n % 16, experts=min(layout.experts, 3))
    return replace(problem, layout=small)


def sample(problem: MatmulSpec, rows: int, fan: int = 1) -> tuple:
    """A like problem, and random x, buffers, bias and expert numbers (some invalid) for it."""
    rng, dtype = np.random.default_rng(rows), FLOATS[problem.dtype]
    layout, buffers = random_weight(problem.layout, rng)
    x = rng.normal(size=(rows, layout.k)).astype(dtype)
    bias = rng.normal(size=(layout.experts, layout.n) if layout.experts else layout.n).astype(dtype)
    owners = rng.integers(-1, layout.experts + 1, rows * fan, np.int32) if layout.experts else None
    return replace(problem, layout=layout), x, buffers, bias, owners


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
