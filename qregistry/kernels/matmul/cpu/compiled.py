"""What the float and the integer kernel share on the host."""

import numpy as np

from qregistry.base.arrays import Tensor
from qregistry.kernels.cpu import pool
from qregistry.kernels.cpu.memory import TYPES
from qregistry.kernels.matmul.reference import Buffers, MatmulKernel, MatmulSpec
from qregistry.kernels.runtime import Runtime
from qregistry.layout import TILE

from .bound import BoundMatmul, run
from .records import BUFFERS, make_setup


class CompiledMatmul(MatmulKernel):
    """A kernel whose whole call is compiled code. `fields` are those of its driver's setup."""

    def __init__(self, spec: MatmulSpec, runtime: Runtime, kind: np.dtype, **fields: float) -> None:
        super().__init__(spec, runtime)
        layout = self.layout
        usual = {
            "n": layout.n,
            "k": layout.k,
            "width": layout.width,
            "hadamard": layout.scheme.hadamard,
            "experts": layout.experts,
            "x_type": TYPES.index(spec.dtype),
            "y_type": TYPES.index(spec.dtype),
            "codes_size": TILE * layout.width * layout.bits // 8,
        }
        self.setup = make_setup(kind, **usual | fields)
        self.address = self.setup.ctypes.data
        self.names = [name if name in layout.buffers else None for name in BUFFERS]
        self.guard = pool.pool_guard()

    def __call__(
        self, x: Tensor, buffers: Buffers, bias: Tensor | None, experts: Tensor | None = None
    ) -> Tensor:
        m = x.shape[0]
        rows = m if experts is None else experts.shape[0]
        y = self.runtime.empty(x, (rows, self.layout.n))
        self.multiply(x.data_ptr(), rows // m, buffers, bias, experts, y, rows)
        return y

    def multiply(
        self,
        x: int,
        repeat: int,
        buffers: Buffers,
        bias: Tensor | None,
        experts: Tensor | None,
        y: Tensor,
        rows: int,
    ) -> None:
        with self.guard:
            run(
                pool.use_threads(self.runtime.threads()), self.address,
                *[buffers[name].data_ptr() if name else 0 for name in self.names],
                0 if bias is None else bias.data_ptr(), x, y.data_ptr(), rows, repeat,
                0 if experts is None else experts.data_ptr(),
            )  # fmt: skip

    def bind(self, buffers: Buffers, bias: Tensor | None) -> BoundMatmul | None:
        tensors = [buffers[name] if name else None for name in self.names]
        return BoundMatmul(self.setup, [*tensors, bias])
