"""The input kernel: column scale, Hadamard rotation, quantization and gather, in one launch.

Quantization follows quantizers/grid.py step by step, so both give the same codes.
"""

# mypy: disable-error-code="no-untyped-def, annotation-unchecked"

from dataclasses import dataclass

import triton
import triton.language as tl

from qregistry.base.arrays import Tensor, ceil_div
from qregistry.kernels.cuda import launch
from qregistry.kernels.cuda.grids import GridConstants, fit_range, round_to_grid
from qregistry.kernels.cuda.hadamard import hadamard
from qregistry.kernels.cuda.overlap import admit_next, await_inputs
from qregistry.kernels.cuda.support import pointer
from qregistry.kernels.matmul.reference import Buffers, MatmulSpec
from qregistry.kernels.runtime import Runtime

from .support import input_group

BUFFERS = ("column_scale", "columns", "input_scale", "input_zero")


@triton.jit
def _fit(x, SCALE, ZERO, GRID: tl.constexpr):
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
            second = tl.maximum(tl.div_rn(top, GRID.highest * 448.0), 2.0**-117)
            second = tl.where(top == 0, 1.0, second)
        low = tl.minimum(tl.min(x, 1, keep_dims=True), 0.0)
        high = tl.maximum(tl.max(x, 1, keep_dims=True), 0.0)
        scale, zero = fit_range(low, high, amax, second, GRID)
        step = scale * second
    return step, zero


@triton.jit
def transform(
    X, OUT, XS, EXPERTS, ORDER, COLUMN_SCALE, COLUMNS, SCALE, ZERO, M, E, FAN,
    K: tl.constexpr, WIDTH: tl.constexpr, GROUP: tl.constexpr, SHAPE: tl.constexpr,
    SCALED: tl.constexpr, GATHERED: tl.constexpr, LEVELS: tl.constexpr,
    GRID: tl.constexpr, STACKED: tl.constexpr, SORTED: tl.constexpr, OVERLAP: tl.constexpr,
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
    if LEVELS > 0:
        x = hadamard(x, LEVELS, EXACT=False) * 2.0 ** (-LEVELS / 2)
    if GRID is not None:
        step, zero = _fit(x, SCALE + expert, ZERO + expert, GRID)
        x = round_to_grid(tl.div_rn(x, step) + zero, GRID)
        if OUT.dtype.element_ty.primitive_bitwidth == 8:
            step += tl.sum(tl.where(x != x, x, 0.0), 1, keep_dims=True)  # int8 has no NaN
            scales = XS + group.to(tl.int64) * ((M + 3) // 4 * 4) + place
            tl.store(scales, step, group * GROUP < WIDTH)
        else:
            x = (x - zero) * step
    tl.store(OUT + place * WIDTH + column, x.to(OUT.dtype.element_ty), mask=stored)


@dataclass(frozen=True)
class Shape:
    """What one program holds. Both are powers of two."""

    groups: int
    columns: int


@dataclass
class Step:
    """What one launch does, in this order. Rare schemes need several."""

    gathered: bool = False
    scaled: bool = False
    hadamard: int = 0
    quantized: bool = False


def _steps(spec: MatmulSpec, group: int) -> list[Step]:
    layout, scheme = spec.layout, spec.layout.scheme
    steps = [Step(scaled=scheme.column_scale, hadamard=scheme.hadamard)]
    if scheme.hadamard and group & (group - 1):  # groups that are no power of two cut its blocks
        steps.append(Step())
    steps[-1].quantized = spec.quantize_inputs
    if layout.gathered and group:
        steps.append(Step(gathered=True))
    elif layout.gathered and scheme.hadamard:
        steps[-1].quantized = False
        steps.append(Step(gathered=True, quantized=spec.quantize_inputs))
    else:
        steps[-1].gathered = layout.gathered
    return steps


class Inputs:
    """Turns a layer's input into rows of `width` operands, one for each row of the result."""

    def __init__(self, spec: MatmulSpec, operand: str, width: int, sort: bool, aligned: bool):
        layout = spec.layout
        self.spec = spec
        self.width = width
        self.carrier = "int8" if operand == "e4m3" else operand
        group = input_group(layout) if spec.input_grid else 0
        self.scale_groups = ceil_div(width, group or width) if self.carrier == "int8" else 0
        self.buffers = [name if name in layout.buffers else None for name in BUFFERS]
        self.launches = []
        source = pointer(spec.dtype, aligned)
        *early_steps, last_step = _steps(spec, group)
        for step in early_steps:
            self.launches.append(self._build(step, source, pointer("float32"), layout.k, False))
            source = pointer("float32")
        self.launches.append(self._build(last_step, source, pointer(operand), width, sort))

    def _build(
        self, step: Step, source: str, target: str, width: int, sort: bool
    ) -> tuple[launch.Launcher, int]:
        """A launcher, and its programs for each row."""
        layout, device = self.spec.layout, self.spec.device
        grid = self.spec.input_grid if step.quantized else None
        group = (input_group(layout) or width) if grid else min(width, 1024)
        columns = triton.next_power_of_2(group)
        whole = grid and grid.second_scale and not grid.static  # needs the row's largest value
        groups = max(1, max(step.hadamard, 1024) // columns)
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
            "SCALED": step.scaled,
            "GATHERED": step.gathered,
            "LEVELS": max(step.hadamard, 1).bit_length() - 1,
            "GRID": GridConstants.of(grid) if grid else None,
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
        layout = self.spec.layout
        room = ceil_div(rows, 4) * 4
        scales = None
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
