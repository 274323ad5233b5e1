"""The input kernel: column scale, Hadamard rotation, quantization and gather, in one launch.

Quantization follows quantizers/grid.py step by step, so both give the same codes.
"""

# mypy: disable-error-code="no-untyped-def, annotation-unchecked"

from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl

from qregistry.base.arrays import Tensor, ceil_div
from qregistry.kernels.cuda import launch
from qregistry.kernels.matmul.reference import Buffers, MatmulSpec
from qregistry.kernels.runtime import Runtime
from qregistry.numerics.elements import Element

from .routing import admit_next, await_inputs
from .support import input_group, pointer

BUFFERS = ("column_scale", "columns", "input_scale", "input_zero")


@triton.jit
def _clip(x, low, high):
    return tl.minimum(tl.maximum(x, low, tl.PropagateNan.ALL), high, tl.PropagateNan.ALL)


@triton.jit
def _round_float(x, TOP: tl.constexpr, MANTISSA: tl.constexpr, LOWEST: tl.constexpr):
    x = _clip(x, -TOP, TOP)
    bits = x.to(tl.int32, bitcast=True)
    exponent = tl.minimum(tl.maximum(bits & 0x7F800000, (127 + LOWEST) << 23), 200 << 23)
    magic = (exponent + ((23 - MANTISSA) << 23)).to(tl.float32, bitcast=True)
    size = (tl.abs(x) + magic - magic).to(tl.int32, bitcast=True)
    return (size | (bits >> 31 << 31)).to(tl.float32, bitcast=True)


@triton.jit
def _round(x, NUMBER: tl.constexpr):
    if NUMBER.is_integer:
        rounded = _clip(x, -NUMBER.max - 1, NUMBER.max) + 12582912.0 - 12582912.0
    else:
        rounded = _round_float(x, NUMBER.max, NUMBER.mantissa, NUMBER.min_exponent)
    return rounded


@triton.jit
def _round_scale(scale, GRID: tl.constexpr):
    if GRID.scale == "e4m3":
        scale = _round_float(tl.maximum(scale, 2.0**-9), 448.0, 3, -6)
    elif GRID.scale == "float16":
        scale = _round_float(tl.maximum(scale, 2.0**-24), 65504.0, 10, -14)
    else:
        bits = tl.maximum(scale.to(tl.int32, bitcast=True), 1 << 23)
        if GRID.scale == "bfloat16":
            bits = (bits + 0x7FFF + ((bits >> 16) & 1)) & -0x10000
        elif GRID.scale == "e8m0":
            bits = (bits + 0x7FFFFF) & 0x7F800000
        scale = bits.to(tl.float32, bitcast=True)
    return scale


@triton.jit
def _fit(x, SCALE, ZERO, GRID: tl.constexpr, NUMBER: tl.constexpr):
    """The step and zero point of each group, which is a row of `x`."""
    zero = 0.0
    if GRID.static and not GRID.second_scale:
        step = tl.load(SCALE)
        if GRID.zero_point:
            zero = tl.load(ZERO)
    else:
        amax = tl.max(tl.abs(x), 1, keep_dims=True)
        second = 1.0
        if GRID.static:
            second = tl.load(SCALE)
        elif GRID.second_scale:
            top = tl.max(amax)
            second = tl.maximum(tl.div_rn(top, NUMBER.max * 448.0), 2.0**-117)
            second = tl.where(top == 0, 1.0, second)
        SPAN: tl.constexpr = 2 * NUMBER.max + (1 if NUMBER.is_integer else 0)
        if GRID.zero_point:
            low = tl.minimum(tl.min(x, 1, keep_dims=True), 0.0)
            high = tl.maximum(tl.max(x, 1, keep_dims=True), 0.0)
            scale = tl.div_rn(high, SPAN) - tl.div_rn(low, SPAN)
        elif GRID.fit == "mx":
            exponent = (amax.to(tl.int32, bitcast=True) + (1 << 21)) & 0x7F800000
            scale = exponent.to(tl.float32, bitcast=True) * 0.25
        else:
            scale = tl.div_rn(amax, (SPAN / 2 if GRID.fit == "range" else NUMBER.max) * second)
        scale = _round_scale(tl.where(amax == 0, 1.0, scale), GRID)
        if GRID.zero_point:
            zero = _round(-NUMBER.max - 1 - tl.div_rn(low, scale), NUMBER)
        step = scale * second
    return step, zero


@triton.jit
def _butterfly(x, HALF: tl.constexpr):
    """(a + b, a - b) for values that lie HALF apart."""
    pairs = x.reshape(x.numel // (2 * HALF), 2, HALF)
    sums = tl.sum(pairs, 1, keep_dims=True)
    return tl.where(tl.arange(0, 2)[None, :, None] == 0, sums, sums - 2 * pairs).reshape(x.shape)


@triton.jit
def transform(
    X, OUT, XS, EXPERTS, ORDER, COLUMN_SCALE, COLUMNS, SCALE, ZERO, M, E, FAN,
    K: tl.constexpr, WIDTH: tl.constexpr, GROUP: tl.constexpr, SHAPE: tl.constexpr,
    SCALED: tl.constexpr, GATHERED: tl.constexpr, LEVELS: tl.constexpr,
    GRID: tl.constexpr, NUMBER: tl.constexpr, STACKED: tl.constexpr, SORTED: tl.constexpr,
    OVERLAP: tl.constexpr,
):  # fmt: skip
    """Some groups of one row, from [tokens, K] to [M, WIDTH]. 8-bit codes get scales in XS."""
    await_inputs(OVERLAP)
    admit_next(OVERLAP)
    place = tl.program_id(0).to(tl.int64)
    row = tl.load(ORDER + place).to(tl.int64) if SORTED else place
    expert = tl.minimum(tl.maximum(tl.load(EXPERTS + row), 0), E - 1) if STACKED else 0
    group = tl.program_id(1) * SHAPE.groups + tl.arange(0, SHAPE.groups)[:, None]
    within = tl.arange(0, SHAPE.columns)[None, :]
    column = group * GROUP + within
    stored = (within < GROUP) & (column < WIDTH)
    if GATHERED:
        source = tl.load(COLUMNS + expert * WIDTH + column, mask=stored, other=-1)
        live = (source >= 0) & (source < K)
    else:
        source, live = column, (within < GROUP) & (column < K)
    x = tl.load(X + row // FAN * K + source, mask=live, other=0.0).to(tl.float32)
    if SCALED:
        x *= tl.load(COLUMN_SCALE + expert * K + source, mask=live, other=0.0)
    for level in tl.static_range(LEVELS):
        x = _butterfly(x, 1 << level)
    if LEVELS > 0:
        x *= 2.0 ** (-LEVELS / 2)
    if GRID is not None:
        step, zero = _fit(x, SCALE + expert, ZERO + expert, GRID, NUMBER)
        x = _round(tl.div_rn(x, step) + zero, NUMBER)
        if OUT.dtype.element_ty.primitive_bitwidth == 8:
            step += tl.sum(tl.where(x != x, x, 0.0), 1, keep_dims=True)  # int8 has no NaN
            tl.store(
                XS + group.to(tl.int64) * ((M + 3) // 4 * 4) + place, step, group * GROUP < WIDTH
            )
        else:
            x = (x - zero) * step
    tl.store(OUT + place * WIDTH + column, x.to(OUT.dtype.element_ty), mask=stored)


@dataclass(frozen=True)
class Shape:
    """What one program holds. Both are powers of two."""

    groups: int
    columns: int


class Inputs:
    """Turns a layer's input into rows of `width` operands, one for each row of the result."""

    def __init__(self, problem: MatmulSpec, operand: str, width: int, sort: bool, aligned: bool):
        layout, scheme = problem.layout, problem.layout.scheme
        self.problem, self.width = problem, width
        self.carrier = "int8" if operand == "e4m3" else operand
        grid = scheme.input if problem.quantize_inputs else None
        group = input_group(layout) if grid else 0
        self.scale_groups = ceil_div(width, group or width) if self.carrier == "int8" else 0
        self.buffers = [name if name in layout.buffers else None for name in BUFFERS]

        # Within a launch the order is gather, scale, rotate, quantize. Rare schemes need several.
        steps: list[dict[str, Any]] = [{"scaled": scheme.column_scale, "block": scheme.hadamard}]
        if scheme.hadamard and group & (group - 1):
            steps.append({})
        if layout.gathered and group:
            steps[-1]["quantized"] = True
            steps.append({"gathered": True})
        else:
            steps += [{}] * bool(layout.gathered and scheme.hadamard)
            steps[-1] = steps[-1] | {"gathered": layout.gathered, "quantized": bool(grid)}
        self.launches, source = [], pointer(problem.dtype, aligned)
        for step in steps:
            last = step is steps[-1]
            target = pointer(operand if last else "float32")
            self.launches.append(
                self._build(source, target, width if last else layout.k, sort and last, **step)
            )
            source = target

    def _build(
        self,
        source: str,
        target: str,
        width: int,
        sort: bool,
        scaled: bool = False,
        block: int = 0,
        gathered: bool = False,
        quantized: bool = False,
    ) -> tuple[launch.Launcher, int]:
        layout, device = self.problem.layout, self.problem.device
        grid = layout.scheme.input if quantized else None
        number: Element | None = grid.number if grid else None
        group = (input_group(layout) or width) if grid else min(width, 1024)
        columns = triton.next_power_of_2(group)
        whole = grid and grid.second_scale and not grid.static  # needs the row's largest value
        groups = max(1, max(block, 1024) // columns)
        if whole or group == width:
            groups = triton.next_power_of_2(ceil_div(width, group))
        types = {"X": source, "OUT": target, "XS": "*fp32", "M": "i32", "E": "i32", "FAN": "i32"}
        types |= dict.fromkeys(("EXPERTS", "ORDER", "COLUMNS"), "*i32")
        types |= dict.fromkeys(("COLUMN_SCALE", "SCALE", "ZERO"), "*fp32")
        overlap = device.capability >= 90
        constants = {
            "K": layout.k,
            "WIDTH": width,
            "GROUP": group,
            "SHAPE": Shape(groups, columns),
            "SCALED": scaled,
            "GATHERED": gathered,
            "LEVELS": max(block, 1).bit_length() - 1,
            "GRID": grid,
            "NUMBER": number,
            "STACKED": bool(layout.experts),
            "SORTED": sort,
            "OVERLAP": overlap,
        }
        warps = min(max(groups * columns // 512, 4), 16)
        options = {"num_warps": warps, "launch_pdl": overlap, "enable_fp_fusion": False}
        kernel = launch.build(launch.Program(transform, types, constants, **options), device)
        return kernel, ceil_div(width, groups * group)

    def __call__(
        self,
        runtime: Runtime,
        stream: int,
        x: Tensor,
        buffers: Buffers,
        rows: int,
        experts: int = 0,
        order: int = 0,
    ) -> tuple[Tensor, Tensor | None]:
        """The operands, and for codes their scales [groups, rows].

        Both have room for a multiple of four rows, which the vendor's 8-bit product needs.
        Spare groups at the end let a last block of 128 rows read its scales without a mask.
        """
        layout, room, scales = self.problem.layout, ceil_div(rows, 4) * 4, None
        if self.scale_groups:
            scales = runtime.empty(x, (self.scale_groups + ceil_div(128, room), room), "float32")
        stored = [buffers[name].data_ptr() if name else 0 for name in self.buffers]
        others = 0 if scales is None else scales.data_ptr(), experts, order, *stored, rows
        fan = rows // x.shape[0]
        for step in self.launches:
            kernel, parts = step
            if step is self.launches[-1]:
                out = runtime.empty(x, (room, self.width), self.carrier)
            else:
                out = runtime.empty(x, (rows, layout.k), "float32")
            addresses = x.data_ptr(), out.data_ptr()
            kernel((rows, parts, 1), stream, *addresses, *others, layout.experts, fan)
            x, fan = out, 1
        return x, scales
