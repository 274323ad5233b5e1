"""A qregistry kernel. After `pip install examples/kernel`, `wint8` layers use it on a CPU."""

import numpy as np

from qregistry.kernels import Kernel, MatmulKernel
from qregistry.layout import TILE
from qregistry.numerics.elements import decode_scale


class NumpyInt8(Kernel):
    """Dense int8 weights with one scale for each output."""

    elements = ("int8",)

    def applies(self, spec):
        layout, grid = spec.layout, spec.layout.scheme.weight
        per_output = layout.chunks == 1 and not (grid.zero_point or grid.second_scale)
        plain = not (layout.experts or spec.transforms_inputs)
        return spec.device.type == "cpu" and per_output and plain

    def build(self, spec, runtime):
        return NumpyInt8Matmul(spec, runtime)  # a real kernel imports its compiler here


class NumpyInt8Matmul(MatmulKernel):
    """It scales the sums, not the weights. The input's gradient is inherited."""

    def __call__(self, x, buffers, bias, experts=None):
        layout, array = self.layout, self.runtime.array  # views of either framework's tensors
        codes = array(buffers["codes"]).view(np.int8)[: layout.n, : layout.k]
        by_tile = decode_scale(array(buffers["scales"]), layout.scheme.weight.scale)
        scales = np.broadcast_to(by_tile, (layout.tiles, 1, TILE)).reshape(-1)[: layout.n]
        y = array(x).astype(np.float32) @ codes.T.astype(np.float32) * scales
        if bias is not None:
            y += array(bias).astype(np.float32)
        return self.runtime.tensor(y, x, self.spec.dtype)
