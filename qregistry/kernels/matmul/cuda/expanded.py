"""The matmul for very many rows: dequantize a panel of the weight, and let the vendor multiply."""

from qregistry.base.arrays import Tensor, ceil_div
from qregistry.kernels.matmul.dequantize import panels
from qregistry.kernels.matmul.reference import Buffers, MatmulSpec
from qregistry.kernels.runtime import Runtime
from qregistry.layout import STRIP, TILE

from .constants import constants_of, has_wide_tile, operand_of
from .expansion import build_expand
from .pipeline import Pipeline
from .variant import KernelVariant, SizeClass

# The first size class at which the vendor's matmul makes up for writing the weight out, by
# compute capability, where `tiled` is the alternative. docs/kernels.md derives them.
FIRST_ROWS = {80: 1024, 90: 512, 100: 256, 103: 256}
OTHER_FIRST_ROWS = 4096
FLOAT32_FIRST_ROWS = 128


class Expanded(KernelVariant):
    """Quantized inputs arrive rounded, in the layer's own type."""

    name = "expanded"
    multiplies_codes = False
    block_rows = 8  # for the check alone

    @staticmethod
    def takes(spec: MatmulSpec, size: SizeClass) -> bool:
        capability, operand = spec.device.capability, operand_of(spec)
        first = FIRST_ROWS.get(capability, OTHER_FIRST_ROWS)
        if has_wide_tile(spec):
            first = OTHER_FIRST_ROWS
        # Only on sm_10x is the vendor's 16-bit product faster than 8-bit `mma`.
        if spec.layout.experts or (operand != spec.dtype and capability // 10 != 10):
            return False
        return size.rows >= (FLOAT32_FIRST_ROWS if operand == "float32" else first)

    def __init__(self, spec: MatmulSpec, size: SizeClass) -> None:
        self.operand = spec.dtype
        self.constants = constants_of(spec, spec.dtype, size.routing)
        self.kernel = build_expand(spec, self.constants.columns)


class ExpandedPipeline(Pipeline):
    def __call__(
        self,
        runtime: Runtime,
        x: Tensor,
        buffers: Buffers,
        bias: Tensor | None,
        experts: Tensor | None,
    ) -> Tensor:
        count, width = x.shape[0], self.spec.layout.width
        stream = runtime.stream(self.spec.device)
        y = runtime.empty(x, (count, self.n))
        if self.inputs:
            inputs = self.unaligned_inputs if x.data_ptr() % 16 else self.inputs
            x = inputs(runtime, stream, x, buffers, count)[0][:count]
        addresses = [buffers[name].data_ptr() if name else 0 for name in self.weights]
        ranges = panels(self.n, width)
        panel = runtime.empty(x, (ranges[0].stop, self.variant.constants.columns))
        for rows in ranges:
            height = rows.stop - rows.start
            grid = ceil_div(height, TILE), width // STRIP, 1
            self.variant.kernel(
                grid, stream, panel.data_ptr(), *addresses, self.n, rows.start, rows.stop
            )
            out = y[:, rows] if len(ranges) > 1 else y
            runtime.matmul(x, panel[:height], None if bias is None else bias[rows], out)
        return y
