"""Triton with no inline PTX and its own launcher: for ROCm, and for NVIDIA GPUs before sm_80.

Few rows decode weights in registers. Many rows dequantize in one pass, for the vendor's matmul.
"""

# mypy: disable-error-code="no-untyped-def, annotation-unchecked, assignment, misc"

from dataclasses import replace

import triton
import triton.language as tl

from qregistry.base.arrays import Array, Tensor, ceil_div
from qregistry.kernels.cuda import triton_cache
from qregistry.kernels.cuda.floats import decode_e4m3
from qregistry.kernels.runtime import Runtime
from qregistry.layout import STRIP, TILE

from .cuda.constants import constants_of
from .cuda.decoders import load_codes, load_groups, of_quarter, row_terms, scale_value, table_value
from .dequantize import DequantizingMatmul
from .reference import WEIGHT_BUFFERS, Buffers, MatmulSpec

FEW_ROWS = 8  # to a weight. Each reads the codes anew, and dequantizing moves nine times as much.
OUTPUTS = 16  # of one program of `matvec`


@triton.jit
def _quarter(W, MAP, tile, strip, n, J: tl.constexpr, F: tl.constexpr):
    """The numbers that the codes of 32 columns stand for."""
    k, row = tl.arange(0, 32)[None, :], tile * 64 + n
    if W.dtype.element_ty == tl.int16:
        codes = load_codes(W, tile, strip, n, J, F)
    elif F.element == "ccq":
        codes = tl.load(W + (row * F.strips + strip) * 32 + J * 8 + k // 4)
    else:
        codes = tl.load(W + (row * F.strips + strip) * 128 + J * 32 + k).to(tl.int8, bitcast=True)
    if F.element == "uint":
        values = codes - F.offset
    elif F.element == "e2m1":
        bits = ((codes << 12 >> 3) & -0x7200).to(tl.int16)
        values = bits.to(tl.float16, bitcast=True).to(tl.float32) * 16384.0
    elif F.element == "table":
        values = table_value(codes, 0, 8, F)
    elif F.element == "e4m3":
        values = decode_e4m3(codes)
    elif F.element == "ccq":
        mapped = codes.to(tl.float32) * tl.load(MAP + 2 * row) + tl.load(MAP + 2 * row + 1)
        values = ((tl.floor(mapped + 0.5).to(tl.int32) >> (9 - k % 4 * 3)) & 63) - 32
    else:
        values = codes
    return values.to(tl.float32)


@triton.jit
def _strip(W, S, Z, MAP, tile, strip, n, F: tl.constexpr):
    """Four quarters of rows `n` of a tile, without the factor that `row_terms` gives."""
    k = tl.arange(0, 32)[None, :]
    scales = load_groups(S, tile, strip, n, F.grouped, F)
    zeros = load_groups(Z, tile, strip, n, F.zero_point, F)
    found = ()
    for j in tl.static_range(4):
        values = _quarter(W, MAP, tile, strip, n, j, F)
        if F.zero_point:
            values -= of_quarter(zeros, j, k).to(tl.float32)
        if F.grouped:
            values *= scale_value(of_quarter(scales, j, k), F)
        found += (values,)
    return found


@triton.jit(do_not_specialize=["FIRST", "N"])
def expand(OUT, W, S, Z, SECOND, MAP, OWNERS, FIRST, N, F: tl.constexpr):
    """A strip of one tile, from tile FIRST on, of one of the OWNERS."""
    strip, column, block = tl.program_id(0), tl.program_id(1), tl.program_id(2).to(tl.int64)
    expert = block * 0 if OWNERS is None else tl.load(OWNERS + block)
    n, k = tl.arange(0, 64)[:, None], tl.arange(0, 32)[None, :]
    factor, _ = row_terms(S, SECOND, None, expert, (FIRST + column) * 64 + n, N, F)
    quarters = _strip(W, S, Z, MAP, expert * tl.cdiv(N, 64) + FIRST + column, strip, n, F)
    out = OUT + (((block * tl.num_programs(1) + column) * 64 + n) * F.strips + strip) * 128 + k
    for j in tl.static_range(4):
        tl.store(out + j * 32, (quarters[j] * factor).to(OUT.dtype.element_ty))


@triton.jit(do_not_specialize=["N", "E", "FAN"])
def matvec(Y, X, W, S, Z, SECOND, MAP, BIAS, EXPERTS, N, E, FAN,
           F: tl.constexpr, BN: tl.constexpr):  # fmt: skip
    """BN outputs of one row."""
    row, n0 = tl.program_id(0).to(tl.int64), tl.program_id(1) * BN
    asked = row * 0 if EXPERTS is None else tl.load(EXPERTS + row).to(tl.int64)
    expert = tl.minimum(tl.maximum(asked, 0), E - 1)
    n, k = tl.arange(0, BN)[:, None], tl.arange(0, 32)[None, :]
    tile, inputs = expert * tl.cdiv(N, 64) + n0 // 64, X + row // FAN * F.columns
    sums = tl.zeros([BN, 32], tl.float32)
    for strip in range(F.strips):
        quarters = _strip(W, S, Z, MAP, tile, strip, n0 % 64 + n, F)
        for j in tl.static_range(4):
            column = strip * 128 + j * 32 + k
            x = tl.load(inputs + column, mask=column < F.columns, other=0.0)
            sums += quarters[j] * x.to(tl.float32)
    factor, _ = row_terms(S, SECOND, None, expert, n0 + n, N, F)
    y = tl.sum(sums, 1, keep_dims=True) * factor
    if BIAS is not None:
        y += tl.load(BIAS + expert * N + n0 + n, mask=n0 + n < N, other=0.0).to(tl.float32)
    y = tl.where(asked == expert, y, 0.0)
    tl.store(Y + row * N + n0 + n, y.to(Y.dtype.element_ty), mask=n0 + n < N)


class PlainMatmul(DequantizingMatmul):
    def __init__(self, spec: MatmulSpec, runtime: Runtime) -> None:
        super().__init__(spec, runtime)
        triton_cache.ensure_writable()
        constants = constants_of(spec, "float32", "dense")
        self.constants = replace(constants, gain=1.0, columns=self.columns)
        # A fused multiply-add could change a CCQ word.
        self.options = {"enable_fp_fusion": constants.element != "ccq"}

    def __call__(
        self, x: Tensor, buffers: Buffers, bias: Tensor | None, experts: Tensor | None = None
    ) -> Tensor:
        n, weights = self.layout.n, self.layout.experts or 1
        rows = (x if experts is None else experts).shape[0]
        if rows > FEW_ROWS * weights:
            return super().__call__(x, buffers, bias, experts)
        inputs, y = self.operands(x, buffers, experts), self.runtime.empty(x, (rows, n))
        with self.runtime.triton_device(x):
            matvec[rows, ceil_div(n, OUTPUTS)](
                y, inputs, *self._pointers(buffers), bias, experts, n, weights,
                rows // inputs.shape[0], self.constants, OUTPUTS, num_warps=2, **self.options,
            )  # fmt: skip
        return y

    def dequantize(self, buffers: Buffers, owners: Array | None, tiles: slice, out: Tensor) -> None:
        grid = self.layout.width // STRIP, out.shape[1] // TILE, out.shape[0]
        if owners is not None:
            owners = self.runtime.tensor(owners, out)
        with self.runtime.triton_device(out):
            arguments = out, *self._pointers(buffers), owners, tiles.start, self.layout.n
            expand[grid](*arguments, self.constants, **self.options)

    def _pointers(self, buffers: Buffers) -> list[object]:
        """Floats are stored as integers."""
        floats = {"second_scale": "float32", "code_map": "float32", "scales": self.constants.scale}
        types = {"float32": tl.float32, "float16": tl.float16, "bfloat16": tl.bfloat16}
        types |= {"e4m3": tl.int8, "e8m0": tl.uint8}
        stored = {name: buffers[name] for name in WEIGHT_BUFFERS if name in self.layout.buffers}
        for name in stored.keys() & floats:
            stored[name] = triton.reinterpret(stored[name], types[floats[name]])
        return [stored.get(name) for name in WEIGHT_BUFFERS]
