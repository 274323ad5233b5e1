"""The integer kernel's host side."""

import math
from dataclasses import replace
from functools import cached_property

from qregistry.base.arrays import Array, ceil_div
from qregistry.kernels.cpu import host
from qregistry.kernels.cpu.generated import generate
from qregistry.kernels.matmul.cpu.bands import BIAS_SIZE, BLOCK_ROWS
from qregistry.kernels.matmul.cpu.compiled import CompiledMatmul
from qregistry.kernels.matmul.cpu.inputs import row_size
from qregistry.kernels.matmul.cpu.kernel import CpuMatmul
from qregistry.kernels.matmul.cpu.records import phase
from qregistry.kernels.matmul.reference import Buffers, MatmulSpec
from qregistry.kernels.runtime import Runtime
from qregistry.layout import STRIP, TILE, Layout

from . import driver
from .inputs import InputArguments, InputVariant, quantize_row
from .support import input_group
from .tile import FEW_ROWS, PANEL_VECTORS, TileArguments, few_rows, many_rows
from .variant import IntegerVariant, Staging, safe_products

BAND = 86 * BLOCK_ROWS
PANEL_BYTES = {8: 256 << 10, 16: 512 << 10}  # by lanes: half of a usual second-level cache


class IntegerMatmul(CompiledMatmul):
    """For the specs that `has_integer_matmul` accepts. Tests may name fewer `features`."""

    def __init__(
        self, spec: MatmulSpec, runtime: Runtime, features: list[str] | None = None
    ) -> None:
        layout, grid = spec.layout, spec.input_grid
        assert grid is not None
        features = host.features() if features is None else features
        count = 16 if "+avx512bw" in features else 8
        vnni = ("+avx512vnni" if count == 16 else "+avxvnni") in features
        group = input_group(grid, layout.k)
        variant = variant_of(layout, group, vnni)
        staging = variant.staging
        inputs = InputVariant(staging, 127.5 if grid.fit == "range" else 127.0, group, grid.static)
        row_lines = ceil_div(layout.width // STRIP * staging.strip_size, 64)
        panel_size = PANEL_VECTORS * count * layout.width * staging.code_size
        panels = min(max(PANEL_BYTES[count] // panel_size, 1), TILE // (PANEL_VECTORS * count))
        super().__init__(
            spec,
            runtime,
            driver.SETUP,
            stage=phase(driver.stage_integers).address,
            multiply=phase(driver.multiply_integers).address,
            quantize=generate(quantize_row, InputArguments, inputs, count).address,
            few_rows=generate(few_rows, TileArguments, variant, count).address,
            many_rows=generate(many_rows, TileArguments, variant, count).address,
            steps=ceil_div(layout.width if layout.gathered else layout.k, staging.step),
            band=BAND,
            panel_rows=FEW_ROWS + 1,
            panels=panels,
            panel_size=panels * panel_size,
            work_size=BIAS_SIZE + row_size(layout.k, layout.width),
            x_stride=(row_lines | 1) * 64,  # an odd number keeps rows in different cache sets
        )

    def expand(self, buffers: Buffers, start: int, stop: int) -> Array:
        return self._float_kernel.expand(buffers, start, stop)

    @cached_property
    def _float_kernel(self) -> CpuMatmul:
        """It dequantizes for gradients, which most programs never ask for."""
        return CpuMatmul(replace(self.spec, quantize_inputs=False), self.runtime)


def variant_of(layout: Layout, group: int, vnni: bool) -> IntegerVariant:
    """`group` is the number of input columns that share a scale, or 0 for all."""
    grid = layout.scheme.weight
    offset = 2 ** (grid.number.bits - 1) * (2 if grid.zero_point else 1)
    step = min(layout.chunk, STRIP)
    wide = not vnni and not safe_products(offset)
    return IntegerVariant(
        Staging(step, math.gcd(step, group), offset, wide),
        layout.planes,
        grid.scale,
        grid.zero_point,
        shared_scales=layout.scale_rows == 1,
        row_scales=layout.chunks == 1,
        token_scales=not group,
        vnni=vnni,
    )
