"""The product for very many rows: dequantize a panel of the weight, and let the vendor multiply."""

from qregistry.base.arrays import Tensor
from qregistry.kernels.matmul.dequantize import panels
from qregistry.kernels.matmul.reference import Buffers, MatmulSpec
from qregistry.kernels.runtime import Runtime

from .expansion import build_expand, launch_expand
from .form import constants_of, operand_of
from .pipeline import Pipeline
from .variant import KernelVariant, SizeClass

# The first size class at which the vendor's product makes up for writing the weight out, by
# compute capability. docs/kernels.md derives them.
FIRST_ROWS = {80: 1024, 90: 512, 100: 256, 103: 256}
OTHER_FIRST_ROWS = 4096
FLOAT32_FIRST_ROWS = 128


class Expanded(KernelVariant):
    """Quantized inputs arrive rounded, in the layer's own type."""

    name = "expanded"
    block_rows = 8  # for the check alone

    @staticmethod
    def takes(problem: MatmulSpec, size: SizeClass) -> bool:
        capability, operand = problem.device.capability, operand_of(problem)
        first = FIRST_ROWS.get(capability, OTHER_FIRST_ROWS)
        # Only on sm_10x is the vendor's 16-bit product faster than 8-bit `mma`.
        if problem.layout.experts or (operand != problem.dtype and capability // 10 != 10):
            return False
        return size.rows >= (FLOAT32_FIRST_ROWS if operand == "float32" else first)

    def __init__(self, problem: MatmulSpec, size: SizeClass) -> None:
        self.operand, self.form = problem.dtype, constants_of(problem, problem.dtype, size.routing)
        self.kernel = build_expand(problem, problem.dtype, self.form.columns, gathered=False)


class ExpandedPipeline(Pipeline):
    def __call__(
        self, runtime: Runtime, x: Tensor, buffers: Buffers, bias: Tensor, experts: Tensor
    ) -> Tensor:
        layout, product, n, count = self.problem.layout, self.product, self.n, x.shape[0]
        stream, y = runtime.stream(self.problem.device), runtime.empty(x, (count, n))
        if self.inputs:
            inputs = self.unaligned_inputs if x.data_ptr() % 16 else self.inputs
            x = inputs(runtime, stream, x, buffers, count)[0][:count]
        each = panels(n, layout.width)
        panel = runtime.empty(x, (each[0].stop, product.form.columns))
        for rows in each:
            launch_expand(product.kernel, stream, panel, layout, buffers, n, rows)
            weight, out = panel[: rows.stop - rows.start], y[:, rows] if len(each) > 1 else y
            runtime.matmul(x, weight, None if bias is None else bias[rows], out)
        return y
