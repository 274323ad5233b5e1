"""The first-use check: a small random weight, and how near the reference its results must be."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from qregistry.base.arrays import FLOATS, Array, Tensor
from qregistry.kernels.dispatch import Mismatch, compare
from qregistry.kernels.runtime import Runtime
from qregistry.layout import TILE, Layout
from qregistry.numerics.elements import SmallFloat, encode_scale, round_scale

from .kernel import Kernel
from .reference import MatmulKernel, MatmulSpec

ROWS = 3, 32  # kernels tend to have one path for few rows and one for many


class Sample(NamedTuple):
    """Random arguments, and the spec under which the reference reads them."""

    spec: MatmulSpec
    x: Array
    buffers: dict[str, Array]
    bias: Array
    experts: Array | None


def check_on_sample(
    kernel: Kernel, spec: MatmulSpec, runtime: Runtime, like: Tensor, rows: tuple[int, ...] = ROWS
) -> None:
    """Raise `Mismatch` if a kernel's results or input gradients are wrong on `like`'s device."""
    matmul = kernel.build(spec, runtime)
    host = runtime.empty(like, (1,)).cpu()
    for count in rows:
        case = sample(spec, count)
        found = _results(matmul, case, like)
        expected = _results(MatmulKernel(case.spec, runtime), case, host)
        for what in expected:
            compare(what, found[what], expected[what], tolerance(spec))


def _results(matmul: MatmulKernel, case: Sample, like: Tensor) -> dict[str, np.ndarray]:
    runtime = matmul.runtime
    x, bias = runtime.tensor(case.x, like), runtime.tensor(case.bias, like)
    buffers = {name: runtime.tensor(array, like) for name, array in case.buffers.items()}
    experts = None if case.experts is None else runtime.tensor(case.experts, like)
    dy = runtime.tensor(np.resize(case.x, (len(case.x), matmul.layout.n)), like)
    results = {
        "results": matmul(x, buffers, bias, experts),
        "results without a bias": matmul(x, buffers, None, experts),
        "input gradients": matmul.input_gradient(dy, buffers, experts),
    }
    for what, tensor in results.items():
        if runtime.dtype(tensor) != case.spec.dtype:
            raise Mismatch(f"its {what} are {runtime.dtype(tensor)}, not {case.spec.dtype}")
    return {what: runtime.to_floats(tensor) for what, tensor in results.items()}


def tolerance(spec: MatmulSpec) -> float:
    """The relative error that rounding may cause in one row, with room to spare."""
    if spec.quantize_inputs:  # FP8 sums are short, and a rotated input may round the other way
        return 3e-2
    return {"float32": 1e-4, "float16": 3e-3, "bfloat16": 2e-2}[spec.dtype]


def shrunk(spec: MatmulSpec) -> MatmulSpec:
    """A small spec that the same binaries run."""
    layout = spec.layout
    small = replace(layout, n=144 + layout.n % 16, experts=min(layout.experts, 3))
    return replace(spec, layout=small)


def sample(spec: MatmulSpec, rows: int, fan: int = 1) -> Sample:
    """In a stack, each row goes to `fan` experts, of which some do not exist."""
    rng = np.random.default_rng(rows)
    dtype = FLOATS[spec.dtype]
    layout, buffers = random_weight(spec.layout, rng)
    x = rng.normal(size=(rows, layout.k)).astype(dtype)
    bias = rng.normal(size=(layout.experts, layout.n) if layout.experts else layout.n).astype(dtype)
    owners = rng.integers(-1, layout.experts + 1, rows * fan, np.int32) if layout.experts else None
    return Sample(replace(spec, layout=layout), x, buffers, bias, owners)


def random_weight(layout: Layout, rng: "np.random.Generator") -> tuple[Layout, dict[str, Array]]:
    """Random buffers, and a layout of the same geometry in which any values in them are valid."""
    grid = layout.scheme.weight
    group = TILE // layout.scale_rows, layout.chunk
    scheme = replace(layout.scheme.with_weight(group=group), permuted=layout.gathered)
    top = max(grid.number.max, 2.0 ** (layout.bits - 1))
    size = 1 / (top * layout.k**0.5)  # results of about 1
    first = 200 if grid.second_scale else size
    floats = {"second_scale": size / first, "code_map": 60, "input_scale": 0.03, "column_scale": 1}
    order = np.r_[np.arange(layout.k), np.full(layout.width - layout.k, -1)]

    def make(name: str, shape: tuple[int, ...], dtype: str) -> np.ndarray:
        if name == "codes":
            codes = rng.integers(0, 256, math.prod(shape) * np.dtype(dtype).itemsize, np.uint8)
            if isinstance(grid.number, SmallFloat) and layout.bits == 8:
                codes = codes & np.uint8(len(grid.number.table) - 1)
                codes[np.isnan(grid.number.table[codes])] = 0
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
