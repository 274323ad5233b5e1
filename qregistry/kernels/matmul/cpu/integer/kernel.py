"""The integer kernel's host side."""

import math
from dataclasses import replace
from functools import cached_property

import numpy as np

from qregistry.base.arrays import FLOATS, Array, Tensor, ceil_div
from qregistry.kernels.cpu import host, pool
from qregistry.kernels.cpu.generated import generate, make_setup
from qregistry.kernels.cpu.memory import TYPES
from qregistry.kernels.matmul.cpu.kernel import CpuMatmul, stored_inputs
from qregistry.kernels.matmul.reference import Buffers, MatmulKernel, MatmulSpec
from qregistry.kernels.runtime import Runtime
from qregistry.layout import STRIP, TILE, Layout

from . import driver
from .inputs import InputArguments, InputVariant, quantize_row
from .support import input_group
from .tile import BLOCK_ROWS, PANEL_VECTORS, TileArguments, few_rows, many_rows
from .variant import IntegerVariant, Staging, safe_products

BAND = 86 * BLOCK_ROWS  # input rows that share the transposing of a tile
BUFFERS = ("codes", "scales", "zeros", "column_scale", "input_scale")


class IntegerMatmul(MatmulKernel):
    """For the specs that `has_integer_matmul` accepts. Tests may name fewer `features`."""

    def __init__(
        self, spec: MatmulSpec, runtime: Runtime, features: list[str] | None = None
    ) -> None:
        super().__init__(spec, runtime)
        layout, scheme, grid = self.layout, self.layout.scheme, spec.input_grid
        assert grid is not None
        features = host.features() if features is None else features
        count = 16 if "+avx512bw" in features else 8
        vnni = ("+avx512vnni" if count == 16 else "+avxvnni") in features
        group = input_group(grid, layout.k)
        variant = variant_of(layout, group, vnni)
        staging = variant.staging
        self.unrounded = MatmulKernel(replace(spec, quantize_inputs=False), runtime)
        self.transformed = layout.gathered or scheme.hadamard > 1  # which numpy does beforehand
        inputs = InputVariant(
            staging,
            dtype="float32" if self.transformed else spec.dtype,
            top=127.5 if grid.fit == "range" else 127.0,
            group=group,
            static=grid.static,
            column_scale=scheme.column_scale and not self.transformed,
        )
        scales = layout.chunks * layout.scale_rows
        row_lines = ceil_div(layout.width // STRIP * staging.strip_size, 64)
        self.setup = make_setup(
            quantize=generate(quantize_row, InputArguments, inputs, count).address,
            few_rows=generate(few_rows, TileArguments, variant, count).address,
            many_rows=generate(many_rows, TileArguments, variant, count).address,
            n=layout.n,
            width=layout.width,
            steps=ceil_div(layout.width if layout.gathered else layout.k, staging.step),
            experts=layout.experts,
            band=BAND,
            codes_size=TILE * layout.width * layout.bits // 8,
            scales_size=scales * np.dtype(FLOATS[scheme.weight.scale]).itemsize,
            zeros_size=scales if scheme.weight.zero_point else 0,
            panel_size=PANEL_VECTORS * count * layout.width * staging.code_size,
            x_size=np.dtype(FLOATS[inputs.dtype]).itemsize,
            x_stride=(row_lines | 1) * 64,  # an odd number keeps rows in different cache sets
            y_type=TYPES.index(spec.dtype),
        )
        read = layout.buffers.keys() - (() if inputs.column_scale else {"column_scale"})
        self.names = [name if name in read else None for name in BUFFERS]
        self.guard = pool.pool_guard()

    def __call__(
        self, x: Tensor, buffers: Buffers, bias: Tensor | None, experts: Tensor | None = None
    ) -> Tensor:
        m, k = x.shape
        rows = m if experts is None else experts.shape[0]
        address = x.data_ptr()
        if self.transformed:
            inputs = stored_inputs(self.unrounded, x, buffers, experts)
            address = inputs.ctypes.data
            m, k = inputs.shape
        y = self.runtime.empty(x, (rows, self.layout.n))
        with self.guard:
            driver.multiply(
                self.setup,
                pool.use_threads(self.runtime.threads()),
                *[buffers[name].data_ptr() if name else 0 for name in self.names],
                address, rows // m, k, 0 if bias is None else bias.data_ptr(),
                y.data_ptr(), rows, 0 if experts is None else experts.data_ptr(),
            )  # fmt: skip
        return y

    def expand(self, buffers: Buffers, start: int, stop: int) -> Array:
        return self._float_kernel.expand(buffers, start, stop)

    @cached_property
    def _float_kernel(self) -> CpuMatmul:
        """It dequantizes for gradients, which most programs never ask for."""
        return CpuMatmul(self.unrounded.spec, self.runtime)


def variant_of(layout: Layout, group: int, vnni: bool) -> IntegerVariant:
    """`group` is the number of input columns that share a scale, or 0 for all."""
    grid = layout.scheme.weight
    offset = 2 ** (max(grid.number.bits, 4) - 1) * (2 if grid.zero_point else 1)
    step = min(layout.chunk, STRIP)
    wide = not vnni and not safe_products(offset)
    return IntegerVariant(
        Staging(step, math.gcd(step, group), offset, wide),
        layout.bits,
        grid.scale,
        grid.zero_point,
        shared_scales=layout.scale_rows == 1,
        row_scales=layout.chunks == 1,
        token_scales=not group,
        vnni=vnni,
    )
