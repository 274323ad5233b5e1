"""The CPU kernel's host side."""

import threading

import numpy as np

from qregistry.base.arrays import Array, Tensor, ceil_div
from qregistry.kernels.cpu import host, pool
from qregistry.kernels.cpu.generated import generate
from qregistry.kernels.cpu.memory import FLOAT32, TYPES
from qregistry.kernels.cpu.vectors import LANES
from qregistry.kernels.dispatch import KernelFailure
from qregistry.kernels.matmul.reference import WEIGHT_BUFFERS, Buffers, MatmulSpec
from qregistry.kernels.runtime import Runtime
from qregistry.layout import STRIP, TILE

from . import driver, panel
from .bound import BoundMatmul
from .compiled import CompiledMatmul
from .decoders import Variant
from .outputs import SumsArguments, store_sums
from .records import phase
from .tile import EXPAND, Arguments, multiply_or_expand, scale_stride

_scratch = threading.local()


class CpuMatmul(CompiledMatmul):
    """Few rows decode weights in registers, and many into panels: ours, or the vendor's."""

    def __init__(self, spec: MatmulSpec, runtime: Runtime) -> None:
        if "-f16c" in host.features():
            raise KernelFailure("the processor lacks F16C")
        layout, grid = spec.layout, spec.layout.scheme.weight
        pairs = spec.dtype == "bfloat16" and "+avx512bf16" in host.features()
        pairs = pairs and not spec.quantize_inputs
        variant = Variant(
            grid.number.packed_as,
            layout.planes,
            min(layout.chunk, STRIP),
            grid.zero_point,
            "+avx2" in host.features(),
            "+avx512f" in host.features(),
            pairs and bool(layout.planes) and (layout.bits <= 4 or layout.chunk > LANES),
            grid.number.levels,
        )
        shape = panel.PanelShape(4 if variant.avx512 else 1, pairs)
        super().__init__(
            spec,
            runtime,
            driver.SETUP,
            multiply=phase(driver.multiply_floats).address,
            few_rows=generate(multiply_or_expand, Arguments, variant, LANES).address,
            fill=generate(panel.fill, panel.FillArguments, (variant, shape), LANES).address,
            many_rows=generate(panel.multiply, panel.PanelArguments, shape, LANES).address,
            store=generate(store_sums, SumsArguments, None, LANES).address,
            band=driver.BAND,
            panel_rows=panel.fewest_rows(variant, shape),
            panel_size=panel.PANEL_SIZE,
            work_size=driver.work_size(layout),
            x_stride=(layout.width + 16) * 4,  # the gap keeps rows in different cache sets
            pairs=variant.pairs,
            panel_pairs=pairs,
            interleaved=bool(layout.planes),
            columns=layout.width if layout.gathered else ceil_div(layout.k, 32) * 32,
            spreads_scales=bool(layout.planes) and layout.chunks > 1 and layout.scale_rows > 1,
            chunks=layout.chunks,
            scale_rows=layout.scale_rows,
            scale_type=TYPES.index(grid.scale),
            scale_stride=scale_stride(layout.chunk, layout.width),
            gain=variant.gain,
            offset=variant.offset,
        )
        if spec.quantize_inputs:  # by emulation in numpy, which scales and rotates them first
            self.setup["x_type"] = FLOAT32
            self.setup["hadamard"] = 0
            self.y_dtype = spec.dtype
            self.names = [None if name == "column_scale" else name for name in self.names]
        self.vendor_rows, self.vendor_dtype = host.vendor_plan(spec.dtype, pairs)

    def __call__(
        self, x: Tensor, buffers: Buffers, bias: Tensor | None, experts: Tensor | None = None
    ) -> Tensor:
        if x.shape[0] >= self.vendor_rows and experts is None and self.runtime.threaded_matmul:
            return self._by_vendor(x, buffers, bias)
        if self.spec.quantize_inputs:
            x = self.runtime.tensor(self.transform(x, buffers, experts), x)
        return CompiledMatmul.__call__(self, x, buffers, bias, experts)

    def bind(self, buffers: Buffers, bias: Tensor | None) -> BoundMatmul | None:
        return None if self.spec.quantize_inputs else super().bind(buffers, bias)

    def expand(self, buffers: Buffers, start: int, stop: int) -> Array:
        if self.layout.gathered:
            return super().expand(buffers, start, stop)
        values = self._expanded(buffers, slice(start, stop), "float32")
        return self.runtime.array(values)[: stop - start, : self.layout.k]

    def _by_vendor(self, x: Tensor, buffers: Buffers, bias: Tensor | None) -> Tensor:
        runtime, dtype = self.runtime, self.vendor_dtype
        values = (
            self.transform(x, buffers, None) if self.spec.transforms_inputs else runtime.array(x)
        )
        if (columns := self.per_row("columns", buffers, None)) is not None:
            values = np.where(columns < 0, 0, values[:, columns])
        inputs = runtime.tensor(values, x, dtype)
        if bias is not None:
            bias = runtime.tensor(runtime.array(bias), x, dtype)
        y = runtime.empty(x, (x.shape[0], self.layout.n), dtype)
        for rows in self.panels():
            weight = self._expanded(buffers, rows, dtype)
            weight = weight[: rows.stop - rows.start, : inputs.shape[1]]
            runtime.matmul(inputs, weight, None if bias is None else bias[rows], y[:, rows])
        return runtime.tensor(runtime.array(y), x, self.spec.dtype)

    def _expanded(self, buffers: Buffers, rows: slice, dtype: str) -> Tensor:
        """Whole tiles of stored columns, dequantized. They last until this thread's next call."""
        tiles = ceil_div(rows.stop - rows.start, TILE)
        size = tiles * TILE * self.layout.width
        key = f"{type(self.runtime).__name__} {dtype}"
        kept = vars(_scratch)  # fresh memory would cost more in page faults than filling it does
        if key not in kept or kept[key].shape[0] < size:
            kept[key] = self.runtime.empty(buffers["codes"], (size,), dtype)
        out = kept[key][:size].reshape([-1, self.layout.width])
        addresses = [
            buffers[name].data_ptr() if name else 0 for name in self.names[: len(WEIGHT_BUFFERS)]
        ]
        pool.use_threads(self.runtime.threads())
        with pool.pool_guard():
            driver.expand(
                self.setup, *addresses, rows.start // TILE, tiles, EXPAND[dtype], out.data_ptr()
            )
        return out
