"""Kernels that need a weight's values themselves: dequantizing, and the input's gradient."""

# mypy: disable-error-code="no-untyped-def, annotation-unchecked, assignment, misc"

from dataclasses import replace

import triton
import triton.language as tl

from qregistry.base.arrays import Array, Tensor, ceil_div
from qregistry.kernels.cuda import launch
from qregistry.kernels.matmul.dequantize import DequantizingMatmul
from qregistry.kernels.matmul.reference import Buffers, MatmulKernel, MatmulSpec
from qregistry.kernels.runtime import Runtime
from qregistry.layout import STRIP, TILE, Layout

from .decoders import load_groups, row_terms
from .form import WEIGHTS, constants_of, parameter_types
from .portable import planes
from .routing import Sorter, find_block, find_rows
from .support import dot_warps

GRADIENT_ROWS = 64


@triton.jit
def _values(W, S, Z, SECOND, MAP, expert, column, strip, N, F: tl.constexpr):
    """A strip of an expert's tile as four float32 planes."""
    n = tl.arange(0, 64)[:, None]
    tile = expert * tl.cdiv(N, 64) + column
    factor, _ = row_terms(S, SECOND, None, expert, column * 64 + n, N, F)
    found = planes(W, Z, MAP, tile, strip, load_groups(S, tile, strip, n, F.grouped, F), F)
    return found[0] * factor, found[1] * factor, found[2] * factor, found[3] * factor


@triton.jit
def _store(OUT, COLUMNS, values, rows, live, stored, K: tl.constexpr, GATHERED: tl.constexpr):
    """Put stored columns where the input has them."""
    column = tl.load(COLUMNS + stored) if GATHERED else stored
    mask = live & (column >= 0) & (column < K)
    tl.store(OUT + rows.to(tl.int64) * K + column, values.to(OUT.dtype.element_ty), mask=mask)


@triton.jit
def expand(
    OUT, W, S, Z, SECOND, MAP, COLUMNS, N, START, STOP,
    F: tl.constexpr, K: tl.constexpr, GATHERED: tl.constexpr,
):  # fmt: skip
    """Rows START to STOP of a weight's values, from a multiple of 64."""
    strip, rows = tl.program_id(1), tl.program_id(0) * 64 + tl.arange(0, 64)[:, None]
    values = _values(W, S, Z, SECOND, MAP, N * 0, START // 64 + tl.program_id(0), strip, N, F)
    for j in tl.static_range(4):
        stored = strip * 128 + j * 32 + tl.arange(0, 32)[None, :]
        _store(OUT, COLUMNS, values[j], rows, START + rows < STOP, stored, K, GATHERED)


@triton.jit
def gradient(
    OUT, W, S, Z, SECOND, MAP, COLUMNS, DY, TABLE, ORDER, M, N, E,
    F: tl.constexpr, K: tl.constexpr, GATHERED: tl.constexpr, BM: tl.constexpr,
):  # fmt: skip
    """One strip of `dy @ W` for a block of rows."""
    strip, m = tl.program_id(1), tl.arange(0, BM)[:, None]
    expert, start, count = find_block(TABLE, tl.program_id(0), M, E, BM, F)
    if count > 0:
        own, rows = tl.maximum(expert, 0), find_rows(ORDER, start, count, m, F)
        nothing = tl.zeros([BM, 32], tl.float32)
        totals = nothing, nothing, nothing, nothing
        for column in range(tl.where(expert >= 0, tl.cdiv(N, 64), 0)):
            n = column * 64 + tl.arange(0, 64)[None, :]
            dy = tl.load(DY + rows.to(tl.int64) * N + n, mask=n < N, other=0.0)
            values = _values(W, S, Z, SECOND, MAP, own, column, strip, N, F)
            sums = ()
            for j in tl.static_range(4):
                sums += (tl.dot(dy, values[j].to(dy.dtype), totals[j], input_precision="ieee"),)
            totals = sums
        for j in tl.static_range(4):
            stored = strip * 128 + j * 32 + tl.arange(0, 32)[None, :]
            columns = COLUMNS + own * (F.strips * 128)
            _store(OUT, columns, totals[j], rows, m < count, stored, K, GATHERED)


def _build(
    problem: MatmulSpec, function: object, out: str, k: int, gathered: bool
) -> launch.Launcher:
    """`expand` or `gradient`, with results of type `out`."""
    layout = problem.layout
    exact = replace(problem, quantize_inputs=False)
    form = constants_of(exact, "float32", "sorted" if layout.experts else "dense")
    types = parameter_types(exact, "float32") | {"START": "i32", "STOP": "i32", "COLUMNS": "*i32"}
    types |= {"OUT": launch.pointer(out), "DY": launch.pointer(problem.dtype, aligned=False)}
    constants = {"F": form, "K": k, "GATHERED": gathered}
    constants |= {"BM": GRADIENT_ROWS} if function is gradient else {}
    warps = dot_warps(problem.dtype, problem.device) if function is gradient else 4
    program = launch.Program(function, types, constants, num_warps=warps, num_stages=2)
    return launch.build(program, problem.device)


def _addresses(layout: Layout, buffers: Buffers) -> list[int]:
    names = (*WEIGHTS, "columns")
    return [buffers[name].data_ptr() if name in layout.buffers else 0 for name in names]


def build_expand(problem: MatmulSpec, out: str, k: int, gathered: bool) -> launch.Launcher:
    """Rows of `k` columns: in the input's order if `gathered`, and else as they are stored."""
    return _build(problem, expand, out, k, gathered)


def launch_expand(
    kernel: launch.Launcher,
    stream: int,
    out: Tensor,
    layout: Layout,
    buffers: Buffers,
    n: int,
    rows: slice,
) -> None:
    grid = ceil_div(rows.stop - rows.start, TILE), layout.width // STRIP, 1
    kernel(grid, stream, out.data_ptr(), *_addresses(layout, buffers), n, rows.start, rows.stop)


class Expander(MatmulKernel):
    def __init__(self, problem: MatmulSpec, runtime: Runtime) -> None:
        super().__init__(problem, runtime)
        self.kernel = build_expand(problem, "float32", self.layout.k, self.layout.gathered)

    def expand(self, buffers: Buffers, start: int, stop: int) -> Array:
        layout, runtime = self.layout, self.runtime
        out = runtime.empty(buffers["codes"], (stop - start, layout.k), "float32")
        stream = runtime.stream(self.problem.device)
        launch_expand(self.kernel, stream, out, layout, buffers, layout.n, slice(start, stop))
        return runtime.array(out)


class Gradient(DequantizingMatmul):
    def __init__(self, problem: MatmulSpec, runtime: Runtime) -> None:
        super().__init__(problem, runtime)
        layout = problem.layout
        self.finished = not (layout.scheme.hadamard or layout.scheme.column_scale)
        out = problem.dtype if self.finished else "float32"
        self.kernel = _build(problem, gradient, out, layout.k, layout.gathered)
        self.sorter = Sorter(layout.experts, problem.device) if layout.experts else None

    def input_gradient(self, dy: Tensor, buffers: Buffers, experts: Tensor | None = None) -> Tensor:
        layout, runtime = self.layout, self.runtime
        rows, stream = dy.shape[0], runtime.stream(self.problem.device)
        table, order, blocks = 0, 0, ceil_div(rows, GRADIENT_ROWS)
        if self.sorter:
            routes = self.sorter(runtime, stream, experts, layout.experts, GRADIENT_ROWS)
            _, table, order, blocks = routes
        dx = runtime.empty(dy, (rows, layout.k), None if self.finished else "float32")
        self.kernel(
            (blocks, layout.width // STRIP, 1), stream, dx.data_ptr(), *_addresses(layout, buffers),
            dy.data_ptr(), table, order, rows, layout.n, layout.experts,
        )  # fmt: skip
        if self.finished:
            return dx
        return self.untransform(runtime.array(dx), dy, buffers, experts)
