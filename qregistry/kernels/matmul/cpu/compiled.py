"""What the float and the integer kernel share on the host."""

import numpy as np

from qregistry.base.arrays import Tensor
from qregistry.kernels.cpu import pool
from qregistry.kernels.cpu.memory import ITEM_SIZES, TYPES
from qregistry.kernels.matmul.reference import Buffers, MatmulKernel, MatmulSpec
from qregistry.kernels.runtime import Runtime
from qregistry.layout import TILE

from .bound import BoundMatmul, runner
from .records import BUFFERS, make_setup


class CompiledMatmul(MatmulKernel):
    """A kernel whose whole call is compiled code. `fields` are those of its driver's setup."""

    def __init__(self, spec: MatmulSpec, runtime: Runtime, kind: np.dtype, **fields: float) -> None:
        super().__init__(spec, runtime)
        layout, grid = self.layout, self.layout.scheme.weight
        scales = layout.chunks * layout.scale_rows
        usual = {
            "n": layout.n,
            "k": layout.k,
            "width": layout.width,
            "hadamard": layout.scheme.hadamard,
            "experts": layout.experts,
            "x_type": TYPES.index(spec.dtype),
            "y_type": TYPES.index(spec.dtype),
            "codes_size": TILE * layout.width * layout.bits // 8,
            "scales_size": scales * ITEM_SIZES[TYPES.index(grid.scale)],
            "zeros_size": scales if grid.zero_point else 0,
        }
        self.setup = make_setup(kind, **usual | fields)
        self.address = self.setup.ctypes.data
        self.names = [name if name in layout.buffers else None for name in BUFFERS]
        self.y_dtype: str | None = None  # where it is not that of x
        self.run = runner()

    def __call__(
        self, x: Tensor, buffers: Buffers, bias: Tensor | None, experts: Tensor | None = None
    ) -> Tensor:
        runtime, m = self.runtime, x.shape[0]
        rows = m if experts is None else experts.shape[0]
        y = runtime.empty(x, (rows, self.layout.n), self.y_dtype)
        self.run(
            pool.use_threads(runtime.threads()), self.address,
            *[buffers[name].data_ptr() if name else 0 for name in self.names],
            0 if bias is None else bias.data_ptr(), x.data_ptr(), y.data_ptr(), rows, rows // m,
            0 if experts is None else experts.data_ptr(),
        )  # fmt: skip
        return y

    def bind(self, buffers: Buffers, bias: Tensor | None) -> BoundMatmul | None:
        tensors = [buffers[name] if name else None for name in self.names]
        return BoundMatmul(self.setup, [*tensors, bias])
