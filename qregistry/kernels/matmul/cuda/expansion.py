"""Kernels that need a weight's values themselves: dequantizing, and the input's gradient."""

# mypy: disable-error-code="no-untyped-def, annotation-unchecked, assignment, misc"

from dataclasses import replace

import triton
import triton.language as tl

from qregistry.base.arrays import Tensor, ceil_div
from qregistry.kernels.cuda import launch
from qregistry.kernels.matmul.dequantize import DequantizingMatmul
from qregistry.kernels.matmul.reference import WEIGHT_BUFFERS, Buffers, MatmulSpec
from qregistry.kernels.runtime import Runtime
from qregistry.layout import STRIP

from .constants import constants_of, parameter_types
from .decoders import load_groups, row_terms
from .portable import quarters
from .routing import Sorter, find_block, find_rows
from .support import dot_warps

GRADIENT_ROWS = 64


@triton.jit
def _values(W, S, Z, SECOND, MAP, expert, column, strip, N, F: tl.constexpr):
    """A strip of an expert's tile as four float32 quarters."""
    n = tl.arange(0, 64)[:, None]
    tile = expert * tl.cdiv(N, 64) + column
    factor, _ = row_terms(S, SECOND, None, expert, column * 64 + n, N, F)
    found = quarters(W, Z, MAP, tile, strip, load_groups(S, tile, strip, n, F.grouped, F), F)
    return found[0] * factor, found[1] * factor, found[2] * factor, found[3] * factor


@triton.jit
def _store(OUT, COLUMNS, values, rows, live, stored, K: tl.constexpr, GATHERED: tl.constexpr):
    """Put stored columns where the input has them."""
    column = tl.load(COLUMNS + stored) if GATHERED else stored
    mask = live & (column >= 0) & (column < K)
    tl.store(OUT + rows.to(tl.int64) * K + column, values.to(OUT.dtype.element_ty), mask=mask)


@triton.jit
def expand(OUT, W, S, Z, SECOND, MAP, N, START, STOP, F: tl.constexpr, K: tl.constexpr):
    """Rows START to STOP of a weight's values, from a multiple of 64."""
    strip, rows = tl.program_id(1), tl.program_id(0) * 64 + tl.arange(0, 64)[:, None]
    values = _values(W, S, Z, SECOND, MAP, N * 0, START // 64 + tl.program_id(0), strip, N, F)
    for j in tl.static_range(4):
        stored = strip * 128 + j * 32 + tl.arange(0, 32)[None, :]
        _store(OUT, None, values[j], rows, START + rows < STOP, stored, K, False)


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


def build_expand(spec: MatmulSpec, columns: int) -> launch.Launcher:
    """It writes the first `columns` of each row as they are stored."""
    return _build(spec, expand, spec.dtype, {"K": columns}, warps=4)


def _build(
    spec: MatmulSpec, function: triton.JITFunction, out: str, tile: dict[str, int], warps: int
) -> launch.Launcher:
    """`expand` or `gradient`, with results of type `out`."""
    exact = replace(spec, quantize_inputs=False)
    constants = constants_of(exact, "float32", "sorted" if spec.layout.experts else "dense")
    types = parameter_types(exact, "float32") | {"START": "i32", "STOP": "i32", "COLUMNS": "*i32"}
    types |= {"OUT": launch.pointer(out), "DY": launch.pointer(spec.dtype, aligned=False)}
    program = launch.Program(
        function, types, {"F": constants, **tile}, num_warps=warps, num_stages=2
    )
    return launch.build(program, spec.device)


class Gradient(DequantizingMatmul):
    def __init__(self, spec: MatmulSpec, runtime: Runtime) -> None:
        super().__init__(spec, runtime)
        layout = spec.layout
        self.finished = not (layout.scheme.hadamard or layout.scheme.column_scale)
        out = spec.dtype if self.finished else "float32"
        tile = {"K": layout.k, "GATHERED": layout.gathered, "BM": GRADIENT_ROWS}
        self.kernel = _build(spec, gradient, out, tile, dot_warps(spec.dtype, spec.device))
        self.buffers = [n if n in layout.buffers else None for n in (*WEIGHT_BUFFERS, "columns")]
        self.sorter = Sorter(layout.experts, spec.device) if layout.experts else None

    def input_gradient(self, dy: Tensor, buffers: Buffers, experts: Tensor | None = None) -> Tensor:
        layout, runtime = self.layout, self.runtime
        rows = dy.shape[0]
        stream = runtime.stream(self.spec.device)
        table = order = 0
        blocks = ceil_div(rows, GRADIENT_ROWS)
        if self.sorter and experts is not None:
            routes = self.sorter(runtime, stream, experts, layout.experts, GRADIENT_ROWS)
            _, table, order, blocks = routes
        dx = runtime.empty(dy, (rows, layout.k), None if self.finished else "float32")
        self.kernel(
            (blocks, layout.width // STRIP, 1), stream, dx.data_ptr(),
            *[buffers[name].data_ptr() if name else 0 for name in self.buffers],
            dy.data_ptr(), table, order, rows, layout.n, layout.experts,
        )  # fmt: skip
        if self.finished:
            return dx
        return self.untransform(runtime.array(dx), dy, buffers, experts)
