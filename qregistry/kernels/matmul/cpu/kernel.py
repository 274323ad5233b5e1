"""The CPU kernel's host side."""

import threading

import numpy as np

from qregistry.base.arrays import Array, Tensor, ceil_div
from qregistry.kernels.cpu import host, pool
from qregistry.kernels.cpu.generated import generate, make_setup
from qregistry.kernels.cpu.memory import FLOAT32, TYPES
from qregistry.kernels.cpu.vectors import LANES
from qregistry.kernels.dispatch import KernelFailure
from qregistry.kernels.matmul.reference import WEIGHT_BUFFERS, Buffers, MatmulKernel, MatmulSpec
from qregistry.kernels.runtime import Runtime
from qregistry.layout import STRIP, TILE

from . import driver, panel
from .decoders import Variant
from .outputs import SumsArguments, store_sums
from .tile import EXPAND, Arguments, multiply_or_expand, scale_stride

_scratch = threading.local()


class CpuMatmul(MatmulKernel):
    """Few rows decode weights in registers, and many into panels: ours, or the vendor's."""

    def __init__(self, spec: MatmulSpec, runtime: Runtime) -> None:
        super().__init__(spec, runtime)
        if "-f16c" in host.features():
            raise KernelFailure("the processor lacks F16C")
        layout, grid = self.layout, self.layout.scheme.weight
        self.transformed = spec.transforms_inputs
        pairs = spec.dtype == "bfloat16" and "+avx512bf16" in host.features()
        pairs = pairs and not self.transformed
        variant = Variant(
            grid.number.packed_as,
            min(layout.chunk, STRIP),
            grid.zero_point,
            "+avx512f" in host.features(),
            pairs and layout.bits == 4,
            grid.number.levels,
        )
        shape = panel.PanelShape(4 if variant.avx512 else 1, pairs)
        self.x_type = TYPES.index(spec.dtype)
        self.setup = make_setup(
            few_rows=generate(multiply_or_expand, Arguments, variant, LANES).address,
            fill=generate(panel.fill, panel.FillArguments, (variant, shape), LANES).address,
            many_rows=generate(panel.multiply, panel.PanelArguments, shape, LANES).address,
            store=generate(store_sums, SumsArguments, None, LANES).address,
            panel_rows=panel.fewest_rows(variant, shape),
            panel_pairs=pairs,
            n=layout.n,
            width=layout.width,
            columns=layout.width if layout.gathered else ceil_div(layout.k, 32) * 32,
            bits=layout.bits,
            codes_size=TILE * layout.width * layout.bits // 8,
            x_stride=(layout.width + 16) * 4,  # the gap keeps rows in different cache sets
            experts=layout.experts,
            band=driver.BAND,
            chunks=layout.chunks,
            scale_rows=layout.scale_rows,
            scale_type=TYPES.index(grid.scale),
            scale_stride=scale_stride(layout.chunk, layout.width),
            pairs=variant.pairs,
            gain=variant.gain,
            y_type=self.x_type,
        )
        self.weights = [name if name in layout.buffers else None for name in WEIGHT_BUFFERS]
        self.vendor_rows, self.vendor_dtype = host.vendor_plan(spec.dtype, pairs)
        self.guard = pool.pool_guard()

    def __call__(
        self, x: Tensor, buffers: Buffers, bias: Tensor | None, experts: Tensor | None = None
    ) -> Tensor:
        m, k = x.shape
        if m >= self.vendor_rows and experts is None and self.runtime.threaded_matmul:
            return self._by_vendor(x, buffers, bias)
        rows = m if experts is None else experts.shape[0]
        address, x_type = x.data_ptr(), self.x_type
        if self.transformed:
            inputs = stored_inputs(self, x, buffers, experts)
            address, x_type, (m, k) = inputs.ctypes.data, FLOAT32, inputs.shape
        y = self.runtime.empty(x, (rows, self.layout.n))
        with self.guard:
            driver.multiply(
                self.setup,
                pool.use_threads(self.runtime.threads()),
                *[buffers[name].data_ptr() if name else 0 for name in self.weights],
                address, rows // m, k, x_type, 0 if bias is None else bias.data_ptr(),
                y.data_ptr(), rows, 0 if experts is None else experts.data_ptr(),
            )  # fmt: skip
        return y

    def expand(self, buffers: Buffers, start: int, stop: int) -> Array:
        if self.layout.gathered:
            return super().expand(buffers, start, stop)
        values = self._expanded(buffers, slice(start, stop), "float32")
        return self.runtime.array(values)[: stop - start, : self.layout.k]

    def _by_vendor(self, x: Tensor, buffers: Buffers, bias: Tensor | None) -> Tensor:
        runtime, dtype = self.runtime, self.vendor_dtype
        values = stored_inputs(self, x, buffers, None) if self.transformed else runtime.array(x)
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
        addresses = [buffers[name].data_ptr() if name else 0 for name in self.weights]
        pool.use_threads(self.runtime.threads())
        with self.guard:
            driver.expand(
                self.setup, *addresses, rows.start // TILE, tiles, EXPAND[dtype], out.data_ptr()
            )
        return out


def stored_inputs(
    matmul: MatmulKernel, x: Tensor, buffers: Buffers, experts: Tensor | None
) -> np.ndarray:
    """The transformed input, with its columns in stored order."""
    inputs = matmul.transform(x, buffers, experts)
    columns = matmul.per_row("columns", buffers, experts)
    if columns is not None:
        columns = np.atleast_2d(columns)
        inputs = np.where(columns < 0, 0, np.take_along_axis(inputs, columns, axis=1))
    return np.ascontiguousarray(inputs)
